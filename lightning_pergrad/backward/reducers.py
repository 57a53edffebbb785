"""Reducing small uses of one group together: joined along their rows, they are one use with more examples.

As a rule no Python runs at such a use: what its node saved is read when the pass starts, and its hook only stores the
gradient.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward import fusion
from lightning_pergrad.backward.accumulator import NormAccumulator
from lightning_pergrad.base import torch_internals
from lightning_pergrad.factors import Computed, Factor, Partitioned, devices, permute
from lightning_pergrad.plan.grouping import Group
from lightning_pergrad.plan.plan import Site
from lightning_pergrad.rules.rows import partition, row_owners, sort_rows
from lightning_pergrad.rules.use import Outputs, Use, padded_apart, saved_value
from lightning_pergrad.tracing.owners import Owners, memoized

_SHAPE = operator.attrgetter("shape")


class Uses(NamedTuple):
    """Some of a group's uses, whose nodes have run. `node` is the first one's, and all have the same `owners`."""

    group: Group
    node: Any
    owners: Owners
    grads: list[Tensor]
    saved: Mapping[str, list[Any]]


class Waiting:
    """The uses of a group whose outputs have one layout. They go by their number in the group."""

    def __init__(self, group: Group, nodes: list[Any], owners: Owners) -> None:
        self.group, self.nodes, self._owners = group, nodes, owners
        self._grads: dict[int, Any] = {}
        self._saved: dict[str, list[Any]] = {name: [None] * len(nodes) for name in (*group.rows, *group.shared)}

    def collect_all(self) -> None:
        """Read what the nodes saved, and have their gradients stored as they come."""
        self._saved = {name: list(map(torch_internals.saved_reader(name), self.nodes)) for name in self._saved}
        torch_internals.collect_gradients(self.nodes, self._grads)

    def collect(self, member: int, grad: Tensor) -> None:
        """The same for one node, which is about to run."""
        for name, column in self._saved.items():
            column[member] = saved_value(self.nodes[member], name)
        self._grads[member] = grad

    def take(self) -> Uses | None:
        """The uses that have got a gradient since the last call."""
        members = sorted([member for member, grad in self._grads.items() if grad is not None])
        grads = list(map(self._grads.pop, members))
        if not members:
            return None
        if len(members) == len(self.nodes):
            saved, self._saved = self._saved, {}
        else:
            saved = {name: [column[k] for k in members] for name, column in self._saved.items()}
            for column, member in itertools.product(self._saved.values(), members):
                column[member] = None
        return Uses(self.group.part(members), self.nodes[members[0]], self._owners, grads, saved)


class GroupedReducer:
    """Holds the tensors of one pass's small uses until it is told to `flush`."""

    def __init__(self, size: int, accumulator: NormAccumulator) -> None:
        self._size, self._accumulator = size, accumulator
        self.waiting: list[Waiting] = []
        #: The share of its device's budget that all of them would take.
        self.load = 0.0

    def admit(self, group: Group, all_nodes: Sequence[Any], all_owners: Sequence[Any], special: set[str]) -> list[Site]:
        """Let the uses of `group` wait, and return those that cannot: large ones, and those of `special` parameters."""
        nodes, owners = (list(map(column.__getitem__, group.places)) for column in (all_nodes, all_owners))
        layouts = list(zip(torch_internals.output_layouts(nodes), map(group.read_settings, nodes), owners, strict=True))
        if len(nodes) > 1 and (layouts.count(layouts[0]) < len(layouts) or not special.isdisjoint(group.names)):
            alike = defaultdict(list)
            for member, (layout, names) in enumerate(zip(layouts, group.parameters, strict=True)):
                alike[layouts.index(layout) if special.isdisjoint(names) else -1].append(member)
            left = [group.sites[member] for member in alike.pop(-1, ())]
            for members in alike.values():
                left += self.admit(group.part(members), all_nodes, all_owners, special)
            return left
        (shape, dtype, device), own = layouts[0][0], owners[0][0]
        has_rows = own.dims and not own.shared and group.can_join(own.dims[-1] + 1, len(shape))
        if not has_rows or dtype.is_complex or not special.isdisjoint(group.names):
            return list(group.sites)
        if not fusion.is_worth_joining(shape, dtype, device, self._size, group.weight):
            return list(group.sites)
        self.waiting.append(Waiting(group, nodes, own))
        self.load += len(nodes) * fusion.joined_bytes(shape, dtype, group.weight) / devices.rates(device).waiting
        self._accumulator.expect(group.names)
        return []

    def flush(self) -> None:
        """Reduce the uses whose nodes have run since the last call."""
        for waiting in self.waiting:
            if uses := waiting.take():
                self._reduce(uses)

    def _reduce(self, uses: Uses) -> None:
        accumulator, (group, _, _, grads, saved) = self._accumulator, uses
        if len(grads) > 1 and not _have_the_rows(uses):
            for k, grad in enumerate(grads):
                own = {name: [column[k]] for name, column in saved.items()}
                self._reduce(uses._replace(group=group.part([k]), grads=[grad], saved=own))
            return
        try:
            factors = _joined_factors(uses, self._size) if len(grads) > 1 else _factors_of_one(uses, self._size)
            sq_norms = [factor.sq_norms() for factor in factors]
        except Exception as error:
            accumulator.decline(group.names, accumulator.blame(error, group.sites[0].name))
            return
        accumulator.add_norms(group.names, sq_norms, grads[0].dtype)
        if accumulator.has_room:
            held = [tensor for factor in factors for tensor in factor.tensors()]
            accumulator.spare(group.names, held, functools.partial(_factor_of, group, factors))


def _have_the_rows(uses: Uses) -> bool:
    """A saved tensor may have been broadcast to the output, as the other side of a product with a scale."""
    dims, shape = uses.owners.dims[-1] + 1, uses.grads[0].shape
    for position, name in enumerate(uses.group.rows):
        own, *others = map(_SHAPE, uses.saved[name])
        if others.count(own) < len(others) or own[:dims] != shape[:dims] or (not position and len(own) != len(shape)):
            return False
    return True


def _factors_of_one(uses: Uses, size: int) -> list[Factor]:
    def read(name: str) -> Any:
        return uses.saved[name][0] if name in uses.saved else saved_value(uses.node, name)

    outputs, (group, node) = Outputs(uses.grads, {0: uses.owners}, read), uses[:2]
    return [padded_apart(Use(node, index, size, outputs, shape=shape), group.rule) for index, shape, _ in group.inputs]


def _joined_factors(uses: Uses, size: int) -> list[Factor]:
    """For each input, a factor that has the examples of every use in turn."""
    count, owners = len(uses.grads), uses.owners
    sets = None if owners.in_order == size else partition(owners, count * uses.grads[0].numel(), size)
    if sets is None:
        return _apply_rule(uses, owners, size)
    parts = [_apply_rule(uses, own, len(members)) for members, own in zip(*sets, strict=True)]
    members = [(size * np.arange(count)[:, None] + each).ravel() for each in sets[0]]
    return [Partitioned(column, members, count * size) for column in zip(*parts, strict=True)]


def _apply_rule(uses: Uses, owners: Owners, size: int) -> list[Factor]:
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


def _factor_of(group: Group, factors: Sequence[Factor], name: str) -> Factor:
    """One parameter's part of the joined factors."""
    position, member = divmod(group.names.index(name), len(group.sites))
    factor = joined = factors[position]
    if len(group.sites) > 1:
        size = joined.size // len(group.sites)

        def compute(examples: slice) -> Tensor:
            start, stop, _ = examples.indices(size)
            return joined.dense(slice(member * size + start, member * size + stop))

        factor = Computed(compute, size, joined.numel, joined.tensors())
    _, shape, transposed = group.inputs[position]
    return permute(factor, shape, range(len(shape))[::-1]) if transposed else factor
