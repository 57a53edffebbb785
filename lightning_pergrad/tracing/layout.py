"""Ownership as a property of memory, so that views, aliases and in-place writes need no rules of their own."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_pergrad.tracing.owners import NOBODY, SEVERAL, Ids, Owners, as_run, memoized, pool, uniform

# A table this long means that owners alternate element by element. No rule could use it.
_LONGEST_TABLE = 1 << 24
#: For some dimensions of a tensor: which it is, its size and its stride.
Moves = tuple[tuple[int, int, int], ...]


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
        moving = [dim for dim, size in enumerate(self.shape) if size > 1 and self.strides[dim]]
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
        moves = tuple((dim, self.shape[dim], self.strides[dim]) for dim in dims)
        return _positions(self.offset, moves, len(self.shape)) * self.itemsize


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
    (table, period, origin), shape = layout, geometry.shape
    if 0 in shape or not table.dims:
        return uniform(NOBODY if 0 in shape else table.ids.item(), len(shape))
    step = [stride * geometry.itemsize for stride in geometry.strides]
    dims = [dim for dim in geometry.inner_first() if step[dim] % (period * len(table.ids))]
    start, counts = geometry.offset * geometry.itemsize - origin, list(shape)
    # Inner dimensions whose whole reach stays inside one period cannot change the owner.
    reach = 0
    for count in range(len(dims), 0, -1):
        grid = math.gcd(period, *[step[dim] for dim in dims[count:]])
        if start % grid + (inner := sum([(shape[dim] - 1) * step[dim] for dim in dims[:count]])) < grid:
            dims, reach = dims[count:], inner
            break
    # Nor can the rows of a block that fills one period.
    if dims and all(step[dim] % period == 0 for dim in dims[1:]):
        rows, rest = divmod(period, step[dims[0]])
        if not rest and shape[dims[0]] % rows == 0 and start % period + reach < step[dims[0]]:
            counts[dims[0]], step[dims[0]] = shape[dims[0]] // rows, period
    if math.prod([counts[dim] for dim in dims]) > _LONGEST_TABLE:
        return uniform(SEVERAL, len(shape))
    unit = math.gcd(period, *[step[dim] for dim in dims])
    moves = tuple([(dim, counts[dim], step[dim] // unit) for dim in dims])
    return as_run(_looked_up(table, period // unit, start // unit, moves, len(shape)), shape)


@memoized
def _looked_up(table: Owners, period: int, start: int, moves: Moves, ndim: int) -> Owners:
    """In these units, most questions are the same at every length and width."""
    return Owners(table.ids[_positions(start, moves, ndim) // period % len(table.ids)])


def _positions(start: int, moves: Moves, ndim: int) -> Ids:
    found = np.full((1,) * ndim, start, np.int64)
    for dim, count, step in moves:
        found = found + (np.arange(count) * step).reshape([-1 if other == dim else 1 for other in range(ndim)])
    return found


@memoized
def write(layout: Layout, nbytes: int, geometry: Geometry, owners: Owners) -> Layout:
    """The layout of a storage of `nbytes` after the tensor at `geometry` takes these owners."""
    if 0 in geometry.shape:
        return layout
    if geometry.fills(nbytes):
        return _whole(geometry, Owners(owners.expanded(geometry.shape)) if owners.is_run else owners)
    if read(layout, geometry) is owners:
        return layout
    ids = pool(owners.expanded(geometry.shape), (dim for dim, stride in enumerate(geometry.strides) if not stride))
    dims, run = geometry.inner_first(), 1
    while dims and ids.shape[dims[0]] == 1 and geometry.strides[dims[0]] == run:
        run *= geometry.shape[dims.pop(0)]
    period = math.gcd(run, geometry.offset, *(geometry.strides[dim] for dim in dims)) * geometry.itemsize
    if layout.table.dims:
        period = math.gcd(period, layout.period, layout.origin)
    if nbytes // period > _LONGEST_TABLE:
        return POOLED
    old = layout.table.ids
    table = old[(np.arange(0, nbytes, period) - layout.origin) // layout.period % len(old)]
    cells = geometry.positions(dims)[..., None] // period + np.arange(run * geometry.itemsize // period)
    table[cells] = ids[..., None]
    return _layout(Owners(table), len(table) * period)


@memoized
def place(geometry: Geometry, dim: int, rows: Owners) -> Layout | None:
    """A layout in which the slices along `dim` have the owners `rows`, if the strides allow one.

    `rows` may have several dimensions, which are those from `dim` on.
    """
    if not rows.dims:
        return Layout(uniform(rows.ids.item(), 1))
    if rows.ids.ndim > 1:
        shape = (*[1] * dim, *rows.ids.shape, *[1] * len(geometry.shape))[: len(geometry.shape)]
        moved, owners = geometry._replace(offset=0), Owners(rows.ids.reshape(shape))
        layout = write(FREE, moved.end, moved, owners)._replace(origin=geometry.offset * geometry.itemsize)
        return layout if read(layout, geometry) is as_run(owners, geometry.shape) else None
    count = len(rows.ids)
    period = geometry.strides[dim] * (geometry.shape[dim] // count)
    if not period:
        return None
    outer = [geometry.strides[d] for d in geometry.inner_first() if d != dim and geometry.strides[d] > period]
    table = np.full(max(count, math.gcd(*outer) // period), NOBODY)
    table[:count] = rows.ids
    layout = _layout(Owners(table), len(table) * period * geometry.itemsize, geometry.offset * geometry.itemsize)
    wanted = rows.ids.reshape([-1 if d == dim else 1 for d in range(len(geometry.shape))])
    return layout if read(layout, geometry) is as_run(Owners(wanted), geometry.shape) else None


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
    if not owners.dims:
        return Layout(uniform(owners.ids.item(), 1))
    dims = geometry.inner_first()[::-1]
    varying = [rank for rank, dim in enumerate(dims) if dim in owners.dims]
    kept = dims[varying[0] : varying[-1] + 1]
    table = _flattened(owners, tuple(kept), tuple([geometry.shape[dim] for dim in kept[:-1]]))
    return _layout(table, geometry.shape[kept[0]] * geometry.strides[kept[0]] * geometry.itemsize)


@memoized
def _flattened(owners: Owners, dims: tuple[int, ...], outer_sizes: tuple[int, ...]) -> Owners:
    """The ids along `dims` as one row. Only the innermost of them can stay in blocks."""
    ids = np.moveaxis(owners.ids, dims, range(len(dims))).reshape([owners.ids.shape[dim] for dim in dims])
    for dim, size in enumerate(outer_sizes):
        ids = ids.repeat(size // ids.shape[dim], dim)
    return Owners(ids.ravel())


def with_table(layout: Layout, table: Owners) -> Layout:
    """`layout`, with other owners in the same places."""
    return _layout(table, layout.period * len(layout.table.ids), layout.origin)


def _layout(table: Owners, cycle: int, origin: int = 0) -> Layout:
    """`table` repeats every `cycle` bytes."""
    return Layout(table, cycle // len(table.ids), origin) if table.dims else Layout(table)
