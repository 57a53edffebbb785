"""Reading an autograd graph: which nodes use parameters, and who owns their outputs."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_pergrad.engine.held import Failure, Held
from lightning_pergrad.factors import Factor
from lightning_pergrad.ownership.calls import operator_name
from lightning_pergrad.ownership.inference import demand
from lightning_pergrad.ownership.owners import SEVERAL, Owners, agree, memoized, uniform
from lightning_pergrad.ownership.tracer import Tracer, Value


class Kind(enum.Enum):
    """How a node stands to the batch."""

    #: Elements of its outputs belong to single examples, so a parameter among its inputs is used here.
    OWNED = enum.auto()
    #: It depends on no example: a step between a parameter and its uses.
    FREE = enum.auto()
    #: Its outputs mix examples, as a mean loss does.
    POOLED = enum.auto()
    #: It accumulates a leaf's gradient.
    LEAF = enum.auto()


@dataclass(eq=False, slots=True)
class Site:
    """A node, with its place in the graph and what has reached it so far."""

    node: Any
    kind: Kind = Kind.OWNED
    #: Of a leaf's node, the leaf.
    leaf: Any = None
    #: For each output that the loss depends on: the nodes that read it. `None` is the seed of the backward pass.
    readers: dict[int, list["Site | None"]] = field(default_factory=dict)
    owners: dict[int, Owners] = field(default_factory=dict)
    values: dict[int, Value | None] = field(default_factory=dict)
    inputs: list["Edge"] = field(default_factory=list)
    #: The inputs that lead to a measured leaf without meeting the batch again.
    targets: list["Edge"] = field(default_factory=list)
    #: Whether factors that reach this node lead to a measured leaf.
    wanted: bool = False
    waiting: int = 0
    inbox: dict[int, list[Factor | Held | Failure]] = field(default_factory=dict)
    slow: set[str] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Edge:
    """Input `index` of a node is output `output` of `site`."""

    index: int
    site: Site
    output: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.site.node._input_metadata[self.output].shape)


@dataclass(frozen=True)
class Root:
    """Where a backward pass starts, and who owns that tensor if an outer pass knows."""

    node: Any
    output: int
    owners: Owners | None = None


def plan(
    roots: Sequence[Root], tracer: Tracer, leaves: Mapping[Any, Any], measures: Callable[[Site], bool]
) -> list[Site]:
    """Every node under `roots`, readers first, with the number of factors that each must wait for."""
    order = _walk(roots, leaves)
    seeds = {(root.node, root.output): root.owners for root in roots}
    for site in order:
        if site.kind is not Kind.LEAF:
            _classify(site, tracer, seeds)
    for site in reversed(order):
        if site.kind is Kind.LEAF:
            site.wanted = measures(site)
            continue
        site.targets = [edge for edge in site.inputs if edge.site.wanted]
        site.wanted = site.kind is Kind.FREE and bool(site.targets)
        for edge in site.targets:
            edge.site.waiting += 1
    return order


def _walk(roots: Sequence[Root], leaves: Mapping[Any, Any]) -> list[Site]:
    sites: dict[Any, Site] = {}
    for root in roots:
        sites.setdefault(root.node, Site(root.node)).readers.setdefault(root.output, []).append(None)
    stack, unread = list(sites.values()), dict.fromkeys(sites.values(), 0)
    while stack:
        site = stack.pop()
        site.leaf = site.node.variable if type(site.node).__name__ == "AccumulateGrad" else leaves.get(site.node)
        if site.leaf is not None:
            site.kind = Kind.LEAF
            continue
        for index, (node, output) in enumerate(site.node.next_functions):
            if node is None:
                continue
            if (source := sites.get(node)) is None:
                source = sites[node] = Site(node)
                unread[source] = 0
                stack.append(source)
            source.readers.setdefault(output, []).append(site)
            site.inputs.append(Edge(index, source, output))
            unread[source] += 1
    order = [site for site, count in unread.items() if not count]
    for site in order:
        for edge in site.inputs:
            unread[edge.site] -= 1
            if not unread[edge.site]:
                order.append(edge.site)
    return order


def _classify(site: Site, tracer: Tracer, seeds: dict[tuple[Any, int], Owners | None]) -> None:
    """Owners come from the forward pass. Elements that it left unowned go to the one example that reads them."""
    free, settled = True, True
    for output in site.readers:
        value = site.values[output] = tracer.value(site.node, output)
        free &= value is None or value.owners.free
        if value is not None and value.owners.complete:
            site.owners[output] = value.owners
            continue
        settled = False
        read_by = _read_by(site, output, value, seeds.get((site.node, output)))
        site.owners[output] = read_by if value is None else _completed(value.owners, read_by)
    if settled:
        return
    owners = site.owners.values()
    if free:
        # Rows that are one example's each, like positions repeated over the batch, are cheaper treated as its own.
        if any(o.shared for o in owners) or not any(o.varies for o in owners):
            site.kind = Kind.FREE
    elif all(o.pooled or o.free for o in owners):
        site.kind = Kind.POOLED


def _read_by(site: Site, output: int, value: Value | None, seed: Owners | None) -> Owners:
    everybody = uniform(SEVERAL, value.owners.ids.ndim if value else len(site.node._input_metadata[output].shape))
    demands = []
    for reader in site.readers[output]:
        if reader is None and seed is not None:
            demands.append(seed)
            continue
        if reader is None or value is None or reader.kind is not Kind.OWNED:
            return everybody
        number, name = reader.node._sequence_nr(), reader.node.name()
        calls = [(call, at) for n, call, at in value.readers if n == number and _made(call.operator, name)]
        if not calls:
            return everybody
        outputs = tuple(reader.owners.get(index) for index in range(max(reader.owners) + 1))
        demands += [demand(call, position, outputs) for call, position in calls]
    return functools.reduce(_agreed, demands)


@memoized
def _made(operator: Any, node_name: str) -> bool:
    """Whether a node of this name is the derivative of `operator`. Sequence numbers alone can coincide."""
    expected = operator_name(operator).replace("_", "") + "backward"
    return node_name[-1].isdigit() and node_name.lower().rstrip("0123456789") == expected


@memoized
def _agreed(a: Owners, b: Owners) -> Owners:
    return Owners(agree(a.ids, b.ids))


@memoized
def _completed(known: Owners, read_by: Owners) -> Owners:
    return Owners(np.where(known.ids >= 0, known.ids, read_by.ids))
