import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pergrad import PerGradCallback
from tests import oracle
from tests.training import Task, events, fit, losses, trainer


def build(normalised=False):
    norm = nn.BatchNorm1d(8) if normalised else nn.Identity()
    return Task(
        nn.Sequential(nn.Flatten(), nn.Linear(16, 8), norm, nn.ReLU(), nn.Linear(8, 3)), lambda p: torch.optim.SGD(p, 0)
    )


def spiked(task, *samples, factor=255):
    x, y = torch.rand(480, 1, 4, 4), torch.randint(3, (480,))
    x[list(samples)] *= factor
    y[list(samples)] = task.plain[0].eval()(x[list(samples)]).argmin(1)
    return DataLoader(TensorDataset(x, y, torch.arange(480)), 8)


@pytest.mark.parametrize("accumulation", [1, 4])
def test_an_input_that_missed_normalisation_is_reported_at_the_next_logging_step(accumulation):
    task, calls = build(), []
    callback = PerGradCallback(strict=True, on_outlier=lambda outlier: calls.append((task.global_step, outlier)))
    data = spiked(task, 331)
    fit(task, data, callback, accumulate_grad_batches=accumulation, log_every_n_steps=48 // accumulation)
    ((called_at, outlier),) = calls
    assert called_at == 48 // accumulation
    assert (outlier.step, outlier.position) == divmod(331, 8 * accumulation)
    assert outlier.sample_id == 331
    grads = oracle.per_example(task.plain[0], data.dataset[331:332], losses)
    first = (grads["1.weight"].square().sum() + grads["1.bias"].square().sum()) / oracle.flat(grads).square().sum()
    assert outlier.norm == oracle.approx(oracle.flat(grads).norm())
    assert outlier.layers["net.1"] == oracle.approx(first)
    assert outlier.first_layer == "net.4"
    assert outlier.preview.argmax() == data.dataset[331][0].argmax()
    assert {"pergrad/outlier_images"} == set((shown := events("logs/run/pergrad")).Tags()["images"])
    assert not events().Tags()["images"]
    assert b"sample 331" in shown.Tensors("pergrad/outliers/text_summary")[0].tensor_proto.string_val[0]


def test_outliers_are_delivered_when_training_fails():
    def fail(trainer, *_):
        if trainer.global_step == 45:
            raise KeyError("theirs")

    task, outliers = build(), []
    callback = PerGradCallback(on_outlier=outliers.append, preview=lambda example: f"index {example[2]}")
    with pytest.raises(KeyError, match="theirs"):
        trainer([callback, LambdaCallback(on_train_batch_end=fail)], log_every_n_steps=100).fit(task, spiked(task, 331))
    assert [(outlier.step, outlier.preview) for outlier in outliers] == [(41, "index 331")]


def test_batches_are_saved_for_replay_up_to_the_cap():
    task, outliers = build(), []
    data = spiked(task, 300, 350, 400)
    fit(task, data, PerGradCallback(strict=True, save_batches=2, on_outlier=outliers.append), log_every_n_steps=100)
    assert [outlier.batch_path for outlier in outliers] == [*sorted(Path("logs/run/pergrad/batches").iterdir()), None]
    saved = torch.load(outliers[1].batch_path, weights_only=True)
    assert (saved["version"], saved["step"], saved["rows"], saved["sample_ids"]) == (1, 43, [6], [350])
    assert all(map(torch.equal, saved["batch"], data.dataset[344:352]))


def test_the_input_that_spoils_a_whole_batch_through_batch_norm_is_named():
    task, outliers = build(normalised=True), []
    with pytest.warns(UserWarning, match="not finite, from sample 21"):
        fit(task, spiked(task, 21, factor=math.inf), PerGradCallback(on_outlier=outliers.append), max_steps=6)
    assert [(outlier.sample_id, outlier.first_layer) for outlier in outliers] == [(21, "net.4")]
