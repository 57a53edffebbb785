"""The rows that each of a loader's items becomes, and the sample that an index has. The oracle trains on each alone."""

import dataclasses
import random
from itertools import chain
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, Subset, TensorDataset, default_collate

from lightning_pergrad import Monitor, PerGradCallback, read_samples
from lightning_pergrad.output.stored import read_details
from tests import oracle
from tests.batch import forms
from tests.batch.forms import Case, Frozen, listed, norm
from tests.training import Task, dataset, fit, trainer


def squared_error(net, batch):
    return F.mse_loss(net(batch[0]), batch[1])


class Molecule(NamedTuple):
    atoms: np.ndarray
    bonds: np.ndarray
    ends: np.ndarray


@dataclasses.dataclass(slots=True)
class Molecules:
    atoms: torch.Tensor
    bonds: torch.Tensor
    ends: torch.Tensor
    owner: torch.Tensor


def molecules(sizes=(3, 1, 5, 2, 2, 2, 4, 1, 1)):
    """Atoms and bonds end to end, with an index of the bonds' ends and a vector of the atoms' owners."""

    def collate(items):
        graphs, starts = [graph for graph, _ in items], np.cumsum([0] + [len(graph.atoms) for graph, _ in items])
        atoms, bonds = (torch.from_numpy(np.concatenate([graph[k] for graph in graphs])).float() for k in (0, 1))
        ends = torch.from_numpy(np.hstack([graph.ends + start for graph, start in zip(graphs, starts, strict=False)]))
        owner = torch.arange(len(items)).repeat_interleave(torch.tensor(np.diff(starts)))
        return Molecules(atoms, bonds, ends, owner), None, torch.tensor([[y] for _, y in items])

    def loss(net, batch):
        graphs, _, y = batch
        messages = net[0](torch.cat([graphs.atoms[graphs.ends[0]], graphs.bonds], 1)).tanh()
        hidden = net[1](graphs.atoms).index_add(0, graphs.ends[1], messages)
        return F.mse_loss(net[2](torch.zeros(len(y), 4).index_add(0, graphs.owner, hidden)), y)

    values = np.random.default_rng(0)
    graphs = [
        Molecule(values.normal(size=(n, 3)), values.normal(size=(n - 1, 2)), np.array([range(n - 1), range(1, n)], int))
        for n in sizes
    ]
    net = nn.ModuleList([nn.Linear(5, 4), nn.Linear(3, 4), nn.Linear(4, 1)])
    return Case(net, [(graph, float(values.normal())) for graph in graphs], collate, loss)


def clouds_without_targets():
    def collate(items):
        return torch.cat(items), torch.cat([torch.full((len(x),), k) for k, x in enumerate(items)])

    def loss(net, batch):
        return torch.zeros(max(batch[1].tolist()) + 1, 2).index_add(0, batch[1], net(batch[0])).square().mean()

    return Case(nn.Linear(3, 2), [torch.randn(2 + i % 3, 3) for i in range(9)], collate, loss)


def clouds():
    return dataclasses.replace(forms.point_clouds(), options={})


@pytest.mark.parametrize(("form", "size"), [(molecules, 2), (molecules, 4), (clouds, 4), (clouds_without_targets, 4)])
def test_a_batch_that_joins_its_items_rows_needs_no_argument(form, size):
    case = form()
    for step in case.fit(size).values():
        assert (step.uncovered, step.coupled) == ({}, [])
        oracle.assert_close(step.norms, case.norms(step.sample_ids))


def test_joined_rows_that_the_collator_sorts_are_measured_without_ids():
    case = molecules(range(1, 5))
    loader = DataLoader(case.data, 4, collate_fn=lambda items: case.collate(items[::-1]))
    (step,) = fit(Frozen(case.net, case.loss), loader).values()
    assert step.sample_ids is None
    oracle.assert_close(step.norms, case.norms([3, 2, 1, 0]))


CROPPING = {
    "lists": (lambda x, y: list(zip(x, y, strict=True)), lambda scans: default_collate([*chain(*scans)])),
    "stacks": (lambda x, y: (x, y), lambda scans: list(map(torch.cat, zip(*scans, strict=True)))),
    "by turns": (
        lambda x, y: list(zip(x, y, strict=True)),
        lambda scans: default_collate([crop for turn in zip(*scans, strict=True) for crop in turn]),
    ),
}


@pytest.mark.parametrize("way", CROPPING)
def test_each_crop_is_an_example_with_the_id_of_its_scan(way):
    """Two tensors in a list, from two scans, are still not the examples."""
    (make, collate), net, seen = CROPPING[way], nn.Linear(3, 3), []
    scans = [make(torch.randn(4, 3), torch.full((4, 3), float(k))) for k in range(5)]
    task, callback = Frozen(net, lambda net, batch: squared_error(net, seen.append(batch) or batch)), PerGradCallback()
    steps = fit(task, DataLoader(scans, 2, shuffle=True, collate_fn=collate), callback, max_epochs=2)
    for step, (x, y) in zip(steps.values(), seen, strict=True):
        assert step.sample_ids.tolist() == y[:, 0].tolist()
        oracle.assert_close(step.norms, torch.stack([norm(net, squared_error(net, row)) for row in zip(x, y)]))  # noqa: B905
    assert callback.samples()["visits"].tolist() == [8] * 5


def test_crops_that_the_collator_shuffles_have_no_ids():
    scans = [[(x, x) for x in torch.randn(4, 3)] for _ in range(2)]
    loader = DataLoader(scans, 2, collate_fn=lambda scans: default_collate(random.sample([*chain(*scans)], 8)))
    (step,) = fit(Frozen(nn.Linear(3, 3), squared_error), loader).values()
    assert (len(step.norms), step.sample_ids) == (8, None)


class Whole(Dataset):
    """Reads a batch at once."""

    def __len__(self):
        return 10

    def __getitems__(self, indices):
        return dataset(10)[indices]


def listing(data, **options):
    return DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 3, False), **options)


@pytest.mark.parametrize(
    ("build", "has_ids"),
    [
        (lambda: listing(dataset(10)), True),
        (lambda: listing(dataset(10), collate_fn=lambda batch: [batch[0].double().float(), *batch[1:]]), True),
        (lambda: listing(dataset(9), collate_fn=lambda batch: [each.flip(0) for each in batch]), False),
        (lambda: DataLoader(Whole(), 3, shuffle=True, collate_fn=list), True),
    ],
    ids=["a sampler of lists", "with a collate_fn", "that reorders", "__getitems__"],
)
def test_a_dataset_that_is_asked_for_a_whole_batch_gives_its_indices(build, has_ids):
    task = Task()
    for number, step in fit(task, build()).items():
        assert listed(step.sample_ids) == (task.batches[number][0][2].tolist() if has_ids else None)


class Validated:
    """A field that accepts only a matrix, and keeps it under a name of its own."""

    def __init__(self, stored):
        self.stored = stored

    def __get__(self, instance, owner):
        return None if instance is None else vars(instance)[self.stored]

    def __set__(self, instance, value):
        assert value.ndim == 2
        vars(instance)[self.stored] = value


@pytest.mark.parametrize("stored", ["x", "_x"])
def test_a_dataclass_that_validates_its_fields_has_ids(stored):
    kind = dataclasses.make_dataclass("Pictures", [("x", torch.Tensor, Validated(stored))])
    data, collate = list(torch.randn(8, 3)), lambda items: kind(torch.stack(items))
    case = Case(nn.Linear(3, 2), data, collate, lambda net, batch: net(batch.x).square().mean())
    for step in case.fit(max_epochs=1).values():
        oracle.assert_close(step.norms, case.norms(step.sample_ids))


@pytest.mark.parametrize("way", ["as it is", "after a hook that sorts", "from a collator that sorts"])
def test_sample_id_may_name_a_field_of_the_items_that_the_collator_drops(way):
    class Sorting(Frozen):
        def on_after_batch_transfer(self, batch, _):
            return batch.flip(0)

    rows = {f"doc-{k}": x for k, x in enumerate(torch.randn(8, 3))}
    order = -1 if way == "from a collator that sorts" else 1
    items, net = [{"id": key, "x": x} for key, x in rows.items()], nn.Linear(3, 2)
    loader = DataLoader(items, 4, True, collate_fn=lambda items: torch.stack([item["x"] for item in items[::order]]))
    task = (Sorting if "hook" in way else Frozen)(net, lambda net, x: net(x).square().mean())
    for step in fit(task, loader, PerGradCallback(sample_id="id", strict=True)).values():
        if order == -1:
            assert step.sample_ids is None
        else:
            oracle.assert_close(step.norms, torch.stack([norm(net, task.loss(net, rows[k])) for k in step.sample_ids]))


def from_arrays(rows):
    return torch.from_numpy(np.stack(rows)).float()


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("form", ["text", "arrays", "counts"])
def test_a_step_that_makes_its_own_tensors_has_ids_only_if_it_keeps_the_order(form, is_sorted, capsys):
    words = ["a" * 3, "b" * 9, "c", "d" * 7, "e" * 5, "f" * 2, "g" * 8, "h" * 4]
    net, data, make = {
        "text": (nn.Embedding(27, 3, 0), words, forms.tokenise),
        "arrays": (nn.Linear(9, 2), [np.sin(np.arange(9.0) * len(word)) for word in words], from_arrays),
        "counts": (nn.Linear(27, 2), words, lambda some: F.one_hot(forms.tokenise(some), 28).sum(1)[:, 1:].float()),
    }[form]
    with Monitor(net, sample_id=lambda _: range(8), batch_size=8, strict=True) as monitor:
        with monitor.capture(batch := np.stack(data) if form == "arrays" else list(data)):
            order = np.argsort(list(map(len, words))) if is_sorted else range(8)
            monitor.watch(net(make([batch[k] for k in order])).square().mean()).backward()
        monitor.step()
    assert listed(monitor.last.sample_ids) == (None if is_sorted else list(range(8)))
    assert ("the step makes its own tensors" in capsys.readouterr().out) == is_sorted


def regression(count, bad=()):
    x = torch.randn(count, 4)
    y = x.sum(1, keepdim=True)
    y[list(bad)] += 300
    return TensorDataset(x, y)


def test_each_shard_of_one_length_has_its_own_table_and_its_outliers_keep_their_samples():
    class Sharded(Frozen):
        def train_dataloader(self):
            return DataLoader(shards[self.current_epoch], 64)

    shards, callback = [regression(320, bad=[300]), regression(320)], PerGradCallback(strict=True)
    fitting = trainer([callback], max_epochs=2, reload_dataloaders_every_n_epochs=1, log_every_n_steps=50)
    with pytest.warns(UserWarning, match="from step 5 on, its indices have other samples"):
        fitting.fit(Sharded(nn.Linear(4, 1), squared_error))
    before, after = read_samples("logs/run/pergrad/samples-before-step-5.csv"), callback.samples()
    assert (before["visits"].tolist(), after["visits"].tolist()) == ([1] * 320, [1] * 320)
    assert (before["sample"][0], after.set_index("sample")["flags"][300]) == (300, 0)
    assert read_details(fitting.log_dir + "/pergrad")["outliers"][0]["sample"] == "300 (before step 5)"


@pytest.mark.parametrize("reshuffles", [False, True])
def test_a_dataset_that_augments_keeps_its_table_unless_it_reshuffles_itself(reshuffles, recwarn):
    class Noisy(Dataset):
        def __init__(self):
            self.items = list(dataset(48))

        def __len__(self):
            return 48

        def __getitem__(self, index):
            return self.items[index][0] + torch.randn(6), self.items[index][1]

    class Reshuffling(Task):
        def on_train_epoch_end(self):
            if reshuffles:
                random.shuffle(data.items)

    data, callback = Noisy(), PerGradCallback(strict=True)
    trainer([callback], max_epochs=3).fit(Reshuffling(), DataLoader(data, 16, True))
    assert callback.samples()["visits"].tolist() == [1 if reshuffles else 3] * 48
    assert any("the dataset has changed" in str(each.message) for each in recwarn) == reshuffles


@pytest.mark.parametrize("dropped", [None, 5])
def test_a_resume_without_a_suspect_does_not_blame_its_neighbour(dropped, recwarn):
    data, task = regression(32, bad=[5]), Frozen(nn.Linear(4, 1), squared_error)
    (first := trainer([PerGradCallback(strict=True)])).fit(task, DataLoader(data, 16, True))
    first.save_checkpoint("last.ckpt")
    data = data if dropped is None else Subset(data, [k for k in range(32) if k != dropped])
    callback = PerGradCallback(strict=True)
    trainer([callback], max_epochs=2).fit(task, DataLoader(data, 16, True), ckpt_path="last.ckpt")
    samples = callback.samples().set_index("sample")
    assert set(samples["visits"]) == {2 if dropped is None else 1}
    assert (samples["relative_loss"][5] > 10) == (dropped is None)
