"""The same numbers under each Trainer setting that one process can have."""

import itertools

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_pergrad import PerGradCallback
from tests import oracle
from tests.training import QUIET, Task, assert_steps_match, dataset, fit, loader, losses, network, scalars


def uneven(*sizes):
    return DataLoader(
        dataset(sum(sizes)), batch_sampler=[part.tolist() for part in torch.arange(sum(sizes)).split(sizes)]
    )


@pytest.mark.parametrize(("precision", "rtol"), [("bf16-mixed", 3e-2), ("bf16-true", 5e-2), ("64-true", 1e-9)])
def test_precision(precision, rtol):
    task = Task()
    assert_steps_match(task, fit(task, precision=precision, accumulate_grad_batches=2, max_epochs=2), rtol)


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_that_grows_and_skips(fused):
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=2), []
    note = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda *_: scales.append(scaler.get_scale()))
    task, flagged = Task(optimizer=lambda p: torch.optim.Adam(p, 1e-2, fused=fused)), []
    callback = PerGradCallback(strict=True, on_outlier=flagged.append)
    options = {"plugins": MixedPrecision("16-mixed", "cpu", scaler), "accumulate_grad_batches": 2}
    steps = fit(task, loader(160), callback, [note], **options)
    scales = [*scales[::2], scaler.get_scale()]
    skipped = {step for step in steps if scales[step + 1] < scales[step]}
    assert 0 in skipped
    assert any(later > earlier for earlier, later in itertools.pairwise(scales))
    assert_steps_match(task, {step: steps[step] for step in steps.keys() - skipped}, 5e-3)
    assert not flagged
    assert not skipped & scalars("pergrad/variance").keys()
    assert callback.noise_scales()[""][1] > 0


def test_a_scaled_loss_keeps_its_samples_and_its_coupling():
    callback, net = PerGradCallback(strict=True), nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    steps = fit(Task(net), loader(24), callback, plugins=MixedPrecision("16-mixed", "cpu", scaler))
    assert steps[2].sample_ids.tolist() == list(range(16, 24))
    assert "mixes the examples" in steps[2].coupled[0]
    assert len(callback.samples()) == 24


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulation_with_unequal_micro_batches_and_a_short_last_window(reduction):
    task, callback = Task(reduction=reduction), PerGradCallback(reduction=reduction, strict=True)
    steps = fit(task, uneven(5, 1, 8, 3, 3, 7, 4, 6), callback, accumulate_grad_batches=3)
    assert [len(step.norms) for step in steps.values()] == [14, 13, 10]
    assert steps[1].sample_ids.tolist() == list(range(14, 27))
    assert_steps_match(task, steps)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping(algorithm):
    task = Task()
    assert_steps_match(task, fit(task, gradient_clip_val=1e-2, gradient_clip_algorithm=algorithm))


def test_gradients_zeroed_in_place():
    class Zeroing(Task):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    task = Zeroing()
    assert_steps_match(task, fit(task, loader(48), accumulate_grad_batches=2))


def test_a_window_that_is_cut_short_and_zeroed_is_forgotten():
    class Stopping(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if self.current_epoch == 0:
                return -1 if batch_idx == 1 else None
            return self.remember(batch)

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    task = Stopping()
    assert_steps_match(task, fit(task, accumulate_grad_batches=3, max_epochs=2))


def test_a_training_step_that_returns_none_or_a_dict():
    class Choosy(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx not in (1, 2, 3):
                self.remember(batch)

        def training_step(self, batch, batch_idx):
            return None if batch_idx in (1, 2, 3) else {"loss": super().training_step(batch, batch_idx), "other": 1}

    task = Choosy()
    steps = fit(task, loader(48), accumulate_grad_batches=2)
    assert {step: len(measurement.norms) for step, measurement in steps.items()} == {0: 8, 2: 16}
    assert_steps_match(task, steps)


def test_gradients_changed_between_micro_batches_have_no_variance():
    class Masking(Task):
        def on_after_backward(self):
            self.net[0].weight.grad[0] = 0

    task = Masking()
    with pytest.warns(UserWarning, match="has no variance: the gradients held more"):
        steps = fit(task, accumulate_grad_batches=3)
    oracle.assert_close(steps[0].norms, task.expected(0)[0])
    assert steps[0].variance is None


class Manual(Task):
    def __init__(self, *args, window=1, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization, self.window = False, window

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        if isinstance(optimizer.optimizer, torch.optim.LBFGS):
            optimizer.step(lambda: self.closure(batch))
            return
        self.manual_backward(super().training_step(batch, batch_idx))
        if (batch_idx + 1) % self.window == 0:
            self.clip_gradients(optimizer, 0.01)
            optimizer.step()
            optimizer.zero_grad()

    def closure(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(loss := super().training_step(batch, 0))
        return loss


@pytest.mark.parametrize("kind", [Task, Manual])
def test_a_closure_that_runs_several_times_counts_once(kind):
    task = kind(optimizer=lambda p: torch.optim.LBFGS(p, max_iter=4))
    steps = fit(task)
    assert list(steps) == [0, 1, 2]
    assert_steps_match(task, steps)


@pytest.mark.parametrize(("every", "measured"), [(1, [2, 5, 8, 11]), (5, [8, 11])])
def test_accumulation_by_hand(every, measured):
    task = Manual(window=3)
    steps = fit(task, loader(48, 4), PerGradCallback(every_n_steps=every, strict=True))
    assert list(steps) == measured
    for step, measurement in steps.items():
        batches = [task.batches[earlier][0] for earlier in range(step - 2, step + 1)]
        assert_steps_match(task, {step: measurement}, batches=batches)


@pytest.mark.parametrize("toggle", [False, True])
def test_two_optimizers_with_a_gradient_penalty(toggle):
    def critic_losses(critic, real, fake):
        mixed = (0.3 * real + 0.7 * fake).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        return (critic(fake) - critic(real))[:, 0] + 10 * (slope.norm(dim=1) - 1).square()

    class Gan(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.notes = False, []
            self.generator = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 6))
            self.critic = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))

        def training_step(self, batch, batch_idx):
            noise = torch.randn(len(batch[0]), 4)
            fake, weights = self.generator(noise).detach(), []
            losses = lambda: critic_losses(self.critic, batch[0], fake), lambda: -self.critic(self.generator(noise))
            for optimizer, loss in zip(self.optimizers(), losses, strict=True):
                weights.append({name: value.clone() for name, value in self.state_dict().items()})
                if toggle:
                    self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(loss().mean())
                optimizer.step()
                if toggle:
                    self.untoggle_optimizer(optimizer)
            self.notes.append((batch[0], noise, fake, weights))

        def configure_optimizers(self):
            return [torch.optim.Adam(net.parameters(), 1e-2) for net in (self.critic, self.generator)]

    gan, twin, callback = Gan(), Gan(), PerGradCallback(strict=True)
    fit(gan, None, callback)
    for step, (real, noise, fake, weights) in enumerate(gan.notes):
        twin.load_state_dict(weights[0])
        critic = oracle.flat(oracle.per_example(twin.critic, (real, fake), critic_losses))
        twin.load_state_dict(weights[1])
        generator = oracle.flat(oracle.per_example(twin.generator, (noise,), lambda g, z: -twin.critic(g(z))[:, 0]))
        for index, rows in enumerate((critic, generator)):
            assert scalars(f"pergrad/opt{index}/variance")[step] == oracle.approx(rows.var(0).sum(), rel=1e-3)
            if step == 2:
                oracle.assert_close(callback.by_optimizer[index].norms, rows.norm(dim=1))
    assert callback.by_optimizer[0].sample_ids.tolist() == list(range(16, 24))
    assert callback.by_optimizer[1].sample_ids is None


@pytest.mark.parametrize("new_group", [False, True])
def test_layers_unfrozen_in_the_middle_of_a_run(new_group):
    class Thawing(Task):
        def configure_optimizers(self):
            self.net[:2].requires_grad_(False)
            return torch.optim.SGD(self.net[3].parameters() if new_group else self.parameters(), 0.1)

        def on_train_epoch_end(self):
            if new_group and self.current_epoch == 0:
                self.optimizers().add_param_group({"params": self.net[:2].parameters()})
            self.net.requires_grad_()

    task = Thawing()
    steps = fit(task, max_epochs=2)
    assert_steps_match(task, {2: steps[2]}, names={"3.weight", "3.bias"})
    assert_steps_match(task, {3: steps[3], 5: steps[5]})
    assert list(scalars("pergrad/per_layer/net.0/variance")) == [3, 4, 5]


@pytest.mark.parametrize("how", ["module", "part", "in place", "at fit start"])
def test_a_compiled_model_is_measured_on_every_step_and_compiled_once(how):
    torch.compiler.reset()
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *args: (runs.append(task.global_step), graph(*args))[1]

    task = model = Task()
    if how == "module":
        model = torch.compile(task, backend=backend)
    elif how == "part":
        task.net[0] = torch.compile(task.net[0], backend=backend)
    elif how == "in place":
        task.net.forward = torch.compile(task.net.forward, backend=backend)
    else:
        task.on_fit_start = lambda: task.net.__setitem__(0, torch.compile(task.net[0], backend=backend))
    steps = fit(model, loader(72), log_every_n_steps=3)
    assert list(steps) == list(range(9))
    assert_steps_match(task, steps)
    assert (len(graphs), runs) == (1, list(range(9)))


@pytest.mark.parametrize("name", ["XLAStrategy"])
def test_a_strategy_that_cannot_be_measured_is_named_and_training_goes_on(name):
    assert hasattr(L.pytorch.strategies, name)
    task = Task()
    with pytest.warns(UserWarning, match=f"cannot be measured under {name.removesuffix('Strategy')}"):
        assert not fit(task, None, PerGradCallback(), strategy=type(name, (SingleDeviceStrategy,), {})())
    assert task.trainer.global_step == 3


def test_a_pytorch_lightning_trainer():
    class Classic(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    model, callback = Classic(), PerGradCallback(strict=True)
    logger = pytorch_lightning.loggers.TensorBoardLogger("logs", "", "run")
    options = QUIET | {"enable_checkpointing": True}
    pytorch_lightning.Trainer(callbacks=[callback], max_epochs=1, logger=logger, **options).fit(model, loader())
    rows = oracle.flat(oracle.per_example(model.net, dataset()[16:], losses))
    oracle.assert_close(callback.last.norms, rows.norm(dim=1))
    assert callback.last.sample_ids.tolist() == list(range(16, 24))
    assert scalars("pergrad/variance")[2] == oracle.approx(rows.var(0).sum(), rel=1e-4)
