import copy

import pandas
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import graph_break

from lightning_pergrad import Monitor, PerGradCallback
from lightning_pergrad.compiled import variant
from tests import oracle
from tests.compiled.graphs import Backend
from tests.training import Task, assert_steps_match, fit, loader, losses, network, trainer


class Logging(Task):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.report(loss)
        return loss

    @torch.compiler.disable  # The compiler itself fails on `self.log`.
    def report(self, loss):
        self.log("loss", loss)

    def validation_step(self, batch, batch_idx):
        return self.net(batch[0])


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizer.step()


class TwoTerms(Task):
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        first = F.cross_entropy(logits, batch[1])
        graph_break()
        return first + 0.5 * logits.abs().mean()


def assert_losses_match(task, steps, losses=losses):
    for step, measurement in steps.items():
        net = copy.deepcopy(task.plain[0])
        net.load_state_dict(task.weights[step])
        oracle.assert_close(
            measurement.losses, torch.cat([losses(net, *batch) for batch in task.batches[step]]).detach()
        )


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("kind", [Logging, Manual])
def test_every_step_is_measured_inside_with_a_short_last_batch(kind, whole, large, capsys):
    task, backend = kind(), Backend()
    if not whole:
        task.net = torch.compile(nn.Sequential(task.net), backend=backend)
        task.plain = [nn.Sequential(task.plain[0])]
    steps = fit(torch.compile(task, backend=backend) if whole else task, loader(45), log_every_n_steps=50, max_epochs=2)
    assert list(steps) == list(range(12))
    assert backend.runs == 12
    assert "eagerly" not in capsys.readouterr().out
    assert_steps_match(task, steps)
    assert_losses_match(task, steps)


def test_terms_of_the_loss_are_read_across_graphs():
    def both(net, x, y, _):
        return losses(net, x, y) + 0.5 * net(x).abs().mean(1)

    task = TwoTerms()
    steps = fit(torch.compile(task, backend=Backend()))
    assert_steps_match(task, steps, losses=both)
    assert_losses_match(task, steps, both)


def test_the_input_and_the_target_are_told_apart_and_samples_are_sketched_as_in_eager_mode():
    class Backwards(Task):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self.net(batch[1]), batch[0])

    tables, data = [], torch.utils.data.TensorDataset(torch.randn(64, 3), torch.randn(64, 6))
    for wrap in (lambda task: task, lambda task: torch.compile(task, backend=Backend())):
        torch.manual_seed(0)
        fit(wrap(Backwards()), torch.utils.data.DataLoader(data, 16), callback := PerGradCallback(strict=True))
        tables.append(callback.samples())
    pandas.testing.assert_frame_equal(*tables, rtol=1e-3)


def test_accumulation_and_autocast(large):
    task = Logging()
    steps = fit(torch.compile(task, backend=Backend()), loader(48), accumulate_grad_batches=3, precision="bf16-mixed")
    assert_steps_match(task, steps, rtol=5e-2)


@pytest.mark.parametrize("every", [1, 2])
def test_training_is_the_same_bit_for_bit_and_the_users_graphs_are_too(every):
    """Only a graph that was compiled for training before the first measured step is compiled again."""

    def train(callbacks):
        torch.compiler.reset()
        torch.manual_seed(0)
        task, before = Logging(nn.Sequential(nn.Dropout(0.2), network())), torch._dynamo.utils.counters["stats"].copy()
        trainer(callbacks, max_epochs=2).fit(
            torch.compile(task, backend="aot_eager"), loader(45, shuffle=True), loader()
        )
        return list(task.parameters()), torch.get_rng_state(), torch._dynamo.utils.counters["stats"] - before

    plain, ours = train([]), train([PerGradCallback(every_n_steps=every, strict=True)])
    assert all(map(torch.equal, [*plain[0], plain[1]], [*ours[0], ours[1]]))
    assert plain[2] == ours[2] if every == 1 else ours[2]["unique_graphs"] == plain[2]["unique_graphs"] + 1


def test_a_model_that_cannot_be_measured_inside_is_measured_on_logging_steps(capsys):
    def shuffled(m, x):
        order = x.sum(1).argsort()
        return m.inner(x[order])[order.argsort()]

    task, backend = Task(oracle.Net(shuffled, inner=network())), Backend()
    steps = fit(torch.compile(task, backend=backend), loader(64), log_every_n_steps=4)
    said = capsys.readouterr().out
    assert "every 4 steps, so 25% of the samples get a score" in said
    assert "values of an index" in said
    assert (list(steps), backend.runs) == ([0, 3, 7], 5)
    assert_steps_match(task, steps)


def test_a_failure_while_compiling_costs_one_warning(monkeypatch, recwarn):
    monkeypatch.setattr(variant.Variant, "compile", lambda *_: 1 / 0)
    task = Task()
    steps = fit(torch.compile(task, backend=Backend()), loader(64), PerGradCallback(), log_every_n_steps=4)
    assert ["ZeroDivisionError" in str(w.message) for w in recwarn if "pergrad" in str(w.message)] == [True]
    assert_steps_match(task, {7: steps[7]})


def test_a_monitor_measures_a_function_that_was_compiled_and_run_before_it(large):
    net, backend = network(), Backend()
    compiled, batches = torch.compile(losses, backend=backend), list(loader())
    compiled(net, *batches[0])
    with Monitor(net, strict=True) as monitor:
        for batch in batches:
            want = oracle.flat(oracle.per_example(net, batch, losses)).norm(dim=1)
            net.zero_grad()
            with monitor.capture(batch):
                monitor.watch(compiled(net, *batch).mean()).backward()
            monitor.step()
            oracle.assert_close(monitor.last.norms, want)
    assert backend.runs == 3
