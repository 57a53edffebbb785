import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from lightning_pergrad import Monitor, PerGradCallback, capture
from lightning_pergrad.statistics.step_table import build_table
from tests import oracle
from tests.training import Task, dataset, fit, loader, losses, network


def step(net, batches, loss, **options):
    net.zero_grad()
    with Monitor(net, strict=True, **options) as monitor:
        for x, y in batches:
            with monitor.capture((x, y)):
                monitor.watch(loss(net(x), y)).backward()
        monitor.step()
    return monitor.last


def split(sizes):
    x, y, _ = dataset(sum(sizes)).tensors
    return list(zip(x.double().split(sizes), y.split(sizes), strict=True)), x.double(), y


def summed(out, y):
    return F.cross_entropy(out, y, reduction="sum")


@settings(max_examples=10)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=4))
def test_under_step_mean_the_split_of_a_step_changes_nothing(sizes):
    net, (batches, x, y) = network().double(), split(sizes)
    rows = oracle.flat(oracle.per_example(net, (x, y), losses))
    last = step(net, batches, lambda out, y: summed(out, y) / len(x), reduction="step_mean")
    oracle.assert_close(last.norms, rows.norm(dim=1), 1e-9)
    oracle.assert_close(last.variance, rows.var(0).sum(), 1e-9)
    assert last.weights.tolist() == pytest.approx([1 / len(x)] * len(x))


def test_ranks_with_unequal_numbers_of_examples_weigh_each_alike():
    net, (batches, x, y) = network().double(), split([2, 6])
    rows, tables = oracle.flat(oracle.per_example(net, (x, y), losses)), []
    for batch in batches:  # As under DDP, whose mean over 2 ranks the loss makes up for.
        own = step(net, [batch], lambda out, y: summed(out, y) * 2 / 8, reduction="step_mean")
        tables += own._joined.rows
    table = build_table([own._joined._replace(rows=tables)])
    np.testing.assert_allclose(table.examples.norms, rows.norm(dim=1))
    np.testing.assert_allclose(table.examples.weights, 1 / 8)
    assert table.sq_norms.sum() == pytest.approx(rows.square().sum(1).mean().item())


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_trainers_own_division_is_undone_under_step_mean(accumulation):
    class Divided(Task):
        def training_step(self, batch, batch_idx):
            return summed(self.net(batch[0]), batch[1]) / 8

    task, callback = Divided(), PerGradCallback(reduction="step_mean", strict=True)
    steps = fit(task, loader(8, 8 // accumulation), callback, accumulate_grad_batches=accumulation)
    oracle.assert_close(steps[0].norms, task.expected(0)[0], 1e-4)


def each(out, y):
    return F.cross_entropy(out, y, reduction="none")


LOSSES = {
    "a fused sum": (summed, "sum"),
    "a sum": (lambda out, y: each(out, y).sum(), "sum"),
    "half the squares": (lambda out, y: 0.5 * out.square().sum(), "sum"),
    "two sums": (lambda out, y: F.mse_loss(out, out.detach() * 0, reduction="sum") - out.sum(), "sum"),
    "over the step's examples": (lambda out, y: out[:, :2].square().sum() / 12, "step_mean"),
    "over the step's elements": (lambda out, y: out.square().sum() / torch.tensor(36), "step_mean"),
    "over the step's targets": (lambda out, y: summed(out, y) * (1 / 12), "step_mean"),
    "a mean": (F.cross_entropy, None),
    "a sum over its size": (lambda out, y: summed(out, y) / len(y), None),
    "a sum over its elements": (lambda out, y: out.square().sum() / out.numel(), None),
    "divided first": (lambda out, y: (each(out, y) / len(y)).sum(), None),
    "a sum of means": (lambda out, y: out.square().mean(0).sum(), None),
    "a mean and a sum": (lambda out, y: F.cross_entropy(out, y) + out.sum(), None),
    "a sum of pooled values": (lambda out, y: (out.T @ out).repeat(4, 1).square().sum(), None),
    "in a checkpoint": (lambda out, y: checkpoint(lambda o: summed(o, y) / len(y), out, use_reentrant=False), None),
}


def advice(caught):
    return [str(w.message).rpartition("=")[2].strip("'.") for w in caught if "Pass reduction" in str(w.message)]


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_is_no_mean_is_named_and_no_other(name):
    loss, fitting = LOSSES[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(network().double(), split([4, 4, 4])[0], loss)
        step(network().double(), split([4, 4, 4])[0], loss, reduction=fitting or "mean")
    assert advice(caught) == [fitting] * bool(fitting)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_under_a_trainer_the_notice_comes_once(reduction):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(Task(reduction=reduction), loader(64), accumulate_grad_batches=4)
    assert advice(caught) == ["sum"] * (reduction == "sum")


def test_one_batch_has_no_step_to_be_divided_by():
    with pytest.raises(ValueError, match="Monitor or a callback"):
        capture(network(), torch.ones(2, 6), reduction="step_mean")
