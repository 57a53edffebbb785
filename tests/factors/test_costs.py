"""The model by which methods are chosen, and the benchmark that times whole steps by it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_pergrad.factors import Outer, costs
from lightning_pergrad.factors.costs import Method

widths = st.integers(1, 20_000)


def product(size, positions, height, width):
    return costs.Product(costs.H100, 2, size, positions, height, width, height + width)


@pytest.mark.parametrize(
    ("shape", "by_kernel", "method"),
    [
        ((8, 1024, 768, 3072), True, Method.FUSED),
        ((8, 1024, 768, 3072), False, Method.FUSED),
        ((64, 16, 4096, 4096), True, Method.GRAM),
        # Writing each example's gradient would take several times as long as the whole layer.
        ((32, 128, 768, 768), False, Method.GRAM),
    ],
)
def test_long_sequences_are_fused_and_short_ones_are_not(shape, by_kernel, method):
    assert costs.choose(product(*shape), by_kernel, True).method is method


@given(st.integers(1, 300), st.integers(201, 10_000), widths, widths, st.booleans())
def test_beyond_200_positions_no_layer_gains_more_than_a_tenth(size, positions, height, width, by_kernel):
    sizes = product(size, positions, height, width)
    choice = costs.choose(sizes, by_kernel, True)
    if choice.method is not Method.FUSED:  # The factor is then reduced like any other.
        choice = costs.choose(sizes, by_kernel, False)
    assert choice.multiply_adds <= 0.1 * 3 * size * positions * height * width


def test_a_small_weight_still_fills_the_device():
    tiles = costs.tiling(product(128, 3136, 64, 64), summed=True)
    assert 128 // tiles.run >= 64


@given(st.integers(1, 70), st.sampled_from([1, 2, 4, 16]))
def test_gram_matrices_in_bands(positions, bands):
    torch.manual_seed(0)
    left, right = torch.randn(2, 3, positions, 5, dtype=torch.float64)
    torch.testing.assert_close(Outer(left, right).by_gram(bands), (left.mT @ right).square().sum((1, 2)))


def test_the_modelled_step_of_one_layer_is_what_the_published_rates_give():
    pytest.importorskip("triton")
    modelled = pytest.importorskip("benchmarks.modelled")
    layer = torch.nn.Linear(4096, 4096, bias=False, device="meta", dtype=torch.bfloat16)
    x = torch.zeros(8, 2048, 4096, device="meta", dtype=torch.bfloat16)
    with torch.no_grad(), modelled.Ledger([], is_causal=False) as ledger:
        layer(x).relu()
    assert ledger.seconds == pytest.approx(2 * 8 * 2048 * 4096**2 / 989e12 + 2 * x.nbytes / 3.35e12)
    assert ledger.peak == pytest.approx(2 * x.nbytes)
    y = torch.zeros(8, 2048, device="meta", dtype=torch.long)
    plain = modelled.model_step(layer, x, y)
    *_, fused = [modelled.model_step(layer, x, y, modelled.with_our_kernels) for _ in range(3)]
    assert fused.multiply_adds == plain.multiply_adds
    assert plain.seconds < fused.seconds
