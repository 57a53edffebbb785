"""Tables on the device with a row for each parameter."""

import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.factors import squared_norm
from lightning_pergrad.factors.devices import index_of, rates
from lightning_pergrad.factors.factor import is_short, join, row_sq_norms, sq_lengths, wide_dtype

_LAYOUT = operator.attrgetter("shape", "dtype", "device", "layout")
#: From this many small tensors of one shape on, copying them costs the host less than making a norm for each.
_MANY = 12
Way = Callable[[list[Tensor]], Tensor]


class NamedRows:
    """A table that is written a few rows at a time, and joined into one buffer when it is read.

    Like steps write and read the same names, so where their rows are is worked out once.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._names: list[str] = []
        self._pieces: list[Tensor] = []

    @property
    def rows(self) -> Mapping[str, int]:
        return _rows(tuple(self._names))

    def write(self, names: Sequence[str], *values: Tensor) -> None:
        """Give each name its part of the flat `values`, in place of any that it had."""
        self._names += names
        self._pieces += values

    def discard(self, names: Collection[str]) -> None:
        self._names = ["" if name in names else name for name in self._names]

    def read(self, names: Sequence[str]) -> Tensor:
        """The rows of `names`, in that order. Those that were never written are zero."""
        if not names or not self._pieces:
            return torch.zeros(len(names), *self.shape)
        if len(self._pieces) > 1:
            self._pieces = [torch.cat(on_one_device(self._pieces))]
        table = self._pieces[0].view(len(self._names), *self.shape)
        index, has_gaps = _index(tuple(self._names), tuple(names), table.device)
        if has_gaps:
            table = torch.cat([table, table.new_zeros(1, *self.shape)])
        return table.index_select(0, index)


@functools.lru_cache(maxsize=64)
def _rows(written: tuple[str, ...]) -> dict[str, int]:
    return {name: row for row, name in enumerate(written) if name}


@functools.lru_cache(maxsize=64)
def _index(written: tuple[str, ...], wanted: tuple[str, ...], device: torch.device) -> tuple[Tensor, bool]:
    """The row of each wanted name, which is one past the end if it has none, and whether any has none."""
    numbers = tuple(map(_rows(written).get, wanted, itertools.repeat(len(written))))
    return index_of(numbers, device), len(written) in numbers


def on_one_device(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Results of parameters that may be on several devices, on the first one's."""
    device = tensors[0].device
    return [tensor if tensor.device == device else tensor.to(device) for tensor in tensors]


def write_sq_norms(table: NamedRows, tensors: Mapping[str, Any]) -> None:
    """Write the squared norm of each tensor that is not `None`, in a few launches and with no loop over them.

    If the table has several columns, each tensor has as many rows, and each row gets a norm of its own.
    """
    if type(None) in set(map(type, tensors.values())):
        tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    for way, names in _ways(tuple(tensors), tuple(map(_LAYOUT, tensors.values())), math.prod(table.shape)):
        table.write(names, way(list(map(tensors.__getitem__, names))))


@functools.lru_cache(maxsize=64)
def _ways(names: tuple[str, ...], layouts: tuple[Any, ...], rows: int) -> list[tuple[Way, list[str]]]:
    """Sets of tensors, each with the quickest function that gives their squared norms."""
    alike, counts = defaultdict(list), Counter(layouts)
    for name, each in zip(names, layouts, strict=True):
        shape, dtype, device, layout = each
        numel = shape.numel()
        way: tuple[Any, ...] = (_in_one_launch, dtype, device)
        if rows > 1:
            way = (_by_rows, each)
        elif layout is not torch.strided or dtype.is_complex or not numel or not is_short(numel, device):
            way = (_one_by_one,)
        elif counts[each] >= _MANY and rates(device).is_small(0, counts[each] * numel * dtype.itemsize, 2):
            way = (_stacked, each)
        alike[way].append(name)
    return [(way[0], own) for way, own in alike.items()]


def _one_by_one(tensors: list[Tensor]) -> Tensor:
    return torch.stack(on_one_device([squared_norm(tensor) for tensor in tensors]))


def _in_one_launch(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch_internals.foreach_norm(tensors, 2, dtype=wide_dtype(tensors[0]))).square_()


def _by_rows(tensors: list[Tensor]) -> Tensor:
    return sq_lengths(join(tensors))


def _stacked(tensors: list[Tensor]) -> Tensor:
    joined = torch.cat(tensors) if tensors[0].ndim else torch.stack(tensors)
    return row_sq_norms(joined.reshape(len(tensors), -1))
