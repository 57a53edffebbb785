"""Making the factors of like uses at once: joined along their rows, they are one use with more examples."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.factors import Computed, Factor, Partitioned
from lightning_pergrad.plan.grouping import Group
from lightning_pergrad.rules.rows import partition, row_owners, sort_rows
from lightning_pergrad.rules.use import Outputs, Use, saved_value
from lightning_pergrad.tracing.owners import Owners, memoized

_SHAPE = operator.attrgetter("shape")


class Collected(NamedTuple):
    """The tensors of a group's uses, whose nodes have run. `node` is the first one's, and all have these `owners`."""

    group: Group
    node: Any
    owners: Owners
    grads: list[Tensor]
    saved: Mapping[str, list[Any]]

    def can_be_joined(self) -> bool:
        """A saved tensor may have been broadcast to the output, as the other side of a product with a scale."""
        dims, shape = self.owners.dims[-1] + 1, self.grads[0].shape
        for name in self.group.rows:
            own, *others = map(_SHAPE, self.saved[name])
            if others.count(own) < len(others) or own[:dims] != shape[:dims]:
                return False
        return not self.group.rows or self.saved[self.group.rows[0]][0].ndim == len(shape)

    def outputs(self, member: int) -> Outputs:
        """What a rule is to read of one use."""

        def read(name: str) -> Any:
            return self.saved[name][member] if name in self.saved else saved_value(self.node, name)

        return Outputs((self.grads[member],), {0: self.owners}, read)


def joined_factors(uses: Collected, size: int) -> list[Factor]:
    """For each input, a factor that has the `size` examples of every use in turn."""
    count, owners = len(uses.grads), uses.owners
    sets = None if owners.in_order == size else partition(owners, count * uses.grads[0].numel(), size)
    if sets is None:
        return _apply_rule(uses, owners, size)
    parts = [_apply_rule(uses, own, len(members)) for members, own in zip(*sets, strict=True)]
    members = [(size * np.arange(count)[:, None] + each).ravel() for each in sets[0]]
    return [Partitioned(column, members, count * size) for column in zip(*parts, strict=True)]


def _apply_rule(uses: Collected, owners: Owners, size: int) -> list[Factor]:
    group, count, grad = uses.group, len(uses.grads), _join(uses.grads, owners, size)

    def read(name: str) -> Any:
        if name in group.rows:
            return _join(uses.saved[name], owners, size)
        if name in group.shared:  # Such as batch norm's statistics, which are repeated for each use's rows.
            return torch.stack(uses.saved[name]).repeat_interleave(grad.shape[0] // count, 0)
        return saved_value(uses.node, name)

    outputs = Outputs((grad,), {0: _in_order(count * size, grad.ndim)}, read)
    return [group.rule(Use(uses.node, index, count * size, outputs, shape=shape)) for index, shape, _ in group.inputs]


def _join(column: list[Tensor], owners: Owners, size: int) -> Tensor:
    """The tensors of several uses as one, whose first dimension has equally many rows for each example, in order."""
    joined = torch.cat(column)
    if owners.in_order == size:
        return joined
    dims, shape = owners.dims[-1] + 1, column[0].shape
    order = sort_rows(row_owners(owners, tuple(range(dims))), tuple(shape[:dims]), size)  # type: ignore[arg-type]
    return order.arrange(joined, dims, len(column)).reshape(-1, *[1] * (dims - 1), *shape[dims:])


@memoized
def _in_order(size: int, ndim: int) -> Owners:
    return Owners(np.arange(size).reshape(size, *[1] * (ndim - 1)))


def factor_of(group: Group, factors: Sequence[Factor], name: str) -> Factor:
    """One parameter's part of the joined factors."""
    position, member = divmod(group.names.index(name), len(group.sites))
    joined = factors[position]
    size = joined.size // len(group.sites)

    def compute(examples: slice) -> Tensor:
        start, stop, _ = examples.indices(size)
        return joined.dense(slice(member * size + start, member * size + stop))

    return group.inputs[position].to_parameter(Computed(compute, size, joined.numel, joined.tensors()))
