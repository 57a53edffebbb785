"""Each example's whole gradient as 1,024 numbers, whose dot products are on average those of the gradients.

A parameter's gradient is taken as a matrix `M` and projected on both sides, `(M R)ᵀ L`, which a factor gives without
forming `M`. The parameters' sketches get random signs and are added up. The map is linear, and depends only on a
parameter's name and shape. So sketches add up over uses, micro-batches and ranks, whatever form their factors had.
"""

import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.factors import Conv, Dense, Factor, Outer, Partitioned, Scaled, Scattered, Sum
from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.factors.factor import add_up, join
from lightning_pergrad.factors.outer import product
from lightning_pergrad.rules.head_gradients import HeadGradients

SIDE = 32
LENGTH = SIDE * SIDE
#: A longer axis is projected in parts. Each projection begins at one of this many rows of the pool.
_LONGEST, _STARTS = 1 << 16, 1 << 12
#: The size of the projections' entries. It is exact in half precision, and keeps sums there from overflowing.
_ENTRY = 1 / 8
#: Gradients up to this size wait to be projected together with others of their shape.
_SMALL_BYTES = 1 << 18
_LEFT, _RIGHT = range(2)


@functools.cache
def _pool(device: torch.device) -> Tensor:
    bits = np.random.default_rng(0).integers(2, size=(2, _LONGEST + _STARTS, SIDE), dtype=np.int8)
    with torch.inference_mode(False):
        return on_device(2 * bits - 1, device).float().mul_(_ENTRY)


def _as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns that the factor of such a parameter is likely to have. A wrong guess costs only time."""
    numel = math.prod(shape)
    if len(shape) < 2:
        rows = math.gcd(numel, SIDE)
    elif len(shape) == 3 and shape[2] >= SIDE:  # A stack of matrices, and no convolution's kernel.
        rows = shape[0] * shape[1]
    else:
        rows = shape[0]
    return rows, numel // max(rows, 1)


@functools.lru_cache(maxsize=64)
def rows_needed(shapes: tuple[Sequence[int], ...]) -> int:
    """The length of a table that serves parameters of these shapes."""
    return min(_LONGEST, max(max(_as_matrix(shape)) for shape in shapes))


class TwoSides:
    """Projects with the `table` of both sides, `[2, rows, SIDE]`."""

    def __init__(self, table: Tensor) -> None:
        self._table = table
        self._cast: dict[tuple[int, int, torch.dtype], Tensor] = {}

    def sketch(self, factor: Factor, shape: Sequence[int]) -> Tensor:
        """`[size, LENGTH]` for the factor of a parameter of this shape."""
        rows, columns = _as_matrix(shape)
        match factor:
            case Sum():
                return add_up(self.sketch(term, shape) for term in factor.terms)
            case Scaled():
                return self.sketch(factor.source, shape) * factor.scale
            case Partitioned():
                return factor.by_example([self.sketch(part, shape) for part in factor.parts])
            case Outer() if factor.width == columns and factor.left.ndim == 3:
                return _outer(self._times(factor.left, _LEFT), self._times(factor.right, _RIGHT))
            case Outer() if factor.width == columns and rows <= _LONGEST:
                stack = self._side(_LEFT, rows, factor.left).view(factor.groups, -1, SIDE)
                return _outer((factor.left @ stack).flatten(1, 2), self._times(factor.right, _RIGHT).flatten(1, 2))
            case Scattered() if factor.width == columns:
                left = self._looked_up(factor.rows, rows, factor.values)
                return _outer(left, self._times(factor.values, _RIGHT))
            case HeadGradients() if len(shape) == 2:
                return self._in_bands(factor, rows)
            case Conv() if factor.geometry.groups == 1 and factor.geometry.weight[0] == rows and columns <= _LONGEST:
                return self._convolved(factor, columns)
        blocks = (factor.dense(examples).reshape(-1, rows, columns) for examples in factor.chunks())
        return join([self._times(self._times(block, _RIGHT).mT, _LEFT).flatten(1) for block in blocks])

    def _side(self, side: int, length: int, like: Tensor) -> Tensor:
        key = side, length, like.dtype
        if key not in self._cast:
            self._cast[key] = self._table[side, :length].to(like.dtype)
        return self._cast[key]

    def _times(self, values: Tensor, side: int) -> Tensor:
        """Project the last axis. Each part of a long one is turned by one more place, so that no two are alike."""
        length = int(values.shape[-1])
        if length <= _LONGEST:
            return values @ self._side(side, length, values)
        parts = enumerate(values.split(_LONGEST, -1))
        return add_up(self._times(part, side).roll(number, -1) for number, part in parts)

    def _looked_up(self, rows: Tensor, height: int, like: Tensor) -> Tensor:
        """What `_times` would give on the left for one-hot vectors of these `rows`."""
        table = self._side(_LEFT, min(height, _LONGEST), like)
        if height <= _LONGEST:
            return table[rows]
        places = torch.arange(SIDE, device=rows.device) - rows[..., None] // _LONGEST
        return table[rows % _LONGEST].gather(-1, places % SIDE)

    def _in_bands(self, factor: HeadGradients, height: int) -> Tensor:
        """A head that saves memory must not have its logits or its gradients formed whole."""
        lefts, start = [], 0
        for band in factor.bands():
            rows = torch.arange(start, start + band.height, device=factor.device)
            lefts.append(band.left @ self._looked_up(rows, height, band.left))
            start += band.height
        return _outer(add_up(lefts), self._times(band.right, _RIGHT))

    def _convolved(self, factor: Conv, columns: int) -> Tensor:
        """The right side's columns are filters, and the left side mixes the channels of the gradient."""
        conv, inputs = factor.geometry, factor.inputs
        filters = self._side(_RIGHT, columns, inputs).T.reshape(SIDE, *conv.weight[1:])
        settings = conv.stride, conv.padding, conv.dilation, False, [0] * len(conv.stride), 1
        right = torch.convolution(inputs, filters, None, *settings).flatten(2).mT
        frames = _outer(self._times(factor.grads.flatten(2).mT, _LEFT), right)
        return frames if factor.frames == 1 else frames.view(factor.size, -1, LENGTH).sum(1)


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return product(right.mT, left).flatten(1)


class Projection:
    """One random map for the gradients of `parameters`. Sketches can be compared if their `number` is the same."""

    def __init__(self, number: int, parameters: Mapping[str, Any]) -> None:
        self.number, self.parameters = number, parameters
        self._start = int(np.random.default_rng(number).integers(_STARTS))
        self._sides: dict[torch.device, TwoSides] = {}
        self._tables: dict[tuple[int, torch.device], Tensor] = {}
        self._signs: dict[tuple[str, ...], Tensor] = {}

    def table(self, rows: int, device: torch.device) -> Tensor:
        """For the `TwoSides` of a compiled graph."""
        if (rows, device) not in self._tables:
            self._tables[rows, device] = _pool(device)[:, self._start : self._start + rows].contiguous()
        return self._tables[rows, device]

    def sides(self, device: torch.device) -> TwoSides:
        if device not in self._sides:
            self._sides[device] = TwoSides(_pool(device)[:, self._start :])
        return self._sides[device]

    def signs(self, names: tuple[str, ...], device: torch.device) -> Tensor:
        """`[len(names), 1, LENGTH]`, of a size that makes up for that of the entries. `""` is no parameter."""
        if names not in self._signs:
            runs = _pool(device).view(-1).unfold(0, LENGTH, 1)
            starts = [zlib.crc32(name.encode(), self.number) % len(runs) for name in names]
            sizes = np.array([bool(name) / (SIDE * _ENTRY**3) for name in names], np.float32)[:, None, None]
            self._signs[names] = runs[on_device(np.array(starts), device), None] * on_device(sizes, device)
        return self._signs[names]


class Sketcher:
    """Adds up the sketches of one batch's parameters. An error goes to `on_error`, and costs only the sketches."""

    def __init__(self, projection: Projection, on_error: Callable[[Exception, str], Any]) -> None:
        self._projection, self._on_error = projection, on_error
        self._total: Tensor | None = None
        self._waiting: dict[Any, dict[str, Tensor]] = defaultdict(dict)
        self._names: set[str] = set()
        self._is_spoiled = False

    def add(self, names: tuple[str, ...], factor: Factor) -> None:
        """`factor` has the examples of these parameters in turn, which are of one shape."""
        try:
            shape = self._projection.parameters[names[0]].shape
            self.add_sketches(names, self._projection.sides(factor.device).sketch(factor, shape))
        except Exception as error:
            self._is_spoiled = True
            self._on_error(error, "the sketch of its gradient")

    def add_later(self, name: str, gradients: Tensor) -> None:
        """The examples' `gradients` stay as they are until `flush`."""
        alike = self._waiting[self._projection.parameters[name].shape, gradients.dtype, gradients.device]
        if gradients.nbytes > _SMALL_BYTES or name in alike:
            self.add((name,), Dense(gradients))
        else:
            alike[name] = gradients

    def add_sketches(self, names: tuple[str, ...], sketches: Tensor) -> None:
        """Those of `TwoSides.sketch`, for these parameters in turn."""
        signed = sketches.reshape(len(names), -1, LENGTH) * self._projection.signs(names, sketches.device)
        own = signed.sum(0) if len(names) > 1 else signed[0]
        self._total = own.float() if self._total is None else self._total.add_(own.to(self._total.device))
        self._names.update(filter(None, names))

    def flush(self) -> None:
        while self._waiting:
            alike = self._waiting.popitem()[1]
            if alike:
                self.add(tuple(alike), Dense(torch.cat(list(alike.values()))))

    def forget(self, names: Collection[str]) -> None:
        """These parameters' gradients were used or thrown away. The others' sketches cannot be kept without them."""
        if not self._names.isdisjoint(names):
            self._is_spoiled = not self._names.issubset(names)
            self._total, self._names = None, set()

    def total(self, names: Sequence[str]) -> Tensor | None:
        """The examples' sketches, if they are of exactly these parameters."""
        return self._total if self._names == set(names) and not self._is_spoiled else None
