import numpy as np
import pytest

from lightning_pergrad.statistics.draws import DrawTest
from tests.statistics.steps import step_table


def findings(size, steps, **traits):
    """What is found after any step. Each trait is a function of a random generator and the step."""
    test, random, found = DrawTest(), np.random.default_rng(size), set()
    for step in range(steps):
        norms = 0.99**step * random.exponential(size=size) ** 3
        test.add(step_table(norms, **{name: make(random, step) for name, make in traits.items()}), [True])
        found.add(test.finding(coupled=False))
    return {why.detail for why in found if why}


@pytest.mark.parametrize("size", [2, 5, 64])
def test_random_draws_with_rare_classes_heavy_tails_and_padding_are_never_named(size):
    def padded(random, _):
        lengths = random.lognormal(size=size)
        return np.sqrt(lengths / lengths.max())

    assert not findings(
        size,
        700,
        labels=lambda random, _: random.random(size) < 0.02,
        levels=padded,
        roughness=lambda random, _: random.pareto(1.5, size),
        input_sketches=lambda random, _: random.standard_t(2, (size, 32)),
    )


def test_batches_of_one_class_or_of_all_in_turn_are_named():
    assert findings(20, 30, labels=lambda _, step: np.full(20, step // 10)) == {
        "the examples of a batch have similar labels"
    }
    assert findings(20, 30, labels=lambda *_: np.arange(20) % 10) == {"every batch has the same mix of labels"}


def test_a_little_in_common_is_enough_in_a_large_batch():
    def inputs(random, _):
        return random.normal(size=(256, 32)) + 0.15 * random.normal(size=32)

    assert findings(256, 20, input_sketches=inputs) == {"the examples of a batch have similar inputs"}
