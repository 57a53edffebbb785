import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_pergrad import PerGradCallback
from lightning_pergrad.output.stored import read_history
from lightning_pergrad.samples.preview_data import without_previews
from tests.tables import csv_rows
from tests.training import Task, dataset, fit, trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"


def data():
    spiked = dataset(320)
    spiked.tensors[0][300] *= 1000
    spiked.tensors[0][301], spiked.tensors[1][300:302] = spiked.tensors[0][300], torch.tensor([0, 1])
    return DataLoader(spiked, 16)


def run(callbacks, epochs, ckpt_path=None):
    torch.manual_seed(0)
    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    options = {"max_epochs": epochs, "enable_checkpointing": True, "log_every_n_steps": 7}
    trainer([*callbacks, saver], **options).fit(
        Task(torch.nn.Linear(6, 3), lambda p: torch.optim.SGD(p, 1e-5)), data(), ckpt_path=ckpt_path
    )


def table():
    return list(csv_rows(Path("logs/run/pergrad/samples.csv")))


def test_a_run_that_is_killed_and_resumed_continues_its_statistics(tmp_path):
    def kill(trainer, *_):
        if trainer.global_step == 45:
            raise RuntimeError("killed")

    whole, resumed = PerGradCallback(strict=True), PerGradCallback(strict=True)
    run([whole], 3)
    want, flags = table(), read_history(Path("logs/run/pergrad")).flags
    assert flags
    for folder in ("logs", "saved"):
        Path(folder).rename(f"whole_{folder}")
    with pytest.raises(RuntimeError, match="killed"):
        run([PerGradCallback(), LambdaCallback(on_train_batch_end=kill)], 3)
    assert torch.load("saved/epoch=1.ckpt", weights_only=True)["callbacks"]["PerGradCallback"]["version"] == 3
    run([resumed], 3, "saved/epoch=1.ckpt")
    assert resumed.noise_scales()[""] == pytest.approx(whole.noise_scales()[""], rel=1e-9, nan_ok=True)
    assert table() == want
    assert read_history(Path("logs/run/pergrad")).flags == flags


@pytest.mark.parametrize("first", [True, False], ids=["with, then without", "without, then with"])
def test_a_checkpoint_resumes_with_or_without_the_callback(first):
    callback = PerGradCallback(strict=True)
    run([callback] if first else [], 1)
    run([] if first else [callback], 2, "saved/epoch=0.ckpt")
    assert callback.last.step == (19 if first else 39)
    assert Path("saved/epoch=1.ckpt").exists()


def test_state_of_format_1_opens_whole():
    stored, callback = torch.load(FIXTURES / "v1/state.pt", weights_only=True), PerGradCallback(strict=True)
    callback.load_state_dict(stored)
    again = callback.state_dict()
    assert again["details"] == json.dumps(without_previews(json.loads(stored["dossiers"])) | {"class_names": None})
    assert torch.equal(again["samples"]["indexed"], stored["samples"]["indexed"])
    assert torch.equal(again["trackers"][0]["noise"], stored["trackers"][0]["noise"])
    assert list(callback.noise_scales()) == ["", "1", "3"]


def test_state_of_a_later_format_is_named():
    callback = PerGradCallback()
    with pytest.warns(UserWarning, match="format 99.*Upgrade"):
        callback.load_state_dict({"version": 99})
    assert fit(Task(), None, callback)
