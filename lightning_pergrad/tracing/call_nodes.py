"""The autograd nodes of replayed calls, which get their records only if a plan has to be found anew."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.torch_internals import base_of, node_number
from lightning_pergrad.tracing.owners import memoized
from lightning_pergrad.tracing.records import NodeRecord

#: Under a dispatch mode, torch makes another one of these than without.
_RESHAPES = frozenset({"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0"})
#: The nodes of leaves all have a number above this.
_LEAF_NUMBER = 1 << 62


class Made(NamedTuple):
    """A node that a call makes, with those behind it that the call makes too, by the index of their edge."""

    name: str
    record: NodeRecord | None
    inner: tuple[tuple[int, "Made"], ...]


@dataclass(frozen=True, eq=False)
class CallNodes:
    """The nodes of a call's outputs, each by how far its number is below that of the next node to be made."""

    outputs: tuple[tuple[int, Made], ...]
    #: How many of the call's operators bring together two tensors that need gradients.
    joins: int

    @staticmethod
    def of(results: Sequence[Any], first_number: int, joins: int, key: object) -> "CallNodes | None":
        """The nodes of a call that has just been traced. Equal ones are one object."""
        numbers = range(first_number, torch_internals.next_node_number())
        seen: set[Any] = set()

        def is_new(node: Any) -> bool:
            new = node is not None and node not in seen and node_number(node) in numbers
            seen.add(node)
            return new

        tops = [result.grad_fn for result in results if isinstance(result, Tensor) and is_new(result.grad_fn)]
        outputs = tuple((numbers.stop - node_number(node), _made(node, is_new, key)) for node in tops)
        return _interned(outputs, joins) if outputs else None

    def records(self) -> list[NodeRecord]:
        made = [each for _, each in self.outputs]
        for each in made:
            made += [inner for _, inner in each.inner]
        return [each.record for each in made if each.record is not None]


_interned = memoized(CallNodes)


def _made(node: Any, is_new: Callable[[Any], bool], key: object) -> Made:
    edges = enumerate(source for source, _ in node.next_functions)
    inner = tuple((index, _made(source, is_new, key)) for index, source in edges if is_new(source))
    return Made(node.name(), node.metadata.get(key), inner)


class MadeNodes:
    """One step's calls. `key` is the one under which a node's metadata has its record."""

    def __init__(self, key: object) -> None:
        #: For each call in turn: its `CallNodes` or `None`, and the number of the next node after it.
        self.log: list[Any] = []
        #: The calls that made other nodes than were recorded, as they may under another backend.
        self.unexpected: set[CallNodes] = set()
        self._key, self._first, self._is_complete = key, torch_internals.next_node_number(), True
        self._tops: dict[int, tuple[CallNodes, Made]] = {}
        self._indexed = 0
        #: Whether the records of some nodes depend on values or on the length, and so may be others on every step.
        self.may_differ = False
        self._noted: list[Any] = []

    def lose_count(self) -> None:
        """There are nodes that the log does not account for."""
        self._is_complete, self.may_differ = False, True

    def add_traced(self, nodes: CallNodes | None) -> None:
        """A call that cannot be replayed has made these nodes, or with `None` some that its results do not lead to."""
        self.log += nodes, torch_internals.next_node_number()
        self.may_differ = True
        self._is_complete &= nodes is not None

    def add_noted(self, tensor: Tensor) -> None:
        """The tracer has given a record to a node that no call made, as a custom function's is."""
        node: Any = tensor.grad_fn
        base = base_of(tensor)
        if node is None or (base is not None and base.grad_fn is not None):
            self.lose_count()
        else:
            self._noted += node_number(node) - self._first, node.metadata[self._key]

    def joins(self) -> int:
        return sum([nodes.joins for nodes in filter(None, self.log[::2])])

    def signature(self, nodes: Sequence[Any]) -> Hashable:
        """Equal for two steps only if these nodes would get the same records. `None` if that is not certain."""
        if not self._is_complete:
            return None
        first = self._first
        numbers = [number - first for node in nodes if (number := node_number(node)) < _LEAF_NUMBER]
        return tuple(self.log[::2]), tuple([end - first for end in self.log[1::2]]), tuple(numbers), tuple(self._noted)

    def stamp(self, nodes: Iterable[Any]) -> None:
        """Leave their records on those of these nodes that are the outputs of calls, and on those behind them."""
        for call, end in zip(self.log[self._indexed :: 2], self.log[self._indexed + 1 :: 2], strict=True):
            for offset, made in call.outputs if call else ():
                self._tops.setdefault(end - offset, (call, made))
        self._indexed = len(self.log)
        for node in nodes:
            # Another thread's node may have the same number, but is traced and so has its record.
            found = None if self._key in node.metadata else self._tops.get(node_number(node))
            if found is not None and not self._stamp(node, found[1]):
                self.unexpected.add(found[0])

    def _stamp(self, node: Any, made: Made) -> bool:
        if (name := node.name()) != made.name and not (name in _RESHAPES and made.name in _RESHAPES):
            return False
        node.metadata[self._key], edges, as_expected = made.record, node.next_functions, True
        for index, inner in made.inner:
            as_expected &= edges[index][0] is None or self._stamp(edges[index][0], inner)
        return as_expected

    def stamp_under(self, tensors: Iterable[Tensor]) -> None:
        nodes = list(dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None))
        seen = {None, *nodes}
        for node in nodes:
            for source, _ in node.next_functions:
                if source not in seen:
                    seen.add(source)
                    nodes.append(source)  # type: ignore[arg-type]
        self.stamp(nodes)
