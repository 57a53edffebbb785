"""What differs between devices: their rates, their products, Triton, and moving values without a wait."""

import contextlib
import functools
import importlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.factors import costs

HALF = (torch.bfloat16, torch.float16)
_HOST = torch.device("cpu")
#: The names of the kernels that have run, and of those that cannot run here. The latter set also has the shapes at
#: which a kernel has failed, or a sum of ours has differed from the library's.
_working_kernels: set[str] = set()
_broken_kernels: set[Hashable] = set()
_for_compiler = ContextVar("for_compiler", default=False)
is_for_compiler = _for_compiler.get


def rates(device: torch.device) -> costs.Rates:
    return costs.CPU if device == _HOST else costs.H100


@contextlib.contextmanager
def for_compiler() -> Iterator[None]:
    """What is computed in this block is traced, to be compiled."""
    token = _for_compiler.set(True)
    try:
        yield
    finally:
        _for_compiler.reset(token)


def on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """A host array as a tensor, without waiting for the device."""
    return torch.from_numpy(np.array(array)).to(device, non_blocking=True)


@functools.lru_cache(maxsize=64)
def index_of(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """An index on the device. Most steps ask for the same few."""
    with torch.inference_mode(False):
        return on_device(np.array(numbers, np.int64), device)


class HostCopy:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._event = tensor.to("cpu", non_blocking=True), None
        if tensor.device.type != "cpu":
            self._event = torch.Event(tensor.device)
            self._event.record(torch.accelerator.current_stream(tensor.device))

    @property
    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def values(self) -> Any:
        """This waits for the device until the copy has arrived."""
        if self._event is not None and not self.has_arrived:
            self._event.synchronize()
        return self._copy.tolist()


@functools.cache
def has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies half-precision matrices into a single-precision one. Older GPUs do not."""
    try:
        with torch_internals.without_dispatch_modes():  # A fake tensor would answer for any device.
            probe = torch.zeros(1, 8, 8, dtype=dtype, device=device)
            torch.ops.aten.bmm.dtype(probe, probe, torch.float32)
    except (AttributeError, RuntimeError):
        return False
    return True


def _shapes(*tensors: Any) -> Hashable:
    return frozenset((each.shape, each.dtype, each.device) for each in tensors if isinstance(each, Tensor))


def distrust(*tensors: Tensor) -> None:
    """From now on, tensors of these shapes get no kernel of ours and no fusion."""
    _broken_kernels.add(_shapes(*tensors))


def is_trusted(*tensors: Any) -> bool:
    return not _broken_kernels or _shapes(*tensors) not in _broken_kernels


def has_kernel(name: str, first: Tensor, *arguments: Any) -> bool:
    """Whether one of `triton_kernels` is worth trying on these arguments."""
    return first.is_cuda and type(first) is Tensor and name not in _broken_kernels and is_trusted(first, *arguments)


def with_triton(name: str, first: Tensor, *arguments: Any) -> Any:
    """The result of one of `triton_kernels`, or `None` if it has none.

    A kernel that fails before it has ever run lacks Triton or a compiler. A later failure is that of its shapes alone.
    """
    if not has_kernel(name, first, *arguments):
        return None
    try:
        result = getattr(importlib.import_module("lightning_pergrad.factors.triton_kernels"), name)(first, *arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        _broken_kernels.add(_shapes(first, *arguments) if name in _working_kernels else name)
        return None
    if result is not None:
        _working_kernels.add(name)
    return result
