"""The Trainer's settings in each precision: norms, variance, ids, losses, coupling and the sample table."""

import copy
import math
import statistics

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_pergrad import PerGradCallback, read_samples
from tests import oracle
from tests.training import Task, fit, loader, losses, network, trainer

pytestmark = pytest.mark.gpu
TOLERANCES = {"32-true": 2e-3, "bf16-mixed": 5e-2, "16-mixed": 1e-2, "bf16-true": 8e-2, "16-true": 1e-2}
SAMPLES = 44


@pytest.fixture(params=TOLERANCES)
def precision(request):
    return request.param


def fit_on_gpu(task, precision, callback=None, data=None, **options):
    """Two shuffled epochs, whose last batch is short."""
    callback, data = callback or PerGradCallback(strict=True), data or loader(SAMPLES, shuffle=True)
    defaults = {"accelerator": "cuda", "devices": 1, "precision": precision, "max_epochs": 2, "log_every_n_steps": 4}
    return callback, fit(task, data, callback, **defaults | options)


def expected_losses(task, step):
    net = copy.deepcopy(task.plain[0]).double()
    net.load_state_dict(task.weights[step])
    return torch.cat([losses(net, x.double().cpu(), y.cpu()) for x, y, _ in task.batches[step]]).detach()


def assert_all_matches(task, callback, steps, precision):
    """Each batch carries its samples' indices, which the callback is not told of."""
    visits, rtol = {}, TOLERANCES[precision]
    for step, measurement in steps.items():
        ids = torch.cat([batch[2] for batch in task.batches[step]]).tolist()
        norms, variance = task.expected(step)
        assert (measurement.uncovered, list(measurement.coupled)) == ({}, [])
        assert measurement.norms.is_cuda
        assert measurement.sample_ids.tolist() == ids
        oracle.assert_close(measurement.norms, norms, rtol)
        oracle.assert_close(measurement.variance, variance, rtol)
        oracle.assert_close(measurement.losses, expected_losses(task, step), rtol)
        for sample, norm in zip(ids, norms.tolist(), strict=True):
            visits.setdefault(sample, []).append(norm)
    assert_table_has(callback.samples(), visits, rtol)
    assert_table_has(read_samples("logs/run"), visits, rtol)


def assert_table_has(table, visits, rtol):
    """`visits` has each sample's norms."""
    table = table.set_index("sample")
    assert table["visits"].to_dict() == {sample: len(norms) for sample, norms in visits.items()}
    means = torch.tensor([statistics.mean(visits[sample]) for sample in table.index])
    oracle.assert_close(table["mean_norm"].tolist(), means, rtol)
    assert set(table["basis"]) == {"loss"}


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Validating(Task):
    def validation_step(self, batch, batch_idx):
        self.log("validation", F.cross_entropy(self.net(batch[0]), batch[1]))

    def val_dataloader(self):
        return loader(8)


def fused_sgd(parameters):
    """Under a scaler it divides the gradients itself, within its step."""
    return torch.optim.SGD(parameters, 0.1, fused=True)


SETTINGS = {
    "defaults": lambda: (Task(), {}),
    "accumulation and clipping": lambda: (Task(), {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1}),
    "manual optimization": lambda: (Manual(), {}),
    "a fused optimizer": lambda: (Task(optimizer=fused_sgd), {}),
    "validation within an epoch": lambda: (Validating(), {"val_check_interval": 2}),
    "ids from the batch": lambda: (Task(), {"callback": PerGradCallback(strict=True, sample_id=2)}),
    "pinned batches from a worker": lambda: (
        Task(),
        {"data": loader(SAMPLES, shuffle=True, num_workers=1, pin_memory=True)},
    ),
    "the last GPU": lambda: (Task(), {"devices": [torch.cuda.device_count() - 1]}),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_every_step_matches_the_oracle(setting, precision):
    task, options = SETTINGS[setting]()
    callback, steps = fit_on_gpu(task, precision, **options)
    assert list(steps) == list(task.batches)
    assert_all_matches(task, callback, steps, precision)
    assert len(callback.samples()) == SAMPLES


def test_one_step_in_three(precision):
    task = Task()
    callback, steps = fit_on_gpu(task, precision, PerGradCallback(strict=True, every_n_steps=3))
    assert 4 <= len(steps) <= 6
    assert_all_matches(task, callback, steps, precision)


def test_batch_norm_is_called_coupled_and_keeps_its_samples(precision):
    net = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    callback, steps = fit_on_gpu(Task(net), precision)
    assert all("batch normalisation" in "".join(measurement.coupled) for measurement in steps.values())
    assert callback.samples()["visits"].tolist() == [2] * SAMPLES


def test_a_resumed_run_continues_its_table(precision):
    first = Task()
    fit_on_gpu(first, precision, max_epochs=1)
    first.trainer.save_checkpoint("half.ckpt")
    callback, _ = fit_on_gpu(Task(), precision, ckpt_path="half.ckpt")
    assert callback.samples()["visits"].tolist() == [2] * SAMPLES


def test_training_under_dropout_is_the_same(precision, monkeypatch):
    def weights(callbacks):
        torch.manual_seed(0)
        task = Task(nn.Sequential(nn.Dropout(), network()))
        options = {"accelerator": "cuda", "devices": 1, "precision": precision, "deterministic": True}
        trainer(callbacks, max_epochs=2, **options).fit(task, loader(SAMPLES, shuffle=True))
        return torch.cat([parameter.flatten() for parameter in task.parameters()])

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    assert torch.equal(weights([PerGradCallback(strict=True)]), weights([]))


def test_steps_that_the_scaler_skips_blame_nobody():
    scaler, task, outliers = torch.amp.GradScaler("cuda", 2.0**21, growth_interval=2), Task(), []
    callback = PerGradCallback(strict=True, on_outlier=outliers.append)
    _, steps = fit_on_gpu(task, None, callback, plugins=[MixedPrecision("16-mixed", "cuda", scaler)], max_epochs=3)
    skipped = [step for step in list(steps)[:-1] if torch.equal(*(task.weights[step + k]["0.weight"] for k in (0, 1)))]
    assert 2 < len(skipped) < len(steps) - 4
    for step in list(steps)[:-1]:
        if step in skipped:
            assert steps[step].variance is None or not math.isfinite(steps[step].variance)
        else:
            oracle.assert_close(steps[step].norms, task.expected(step)[0], TOLERANCES["16-mixed"])
    assert not outliers
