"""Which parts of a batch the model reads, and which only the loss does, found by following one batch."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_pergrad.base.containers import Path, children
from lightning_pergrad.base.library_internals import base_of
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.samples.previews import FieldRoles

_NOTHING: frozenset[Path] = frozenset()
#: The sources of a tensor that derives from parameters alone.
_WEIGHTS: frozenset[Any] = frozenset([None])


class RoleFinder:
    """Notes which of the batch's tensors each result derives from. One whose data meets a parameter is an input."""

    def __init__(self, batch: Batch) -> None:
        self._sources: Any = WeakTensorKeyDictionary()
        self._inputs: dict[Path, None] = {}
        for path, tensor in _tensors(batch, batch.data, ()):
            self._sources[tensor] = self._sources.get(tensor, _NOTHING) | {path}

    def _of(self, tensor: Tensor) -> frozenset[Any]:
        if isinstance(tensor, nn.Parameter):
            return _WEIGHTS
        found: frozenset[Any] = self._sources.get(tensor, _NOTHING)
        return found if (base := base_of(tensor)) is None else found.union(self._sources.get(base, _NOTHING))

    def follow(self, inputs: Sequence[Tensor], results: Sequence[Any]) -> None:
        """An operator has run."""
        each = [self._of(tensor) for tensor in inputs]
        sources = _NOTHING.union(*each) - _WEIGHTS
        if _WEIGHTS in each:
            self._inputs |= dict.fromkeys(sorted(sources, key=str))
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
        targets = sorted(self._of(loss) - _WEIGHTS - self._inputs.keys(), key=str)
        return FieldRoles(tuple(self._inputs), tuple(targets)) if self._inputs else None


def _tensors(batch: Batch, node: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    """The batch's tensors, by the paths that their parts have in one example."""
    if isinstance(node, Tensor):
        yield path, node
    is_listed = isinstance(node, list | tuple) and id(node) in batch.cuts
    for key, item in children(node) or ():
        yield from _tensors(batch, item, path if is_listed else (*path, key))
