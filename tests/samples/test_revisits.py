"""Which changes of the data behind an index are noticed, and which kinds of augmentation are not taken for one."""

import dataclasses
import io

import numpy as np
import pytest
import torch

from lightning_pergrad.batch import fingerprints
from lightning_pergrad.batch.matching import columns_of
from lightning_pergrad.run.state import RunState
from lightning_pergrad.samples.admission import DatasetOutline
from tests.statistics.steps import step_table

COUNT = 96


def pictures():
    """They differ in brightness and contrast, as photographs do."""
    return torch.randn(COUNT, 1, 1) + torch.rand(COUNT, 1, 1) * torch.randn(COUNT, 12, 12), torch.randint(4, (COUNT,))


def cropped(x):
    return torch.stack([each[top:, left:][:8, :8] for each, (top, left) in zip(x, torch.randint(5, (len(x), 2)))])  # noqa: B905


def some(share, changed, x):
    return torch.where(torch.rand(len(x), 1, 1) < share, changed, x)


AUGMENTATIONS = {
    "none": lambda x, y: (x, y),
    "crops": lambda x, y: (cropped(x), y),
    "crops without labels": lambda x, y: (cropped(x),),
    "crops of the target too": lambda x, y: (view := cropped(x), view > 0),
    "nothing but the label stays": lambda x, y: (torch.randn_like(x), y),
    "a random label": lambda x, y: (x.flip(1), torch.randint_like(y, 4)),
    "rare noise": lambda x, y: (some(0.05, x + 0.2 * torch.randn_like(x), x), y),
    "its index beside it": lambda x, y: (torch.arange(COUNT), cropped(x), y),
}


def epoch(state, batch, number, is_new=False, ranks=0, size=24):
    """One pass over the data in some tables. Returns the changes that were found."""
    state.admission.begin_epoch(DatasetOutline([COUNT], number if is_new else 0), number)
    prints, ranks = fingerprints.of_batch(batch, len(batch[0])), np.broadcast_to(ranks, len(batch[0]))
    for rows in np.random.default_rng(number).permutation(len(prints)).reshape(-1, size):
        table = step_table(np.ones(size), ids=rows % COUNT, prints=prints[rows], losses=1.0)
        examples = dataclasses.replace(table.examples, ranks=ranks[rows])
        facts = [table.facts[0]._replace(step=number)]
        state.add(dataclasses.replace(table, examples=examples, facts=facts), keeps_samples=True)
    state.admit(now=True)
    return [change for change, _ in state.changes]


def visits(table):
    columns = table.rank(len(table)).columns
    return dict(zip(columns["sample"], columns["visits"], strict=True))


@pytest.mark.parametrize("is_new", [False, True], ids=["kept", "reloaded"])
@pytest.mark.parametrize("kind", AUGMENTATIONS)
def test_augmentation_is_no_change(kind, is_new):
    state, data = RunState(), pictures()
    assert [epoch(state, AUGMENTATIONS[kind](*data), number, is_new) for number in range(4)] == [[]] * 4
    assert visits(state.samples) == dict.fromkeys(range(COUNT), 4)


@pytest.mark.parametrize("before", [1, 3])
@pytest.mark.parametrize("kind", AUGMENTATIONS)
def test_a_new_shard_ends_the_table_before_any_of_it_is_counted(kind, before):
    state, data = RunState(), pictures()
    for number in range(before):
        epoch(state, AUGMENTATIONS[kind](*data), number)
    assert epoch(state, AUGMENTATIONS[kind](*pictures()), before, is_new=True) == [(before, False)]
    assert visits(state.changes[0][1]) == dict.fromkeys(range(COUNT), before)
    assert visits(state.samples) == dict.fromkeys(range(COUNT), 1)


@pytest.mark.parametrize(("kind", "before"), [("none", 1), ("crops", 2), ("crops without labels", 2)])
def test_a_reshuffle_that_does_not_show_on_the_dataset_is_noticed(kind, before):
    state, data, order = RunState(), pictures(), torch.randperm(COUNT)
    for number in range(before):
        epoch(state, AUGMENTATIONS[kind](*data), number)
    assert epoch(state, AUGMENTATIONS[kind](*(each[order] for each in data)), before) == [(before, False)]


def test_augmentation_that_leaves_nothing_is_named_and_trusted():
    state = RunState()
    assert not any(epoch(state, (torch.randn(COUNT, 9),), number, is_new=number > 2) for number in range(4))
    assert state.admission.is_blind


@pytest.mark.parametrize("replaced", [0, 1, 20])
def test_samples_that_were_replaced_before_a_resume_are_noticed(replaced):
    state, (x, y), file = RunState(), pictures(), io.BytesIO()
    for number in range(2):
        epoch(state, (x, y), number)
    torch.save(state.state(), file)
    state = RunState.restore(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    x[:replaced], y[:replaced] = (each[:replaced] for each in pictures())
    assert len(epoch(state, (x, y), 2)) == (replaced > 0)


@pytest.mark.parametrize("kind", ["none", "crops"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_ids_name_the_rank_only_if_each_has_its_own_shard(kind, is_shared):
    state, first = RunState(), pictures()
    shards = first, first if is_shared else pictures()
    for number in range(2):
        batch = list(map(torch.cat, zip(*(AUGMENTATIONS[kind](*shard) for shard in shards), strict=True)))
        epoch(state, batch, number, ranks=np.arange(2).repeat(COUNT), size=8)
    apart = {f"rank{rank}:{index}": 2 for rank in range(2) for index in range(COUNT)}
    assert visits(state.samples) == (dict.fromkeys(range(COUNT), 4) if is_shared else apart)


def test_a_checkpoint_does_not_have_the_value_of_a_field():
    state, salaries = RunState(), 50_000 + torch.arange(COUNT) * 7.0
    epoch(state, (salaries,), 0)
    assert not torch.isin(salaries, state.state()["admission"]["revisits"]["prints"]).any()


def test_items_and_their_stacked_batch_have_the_same_fingerprints():
    items = [{"name": f"{k}.png", "x": torch.randn(30, 30), "y": k % 3} for k in range(5)]
    stacked = fingerprints.of_batch(torch.utils.data.default_collate(items), 5)
    np.testing.assert_allclose(fingerprints.of_items(columns_of(items), 5), stacked, rtol=1e-4, atol=1e-6)
