from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lightning_pergrad.backward.losses import ExampleLosses
from lightning_pergrad.batch.description import BatchFormat, describe
from lightning_pergrad.batch.reading import read_batch
from lightning_pergrad.samples import excerpts
from lightning_pergrad.samples.excerpts import ExcerptStore


def result(norms, losses=None, by_position=None):
    weights = None if losses is None else torch.ones_like(losses)
    return SimpleNamespace(sq_norms=norms[None], losses=ExampleLosses(losses, weights, position_losses=by_position))


def offer(store, width, norms, losses, levels, wanted=()):
    """Each example's values tell its place."""
    numbers = torch.arange(float(len(norms)))
    data = {"x": numbers[:, None].repeat(1, width), "text": [f"row {row}" for row in range(len(norms))]}
    found = result(norms, losses, numbers[:, None])
    excerpt = store.keep(describe(data, len(norms), 0), found, {"levels": levels}, lambda: list(wanted))
    data["x"].zero_()  # As a loop that fills one buffer again would.
    return excerpt


def assert_has(excerpt, row):
    example = excerpt.example(row)
    assert example.data["text"] == f"row {row}"
    assert example.data["x"].unique().tolist() == example.positions[1].tolist() == [row]


@settings(max_examples=12)
@given(st.sampled_from([2, 9000, 200_000]), st.lists(st.integers(0, 127), min_size=5, max_size=5, unique=True))
def test_the_examples_that_stand_out_or_are_wanted_are_kept(width, rows):
    norms, losses, levels = torch.rand(3, 128)
    norms[rows[0]], losses[rows[1]], levels[rows[2]], levels[rows[3]] = torch.nan, 9, torch.inf, -1
    excerpt = offer(ExcerptStore(), width, norms, losses, levels, rows[4:])
    for row in rows:
        assert_has(excerpt, row)
    kept = sum(excerpt.example(row) is not None for row in range(128))
    assert kept == 128 if width == 2 else kept * width * 4 < 5 << 20


def test_a_full_store_drops_the_oldest(monkeypatch):
    monkeypatch.setattr(excerpts, "_MAX_BYTES", 8 * 8 * 500)
    store = ExcerptStore()
    kept = [offer(store, 100, *torch.rand(3, 8)) for _ in range(30)]
    assert [excerpt.example(0) is not None for excerpt in kept] == [False] * 22 + [True] * 8
    assert_has(kept[-1], 5)


def test_a_ragged_batch_that_was_written_to_gives_nothing():
    store, lists = ExcerptStore(), [[torch.full((20 + row,), float(row)) for row in range(3)] for _ in range(2)]
    batches = [read_batch({"x": each, "y": torch.arange(3)}, BatchFormat()) for each in lists]
    spoiled, whole = (store.keep(batch, result(torch.ones(3)), {}, list) for batch in batches)
    lists[0][0].zero_()
    assert spoiled.example(2) is None
    assert whole.example(2).data["x"].tolist() == [2] * 22


@pytest.mark.parametrize(
    "heavy", [np.zeros((4, 50_000)), [Image.new("RGB", (300, 300))] * 4], ids=["array", "pictures"]
)
def test_what_a_batch_has_on_the_host_counts_towards_the_bound(heavy, monkeypatch):
    monkeypatch.setattr(excerpts, "_MAX_BYTES", 1 << 20)
    store, batch = ExcerptStore(), describe({"x": torch.zeros(4), "raw": heavy}, 4, 0)
    kept = [store.keep(batch, result(torch.ones(4)), {}, list) for _ in range(2)]
    assert [excerpt.example(0) is not None for excerpt in kept] == [False, True]
