import numpy as np
import pytest

from lightning_pergrad.statistics.outliers import Detector
from tests.statistics.steps import step_table


def flagged(detector, norms, **known):
    return [outlier.position for outlier in detector.flag(step_table(norms, **known)).values()]


@pytest.mark.parametrize("drift", [0.99, 1.0, 1.01])
def test_skewed_norms_that_drift_are_seldom_flagged_and_a_spike_always_is(drift):
    detector, random = Detector(), np.random.default_rng(0)
    steps = [drift**step * random.exponential(size=64) ** 1.5 for step in range(500)]
    assert sum(len(flagged(detector, norms)) for norms in steps) < 500 * 64 / 1000
    for _ in range(50):
        assert 7 in flagged(detector, np.where(np.arange(64) == 7, 255 * drift**500, steps[-1]))


def test_the_threshold_follows_a_jump_of_all_norms():
    detector = Detector()
    counts = [len(flagged(detector, np.full(64, 1.0 if step < 70 else 50.0))) for step in range(80)]
    assert counts[70] == 64
    assert sum(counts) <= 128


def test_length_alone_is_no_outlier():
    detector, usual = Detector(), np.full(64, 20.0)
    for _ in range(10):
        detector.flag(step_table(np.ones(64), targets=usual))
    assert flagged(detector, [10, 4, 10, 100], targets=np.array([200.0, 1, 20, 200])) in ([2, 3], [3, 2])


def test_a_bad_input_is_blamed_for_spoiling_the_others_and_broken_weights_blame_nobody():
    detector, spoiled = Detector(), np.full(4, np.nan)
    assert flagged(detector, spoiled, levels=np.array([1, 1, np.inf, 1])) == [2]
    assert flagged(detector, spoiled) == []
