"""The groups of a step's examples, from its entry in the ledger to the table of steps.

Each rank adds up its examples' sketches by group, so what travels does not grow with the batch.
"""

import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.statistics.entries import BatchEntry
from lightning_pergrad.statistics.group_names import Members

#: If more than this share of a step's examples repeat a sample, as the crops of a scan do, they are not independent.
_REPEATS = 0.25


class SketchSums(NamedTuple):
    """One rank's sketches at one step, added up for each of the groups in `names`."""

    names: Members
    sums: Array
    #: The number of sketches in each sum, and the sum of their squared norms.
    counts: Array
    squares: Array
    #: For each sketch: its row in the above, and a number between 0 and 1 that stands for its sample.
    rows: Array
    keys: Array
    shares_samples: bool


class GroupRow(NamedTuple):
    """One rank's side of a step. Without any groups, its `window` is -1."""

    window: int
    names: Members
    sketches: SketchSums | None


def dots(left: Array, right: Array) -> Array:
    """`left @ right.T`, by torch, since NumPy would wake a second pool of threads beside training's."""
    return (torch.from_numpy(left) @ torch.from_numpy(right).T).numpy()


def read_group_row(batches: Sequence[BatchEntry], scales: Sequence[float], uncovered: Collection[str]) -> GroupRow:
    """The row of micro-batches whose shares are `scales` times their gradients. This waits for the ledger's pages."""
    window = max([batch.notes.groups.window for batch in batches if batch.notes.groups], default=-1)
    if window < 0:
        return GroupRow(window, [None] * sum([batch.size for batch in batches]), None)
    names: Members = []
    sketched, sketches = [], []
    for batch, scale in zip(batches, scales, strict=True):
        names += (members := _members(batch))
        is_alike = batch.notes.groups is not None and batch.notes.groups.window == window
        if is_alike and "gradient_sketches" in batch.spans and not any(name in batch.names for name in uncovered):
            sketched.append((batch, members))
            sketches.append(batch.spans["gradient_sketches"].array() / np.float32(scale))
    return GroupRow(window, names, _added_up(sketched, np.concatenate(sketches)) if sketched else None)


def _members(batch: BatchEntry) -> Members:
    notes = batch.notes.groups
    if notes is None or not (notes.is_confirmed is None or notes.is_confirmed()):
        return [None] * batch.size
    return notes.names(batch.spans["groups"].array()) if callable(notes.names) else notes.names


def _added_up(sketched: Sequence[tuple[BatchEntry, Members]], sketches: Array) -> SketchSums:
    """A sketch that is not finite is left out."""
    numbers: dict[int | str | None, int] = {}
    rows = np.array([numbers.setdefault(name, len(numbers)) for _, names in sketched for name in names])
    keys = np.concatenate([_keys(batch) for batch, _ in sketched])
    shares_samples = any(batch.notes.shares_items for batch, _ in sketched)
    if all(batch.is_named for batch, _ in sketched):
        shares_samples |= len(set(keys.tolist())) < (1 - _REPEATS) * len(keys)
    squares = np.einsum("ij,ij->i", sketches, sketches)
    if not (is_finite := np.isfinite(squares)).all():
        sketches, squares, rows, keys = (values[is_finite] for values in (sketches, squares, rows, keys))
    sums = torch.zeros(len(numbers), sketches.shape[1]).index_add_(
        0, torch.from_numpy(rows), torch.from_numpy(sketches)
    )
    counts, squares = (np.bincount(rows, weights, len(numbers)) for weights in (None, squares))
    return SketchSums(list(numbers), sums.numpy(), counts, squares, rows, keys, shares_samples)


def _keys(batch: BatchEntry) -> Array:
    """A hash of each example's id. Without ids, one of its values, or at worst of its gradient."""
    if isinstance(batch.notes.ids, list):
        numbers = np.array([zlib.crc32(text.encode(errors="surrogatepass")) for text in batch.notes.ids])
    elif "ids" in batch.spans:
        numbers = batch.spans["ids"].array()
    else:
        values = batch.spans.get("checksums", batch.spans["gradient_sketches"]).array()
        numbers = values.reshape(batch.size, -1)[:, 0].astype(float).view(np.int64)
    mixed = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # As in SplitMix64.
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(factor)
    return np.asarray((mixed >> np.uint64(24)) / 2.0**40)
