"""Which parts of a batch the model reads, and which only the loss does, found by following one batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_pergrad.base import containers
from lightning_pergrad.base.containers import Path, children
from lightning_pergrad.base.library_internals import base_of
from lightning_pergrad.batch.description import Batch

_NOTHING: frozenset[Any] = frozenset()
#: The sources of a tensor that derives from parameters alone.
_WEIGHTS: frozenset[Any] = frozenset([None])
#: Operators that choose among the values of their first argument, and losses that take a prediction and a class.
_PICKS = frozenset({"index", "index_select", "masked_select"})
_CLASS_LOSSES = frozenset({"nll_loss_forward", "binary_cross_entropy", "binary_cross_entropy_with_logits"})


class FieldRoles(NamedTuple):
    """The paths of an example's tensors that the model reads, in that order, and of those that only the loss does."""

    inputs: tuple[Path, ...]
    targets: tuple[Path, ...]
    #: Whether an input is an array of integers, such as tokens.
    reads_integers: bool = False
    #: Whether the loss's predictions depend on their own label, as under a softmax with a margin.
    sees_label: bool = False


@dataclass(frozen=True)
class _Picker:
    """A source that has only chosen among the values of others."""

    path: Path


class RoleFinder:
    """Notes which of the batch's tensors each result derives from. One whose data meets a parameter is an input."""

    def __init__(self, batch: Batch) -> None:
        self._sources: Any = WeakTensorKeyDictionary()
        self._met: dict[Any, None] = {}
        #: The sources of the classes that a loss has read, and those of them that its predictions have too.
        self._labels = self._leaked = _NOTHING
        self._integers: set[Path] = set()
        self._numbers: set[Path] = set()
        is_graph = any(containers.is_graph(node) for _, node in containers.nodes_in(batch.data))
        for path, tensor in _tensors(batch, batch.data, ()):
            self._sources[tensor] = self._sources.get(tensor, _NOTHING) | {path}
            if tensor.numel() == batch.size:
                self._numbers.add(path)
            elif not tensor.is_floating_point() and tensor.element_size() > 1 and not is_graph:
                self._integers.add(path)

    def _of(self, tensor: Tensor) -> frozenset[Any]:
        if isinstance(tensor, nn.Parameter):
            return _WEIGHTS
        found: frozenset[Any] = self._sources.get(tensor, _NOTHING)
        return found if (base := base_of(tensor)) is None else found.union(self._sources.get(base, _NOTHING))

    def follow(self, operator: str, inputs: Sequence[Tensor], results: Sequence[Any]) -> None:
        """An operator has run."""
        each = [self._of(tensor) for tensor in inputs]
        if operator in _PICKS and each[0] - _WEIGHTS:
            pickers = _NOTHING.union(*each[1:]) - _WEIGHTS
            each = [each[0] | {source if isinstance(source, _Picker) else _Picker(source) for source in pickers}]
        elif operator in _CLASS_LOSSES:
            self._labels |= each[1]
            self._leaked |= each[0] & each[1]
        sources = _NOTHING.union(*each) - _WEIGHTS
        if _WEIGHTS in each:
            self._met |= dict.fromkeys(sorted(sources, key=str))
            # What weights make of data from outside the batch, such as text tokenised in the step, is no weight.
            is_pure = all(known or not tensor.ndim for known, tensor in zip(each, inputs, strict=True))
            sources = sources or (_WEIGHTS if is_pure else _NOTHING)
        for result in results if sources else ():
            if isinstance(result, Tensor):
                self._sources[result] = sources
                if base_of(result) is not None and any(result is tensor for tensor in inputs):  # A view was written to.
                    self._sources[base_of(result)] = sources

    def roles(self, loss: Tensor) -> FieldRoles | None:
        """`None` if the batch was not seen to enter the model, as when it is tokenised in the step."""
        in_loss = {source for source in self._of(loss) - _WEIGHTS if not isinstance(source, _Picker)}
        # Labels that choose the rows which the model is given are still no input.
        met = (source.path if isinstance(source, _Picker) else source for source in self._met)
        inputs = tuple(dict.fromkeys(path for path in met if path in self._met or path not in in_loss))
        if not inputs:
            return None
        targets = sorted(in_loss.difference(inputs), key=lambda path: (path not in self._labels, str(path)))
        # One tensor may hold both, as when its last column is the label.
        sees_label = any(path in targets or path in self._numbers for path in self._leaked)
        return FieldRoles(inputs, tuple(targets), not self._integers.isdisjoint(inputs), sees_label)


def paths_of(batch: Batch) -> dict[int, Path]:
    """By `id`, the path that the parts of each of the batch's tensors have in one example."""
    return {id(tensor): path for path, tensor in _tensors(batch, batch.data, ())}


def _tensors(batch: Batch, node: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(node, Tensor):
        yield path, node
        return
    is_listed = isinstance(node, list | tuple) and id(node) in batch.cuts
    for key, item in children(node) or ():
        yield from _tensors(batch, item, path if is_listed else (*path, key))
