"""Tiny random models from transformers, timm and peft, each held against a backward pass per example.

python -m benchmarks.architectures [NAME ...]
"""

import copy
import sys
import warnings
from collections import Counter
from functools import partial

import torch
import transformers
from torch import randint, randn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForMultipleChoice

from benchmarks.images import print_table
from lightning_pergrad import capture

# The batch is as long as the sequences, so that a guess from shapes would go wrong.
B = 6
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = SMALL | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = GROUPED | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
SEQ2SEQ = {"vocab_size": 64, "d_model": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ |= {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in [("layers", 1), ("attention_heads", 4), ("ffn_dim", 48)]
}
VISION = SMALL | {"image_size": 16, "patch_size": 4}
WAVES = SMALL | {"conv_dim": (8, 8), "conv_kernel": (5, 3), "conv_stride": (3, 2), "num_conv_pos_embeddings": 8}
WAVES |= {"num_conv_pos_embedding_groups": 2, "mask_time_length": 2, "layerdrop": 0.0}


def tokens():
    mask = (torch.arange(B) < torch.tensor([6, 4, 6, 3, 5, 6])[:, None]).long()
    return {"input_ids": randint(3, 64, (B, B)) * mask, "attention_mask": mask}


def translation():
    return tokens() | {"decoder_input_ids": randint(3, 64, (B, B))}


def pixels(side=16):
    return {"pixel_values": randn(B, 3, side, side)}


def hub(kind, inputs, auto=AutoModel, **config):
    return lambda: (auto.from_config(AutoConfig.for_model(kind, **config)), inputs())


def causal(kind, **config):
    return hub(kind, tokens, AutoModelForCausalLM, use_cache=False, **config)


def masked(kind, **config):
    return hub(kind, tokens, AutoModelForMaskedLM, **config)


def from_timm(name, side=32, **options):
    def build():
        import timm

        return timm.create_model(name, num_classes=5, **options), {"x": randn(B, 3, side, side)}

    return build


def adapted(config, **options):
    def build():
        import peft

        model, inputs = causal("llama", **GROUPED)()
        model = peft.get_peft_model(model, getattr(peft, config)(task_type="CAUSAL_LM", **options))
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.data += 0.1 * torch.randn_like(parameter)
        return model, inputs

    return build


QV = {"target_modules": ["q_proj", "v_proj"]}
MODELS = {
    "text": {
        "albert": masked("albert", embedding_size=16, **TEXT),
        "bart": hub("bart", translation, **SEQ2SEQ),
        "bert, multiple choice": hub(
            "bert", lambda: {"input_ids": randint(3, 64, (B, B, B))}, AutoModelForMultipleChoice, **TEXT
        ),
        "bloom": causal("bloom", **TEXT),
        "convbert": masked("convbert", embedding_size=32, **TEXT),
        "deberta-v2": hub("deberta-v2", tokens, relative_attention=True, pos_att_type=["p2c", "c2p"], **TEXT),
        "electra": masked("electra", embedding_size=16, **TEXT),
        "falcon": causal("falcon", **TEXT),
        "gemma2": causal("gemma2", **GROUPED),
        "gpt_neox": causal("gpt_neox", **TEXT),
        "gptj": causal("gptj", rotary_dim=4, **TEXT),
        "longformer": hub("longformer", tokens, attention_window=4, **TEXT),
        "modernbert": masked("modernbert", cls_token_id=1, sep_token_id=2, **TEXT),
        "mpnet": masked("mpnet", **TEXT),
        "opt": causal("opt", ffn_dim=48, word_embed_proj_dim=16, **TEXT),
        "phi3": causal("phi3", **TEXT),
        "qwen3": causal("qwen3", **GROUPED),
        "t5": hub("t5", translation, vocab_size=64, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4),
        "xlnet": hub("xlnet", tokens, vocab_size=64, d_model=32, n_layer=2, n_head=4, d_head=8, d_inner=48),
    },
    "mixture of experts": {
        "mixtral": causal("mixtral", num_local_experts=4, **GROUPED),
        "qwen2_moe": causal("qwen2_moe", num_experts=4, shared_expert_intermediate_size=16, **EXPERTS),
        "olmoe": causal("olmoe", num_experts=4, num_experts_per_tok=2, **TEXT),
        "granitemoe": causal("granitemoe", num_local_experts=4, **TEXT),
        "gpt_oss": causal("gpt_oss", num_local_experts=4, num_experts_per_tok=2, **GROUPED),
        "switch_transformers": hub(
            "switch_transformers",
            translation,
            vocab_size=64,
            d_model=32,
            d_kv=8,
            d_ff=48,
            num_layers=2,
            num_decoder_layers=2,
            num_heads=4,
            num_experts=4,
            num_sparse_encoder_layers=1,
            num_sparse_decoder_layers=1,
        ),
    },
    "state space": {
        "mamba": causal("mamba", state_size=4, **TEXT),
        "mamba2": causal("mamba2", num_heads=8, head_dim=8, n_groups=1, state_size=4, chunk_size=4, **TEXT),
        "falcon_mamba": causal("falcon_mamba", state_size=4, **TEXT),
        "jamba": causal(
            "jamba",
            num_key_value_heads=2,
            attn_layer_period=2,
            attn_layer_offset=1,
            num_experts=4,
            use_mamba_kernels=False,
            **TEXT,
        ),
        "rwkv": causal("rwkv", **TEXT),
    },
    "vision": {
        "beit": hub("beit", pixels, use_relative_position_bias=True, **VISION),
        "clip_vision_model": hub("clip_vision_model", pixels, **VISION),
        "dinov2": hub("dinov2", partial(pixels, 24), **VISION),
        "segformer": hub(
            "segformer", partial(pixels, 32), depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4
        ),
        "siglip_vision_model": hub("siglip_vision_model", pixels, **VISION),
        "swinv2": hub(
            "swinv2", pixels, image_size=16, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4
        ),
        "videomae": hub("videomae", lambda: {"pixel_values": randn(B, B, 3, 16, 16)}, num_frames=B, **VISION),
        "vit_mae": hub("vit_mae", pixels, **VISION),
        "timm resnet": from_timm("test_resnet"),
        "timm efficientnet": from_timm("test_efficientnet"),
        "timm nfnet": from_timm("test_nfnet"),
        "timm mambaout": from_timm("test_mambaout"),
        "timm convnextv2": from_timm("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
        "timm mixer": from_timm("mixer_s16_224", img_size=32),
        "timm xcit": from_timm("xcit_nano_12_p16_224", depth=2),
        "timm swin": from_timm(
            "swin_tiny_patch4_window7_224", img_size=32, embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=4
        ),
    },
    "audio": {
        "wav2vec2": hub("wav2vec2", lambda: {"input_values": randn(B, 160)}, **WAVES),
        "wavlm": hub("wavlm", lambda: {"input_values": randn(B, 160)}, **WAVES),
        "whisper": hub(
            "whisper",
            lambda: {"input_features": randn(B, 8, 12), "decoder_input_ids": randint(64, (B, B))},
            num_mel_bins=8,
            max_source_positions=6,
            decoder_start_token_id=1,
            **SEQ2SEQ,
        ),
        "audio-spectrogram-transformer": hub(
            "audio-spectrogram-transformer",
            lambda: {"input_values": randn(B, 32, 32)},
            max_length=32,
            num_mel_bins=32,
            **SMALL,
        ),
    },
    "adapters": {
        "LoRA": adapted("LoraConfig", r=B, lora_dropout=0.1, target_modules=["q_proj", "embed_tokens"]),
        "DoRA": adapted("LoraConfig", r=B, use_dora=True, **QV),
        "IA3": adapted("IA3Config"),
        "LoHa": adapted("LoHaConfig", r=4, **QV),
        "LoKr": adapted("LoKrConfig", r=4, **QV),
        "VeRA": adapted("VeraConfig", r=B, **QV),
        "prompt tuning": adapted("PromptTuningConfig", num_virtual_tokens=B),
        "prefix tuning": adapted("PrefixTuningConfig", num_virtual_tokens=B),
    },
}


def judge(build):
    """Models train with dropout on. Batch norm uses its running statistics, as the oracle needs separate examples."""
    transformers.set_seed(0)
    model, inputs = build()
    for layer in model.train().modules():
        layer.training = not isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)
    buffers = copy.deepcopy(dict(model.named_buffers()))

    def losses():
        transformers.set_seed(1)
        model.zero_grad()
        for name, buffer in model.named_buffers():
            buffer.data.copy_(buffers.get(name, buffer))
        output = model(**inputs)
        output = (output if isinstance(output, torch.Tensor) else output[0]).flatten(1)
        return (output - torch.linspace(-1, 1, output.shape[1]) * 3).sin().mean(1)

    def gradients(loss):
        loss.backward()
        return {name: p.grad.double() for name, p in model.named_parameters() if p.grad is not None}

    rows, plain = [gradients(losses()[example]) for example in range(B)], gradients(losses().mean())
    want = {name: torch.stack([row.get(name, torch.zeros_like(grad)) for row in rows]) for name, grad in plain.items()}
    floor, error = 1e-2 * max(grads.flatten(1).norm(dim=1).max() for grads in want.values() if grads.ndim > 1), 0.0
    for full in (True, False, False, False, False):  # The last steps replay what the first ones found.
        with capture(model, inputs, grads=full) as step:
            step.backward(losses().mean())
        got = step.grads if full else step.param_norms
        for name in want.keys() - step.uncovered.keys():
            norms = want[name].reshape(B, -1).norm(dim=1)
            gap = (got[name] - (want[name] if full else norms)).reshape(B, -1).norm(dim=1).max()
            disturbed = (model.get_parameter(name).grad - plain[name]).norm()
            error = max(error, float((max(gap, disturbed) / max(norms.max(), floor)).nan_to_num(torch.inf)))
    verdict = "WRONG" if error > 1e-3 else "partly covered" if step.uncovered else "exact"
    notes = {*step.uncovered.values(), *(f"fallback: {name}" for name in step.slow.values()), *step.coupled}
    return verdict, f"{len(want) - len(step.uncovered)} of {len(want)}", f"{error:.0e}", "; ".join(sorted(notes))


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    rows = []
    for kind, models in MODELS.items():
        for name in (name for name in models if name in (sys.argv[1:] or models)):
            try:
                rows.append([name, kind, *judge(models[name])])
            except Exception as error:
                rows.append([name, kind, "FAILED", "", "", repr(error)[:200]])
    print_table(["architecture", "kind", "verdict", "tensors covered", "error", "notes"], rows)
    tally = Counter(row[2] for row in rows)
    print(f"\nOf {len(rows)}:", ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common()))
    sys.exit(bool(tally["WRONG"] or tally["FAILED"]))


if __name__ == "__main__":
    main()
