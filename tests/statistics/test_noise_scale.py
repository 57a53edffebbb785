import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_pergrad import Monitor, NoiseScale


def estimates(steps, runs, mean, size=16, width=10):
    """Gradients `N(mean, I)`, whose noise scale is `1 / mean²`."""
    grads = mean + torch.randn(steps, runs, size, width)
    variance = grads.var(2).sum(2)
    return variance, grads.mean(2).square().sum(2) - variance / size


def test_linear_regression_lands_on_its_closed_form():
    model = nn.Linear(5, 1, bias=False)
    signal = float(model.weight.detach().square().sum())
    with Monitor(model, strict=True) as monitor:
        for _ in range(400):
            x, y = torch.randn(64, 5), torch.randn(64, 1)
            with monitor.capture((x, y)):
                monitor.watch((model(x) - y).square().mean()).backward()
            monitor.step()
            model.zero_grad()
    scales = monitor.noise_scales()
    assert scales[""][0] == pytest.approx((6 * signal + 5) / signal, rel=0.1)
    assert scales["weight"] == pytest.approx(scales[""])


@pytest.mark.parametrize("steps", [10, 100])
def test_the_interval_covers_as_often_as_it_claims(steps):
    metric = NoiseScale(600)
    metric.update(*estimates(steps, 600, 0.2))
    _, lower, upper = metric.estimate()
    assert 0.91 < ((lower <= 25) & (upper >= 25)).double().mean() < 0.99


def test_without_a_signal_there_is_only_a_lower_bound():
    metric = NoiseScale(200)
    metric.update(*estimates(100, 200, 0.0))
    scale, lower, upper = metric.estimate()
    assert scale.isnan().double().mean() > 0.93
    assert lower.min() > 16
    assert torch.equal(upper.isinf(), scale.isnan())


def test_it_follows_a_change():
    metric = NoiseScale()
    for steps, mean in [(3000, 1.0), (400, 0.25)]:
        metric.update(*estimates(steps, 1, mean))
    assert float(metric.compute()) == pytest.approx(16, rel=0.15)
    metric.reset()
    assert metric.estimate()[1].isnan()


@given(st.lists(st.tuples(st.floats(0, 1e30) | st.just(math.nan), st.floats(width=32)), min_size=1, max_size=12))
def test_no_input_makes_it_negative_and_steps_may_come_together(steps):
    one_by_one, together = NoiseScale(), NoiseScale()
    for variance, signal in steps:
        one_by_one.update(variance, signal)
    together.update(*torch.tensor(steps, dtype=torch.float64).T)
    assert one_by_one.sums.isfinite().all()
    assert not any(value < 0 for value in one_by_one.estimate())
    torch.testing.assert_close(one_by_one.sums[[0, 1, 3, 4, 6]], together.sums[[0, 1, 3, 4, 6]])
