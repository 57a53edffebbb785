"""Sorting the rows of a tensor by the example that owns them."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.factors.devices import is_for_compiler, on_device
from lightning_pergrad.tracing.owners import NOBODY, Ids, Owners, in_turn, memoized

#: Padding is left alone while it adds fewer elements than this.
_SPARE = 1 << 18


@dataclass(frozen=True)
class Striped:
    """Rows that form `outer` runs, in each of which every example has `inner` rows in turn."""

    outer: int
    size: int
    inner: int

    def arrange(self, tensor: Tensor, dims: int, copies: int = 1) -> Tensor:
        """`[B, T, ...]` from a tensor whose first `dims` dimensions are the rows, or from several `copies` in turn."""
        features = tensor.shape[dims:]
        if self.outer > 1:
            tensor = tensor.reshape(copies, self.outer, self.size, self.inner, *features).transpose(1, 2)
        return tensor.reshape(copies * self.size, self.outer * self.inner, *features)


class Ragged:
    """Rows in any order and number. Examples with fewer are padded with zeros; unowned rows are left out."""

    def __init__(self, ids: Ids, size: int) -> None:
        owned = np.flatnonzero(ids >= 0)
        rows = owned[np.argsort(ids[owned], kind="stable")]
        counts = np.bincount(ids[rows], minlength=size)
        self.padding = np.arange(max(1, counts.max())) >= counts[:, None]
        self.rows = np.zeros(self.padding.shape, np.int64)
        self.rows[~self.padding] = rows

    def arrange(self, tensor: Tensor, dims: int, copies: int = 1) -> Tensor:
        """As `Striped.arrange`."""
        features, (size, longest) = tensor.shape[dims:], self.padding.shape
        if not tensor.numel():
            return tensor.new_zeros(copies * size, longest, *features)
        rows, padding = (_send if is_for_compiler() else _send_once)(self, tensor.device)
        picked = tensor.reshape(copies, -1, math.prod(features)).index_select(1, rows)
        return picked.masked_fill_(padding, 0).view(copies * size, longest, *features)


def _send(order: Ragged, device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        return on_device(order.rows.ravel(), device), on_device(order.padding.reshape(-1, 1), device)


#: All uses of one step share a few arrangements, and the next step's are others.
_send_once = functools.lru_cache(maxsize=32)(_send)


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
    if len(shape) > 1:  # The same rows in another shape share their arrangement.
        return _sort_rows(Owners(ids), (count,), size)
    inner = int(np.argmax(ids != ids[0])) if count else 0
    if inner and count % (size * inner) == 0 and (ids.reshape(-1, size, inner) == np.arange(size)[:, None]).all():
        return Striped(count // (size * inner), size, inner)
    return Ragged(ids, size)


def partition(owners: Owners, numel: int, size: int) -> tuple[list[Ids], list[Owners]] | None:
    """Sets of examples with like numbers of rows, if padding all to the longest would more than double `numel`.

    Returns each set's examples, and the owners with those examples numbered from zero and the others left out.
    """
    _, padded, owned = _count_rows(owners, size)
    if padded <= 2 * owned or (padded - owned) * numel // owners.ids.size < _SPARE:
        return None
    return _by_length(owners, size)


@memoized
def _count_rows(owners: Owners, size: int) -> tuple[Ids, int, int]:
    """Each example's number of rows, and their total with and without padding."""
    counts = np.bincount(owners.ids[owners.ids >= 0], minlength=size)
    return counts, size * int(counts.max()), int(counts.sum())


@memoized
def _by_length(owners: Owners, size: int) -> tuple[list[Ids], list[Owners]]:
    counts, padded, owned = _count_rows(owners, size)
    levels = np.log2(counts.max() / np.maximum(counts, 1)).astype(int).clip(max=int(math.log2(padded / owned)))
    members = [np.flatnonzero((levels == level) & (counts > 0)) for level in np.unique(levels[counts > 0])]
    return members, [among(owners, own) for own in members]


def among(owners: Owners, members: Ids) -> Owners:
    """The owners with these examples numbered from zero, and the others left out."""
    return Owners(np.where(np.isin(owners.ids, members), np.searchsorted(members, owners.ids), NOBODY))


@memoized
def row_owners(owners: Owners, dims: tuple[int, ...]) -> Owners | None:
    """The owners along `dims` alone, in that order, or `None` if they change along another dimension."""
    sizes = [owners.ids.shape[dim] for dim in dims]
    if np.prod(sizes, dtype=int) != owners.ids.size:
        return None
    return Owners(np.moveaxis(owners.ids, dims, range(len(dims))).reshape(sizes))
