"""Each sample's latest sketches, and the search among them for near copies and for similar samples."""

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward.sketches import FEATURES, INPUTS
from lightning_pergrad.base.aliases import Array
from lightning_pergrad.samples.copies import find_copies

#: Only the samples that were seen first are sketched. They take 256 bytes each, and 132 more under augmentation.
LIMIT = 1 << 20
_CHUNK, _HALF_MAX = 1 << 13, float(np.finfo(np.float16).max)


class SlotRows:
    """A row for each slot below `LIMIT`, which is zeros until it is written. Room is made only then."""

    def __init__(self, width: int, dtype: type) -> None:
        self._values: Array = np.zeros((0, width), dtype)

    def read(self, count: int) -> Array:
        """The first `count` rows."""
        if not len(self._values):
            return np.broadcast_to(np.zeros((), self._values.dtype), (count, self._values.shape[1]))
        return self._with_room(count)[:count]

    def at(self, slots: Array) -> Array:
        rows, is_inside = np.zeros((len(slots), self._values.shape[1]), self._values.dtype), slots < len(self._values)
        rows[is_inside] = self._values[slots[is_inside]]
        return rows

    def write(self, slots: Array, rows: Array) -> None:
        if len(slots):
            self._with_room(int(slots.max()) + 1)[slots] = rows

    def _with_room(self, count: int) -> Array:
        """Sizes are a factor of four apart, so that the old and the new together take little more than the new."""
        if count > len(self._values):
            size = next(size for shift in range(10, -1, -2) if (size := LIMIT >> shift) >= count)
            old, self._values = self._values, np.zeros((size, self._values.shape[1]), self._values.dtype)
            self._values[: len(old)] = old
        return self._values

    def keep(self, slots: Array) -> None:
        """These slots, in rising order, become the first."""
        slots = slots[slots < len(self._values)]
        for start in range(0, len(slots), _CHUNK):
            moved = slots[start : start + _CHUNK]
            self._values[start : start + len(moved)] = self._values[moved]
        self._values[len(slots) :] = 0


class Neighbours:
    """Zeros stand for a sketch that is missing."""

    def __init__(self) -> None:
        self._inputs, self._keys = SlotRows(INPUTS, np.float32), SlotRows(1, np.float32)
        self._features = SlotRows(FEATURES, np.float16)
        #: The sum of the sketches of a sample's augmented views, and then their number.
        self._views = SlotRows(INPUTS + 1, np.float32)
        self._count = 0

    def put(self, slots: Array, inputs: Array, keys: Array, views: Array, features: Array) -> None:
        """A sketch that is not finite leaves the one before in place."""
        has_input, has_key, has_view, has_features = (
            np.isfinite(np.einsum("ij->i", each)) & (slots < LIMIT) for each in (inputs, keys[:, None], views, features)
        )
        self._count = max(self._count, int(slots[has_input | has_view | has_features].max(initial=-1)) + 1)
        self._inputs.write(slots[has_input], inputs[has_input])
        self._keys.write(slots[has_key], keys[has_key, None])
        counted = np.column_stack([views[has_view], np.ones(has_view.sum())])
        self._views.write(slots[has_view], self._views.at(slots[has_view]) + counted)
        # NumPy is slow to round to half precision.
        halves = torch.from_numpy(features[has_features]).clamp_(-_HALF_MAX, _HALF_MAX).half()
        self._features.write(slots[has_features], halves.numpy())

    def keep(self, slots: Array) -> None:
        """These slots, in rising order, become the first."""
        for rows in (self._inputs, self._keys, self._views, self._features):
            rows.keep(slots)
        self._count = int(np.count_nonzero(slots < self._count))

    def searchable(self) -> Array:
        """The slots whose inputs have a sketch."""
        return np.flatnonzero(self._inputs.read(self._count).any(1))

    def copies(self) -> Array:
        """For each slot that of a near copy, or -1."""
        copies = np.full(self._count, -1, np.int32)

        def compare(slots: Array, sketches: Array) -> None:
            found = find_copies(sketches, self._keys.at(slots)[:, 0].astype(float))
            copies[slots[found >= 0]] = slots[found[found >= 0]]

        views = self._views.read(self._count)
        viewed, searchable = np.flatnonzero(views[:, -1]), self.searchable()
        compare(viewed, views[viewed, :-1] / views[viewed, -1:])
        compare(searchable, self._inputs.read(self._count)[searchable])
        return copies

    def similar(self, slots: Array, count: int) -> list[list[tuple[int, float]]]:
        """For each slot, its nearest and their distances. Both sketches count alike, and a random pair is 1 apart."""
        if not len(slots):
            return []
        tables = [self._inputs.read(self._count), self._features.read(self._count)]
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
