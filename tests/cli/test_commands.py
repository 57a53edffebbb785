import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_pergrad.cli.main import main
from lightning_pergrad.monitor.run import Run
from tests.training import scalars

CONFIGS = Path(__file__).parents[2] / "configs"
OWN = """
import lightning as L, torch

class Model(L.LightningModule):
    def __init__(self, width: int = 3):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(9, width), torch.nn.Linear(width, 9)

    def training_step(self, batch, batch_idx):
        return {"loss": torch.nn.functional.cross_entropy(self.head(self.table(batch[0])).mT, batch[1])}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Data(L.LightningDataModule):
    def train_dataloader(self):
        tokens = torch.randint(9, (8, 4))
        labels = tokens.masked_fill(torch.arange(4) > torch.arange(8)[:, None], -100)
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(tokens, labels), 4)
"""


@pytest.fixture
def pergrad(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pergrad", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(os, "environ", os.environ.copy())
        try:
            status = main() or 0
        except SystemExit as stop:
            status = stop.code or 0
        return status, "".join(capsys.readouterr())

    return run


def test_the_demo_finds_its_planted_labels_and_samples_prints_them(pergrad):
    status, said = pergrad("demo", "--trainer.max_epochs=12", "--pergrad.strict=true")
    assert status == 0
    assert int(re.search(r"40 wrong labels were planted\. (\d+) of them", said)[1]) >= 32
    assert said.splitlines()[-1] == f"  tensorboard --logdir {Path.cwd() / 'lightning_logs'}"
    top = re.search(r"planted\n\s*(\d+)", said)[1]
    status, said = pergrad("samples", "lightning_logs", "--top", 3)
    assert (status, len(said.splitlines()), said.splitlines()[2].split()[0]) == (0, 5, top)


def test_a_config_means_the_same_with_a_bom_crlf_an_exponent_and_an_empty_section(pergrad):
    clean = (CONFIGS / "digits.yaml").read_text()
    Path("odd.yaml").write_bytes(
        b"\xef\xbb\xbf"
        + clean.replace("0.003", "3e-3").replace("  every_n_steps: 1\n", "").replace("\n", "\r\n").encode()
    )
    for config in (CONFIGS / "digits.yaml", "odd.yaml", "lightning_logs/version_0/config.yaml"):
        assert pergrad("fit", "--config", config, "--trainer.max_epochs=1")[0] == 0
    first, *others = (scalars("pergrad/variance", f"lightning_logs/version_{number}") for number in range(3))
    assert others == [first, first]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("max_epochs", "max_epoch", "max_epoch"),
        ("lr: 0.003", "lr: fast", "lr"),
        ("every_n_steps: 1\n", "every_n_steps: 0\n", "every_n_steps"),
        ("batch_size: 64", "batch_size: -1", "batch_size"),
        ("devices: 1", "accelerator: abacus", "abacus"),
        ("demo.Digits", "demo.Digit", "Digit"),
        ("trainer:", "trainer: [", "line"),
    ],
)
def test_a_wrong_key_or_value_gets_a_short_message(pergrad, old, new, named):
    Path("wrong.yaml").write_text((CONFIGS / "digits.yaml").read_text().replace(old, new))
    status, said = pergrad("fit", "--config", "wrong.yaml")
    assert status == 2
    assert named in said
    assert len(said.splitlines()) <= 12, said


def test_classes_from_the_current_folder_are_trained_and_verified(pergrad):
    Path("own_classes.py").write_text(OWN)
    classes = "--model", "own_classes.Model", "--model.width", 5, "--data", "own_classes.Data"
    status, said = pergrad("fit", *classes, "--trainer.max_epochs=1")
    assert (status, "coverage 100% of 99 parameters" in said) == (0, True)
    status, said = pergrad("verify", *classes)
    assert (status, "3 of 3 parameters are exact" in said) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["train"], "no command 'train'"), (["samples", "nowhere"], "does not exist"), (["samples", "."], "There is no")],
)
def test_a_wrong_command_is_named(pergrad, arguments, message):
    status, said = pergrad(*arguments)
    assert (bool(status), message in said) == (True, True)


def test_the_two_process_config_works_as_written():
    command = [sys.executable, "-m", "lightning_pergrad", "fit", "--config", CONFIGS / "digits_ddp.yaml"]
    subprocess.run(command, check=True, timeout=300)
    assert set(scalars("pergrad/batch_size", "lightning_logs/version_0").values()) == {64}


def test_cost_times_a_users_model_with_and_without_the_callback_and_leaves_no_files(pergrad, monkeypatch):
    measured = []
    monkeypatch.setattr(Run, "commit", lambda self, step, logs: measured.append(step))
    Path("own.py").write_text(OWN)
    status, said = pergrad("cost", "--model=own.Model", "--data=own.Data", "--trainer.log_every_n_steps=2")
    without, with_ours, ratio = (float(x) for x in re.findall(r"(\d+\.\d+) (?:ms|times)", said))
    assert (status, ratio) == (0, pytest.approx(with_ours / without, rel=0.05))
    assert measured == [0, 1, 4, 5, 10, 11, 12, 13]
    assert not Path("lightning_logs").exists()
