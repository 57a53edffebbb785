"""With `skip`, training ends where it would have if the bad batch had never come."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins.precision import MixedPrecision
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.data import DataLoader

from lightning_pergrad import Monitor, PerGradCallback
from tests.training import Task, scalars, trainer

pytestmark = pytest.mark.filterwarnings("ignore:pergrad. the gradient of step")


def batches(count, bad=None, factor=math.nan):
    """With and without the `bad` batch. Its first example is scaled, and given a label that is then wrong."""
    data = [(x := torch.randn(64, 6), x[:, :3].argmax(1)) for _ in range(count)]
    data[bad][0][0] *= factor
    data[bad][1][0] = (data[bad][1][0] + 1) % 3
    return data, data[:bad] + data[bad + 1 :]


def adamw(parameters, **options):
    return torch.optim.AdamW(parameters, 0.01, weight_decay=0.1, **options)


def run(task, data, callbacks=(), **options):
    trainer(callbacks, **options).fit(task, DataLoader(data, None))
    return task.net.state_dict()


def network():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("every", [1, 4], ids=["measured", "not measured"])
@pytest.mark.parametrize("clipping", ["norm", "value"])
def test_a_step_that_is_not_finite_leaves_weights_and_batch_norm_alone(every, clipping, capsys):
    (data, clean), net, hooks = batches(8, bad=4), network(), set(_global_optimizer_pre_hooks)
    options = {"gradient_clip_val": 0.5, "gradient_clip_algorithm": clipping, "log_every_n_steps": 4}
    expected = run(Task(copy.deepcopy(net), adamw), clean, logger=False, **options)
    callback = PerGradCallback(skip="nonfinite", every_n_steps=every, strict=True)
    assert_same(run(Task(net, adamw), data, [callback], **options), expected)
    assert scalars("pergrad/skipped") == {3: 0, 7: 1}
    said = capsys.readouterr().out
    assert "step 4 is skipped" in said
    assert "1 step was skipped" in said
    assert "Not finite since" not in said
    assert set(_global_optimizer_pre_hooks) <= hooks


@pytest.mark.parametrize("skip", ["nonfinite", "outliers"])
def test_an_outlier_is_skipped_only_on_request(skip):
    (data, clean), net = batches(9, bad=6, factor=1000), nn.Linear(6, 3)
    net.weight.data = torch.eye(3, 6)
    expected = run(Task(copy.deepcopy(net), adamw), clean if skip == "outliers" else data, logger=False)
    assert_same(run(Task(net, adamw), data, [PerGradCallback(skip=skip, strict=True)]), expected)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("factor", [math.nan, 30])
def test_a_loss_scaler_works_as_it_would_have(fused, factor):
    (data, clean), net, found = batches(9, bad=6, factor=factor), nn.Linear(6, 3), []
    net.weight.data = torch.eye(3, 6)
    for given, callbacks in [(clean, []), (data, [PerGradCallback(skip="outliers", strict=True)])]:
        scaler, task = torch.amp.GradScaler("cpu", 16.0), Task(copy.deepcopy(net), lambda p: adamw(p, fused=fused))
        found.append(run(task, given, callbacks, plugins=MixedPrecision("16-mixed", "cpu", scaler)))
    torch.testing.assert_close(*found, rtol=0, atol=1e-3)
    assert scaler.get_scale() == (8 if math.isnan(factor) else 16)
    assert [step for step, count in scalars("pergrad/skipped").items() if count] == [6]


@pytest.mark.parametrize("wrapped", [True, False], ids=["Lightning's optimizer", "raw"])
@pytest.mark.parametrize("closure", [True, False], ids=["closure", "no closure"])
def test_manual_optimization(wrapped, closure):
    class Manual(Task):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers(wrapped)

            def backward():
                optimizer.zero_grad()
                self.manual_backward(F.cross_entropy(self.net(batch[0]), batch[1]))

            optimizer.step(backward if closure else backward())

    (data, clean), net = batches(5, bad=2), network()
    expected, task = run(Task(copy.deepcopy(net), adamw), clean, logger=False), Manual(net, adamw)
    task.automatic_optimization = False
    assert_same(run(task, data, [PerGradCallback(skip="nonfinite", strict=True)]), expected)
    assert [step for step, count in scalars("pergrad/skipped").items() if count] == [2]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("first", [False, True], ids=["after the optimizer", "before it"])
@pytest.mark.parametrize("factor", [math.nan, 1000])
def test_a_plain_loop_with_accumulation(scaled, first, factor):
    def loop(net, steps, skip):
        optimizer, scaler = adamw(net.parameters()), torch.amp.GradScaler("cpu", enabled=scaled)
        with Monitor(net, skip and "logs/run", skip=skip, strict=True) as monitor:
            for x, y in steps:
                for batch in zip(x.chunk(2), y.chunk(2), strict=True):
                    with monitor.capture(batch):
                        scaler.scale(monitor.watch(F.cross_entropy(net(batch[0]), batch[1])) / 2).backward()
                for step in (monitor.step, lambda: scaler.step(optimizer))[:: 1 if first else -1]:
                    step()
                scaler.update()
                optimizer.zero_grad()
        return net.state_dict()

    (data, clean), net = batches(9, bad=6, factor=factor), nn.Linear(6, 3)
    net.weight.data = torch.eye(3, 6)
    assert_same(loop(copy.deepcopy(net), clean, None), loop(net, data, "outliers"))
    assert scalars("pergrad/skipped") == {8: 1}


def test_a_loop_without_an_optimizer_is_told_that_nothing_was_skipped():
    def loop(net):
        with Monitor(net, skip="nonfinite") as monitor:
            for x, y in batches(3, bad=1)[0]:
                with monitor.capture((x, y)):
                    monitor.watch(F.cross_entropy(net(x), y)).backward()
                monitor.step()
                net.zero_grad()

    with pytest.warns(UserWarning, match="no step can be skipped"):
        loop(nn.Linear(6, 3))


@pytest.mark.parametrize("options", [{"skip": True}, {"skip": "nan"}, {"skip": "outliers", "every_n_steps": 5}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match="skip"):
        PerGradCallback(**options)
