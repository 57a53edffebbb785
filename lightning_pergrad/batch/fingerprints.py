"""A few numbers for each of a loader's items, which tell whether an index still has the data that it had.

Each of the first fields gives the mean and the variance of some of its values. Without augmentation those come back
exactly, and with it they stay nearer to the sample's own than to others'. `samples.revisits` compares them.
"""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base.containers import children
from lightning_pergrad.batch.matching import Column

_FIELDS = 3
PRINT_WIDTH = 2 * _FIELDS
#: About this many of a field's values are read.
_GLANCE = 256
#: Rows of `PRINT_WIDTH` numbers. They are a tensor only if the dataset is on a device.
Prints = Any


def of_items(fields: list[Column], count: int) -> Prints:
    """The fingerprints of `count` items, from their columns."""
    prints = np.zeros((count, _FIELDS, 2), np.float32)
    readable = (field for field in fields if isinstance(field[0], np.ndarray | str | bytes | tuple))
    with np.errstate(all="ignore"):
        for place, field in enumerate(itertools.islice(readable, _FIELDS)):
            prints[:, place] = list(map(_of_value, field))
    return prints.reshape(count, PRINT_WIDTH)


def of_batch(batch: Any, count: int) -> Prints | None:
    """The fingerprints of the `count` rows of a stacked batch. This does not wait for a device."""
    columns: list[Tensor] = []
    nodes = [batch]
    while nodes and len(columns) < PRINT_WIDTH:
        node = nodes.pop()
        if isinstance(node, Tensor):
            columns += _of_tensor(node, count)
        elif isinstance(node, Sequence) and len(node) == count and isinstance(node[0], str | bytes):
            columns += torch.tensor(list(map(_of_value, node)), dtype=torch.float32).unbind(1)
        else:
            nodes += [child for _, child in reversed(children(node) or ())]
    if not columns:
        return None
    columns = [column for column in columns if column.device == columns[0].device]
    prints = torch.stack(columns + [torch.zeros_like(columns[0])] * (PRINT_WIDTH - len(columns)), 1)
    return prints.numpy() if prints.is_cpu else prints


def _stride(size: int) -> int:
    """An odd one does not keep to a few columns of an image."""
    return (1 + size // _GLANCE) | 1


def _of_tensor(tensor: Tensor, count: int) -> Sequence[Tensor]:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.shape[:1] != (count,) or not tensor.numel():
        return ()
    rows = tensor.detach().reshape(count, -1)[:, :: _stride(tensor.numel() // count)]
    return torch.var_mean(rows.real.float(), 1, correction=0)[::-1]


def _of_value(value: Any) -> tuple[float, float]:
    """Text gives a hash and its length."""
    if isinstance(value, str | bytes | tuple):
        return zlib.crc32(repr(value).encode()) % 4096, len(value)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or not value.size:
        return 0, 0
    some = value.flat[:: _stride(value.size)].astype(np.float64)
    mean = some.sum() / len(some)
    return mean, np.square(some - mean).sum() / len(some)
