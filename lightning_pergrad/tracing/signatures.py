"""What the autograd graph shows of a block that ran without the guard, and whether that is as it was recorded.

Rows that need a gradient cannot move without a node. So if a block made nodes of the same kinds, joined in the same
way and with the same dimensions among their saved arguments, its rows have the owners that they had.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import nn

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.torch_internals import node_number
from lightning_pergrad.tracing.owners import Owners
from lightning_pergrad.tracing.records import Arguments, NodeRecord
from lightning_pergrad.tracing.tracer import Tracer

#: A node, and the number of one of its outputs.
Edge = tuple[Any, int]
#: What matters of an input's sizes at any length.
Summary = Callable[[tuple[int, ...]], Hashable]
_PARAMETER, _ELSEWHERE = "parameter", "elsewhere"
_INPUT_SIZES = "self_sym_sizes"


class NodeSignature(NamedTuple):
    """Nodes go by their place among those that the block has made."""

    name: str
    #: Where each edge leads: to a place and an output, to an input's position, to a parameter, or nowhere.
    edges: tuple[Hashable, ...]
    arguments: Arguments | None


def edges_of(node: Any, numbers: range, inputs: Sequence[Edge | None]) -> tuple[Hashable, ...]:
    """Where the edges lead of a node in a block, which has made the nodes with these `numbers` from these `inputs`."""
    edges: list[Hashable] = []
    for source, output in node.next_functions:
        if source is None:
            edges.append(None)
        elif node_number(source) in numbers:
            edges.append((node_number(source) - numbers.start, output))
        elif (source, output) in inputs:
            edges.append(inputs.index((source, output)))
        else:
            edges.append(_PARAMETER if isinstance(getattr(source, "variable", None), nn.Parameter) else _ELSEWHERE)
    return tuple(edges)


def sign_nodes(
    records: dict[Any, NodeRecord], numbers: range, inputs: Sequence[Edge | None], tracer: Tracer
) -> dict[int, NodeSignature] | None:
    """The signatures of a block's nodes, or `None` if they would not tell all that matters."""
    owners = {node: [value.owners for _, value in record.values] for node, record in records.items()}
    # While the examples stay along the first dimension, the other sizes make no difference.
    is_any_length = all(each.free or each.in_order == tracer.size for own in owners.values() for each in own)
    signatures = {}
    for node, own in owners.items():
        edges, is_free = edges_of(node, numbers, inputs), all(each.free for each in own)
        if _ELSEWHERE in edges or not _shows_its_moves(node, own):
            return None
        if is_any_length and not is_free:
            read = _reader(_settings(node), _first_size_modulo(tracer.size))
        elif (dim := _token_dim(node, tracer.key)) is not None:
            read = _reader(_settings(node), _without_size(dim))
        else:
            read = _reader(_settings(node), None)
        arguments = None if read is None else Arguments(read, read(node))
        signatures[node_number(node) - numbers.start] = NodeSignature(node.name(), edges, arguments)
    return signatures


def _shows_its_moves(node: Any, owners: list[Owners]) -> bool:
    """A custom function may do anything, and an index may have other values next time."""
    if not node.name()[-1].isdigit():
        return False
    if all(each.free for each in owners):
        return True
    has_index = not {"index", "indices"}.isdisjoint(torch_internals.saved_tensor_names(node.__class__))
    return all(each.complete for each in owners) and not has_index


def _settings(node: Any) -> tuple[str, ...]:
    """The saved arguments that could move rows. A float is a rate or a scale, which a schedule may change."""
    names = torch_internals.saved_argument_names(node.__class__)
    return tuple(name for name in names if not isinstance(torch_internals.saved_reader(name)(node), float))


def _token_dim(node: Any, key: object) -> int | None:
    """If the node works on a run of tokens, the dimension along which its input has them."""
    for source, output in node.next_functions:
        value = source and key in source.metadata and source.metadata[key].value(output)
        if value and value.owners.is_run:
            return int(value.owners.dims[0])
    return None


@functools.cache
def _first_size_modulo(size: int) -> Summary:
    return lambda sizes: (len(sizes), sizes and sizes[0] % size)


@functools.cache
def _without_size(dim: int) -> Summary:
    return lambda sizes: sizes[:dim] + sizes[dim + 1 :]


@functools.cache
def _reader(names: tuple[str, ...], summary: Summary | None) -> Callable[[Any], Hashable] | None:
    """With a `summary`, sizes and strides are left out, but for that of the input's sizes."""
    kept = [name for name in names if summary is None or "_sym_" not in name]
    read = torch_internals.saved_reader(*kept) if kept else None
    if summary is None or _INPUT_SIZES not in names:
        return read
    read_sizes = torch_internals.saved_reader(_INPUT_SIZES)
    return lambda node: (read and read(node), summary(read_sizes(node)))


class ArgumentChecks:
    """The saved arguments that the nodes of one kind of step must have, grouped so that reading them runs in C."""

    def __init__(self, records: Sequence[NodeRecord | None] = ()) -> None:
        self._groups: dict[Any, tuple[list[int], list[Hashable]]] = defaultdict(lambda: ([], []))
        for place, record in enumerate(records):
            if record is not None and record.arguments is not None:
                places, values = self._groups[record.arguments.read]
                places.append(place)
                values.append(record.arguments.values)

    def hold(self, nodes: Sequence[Any]) -> bool:
        groups = self._groups.items()
        return all(list(map(read, map(nodes.__getitem__, places))) == values for read, (places, values) in groups)
