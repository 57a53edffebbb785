import hashlib
import itertools
import sys

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_pergrad import PerGradCallback
from lightning_pergrad.base.containers import tensors_in
from lightning_pergrad.batch.description import BatchFormat
from lightning_pergrad.batch.matching import content_id
from lightning_pergrad.integration.loaders import tap
from tests import oracle
from tests.batch import forms
from tests.batch.forms import Frozen, listed, norm
from tests.tables import csv_rows
from tests.training import fit, trainer


def squares(net, x):
    return net(x).square().mean()


def assert_own_norms(steps, net, data):
    assert steps
    for step in steps.values():
        oracle.assert_close(
            step.norms, torch.stack([norm(net, squares(net, data[i])) for i in listed(step.sample_ids)])
        )


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size"])
def test_loaders_of_unequal_sizes_give_each_sample_its_own_id(mode, hooked):
    class Hooked(Frozen):
        def on_after_batch_transfer(self, batch, _):
            return {name: None if x is None else x.flip(0) for name, x in batch.items()}

    def loss(net, batch):
        return sum(net(x).square().mean(1).sum() for x in batch.values() if x is not None)

    net, data = nn.Linear(5, 3), {"a": torch.randn(12, 5), "b": torch.randn(10, 5)}
    loaders = CombinedLoader({"a": DataLoader(data["a"], 4, True), "b": DataLoader(data["b"], 6, True)}, mode)
    steps = fit((Hooked if hooked else Frozen)(net, loss), loaders, PerGradCallback(reduction="sum", strict=True))
    assert [len(step.norms) for step in steps.values()] == [10, 8, 4 if mode == "max_size" else 10]
    assert_own_norms(steps, net, {f"{name}:{i}": x for name, rows in data.items() for i, x in enumerate(rows)})


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_has_ids_and_resumes_as_it_would_have(workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    class Noting(Frozen):
        def on_train_batch_start(self, batch, _):
            seen.append(batch.tolist())

    def loader():
        torch.manual_seed(5)
        return stateful.StatefulDataLoader(data, 4, shuffle=True, num_workers=workers)

    net, data, seen = nn.Linear(5, 3), torch.randn(20, 5), []
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    assert_own_norms(fit(Noting(net, squares), loader(), callbacks=[saver], enable_checkpointing=True), net, data)
    assert_own_norms(fit(Noting(net, squares), loader(), ckpt_path="saved/step=2.ckpt"), net, data)
    assert seen[5:] == seen[2:5]


class Shuffled(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = get_worker_info()
        rows = self.rows if worker is None else self.rows[worker.id :: worker.num_workers]
        return iter(rows[torch.randperm(len(rows))])


class Batched(Shuffled):
    def __iter__(self):
        return iter(self.rows[torch.randperm(len(self.rows))].split(4))


@pytest.mark.parametrize(("kind", "size", "workers"), [(Shuffled, 4, 0), (Shuffled, 4, 2), (Batched, None, 0)])
def test_a_streams_samples_go_by_their_content_and_have_a_table(kind, size, workers):
    net, data = nn.Linear(5, 3), torch.randn(12, 5)
    steps = fit(Frozen(net, squares), DataLoader(kind(data), size, num_workers=workers), max_epochs=2)
    assert_own_norms(steps, net, {content_id(row): row for row in data})
    assert [row["visits"] for row in csv_rows("logs/run/pergrad/samples.csv")] == ["2"] * 12


def test_an_id_from_content_is_the_same_in_every_process_and_tells_items_apart():
    items = [("a", 1), ("a", 2), ("b", 1), ("a", 1.0), {"x": [1, 2], "y": [3]}, {"x": [1], "y": [2, 3]}]
    assert len(set(map(content_id, items))) == len(items)
    assert content_id("pear") == "#" + hashlib.sha256(b"'pear'").hexdigest()[:16]


@pytest.mark.parametrize("pulls", [1, 2])
def test_the_batches_that_a_step_pulls_are_measured_as_one(pulls):
    class Pulling(Frozen):
        def training_step(self, dataloader_iter):
            assert not dataloader_iter.done
            return squares(self.net, torch.cat([x for x, *_ in itertools.islice(dataloader_iter, pulls)]))

    net, data = nn.Linear(5, 3), torch.randn(14, 5)
    steps = fit(Pulling(net, None), DataLoader(data, 4, shuffle=True), max_epochs=2)
    assert sum(len(step.norms) for step in steps.values()) == 28
    assert_own_norms(steps, net, data)


def test_a_step_that_pulls_and_backpropagates_in_turn():
    class ByHand(Frozen):
        def training_step(self, dataloader_iter):
            self.optimizers().zero_grad()
            for x, *_ in itertools.islice(dataloader_iter, 2):
                self.manual_backward(squares(self.net, x))
            self.optimizers().step()

    task, data = ByHand(nn.Linear(5, 3), None), torch.randn(16, 5)
    task.automatic_optimization = False
    steps = fit(task, DataLoader(data, 4, shuffle=True))
    assert [len(step.norms) for step in steps.values()] == [8, 8]
    assert_own_norms(steps, task.net, data)


def test_a_pull_between_forward_and_backward_is_refused():
    class Interleaved(Frozen):
        def training_step(self, dataloader_iter):
            return sum(squares(self.net, next(dataloader_iter)[0]) for _ in range(2))

    with pytest.warns(UserWarning, match="Pull all of them first"):
        steps = fit(Interleaved(nn.Linear(5, 3), None), DataLoader(torch.randn(16, 5), 4), PerGradCallback())
    assert not any(len(step.norms) for step in steps.values())


def test_several_callbacks_share_a_loader_and_give_the_trainer_its_methods_back():
    task, loader = Frozen(nn.Linear(5, 3), squares), DataLoader(torch.randn(8, 5), 8, shuffle=True)
    first, second = (PerGradCallback(include=f"*.{name}", strict=True) for name in ("weight", "bias"))
    (fitted := trainer([first, second])).fit(task, loader)
    assert sorted(first.last.sample_ids.tolist()) == list(range(8))
    assert torch.equal(first.last.sample_ids, second.last.sample_ids)
    assert "process_dataloader" not in vars(fitted.strategy)
    assert "convert_input" not in vars(fitted.precision_plugin)
    assert fitted.train_dataloader is loader


def test_ids_follow_a_hook_that_reverses_lists():
    class Reversing(Frozen):
        def on_before_batch_transfer(self, batch, _):
            return [2 * x / 2 for x in batch[0][::-1]], batch[1][::-1]

    case = forms.detection()
    for step in case.fit(task=Reversing, max_epochs=1).values():
        oracle.assert_close(step.norms, case.norms(step.sample_ids))


@pytest.mark.parametrize("form", [forms.detection, forms.bags, forms.packed_sequence, forms.sequences])
def test_a_sample_is_fetched_by_its_id(form):
    case = form()
    tapped = tap(DataLoader(case.data, 4, collate_fn=case.collate), BatchFormat())
    next(iter(tapped))
    ((key, item),) = tapped.reader(BatchFormat(), None, needs_examples=False)([7])
    assert key == 7
    assert any(torch.equal(t, next(tensors_in(case.data[7]))) for t in tensors_in(item))


def test_the_fetcher_has_the_indices_under_the_name_that_is_read():
    class Peeking:
        def __call__(self, items):
            return sys._getframe(1).f_locals["possibly_batched_index"]

    assert list(DataLoader("abcd", batch_sampler=[[3, 1]], collate_fn=Peeking())) == [[3, 1]]


def test_loaders_of_one_size_keep_their_joint_ids_under_batch_size():
    task = Frozen(nn.Linear(5, 3), lambda net, batch: squares(net, batch["a"]) + squares(net, batch["b"]))
    loaders = {name: DataLoader(torch.randn(6, 5), 4) for name in "ab"}
    steps = fit(task, loaders, PerGradCallback(batch_size=4, strict=True))
    assert [each for step in steps.values() for each in step.sample_ids] == [f"a:{k}+b:{k}" for k in range(6)]
