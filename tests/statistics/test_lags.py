"""The signal from successive gradients, on quadratic losses whose true gradient is known at every step."""

import numpy as np
import pytest

from lightning_pergrad.statistics.lags import LaggedSignal, Momentum, Trail


def descend(momentum, rates, steps=3000):
    """Each coordinate has its own rate times curvature. Returns the estimator, and the estimate over the truth."""
    random, lags = np.random.default_rng(0), LaggedSignal()
    true, velocity, found = np.zeros(len(rates)), 0, []
    for _ in range(steps):
        gradient = true + random.standard_normal(len(rates))
        # A loss scale that keeps changing makes no difference.
        trail = Trail(gradient * random.choice([1, 1024]), momentum, True)
        found.append((lags.add(trail, gradient @ gradient), true @ true))
        velocity = momentum.beta * velocity + gradient
        true = true - rates * (gradient + momentum.beta * velocity if momentum.nesterov else velocity)
    estimate, truth = np.mean(found[500:], 0)
    return lags, estimate / truth


@pytest.mark.parametrize(
    "momentum", [Momentum(0), Momentum(0.5), Momentum(0.5, 1), Momentum(0.9), Momentum(0.9, 1), Momentum(0.98)], ids=str
)
@pytest.mark.parametrize("steepest", [0.3, 1])
def test_the_estimate_is_within_its_stated_bias(momentum, steepest):
    lags, ratio = descend(momentum, (1 - momentum.beta) * np.geomspace(0.1, steepest, 200))
    assert 1 / lags.bias < ratio < lags.bias < 1.6
    assert not lags.overshoots


def test_steps_that_undo_the_gradient_under_momentum_are_noticed():
    assert descend(Momentum(0.9, 1), np.full(200, 0.6), 600)[0].overshoots


def test_no_product_spans_a_gap():
    lags, sketch = LaggedSignal(), np.ones(4)
    found = [lags.add(Trail(sketch, Momentum(0.9), step != 4), 4.0) for step in range(8)]
    np.testing.assert_allclose(found, [np.nan, np.nan, 4, 4] * 2)
