import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lightning_pergrad.factors import ConvGeometry
from tests.oracle import assert_close

kernels = pytest.importorskip("lightning_pergrad.factors.triton_kernels")


def check_kernels(device, dtype):
    """Each kernel, with sizes that fill no tile, against double precision."""

    def randn(*shape):
        return torch.randn(shape, device=device).to(dtype)

    for positions, height, width in [(150, 45, 9), (70, 700, 900), (1, 20, 20)]:
        left, right = 1000 * randn(3, height, positions).mT, randn(positions, 3, width).transpose(0, 1)
        want = (left.double().mT @ right.double()).square().sum((1, 2))
        assert_close(kernels.outer_sq_norms(left, right), want)

    for stride, padding in [(1, 1), (2, 0)]:
        inputs, weight = randn(2, 20, 9, 7), torch.zeros(5, 20, 3, 3, dtype=torch.float64, device=device)
        outputs = F.conv2d(inputs.double(), weight.requires_grad_(), None, stride, padding)
        grads = randn(*outputs.shape)
        rows = [torch.autograd.grad(outputs[i], weight, grads[i].double(), retain_graph=True)[0] for i in range(2)]
        sides = (side.contiguous(memory_format=torch.channels_last) for side in (inputs, grads))
        geometry = ConvGeometry(weight.shape, (stride,) * 2, (padding,) * 2, (1, 1), 1)
        assert_close(kernels.conv_sq_norms(*sides, geometry), torch.stack(rows).square().sum((1, 2, 3, 4)))

    for dims, statistics in [((1, 2), (2, 30, 10, 1)), ((2, 3), (2, 30, 1, 1))]:
        (grads, inputs), (rstd, mean) = randn(2, 2, 30, 10, 40), torch.rand(2, *statistics, device=device)
        wide = grads.double()
        terms = wide * inputs, wide * inputs * rstd, wide * (inputs - mean) * rstd
        for count, want in enumerate(terms, 1):
            assert_close(kernels.summed_products(grads, dims, *(inputs, rstd, mean)[:count]), want.sum(dims))


def test_the_kernels_in_the_interpreter():
    code = "import torch; from tests.factors.test_triton import check_kernels; check_kernels('cpu', torch.float16)"
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.parametrize(
    ("name", "inputs", "constants"),
    [
        ("formed_kernel", 2, {"SIDE": 3, "STRIDE": 2, "PAD": 1, "M": 128, "N": 64, "K": 64}),
        ("gram_kernel", 2, {"M": 64, "K": 64}),
        ("sums_kernel", 4, {"TERMS": 4, "BY_CHANNEL": True, "SPAN": 256, "M": 64, "K": 32}),
    ],
)
def test_a_kernel_compiles_ahead_of_time(name, inputs, constants, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(kernels, name)
    signature = dict.fromkeys(kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
    signature |= dict.fromkeys(kernel.arg_names[:inputs], "*bf16") | {"out": "*fp32"}
    built = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", 80, 32))
    assert built.asm["cubin"]
    assert ("mma" in built.asm["ptx"]) == (name != "sums_kernel")
