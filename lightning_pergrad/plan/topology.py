"""One walk of an autograd graph: the guard that decides whether a plan fits it."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lightning_pergrad.base.torch_internals import custom_function
from lightning_pergrad.tracing.owners import Owners

_ACCUMULATOR = type(torch.autograd.graph.get_gradient_edge(torch.ones((), device="cpu", requires_grad=True)).node)
#: What is measured at a leaf of the graph: a parameter's name, or the number of an edge that leaves an inner graph.
Leaf = str | int
FindLeaves = Callable[[Iterable[Any]], Iterable[Leaf | None]]
_VARIABLE = operator.attrgetter("variable")


class Root(NamedTuple):
    """Where a backward pass starts, and who owns that tensor if an outer pass knows."""

    node: Any
    output: int
    owners: Owners | None = None


@dataclass(frozen=True)
class Graph:
    """A step's nodes. A node's *place* is its index here."""

    nodes: list[Any]
    #: Equal for two graphs if their nodes are of the same kinds, joined in the same way, down to the same leaves.
    fingerprint: tuple[Hashable, ...]
    #: For each root: its place, its output and its owners.
    roots: tuple[tuple[int, int, Owners | None], ...]
    leaves: dict[int, Leaf | None]


def walk(roots: Sequence[Root], known: Mapping[Any, Leaf | None], find: FindLeaves) -> Graph:
    """The graph under `roots`.

    Args:
        known: Nodes that count as leaves though they are none, like FSDP's gathered views.
        find: Tells what each leaf tensor is, if it is measured.
    """
    nodes = list(dict.fromkeys(root.node for root in roots))
    places: dict[Any, int] = {None: -1} | {node: place for place, node in enumerate(nodes)}
    starts = tuple((places[root.node], root.output, root.owners) for root in roots)
    edges: list[int] = []
    # Every step runs this loop over every edge. All that can be is done in C afterwards.
    for node in nodes:
        for source, output in () if known and node in known else node.next_functions:
            if source not in places:
                places[source] = len(nodes)
                nodes.append(source)
            edges += places[source], output
    kinds = list(map(type, nodes))
    ends = [place for place, kind in enumerate(kinds) if kind is _ACCUMULATOR]
    leaves = dict(zip(ends, find(map(_VARIABLE, map(nodes.__getitem__, ends))), strict=True))
    for node in known.keys() & places.keys():
        leaves[places[node]], kinds[places[node]] = known[node], _ACCUMULATOR
    fingerprint = tuple([start[:2] for start in starts]), tuple(kinds), tuple(edges), tuple(leaves.items())
    return Graph(nodes, fingerprint, starts, leaves)


def is_measured_graph(function: type | None) -> bool:
    """Whether this custom function is a compiled graph with our reductions in it."""
    return hasattr(function, "is_measured")


class Edge(NamedTuple):
    """This `input` of the node at `reader` is this `output` of the node at `source`."""

    reader: int
    input: int
    source: int
    output: int


class Topology:
    """All that graphs of one fingerprint have in common. It holds no node."""

    def __init__(self, graph: Graph) -> None:
        places = {node: place for place, node in enumerate(graph.nodes)}
        self.leaves = graph.leaves
        self.names: list[str] = [node.name() for node in graph.nodes]
        #: For a custom function's node, that function.
        self.functions: list[type | None] = list(map(custom_function, graph.nodes))
        self.inputs: list[list[Edge]] = [[] for _ in graph.nodes]
        #: For each output that the loss depends on, the edges that read it. `None` is the start of the backward pass.
        self.readers: list[dict[int, list[Edge | None]]] = [{} for _ in graph.nodes]
        for place, output, _ in graph.roots:
            self.readers[place].setdefault(output, []).append(None)
        unread = [0] * len(graph.nodes)
        for place, node in enumerate(graph.nodes):
            for index, (source, output) in enumerate(() if place in self.leaves else node.next_functions):
                if source is not None:
                    self.inputs[place].append(edge := Edge(place, index, places[source], output))
                    self.readers[edge.source].setdefault(output, []).append(edge)
                    unread[edge.source] += 1
        #: Every place, readers first.
        self.order = [place for place, count in enumerate(unread) if not count]
        for place in self.order:
            for edge in self.inputs[place]:
                unread[edge.source] -= 1
                if not unread[edge.source]:
                    self.order.append(edge.source)
