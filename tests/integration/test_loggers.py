import csv
import json
import uuid
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric import loggers as fabric_loggers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_pergrad import Monitor, PerGradCallback
from lightning_pergrad.output import formats, journal, stored
from tests import oracle
from tests.tables import csv_rows
from tests.training import Steps, Task, assert_steps_match, fit, loader, network, scalars, trainer


def samples(folder):
    return [row["sample"] for row in csv_rows(formats.locate(folder, formats.SAMPLES))]


def test_each_wandb_run_has_a_folder_and_gets_the_suspects(wandb):
    for count in (16, 24):
        logger = WandbLogger(project="trial", offline=True)
        fit(Task(), loader(count), logger=logger)
        run = logger.experiment
        assert run.summary["pergrad/batch_size"] == 8
        wandb.finish()
        (path,) = Path(run.dir).rglob("suspects*.table.json")
        table, own = json.loads(path.read_text()), samples(f"trial/{run.id}/pergrad")
        assert (table["columns"][0], len(own)) == ("sample", count)
        assert [str(row[0]) for row in table["data"]] == own
    assert len(list(Path("trial").glob("*/pergrad/samples.csv"))) == 2


def test_each_mlflow_run_has_a_folder_and_gets_the_suspects_with_text_as_text(mlflow):
    for count in (16, 24):
        logger = MLFlowLogger("trial", tracking_uri=Path("store").absolute().as_uri())
        callback = PerGradCallback(sample_id=lambda batch: [f"={i}" for i in batch[2].tolist()], strict=True)
        steps = fit(Task(), loader(count), callback, logger=logger)
        logged = logger.experiment.get_metric_history(logger.run_id, "pergrad/variance")
        assert {each.step: each.value for each in logged} == pytest.approx(
            {k: float(m.variance) for k, m in steps.items()}
        )
        own = samples(f"store/{logger.name}/{logger.version}/pergrad")
        with open(logger.experiment.download_artifacts(logger.run_id, "pergrad/suspects.csv"), newline="") as file:
            assert [row["sample"] for row in csv.DictReader(file)] == [f"'{key}" for key in own]
        assert len(own) == count


class Server(Logger):
    """Has no folder of its own."""

    name, version = "project", 3

    def log_metrics(self, metrics, step=None): ...
    def log_hyperparams(self, params): ...


@pytest.mark.parametrize("make", [Server, lambda: CSVLogger("logs"), lambda: TensorBoardLogger("logs", version="a")])
def test_the_folder_is_beside_the_checkpoints(make):
    saver = ModelCheckpoint()
    fit(Task(), logger=make(), callbacks=[saver], enable_checkpointing=True, default_root_dir="root")
    assert len(samples(Path(saver.dirpath).parent / "pergrad")) == 24


def plain_loop(net, monitor, backward=torch.Tensor.backward):
    with monitor:
        for batch in loader():
            with monitor.capture(batch):
                backward(monitor.watch(F.cross_entropy(net(batch[0]), batch[1])))
            monitor.step()
            net.zero_grad()
    return float(monitor.last.variance)


@pytest.mark.parametrize("board", [True, False])
def test_a_monitor_takes_fabrics_loggers(board):
    loggers = [fabric_loggers.CSVLogger("csv"), fabric_loggers.TensorBoardLogger("board")][: 1 + board]
    fabric = L.Fabric(accelerator="cpu", loggers=loggers)
    net = fabric.setup(network())
    variance = plain_loop(net, Monitor(net, loggers=fabric.loggers, sample_id=2, strict=True), fabric.backward)
    (row,) = csv.DictReader(Path(loggers[0].log_dir, "metrics.csv").read_text().splitlines())
    folder = Path(loggers[-1].log_dir)
    assert float(row["pergrad/variance"]) == pytest.approx(variance)
    assert scalars("pergrad/variance", folder) == {2: pytest.approx(variance)}
    assert (len(samples(folder / "pergrad")), len(list(folder.glob("events.*")))) == (24, 1)
    assert stored.read_history(folder / "pergrad").lines[0]


def test_what_is_no_logger_or_no_folder_is_refused():
    with pytest.raises(TypeError, match="loggers="):
        Monitor(network(), fabric_loggers.CSVLogger("csv"))
    with pytest.raises(TypeError, match=r"fabric\.loggers"):
        Monitor(network(), loggers="wandb")


@pytest.fixture
def remote():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_a_remote_folder_gets_what_a_local_one_does(remote, monkeypatch):
    monkeypatch.setattr(journal, "_REMOTE_BYTES", 2000)
    for root in ("local", remote):
        torch.manual_seed(0)
        fit(Task(), loader(96), logger=TensorBoardLogger(root, name="", version="run"))
    fsspec.filesystem("memory").get(f"{remote}/run/pergrad", "copy", recursive=True)
    local, copy = Path("local/run/pergrad"), Path("copy")
    assert len(list(copy.glob(formats.HISTORY))) > 1
    assert (copy / formats.SAMPLES).read_bytes() == (local / formats.SAMPLES).read_bytes()
    there, here = (json.dumps(stored.read_details(folder) | {"previews": "", "album": ""}) for folder in (copy, local))
    assert there == here
    assert json.dumps(stored.read_history(copy).lines, sort_keys=True) == json.dumps(
        stored.read_history(local).lines, sort_keys=True
    )
    assert sorted(path.name for path in Path().iterdir()) == ["copy", "local"]


def test_an_earlier_run_in_a_remote_folder_is_set_aside(remote):
    net = network()
    plain_loop(net, Monitor(net, remote, sample_id=2, strict=True))
    with pytest.warns(UserWarning, match="now in pergrad-earlier-1"):
        plain_loop(net, Monitor(net, remote, sample_id=lambda batch: batch[2] + 100, strict=True))
    assert [min(map(int, samples(f"{remote}/{name}"))) for name in ("pergrad-earlier-1", "pergrad")] == [0, 100]
    assert len(fsspec.filesystem("memory").glob(f"{remote}/pergrad/{formats.HISTORY}")) == 1
    assert fsspec.filesystem("memory").glob(f"{remote}/events.*")


def test_a_folders_name_is_not_taken_for_a_pattern():
    net = network()
    plain_loop(net, Monitor(net, "lr=[1]*::a", sample_id=2, strict=True))
    assert len(samples("lr=[1]*::a/pergrad")) == 24


def several():
    options = {"include": "net.0"}, {"exclude": "net.0", "name": "rest"}, {}
    return [PerGradCallback(strict=True, **each) for each in options]


def test_several_callbacks_each_have_their_numbers_tags_and_folder():
    task, callbacks = Task(), several()
    seen = [Steps(callback) for callback in callbacks]
    trainer([*callbacks, *seen], accumulate_grad_batches=2).fit(task, loader(32, shuffle=True))
    names = [name for name, _ in task.net.named_parameters()]
    parts = {"pergrad_net_0": names[:2], "pergrad_rest": names[2:], "pergrad": names}
    for steps, (label, own) in zip(seen, parts.items(), strict=True):
        assert_steps_match(task, steps.seen, names=own)
        assert steps.seen[1].sample_ids.tolist() == torch.cat([batch[2] for batch in task.batches[1]]).tolist()
        oracle.assert_close(torch.tensor(scalars(f"{label}/variance")[1]), task.expected(1, names=own)[1], 1e-4)
        assert (formats.label_of(label) == label, len(samples(f"logs/run/{label}"))) == (True, 32)
    assert "process_dataloader" not in vars(task.trainer.strategy)


def test_several_callbacks_resume_their_own_state_in_any_order():
    first = trainer(before := several())
    first.fit(Task(), loader(96))
    first.save_checkpoint("last.ckpt")
    trainer((after := several())[::-1]).fit(Task(), loader(96), ckpt_path="last.ckpt")
    assert [repr(each.noise_scales()) for each in after] == [repr(each.noise_scales()) for each in before]
    assert len({repr(each.noise_scales()) for each in after}) == 3


def test_a_single_callback_keeps_its_tags_and_state_key():
    alone = trainer([PerGradCallback(include="net.0")])
    alone.fit(Task(), loader())
    alone.save_checkpoint("last.ckpt")
    assert list(torch.load("last.ckpt", weights_only=True)["callbacks"]) == ["PerGradCallback"]
    assert (len(scalars("pergrad/variance")), len(samples("logs/run/pergrad"))) == (3, 24)


@pytest.mark.parametrize("name", ["", "a/b", "../up", 3])
def test_a_name_must_do_for_a_folder(name):
    with pytest.raises(ValueError, match="name must be"):
        PerGradCallback(name=name)
