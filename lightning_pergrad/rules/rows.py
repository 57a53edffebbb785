"""Sorting the rows of a tensor by the example that owns them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.ownership.owners import Ids, Owners, memoized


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


def on_device(array: Ids, device: torch.device) -> Tensor:
    """A host array as a tensor, without waiting for the device."""
    return torch.from_numpy(np.array(array)).to(device, non_blocking=True)


@memoized
def sort_rows(owners: Owners, shape: tuple[int, ...], size: int) -> Striped | Ragged:
    """How to arrange rows of `shape` by example. `owners` has one dimension for each of the rows'."""
    ids = np.broadcast_to(owners.ids, shape).ravel()
    inner = int(np.argmax(ids != ids[0])) if ids.size else 0
    if inner and ids.size % (size * inner) == 0 and (ids.reshape(-1, size, inner) == np.arange(size)[:, None]).all():
        return Striped(ids.size // (size * inner), size, inner)
    return Ragged(ids, size)


@memoized
def row_owners(owners: Owners, dims: tuple[int, ...]) -> Owners | None:
    """The owners along `dims` alone, in that order, or `None` if they change along another dimension."""
    sizes = [owners.ids.shape[dim] for dim in dims]
    if np.prod(sizes, dtype=int) != owners.ids.size:
        return None
    return Owners(np.moveaxis(owners.ids, dims, range(len(dims))).reshape(sizes))
