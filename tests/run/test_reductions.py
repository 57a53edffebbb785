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
from tests.training import Task, assert_steps_match, dataset, fit, loader, losses, network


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
    table = build_table([own._joined._replace(rows=tables, ranks=(0, 1))])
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


def kept(out):
    """A mask that follows from each row alone."""
    return (out.detach() * 1000).floor() % 4 > 0


#: The loss of a micro-batch, and its reduction.
LOSSES = {
    "a fused sum": (summed, "sum"),
    "a sum": (lambda out, y: each(out, y).sum(), "sum"),
    "half the squares": (lambda out, y: 0.5 * out.square().sum(), "sum"),
    "the squares over two": (lambda out, y: out.square().sum() / 2, "sum"),
    "two sums": (lambda out, y: F.mse_loss(out, out.detach() * 0, reduction="sum") - out.exp().sum(), "sum"),
    "a sum under a mask": (lambda out, y: (out.square() * kept(out)).sum(), "sum"),
    "a sum of picked elements": (lambda out, y: out.square()[kept(out)].sum(), "sum"),
    "a weighted sum": (lambda out, y: (each(out, y) * (1 + y)).sum(), "sum"),
    "a sum of each example's mean": (lambda out, y: out.square().mean(1).sum(), "sum"),
    "a sum in a loop": (lambda out, y: sum(F.cross_entropy(*row) for row in zip(out, y, strict=True)), "sum"),
    "a mean": (F.cross_entropy, "mean"),
    "a hundred means": (lambda out, y: 100 * F.cross_entropy(out, y), "mean"),
    "a mean of each example's sum": (lambda out, y: out.square().sum(1).mean(), "mean"),
    "a sum over its size": (lambda out, y: summed(out, y) / len(y), "mean"),
    "five sums over their size": (lambda out, y: 5 * summed(out, y) / len(y), "mean"),
    "a sum times its inverse size": (lambda out, y: summed(out, y) * (1 / len(y)), "mean"),
    "a sum over its elements": (lambda out, y: out.square().sum() / out.numel(), "mean"),
    "divided first": (lambda out, y: (each(out, y) / len(y)).sum(), "mean"),
    "weights that sum to one": (lambda out, y: each(out, y) @ torch.full_like(out[:, 0], 1 / len(y)), "mean"),
    "a sum of means": (lambda out, y: out.square().mean(0).sum(), "mean"),
    "in a checkpoint": (lambda out, y: checkpoint(lambda o: summed(o, y) / len(y), out, use_reentrant=False), "mean"),
}


def own_norms(net, x, y, loss):
    """The loss of a batch of one is the example's own, under a mean and under a sum."""
    rows = list(zip(x.split(1), y.split(1), strict=True))
    grads = oracle.per_example(net, (x, y), lambda net, *_: [loss(net(a), b) for a, b in rows])
    return oracle.flat(grads).norm(dim=1)


@pytest.mark.parametrize("name", LOSSES)
def test_the_reduction_is_read_from_the_loss(name):
    (loss, reduction), net, (batches, x, y) = LOSSES[name], network().double(), split([4, 4, 2])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        last = step(net, batches, loss)
    oracle.assert_close(last.norms, own_norms(net, x, y, loss), 1e-9)
    assert last.variance == pytest.approx(step(net, batches, loss, reduction=reduction).variance)
    for _ in range(3):
        with capture(net, (x, y)) as measured:
            measured.backward(loss(net(x), y))
        oracle.assert_close(measured.norms, own_norms(net, x, y, loss), 1e-9)


@pytest.mark.parametrize("sizes", [[4, 4, 4], [1] * 12])
@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y, count: out[:, :2].square().sum() / count,
        lambda out, y, count: out.square().sum() / torch.tensor(3 * count),
        lambda out, y, count: summed(out, y) * (1 / count),
    ],
)
def test_a_sum_over_the_count_of_the_whole_step_is_read_as_such(loss, sizes):
    net, (batches, x, y) = network().double(), split(sizes)
    last = step(net, batches, lambda out, y: loss(out, y, 12))
    oracle.assert_close(last.norms, own_norms(net, x, y, lambda out, y: loss(out, y, 1)), 1e-9)


@pytest.mark.parametrize(
    ("loss", "is_said"),
    [
        (lambda out: out.norm() ** 2, True),
        (lambda out: out.square().nansum(), True),
        (lambda out: 1e-3 * out.square().sum(), True),
        (lambda out: out.square().mean().sqrt(), False),
        (lambda out: out.sigmoid().sum() / out.exp().sum(), False),
        (lambda out: out.square().sum(), False),
    ],
)
def test_a_loss_that_shows_no_reduction_is_not_taken_for_a_mean_in_silence(loss, is_said, capsys):
    fit(type("Unclear", (Task,), {"training_step": lambda self, batch: loss(self.net(batch[0]))})())
    assert capsys.readouterr().out.count("pass reduction='sum'") == is_said


def test_a_reduction_that_is_given_decides():
    net, (batches, x, y) = network().double(), split([4])
    oracle.assert_close(step(net, batches, summed, reduction="mean").norms, 4 * own_norms(net, x, y, summed), 1e-9)


def test_a_sum_over_an_unknown_divisor_is_named():
    with pytest.warns(UserWarning, match="pass reduction='sum'"):
        step(network().double(), split([24])[0], lambda out, y: summed(out, y) / 1.3)


def test_a_layers_norms_within_the_pass_know_of_a_sum():
    net, (_, x, y), seen = network().double(), split([4]), []
    with capture(net, (x, y), on_layer=lambda _, results: seen.append(results.norms)) as measured:
        measured.backward(0.5 * summed(net(x), y))
    oracle.assert_close(torch.stack(seen).norm(dim=0), 0.5 * own_norms(net, x, y, summed), 1e-9)


@pytest.mark.parametrize("name", ["a sum under a mask", "a sum over its size"])
def test_the_reduction_of_a_compiled_loss_is_read(name):
    net, (_, x, y), (loss, _) = network().double(), split([4]), LOSSES[name]
    compiled = torch.compile(lambda x, y: loss(net(x), y), backend="aot_eager")
    for _ in range(3):
        with capture(net, (x, y)) as measured:
            measured.backward(compiled(x, y))
    oracle.assert_close(measured.norms, own_norms(net, x, y, loss), 1e-9)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_trainers_own_division_does_not_hide_a_sum(reduction):
    task = Task(reduction=reduction)
    assert_steps_match(task, fit(task, loader(60), accumulate_grad_batches=4))


def test_one_batch_has_no_step_to_be_divided_by():
    with pytest.raises(ValueError, match="Monitor or a callback"):
        capture(network(), torch.ones(2, 6), reduction="step_mean")
