"""Sorting the rows of a tensor by the example that owns them."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.tracing.owners import NOBODY, Ids, Owners, in_turn, memoized

#: Padding is left alone while it adds fewer elements than this.
_SPARE = 1 << 18


@dataclass(frozen=True)
class Striped:
    """Rows that form `outer` runs, in each of which every example has `inner` rows in turn."""

    outer: int
    size: int
    inner: int

    def arrange(self, tensor: Tensor, dims: int) -> Tensor:
        """`[B, T, ...]` from a tensor whose first `dims` dimensions are the rows."""
        features = tensor.shape[dims:]
        if self.outer > 1:
            tensor = tensor.reshape(self.outer, self.size, self.inner, *features).transpose(0, 1)
        return tensor.reshape(self.size, self.outer * self.inner, *features)


class Ragged:
    """Rows in any order and number. Examples with fewer are padded with zeros; unowned rows are left out."""

    def __init__(self, ids: Ids, size: int) -> None:
        owned = np.flatnonzero(ids >= 0)
        rows = owned[np.argsort(ids[owned], kind="stable")]
        counts = np.bincount(ids[rows], minlength=size)
        self.padding = np.arange(max(1, counts.max())) >= counts[:, None]
        self.rows = np.zeros(self.padding.shape, np.int64)
        self.rows[~self.padding] = rows

    def arrange(self, tensor: Tensor, dims: int) -> Tensor:
        """`[B, T, ...]` from a tensor whose first `dims` dimensions are the rows."""
        features = tensor.shape[dims:]
        if not tensor.numel():
            return tensor.new_zeros(*self.rows.shape, *features)
        rows, padding = (on_device(array, tensor.device) for array in (self.rows, self.padding))
        picked = tensor.reshape(-1, *features)[rows]
        return picked.masked_fill_(padding.view(*padding.shape, *[1] * len(features)), 0)


def sort_rows(owners: Owners, shape: tuple[int, ...], size: int) -> Striped | Ragged:
    """How to arrange rows of `shape` by example. `owners` has one dimension for each of the rows'."""
    if in_turn(owners) == size:  # This holds for symbolic sizes too.
        (dim,) = owners.dims
        return Striped(math.prod(shape[:dim]), size, math.prod(shape[dim:]) // size)
    return _sort_rows(owners, tuple(map(int, shape)), int(size))


@memoized
def _sort_rows(owners: Owners, shape: tuple[int, ...], size: int) -> Striped | Ragged:
    count = math.prod(shape)
    ids = np.broadcast_to(owners.expanded(shape), shape).ravel()
    inner = int(np.argmax(ids != ids[0])) if count else 0
    if inner and count % (size * inner) == 0 and (ids.reshape(-1, size, inner) == np.arange(size)[:, None]).all():
        return Striped(count // (size * inner), size, inner)
    return Ragged(ids, size)


@memoized
def partition(owners: Owners, numel: int, size: int) -> tuple[list[Ids], list[Owners]] | None:
    """Sets of examples with like numbers of rows, if padding all to the longest would more than double `numel`.

    Returns each set's examples, and the owners with those examples numbered from zero and the others left out.
    """
    ids = owners.ids
    counts = np.bincount(ids[ids >= 0], minlength=size)
    padded, owned = size * int(counts.max()), int(counts.sum())
    if padded <= 2 * owned or (padded - owned) * numel // ids.size < _SPARE:
        return None
    levels = np.log2(counts.max() / np.maximum(counts, 1)).astype(int).clip(max=int(math.log2(padded / owned)))
    members = [np.flatnonzero((levels == level) & (counts > 0)) for level in np.unique(levels[counts > 0])]
    renumbered = (np.where(np.isin(ids, own), np.searchsorted(own, ids), NOBODY) for own in members)
    return members, list(map(Owners, renumbered))


@memoized
def row_owners(owners: Owners, dims: tuple[int, ...]) -> Owners | None:
    """The owners along `dims` alone, in that order, or `None` if they change along another dimension."""
    sizes = [owners.ids.shape[dim] for dim in dims]
    if np.prod(sizes, dtype=int) != owners.ids.size:
        return None
    return Owners(np.moveaxis(owners.ids, dims, range(len(dims))).reshape(sizes))
