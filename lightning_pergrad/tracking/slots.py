"""Numbering samples in the order of their first visits, so that a table grows with their count, not their ids."""

from collections.abc import Sequence

import numpy as np

from lightning_pergrad.tracking.host_stats import Array, SampleId

#: Ids from zero up to this are looked up in pages, a step's at a time. Others go through a dictionary.
_DIRECT, _PAGE = 1 << 24, 1 << 10


def grown(values: Array, needed: int, fill: float) -> Array:
    """`values`, or a copy with room for `needed` rows. Large ones get little to spare."""
    if needed <= len(values):
        return values
    larger = np.full(needed + max(min(needed, 1 << 16), needed // 32), fill, values.dtype)
    larger[: len(values)] = values
    return larger


def as_array(ids: Sequence[SampleId]) -> Array:
    return np.array(ids, np.int64 if all(isinstance(key, int) for key in ids) else object)


class Slots:
    def __init__(self) -> None:
        self.count = 0
        #: Where each page begins in `_pages`. Those that no id has needed share the first, which stays empty.
        self._starts: Array = np.zeros(_DIRECT // _PAGE, np.int32)
        self._pages: Array = np.full(_PAGE, -1, np.int32)
        self._filled = _PAGE
        self._keyed: dict[SampleId, int] = {}
        #: The ids in that dictionary.
        self.keys: list[SampleId] = []
        #: For each slot its id, or `~i` for the `i`-th key.
        self.codes: Array = np.empty(0, np.int32)

    def find(self, ids: Array) -> Array:
        """The slots of these ids, or -1."""
        direct, slots = _is_direct(ids), np.empty(len(ids), np.intp)
        slots[direct] = self._pages[self._places(ids[direct])]
        slots[~direct] = [self._keyed.get(key, -1) for key in ids[~direct].tolist()]
        return slots

    def take(self, ids: Array) -> Array:
        """The slots of these ids, which are new for those that had none."""
        if (slots := self.find(ids)).min(initial=0) >= 0:
            return slots
        new = ids[slots < 0]
        direct = _is_direct(new)
        numbers, keys = np.unique(new[direct].astype(np.int64)), list(dict.fromkeys(new[~direct].tolist()))
        pages = np.unique(numbers // _PAGE)
        pages = pages[self._starts[pages] == 0]
        self._starts[pages] = self._filled + _PAGE * np.arange(len(pages))
        self._filled += _PAGE * len(pages)
        self._pages = grown(self._pages, self._filled, -1)

        start, middle, self.count = self.count, self.count + len(numbers), self.count + len(numbers) + len(keys)
        self._pages[self._places(numbers)] = np.arange(start, middle)
        self._keyed.update(zip(keys, range(middle, self.count), strict=True))
        self.codes = grown(self.codes, self.count, 0)
        self.codes[start : self.count] = np.append(numbers, ~(len(self.keys) + np.arange(len(keys))))
        self.keys += keys
        return self.find(ids)

    def ids(self, slots: Array) -> list[SampleId]:
        return [code if code >= 0 else self.keys[~code] for code in self.codes[slots].tolist()]

    def _places(self, ids: Array) -> Array:
        pages, places = np.divmod(ids.astype(np.int64, copy=False), _PAGE)
        return np.asarray(self._starts[pages] + places)


def _is_direct(ids: Array) -> Array:
    if ids.dtype == object:
        return np.array([isinstance(key, int) and 0 <= key < _DIRECT for key in ids.tolist()], bool)
    return (ids >= 0) & (ids < _DIRECT)
