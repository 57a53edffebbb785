"""The label of each tensor's memory during one step."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from lightning_pergrad.base.torch_internals import FakeTensor, FunctionalTensor, hint
from lightning_pergrad.tracing.calls import Label, label
from lightning_pergrad.tracing.layout import FREE, POOLED, Geometry, place, read, write
from lightning_pergrad.tracing.numpy_writes import NumpyWrites
from lightning_pergrad.tracing.owners import Owners

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
#: What the compiler traces with. Their sizes may be symbolic.
_FAKE_TYPES = frozenset({FakeTensor, FunctionalTensor})
_FOLLOWED_TYPES = PLAIN_TYPES | _FAKE_TYPES


class StorageLabels:
    """Holds no tensor alive. Memory that it has not seen is the model's if it is a parameter, and otherwise foreign."""

    def __init__(self) -> None:
        #: By weak reference to the storage.
        self.by_storage: dict[Any, Label] = {}
        #: For a batch that is a slice of a dataset, and for its views: a list that holds their one label.
        self.windows = WeakIdKeyDictionary()
        self.has_windows = False
        self.numpy_writes = NumpyWrites()
        self._opaque = WeakIdKeyDictionary()

    def __getitem__(self, tensor: Tensor) -> Label:
        known = self._stored(tensor)
        if self.numpy_writes and has_storage(tensor) and self.numpy_writes.has_changed(tensor.untyped_storage()):
            lost = label(POOLED, known.coupled, "they were changed through NumPy", sampled=known.sampled)
            known = self[tensor] = label(foreign=known.foreign) if known.layout == FREE else lost
        return known

    def _stored(self, tensor: Tensor) -> Label:
        if self.has_windows and tensor in self.windows:
            return self.windows[tensor][0]  # type: ignore[no-any-return]
        table, key = self._place(tensor)
        if (known := table.get(key)) is None:
            known = table[key] = label(foreign=not isinstance(tensor, torch.nn.Parameter))
        return known  # type: ignore[no-any-return]

    def __setitem__(self, tensor: Tensor, known: Label) -> None:
        self.accept_writes(tensor)
        if self.has_windows and tensor in self.windows:
            self.windows[tensor][0] = known
            return
        table, key = self._place(tensor)
        if table is self._opaque and known.layout != FREE:
            known = label(POOLED, known.coupled, "they passed through a sparse, nested or subclassed tensor")
        table[key] = known

    def accept_writes(self, tensor: Tensor) -> None:
        """What has been written to the tensor so far is accounted for."""
        if self.numpy_writes and has_storage(tensor):
            self.numpy_writes.has_changed(tensor.untyped_storage())

    def is_shared_with_numpy(self, tensor: Tensor) -> bool:
        return bool(self.numpy_writes) and self.numpy_writes.is_shared(tensor.untyped_storage())

    def assign(self, tensor: Tensor, owners: Owners) -> None:
        """Give these owners to a tensor that comes from outside."""
        geometry, nbytes = locate(tensor)
        if has_storage(tensor) and len(geometry.shape) == owners.ids.ndim:
            self[tensor] = label(write(self[tensor].layout, nbytes, geometry, owners))

    def __contains__(self, tensor: Tensor) -> bool:
        table, key = self._place(tensor)
        return key in table

    def _place(self, tensor: Tensor) -> tuple[Any, Any]:
        if has_storage(tensor):
            return self.by_storage, weakref.ref(tensor.untyped_storage())
        return self._opaque, tensor

    def owners(self, tensor: Tensor) -> Owners:
        return read(self[tensor].layout, locate(tensor)[0])

    def anchor(self, tensor: Tensor, dim: int, rows: Owners, sampled: bool = True) -> None:
        """Say that the slices of `tensor` along `dim` have the owners `rows`."""
        geometry, nbytes = locate(tensor)
        if not has_storage(tensor) or 0 in geometry.shape or (layout := place(geometry, dim, rows)) is None:
            return
        known = label(layout, self[tensor].coupled, noise=not sampled, sampled=sampled)
        if geometry.fills(nbytes):
            self[tensor] = known
        else:
            # The rest of the storage is not this batch, and slices may overlap.
            self.windows[tensor], self.has_windows = [known], True

    def share(self, source: Tensor, view: Tensor) -> None:
        """`view` was made from `source` by an operator that moves no data."""
        known = self[source]
        if not (has_storage(source) and has_storage(view)) or view.untyped_storage() is not source.untyped_storage():
            # The compiler's tensors give some reshapes a storage of their own, with the same contents.
            is_copy = type(view) in _FAKE_TYPES and locate(view)[1] == locate(source)[1]
            self[view] = known if known.layout == FREE or is_copy else label(POOLED, lost="their memory was exchanged")
        elif self.has_windows and source in self.windows:
            self.windows[view] = self.windows[source]


def has_storage(tensor: Tensor) -> bool:
    kind = type(tensor)
    plain = kind in _FOLLOWED_TYPES or (kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and not is_lazy(tensor))
    return plain and tensor.layout is torch.strided and not tensor.is_nested


def locate(tensor: Tensor) -> tuple[Geometry, int]:
    """Where the tensor is in its storage, and the size of that."""
    if type(tensor) in _FAKE_TYPES and has_storage(tensor):
        shape, strides = tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride()))
        geometry = Geometry(shape, strides, hint(tensor.storage_offset()), tensor.element_size())
        return geometry, max(hint(tensor.untyped_storage().nbytes()), geometry.end)
    if has_storage(tensor):
        return Geometry.of(tensor), tensor.untyped_storage().nbytes()
    shape = () if is_lazy(tensor) else (1,) * tensor.ndim if tensor.is_nested else tuple(tensor.shape)
    geometry = Geometry.contiguous(shape)
    return geometry, geometry.end
