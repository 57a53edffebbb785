"""Each sample carries its own index as its last field, which is the oracle here."""

import random
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset, Subset, WeightedRandomSampler, default_collate

from lightning_pergrad import PerGradCallback
from tests.tables import csv_rows
from tests.training import Task, dataset, fit, loader, trainer


def listed(ids):
    return ids.tolist() if isinstance(ids, torch.Tensor) else ids


def true_ids(task):
    return {step: [i for batch in batches for i in batch[2].tolist()] for step, batches in task.batches.items()}


def assert_identified(task, steps):
    assert {step: listed(measurement.sample_ids) for step, measurement in steps.items()} == true_ids(task)


class Buckets:
    """Reuses one list for every batch, and draws from Python's random stream."""

    def __iter__(self):
        batch = []
        for size in (3, 7, 2, 5):
            batch[:] = random.sample(range(24), size)
            yield batch


def stacked(items):
    return [torch.stack(column) for column in zip(*items, strict=True)]


LOADERS = {
    "shuffled": lambda: loader(shuffle=True),
    "prefetching workers": lambda: loader(40, 4, shuffle=True, num_workers=2, prefetch_factor=3),
    "persistent workers": lambda: loader(40, 4, shuffle=True, num_workers=2, persistent_workers=True),
    "drop_last": lambda: loader(21, shuffle=True, drop_last=True),
    "weighted": lambda: loader(sampler=WeightedRandomSampler(torch.arange(24.0) ** 4, 24)),
    "weighted with a collate_fn": lambda: loader(
        sampler=WeightedRandomSampler(torch.arange(24.0) ** 4, 24), collate_fn=stacked
    ),
    "batch sampler without a length": lambda: DataLoader(dataset(), batch_sampler=Buckets()),
    "out of order": lambda: loader(shuffle=True, num_workers=1, in_order=False),
    "collate_fn in workers": lambda: loader(shuffle=True, collate_fn=stacked, num_workers=1),
}


@pytest.mark.parametrize("options", [{}, {"limit_train_batches": 2}], ids=["whole", "limited"])
@pytest.mark.parametrize("kind", LOADERS)
def test_ids_are_right_and_the_order_is_untouched(kind, options):
    task, plain = Task(), Task()
    L.seed_everything(3, verbose=False)
    steps = fit(task, LOADERS[kind](), max_epochs=3, **options)
    streams = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    L.seed_everything(3, verbose=False)
    trainer(max_epochs=3, **options).fit(plain, LOADERS[kind]())
    assert_identified(task, steps)
    assert true_ids(task) == true_ids(plain)
    assert streams == (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())


def test_a_subset_is_indexed_by_position_and_the_table_gives_the_base_index():
    outer, inner, task = [5, 0, 3, 9, 7, 1], list(range(23, 3, -2)), Task()
    steps = fit(task, DataLoader(Subset(Subset(dataset(), inner), outer), 4, shuffle=True))
    for step, measurement in steps.items():
        assert [inner[outer[i]] for i in measurement.sample_ids] == true_ids(task)[step]
    rows = csv_rows(Path("logs/run/pergrad/samples.csv"))
    assert {int(row["sample"]): int(row["base_index"]) for row in rows} == {i: inner[j] for i, j in enumerate(outer)}


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle"])
def test_several_loaders_give_an_id_from_each(mode):
    class Both(Task):
        def remember(self, batch):
            pairs = zip(batch["a"][2].tolist(), batch["b"][2].tolist(), strict=True)
            self.batches[self.global_step] = [f"a:{a}+b:{b}" for a, b in pairs]

        def training_step(self, batch, batch_idx):
            return super().training_step(batch["a"], 0) + super().training_step(batch["b"], 0)

    task, loaders = Both(), {"a": loader(32, shuffle=True), "b": loader(16, shuffle=True)}
    steps = fit(task, combined := CombinedLoader(loaders, mode), max_epochs=2)
    assert {step: measurement.sample_ids for step, measurement in steps.items()} == task.batches
    assert combined.flattened == list(loaders.values())


def test_reloaded_loaders_and_a_dataset_that_changes():
    class Reloading(Task):
        def train_dataloader(self):
            return loader(24 if self.current_epoch < 2 else 16, shuffle=True)

    task, callback, steps = Reloading(), PerGradCallback(strict=True), {}
    note = LambdaCallback(on_train_batch_end=lambda *_: steps.update({callback.last.step: callback.last}))
    with pytest.warns(UserWarning, match="the dataset has changed"):
        trainer([callback, note], max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(task)
    assert_identified(task, steps)
    for name, visits in [("samples-before-step-6.csv", ["2"] * 24), ("samples.csv", ["1"] * 16)]:
        assert [row["visits"] for row in csv_rows(Path("logs/run/pergrad", name))] == visits


def test_resuming_in_the_middle_of_an_epoch():
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    fit(Task(), loader(40, shuffle=True), callbacks=[saver], enable_checkpointing=True)
    task = Task()
    assert_identified(
        task, fit(task, loader(40, shuffle=True, num_workers=1), ckpt_path="saved/step=2.ckpt", max_epochs=2)
    )


def sort(batch):
    return [tensor[batch[0][:, 0].argsort()] for tensor in batch]


def sort_in_place(batch):
    for tensor, ordered in zip(batch, sort(batch), strict=True):
        tensor.copy_(ordered)
    return batch


def keep_some(batch):
    return [tensor[batch[2] % 3 > 0] for tensor in batch]


def mix(batch):
    return [0.6 * batch[0] + 0.4 * batch[0].roll(1, 0), *batch[1:]]


def through_numpy(batch):
    return [torch.from_numpy(tensor.numpy()[::-1].copy()) for tensor in batch]


@pytest.mark.parametrize("change", [sort, keep_some, mix, through_numpy])
def test_a_collate_fn_that_moves_rows_makes_ids_unknown(change, capsys):
    steps = fit(Task(), loader(collate_fn=lambda items: change(default_collate(items))))
    assert [step.sample_ids for step in steps.values()] == [None] * 3
    assert "Samples are unknown, so outliers go by step and position" in capsys.readouterr().out


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
@pytest.mark.parametrize("change", [sort, sort_in_place, keep_some, lambda b: [b[0] * 2, *b[1:]], mix, through_numpy])
def test_ids_follow_rows_through_a_batch_hook_or_become_unknown(change, hook):
    task = type("Hooked", (Task,), {hook: lambda self, batch, _: change(batch)})()
    steps = fit(task, loader(shuffle=True))
    if change in (mix, through_numpy):
        assert [step.sample_ids for step in steps.values()] == [None] * 3
    else:
        assert_identified(task, steps)


def test_ids_follow_rows_through_an_earlier_callback():
    task, callback = Task(), PerGradCallback(strict=True)
    trainer([LambdaCallback(on_train_batch_start=lambda t, m, batch, i: sort_in_place(batch)), callback]).fit(
        task, loader()
    )
    assert callback.last.sample_ids.tolist() == true_ids(task)[2] != list(range(16, 24))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(dataset())


class Backwards(DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    "build",
    [lambda: Backwards(dataset(), 8), lambda: DataLoader(list(loader()), None)],
    ids=["its own way of iterating", "batch_size=None"],
)
def test_a_loader_that_cannot_be_followed_says_why_and_has_ids_if_sample_id_names_them(build, request, capsys):
    assert [step.sample_ids for step in fit(Task(), build()).values()] == [None] * 3
    assert capsys.readouterr().out.count(request.node.callspec.id) == 1
    task = Task()
    assert_identified(task, fit(task, build(), PerGradCallback(sample_id=2, strict=True)))


def test_sample_id_may_give_strings():
    callback = PerGradCallback(sample_id=lambda batch: [f"doc-{i}" for i in batch[2]], strict=True)
    steps = fit(Task(), DataLoader(Stream(), 8), callback, accumulate_grad_batches=2)
    assert steps[0].sample_ids == [f"doc-{i}" for i in range(16)]


@pytest.mark.parametrize(
    ("source", "message"), [("id", "sample_id is 'id'"), (0, "one id for each"), (lambda b: b[0][:, 0], "integers or")]
)
def test_a_sample_id_that_does_not_fit_is_named(source, message):
    with pytest.warns(UserWarning, match=message):
        steps = fit(Task(), None, PerGradCallback(sample_id=source))
    assert [(len(step.norms), step.sample_ids) for step in steps.values()] == [(8, None)] * 3
