"""The real kernels of Liger and Cut Cross-Entropy. `test_kernels.py` runs this with `TRITON_INTERPRET=1`."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
import transformers
import triton.language as tl
from torch import nn
from triton.language.extra import libdevice
from triton.runtime import interpreter

from lightning_pergrad import Monitor
from lightning_pergrad.statistics.measurement import table_of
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


def assert_measured(model, batch, losses, fused, counts, rtol=1e-3):
    """`losses` gives each example's term of the loss that `fused` computes, times their number."""
    want, size = oracle.per_example(model, batch, losses), len(counts)
    with Monitor(model, strict=True) as monitor:
        model.zero_grad()
        with monitor.capture(batch):
            monitor.watch(fused(model, *batch).mean()).backward()
        monitor.step()
        assert not monitor.last.uncovered
        oracle.assert_close(monitor.last.norms, oracle.flat(want).norm(dim=1), rtol)
        oracle.assert_close(monitor.last.losses, losses(model, *batch).detach(), rtol)
        assert table_of(monitor.last).examples.targets.tolist() == counts.tolist()
    if size > 1:
        step = oracle.measure(model, batch, fused, grads=True)
        assert not step.slow
        oracle.assert_close(step.grads, want, rtol)
    return monitor.last.coupled


def fused_loss(size=3, has_product=True, **options):
    model = nn.ModuleList([liger.LigerLayerNorm(8, bias=True), nn.Linear(8, 6)])
    x, targets = torch.randn(size, 4, 8), torch.randint(6, (size, 4))
    targets[0, :3] = -100
    counted, weights = targets >= 0, options.get("ce_weight")

    def fused(model, x, targets):
        hidden, targets = model[0](x).flatten(0, 1), targets.flatten()
        if has_product:
            return liger.LigerFusedLinearCrossEntropyLoss(**options)(model[1].weight, hidden, targets, model[1].bias)
        return liger.LigerCrossEntropyLoss(**options)(model[1](hidden), targets)

    def losses(model, x, targets):
        logits = model[1](F.layer_norm(x, (8,), model[0].weight, model[0].bias, 1e-6))
        logits = (logits / cap).tanh() * cap if (cap := options.get("softcap")) else logits
        smoothing = options.get("label_smoothing", 0)
        terms = F.cross_entropy(logits.mT, targets, weights, reduction="none", label_smoothing=smoothing)
        if weights is not None:
            terms = terms * counted.sum() / weights[targets[counted]].sum()
        terms = terms + options.get("lse_square_scale", 0) * logits.logsumexp(2).square() * counted
        if options.get("use_token_scaling"):
            terms = terms * F.cross_entropy(logits.mT, targets, reduction="none").neg().exp().detach()
        return size * terms.sum(1) / {"sum": 1, "none": counted.numel()}.get(options.get("reduction"), counted.sum())

    coupled = assert_measured(model, (x, targets), losses, fused, counted.sum(1))
    assert bool(coupled) == ("reduction" not in options and size > 1)


def cut_loss(ignores=True, **options):
    # Its softcap also caps the padding of a block of classes, so the vocabulary fills one.
    model = nn.ModuleList([nn.Embedding(128, 32), nn.Linear(32, 32)])
    nn.init.normal_(model[0].weight, std=0.5)
    tokens, targets = torch.randint(24, (2, 3, 5))
    if ignores:
        targets[0, :3] = -100
    shift = int(options.get("shift", False))
    counted = targets[:, shift:] >= 0

    def fused(model, tokens, targets):
        hidden = model[1](model[0](tokens)).half()
        return cce.cce_linear_cross_entropy(hidden, model[0].weight.half(), targets, filter_eps=None, **options)

    def losses(model, tokens, targets):
        logits = model[1](model[0](tokens))[:, : 5 - shift] @ model[0].weight.T
        logits = (logits / cap).tanh() * cap if (cap := options.get("softcap")) else logits
        terms = F.cross_entropy(logits.mT, targets[:, shift:], reduction="none")
        return 3 * terms.sum(1) / {"sum": 1, "none": counted.numel()}.get(options.get("reduction"), counted.sum())

    assert_measured(model, (tokens, targets), losses, fused, counted.sum(1), rtol=5e-3)


def as_tensor(number):
    return tl.tensor(interpreter.TensorHandle(np.array([number], np.float32), tl.float32), tl.float32)


if __name__ == "__main__":
    # The interpreter lacks CUDA's library of functions, and leaves floats as Python's.
    convert = interpreter._implicit_cvt
    interpreter._implicit_cvt = lambda x: as_tensor(x) if isinstance(x, float) else convert(x)
    libdevice.rsqrt, libdevice.tanh = lambda x: tl.rsqrt(x), lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    libdevice.log1p = lambda x: tl.log(1 + x)
    from cut_cross_entropy import cce
    from liger_kernel import transformers as liger

    torch.manual_seed(0)
    torch.compiler.set_stance("force_eager")
    fused_loss(label_smoothing=0.1, softcap=2.0, lse_square_scale=0.1)
    fused_loss(label_smoothing=0.1, ce_weight=torch.rand(6) + 0.5)
    fused_loss(reduction="sum", use_token_scaling=True)
    fused_loss(has_product=False)
    fused_loss(size=1)
    fused_loss(reduction="none")
    llama(tied=True, fused_head=True)
    cut_loss(shift=True, softcap=2.0)
    cut_loss(ignores=False, reduction="sum")
    cut_loss(shift=True, reduction="none")
