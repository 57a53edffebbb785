"""Liger's real kernels in Triton's interpreter. `test_kernels.py` runs this with `TRITON_INTERPRET=1`."""

import copy
import functools

import numpy as np
import torch
import torch.nn.functional as F
import transformers
import triton.language as tl
from torch import nn
from triton.language.extra import libdevice
from triton.runtime import interpreter

from tests import oracle


def llama(tied, fused_head):
    sizes = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=tied, initializer_range=0.3)
    plain = transformers.LlamaForCausalLM(config)
    model, batches = copy.deepcopy(plain), torch.randint(24, (3, 3, 4))

    def losses(model, tokens):
        return F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none").mean(1)

    def loss(model, tokens):
        return model(tokens, labels=tokens, skip_logits=fused_head).loss

    wanted = [oracle.norms_of(oracle.per_example(plain, (tokens,), losses)) for tokens in batches]
    liger.apply_liger_kernel_to_llama(model=model)
    for tokens, want in zip(batches, wanted, strict=True):
        step = oracle.measure(model, (tokens,), loss)
        assert (step.uncovered, step.slow, step.coupled) == ({}, {}, [])
        oracle.assert_close(step.param_norms, want, 1e-3)


def fused_loss(**options):
    model = nn.ModuleList([liger.LigerLayerNorm(8, bias=True), nn.Linear(8, 6)])
    x, targets = torch.randn(3, 4, 8), torch.randint(6, (3, 4))
    targets[0, :3] = -100
    fused = functools.partial(liger.LigerFusedLinearCrossEntropyLoss(**options), model[1].weight)

    def losses(model, x, targets):
        logits = model[1](F.layer_norm(x, (8,), model[0].weight, model[0].bias, 1e-6))
        logits = (logits / cap).tanh() * cap if (cap := options.get("softcap")) else logits
        terms = F.cross_entropy(logits.mT, targets, reduction="none", label_smoothing=options.get("label_smoothing", 0))
        terms = terms + options.get("lse_square_scale", 0) * logits.logsumexp(2).square() * (targets >= 0)
        return 3 * terms.sum(1) / {"sum": 1, "none": 12}.get(options.get("reduction"), 9)

    want = oracle.norms_of(oracle.per_example(model, (x, targets), losses))
    step = oracle.measure(model, (x, targets), lambda m, x, y: fused(m[0](x).flatten(0, 1), y.flatten(), m[1].bias))
    assert (step.uncovered, bool(step.coupled)) == ({}, "reduction" not in options)
    oracle.assert_close(step.param_norms, want, 1e-3)


def as_tensor(number):
    return tl.tensor(interpreter.TensorHandle(np.array([number], np.float32), tl.float32), tl.float32)


if __name__ == "__main__":
    # The interpreter lacks CUDA's library of functions, and leaves floats as Python's.
    convert = interpreter._implicit_cvt
    interpreter._implicit_cvt = lambda x: as_tensor(x) if isinstance(x, float) else convert(x)
    libdevice.rsqrt, libdevice.tanh = lambda x: tl.rsqrt(x), lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    from liger_kernel import transformers as liger

    torch.manual_seed(0)
    fused_loss(label_smoothing=0.1, softcap=2.0, lse_square_scale=0.1)
    fused_loss(reduction="sum")
    fused_loss(reduction="none")
    llama(tied=True, fused_head=True)
