import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_pergrad.cli.main import main
from lightning_pergrad.run.run import Run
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
    assert re.search(r"empty +3 +3 +0\n", said)
    assert int(re.search(r"(\d+) of these 10 are among the 15 that were stamped", said)[1]) >= 9
    assert f"To see the results:\n  tensorboard --logdir {Path.cwd() / 'lightning_logs'}\n" in said
    top = re.search(r"planted\n\s*(\d+)", said)[1]
    status, said = pergrad("samples", "lightning_logs", "--top", 3)
    rows = said.partition("\n\n")[0].splitlines()[2:]
    assert (status, len(rows), rows[0].split()[0]) == (0, 3, top)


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
        ("max_epochs", "max_epoch", ", trainer.max_epoch: there is no such key"),
        ("lr: 0.003", "lr: fast", ", model.init_args.lr: Expected a float"),
        ("lr: 0.003", "rate: 1", ", model.init_args.rate: "),
        ("every_n_steps: 1\n", "every_n_steps: 0\n", ", pergrad.every_n_steps: every_n_steps must be"),
        ("every_n_steps: 1\n", "batch_size: 0\n", ", pergrad.batch_size: "),
        ("every_n_steps: 1\n", "preview: nowhere.show\n", ", pergrad.preview: "),
        ("batch_size: 64", "batch_size: -1", ", data.init_args.batch_size: "),
        ("devices: 1", "accelerator: abacus", ", trainer.accelerator: "),
        ("demo.Digits", "demo.Digit", ", data.class_path: "),
        ("trainer:", "trainer: [", ": 'trainer: [' is not valid YAML"),
        ("lr: 0.003", "lr:\xa00.003", ": there is a no-break space"),
    ],
)
def test_a_wrong_key_or_value_gets_one_line_with_the_file_and_the_key(pergrad, old, new, named):
    clean = (CONFIGS / "digits.yaml").read_text()
    Path("wrong.yaml").write_text(clean.replace(old, new), "utf-8")
    status, said = pergrad("fit", "--config", "wrong.yaml")
    assert status == 2
    line = 1 + clean[: clean.index(old)].count("\n")
    assert said.splitlines()[-1].startswith(f"pergrad: wrong.yaml, line {line}{named}"), said


def test_an_error_is_put_down_to_the_file_or_the_option_that_counts(pergrad):
    Path("more.yaml").write_text("trainer:\n  max_epochs: 1\n  max_epochs: 2\npergrad:\n  every_n_steps: -3\n")
    _, said = pergrad("fit", "--config", CONFIGS / "digits.yaml", "-c", "more.yaml")
    assert "more.yaml, line 3, trainer.max_epochs: this replaces the same key on line 2" in said
    assert "more.yaml, line 5, pergrad.every_n_steps: " in said
    _, said = pergrad("fit", "--config", CONFIGS / "digits.yaml", "--model.lr", "fast")
    assert "on the command line, model.lr: " in said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_config_is_read_whatever_the_locale_or_its_encoding_is_named(pergrad, encoding):
    Path("own.yaml").write_text("# Größe\npergrad:\n  name: größe\n", encoding)
    status, said = pergrad("fit", "--config", "own.yaml", "--print_config")
    assert (status, "name: größe" in said, "line 1: this is not UTF-8" in said) == (
        (2, False, True) if encoding == "cp1252" else (0, True, False)
    )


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


def test_a_users_own_model_is_trained_without_scikit_learn():
    Path("own_classes.py").write_text(OWN)
    code = "import sys; from lightning_pergrad.cli.main import main; main(); sys.exit('sklearn' in sys.modules)"
    options = "fit --model own_classes.Model --data own_classes.Data --trainer.max_epochs 1"
    subprocess.run([sys.executable, "-c", code, *options.split()], check=True, timeout=300)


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
