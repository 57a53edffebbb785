"""Like uses that wait, and are reduced together."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

from lightning_pergrad import capture
from lightning_pergrad.backward.reducers import LikeUses
from lightning_pergrad.factors import costs
from lightning_pergrad.rules import rows
from tests import oracle
from tests.oracle import Net, assert_norms
from tests.rules.test_layers import trained


def stack(depth=3, width=4):
    layers = (layer for _ in range(depth) for layer in (nn.Linear(width, width), trained(nn.LayerNorm(width))))
    return nn.Sequential(*layers)


@pytest.fixture
def reduced(monkeypatch):
    """The number of uses in each reduction."""
    counts, joined, one = [], LikeUses._reduce_joined, LikeUses._reduce_one
    monkeypatch.setattr(LikeUses, "_reduce_joined", lambda *args: [counts.append(len(args[1].grads)), joined(*args)])
    monkeypatch.setattr(LikeUses, "_reduce_one", lambda *args: [counts.append(1), one(*args)])
    return counts


def settle(model, batch, reduced, **options):
    for _ in range(3):
        reduced.clear()
        assert_norms(model, batch, **options)
    return sorted(reduced)


WAYS = {
    "examples first": lambda m, x: m.body(x),
    "positions first": lambda m, x: m.body(x.transpose(0, 1).contiguous()).transpose(0, 1),
    "checkpointed": lambda m, x: checkpoint(m.body, x, use_reentrant=False),
}


@pytest.mark.parametrize("way", WAYS)
def test_one_grouping_serves_any_length(way, reduced):
    model = Net(WAYS[way], body=stack())
    settle(model, (randn(4, 3, 4),), reduced)
    for length in (5, 2, 9):
        reduced.clear()
        assert_norms(model, (randn(4, length, 4),))
        assert reduced == [3, 3]


def test_uses_that_were_alike_by_chance_are_told_apart(reduced):
    model = Net(lambda m, x, y: m.a(x).sum(1) * m.b(y).sum(1), a=stack(2), b=stack(2))
    assert settle(model, (randn(4, 3, 4), randn(4, 3, 4)), reduced) == [4, 4]
    assert settle(model, (randn(4, 3, 4), randn(4, 6, 4)), reduced) == [2, 2, 2, 2]


def test_models_of_one_form_and_other_shapes_take_turns():
    def model(*kernels):
        return nn.Sequential(*(nn.Conv1d(4, 4, kernel, 2, 1) for kernel in kernels))

    models = model(3, 3), model(4, 4), model(3, 4)
    for each in models * 4:
        assert_norms(each, (randn(4, 4, 8),))


def test_a_parameter_with_a_hook_leaves_the_rest_of_its_group_together(reduced):
    model = stack()
    model[2].weight.register_hook(lambda _: None)
    assert settle(model, (randn(4, 3, 4),), reduced) == [2, 3]


def test_scales_whose_other_side_was_broadcast(reduced):
    model = Net(lambda m, x: x[..., :1] * m.a + x.sin() * m.b + x.cos() * m.c, a=randn(4), b=randn(4), c=randn(4))
    assert settle(model, (randn(4, 3, 4),), reduced) == [1, 1, 1]


def test_what_waits_stays_within_its_budget(reduced, monkeypatch):
    monkeypatch.setattr(costs, "CPU", dataclasses.replace(costs.CPU, waiting=4 * 2 * 4 * 3 * 4 * 4))
    counts = settle(stack(8), (randn(4, 3, 4),), reduced)
    assert sum(counts) == 16
    assert max(counts) == 2


def test_a_second_pass_that_nobody_announced_finds_each_parameters_part():
    model, x = stack(), randn(4, 3, 4)
    want = oracle.per_example(model, (x,), lambda m, x: (m(x).square() + m(x).sin()).sum((1, 2)))
    for _ in range(4):
        with capture(model, x, reduction="sum") as step:
            step.backward(model(x).square().sum())
            step.backward(model(x).sin().sum())
        oracle.assert_close(step.param_norms, oracle.norms_of(want))


def test_the_names_are_one_object_in_the_order_of_the_backward_pass():
    model = stack()
    first, *later = [oracle.measure(model, (randn(4, length, 4),))._result().names for length in (3, 3, 3, 5)]
    assert all(names is first for names in later)
    assert [name[0] for name in first[::2]] == list("543210")


@pytest.mark.parametrize("lengths", [(3, 1, 2, 4), (1, 0, 2, 3), (900, 2, 3, 1, 2, 1, 2, 3)], ids=str)
@pytest.mark.parametrize("front", [(), (1,)], ids=["rows", "one packed row"])
def test_ragged_rows_are_arranged_once_a_step_and_reduced_together(lengths, front, reduced, monkeypatch):
    model, sent, on_device = stack(8, 8), [], rows.on_device
    monkeypatch.setattr(rows, "on_device", lambda array, device: [sent.append(array), on_device(array, device)][1])
    for step in range(3):
        owners = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths).roll(-(step > 1) * 2))
        x = randn(len(owners), 8)

        def losses(model, x, owners=owners):
            terms = model(x.view(*front, *x.shape)).sin().sum(-1).flatten()
            return terms.new_zeros(len(lengths)).index_add(0, owners, terms)

        want = oracle.per_example(model, (x,), losses, len(lengths))
        reduced.clear(), sent.clear(), rows._send_once.cache_clear()
        with capture(model, x, batch_size=len(lengths), examples=lambda x, owners=owners: {x: owners}) as measured:
            measured.backward(losses(model, x).mean())
        oracle.assert_close(measured.param_norms, oracle.norms_of(want))
    assert reduced == [8, 8]
    assert len(sent) == (2 if max(lengths) < 900 else 4)


def test_sparse_inputs():
    model = Net(lambda m, x: F.linear(x.to_sparse(), m.a) * F.linear(x.to_sparse(), m.b), a=randn(4, 4), b=randn(4, 4))
    for _ in range(3):
        assert_norms(model, (randn(4, 4),), partly=True)
