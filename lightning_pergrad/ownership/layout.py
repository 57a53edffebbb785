"""Ownership as a property of memory, so that views, aliases and in-place writes need no rules of their own."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_pergrad.ownership.owners import NOBODY, SEVERAL, Ids, Owners, memoized, pool, uniform

# A table this long means that owners alternate element by element. No rule could use it.
_LONGEST_TABLE = 1 << 24


class Geometry(NamedTuple):
    """Where a tensor's elements are in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return tuple.__new__(cls, (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.element_size()))

    @classmethod
    def contiguous(cls, shape: tuple[int, ...]) -> "Geometry":
        return cls(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), 0, 1)

    @property
    def end(self) -> int:
        """One past the last byte."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.itemsize

    def inner_first(self) -> list[int]:
        """The dimensions that move through memory, from the smallest stride up."""
        moving = (dim for dim, size in enumerate(self.shape) if size > 1 and self.strides[dim])
        return sorted(moving, key=self.strides.__getitem__)

    def fills(self, nbytes: int) -> bool:
        """Whether the tensor is the whole of a storage of `nbytes`, each element once."""
        span = 1
        for dim in self.inner_first():
            if self.strides[dim] != span:
                return False
            span *= self.shape[dim]
        return self.offset == 0 and span == math.prod(self.shape) and span * self.itemsize == nbytes

    def positions(self, dims: list[int]) -> Ids:
        """The byte at which each element starts, moving along `dims` only."""
        found = np.full((1,) * len(self.shape), self.offset, np.int64)
        for dim in dims:
            steps = np.arange(self.shape[dim]) * self.strides[dim]
            found = found + steps.reshape([-1 if other == dim else 1 for other in range(found.ndim)])
        return found * self.itemsize


class Layout(NamedTuple):
    """The byte at `position` belongs to `table[(position - origin) // period % len(table)]`."""

    table: Owners
    period: int = 1
    origin: int = 0


FREE = Layout(uniform(NOBODY, 1))
POOLED = Layout(uniform(SEVERAL, 1))


@memoized
def read(layout: Layout, geometry: Geometry) -> Owners:
    """The owners of a tensor's elements."""
    table, period, origin = layout.table.ids, layout.period, layout.origin
    if 0 in geometry.shape or len(table) == 1:
        return uniform(NOBODY if 0 in geometry.shape else int(table[0]), len(geometry.shape))
    step = [stride * geometry.itemsize for stride in geometry.strides]
    dims = [dim for dim in geometry.inner_first() if step[dim] % (period * len(table))]
    # Inner dimensions whose whole reach stays inside one period cannot change the owner.
    for count in range(len(dims), 0, -1):
        grid = math.gcd(period, *(step[dim] for dim in dims[count:]))
        reach = sum((geometry.shape[dim] - 1) * step[dim] for dim in dims[:count])
        if (geometry.offset * geometry.itemsize - origin) % grid + reach < grid:
            dims = dims[count:]
            break
    if math.prod(geometry.shape[dim] for dim in dims) > _LONGEST_TABLE:
        return uniform(SEVERAL, len(geometry.shape))
    return Owners(table[(geometry.positions(dims) - origin) // period % len(table)])


@memoized
def write(layout: Layout, nbytes: int, geometry: Geometry, owners: Owners) -> Layout:
    """The layout of a storage of `nbytes` after the tensor at `geometry` takes these owners."""
    if 0 in geometry.shape:
        return layout
    if geometry.fills(nbytes):
        return _whole(geometry, owners)
    if read(layout, geometry) == owners:
        return layout
    ids = pool(owners.ids, (dim for dim, stride in enumerate(geometry.strides) if not stride))
    dims, run = geometry.inner_first(), 1
    while dims and ids.shape[dims[0]] == 1 and geometry.strides[dims[0]] == run:
        run *= geometry.shape[dims.pop(0)]
    period = math.gcd(run, geometry.offset, *(geometry.strides[dim] for dim in dims)) * geometry.itemsize
    if layout.table.varies:
        period = math.gcd(period, layout.period, layout.origin)
    if nbytes // period > _LONGEST_TABLE:
        return POOLED
    old = layout.table.ids
    table = old[(np.arange(0, nbytes, period) - layout.origin) // layout.period % len(old)]
    cells = geometry.positions(dims)[..., None] // period + np.arange(run * geometry.itemsize // period)
    table[cells] = ids[..., None]
    return _coarsest(table, period)


@memoized
def striped(geometry: Geometry, dim: int, count: int) -> Layout | None:
    """A layout in which `count` examples share `dim` equally and in order, if the strides allow one."""
    rows = geometry.shape[dim] // count
    period = geometry.strides[dim] * rows
    if not period:
        return None
    outer = [geometry.strides[d] for d in geometry.inner_first() if d != dim and geometry.strides[d] > period]
    table = np.full(max(count, math.gcd(*outer) // period), NOBODY)
    table[:count] = np.arange(count)
    layout = Layout(Owners(table), period * geometry.itemsize, geometry.offset * geometry.itemsize)
    wanted = np.arange(count).repeat(rows).reshape([-1 if d == dim else 1 for d in range(len(geometry.shape))])
    return layout if read(layout, geometry) == Owners(wanted) else None


@memoized
def review(owners: Owners, source: Geometry, target: Geometry) -> Owners:
    """Carry owners from one view of a storage to another."""
    if source.itemsize == target.itemsize and (start := min(source.offset, target.offset)):
        source, target = (view._replace(offset=view.offset - start) for view in (source, target))
    return read(write(FREE, max(source.end, target.end), source, owners), target)


def reshape(owners: Owners, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Owners:
    """The owners of a tensor after `reshape`."""
    return review(owners, Geometry.contiguous(shape), Geometry.contiguous(new_shape))


def _whole(geometry: Geometry, owners: Owners) -> Layout:
    dims = geometry.inner_first()[::-1]
    varying = [rank for rank, dim in enumerate(dims) if owners.ids.shape[dim] > 1]
    if not varying:
        return Layout(uniform(int(owners.ids.item()), 1))
    kept = dims[varying[0] : varying[-1] + 1]
    ids = np.moveaxis(owners.ids, kept, range(len(kept))).reshape([owners.ids.shape[dim] for dim in kept])
    table = np.broadcast_to(ids, [geometry.shape[dim] for dim in kept]).ravel()
    return _coarsest(table, geometry.strides[kept[-1]] * geometry.itemsize)


def _coarsest(table: Ids, period: int) -> Layout:
    changes = np.flatnonzero(table[1:] != table[:-1]) + 1
    run = int(np.gcd.reduce(changes, initial=len(table)))
    return Layout(Owners(table[::run]), period * run if len(changes) else 1)
