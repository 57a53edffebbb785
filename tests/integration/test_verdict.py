"""What a fit logs, keeps in its history and says at its end about the noise."""

import json
import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

from lightning_pergrad import PerGradCallback
from lightning_pergrad.output.verdict import verdict
from tests.training import Task, dataset, fit, loader, network, scalars, trainer


def history():
    (path,) = Path("logs/run/pergrad").glob("history-*")
    return [line for line in map(json.loads, path.read_text().strip().splitlines()) if "step" in line]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_gradient_norm_is_what_clipping_sees(reduction):
    norms = []

    def note(_, module, __):
        norms.append(float(nn.utils.get_total_norm([p.grad for p in module.parameters()])))

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01}
    callback, noting = PerGradCallback(reduction=reduction, strict=True), LambdaCallback(on_before_optimizer_step=note)
    fit(Task(reduction=reduction), loader(48), callback, [noting], **options)
    assert list(scalars("pergrad/grad_norm").values()) == pytest.approx(norms, rel=1e-5)


def test_a_run_that_went_nan_says_since_when(capsys):
    data, callback = dataset(120), PerGradCallback(strict=True)
    data.tensors[0][59, 0] = math.nan
    with pytest.warns(UserWarning, match="not finite"):
        fit(Task(), DataLoader(data, 8), callback, log_every_n_steps=5)
    first, *later = history()
    assert "not_finite" not in first
    assert all(math.isnan(value) for line in later for value in (*line["noise"], *callback.noise_scales()[""]))
    found = verdict(later)
    assert (found.step, found.layer) == (7, "net.3")
    said = capsys.readouterr().out
    assert f"pergrad: Not finite since step 7. {found.detail}\n" in said
    assert "The worst is sample 59 at step 7" in said
    assert "#pergrad&pergrad.run=" in said


def test_a_fit_ends_with_its_suspects_by_cause(capsys):
    data, callback = dataset(400), PerGradCallback(strict=True)
    data.tensors[0][7] = torch.tensor([3.0, -1, -1, 0, 0, 0])
    data.tensors[1][7] = 2
    fit(Task(), DataLoader(data, 40, shuffle=True), callback, max_epochs=6, log_every_n_steps=20)
    count = (callback.samples()["cause"] == "label").sum()
    assert f"    label: {count} (7" in capsys.readouterr().out


def test_frozen_layers_are_told_from_the_others():
    net = network()
    net[1].requires_grad_(False)
    fit(Task(net))
    assert [history()[0]["layer_names"][index] for index in history()[0]["frozen"]] == ["net.1"]


@pytest.mark.parametrize("every", [1, 100], ids=["not known", "not even measured"])
def test_early_stopping_can_watch_a_noise_scale_that_is_not_known(every):
    stopping = EarlyStopping("pergrad/noise_scale", check_finite=False)
    fitted = trainer([PerGradCallback(every_n_steps=every), stopping])
    fitted.fit(Task(), loader(8))
    assert fitted.callback_metrics["pergrad/noise_scale"].isnan()


def test_a_biased_scale_from_version_1_is_not_carried_on():
    stored = torch.load(Path(__file__).parents[1] / "fixtures/v1/state.pt", weights_only=True)
    (callback := PerGradCallback(strict=True)).load_state_dict(stored)
    fit(Task(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))), loader(48), callback, accumulate_grad_batches=2)
    assert callback.state_dict()["trackers"][0]["noise"][0, :, 0].max() <= 3
