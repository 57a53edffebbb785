import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lightning_pergrad.batch.description import BatchFormat, describe
from lightning_pergrad.batch.reading import read_batch
from lightning_pergrad.tracking import candidates
from lightning_pergrad.tracking.candidates import Candidates

LIMIT = 200_000


@pytest.fixture(autouse=True, scope="module")
def small_buffer():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(candidates, "_MAX_BYTES", LIMIT)
        yield


def offer(buffer, serial, width, priorities, asked=(), size=64):
    """Each example's values, and its note, tell its step and its place."""
    numbers = 100.0 * serial + torch.arange(size)
    data = {"x": numbers[:, None].repeat(1, width), "text": [f"row {row}" for row in range(size)]}
    buffer.add(serial, 32, buffer.keep(describe(data, size, 0), [None, numbers], lambda: priorities, lambda: asked))
    data["x"].zero_()  # As a loop that fills one buffer again would.


def assert_is(candidate, serial, row):
    assert candidate.example["text"] == f"row {row}"
    assert candidate.example["x"].unique().tolist() == [candidate.notes[1].item()] == [100 * serial + row]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.sampled_from([2, 60, 1000]), st.integers(0, 79), st.integers(0, 79), st.integers(0, 63), st.integers(0, 63))
def test_the_buffer_is_bounded_and_keeps_the_highest_by_either_priority(width, first, second, row, other):
    buffer = Candidates()
    for serial in range(80):
        priorities = torch.rand(64, 2)
        priorities[row, 0] += 9 * (serial == first)
        priorities[other, 1] += 9 * (serial == second)
        offer(buffer, serial, width, priorities)
        assert sum(block.nbytes for block in buffer._blocks) <= LIMIT
        assert sum(whole.nbytes for whole in buffer._wholes.values()) <= LIMIT
    found = buffer.drain({(first, 32 + row), (second, 32 + other)})
    assert_is(found[first, 32 + row], first, row)
    assert_is(found[second, 32 + other], second, other)


def test_many_shapes_stay_within_the_bound():
    buffer = Candidates()
    for serial in range(100):
        offer(buffer, serial, 1000 + serial % 30, torch.rand(64, 2))
        assert sum(block.nbytes for block in buffer._blocks) <= LIMIT


def test_an_example_that_is_asked_for_is_kept_whatever_its_priority():
    buffer = Candidates()
    offer(buffer, 3, 1000, torch.arange(64.0)[:, None].repeat(1, 2), asked=[1])
    found = buffer.drain({(3, 32), (3, 33)})
    assert list(found) == [(3, 33)]
    assert_is(found[3, 33], 3, 1)


def test_ragged_batches_push_out_the_oldest_and_one_that_was_written_to_gives_nothing():
    buffer, lists = Candidates(), []
    for serial in range(20):
        lists.append([torch.full((2000 + row,), 100.0 * serial + row) for row in range(3)])
        batch = read_batch({"x": lists[-1], "y": torch.arange(3)}, BatchFormat())
        buffer.add(serial, 0, buffer.keep(batch, [], None, list))
    lists[18][0].zero_()
    found = buffer.drain({(0, 1), (18, 0), (19, 2)})
    assert list(found) == [(19, 2)]
    assert found[19, 2].example["x"].tolist() == [1902] * 2002


def test_arrays_and_pictures_on_the_host_count_towards_the_bound():
    for heavy in (np.zeros((4, LIMIT)), [Image.new("RGB", (300, 300))] * 4):
        kept = Candidates().keep(
            describe({"x": torch.zeros(4), "raw": heavy}, 4, 0), [], lambda: torch.ones(4, 1), list
        )
        assert kept.whole is None
        assert kept.excerpt.outline[0]["raw"] in (None, [None] * 4)
