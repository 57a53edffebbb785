"""Compiled models on a CUDA device."""

import pytest
import torch
from torch import nn

from tests import oracle, pretend_cuda

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_compiled_steps_match(losses, rtol, **options):
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 8)).cuda()
    compiled = torch.compile(losses, **options)
    for _ in range(5):
        batch = (torch.randn(6, 12, 32, device="cuda"),)
        want = oracle.norms_of(oracle.per_example(model, batch, losses))
        oracle.assert_close(oracle.measure(model, batch, compiled).param_norms, want, rtol)


def test_under_autocast():
    def losses(model, x):
        with torch.autocast("cuda", torch.bfloat16):
            return oracle.squares(model, x)

    assert_compiled_steps_match(losses, 3e-2, backend="aot_eager" if pretend_cuda.is_installed() else "inductor")


@pytest.mark.skipif(pretend_cuda.is_installed(), reason="only a real GPU has Inductor's kernels and CUDA graphs")
def test_inside_cuda_graphs():
    assert_compiled_steps_match(oracle.squares, 1e-3, mode="reduce-overhead")
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
