import os
import subprocess
import sys
import time

import pytest
import torch

from lightning_pergrad.factors import race

INTERPRETED = """
import torch
from lightning_pergrad.factors.triton_outer import reduce

torch.manual_seed(0)
for dtype, scale in [(torch.float32, 1), (torch.float16, 1000)]:
    left, right = (torch.randn(3, 70, 45) * scale).to(dtype).mT, torch.randn(45, 3, 9).to(dtype).transpose(0, 1)
    want = torch.einsum("btp,btd->bpd", left.double(), right.double()).flatten(1)
    sq_norms, total = reduce(left, right)
    torch.testing.assert_close(sq_norms.double(), want.square().sum(1), rtol=1e-5, atol=0)
    torch.testing.assert_close(total.double(), want.sum(0), rtol=0, atol=1e-4 * scale)
"""


def test_the_kernel_in_the_interpreter():
    pytest.importorskip("triton")
    subprocess.run([sys.executable, "-c", INTERPRETED], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_kernel_compiles_ahead_of_time(capability, dtype, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from lightning_pergrad.factors.triton_outer import RUN, TILE, kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"TILE": TILE, "RUN": RUN, "PRECISION": "ieee"}
    signature = dict.fromkeys(kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
    signature |= {"left": f"*{dtype}", "right": f"*{dtype}", "total": "*fp32", "sq_norms": "*fp32"}
    built = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32))
    assert f"sm_{capability}" in built.asm["ptx"]
    assert built.asm["cubin"]
    assert ("mma" in built.asm["ptx"]) == (dtype == "bf16")


@pytest.mark.parametrize(("value", "seconds", "wins"), [(1, 1, True), (1, 9, False), (2, 1, False), (None, 1, False)])
def test_the_faster_correct_method_is_kept(value, seconds, wins, monkeypatch):
    clock, calls = [0], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def method(name, value, seconds):
        calls.append(name)
        clock[0] += seconds
        return (torch.ones(2) * value,)

    methods = object(), lambda: method("torch", 1, 5), lambda: method("kernel", value, seconds), 1e-4
    assert race.faster(*methods)[0].tolist() == [1, 1]
    calls.clear()
    assert race.faster(*methods)[0].tolist() == [1, 1]
    assert calls == ["kernel" if wins else "torch"]
