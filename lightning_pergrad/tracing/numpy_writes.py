"""Noticing writes through the array that `Tensor.numpy` gives, of which no mode is told."""

import ctypes
import weakref
import zlib
from typing import Any

from torch import Tensor

from lightning_pergrad.tracing.layout import Geometry


class NumpyWrites:
    """Keeps a checksum of each tensor that may have gone to NumPy, by its storage."""

    def __init__(self) -> None:
        self._sums: dict[Any, tuple[Geometry, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._sums)

    def watch(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor and tensor.is_cpu and tensor.numel():
            storage, geometry = tensor.untyped_storage(), Geometry.of(tensor)
            self._sums[weakref.ref(storage)] = geometry, _checksum(storage, geometry)

    def is_shared(self, storage: Any) -> bool:
        """torch forbids resizing a storage once NumPy has it."""
        return weakref.ref(storage) in self._sums and not storage.resizable()

    def has_changed(self, storage: Any) -> bool:
        """Since this was last asked."""
        if not self.is_shared(storage):
            return False
        geometry, old = self._sums[weakref.ref(storage)]
        self._sums[weakref.ref(storage)] = geometry, (new := _checksum(storage, geometry))
        return new != old


def _checksum(storage: Any, geometry: Geometry) -> int:
    """Of the bytes in place: `numpy` itself would make the storage one that cannot be resized."""
    start = geometry.offset * geometry.itemsize
    return zlib.crc32((ctypes.c_char * (geometry.end - start)).from_address(storage.data_ptr() + start))
