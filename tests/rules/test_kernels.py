"""Kernels that the dispatcher does not see, and libraries that are built on them."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

from lightning_pergrad import keeps_examples_apart
from lightning_pergrad.plan.cache import PLANS
from tests import oracle
from tests.oracle import Net, assert_norms, measure


def raw_sine():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            out = x.new_empty(x.numel() // x.shape[-1], x.shape[-1])
            np.sin(x.detach().numpy().reshape(out.shape), out=out.numpy())
            return out

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad.view(x.shape) * x.cos()

    return Sine


def twice(function):
    return Net(lambda m, x: function(m.b(function(m.a(x)))), a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def test_a_raw_kernel_is_named_until_it_is_declared():
    model = twice((function := raw_sine()).apply)
    assert "keeps_examples_apart" in assert_norms(model, (randn(4, 4, 4),), partly=True).uncovered["b.weight"]
    assert keeps_examples_apart(function) is function
    for _ in range(5):
        roles = PLANS.roles_assigned
        assert not assert_norms(model, (randn(4, 4, 4),)).coupled
    assert PLANS.roles_assigned == roles


def test_a_declared_operator():
    @torch.library.custom_op("pergrad_test::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    doubled.register_autograd(lambda _, grad: 2 * grad)
    model = twice(doubled)
    assert "pergrad_test::doubled is not known" in measure(model, (randn(4, 4),)).uncovered["b.weight"]
    keeps_examples_apart(torch.ops.pergrad_test.doubled)
    for _ in range(4):
        assert_norms(model, (randn(4, 4),))


def test_a_declared_function_of_numpy():
    @keeps_examples_apart
    def mirrored(x):
        return torch.from_numpy(x.numpy()[:, ::-1].copy())

    model = Net(lambda m, x: m.a(mirrored(x.flip(0))).flip(0), a=nn.Linear(4, 4))
    for _ in range(5):
        assert_norms(model, (randn(4, 4),))


def test_a_module_cannot_be_declared():
    with pytest.raises(TypeError, match=r"autograd\.Function, an operator or a function"):
        keeps_examples_apart(nn.Linear(4, 4))


@pytest.mark.parametrize("raw", [False, True])
def test_the_weight_of_a_fused_loss_is_named(raw):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(2 * x.T @ x @ weight)
            losses = torch.zeros(len(x))
            (losses.numpy() if raw else losses)[:] = (x @ weight).square().sum(1)
            return losses.sum()

        @staticmethod
        def backward(ctx, grad):
            return None, grad * ctx.saved_tensors[0]

    model = Net(lambda m, x: Fused.apply(x, m.w) + m.a(x).sum(), w=randn(4, 4), a=nn.Linear(4, 4))
    for _ in range(4):
        step = measure(model, (randn(4, 4),), lambda model, x: model(x))
        assert list(step.uncovered) == ["w"]
        assert ("keeps_examples_apart" if raw else "Use an unfused loss") in step.uncovered["w"]


@pytest.mark.parametrize("max_bytes", [1 << 20, 600, 100])
def test_a_chunked_head_is_exact_in_bounded_memory_or_named(max_bytes):
    def losses(model, x):
        parts = (checkpoint(lambda rows: model(rows).logsumexp(2), rows, use_reentrant=False) for rows in x.chunk(8, 1))
        return sum(part.sum(1) for part in parts)

    step = assert_norms(nn.Linear(4, 8, bias=False), (randn(4, 16, 4),), losses, partly=True, max_bytes=max_bytes)
    assert bool(step.uncovered) == (max_bytes < 4 * 4 * 32)


@pytest.fixture
def flash_attention():
    """An operator with the name and the leading arguments of flash-attn's."""

    def attend(q, k, v, cu_seqlens_q, cu_seqlens_k):
        sequences = torch.bucketize(torch.arange(len(q)), cu_seqlens_q, right=True)
        heads = (each.transpose(0, 1) for each in (q, k, v))
        return F.scaled_dot_product_attention(*heads, sequences[:, None] == sequences).transpose(0, 1).contiguous()

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.inputs = inputs
            return torch.ops.flash_attn._flash_attn_varlen_forward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return *torch.func.vjp(lambda *qkv: attend(*qkv, *ctx.inputs[3:]), *ctx.inputs[:3])[1](grad), None, None

    with torch.library._scoped_library("flash_attn", "FRAGMENT") as library:
        arguments = "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k"
        library.define(f"_flash_attn_varlen_forward({arguments}) -> Tensor")
        library.impl("_flash_attn_varlen_forward", attend, "CPU")
        yield Attention.apply


def test_flash_attention_couples_examples_only_if_a_sequence_has_several(flash_attention):
    def forward(m, x):
        rows = m.a(x).view(16, 2, 2)
        return m.b(flash_attention(rows, rows.sin(), rows.cos(), m.offsets, m.offsets).view(4, 4, 4))

    model = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    for offsets in ([0, 4, 8, 12, 16], [0, 1, 4, 8, 12, 16]) * 2:
        model.offsets = torch.tensor(offsets)
        assert not assert_norms(model, (randn(4, 4, 4),)).coupled
    model.offsets = torch.tensor([0, 3, 8, 12, 16])
    assert measure(model, (randn(4, 4, 4),)).coupled == ["attention mixes the examples of a batch"]


def test_liger_and_cut_cross_entropy_in_tritons_interpreter():
    if not all(map(importlib.util.find_spec, ("liger_kernel", "cut_cross_entropy"))):
        pytest.skip("needs liger-kernel and cut-cross-entropy")
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-m", "tests.rules.interpreted"], env=environment, check=True)


def test_adapters_on_weights_that_bitsandbytes_has_quantised():
    bnb = pytest.importorskip("bitsandbytes")
    frozen = [bnb.nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32).to("cpu") for _ in range(2)]
    adapters = [nn.Sequential(nn.Linear(64, 2), nn.Linear(2, 64)) for _ in frozen]

    def forward(m, x):
        for base, adapter in zip(m.frozen, m.adapters, strict=True):
            x = (base(x) + adapter(x)).tanh()
        return x

    model = Net(forward, frozen=nn.ModuleList(frozen).requires_grad_(False), adapters=nn.ModuleList(adapters))
    for _ in range(4):
        assert not assert_norms(model, (randn(4, 4, 64),)).coupled


def test_torchaos_float8_weights_are_named_and_the_rest_is_measured():
    float8 = pytest.importorskip("torchao.float8")
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16))
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))
    step = assert_norms(model, (randn(4, 4, 16),), partly=True, rtol=0.1)
    assert sorted(step.uncovered) == ["0.weight", "2.weight"]
    assert "keep that layer in bfloat16" in step.uncovered["0.weight"]


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs a later torch")
@pytest.mark.parametrize("chunked", [False, True])
def test_torchs_linear_cross_entropy(chunked):
    def loss(m, x, y):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=4) if chunked else None
        return F.linear_cross_entropy(m[0](x).flatten(0, 1), m[1].weight, y.flatten(), options=options)

    model, batch = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 6, False)), (randn(4, 4, 4), torch.randint(6, (4, 4)))
    want = oracle.per_example(model, batch, lambda m, x, y: F.cross_entropy(m(x).mT, y, reduction="none").mean(1))
    for _ in range(4):
        step = measure(model, batch, loss)
        assert list(step.uncovered) == (["1.weight"] if chunked else [])
        oracle.assert_close(step.param_norms, oracle.norms_of({name: want[name] for name in step.param_norms}))


def test_a_known_librarys_function_is_wrapped_only_while_a_batch_is_measured(monkeypatch):
    class ApplyRotaryEmb(torch.autograd.Function):
        __module__ = "flash_attn.layers.rotary"

        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(2 * x.detach().numpy())

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    monkeypatch.setitem(sys.modules, ApplyRotaryEmb.__module__, sys)
    own = ApplyRotaryEmb.forward
    assert_norms(twice(ApplyRotaryEmb.apply), (randn(3, 4),))
    assert ApplyRotaryEmb.forward is own
