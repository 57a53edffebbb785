"""The frozen plan of a backward pass: which nodes use parameters, and where their factors go."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from torch.utils.checkpoint import CheckpointFunction

from lightning_pergrad.base import deepspeed_internals
from lightning_pergrad.plan.roles import Role
from lightning_pergrad.plan.topology import Edge, Leaf, Topology, is_measured_graph
from lightning_pergrad.rules.chains import RESHAPES, SAME_SHAPE
from lightning_pergrad.rules.heads import is_head

#: For the nodes that apply a weight to rows: which input is the weight, and the name under which the rows are saved.
WEIGHTED = {
    "AddmmBackward0": (2, "mat1"),
    "MmBackward0": (1, "self"),
    "LinearBackward0": (1, "input"),
    deepspeed_internals.LINEAR: (1, "input"),
    "ConvolutionBackward0": (1, "input"),
}
#: A leaf, and the kinds of node that its gradient passes through. Checks that pass for one hold for the other.
Signature = tuple[Leaf, frozenset[str]]


class Route(NamedTuple):
    """The factor of an `input` goes to an `output` of the node at `place`, past any casts, reshapes and transposes."""

    input: int
    place: int
    output: int
    transposed: bool
    #: The leaves that it ends in.
    leaves: frozenset[Leaf]
    #: The edge that it sets out on.
    edge: Edge


@dataclass(frozen=True, slots=True)
class Site:
    """A node that makes factors, passes them on, or is their leaf."""

    place: int
    name: str
    role: Role
    #: The custom function that it belongs to, if any.
    function: type | None
    routes: tuple[Route, ...]
    #: How many factors it waits for.
    expected: int
    #: The outputs at which the backward pass starts, and whether nothing else reads the node.
    seeded: tuple[int, ...]
    alone: bool


@dataclass(frozen=True)
class Plan:
    """Holds no tensor, node or size, so that it serves every step whose graph has this topology and these roles."""

    sites: dict[int, Site]
    #: The nodes at which a parameter meets the batch.
    uses: tuple[Site, ...]
    #: The batch-free nodes and leaves at which the backward pass starts.
    seeds: tuple[Site, ...]
    checkpoints: tuple[Site, ...]
    #: The compiled graphs that measure their own uses.
    graphs: tuple[Site, ...]
    #: The nodes that run a user's backward, which may overwrite tensors where we cannot see it.
    barriers: tuple[int, ...]
    #: The leaves whose gradient such a node computes.
    behind_custom_code: frozenset[Leaf]
    #: The batch-free nodes on the way to each measured leaf, with the leaves that they lead to.
    chains: dict[int, frozenset[Leaf]]
    leaves: dict[int, Leaf]
    #: The places of the leaves that are parameters, by name.
    parameters: dict[str, int]
    signatures: frozenset[Signature]
    meets_batch: bool
    #: The use of a weight that is nearest to the loss.
    last_use: Site | None


def _applies_weight(site: Site) -> bool:
    is_known = site.role is Role.OWNED and site.name in WEIGHTED
    return is_known and any(route.input == WEIGHTED[site.name][0] for route in site.routes)


def _is_unknown(function: type | None, name: str) -> bool:
    """Whether it is a custom function of which it is not known that its backward is linear and overwrites nothing."""
    is_known = is_head(function) or name == deepspeed_internals.LINEAR or name in deepspeed_internals.MARKERS
    return function not in (None, CheckpointFunction) and not is_known


def make_plan(topology: Topology, roles: bytes) -> Plan:
    """Work back from the leaves, as far as the nodes that meet the batch."""
    leaves = {place: leaf for place, leaf in topology.leaves.items() if leaf is not None}
    reach = {place: frozenset([leaf]) for place, leaf in leaves.items()}
    routes: dict[int, tuple[Route, ...]] = dict.fromkeys(leaves, ())
    passed: dict[Leaf, set[str]] = defaultdict(set)

    def seeded(place: int) -> tuple[int, ...]:
        return tuple(output for output, readers in topology.readers[place].items() if None in readers)

    def route(edge: Edge) -> Route:
        last, transposed, reshaped = edge, False, False
        while roles[last.source] == Role.FREE and len(topology.inputs[last.source]) == 1 and not seeded(last.source):
            name = topology.names[last.source]
            if name == "TBackward0" and not reshaped:
                transposed = not transposed
            elif name in RESHAPES:
                reshaped = True
            elif name not in SAME_SHAPE:
                break
            last = topology.inputs[last.source][0]
        return Route(edge.input, last.source, last.output, transposed, reach[edge.source], edge)

    for place in reversed(topology.order):
        if found := tuple(route(edge) for edge in topology.inputs[place] if edge.source in reach):
            routes[place], ends = found, frozenset().union(*(each.leaves for each in found))
            for leaf in ends:
                passed[leaf].add(topology.names[place])
            if roles[place] == Role.FREE:
                reach[place] = ends

    sites, expected = {}, Counter[int]()
    for place in topology.order:
        is_checkpoint = topology.functions[place] is CheckpointFunction and roles[place] != Role.FREE
        starts = seeded(place) if place in reach else ()
        is_graph = is_measured_graph(topology.functions[place])
        if is_checkpoint or is_graph or (place in routes and (place not in reach or expected[place] or starts)):
            alone = not any(any(readers) for readers in topology.readers[place].values())
            identity = place, topology.names[place], Role(roles[place]), topology.functions[place]
            sites[place] = Site(*identity, routes.get(place, ()), expected[place] + bool(starts), starts, alone)
            expected.update(each.place for each in sites[place].routes)

    graphs = tuple(site for site in sites.values() if is_measured_graph(site.function))
    others = [site for site in sites.values() if not is_measured_graph(site.function)]
    meeting = [site for site in others if site.place not in reach]
    return Plan(
        sites=sites,
        uses=tuple(site for site in meeting if site.function is not CheckpointFunction),
        seeds=tuple(site for site in sites.values() if site.seeded),
        checkpoints=tuple(site for site in meeting if site.function is CheckpointFunction),
        graphs=graphs,
        barriers=tuple(
            place
            for place, function in enumerate(topology.functions)
            if _is_unknown(function, topology.names[place]) and not function.__module__.startswith("torch.")
        ),
        behind_custom_code=frozenset().union(
            *(route.leaves for site in others if _is_unknown(site.function, site.name) for route in site.routes)
        ),
        chains={place: ends for place, ends in reach.items() if place not in leaves},
        leaves=leaves,
        parameters={leaf: place for place, leaf in leaves.items() if isinstance(leaf, str)},
        signatures=frozenset((leaf, frozenset(passed[leaf])) for leaf in leaves.values()),
        meets_batch=Role.OWNED in roles,
        last_use=next(filter(_applies_weight, meeting), None),
    )
