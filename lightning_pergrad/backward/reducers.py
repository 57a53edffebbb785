"""The short way from a use to its norms, for a parameter that has one use and of which nothing else is wanted.

How a group is reduced is decided once for all its uses. Large ones are reduced as their nodes run, and may be fused.
Small ones wait to be joined, and as a rule no Python runs at their nodes.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.backward import fusion
from lightning_pergrad.backward.accumulator import NormAccumulator
from lightning_pergrad.backward.joining import Collected, factor_of, joined_factors
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.factors import devices
from lightning_pergrad.plan.grouping import Group
from lightning_pergrad.plan.plan import Site
from lightning_pergrad.rules.use import Outputs, Use, padded_apart, saved_value
from lightning_pergrad.tracing.owners import Owners


class LikeUses:
    """The uses of a group whose outputs have one layout, in one pass. They go by their number in the group."""

    def __init__(
        self, group: Group, nodes: list[Any], owners: Owners, layout: fusion.Layout, accumulator: NormAccumulator
    ) -> None:
        self.group, self.nodes, self._owners, self._accumulator = group, nodes, owners, accumulator
        self._size = size = accumulator.size
        #: Whether they wait to be joined. If not, which input may be fused.
        self.waits, self._fusable = fusion.is_worth_joining(layout, size, group.weight), None
        if group.weight and not self.waits:
            self._fusable = fusion.fusable_input(group.sites[0].name, owners, layout, size, group.weight)
        self._grads: dict[int, Any] = {}
        self._saved: dict[str, list[Any]] = {}

    def hook_all(self) -> None:
        if self.waits:
            names = *self.group.rows, *self.group.shared
            self._saved = {name: list(map(torch_internals.saved_reader(name), self.nodes)) for name in names}
        torch_internals.hook_outputs(self.nodes, self._grads.__setitem__ if self.waits else self.take_one)

    def take_one(self, member: int, grad: Tensor | None) -> None:
        """The node of this use is about to run."""
        if grad is None or not self.nodes:
            return
        if self.waits:
            for name in (*self.group.rows, *self.group.shared):
                column = self._saved.setdefault(name, [None] * len(self.nodes))
                column[member] = saved_value(self.nodes[member], name)
            self._grads[member] = grad
        else:
            self._reduce_one(member, self.nodes[member], Outputs((grad,), {0: self._owners}))

    def _reduce_one(self, member: int, node: Any, outputs: Outputs) -> None:
        group, accumulator, substitute = self.group, self._accumulator, None
        fusable = None if torch.is_grad_enabled() else self._fusable  # A fused gradient has no graph of its own.
        try:
            with torch_internals.measuring():
                for given, name in zip(group.inputs, group.parameters[member], strict=True):
                    use = Use(node, given.position, self._size, outputs, shape=given.shape)
                    factor = padded_apart(use, group.rule)
                    if given.position == fusable:
                        substitute = fusion.fuse(use, factor, functools.partial(self._doubt, name))
                    accumulator.add_plain(name, factor, given.to_parameter)
        except Exception as error:
            accumulator.decline(group.parameters[member], accumulator.blame(error, group.sites[0].name))
        if substitute is not None:
            substitute.start()

    def _doubt(self, name: str, flag: Tensor) -> None:
        self._accumulator.checker.doubt([name], Reason(Cause.WRONG_KERNEL), flag)

    def flush(self) -> None:
        """Reduce the uses that have got a gradient since the last call."""
        members = sorted([member for member, grad in self._grads.items() if grad is not None])
        if not members:
            return
        grads = list(map(self._grads.pop, members))
        if len(members) == len(self.nodes):
            saved, self._saved = self._saved, {}
        else:
            saved = {name: [column[k] for k in members] for name, column in self._saved.items()}
            for column, member in itertools.product(self._saved.values(), members):
                column[member] = None
        uses = Collected(self.group.part(members), self.nodes[members[0]], self._owners, grads, saved)
        if len(members) > 1 and uses.can_be_joined():
            self._reduce_joined(uses)
        else:
            for position, member in enumerate(members):
                self._reduce_one(member, uses.node, uses.outputs(position))

    def _reduce_joined(self, uses: Collected) -> None:
        accumulator, names = self._accumulator, uses.group.names
        try:
            factors = joined_factors(uses, self._size)
            accumulator.add_norms(names, [factor.sq_norms() for factor in factors])
        except Exception as error:
            accumulator.decline(names, accumulator.blame(error, uses.group.sites[0].name))
            return
        if accumulator.sketcher is not None:
            by_input = zip(*uses.group.parameters, strict=True)
            for own, given, factor in zip(by_input, uses.group.inputs, factors, strict=True):
                accumulator.sketcher.add(own, given.to_parameter(factor))
        if accumulator.has_room:
            held = [tensor for factor in factors for tensor in factor.tensors()]
            accumulator.spare(names, held, functools.partial(factor_of, uses.group, factors))

    def close(self) -> None:
        """The hooks stay on the nodes, so they must do nothing and hold nothing."""
        self._grads.clear()
        self.nodes, self._saved = [], {}
        del self._accumulator


class GroupedReducer:
    """Reduces the groups of one pass, whose `nodes` have these `owners`."""

    def __init__(self, accumulator: NormAccumulator, nodes: Sequence[Any], owners: Sequence[dict[int, Owners]]) -> None:
        self._accumulator, self._nodes, self._owners = accumulator, nodes, owners
        self.admitted: list[LikeUses] = []
        #: The share of their devices' budgets that the waiting uses would take.
        self._load = 0.0

    def admit(self, group: Group, special: set[str] | None) -> Sequence[Site]:
        """Take on the uses of `group`, and return those that need more: their rows or their parameters are special."""
        if special is None:
            return group.sites
        nodes, owners = (list(map(column.__getitem__, group.places)) for column in (self._nodes, self._owners))
        keys = list(zip(torch_internals.output_layouts(nodes), map(group.read_settings, nodes), owners, strict=True))
        is_plain = special.isdisjoint(group.names)
        if len(keys) > 1 and (keys.count(keys[0]) < len(keys) or not is_plain):
            return self._admit_in_parts(group, keys, special)
        layout, own = keys[0][0], owners[0][0]
        shape, dtype, device = layout
        if not is_plain or dtype.is_complex or own.shared or not group.can_join(own.dims, len(shape)):
            return group.sites
        like = LikeUses(group, nodes, own, layout, self._accumulator)
        self.admitted.append(like)
        if like.waits:
            self._load += len(nodes) * fusion.joined_bytes(layout, group.weight) / devices.rates(device).waiting
        self._accumulator.expect(group.names, dtype)
        return ()

    def _admit_in_parts(self, group: Group, keys: list[Any], special: set[str]) -> list[Site]:
        left, alike = [], defaultdict(list)
        for member, (key, names) in enumerate(zip(keys, group.parameters, strict=True)):
            if special.isdisjoint(names):
                alike[keys.index(key)].append(member)
            else:
                left.append(group.sites[member])
        return left + [site for members in alike.values() for site in self.admit(group.part(members), special)]

    def places_to_flush(self) -> list[int]:
        """Enough of the waiting uses, evenly spread, for what waits to stay within the budget."""
        if self._load <= 1:
            return []
        places = [place for like in self.admitted if like.waits for place in like.group.places]
        places.sort(key=lambda place: -torch_internals.node_number(self._nodes[place]))
        every = max(1, int(len(places) / self._load))
        return places[every - 1 :: every]

    def flush(self) -> None:
        for like in self.admitted:
            like.flush()

    def close(self) -> None:
        while self.admitted:
            self.admitted.pop().close()
