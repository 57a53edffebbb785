"""A torch whose private names are there, but behave otherwise."""

import pytest
import torch
from torch import nn

from lightning_pergrad import PerGradCallback, capture
from lightning_pergrad.base import torch_internals
from lightning_pergrad.engine.trial_step import torch_fault
from tests.training import Task, loader, trainer

CHANGES = {
    "next_node_number": lambda: 0,
    "at_end_of_pass": lambda _: None,
    "pass_keeps_graph": lambda: False,
    "is_transforming": lambda: False,
    "pop_function_mode": lambda: None,
}


@pytest.fixture(autouse=True)
def fresh_trial():
    torch_fault.cache_clear()
    yield
    torch_fault.cache_clear()


def test_this_torch_passes_whatever_the_caller_has_switched_on_and_no_random_number_is_drawn():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert torch_fault() is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_behaviour_is_refused_without_a_leak(name, monkeypatch):
    monkeypatch.setattr(torch_internals, name, CHANGES[name])
    with pytest.raises(RuntimeError, match="cannot measure under torch"):
        capture(nn.Linear(2, 2), torch.ones(3, 2))
    assert not torch_internals.function_modes()


def test_a_fit_says_so_once_and_trains_as_without_us(monkeypatch):
    def fit(callbacks):
        torch.manual_seed(0)
        trainer(callbacks).fit(task := Task(), loader())
        return list(task.parameters())

    monkeypatch.setattr(torch_internals, "pass_keeps_graph", CHANGES["pass_keeps_graph"])
    with pytest.warns(UserWarning, match="a trial step failed") as said:
        weights = fit([PerGradCallback()])
    assert sum("pergrad" in str(each.message) for each in said) == 1
    assert all(map(torch.equal, weights, fit([])))
