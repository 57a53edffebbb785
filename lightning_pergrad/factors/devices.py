"""What differs between devices. Methods are chosen by these numbers and by shapes, never by a clock."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from lightning_pergrad.base import torch_internals


@dataclass(frozen=True)
class Costs:
    #: Elements that a kernel may hold in temporaries.
    chunk: int
    #: Writing an element of a gradient and reading it back takes about as long as this many multiply-adds.
    trip: int
    #: A use of up to this many bytes is quicker to copy into a group than to reduce by itself.
    groupable: int
    #: The most bytes that wait in groups.
    waiting: int
    #: Whether forming the examples' gradients may take the place of the library's weight gradient.
    fuses: bool


CPU = Costs(chunk=1 << 20, trip=128, groupable=1 << 17, waiting=4 << 20, fuses=True)
ACCELERATOR = Costs(chunk=1 << 25, trip=1024, groupable=16 << 20, waiting=128 << 20, fuses=False)
#: A compiler plans the memory, and would unroll a loop over chunks. No temporary is much larger than its factor.
_UNCHUNKED = {each: dataclasses.replace(each, chunk=1 << 60) for each in (CPU, ACCELERATOR)}
HALF = (torch.bfloat16, torch.float16)
_HOST = torch.device("cpu")
_broken_kernels: set[str] = set()
_for_compiler = ContextVar("for_compiler", default=False)
is_for_compiler = _for_compiler.get


def costs(device: torch.device) -> Costs:
    found = CPU if device == _HOST else ACCELERATOR
    return _UNCHUNKED[found] if is_for_compiler() else found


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


def with_triton(kernel: str, first: Tensor, *arguments: Any) -> Tensor | None:
    """The result of one of `triton_kernels`, or `None` where Triton is missing or cannot build it."""
    if not first.is_cuda or kernel in _broken_kernels or type(first) is not Tensor:
        return None
    if has_torch_function_unary(first):  # A recorded reduction has the launch as one call.
        return handle_torch_function(with_triton, (first,), kernel, first, *arguments)
    try:
        function = getattr(importlib.import_module("lightning_pergrad.factors.triton_kernels"), kernel)
        return function(first, *arguments)  # type: ignore[no-any-return]
    except torch.OutOfMemoryError:
        raise
    except Exception:
        _broken_kernels.add(kernel)
        return None
