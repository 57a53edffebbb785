"""Establishing, from the one time that a `collate_fn` ran, which rows each of its items became.

An item may become one example, several examples (the crops of a scan), or the rows of one example in tensors that all
items share (the atoms of a molecule). Each way to read the batch is tried against the items' values.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_pergrad.base.containers import is_plain_list, tensors_in
from lightning_pergrad.batch import joined
from lightning_pergrad.batch.clues import clues_of
from lightning_pergrad.batch.description import Batch, BatchFormat, Form, describe
from lightning_pergrad.batch.matching import Column, are_arrays, are_in_order, columns_of, is_moved_or_mixed, weight
from lightning_pergrad.batch.matching import content_id as content_id  # The manual has users import it from here.
from lightning_pergrad.batch.order_evidence import Clues
from lightning_pergrad.batch.origin import Origin
from lightning_pergrad.batch.reading import read_batch

Collate = Callable[[Any], Any]
MOVED = "the collate_fn reorders its items, mixes them or changes them at random"
_MISCOUNTED = "the collate_fn gives another number of examples than it gets items"


class Collation(NamedTuple):
    #: The form of the batch, without ids.
    origin: Origin
    #: The item of each example. If that is unknown, the `origin` says why.
    items: Sequence[int] | None = None
    #: With these, the order is still in doubt.
    clues: Clues | None = None


class _Candidate(NamedTuple):
    """One way to read the batch, with what each example should then be made of, and which item that is from."""

    batch: Batch
    origin: Origin
    sources: Sequence[Any]
    items: Sequence[int]


def check_order(items: Sequence[Any], fields: list[Column], batch: Any, format: BatchFormat) -> Collation:
    """Which of the `items`, whose columns are the `fields`, each example of the `batch` is from.

    No batch vouches for another here: a function that sorts by length leaves some batches as they were.
    """
    count = len(items)
    readings = list(_readings(batch, format, count))
    candidates = [_Candidate(reading, origin, items, range(count)) for reading, origin in readings]
    if not (format.packed or format.examples):
        has_offsets = any(origin.form is Form.RAGGED for _, origin in readings)
        if (rows := joined.find_rows(fields, batch, count, needs_owners=has_offsets)) is not None:
            origin = Origin(count=count, form=Form.RAGGED, dim=format.dim, joined=rows)
            candidates = [_Candidate(read_batch(batch, format, None, origin), origin, items, range(count))]
        else:
            candidates = [*_crops(items, fields, batch, format.dim), *candidates]
    if not candidates:
        return Collation(Origin(why=_MISCOUNTED, count=count))
    first = candidates[0]
    is_unambiguous = len({(each.origin.form, each.batch.size) for each in candidates}) == 1
    if is_unambiguous and (count == 1 or not format.identifies):
        return Collation(first.origin, first.items)
    compared = []
    for each in candidates:
        sources = fields if each.sources is items else columns_of(each.sources)
        outputs = columns_of([each.batch.example(k) for k in range(each.batch.size)])
        if are_in_order(each.sources, sources, outputs):
            return Collation(each.origin, each.items)
        compared.append((sources, outputs))
    sources, outputs = compared[0]
    if count == 1:
        return Collation(first.origin, first.items)
    if format.identifies and sources and outputs and not is_moved_or_mixed(sources, outputs):
        return Collation(first.origin, first.items, clues_of(sources, outputs))
    return Collation(dataclasses.replace(first.origin.changed(MOVED), form=None))


def _crops(items: Sequence[Any], fields: list[Column], batch: Any, dim: int) -> Iterator[_Candidate]:
    """A stacked batch with a row for each piece of each item: item by item, or every item's first piece first."""
    sizes = {tensor.shape[dim] for tensor in tensors_in(batch) if tensor.ndim > dim}
    if len(sizes) != 1 or (size := sizes.pop()) <= len(items):
        return
    stacked, origin = describe(batch, size, dim), Origin(count=len(items), form=Form.STACKED, dim=dim)
    for pieces in _pieces(items, fields, size):
        owners = np.repeat(np.arange(len(items)), list(map(len, pieces))).tolist()
        yield _Candidate(stacked, origin, [piece for own in pieces for piece in own], owners)
        if len(set(map(len, pieces))) == 1:
            by_turns = [piece for turn in zip(*pieces, strict=True) for piece in turn]
            yield _Candidate(stacked, origin, by_turns, list(range(len(items))) * len(pieces[0]))


def _pieces(items: Sequence[Any], fields: list[Column], size: int) -> Iterator[Sequence[Sequence[Any]]]:
    """The ways to cut the items into `size` pieces in all: as lists, or along their arrays' first dimension."""
    are_lists = all(isinstance(item, list | tuple) and not is_plain_list(item) for item in items)
    if are_lists and sum(map(len, items)) == size:
        yield items
    arrays = [field for field in fields if are_arrays(field) and all(value.ndim for value in field)]
    lengths = list(map(len, max(arrays, key=weight, default=())))
    if sum(lengths) == size:
        cut = [field for field in arrays if list(map(len, field)) == lengths]
        yield [list(zip(*(field[k] for field in cut), strict=True)) for k in range(len(items))]


def _readings(batch: Any, format: BatchFormat, count: int) -> Iterator[tuple[Batch, Origin]]:
    """The ways to read `count` examples in a batch. A batch hook may yet move them from rows to `format.dim`."""
    formats = [format] if format.packed or format.examples else []
    formats += [BatchFormat(dim) for dim in dict.fromkeys((format.dim, 0)) if format.examples is None]
    for each in formats:
        for form in Form.STACKED, Form.COLUMNS, Form.ITEMS:
            origin = Origin(count=count, form=form, by_row=format.packed and not each.packed, dim=each.dim)
            try:
                reading = read_batch(batch, each, None, origin)
            except ValueError:
                if each.packed or each.examples:
                    break
                reading = read_batch(batch, each, count, origin)
            if reading.size == count and reading.form in (form, Form.RAGGED):
                if not (each.packed and count > 1 and reading.rows is not None and reading.rows[-1] + 1 == count):
                    yield reading, dataclasses.replace(origin, form=reading.form)
                if reading.form is Form.RAGGED:
                    break
