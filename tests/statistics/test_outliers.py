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


def run(levels, size=32, every=1, odd=None):
    """The flags and the blow-up of a run whose steps have norms at these levels. `odd` maps steps to a factor."""
    detector, random, flags = Detector(), np.random.default_rng(0), []
    for step in range(every - 1, len(levels), every):
        norms = levels[step] * random.lognormal(0, 0.4, size)
        norms[-1] *= (odd or {}).get(step, 1)
        table = step_table(norms, ids=np.arange(size) + step * size)
        table.facts[0] = table.facts[0]._replace(step=step)
        flags += [(outlier.step, outlier.position) for outlier in detector.flag(table).values()]
    return flags, detector.watch.latest


RUINED = [*[1] * 301, 1e3, 1e8, 1e20, *[np.nan] * 30]


@pytest.mark.parametrize("size", [1, 2, 8, 64])
def test_the_first_culprit_of_a_blow_up_is_the_only_one_flagged(size):
    flags, blow_up = run(RUINED, size, odd={300: 100})
    assert flags == [(300, size - 1)]
    assert blow_up == {"step": 300, "position": size - 1, "sample": 301 * size - 1, "unmeasured": None}


@pytest.mark.parametrize("levels", [RUINED, [*[1] * 301, *[1e4] * 30]], ids=["not finite", "finite"])
def test_a_blow_up_between_measured_steps_blames_nobody(levels):
    assert run(levels, every=10) == ([], {"step": 309, "position": None, "sample": None, "unmeasured": [300, 308]})
    assert run([1] * 320, every=10, odd={309: 100}) == ([(309, 31)], None)


def test_a_gradual_divergence_blames_nobody():
    flags, blow_up = run([*[1] * 100, *1.4 ** np.arange(60), np.inf, np.nan])
    assert (flags, blow_up["position"]) == ([], None)
    assert 100 < blow_up["step"] < 105


@pytest.mark.parametrize("step", [0, 1, 5])
@pytest.mark.parametrize("size", [8, 32])
def test_an_outlier_among_the_first_examples_is_flagged(size, step):
    assert run([1] * 20, size, odd={step: 100}) == ([(step, size - 1)], None)


def test_the_first_examples_of_a_model_that_fits_most_of_them_are_not_flagged():
    random = np.random.default_rng(0)
    counts = [len(Detector().flag(step_table(random.lognormal(-6, 2.5, 256).clip(max=9), 8))) for _ in range(20)]
    assert sum(counts) <= 5


@pytest.mark.parametrize("loss_factor", [0.97, 1.3], ids=["while the loss falls", "while it rises"])
def test_norms_that_keep_growing_are_a_blow_up_only_if_the_loss_rises(loss_factor):
    random, detector = np.random.default_rng(0), Detector()
    for step in range(40):
        norms, terms = (
            random.lognormal(0.25 * max(step - 10, 0), 0.1, 32),
            np.full(32, loss_factor ** max(step - 10, 0)),
        )
        table = step_table(norms, terms=terms, weights=1 / 32)
        table.facts[0] = table.facts[0]._replace(step=step)
        detector.flag(table)
    assert (detector.watch.latest is not None) == (loss_factor > 1)
