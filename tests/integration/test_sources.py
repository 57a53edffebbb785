"""Every way of saying which source an example is of, and what comes out."""

import os
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import ConcatDataset, DataLoader, Subset

from lightning_pergrad import Monitor, PerGradCallback, read_group_cosines, read_groups, read_samples
from lightning_pergrad.output.group_frames import tag_names
from tests import oracle
from tests.batch.forms import Frozen
from tests.compiled.graphs import Backend
from tests.ranks import RANK, assert_ranks_succeed
from tests.training import scalars, trainer

NAMES = ["web", "code", "books"]
SOURCE = [0] * 20 + [1] * 12 + [2] * 16
LISTED = [NAMES[source] for source in SOURCE]
X = torch.randn(48, 5, generator=torch.Generator().manual_seed(1)) + torch.tensor(SOURCE)[:, None]
ITEMS = [{"x": x, "source": name, "number": SOURCE[k], "key": 900 - k} for k, (x, name) in enumerate(zip(X, LISTED))]  # noqa: B905
PARTS = ConcatDataset([ITEMS[:20], ITEMS[20:32], ITEMS[32:]])


def losses(net, x):
    return net(x).square().mean(1)


def fit(data=ITEMS, collate=None, callback=None, loss=lambda net, batch: losses(net, batch["x"]).mean(), **options):
    torch.manual_seed(0)
    task, callback = Frozen(nn.Linear(5, 3), loss), callback or PerGradCallback(strict=True, **options)
    loader = data if isinstance(data, dict) else DataLoader(data, 8, shuffle=True, collate_fn=collate)
    trainer([callback], log_every_n_steps=3).fit(task, loader)
    return callback, task.net


def assert_figures(table, net, groups, x=X, visits=1):
    """Each group's examples and loss are those of the rows of `x` that `groups` gives it."""
    want = (
        pd.DataFrame({"group": pd.Series(groups, dtype=object), "loss": losses(net, x).tolist()}).groupby("group").loss
    )
    table = table.set_index("group")
    assert table.examples.to_dict() == (visits * want.count()).to_dict()
    assert table.loss.to_dict() == pytest.approx(want.mean().to_dict(), rel=1e-4)


def mean_loss(net, batch):
    return losses(net, batch["x"]).mean()


def only_x(items):
    return {"x": torch.stack([item["x"] for item in items])}


@pytest.mark.parametrize(
    ("options", "groups"),
    [
        ({"group": "source"}, LISTED),
        ({"group": "number"}, SOURCE),
        ({"group": lambda batch: batch["number"] > 0}, [min(source, 1) for source in SOURCE]),
        ({"group": "source", "collate": only_x}, LISTED),
        ({"group": LISTED, "collate": only_x}, LISTED),
        ({"group": pd.Series(LISTED, dtype="category"), "sample_id": "key"}, LISTED),
        ({"group": [None, *LISTED[1:]]}, [None, *LISTED[1:]]),
        ({"group": np.array(SOURCE), "data": Subset(ITEMS, range(47, -1, -1))}, SOURCE[::-1]),
        ({"data": PARTS}, SOURCE),
        ({"data": Subset(PARTS, range(47, -1, -1)), "sample_id": "key"}, SOURCE),
    ],
)
def test_each_example_is_counted_in_its_own_group(options, groups):
    callback, net = fit(**options)
    assert_figures(callback.groups(), net, groups)


@pytest.mark.parametrize("group", ["source", LISTED])
def test_a_collate_fn_that_reorders_and_drops_the_groups_is_named(group):
    with pytest.raises(ValueError, match="the collate_fn reorders"):
        fit(group=group, collate=lambda items: only_x(sorted(items, key=lambda item: float(item["x"][0]))))


def test_under_a_subset_the_list_may_be_of_the_whole_dataset():
    callback, net = fit(Subset(Subset(ITEMS, range(8, 48)), range(0, 40, 2)), group=LISTED)
    assert_figures(callback.groups(), net, LISTED[8::2], X[8::2])


@pytest.mark.parametrize(("sizes", "group"), [((5, 7), None), ((4, 4), "loader")])
def test_each_loader_is_a_group(sizes, group):
    parts = X[: 4 * sum(sizes)].split([4 * size for size in sizes])
    loaders = {name: DataLoader(x, size) for name, x, size in zip("ab", parts, sizes, strict=True)}
    callback, net = fit(
        loaders, loss=lambda net, b: losses(net, b["a"]).mean() + losses(net, b["b"]).mean(), group=group
    )
    assert_figures(callback.groups(), net, ["a"] * len(parts[0]) + ["b"] * len(parts[1]), torch.cat(parts))


def test_joint_examples_are_in_no_group_and_the_way_out_is_named(capsys):
    loaders = {"a": DataLoader(X[:8], 4), "b": DataLoader(X[8:16], 4)}
    fit(loaders, loss=lambda net, batch: losses(net, batch["a"]).mean() + losses(net, batch["b"]).mean())
    assert capsys.readouterr().out.count("group='loader'") == 1


def test_groups_can_be_turned_off():
    callback, _ = fit(PARTS, group=False)
    with pytest.warns(UserWarning, match="no groups"):
        assert callback.groups().empty
    assert "group" not in callback.samples()
    assert not list(Path().rglob("groups.json"))


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ("language", "group is 'language', but the batch has the keys"),
        ("x", "integers or strings"),
        (lambda batch: "web", "a value for each of the 8 examples"),
        (LISTED[:40], "40 entries, but the dataset has 48"),
    ],
)
def test_a_group_that_does_not_fit_is_named_and_costs_nothing_else(group, message):
    with pytest.warns(UserWarning, match=message):
        callback, _ = fit(callback=PerGradCallback(group=group))
    assert len(callback.samples()) == 48


@pytest.mark.parametrize("group", [True, {"a": 1}, {1, 2}, 0.5, [0.5], [[1], [2]], [], list(range(257))])
def test_a_senseless_group_is_refused_at_once(group):
    with pytest.raises((TypeError, ValueError), match="group"):
        PerGradCallback(group=group)


def test_grouping_by_an_id_is_refused():
    items = [{"x": x, "key": key} for key, x in enumerate(torch.randn(280, 5))]
    with pytest.warns(UserWarning, match="more than 256 different values"):
        callback, _ = fit(items, callback=PerGradCallback(group="key"))
    assert "group" not in callback.samples()
    for read in (callback.groups, lambda: read_groups("logs")):
        with pytest.raises(ValueError, match="more than 256"):
            read()


def test_the_folder_and_the_loggers_have_what_the_callback_says():
    callback, net = fit(group="source")
    pd.testing.assert_frame_equal(read_groups("logs"), callback.groups())
    pd.testing.assert_frame_equal(read_group_cosines("logs"), callback.group_cosines())
    curve = read_groups("logs", by_step=True).query("group == 'web'").set_index("step")
    assert curve.loss.to_dict() == pytest.approx(scalars("pergrad/per_group/web/loss"))
    counts = np.diff(curve.examples, prepend=0)
    assert np.average(curve.loss, weights=counts) == pytest.approx(losses(net, X[:20]).mean().item(), rel=1e-4)
    for samples in (callback.samples(), read_samples("logs")):
        assert samples.sort_values("sample").group.tolist() == LISTED


ODD = ["007", 7, "7", "a/b", "a_b", "A_b", "=1+1", "<b>x</b>", "数学", "nan", " ", "\ud800"]


def test_names_come_back_as_they_were_given():
    callback, _ = fit(group=ODD * 4)
    assert set(callback.groups().group) == set(read_groups("logs").group) == set(ODD)
    assert read_samples("logs").sort_values("sample").group.tolist() == ODD * 4
    assert "'=1+1" in Path("logs/run/pergrad/samples.csv").read_text()


def test_every_logger_gets_a_curve_for_each_name(mlflow):
    from lightning.pytorch.loggers import MLFlowLogger

    loggers = [CSVLogger("logs"), MLFlowLogger(tracking_uri=os.environ["MLFLOW_TRACKING_URI"])]
    task = Frozen(nn.Linear(5, 3), lambda net, x: losses(net, x).mean())
    trainer([PerGradCallback(group=ODD * 4, strict=True)], logger=loggers).fit(task, DataLoader(X, 48))
    in_mlflow = loggers[1].experiment.get_run(loggers[1].run_id).data.metrics
    for tags in (pd.read_csv(next(Path("logs").rglob("metrics.csv"))), in_mlflow):
        assert sum(tag.endswith("/examples") for tag in tags) == len(ODD)


@given(st.lists(st.integers() | st.text("aA1-_./ é", min_size=1, max_size=60) | st.text(min_size=1), unique=True))
def test_names_that_differ_stay_apart_in_tags(names):
    tags = tag_names(tuple(names))
    assert len({tag.casefold() for tag in tags}) == len(names)
    assert all(re.fullmatch(r"[\w-][\w.-]*", tag) for tag in tags)
    assert tag_names(tuple(names[:2])) == tags[:2]


def test_a_resumed_run_goes_on_counting():
    def run(callback, epochs, *others, path=None):
        task = Frozen(net, mean_loss)
        fitting = trainer([callback, *others], max_epochs=epochs, enable_checkpointing=bool(others))
        fitting.fit(task, DataLoader(ITEMS, 8, shuffle=True), ckpt_path=path)

    net, resumed = nn.Linear(5, 3), PerGradCallback(group="source", strict=True)
    run(PerGradCallback(group="source", strict=True), 2, ModelCheckpoint("saved", "last"))
    torch.load("saved/last.ckpt", weights_only=True)
    run(resumed, 4, path="saved/last.ckpt")
    assert_figures(pickle.loads(pickle.dumps(resumed)).groups(), net, LISTED, visits=4)
    assert read_groups("logs", by_step=True).groupby("step").examples.sum().tolist() == list(range(8, 193, 8))
    assert resumed.group_cosines().loc["code", "books"] == pytest.approx(true_cosines(net)[1, 2], abs=0.1)


def true_cosines(net, x=X, groups=SOURCE):
    rows, groups = oracle.flat(oracle.per_example(net, (x,), losses)), torch.tensor(groups)
    means = F.normalize(torch.stack([rows[groups == group].mean(0) for group in groups.unique()]))
    return (means @ means.T).numpy()


OPPOSED = torch.randn(400, 5, generator=torch.Generator().manual_seed(2)) + torch.tensor([[3.0], [-3.0]]).repeat(200, 1)


def monitored(model, forward, size, accumulation=1, steps=40):
    """On `OPPOSED`, whose rows are of two sources in turn."""
    with Monitor(model, group=[0, 1] * 200, sample_id=1, strict=True) as monitor:
        for _ in range(steps):
            model.zero_grad()
            for rows in torch.randint(400, (accumulation, size)):
                with monitor.capture(batch := (OPPOSED[rows], rows)):
                    (monitor.watch(forward(model, batch[0]).mean()) / accumulation).backward()
            monitor.step()
    return monitor


def assert_cosine(monitor, net, examples):
    assert monitor.groups().examples.sum() == examples
    assert monitor.group_cosines().loc[0, 1] == pytest.approx(true_cosines(net, OPPOSED, [0, 1] * 200)[0, 1], abs=0.1)


def small_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))


def test_one_example_a_micro_batch():
    monitor = monitored(net := small_net(), losses, 1, accumulation=6)
    assert_cosine(monitor, net, 240)
    assert monitor.groups().noise_scale.notna().all()


def test_a_compiled_model():
    torch.compiler.reset()
    backend = Backend()
    assert_cosine(monitored(net := small_net(), torch.compile(losses, backend=backend), 16), net, 640)
    assert backend.runs == 40


def test_packed_documents_have_their_rows_group_or_their_tokens():
    class Bigrams(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 9)

        def forward(self, tokens, labels):
            return F.cross_entropy(self.table(tokens).mT, labels)

    net, (tokens, labels) = Bigrams(), torch.randint(9, (2, 2, 6))
    positions = torch.tensor([[0, 1, 2, 3, 0, 1], [0, 1, 2, 0, 1, 2]])
    of_tokens = torch.tensor([[5, 5, 5, 5, 6, 6], [6, 6, 6, 6, 6, 6]])
    of_rows = torch.tensor([[5], [6]]).expand(2, 6)
    each = F.cross_entropy(net.table(tokens).mT, labels, reduction="none")
    for source, want in [(of_tokens, of_tokens), ([5, 6, 6, 6], of_tokens), ([5, 6], of_rows)]:
        batch = {"input_ids": tokens, "labels": labels, "position_ids": positions}
        with Monitor(net, packed=True, group=lambda _, source=source: source, strict=True) as monitor:
            net.zero_grad()
            with monitor.capture(batch):
                monitor.watch(net(tokens, labels)).backward()
            monitor.step()
        table = monitor.groups()
        assert table.tokens.tolist() == [(want == 5).sum(), (want == 6).sum()]
        assert table.loss.tolist() == pytest.approx([each[want == group].mean().item() for group in (5, 6)], rel=1e-4)


def test_causes_are_judged_within_a_group():
    """A small source is louder and harder throughout. In the other, one target is far out for that source alone."""
    x, y = torch.randn(1600, 64), torch.randn(1600, 1)
    x[:120], y[:120], y[500] = 4 * x[:120], 8 * y[:120], 7
    found = {}
    for group in (["loud"] * 120 + ["quiet"] * 1480, False):
        net, callback = nn.Linear(64, 1), PerGradCallback(group=group, strict=True)
        nn.init.zeros_(net.weight)
        task = Frozen(net, lambda net, batch: F.mse_loss(net(batch[0]), batch[1]))
        trainer([callback], log_every_n_steps=50).fit(task, DataLoader(list(zip(x, y, strict=True)), 200, shuffle=True))
        found[bool(group)] = callback.samples().set_index("sample").sort_index().cause != ""
        if group:
            assert callback.groups().suspects.tolist() == [found[True][:120].sum(), found[True][120:].sum()]
    assert found[False][:120].mean() > 0.5 > 0.15 > found[True][:120].mean()
    assert found[True][500]


def on_a_rank(rank):
    dist.init_process_group("gloo", rank=rank)
    net = small_net()
    model = DistributedDataParallel(net)
    with Monitor(model, group=lambda batch: [rank] * len(batch), strict=True) as monitor:  # Each sees one source.
        for _ in range(40):
            model.zero_grad()
            with monitor.capture(x := OPPOSED[2 * torch.randint(200, (6,)) + rank]):
                monitor.watch(losses(model, x).mean()).backward()
            monitor.step()
    assert_cosine(monitor, net, 480)
    dist.destroy_process_group()


def test_two_ranks_add_up_their_groups():
    assert_ranks_succeed(__name__, 300)


if __name__ == "__main__":
    on_a_rank(RANK)
