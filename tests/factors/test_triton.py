import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from lightning_pergrad.factors import ConvGeometry, costs
from lightning_pergrad.factors.costs import Tiling
from tests.oracle import assert_close

kernels = pytest.importorskip("lightning_pergrad.factors.triton_kernels")


def check_kernels(device, dtype):
    """Each kernel, with sizes that fill no tile, against double precision."""

    def randn(*shape):
        return torch.randn(shape, device=device).to(dtype)

    def check_fused(want, *arguments):
        norms, total = kernels.condense_and_sum(*arguments)
        assert_close(norms.square().sum(1), want.flatten(1).square().sum(1))
        # The sum is in single precision, and is rounded once.
        torch.testing.assert_close(total, want.sum(0).to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-3)
        assert torch.equal(total, kernels.condense_and_sum(*arguments)[1])

    for positions, height, width in [(150, 45, 9), (70, 700, 900), (1, 20, 20)]:
        left, right = 1000 * randn(3, height, positions).mT, randn(positions, 3, width).transpose(0, 1)
        want = (left.double().mT @ right.double()).square().sum((1, 2))
        assert_close(kernels.outer_sq_norms(left, right), want)

    # More than one block of tiles, and runs of examples that are whole, uneven and single.
    left, right = randn(3, 150, 48).mT, randn(48, 3, 20).transpose(0, 1)
    for tiling in [Tiling(16, 16, 32, 3), Tiling(128, 64, 64, 2), Tiling(64, 64, 32, 1)]:
        with mock.patch.object(costs, "tiling", return_value=tiling):
            check_fused(left.double().mT @ right.double(), left, right)

    for stride, padding, layout in [(1, 1, torch.channels_last), (2, 0, torch.contiguous_format)]:
        inputs, weight = randn(2, 20, 9, 7), torch.zeros(5, 20, 3, 3, dtype=torch.float64, device=device)
        outputs = F.conv2d(inputs.double(), weight.requires_grad_(), None, stride, padding)
        grads = randn(*outputs.shape)
        rows = [torch.autograd.grad(outputs[i], weight, grads[i].double(), retain_graph=True)[0] for i in range(2)]
        sides = [side.contiguous(memory_format=layout) for side in (grads, inputs)]
        geometry = ConvGeometry(weight.shape, (stride,) * 2, (padding,) * 2, (1, 1), 1)
        assert_close(kernels.conv_sq_norms(*sides, geometry), torch.stack(rows).square().sum((1, 2, 3, 4)))
        check_fused(torch.stack(rows), *sides, geometry)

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


PLAIN = {"left_c": 1, "right_c": 1, "SIDE": 0, "STRIDE": 1, "PAD": 0}
SHIFTED = PLAIN | {"SIDE": 3, "STRIDE": 2, "PAD": 1}
CHANNELS_FIRST = {"left_t": 1, "right_t": 1, "SIDE": 0, "STRIDE": 1, "PAD": 0}


@pytest.mark.parametrize(
    ("name", "inputs", "constants", "warps", "capability"),
    [
        ("formed_kernel", 2, PLAIN | {"SUMMED": True, "M": 128, "N": 128, "K": 64}, 8, 80),
        ("formed_kernel", 2, PLAIN | {"SUMMED": True, "M": 128, "N": 128, "K": 64}, 8, 90),
        ("formed_kernel", 2, SHIFTED | {"SUMMED": True, "M": 64, "N": 64, "K": 32}, 4, 90),
        ("formed_kernel", 2, SHIFTED | {"SUMMED": False, "M": 128, "N": 64, "K": 64}, 8, 80),
        ("formed_kernel", 2, CHANNELS_FIRST | {"SUMMED": True, "M": 128, "N": 128, "K": 32}, 8, 90),
        ("gram_kernel", 2, {"M": 64, "K": 64}, 4, 80),
        ("sums_kernel", 4, {"TERMS": 4, "BY_CHANNEL": True, "SPAN": 256, "M": 64, "K": 32}, 4, 80),
    ],
)
def test_a_kernel_compiles_ahead_of_time(name, inputs, constants, warps, capability, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    built = compile_for_a_gpu(name, inputs, constants, warps, capability)
    assembly = built.asm["ptx"]
    assert ("mma" in assembly) == (name != "sums_kernel")
    assert not re.search(r"\s(atom|red)\.", assembly)
    if name == "formed_kernel":
        assert "cp.async" in assembly  # Operands load while the last ones are multiplied.
        assert built.metadata.shared <= 99 << 10  # The most that the smaller GPUs have.
        assert registers_spilled(built, tmp_path) == 0


def compile_for_a_gpu(name, inputs, constants, warps, capability):
    """As for tensors whose rows are aligned."""
    import triton
    from triton.backends.compiler import GPUTarget

    kernel = getattr(kernels, name)
    signature = dict.fromkeys(kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
    signature |= dict.fromkeys(kernel.arg_names[:inputs], "*bf16")
    signature |= {output: "*fp32" for output in ("out", "norms", "sums") if output in signature}
    free = [each.num for each in kernel.params if not each.do_not_specialize and each.name not in constants]
    aligned = {(position,): [["tt.divisibility", 16]] for position in free}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": warps, "num_stages": 3})


def registers_spilled(built, folder):
    import triton

    (folder / "kernel.cubin").write_bytes(built.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
