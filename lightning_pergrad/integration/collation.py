"""Checking by content that a `collate_fn` left each item in its own row."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.batch.structure import tensors_in

_IGNORED = -100
#: Rows are told apart by about this many of their values, and compared in full only if those agree.
_GLANCE = 256


class Collated(NamedTuple):
    batch: Any
    #: The dimension along which the batch has the items in their order, if that was seen to be so.
    dim: int | None


class CheckedCollate:
    """Runs in the loader's workers, in place of `collate`."""

    def __init__(self, collate: Callable[[Any], Any], batch_dim: int) -> None:
        self.collate, self.dims = collate, dict.fromkeys((batch_dim, 0))

    def __call__(self, items: Any) -> Collated:
        # The items are the user's, and whatever is odd about them only means that the order is not established.
        fields: list[tuple[Tensor, ...]] = []
        with contextlib.suppress(Exception):
            fields = list(zip(*(list(_numbers(item)) for item in items), strict=True))
        batch = self.collate(items)
        with contextlib.suppress(Exception):
            return Collated(batch, next((dim for dim in self.dims if _in_order(fields, batch, dim)), None))
        return Collated(batch, None)


def _numbers(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif _is_numeric(item):
        yield torch.from_numpy(np.array(item))
    elif isinstance(item, Mapping | tuple | list):
        for value in item.values() if isinstance(item, Mapping) else item:
            yield from _numbers(value)
    else:
        yield from tensors_in(item)


def _is_numeric(item: Any) -> bool:
    if isinstance(item, np.ndarray | np.number):
        return item.dtype.kind in "biuf"
    return isinstance(item, int | float) or (isinstance(item, list) and all(isinstance(x, int | float) for x in item))


def _in_order(fields: list[tuple[Tensor, ...]], batch: Any, dim: int) -> bool:
    """The largest field must be there row by row, and other fields must settle any rows that it leaves alike."""
    fields = sorted(fields, key=lambda field: -sum(map(Tensor.numel, field)))
    alike = [list(range(len(fields[0])))]
    for rank, field in enumerate(fields):
        rows = next((rows for rows in _outputs(batch, dim, len(field)) if all(map(_holds, rows, field))), None)
        if rows is None and rank == 0:
            return False
        alike = alike if rows is None else [part for group in alike for part in _equal_rows(rows, group)]
        if not alike:
            return True
    # Items that are the same in every number have the same gradient, whichever row each is in.
    return all(torch.equal(field[group[0]], field[other]) for group in alike for other in group for field in fields)


def _outputs(batch: Any, dim: int, count: int) -> Iterator[Tensor]:
    """The batch's tensors with rows first. A masked language model's input also comes with its labels put back."""
    tensors = [t.movedim(dim, 0) for t in tensors_in(batch) if t.shape[dim : dim + 1] == (count,)]
    yield from tensors
    for tokens, labels in itertools.permutations((t for t in tensors if not t.is_floating_point()), 2):
        if tokens.shape == labels.shape and labels.dtype == torch.int64:
            yield torch.where(labels == _IGNORED, tokens, labels)


def _holds(row: Tensor, item: Tensor) -> bool:
    """Whether the row is the item, allowing for a cast, and for padding or truncation at either end."""
    item = item.reshape(row.shape) if item.numel() == row.numel() else item
    if item.ndim != row.ndim or (item.is_floating_point() and not row.is_floating_point()):
        return False
    shared = [min(a, b) for a, b in zip(row.shape, item.shape, strict=True)]
    starts, ends = tuple(slice(n) for n in shared), tuple(slice(-n or None, None if n else 0) for n in shared)
    return any(_same(row[corner], item[corner].to(row.dtype)) for corner in (starts, ends))


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (a.is_floating_point() and bool(((a == b) | (a.isnan() & b.isnan())).all()))


def _equal_rows(rows: Tensor, group: list[int]) -> list[list[int]]:
    """The sets of two or more rows of `group` that may be equal."""
    flat = rows.reshape(len(rows), -1)
    glances = flat[:, :: 1 + flat.shape[1] // _GLANCE].double().numpy(force=True)
    rough, exact = defaultdict(list), defaultdict(list)
    for index in group:
        rough[glances[index].tobytes()].append(index)
    for index in (index for same in rough.values() if len(same) > 1 for index in same):
        exact[flat[index].double().numpy(force=True).tobytes()].append(index)
    return [same for same in exact.values() if len(same) > 1]
