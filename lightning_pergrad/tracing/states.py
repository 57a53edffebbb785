"""All that a guard needs to know of a tensor, as one interned object that is found by the tensor's identity."""

import functools
import operator
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.tracing.calls import Label, label
from lightning_pergrad.tracing.layout import FREE, POOLED, Geometry, read, write
from lightning_pergrad.tracing.owners import Owners, forget_with
from lightning_pergrad.tracing.storages import PLAIN_TYPES, StorageLabels, locate


@dataclass(frozen=True, eq=False)
class State:
    label: Label
    geometry: Geometry
    dtype: torch.dtype
    device: torch.device
    differentiable: bool
    is_view: bool
    #: Whether it is labelled apart from its storage, as a slice of a dataset is.
    is_window: bool

    @functools.cached_property
    def owners(self) -> Owners:
        return read(self.label.layout, self.geometry)

    @functools.cached_property
    def outline(self) -> Hashable:
        """What stays the same at another length or width."""
        known, shape, blocks = self.label, self.geometry.shape, self.owners.ids.shape
        origin = known.coupled, known.lost, known.foreign, known.noise, known.ramp, known.sampled
        sizes = tuple([min(size // count, 2) for size, count in zip(shape, blocks, strict=True)])
        layout = sizes, tuple(self.geometry.inner_first()), self.is_view, self.is_window
        return self.owners, origin, layout, self.dtype, self.device, self.differentiable

    def label_for(self, tensor: Tensor) -> Label:
        """The label that gives `tensor`, however it is laid out, the owners that this state has."""
        known, (geometry, nbytes) = self.label, locate(tensor)
        if geometry == self.geometry or not known.layout.table.dims:
            return known
        blocks = self.owners.ids.shape
        fits = len(blocks) == tensor.ndim
        if fits and not self.owners.is_run:
            fits = not any(size % count for size, count in zip(tensor.shape, blocks, strict=True))
        return known.with_layout(write(FREE, nbytes, geometry, self.owners) if fits else POOLED)


_states: dict[tuple[Any, ...], State] = {}
_own_states: dict[tuple[Any, ...], list[State]] = {}
forget_with(_states.clear)
forget_with(_own_states.clear)
_LAYOUT = operator.attrgetter("shape", "dtype", "device", "requires_grad")


def state_of(tensor: Tensor, known: Label, is_window: bool = False) -> State:
    kind = tensor.dtype, tensor.device, tensor.requires_grad, torch_internals.is_view(tensor), is_window
    key = known, tensor.shape, tensor.stride(), tensor.storage_offset(), kind
    if (state := _states.get(key)) is None:
        state = _states[key] = State(known, Geometry.of(tensor), *kind)
    return state


class TensorStates:
    """The states of this step's tensors. A replayed call sets only these, and `labels` learns of them on demand."""

    def __init__(self, labels: StorageLabels) -> None:
        self.labels = labels
        #: By `id`. A tensor's weak reference takes its entry out when it dies, before the id can be used again.
        self.known: dict[int, State] = {}
        self.references: dict[int, weakref.ref[Tensor]] = {}
        self._own: dict[int, Tensor] = {}
        self.retirements = 0

    def set(self, tensor: Tensor, state: State) -> None:
        self.known[id(tensor)] = state
        self.references[id(tensor)] = weakref.ref(tensor, functools.partial(self.known.pop, id(tensor)))

    def declare(self, tensors: Sequence[Tensor]) -> None:
        """Add the model's own tensors in one go, which is far cheaper than one by one between its operators."""
        new = [t for t in tensors if type(t) in PLAIN_TYPES and id(t) not in self._own]
        tensors = [t for t in new if t.layout is torch.strided and not t.is_nested]
        layouts = (*map(_LAYOUT, tensors), *map(Tensor.stride, tensors), *map(Tensor.storage_offset, tensors))
        if (states := _own_states.get(layouts)) is None:
            states = _own_states[layouts] = [state_of(tensor, label()) for tensor in tensors]
        self._own.update(zip(map(id, tensors), tensors, strict=True))
        self.known.update(zip(map(id, tensors), states, strict=True))

    def learn(self, tensor: Tensor) -> State:
        """Work out a tensor's state from its storage's label."""
        labels = self.labels
        tensor.untyped_storage()  # Raises for sparse and other tensors that have no plain memory.
        state = state_of(tensor, labels[tensor], labels.has_windows and tensor in labels.windows)
        if not labels.is_shared_with_numpy(tensor):  # Otherwise it may change without a call.
            self.set(tensor, state)
        return state

    def publish(self, tensor: Tensor) -> None:
        """Have the storage's label say what the tensor's state does."""
        if (state := self.known.get(id(tensor))) is not None and not state.is_window and tensor not in self.labels:
            self.labels[tensor] = state.label_for(tensor)

    def publish_aliased(self, tensor: Tensor) -> None:
        """`as_subclass` makes a view without a call. Publish the states of the tensors that share its memory."""
        storage = tensor.untyped_storage()
        for reference in list(self.references.values()):
            if (other := reference()) is not None and other.untyped_storage() is storage:
                self.publish(other)

    def retire(self, identities: Iterable[int] | None = None) -> None:
        """From now on these tensors, or all, go by their storages' labels."""
        self.retirements += 1
        with torch_internals.without_function_modes():
            for identity in list(self.known if identities is None else identities):
                if identity in self.known:
                    reference = self.references.pop(identity, None)
                    if (tensor := reference() if reference else self._own[identity]) is not None:
                        self.publish(tensor)
                    self.known.pop(identity, None)
