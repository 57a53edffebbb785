"""Each sample's latest sketches, and the search among them for near copies and for similar samples."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_pergrad.backward.sketches import FEATURES, INPUTS
from lightning_pergrad.base.aliases import Array

#: Only the samples that were seen first are sketched. They take 256 bytes each.
LIMIT = 1 << 20
#: Copies are sought within the leaves of this many random trees. A pair that one tree parts, another keeps together.
_TREES, _LEAF = 4, 512
#: A copy is at most this share as far as the `_REFERENCE`-th neighbour.
_NEAR, _REFERENCE = 0.5, 8
#: Sketches of equal inputs differ by less than this share of their length.
_ROUNDING = 2e-6
_CHUNK, _HALF_MAX = 1 << 13, float(np.finfo(np.float16).max)


class Neighbours:
    """Rows are slots. Zeros stand for a sketch that is missing."""

    def __init__(self) -> None:
        self._inputs: Array = np.zeros((0, INPUTS), np.float32)
        self._features: Array = np.zeros((0, FEATURES), np.float16)
        self._count = 0

    def put(self, slots: Array, inputs: Array, features: Array) -> None:
        """A sketch that is not finite leaves the one before in place."""
        has_input, has_features = (np.isfinite(np.einsum("ij->i", x)) & (slots < LIMIT) for x in (inputs, features))
        if has_input.any() or has_features.any():
            self._make_room(int(slots[has_input | has_features].max()) + 1)
            self._inputs[slots[has_input]] = inputs[has_input]
            # NumPy is slow to round to half precision.
            halves = torch.from_numpy(features[has_features]).clamp_(-_HALF_MAX, _HALF_MAX).half()
            self._features[slots[has_features]] = halves.numpy()

    def _make_room(self, count: int) -> None:
        """Sizes are a factor of four apart, so that the old and the new together stay under 300 MB."""
        self._count = max(self._count, count)
        if count > len(self._inputs):
            size = next(size for shift in range(10, -1, -2) if (size := LIMIT >> shift) >= count)
            self._inputs = _lengthened(self._inputs, size)
            self._features = _lengthened(self._features, size)

    def keep(self, slots: Array) -> None:
        """These slots, in rising order, become the first."""
        slots = slots[slots < self._count]
        for table in (self._inputs, self._features):
            for start in range(0, len(slots), _CHUNK):
                moved = slots[start : start + _CHUNK]
                table[start : start + len(moved)] = table[moved]
            table[len(slots) : self._count] = 0
        self._count = len(slots)

    def searchable(self) -> Array:
        """The slots whose inputs have a sketch."""
        return np.flatnonzero(self._inputs[: self._count].any(1))

    def copies(self) -> Array:
        """For each slot that of a near copy, or -1."""
        slots, copies = self.searchable(), np.full(self._count, -1, np.int32)
        if len(slots) < 2:
            return copies
        nearest, (first, middle, last) = self._search(slots)
        # A few values that most samples share, such as one-hot labels, are not what tells the samples apart.
        if len(slots) > _REFERENCE and not np.median(last) > 0:
            some = self._inputs[slots[:: 1 + len(slots) // _CHUNK]]
            if np.linalg.matrix_rank(some) < some.shape[1]:
                return copies
        near = first == 0
        if np.count_nonzero(last) > 2 * _REFERENCE:
            # In d dimensions, chance puts a neighbour within t of the k-th about k·tᵈ of the time, and the ratio of
            # any two neighbours' distances tells d (Facco et al. 2017). Chance may name about half a sample in all.
            halving = float(np.median(middle[last > 0] / last[last > 0]))
            share = min(_NEAR, halving ** np.log2(2 * _REFERENCE * len(slots)))
            # One of many copies has only copies for neighbours, so no neighbourhood counts as unusually small.
            # Two inputs that are both next to nothing, such as very short texts, are near without being alike.
            lengths = np.sqrt(np.einsum("ij,ij->i", self._inputs[: self._count], self._inputs[: self._count]))[slots]
            near |= first < np.minimum(share * np.maximum(last, np.quantile(last, 0.1)), lengths * 2 / 3)
        copies[nearest[near]] = slots[near]
        copies[slots[near]] = nearest[near]
        return copies

    def _search(self, slots: Array) -> tuple[Array, Array]:
        """Each one's nearest, and the distances to that, to the middle neighbour and to the reference."""
        nearest, distances = np.zeros(len(slots), np.int32), np.full((3, len(slots)), np.inf, np.float32)
        trees, random = _TREES if len(slots) > _LEAF else 1, np.random.default_rng(0)
        with tqdm(desc="pergrad: comparing samples", total=trees * len(slots), delay=2, unit_scale=True) as progress:
            for _ in range(trees):
                for leaf in self._leaves(slots, np.arange(len(slots), dtype=np.int32), random):
                    others, found = _nearest(self._inputs[slots[leaf]])
                    nearest[leaf] = np.where(found[0] < distances[0, leaf], slots[leaf[others]], nearest[leaf])
                    distances[:, leaf] = np.minimum(distances[:, leaf], found)
                    progress.update(len(leaf))
        return nearest, distances

    def _leaves(self, slots: Array, members: Array, random: np.random.Generator) -> Iterator[Array]:
        if len(members) <= _LEAF:
            yield members
            return
        direction = random.standard_normal(self._inputs.shape[1], np.float32)
        chunks = (slots[members[start : start + _CHUNK]] for start in range(0, len(members), _CHUNK))
        order = np.concatenate([self._inputs[chunk] @ direction for chunk in chunks]).argpartition(len(members) // 2)
        halves = np.array_split(members[order], 2)
        del order
        for half in halves:
            yield from self._leaves(slots, half, random)

    def similar(self, slots: Array, count: int) -> list[list[tuple[int, float]]]:
        """For each slot, its nearest and their distances. Both sketches count alike, and a random pair is 1 apart."""
        if not len(slots):
            return []
        tables = [table[: self._count] for table in (self._inputs, self._features)]
        known = np.flatnonzero(tables[0].any(1) | tables[1].any(1))
        asked = slots[np.isin(slots, known)]
        if not len(asked):
            return [[] for _ in slots]
        parts = [table[known[:: 1 + len(known) // _CHUNK]].astype(np.float32) for table in tables]
        scales = [
            (t, part.mean(0), part.var(0).sum()) for t, part in zip(tables, parts, strict=True) if part.std(0).any()
        ]

        def points(rows: Array) -> Tensor:
            scaled = [(table[rows] - mean) / np.sqrt(2 * len(scales) * spread) for table, mean, spread in scales]
            return torch.from_numpy(np.hstack([np.zeros((len(rows), 1)), *scaled], dtype=np.float32))

        queries, best = points(asked), torch.empty(len(asked), 0)
        places = torch.empty(len(asked), 0, dtype=torch.long, device="cpu")
        for rows in np.split(known, range(_CHUNK, len(known), _CHUNK)):
            found, at = torch.cdist(queries, points(rows)).topk(min(count + 1, len(rows)), largest=False)
            best, places = torch.cat([best.cpu(), found], 1), torch.cat([places, torch.from_numpy(rows)[at]], 1)
            best, at = best.topk(min(count + 1, best.shape[1]), largest=False)
            places = places.gather(1, at)
        lists = {
            slot: [pair for pair in zip(others, distances, strict=True) if pair[0] != slot][:count]
            for slot, others, distances in zip(asked.tolist(), places.tolist(), best.tolist(), strict=True)
        }
        return [lists.get(slot, []) for slot in slots.tolist()]


def _lengthened(table: Array, size: int) -> Array:
    longer = np.zeros((size, table.shape[1]), table.dtype)
    longer[: len(table)] = table
    return longer


def _nearest(points: Array) -> tuple[Array, Array]:
    """As `Neighbours._search`, among these points alone. Distances within rounding are zero."""
    centred, count = points - points.mean(0), min(_REFERENCE, len(points) - 1)
    centred /= np.abs(centred).max() or 1
    squares = centred @ (-2 * centred.T)
    squares += np.square(centred).sum(1)
    np.fill_diagonal(squares, np.inf)
    # These squares have few digits to spare, so they only choose the neighbours.
    nearest = squares.argmin(1)
    least = np.sort(np.partition(squares, count - 1)[:, :count])
    others = [nearest, *((squares == least[:, [k]]).argmax(1) for k in ((count - 1) // 2, count - 1))]
    distances = np.linalg.norm((points[others] - points).astype(float), axis=2)
    return nearest, np.where(distances > _ROUNDING * np.linalg.norm(points.astype(float), axis=1), distances, 0)
