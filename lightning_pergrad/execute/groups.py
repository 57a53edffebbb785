"""Reducing like uses several at a time: joined along their rows, they are one use with more examples."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.execute.accumulator import NormAccumulator
from lightning_pergrad.factors import Computed, Factor, devices, permute
from lightning_pergrad.ownership.owners import Owners, memoized
from lightning_pergrad.plan.groups import DirectUse
from lightning_pergrad.rules.use import Outputs, Use, padded_apart

#: A use, its node, its output gradient, and what it saved.
Member = tuple[DirectUse, Any, Tensor, tuple[Tensor, ...]]


class GroupedReducer:
    """Holds the tensors of direct uses until it is time to `flush`."""

    def __init__(self, size: int, accumulator: NormAccumulator) -> None:
        self._size, self._accumulator = size, accumulator
        self._members: list[Member] = []
        self._waiting_bytes = 0

    def add(self, use: DirectUse, node: Any, grad: Tensor, limits: devices.Costs) -> bool:
        """Take a use. Returns whether it is time to `flush`."""
        saved = use.kind.read(node)
        self._members.append((use, node, grad, saved))
        self._accumulator.promise(use.names)
        self._waiting_bytes += grad.nbytes + saved[0].nbytes if saved else grad.nbytes
        return self._waiting_bytes > limits.waiting

    def flush(self) -> None:
        members, self._members, self._waiting_bytes = self._members, [], 0
        groups: dict[Hashable, list[Member]] = defaultdict(list)
        for member in members:
            use, node, grad, saved = member
            shapes = [tensor if tensor is None else (tensor.shape, tensor.dtype) for tensor in saved]
            key = use.kind, grad.shape, grad.dtype, grad.device, use.kind.read_settings(node), *shapes
            groups[key].append(member)
        for group in groups.values():
            for part in _worth_joining(group):
                try:
                    self._reduce(part)
                except Exception as error:
                    reason = self._accumulator.blame(error, part[0][0].site.name)
                    self._accumulator.decline([name for use, *_ in part for name in use.names], reason)

    def _reduce(self, group: list[Member]) -> None:
        (first, node, grad, _), count, size = group[0], len(group), self._size
        kind, columns = first.kind, list(zip(*[member[3] for member in group], strict=True))
        dim = kind.owners.dims[0]
        grads = grad if count == 1 else torch.cat([member[2] for member in group], dim)
        tensors: dict[str, Any] = {name: _join(column, dim) for name, column in zip(kind.rows, columns, strict=False)}
        for name, column in zip(kind.shared, columns[len(kind.rows) :], strict=True):
            tensors[name] = _for_each_row(column, grad.shape[dim])
        outputs = Outputs((grads,), {0: _tiled(kind.owners, count, size)}, tensors)
        self._accumulator.note_dtype(grad.dtype)
        by_input = zip(*[member[0].names for member in group], strict=True)
        for (index, shape, transposed), names in zip(kind.inputs, by_input, strict=True):
            factor = padded_apart(Use(node, index, count * size, outputs), kind.rule)  # type: ignore[arg-type]
            self._accumulator.add_group(names, factor, functools.partial(_part_of, factor, size, shape, transposed))


def _worth_joining(group: list[Member]) -> Iterator[list[Member]]:
    """Joining copies the tensors. It takes those that have the output's rows, and is for small ones only."""
    use, _, grad, saved = group[0]
    rows, dim = saved[: len(use.kind.rows)], use.kind.owners.dims[0]
    have_rows = all(tensor.ndim > dim and tensor.shape[dim] == grad.shape[dim] for tensor in rows)
    aligned = have_rows and (len(rows) != 1 or rows[0].ndim == grad.ndim)
    if aligned and grad.nbytes + sum([tensor.nbytes for tensor in rows]) <= devices.costs(grad.device).groupable:
        yield group
    else:
        yield from ([member] for member in group)


def _join(column: Sequence[Tensor], dim: int) -> Tensor:
    return column[0] if len(column) == 1 else torch.cat(list(column), dim)


def _for_each_row(column: Sequence[Tensor | None], rows: int) -> Tensor | None:
    """What served all rows of each use, such as batch norm's statistics, repeated for those rows."""
    if len(column) == 1 or column[0] is None or not column[0].numel():
        return column[0]
    return torch.stack(column).repeat_interleave(rows, 0)  # type: ignore[arg-type]


@memoized
def _tiled(owners: Owners, count: int, size: int) -> Owners:
    return Owners(np.concatenate([owners.ids + k * size for k in range(count)], owners.dims[0]))


def _part_of(factor: Factor, size: int, shape: tuple[int, ...], transposed: bool, member: int) -> Factor:
    """The factor of one member's parameter."""

    def compute(examples: slice) -> Tensor:
        own = range(member * size, (member + 1) * size)[examples]
        return factor.dense(slice(own.start, own.stop))

    own = factor if factor.size == size else Computed(compute, size, factor.numel, factor.tensors())
    return permute(own, shape, range(len(shape))[::-1]) if transposed else own
