"""Numbering samples in the order of their first visits, so that a table grows with their count, not their ids."""

from collections.abc import Sequence

import numpy as np

from lightning_pergrad.base.aliases import Array, SampleId


def grown(values: Array, needed: int, fill: float) -> Array:
    """`values`, or a copy with room for `needed` rows. Large ones get little to spare."""
    if needed <= len(values):
        return values
    larger = np.full(needed + max(min(needed, 1 << 16), needed // 32), fill, values.dtype)
    larger[: len(values)] = values
    return larger


def as_array(ids: Sequence[SampleId]) -> Array:
    return np.array(ids, np.int64 if all(isinstance(key, int) for key in ids) else object)


class SampleIndex:
    """Gives each id a slot. Integers are searched in a sorted array, and once there is text all go in a dictionary."""

    def __init__(self) -> None:
        #: The id of each slot, with room for more.
        self._ids: Array = np.empty(0, np.int32)
        self._sorted: Array = np.empty(0, np.int32)
        self._sorted_slots: Array = np.empty(0, np.int32)
        self._slot_of: dict[SampleId, int] = {}

    def __len__(self) -> int:
        return len(self._slot_of) + len(self._sorted)

    @property
    def has_text(self) -> bool:
        return bool(self._ids.dtype == object)

    @property
    def ids(self) -> Array:
        """By slot."""
        return self._ids[: len(self)]

    def find(self, ids: Array) -> Array:
        """The slots of these ids, or -1."""
        if self.has_text:
            return np.array([self._slot_of.get(key, -1) for key in ids.tolist()], int)
        if ids.dtype == object:
            is_number = np.array([isinstance(key, int) for key in ids], bool)
            return np.where(is_number, self.find(np.where(is_number, ids, 0).astype(np.int64)), -1)
        if not len(self):
            return np.full(len(ids), -1)
        places = self._sorted.searchsorted(ids.astype(self._sorted.dtype)).clip(max=len(self) - 1)
        return np.where(self._sorted[places] == ids, self._sorted_slots[places], -1)

    def take(self, ids: Array) -> Array:
        """The slots of these ids, which are new for those that had none."""
        slots = self.find(ids)
        if (slots >= 0).all():
            return slots
        new = as_array(list(dict.fromkeys(ids[slots < 0].tolist())))
        self._widen_for(new)
        start, stop = len(self), len(self) + len(new)
        self._ids = grown(self._ids, stop, 0)
        self._ids[start:stop] = new
        if self.has_text:
            self._slot_of.update(zip(new.tolist(), range(start, stop), strict=True))
        else:
            order = new.argsort()
            places = self._sorted.searchsorted(new[order].astype(self._sorted.dtype))
            self._sorted = np.insert(self._sorted, places, new[order])
            self._sorted_slots = np.insert(self._sorted_slots, places, start + order)
        return self.find(ids)

    def _widen_for(self, ids: Array) -> None:
        if ids.dtype == object and not self.has_text:
            self._slot_of = dict(zip(self.ids.tolist(), range(len(self)), strict=True))
            self._ids, self._sorted = self._ids.astype(object), np.empty(0, int)
        elif self._ids.dtype == np.int32 and (ids.astype(np.int32) != ids).any():
            self._ids, self._sorted = self._ids.astype(np.int64), self._sorted.astype(np.int64)
