import copy
import gc
import json
import pickle
import tracemalloc
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pergrad import PerGradCallback
from lightning_pergrad.factors import Outer
from lightning_pergrad.output import formats, reporter
from lightning_pergrad.run import window
from lightning_pergrad.samples import details
from lightning_pergrad.statistics import step_queue
from lightning_pergrad.statistics.outliers import Detector
from lightning_pergrad.tracing import tracer
from tests import oracle
from tests.tables import csv_rows
from tests.training import Task, assert_steps_match, dataset, fit, hooks_on, loader, losses, network, trainer


class Plain(L.LightningModule):
    def __init__(self, net=None, batch_size=8, lr=0.1):
        super().__init__()
        self.net, self.batch_size, self.lr = net or network(), batch_size, lr

    def forward(self, batch):
        return self.net(batch[0])

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("validation", self.training_step(batch, batch_idx))

    test_step = validation_step

    def train_dataloader(self):
        return loader(48, self.batch_size, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def outcome(callbacks, build=network, data=None, **options):
    torch.manual_seed(0)
    model = Plain(build())
    trainer(callbacks, deterministic=True, **options).fit(model, data)
    return [*model.state_dict().values(), torch.get_rng_state()]


def assert_same(got, want):
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["inline", "workers"])
def test_training_is_bit_for_bit_the_same(workers):
    def build():
        front = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(0.2), nn.Flatten(2)
        encoder = nn.TransformerEncoderLayer(64, 2, 8, batch_first=True)
        return nn.Sequential(*front, encoder, nn.Flatten(1), nn.Linear(256, 3))

    data = TensorDataset(torch.randn(40, 2, 8, 8), torch.randint(3, (40,)))
    options = {"max_steps": 50, "max_epochs": -1, "log_every_n_steps": 7, "reload_dataloaders_every_n_epochs": 2}
    callback = PerGradCallback(strict=True)
    got, want = (outcome(c, build, DataLoader(data, 6, True, **workers), **options) for c in ([callback], []))
    assert_same(got, want)
    assert callback.last.step == 49
    assert callback.last.sample_ids is not None


def fail_with(error):
    def fail(*_, **__):
        raise error

    return fail


FAULTS = {
    "tracing": (tracer, "infer", ZeroDivisionError("ours")),
    "out of memory": (Outer, "sq_norms", torch.OutOfMemoryError("ours")),
    "reading .grad": (window, "write_sq_norms", MemoryError("ours")),
    "assembly": (step_queue, "read_row", KeyError("ours")),
    "tracking": (Detector, "flag", IndexError("ours")),
    "full disk": (formats, "write", OSError(28, "No space left on device: ours")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_of_ours_gives_one_warning_or_raises_when_strict(fault, monkeypatch):
    owner, name, error = FAULTS[fault]
    monkeypatch.setattr(owner, name, fail_with(error))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = outcome([PerGradCallback()])
    ours = [str(warning.message) for warning in caught if str(warning.message).startswith("pergrad")]
    assert len(ours) == 1, ours
    assert type(error).__name__ in ours[0]
    assert_same(got, outcome([]))
    with pytest.raises(type(error), match="ours"):
        outcome([PerGradCallback(strict=True)])


def test_a_log_folder_that_cannot_be_written():
    Path("logs/run").mkdir(parents=True)
    Path("logs/run/pergrad").write_text("in the way")
    task = Task()
    with pytest.warns(UserWarning, match="could not write its logs"):
        assert_steps_match(task, fit(task, None, PerGradCallback()))


def assert_nothing_left(model):
    assert not hooks_on(model)
    assert "process_dataloader" not in vars(model.trainer.strategy)
    assert vars(model.trainer.precision_plugin).keys().isdisjoint(["convert_input", "pre_backward"])
    assert type(model.trainer.train_dataloader) in (DataLoader, type(None))


@pytest.mark.parametrize("where", ["training_step", "backward", "on_after_batch_transfer", "sample_id", "on_outlier"])
def test_the_users_exceptions_pass_through(where):
    error, model, options, data = ArithmeticError("theirs"), Plain(), {}, dataset()
    if where == "backward":
        model.net[0].weight.register_hook(fail_with(error))
    elif where in ("sample_id", "on_outlier"):
        options, data.tensors[0][0] = {where: fail_with(error)}, torch.nan
    else:
        setattr(model, where, fail_with(error))
    with pytest.raises(ArithmeticError) as raised:
        trainer([PerGradCallback(**options)]).fit(model, DataLoader(data, 8))
    assert raised.value is error
    model.net[0].weight._backward_hooks = None
    assert_nothing_left(model)


def test_validation_testing_prediction_and_a_second_fit():
    model, callback = Plain(), PerGradCallback(strict=True)
    fitted = trainer([callback], val_check_interval=2)
    fitted.fit(model, val_dataloaders=loader())
    first = callback.last
    fitted.validate(model, loader(), verbose=False)
    fitted.test(model, loader(), verbose=False)
    assert len(fitted.predict(model, loader())) == 3
    assert callback.last is first
    assert_nothing_left(model)
    fitted.fit_loop.max_epochs = 2
    fitted.fit(model, val_dataloaders=loader())
    assert (first.step, callback.last.step) == (5, 11)
    assert callback.last.sample_ids is not None
    assert callback.state_dict()["samples"]["indexed"][:, 0].tolist() == [2] * 48
    trainer([callback]).fit(model)
    assert callback.state_dict()["samples"]["indexed"][:, 0].tolist() == [1] * 48


def test_a_forward_pass_without_gradients_inside_the_step():
    class Teacher(Task):
        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                self.net(batch[0].flip(0))
            with torch.inference_mode():
                self.net(batch[0])
            return super().training_step(batch, batch_idx)

    task = Teacher()
    assert_steps_match(task, fit(task))


def test_the_tuner_leaves_no_statistics():
    model, callback = Plain(), PerGradCallback(strict=True)
    fitted = trainer([callback])
    model.val_dataloader = loader
    Tuner(fitted).lr_find(model, num_training=25)
    Tuner(fitted).scale_batch_size(model, max_trials=2)
    assert callback.last is None
    assert not Path("logs/run/pergrad").exists()
    assert_nothing_left(model)
    fitted.fit(model)
    assert callback.last.sample_ids is not None
    assert callback.state_dict()["samples"]["indexed"][:, 0].tolist() == [1] * 48


def test_fast_dev_run_writes_nothing():
    callback = PerGradCallback(strict=True)
    trainer([callback], fast_dev_run=True).fit(Plain())
    assert len(callback.last.norms) == 8
    assert not list(Path().iterdir())


def test_copying_and_pickling_in_the_middle_of_a_step():
    callback, copies = PerGradCallback(strict=True), []

    def duplicate(_, module, *__):
        copies.extend([copy.deepcopy(module.net), pickle.loads(pickle.dumps(module.net))])
        assert (
            pickle.loads(pickle.dumps(callback)).noise_scales().keys() == copy.deepcopy(callback).noise_scales().keys()
        )

    task = Task()
    assert_steps_match(task, fit(task, None, callback, [LambdaCallback(on_train_batch_start=duplicate)]))
    assert len(copies) == 6
    assert not any(map(hooks_on, copies))


def test_the_graph_can_be_traced_for_tensorboard_in_any_step():
    """The first step has no guard, the second and the sixteenth watch every operator, and the others skip blocks."""

    def operators(net, x):
        return [node.kind() for node in torch.jit.trace(net, x).inlined_graph.nodes()]

    class Drawing(Task):
        def training_step(self, batch, batch_idx):
            if batch_idx in (0, 1, 2, 12, 15):
                assert operators(self.net, batch[0]) == want
            return super().training_step(batch, batch_idx)

    task = Drawing(nn.Sequential(nn.Sequential(*network()[:3], nn.Linear(12, 6), nn.Tanh()), network()))
    want = operators(task.net, torch.ones(8, 6))
    assert_steps_match(task, fit(task, loader(17 * 8)))


@pytest.mark.parametrize("settings", [{}, {"include": "net.2"}, {"skip": "nonfinite"}], ids=str)
def test_lazy_layers_are_measured_from_their_first_step(settings, capsys):
    class Lazy(Plain):
        def on_before_zero_grad(self, _):
            twins.append(copy.deepcopy(self.net))

    net, twins = nn.Sequential(nn.LazyLinear(12), nn.Tanh(), nn.LazyLinear(3)), []
    module = Lazy(net)
    module.unused = nn.LazyBatchNorm1d()
    steps = fit(module, None, PerGradCallback(strict=True, **settings))
    for (x, y, _), twin, step in zip(loader(), twins, steps.values(), strict=True):
        grads = oracle.per_example(twin, (x, y), losses)
        chosen = {name: each for name, each in grads.items() if name.startswith("2") or "include" not in settings}
        oracle.assert_close(step.norms, oracle.flat(chosen).norm(dim=1))
    assert f"coverage 100% of {39 if 'include' in settings else 123} parameters" in capsys.readouterr().out


def test_ddp_spawn():
    trainer([PerGradCallback(strict=True)], strategy="ddp_spawn", devices=2).fit(Plain())
    assert len(list(csv_rows(Path("logs/run/pergrad/samples.csv")))) == 48


def test_memory_is_flat_over_5000_steps(monkeypatch):
    # The watched samples' histories fill up and are halved all at once. Long ones would swing by more than we allow.
    monkeypatch.setattr(details, "_VISITS", 4)
    # The suspects are replaced by the clock. If that first happened late, tracemalloc would not see the old ones go.
    monkeypatch.setattr(reporter, "_REST", 0)
    monkeypatch.setattr(reporter, "_PAUSE", 0)
    sizes = {}

    def note(trainer, *_):
        if trainer.global_step in (1500, 4000, 5000):
            gc.collect()
            sizes[trainer.global_step] = len(gc.get_objects()), sum(type(x) is torch.Tensor for x in gc.get_objects())
        if trainer.global_step == 4600:
            tracemalloc.start()
        elif trainer.global_step in (4900, 5000):
            gc.collect()
            sizes["bytes", trainer.global_step] = tracemalloc.get_traced_memory()[0]

    callbacks = [PerGradCallback(strict=True), LambdaCallback(on_train_batch_end=note)]
    try:
        trainer(callbacks, max_steps=5000, max_epochs=-1, log_every_n_steps=50).fit(Plain(lr=1e-4), loader(160))
    finally:
        tracemalloc.stop()
    assert sizes[5000][1] <= sizes[1500][1]
    assert sizes[5000][0] - sizes[4000][0] < 1000
    assert sizes["bytes", 5000] - sizes["bytes", 4900] < 50_000
    watched = json.loads(Path("logs/run/pergrad/details.json").read_text())["samples"]
    assert 2 < max(len(entry["history"]) for _, entry in watched) <= 4
