"""Getting values out of a compiled backward pass, whose only results are gradients.

Each tensor leaves as the "gradient" of an extra input, a *sink*, which takes no memory and which nothing reads.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.factors import Factor

#: Tensors up to this size share a sink, as each input costs the host more than copying them costs the device.
_SMALL_BYTES = 1 << 16


@dataclass(frozen=True)
class _Slot:
    sink: int
    #: Where the tensor begins, if it shares the sink.
    start: Any
    shape: tuple[Any, ...]
    dtype: torch.dtype


class Parcel:
    """Nested `contents`, taken apart into a list of tensors for the sinks and a description of the rest."""

    def __init__(self, contents: Any) -> None:
        self._pieces: list[list[Tensor]] = []
        self._shared: dict[Any, int] = {}
        self._lengths: dict[int, Any] = defaultdict(int)
        self.outline = _map(self._place, contents)
        self.tensors = [each[0] if len(each) == 1 else torch.cat(each) for each in self._pieces]

    def _place(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        carried = value.detach() if value.is_floating_point() else value.double()
        kind, is_small = (carried.dtype, carried.device), hint(value.numel()) * value.element_size() <= _SMALL_BYTES
        sink = self._shared.setdefault(kind, len(self._pieces)) if is_small else len(self._pieces)
        if sink == len(self._pieces):
            self._pieces.append([])
        self._pieces[sink].append(carried.flatten() if is_small else carried)
        start, self._lengths[sink] = self._lengths[sink], self._lengths[sink] + value.numel()
        return _Slot(sink, start if is_small else None, tuple(value.shape), value.dtype)


def unpack(outline: Any, tensors: Sequence[Tensor], evaluate: Callable[[Any], int]) -> Any:
    """Any part of a parcel's contents, from that part of its outline. `evaluate` gives the symbolic sizes."""

    def fill(value: Any) -> Any:
        if not isinstance(value, _Slot):
            return evaluate(value) if isinstance(value, torch.SymInt) else value
        tensor = tensors[value.sink]
        if value.start is not None:
            shape = list(map(evaluate, value.shape))
            tensor = tensor.narrow(0, evaluate(value.start), math.prod(shape)).view(shape)
        return tensor.to(value.dtype)

    return _map(fill, outline)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_map(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, slice):
        return slice(*map(function, (value.start, value.stop, value.step)))
    if isinstance(value, Factor) or (hasattr(value, "__dataclass_fields__") and not isinstance(value, _Slot)):
        vars(mapped := copy.copy(value)).update(_map(function, vars(value)))
        return mapped
    return function(value)
