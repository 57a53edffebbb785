"""Following a block's masks while the block runs without the guard.

A *mask* here is any tensor that has examples but needs no gradient. Autograd records nothing of what is done to it. So
for the length of the block its class is one that hears of every call, and only those few calls cost any Python.
"""

import contextlib
import threading
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import contain
from lightning_pergrad.tracing.guard import IDLE, CallGuard, tensors_of
from lightning_pergrad.tracing.tracer import flatten

_thread = threading.local()


class Masks:
    """The masks that entered a block or that it derives, and the calls in which they meet its rows."""

    def __init__(self, guard: CallGuard, tensors: Iterable[Any]) -> None:
        self._guard, self._first_node = guard, torch_internals.next_node_number()
        self.tensors: dict[int, Tensor] = {}
        self.uses: list[Hashable] = []
        self.add(tensors)

    def add(self, results: Iterable[Any]) -> None:
        for tensor in results:
            if type(tensor) is Tensor and not tensor.requires_grad:
                # Attention over packed rows is kept apart by a mask that is made from positions, and has no owners.
                may_part_documents = tensor.ndim == 4 and self._guard.tracer.tokens is not None
                if may_part_documents or not self._guard.state(tensor).owners.free:
                    self.tensors[id(tensor)] = tensor

    def note_use(self, function: Any, tensors: list[Tensor]) -> None:
        """A call that needs a gradient is about to read some of the masks."""
        labels: list[Hashable] = []
        for tensor in tensors:
            state = self._guard.state(tensor) if id(tensor) in self.tensors else None
            labels.append(state and (state.owners, state.label.coupled, state.label.lost))
        self.uses.append((function, torch_internals.next_node_number() - self._first_node, *labels))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        outer, _thread.masks = getattr(_thread, "masks", None), self
        self._set_class(_Listening)
        try:
            yield
        finally:
            self._set_class(Tensor)
            _thread.masks = outer

    def _set_class(self, kind: type) -> None:
        for tensor in self.tensors.values():
            tensor.__class__ = kind

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._set_class(Tensor)
        try:
            if function in IDLE:
                return function(*args, **kwargs)
            tensors = tensors_of(args, kwargs)
            if any(tensor.requires_grad for tensor in tensors):
                contain(self._guard.tracer.fail, self.note_use, function, tensors)
                contain(self._guard.tracer.fail, self._guard.note_mask, function, args, kwargs)
                return function(*args, **kwargs)
            result = self._guard.__torch_function__(function, (), args, kwargs)
            contain(self._guard.tracer.fail, self.add, flatten(result))
            return result
        finally:
            self._set_class(_Listening)


class _Listening(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        masks: Masks | None = getattr(_thread, "masks", None)
        if masks is not None:
            return masks.call(func, args, kwargs or {})
        with torch_internals.without_function_modes():  # Another thread reads the mask.
            return func(*args, **(kwargs or {}))
