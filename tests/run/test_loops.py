"""Loops that differ from the usual one: the numbers are right, or the run says why there are none."""

import contextlib
import copy
import csv
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.optim import _apply_optimizer_in_backward

from lightning_pergrad import Monitor, PerGradCallback
from lightning_pergrad.base import library_internals, torch_internals
from lightning_pergrad.base.reasons import Cause
from lightning_pergrad.engine.trial_step import torch_fault
from tests import oracle
from tests.training import Task, assert_steps_match, dataset, fit, loader, losses, network, scalars


def train(monitor, model, steps=1, batch=None):
    for _ in range(steps):
        with monitor.capture(data := batch or dataset(8)[:]):
            monitor.watch(losses(model, *data).mean()).backward()
        monitor.step()
        model.zero_grad()


def rows_of(model, batch):
    rows = oracle.flat(oracle.per_example(model, batch, losses))
    model.zero_grad()
    return rows


def after_accumulation(model):
    own = torch.optim.SGD([weight := model[0].weight], 0.0)
    weight.register_post_accumulate_grad_hook(lambda _: (own.step(), own.zero_grad(set_to_none=False))[0])


def on_the_accumulator(model):
    node = get_gradient_edge(weight := model[0].weight).node
    node.register_hook(lambda *_: (weight.grad.mul_(0.5), None)[1])
    return node


def as_torch_does(model):
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.0})


def as_lomo_does(model):
    """Each parameter's hook uses up the gradients that have arrived before its own."""
    for tensor in model.parameters():
        tensor.register_hook(lambda _: model.zero_grad())


def from_a_layers_hook(model):
    model[1].register_full_backward_hook(lambda *_: model[3].zero_grad())


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize(
    "hook", [after_accumulation, on_the_accumulator, as_torch_does, as_lomo_does, from_a_layers_hook]
)
def test_under_an_optimizer_that_steps_inside_backward_the_variance_is_true_or_withheld(hook, micro_batches):
    model, batches = network(), [dataset(8)[:4], dataset(8)[4:]][:micro_batches]
    rows, twin = torch.cat([rows_of(model, batch) for batch in batches]), copy.deepcopy(model)
    warning = pytest.warns(UserWarning, match="works on .grad") if micro_batches > 1 else contextlib.nullcontext()
    with warning, Monitor(model, strict=True) as monitor:
        train(monitor, model, 4)
        model.kept, twin.kept = hook(model), hook(twin)
        for batch in batches:
            with monitor.capture(batch):
                monitor.watch(losses(model, *batch).mean()).backward()
        monitor.step()
    if micro_batches > 1:
        assert monitor.last.variance is None
        return
    for got in (monitor.last, oracle.measure(twin, batches[0], losses)):
        oracle.assert_close(got.norms, rows.norm(dim=1))
        oracle.assert_close(got.variance, rows.var(0).sum())


@pytest.mark.parametrize("weights", [(0.1, 0.9), (0.9, 0.1), (-0.9, 0.1)])
@pytest.mark.parametrize("swapped", [False, True])
def test_of_two_watched_losses_the_larger_weight_is_undone(weights, swapped):
    def terms(model, x, y, _):
        return losses(model, x, y), model(x).square().sum(1)

    model, batch = network(), dataset(8)[:]
    want = oracle.per_example(model, batch, lambda *args: sum(map(torch.mul, terms(*args), weights)) / 0.9)
    model.zero_grad()
    with Monitor(model, strict=True) as monitor:
        with monitor.capture(batch):
            pairs = list(zip(weights, terms(model, *batch), strict=True))[:: -1 if swapped else 1]
            sum(weight * monitor.watch(term.mean()) for weight, term in pairs).backward()
        monitor.step()
    oracle.assert_close(monitor.last.norms, oracle.flat(want).norm(dim=1))


def test_a_micro_batch_of_zero_weight_is_left_out_and_flags_nobody():
    model, flagged = network(), []
    rows = rows_of(model, dataset(8)[:4])
    with Monitor(model, on_outlier=flagged.append, strict=True) as monitor:
        for weight, batch in ((1.0, dataset(8)[:4]), (0.0, dataset(8)[4:])):
            with monitor.capture(batch):
                (weight * monitor.watch(losses(model, *batch).mean())).backward()
        monitor.step()
    assert (flagged, monitor.last.weights.tolist()) == ([], [0.25] * 4 + [0] * 4)
    oracle.assert_close(monitor.last.norms[:4], rows.norm(dim=1))
    oracle.assert_close(monitor.last.variance, rows.var(0).sum())


class Raw(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizer.step()


def test_a_raw_optimizers_step_is_measured():
    steps = fit(task := Raw())
    assert list(steps) == [0, 1, 2]
    assert_steps_match(task, steps)


def said(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(warning.message) for warning in caught if str(warning.message).startswith("pergrad")]


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("no block", "inside monitor.capture"),
        ("no watch", "monitor.watch"),
        ("late backward", "Call backward inside"),
        ("no step", "call monitor.step()"),
        ("never due", "every_n_steps"),
    ],
)
def test_a_monitor_that_measures_nothing_says_why(mistake, advice):
    model, batch = network(), dataset(8)[:]
    options = {"every_n_steps": 9} if mistake == "never due" else {}

    def run():
        with Monitor(model, **options) as monitor:
            for _ in range(3):
                if mistake != "no block":
                    with monitor.capture(batch):
                        loss = losses(model, *batch).mean()
                        loss = loss if mistake == "no watch" else monitor.watch(loss)
                        mistake == "late backward" or loss.backward()
                    mistake == "late backward" and loss.backward()
                mistake == "no step" or monitor.step()
                model.zero_grad()

    assert advice in said(run)[0]


@pytest.mark.parametrize(("mistake", "advice"), [("backward", "manual_backward"), ("step", "step one of its")])
def test_a_fit_that_measures_nothing_says_why(mistake, advice, capsys):
    class Careless(Raw):
        def training_step(self, batch, batch_idx):
            loss = Task.training_step(self, batch, batch_idx)
            loss.backward() if mistake == "backward" else self.manual_backward(loss)
            mistake == "step" or self.optimizers().step()
            self.zero_grad()

    assert advice in " ".join([*said(lambda: fit(Careless())), capsys.readouterr().out])


def visits(folder="logs/pergrad"):
    with Path(folder, "samples.csv").open(encoding="utf-8-sig") as file:
        return {row["sample"]: int(row["visits"]) for row in csv.DictReader(file)}


def test_loading_an_earlier_state_forgets_the_later_steps():
    model = network()
    with Monitor(model, "logs", log_every_n_steps=4, sample_id=2, strict=True) as monitor:
        train(monitor, model, 10)
        state = copy.deepcopy(monitor.state_dict())
        train(monitor, model, 9)
        monitor.load_state_dict(state)
        train(monitor, model)
    assert monitor.last.step == 10
    assert list(visits().values()) == [11] * 8


def test_a_state_loaded_before_fit_is_continued():
    first, second = PerGradCallback(strict=True), PerGradCallback(strict=True)
    fit(Task(), None, first)
    second.load_state_dict(first.state_dict())
    fit(Task(), None, second)
    assert list(visits("logs/run/pergrad").values()) == [2] * 24


def test_a_second_run_in_one_folder_sets_the_first_aside():
    def run(name):
        with Monitor(model := network(), "logs", sample_id=lambda _: [f"{name}{i}" for i in range(8)]) as monitor:
            train(monitor, model)

    run("first")
    with pytest.warns(UserWarning, match="now in pergrad-earlier-1"):
        run("second")
    assert "first0" in visits("logs/pergrad-earlier-1")
    assert visits() == {f"second{i}": 1 for i in range(8)}


def test_a_full_disk_does_not_reach_the_trainer_through_the_writer_that_it_shares():
    """A limit on the size of files stands in for the disk. Python ignores the signal, so writes raise."""
    resource = pytest.importorskip("resource")
    task, limits = Task(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        messages = said(lambda: fit(task, loader(160), PerGradCallback()))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert task.trainer.global_step == 20
    assert sum("could not write its logs" in message for message in messages) == 1
    assert scalars("pergrad/variance")


@pytest.mark.parametrize("library", ["torch", "Lightning"])
def test_a_private_name_that_is_gone_costs_one_warning(library, monkeypatch, request):
    torch_fault.cache_clear()
    request.addfinalizer(torch_fault.cache_clear)
    owner, listed = (torch_internals, "_PATHS") if library == "torch" else (library_internals, "_OF_A_TRAINER")
    gone = "torch:_C._renamed" if library == "torch" else "fit_loop._renamed"
    monkeypatch.setattr(owner, listed, [*getattr(owner, listed), gone])
    task, callback = Task(), PerGradCallback()
    (message,) = said(lambda: fit(task, None, callback))
    assert f"under {library}" in message
    assert "_renamed" in message
    assert (task.trainer.global_step, callback.last) == (3, None)


def test_a_plain_loop_goes_on_when_torch_has_dropped_a_private_name(monkeypatch, request):
    torch_fault.cache_clear()
    request.addfinalizer(torch_fault.cache_clear)
    monkeypatch.delattr(torch._C, "_current_graph_task_id")

    def run():
        with Monitor(model := nn.Linear(6, 3)) as monitor:
            train(monitor, model, 2)

    (message,) = said(run)
    assert "torch._C._current_graph_task_id" in message


def test_every_reason_for_leaving_a_parameter_out_ends_with_what_to_do():
    verbs = "Run Put If Exclude Use Add Pass Correct Give Make Have Watch Zero Please".split()
    causes = list(Cause)
    for cause in causes[: causes.index(Cause.MIXED)]:
        advice = cause.value.rpartition(". ")[2]
        assert advice.split()[0] in verbs or "nothing needs doing" in advice, cause
