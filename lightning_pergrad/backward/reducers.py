"""Reducing like uses several at a time: joined along their rows, they are one use with more examples."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward import programs
from lightning_pergrad.backward.accumulator import NormAccumulator
from lightning_pergrad.factors import Factor, devices, permute
from lightning_pergrad.plan.grouping import DirectUse, Kind
from lightning_pergrad.rules.use import Outputs, Use, padded_apart
from lightning_pergrad.tracing.owners import Owners, memoized

_MOST_LAYOUTS = 64


class Member(NamedTuple):
    use: DirectUse
    node: Any
    #: The output's gradient, then the saved tensors that have its rows, then those that serve all rows.
    tensors: tuple[Any, ...]


class GroupedReducer:
    """Holds the tensors of direct uses until it is time to `flush`."""

    def __init__(self, size: int, accumulator: NormAccumulator) -> None:
        self._size, self._accumulator = size, accumulator
        self._members: list[Member] = []
        self._waiting_bytes = 0

    def add(self, use: DirectUse, node: Any, grad: Tensor, limits: devices.Costs) -> bool:
        """Take a use. Returns whether it is time to `flush`."""
        saved = use.kind.read(node)
        self._members.append(Member(use, node, (grad, *saved)))
        self._accumulator.promise(use.names)
        self._waiting_bytes += grad.nbytes + saved[0].nbytes if saved else grad.nbytes
        return self._waiting_bytes > limits.waiting

    def flush(self) -> None:
        members, self._members, self._waiting_bytes = self._members, [], 0
        groups: dict[Hashable, list[Member]] = defaultdict(list)
        for member in members:
            kind, tensors = member.use.kind, member.tensors
            layouts = [t if t is None else (t.shape, t.stride(), t.dtype) for t in tensors]
            groups[kind, tensors[0].device, kind.read_settings(member.node), tuple(layouts)].append(member)
        for key, group in groups.items():
            for part in [group] if len(group) == 1 or _is_worth_joining(group[0]) else ([one] for one in group):
                try:
                    self._reduce(key, part)
                except Exception as error:
                    reason = self._accumulator.blame(error, part[0].use.site.name)
                    self._accumulator.decline([name for member in part for name in member.use.names], reason)

    def _reduce(self, key: Hashable, group: list[Member]) -> None:
        (use, node, tensors), count = group[0], len(group)
        if count > 1:
            tensors = _join(group)
        if callable(program := use.kind.programs.get((key, count))):
            norms = program(*tensors)
        else:
            norms = self._reduce_by_rule(use.kind, (key, count), node, count, tensors)
        names = list(zip(*[member.use.names for member in group], strict=True))
        self._accumulator.add_group(names, norms, tensors[0].dtype)
        if self._accumulator.has_room:
            held = [tensor for member in group for tensor in member.tensors if tensor is not None]
            self._accumulator.spare(sum(names, ()), held, functools.partial(_factor_of, group, self._size))

    def _reduce_by_rule(self, kind: Kind, key: Hashable, node: Any, count: int, tensors: Any) -> Sequence[Tensor]:
        """The second time that tensors of one layout come, this is recorded. Padded lengths may never come again."""

        def reduce(*tensors: Any) -> list[Tensor]:
            return [factor.sq_norms() for factor in _factors(kind, node, count, self._size, tensors)]

        if len(kind.programs) > _MOST_LAYOUTS:
            kind.programs.clear()
        if kind.programs.get(key) is not True:
            kind.programs.setdefault(key, True)
            return reduce(*tensors)
        norms, kind.programs[key] = programs.record(reduce, tensors)
        return norms


def _factors(kind: Kind, node: Any, count: int, size: int, tensors: Sequence[Any]) -> list[Factor]:
    """For each input, a factor with the examples of `count` uses in turn."""
    saved = dict(zip((*kind.rows, *kind.shared), tensors[1:], strict=True))
    outputs = Outputs(tensors[:1], {0: _tiled(kind.owners, count, size)}, saved)
    return [padded_apart(Use(node, index, count * size, outputs), kind.rule) for index, *_ in kind.inputs]  # type: ignore[arg-type]


def _factor_of(group: list[Member], size: int, name: str) -> Factor:
    use, node, tensors = next(member for member in group if name in member.use.names)
    position = list(use.names).index(name)
    factor, (_, shape, transposed) = _factors(use.kind, node, 1, size, tensors)[position], use.kind.inputs[position]
    return permute(factor, shape, range(len(shape))[::-1]) if transposed else factor


def _is_worth_joining(member: Member) -> bool:
    """Joining copies the tensors. It takes those that have the output's rows, and is for small ones only."""
    (grad, *rows), dim = member.tensors[: 1 + len(member.use.kind.rows)], member.use.kind.owners.dims[0]
    if grad.nbytes + sum([tensor.nbytes for tensor in rows]) > devices.costs(grad.device).groupable:
        return False
    have_rows = all(tensor.ndim > dim and tensor.shape[dim] == grad.shape[dim] for tensor in rows)
    return have_rows and (len(rows) != 1 or rows[0].ndim == grad.ndim)


def _join(group: list[Member]) -> tuple[Any, ...]:
    kind, columns = group[0].use.kind, list(zip(*[member.tensors for member in group], strict=True))
    dim, split = kind.owners.dims[0], 1 + len(kind.rows)
    shared = [_for_each_row(column, columns[0][0].shape[dim]) for column in columns[split:]]
    return *[torch.cat(column, dim) for column in columns[:split]], *shared


def _for_each_row(column: Sequence[Tensor | None], rows: int) -> Tensor | None:
    """What served all rows of each use, such as batch norm's statistics, repeated for those rows."""
    if column[0] is None or not column[0].numel():
        return column[0]
    return torch.stack(column).repeat_interleave(rows, 0)  # type: ignore[arg-type]


@memoized
def _tiled(owners: Owners, count: int, size: int) -> Owners:
    return Owners(np.concatenate([owners.ids + k * size for k in range(count)], owners.dims[0]))
