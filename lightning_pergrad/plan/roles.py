"""How each node of a graph stands to the batch, and who owns its outputs."""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_pergrad.base import torch_internals
from lightning_pergrad.plan.topology import Edge, Graph, Topology, is_measured_graph
from lightning_pergrad.tracing.calls import Call
from lightning_pergrad.tracing.demand import demand
from lightning_pergrad.tracing.owners import SEVERAL, Owners, agreed, aligned, memoized, pool, uniform
from lightning_pergrad.tracing.records import NodeRecord, differentiable_operands


class Role(enum.IntEnum):
    #: Elements of its outputs belong to single examples, so a parameter among its inputs is used here.
    OWNED = enum.auto()
    #: It depends on no example: a step between a parameter and its uses.
    FREE = enum.auto()
    #: Its outputs mix examples, as a mean loss does.
    POOLED = enum.auto()
    #: It accumulates a leaf's gradient.
    LEAF = enum.auto()


@dataclass(frozen=True, eq=False)
class Roles:
    """By place."""

    roles: bytes
    #: The owners of each output that the loss depends on.
    owners: list[dict[int, Owners]]
    records: Sequence[NodeRecord | None]


def assign_roles(topology: Topology, graph: Graph, records: Sequence[NodeRecord | None]) -> Roles:
    """Owners come from the forward pass. Elements that it left unowned go to the one example that reads them."""
    roles = bytearray([Role.OWNED]) * len(graph.nodes)
    owners: list[dict[int, Owners]] = [{} for _ in graph.nodes]
    seeds = {(place, output): seed for place, output, seed in graph.roots}

    def read_by(edge: Edge | None, seed: Owners | None, traced: bool) -> Owners | None:
        if edge is None:
            return seed
        record, siblings, known = records[edge.reader], topology.inputs[edge.reader], owners[edge.reader]
        if traced and record is not None and record.reads:
            return dict(record.reads).get(edge.input)
        if not traced or record is None or record.call is None or roles[edge.reader] == Role.FREE:
            return None
        return _read_by(record.call, siblings.index(edge), len(siblings), tuple(map(known.get, range(max(known) + 1))))

    for place in topology.order:
        if place in topology.leaves:
            roles[place] = Role.LEAF
            continue
        record, own, free, settled = records[place], owners[place], True, True
        for output, readers in topology.readers[place].items():
            value = record.value(output) if record else None
            free = free and (value is None or value.owners.free)
            if value is not None and value.owners.complete:
                own[output] = value.owners
                continue
            settled, demands = False, []
            for edge in readers:
                if (wanted := read_by(edge, seeds.get((place, output)), value is not None)) is None:
                    ndim = (
                        value.owners.ids.ndim
                        if value
                        else len(torch_internals.output_shape(graph.nodes[place], output))
                    )
                    demands = [uniform(SEVERAL, ndim)]
                    break
                demands.append(wanted)
            own[output] = functools.reduce(agreed, demands)
            own[output] = own[output] if value is None else _completed(value.owners, own[output])
            own[output] = _with_unread(own[output]) if value is not None and value.foreign else own[output]
        if settled or is_measured_graph(topology.functions[place]):
            continue
        if free:
            # Rows that are one example's each, like positions repeated over the batch, are cheaper treated as its own.
            if any(each.shared for each in own.values()) or not any(each.dims for each in own.values()):
                roles[place] = Role.FREE
        elif all(each.pooled or each.free for each in own.values()):
            roles[place] = Role.POOLED
    return Roles(bytes(roles), owners, records)


@memoized
def _read_by(call: Call, edge: int, edges: int, outputs: tuple[Owners | None, ...]) -> Owners | None:
    """Who reads the input at one of a node's `edges`, if these can be matched to the operands of its call."""
    operands = differentiable_operands((call.args, call.kwargs))
    return demand(call, operands[edge], outputs) if len(operands) == edges else None


@memoized
def _with_unread(owners: Owners) -> Owners:
    """Elements that nobody reads, as all tokens but a classifier's first, go with the rest of their example's slice."""
    slices = (Owners(pool(owners.ids, set(owners.dims) - {dim})) for dim in owners.dims if not owners.complete)
    return next((each for each in slices if each.complete and each.dims), owners)


@memoized
def _completed(known: Owners, read_by: Owners) -> Owners:
    ids, others = aligned(known, read_by)
    return Owners(np.where(ids >= 0, ids, others))
