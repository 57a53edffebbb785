"""Tables on the device with a row for each parameter."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.factors import squared_norm
from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.factors.factor import is_short, wide_dtype

_KIND = operator.attrgetter("dtype", "device", "layout")


class NamedRows:
    """A table that is written a few rows at a time, and joined into one buffer when it is read."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.rows: dict[str, int] = {}
        self._pieces: list[Tensor] = []
        self._count = 0

    def write(self, names: Sequence[str], values: Tensor) -> None:
        """Give each name its part of the flat `values`, in place of any that it had."""
        self.rows.update(zip(names, itertools.count(self._count)))
        self._pieces.append(values)
        self._count += len(names)

    def discard(self, names: Collection[str]) -> None:
        self.rows = {name: row for name, row in self.rows.items() if name not in names}

    def read(self, names: Sequence[str]) -> Tensor:
        """The rows of `names`, in that order. Those that were never written are zero."""
        if not names or not self._pieces:
            return torch.zeros(len(names), *self.shape)
        if unwritten := [name for name in names if name not in self.rows]:
            self.write(unwritten, self._pieces[0].new_zeros(len(unwritten) * math.prod(self.shape)))
        if len(self._pieces) > 1:
            self._pieces = [torch.cat(on_one_device(self._pieces))]
        table, rows = self._pieces[0].view(self._count, *self.shape), tuple([self.rows[name] for name in names])
        return table if rows == tuple(range(self._count)) else table.index_select(0, index_of(rows, table.device))


@functools.lru_cache(maxsize=64)
def index_of(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """An index on the device. Most steps ask for the same few."""
    with torch.inference_mode(False):
        return on_device(np.array(numbers, np.int64), device)


def on_one_device(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Results of parameters that may be on several devices, on the first one's."""
    device = tensors[0].device
    return [tensor if tensor.device == device else tensor.to(device) for tensor in tensors]


def write_sq_norms(table: NamedRows, tensors: dict[str, Tensor]) -> None:
    """Write the squared norm of each tensor. A GPU takes all of one dtype in one launch."""
    alike: dict[Hashable, dict[str, Tensor]] = defaultdict(dict)
    kinds, counts = set(map(_KIND, tensors.values())), list(map(Tensor.numel, tensors.values()))
    if len(kinds) == 1 and min(counts) and _goes_together(next(iter(tensors.values())), max(counts)):
        alike[kinds.pop()] = tensors
    for (name, tensor), count in () if alike else zip(tensors.items(), counts, strict=True):
        alike[_KIND(tensor) if count and _goes_together(tensor, count) else None][name] = tensor
    for key, named in alike.items():
        values = list(named.values())
        if key is None:
            table.write(list(named), torch.stack(on_one_device([squared_norm(value) for value in values])))
        else:
            norms = torch_internals.foreach_norm(values, 2, dtype=wide_dtype(values[0]))
            table.write(list(named), torch.stack(norms).square_())


def _goes_together(tensor: Tensor, count: int) -> bool:
    return is_short(count, tensor) and not tensor.is_sparse and not tensor.is_complex()
