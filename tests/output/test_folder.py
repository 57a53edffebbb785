"""No run overwrites another's results, and previews are in the run's own folder and nowhere else."""

import copy
import pickle
import shutil
import subprocess
import sys
import uuid
import warnings
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_pergrad import Monitor, PerGradCallback, read_history, read_samples
from lightning_pergrad.output import formats, journal
from tests.integration.test_no_harm import Plain
from tests.training import dataset, loader, scalars, trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"
NET = nn.Linear(4, 1)


def monitor(folder, **options):
    return Monitor(NET, folder, sample_id=1, log_every_n_steps=1, strict=True, **options)


def step(run, first):
    """On the eight samples from `first` on."""
    with run.capture(batch := (torch.randn(8, 4), first + torch.arange(8))):
        run.watch(NET(batch[0]).square().mean()).backward()
    run.step()
    NET.zero_grad()


def tables(folder):
    """The least id and the length of each sample table under a folder."""
    system, inner = formats.file_system(formats.locate(folder))
    found = (read_samples(system.unstrip_protocol(path)) for path in system.glob(f"{inner}/**/samples*.csv"))
    return sorted((table["sample"].min(), len(table)) for table in found)


@pytest.fixture(params=["on a disk", "on an object store"])
def folder(request):
    return "logs" if request.param == "on a disk" else f"memory://{uuid.uuid4().hex}"


def test_runs_side_by_side_each_keep_their_results(folder):
    runs = {first: monitor(folder) for first in (0, 100, 200)}
    with pytest.warns(UserWarning, match="another run is writing"):  # noqa: PT031
        for offset in (0, 8):
            for first, run in runs.items():
                step(run, first + offset)
    for run in runs.values():
        run.close()
    assert tables(folder) == [(0, 16), (100, 16), (200, 16)]
    assert read_history(f"{folder}/pergrad-2").steps["step"].tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore:pergrad")
def test_two_runs_from_one_checkpoint_each_keep_their_results(folder):
    with monitor(folder) as first:
        step(first, 0)
    forks = {offset: monitor(folder) for offset in (-100, -200)}
    for fork in forks.values():
        fork.load_state_dict(first.state_dict())
    for count in (0, 8):
        for offset, fork in forks.items():
            step(fork, offset + count)
    for fork in forks.values():
        fork.close()
    assert tables(folder) == [(-200, 24), (-100, 24)]


def test_a_run_in_another_process_holds_its_folder_until_it_is_killed():
    code = "from filelock import FileLock as F; (lock := F('logs/pergrad/.lock')).acquire(); print(flush=True); input()"
    with monitor("logs") as run:
        step(run, 0)
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.warns(UserWarning, match="this one uses logs/pergrad-2"), monitor("logs") as run:
            step(run, 100)
        other.kill()
    assert read_samples("logs")["sample"].min() == 100
    with pytest.warns(UserWarning, match="now in pergrad-earlier-1"), monitor("logs") as run:
        step(run, 200)
    assert tables("logs") == [(0, 8), (100, 8), (200, 8)]


def test_a_run_that_is_resumed_into_another_s_folder_sets_that_aside(folder):
    with monitor("first") as first, monitor(folder) as other:
        step(first, 0)
        step(other, 100)
    with pytest.warns(UserWarning, match="now in pergrad-earlier-1"), monitor(folder) as resumed:  # noqa: PT031
        resumed.load_state_dict(first.state_dict())
        step(resumed, 8)
    assert tables(folder) == [(0, 16), (100, 8)]
    assert read_history(f"{folder}/pergrad-earlier-1").steps["step"].tolist() == [0]


@pytest.mark.filterwarnings("error:pergrad")
@pytest.mark.parametrize("went_on", [False, True])
def test_a_run_goes_on_in_its_own_folder_and_keeps_a_table_that_was_finished_later(folder, went_on):
    with monitor(folder) as run:
        step(run, 0)
        state = copy.deepcopy(run.state_dict())
        if went_on:
            step(run, 100)
            step(run, 200)
    with monitor(folder) as resumed:
        resumed.load_state_dict(state)
        step(resumed, 8)
    assert tables(folder) == [(0, 16), (0, 24)][: 1 + went_on]
    assert read_history(folder).steps["step"].tolist() == [0, 1]


@pytest.mark.parametrize(("logs", "is_own"), [("v2", True), ("v1", False)])
def test_a_checkpoint_of_format_2_knows_its_own_folder_and_moves_its_previews_there(logs, is_own):
    shutil.copytree(FIXTURES / logs, "logs")
    state = torch.load(FIXTURES / "v2/state.pt", weights_only=True)
    with warnings.catch_warnings(record=True) as said, monitor("logs") as run:
        warnings.simplefilter("always")
        run.load_state_dict(state)
        before = run.samples().set_index("sample")["preview"].dropna()
        again = run.state_dict()
    assert any("pergrad-earlier-1" in str(each.message) for each in said) != is_own
    assert (len(before) > 0, '"png"' in state["dossiers"], '"png"' in again["details"]) == (True, True, False)
    (resumed := monitor(None)).load_state_dict(again)
    assert resumed.samples().set_index("sample")["preview"].dropna().equals(before)


def secret(example):
    return f"secret {example[2]}"


def holders():
    return {str(path.parent) for path in Path().rglob("*") if path.is_file() and b"secret " in path.read_bytes()}


def fit(callback, logger, epochs=1, **options):
    data = dataset(320)
    data.tensors[0][300] *= 1e4
    data.tensors[1][300] = 0
    torch.manual_seed(0)
    fitted = trainer([callback, ModelCheckpoint()], logger=logger, max_epochs=epochs, enable_checkpointing=True)
    fitted.fit(Plain(nn.Linear(6, 3), lr=0), DataLoader(data, 32), **options)
    return Path(fitted.checkpoint_callback.best_model_path)


@pytest.mark.parametrize("kind", [TensorBoardLogger, CSVLogger])
def test_previews_are_only_in_the_folder_that_the_first_line_names(kind, capsys):
    outliers, callback = [], PerGradCallback(preview=secret, strict=True)
    fit(PerGradCallback(preview=secret, on_outlier=outliers.append, strict=True), kind("logs", "", "run"))
    assert [outlier.preview for outlier in outliers] == ["secret 300"]
    assert holders() == {"logs/run/pergrad"}
    assert "kept in logs/run/pergrad;" in capsys.readouterr().out.splitlines()[0]
    fit(callback, False)
    assert b"secret " not in pickle.dumps(callback)


def test_preview_false_keeps_none(capsys):
    outliers = []
    fit(callback := PerGradCallback(preview=False, on_outlier=outliers.append, strict=True), CSVLogger("logs"))
    assert [(outlier.preview, list(outlier.layers)) for outlier in outliers] == [(None, ["net"])]
    assert callback.samples()["preview"].isna().all()
    assert read_samples("logs")["preview"].isna().all()
    assert "Previews" not in capsys.readouterr().out


@pytest.mark.parametrize("where", ["the same folder", "a new folder", "after the logs were moved"])
def test_a_resumed_run_has_its_previews(where):
    checkpoint = fit(PerGradCallback(preview=secret, strict=True), TensorBoardLogger("logs", "", "run"))
    if where == "after the logs were moved":
        checkpoint = Path("logs").rename("moved") / checkpoint.relative_to("logs")
    logger = TensorBoardLogger("logs", "", "run" if where == "the same folder" else "next")
    fit(PerGradCallback(preview=lambda _: "later", strict=True), logger, 2, ckpt_path=checkpoint)
    top = read_samples(logger.log_dir)[:50]
    assert top["preview"][1:].tolist() == [f"secret {sample}" for sample in top["sample"][1:]]


def test_a_checkpoint_does_not_lead_to_a_store_that_the_run_does_not_use(monkeypatch):
    with monitor("logs") as run:
        step(run, 0)
    monkeypatch.setattr(fsspec, "url_to_fs", None)
    (resumed := monitor("next")).load_state_dict(run.state_dict() | {"previews_folder": "memory://theirs/pergrad"})
    assert resumed.samples()["preview"].isna().all()


@pytest.mark.parametrize("with_logger", [False, True])
def test_on_an_object_store_a_logging_step_is_a_few_uploads_and_no_append(with_logger, monkeypatch):
    def note(method, mode):
        def noting(self, path, *args, **kwargs):
            writes.append((kwargs.get("mode") or mode or args[0], path))
            return method(self, path, *args, **kwargs)

        return noting

    writes, root = [], f"memory://{uuid.uuid4().hex}"
    monkeypatch.setattr(journal, "_REMOTE_BYTES", 8000)
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", note(MemoryFileSystem.pipe_file, "put"))
    monkeypatch.setattr(MemoryFileSystem, "_open", note(MemoryFileSystem._open, None))
    if with_logger:
        trainer([PerGradCallback(strict=True)], logger=TensorBoardLogger(root, "", "")).fit(Plain(), loader(160))
    else:
        with monitor(root) as run:
            for first in range(20):
                step(run, first)
    assert sum(mode == "put" for mode, _ in writes) < 3 * 20
    assert sum("a" in mode for mode, _ in writes) <= 3 * with_logger  # The logger's own, for its hyperparameters.
    fsspec.filesystem("memory").get(root, "copy", recursive=True)
    assert len(list(Path("copy").glob("events*.pergrad"))) > 1
    assert list(scalars("pergrad/variance", "copy")) == list(range(20))
