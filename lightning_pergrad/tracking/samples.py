"""A score for each sample over the whole run, in bounded host memory."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from lightning_pergrad.tracking.reading import Array, Reading, SampleId

#: A row has these sums over a sample's visits, in single precision.
_VISITS, _FLAGS, _ERROR, _NORM, _LEVEL, _ROUGHNESS = range(6)
_WIDTH = 6
#: Ids from zero up to this index an array directly.
_DIRECT = 16_000_000
#: Other ids go through a dictionary, which drops its lower half by score when it holds this many.
_KEYED = 200_000
_CHUNK = 1 << 18
#: An input is odd once it is this many deviations from the median. Below that, oddness leaves the score alone.
_ODD = 3.0
#: What a gradient that is not finite counts as, in multiples of the usual error.
_SPOILED = 1000.0


@dataclass(frozen=True)
class Ranking:
    """Samples, most suspect first."""

    ids: list[SampleId]
    scores: Array
    #: The mean loss, as a multiple of the usual one at the time.
    errors: Array
    oddness: Array
    norms: Array
    visits: Array
    flags: Array

    def top(self, count: int) -> "Ranking":
        return Ranking(*(getattr(self, field.name)[:count] for field in fields(self)))

    @property
    def causes(self) -> list[str]:
        """What looks at fault, if the sample is wrong at all."""
        return ["input" if odd else "label" for odd in (self.oddness > _ODD).tolist()]


class SampleTable:
    """`score = relative error × (1 + excess oddness)`: a wrong label has the first, and a corrupt input the second."""

    def __init__(self) -> None:
        self._direct: Array = np.zeros((0, _WIDTH), np.float32)
        self._keyed: Array = np.zeros((0, _WIDTH), np.float32)
        self._slots: dict[SampleId, int] = {}

    def __len__(self) -> int:
        """The number of rows, some of which may be unvisited."""
        return len(self._direct) + len(self._slots)

    def add(self, reading: Reading, errors: Array, flagged: list[int]) -> None:
        """Count a visit to each of a step's samples."""
        if reading.ids is None or reading.overflow:
            return
        rows = np.zeros((len(errors), _WIDTH), np.float32)
        rows[:, _VISITS], rows[flagged, _FLAGS] = 1, 1
        sound = np.isfinite(reading.norms) & np.isfinite(errors)
        with np.errstate(over="ignore"):
            rows[:, _ERROR] = np.where(sound, np.minimum(errors, _SPOILED), _SPOILED)
            rows[:, _NORM], rows[:, _LEVEL], rows[:, _ROUGHNESS] = reading.norms, reading.levels, reading.roughness
        counted = sound | (rows[:, _FLAGS] > 0)
        ids, rows = reading.ids[counted], rows[counted]
        direct = np.zeros(len(ids), bool) if ids.dtype == object else (ids >= 0) & (ids < _DIRECT)
        if direct.any():
            _grow(self._direct, int(ids[direct].max()) + 1, _DIRECT)
            np.add.at(self._direct, ids[direct], rows[direct])
        if not direct.all():
            self._add_keyed(ids[~direct].tolist(), rows[~direct])

    def _add_keyed(self, ids: list[SampleId], rows: Array) -> None:
        if len(self._slots) >= _KEYED:
            kept = np.argsort(-_score(self._keyed[: len(self._slots)], self._scales()))[: _KEYED // 2]
            known = list(self._slots)
            self._slots = {known[old]: new for new, old in enumerate(kept.tolist())}
            self._keyed = self._keyed[kept]
        slots = [self._slots.setdefault(key, len(self._slots)) for key in ids]
        _grow(self._keyed, len(self._slots), _KEYED)
        np.add.at(self._keyed, slots, rows)

    def rank(self, count: int) -> Ranking:
        """The `count` most suspect samples."""
        scales, places, scores = self._scales(), np.empty(0, int), np.empty(0, np.float32)
        for start, rows in self._chunks():
            visited = np.flatnonzero(rows[:, _VISITS])
            places, scores = np.append(places, start + visited), np.append(scores, _score(rows[visited], scales))
            if len(scores) > count:
                best = np.argpartition(-scores, count)[:count]
                places, scores = places[best], scores[best]
        order = np.lexsort((places, -scores))
        places, split, keys = places[order], len(self._direct), list(self._slots)
        rows = np.empty((len(places), _WIDTH), np.float32)
        rows[places < split] = self._direct[places[places < split]]
        rows[places >= split] = self._keyed[places[places >= split] - split]
        ids: list[SampleId] = [place if place < split else keys[place - split] for place in places.tolist()]
        visits, flags = rows[:, _VISITS], rows[:, _FLAGS]
        errors, norms = rows[:, _ERROR] / visits, rows[:, _NORM] / visits
        return Ranking(ids, scores[order], errors, _oddness(rows, scales), norms, visits.astype(int), flags.astype(int))

    def _chunks(self) -> Iterator[tuple[int, Array]]:
        for start in range(0, len(self._direct), _CHUNK):
            yield start, self._direct[start : start + _CHUNK]
        yield len(self._direct), self._keyed[: len(self._slots)]

    def _scales(self) -> Array:
        """For both descriptions of an input, the 10th, 50th and 90th percentile over a part of the samples."""
        stride = 1 + len(self) // _CHUNK
        rows = np.concatenate([rows[rows[:, _VISITS] > 0][::stride] for _, rows in self._chunks()])
        columns = (values[np.isfinite(values)] for values in _inputs(rows).T)
        return np.array([np.quantile(x, [0.1, 0.5, 0.9]) if len(x) else [np.nan] * 3 for x in columns]).T

    def state(self) -> dict[str, Any]:
        visited = np.flatnonzero(self._direct[:, _VISITS]).astype(np.int32)
        return {
            "indices": torch.from_numpy(visited),
            "indexed": torch.from_numpy(self._direct[visited]),
            "keys": list(self._slots),
            "keyed": torch.tensor(self._keyed[: len(self._slots)]),
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "SampleTable":
        table, indices = cls(), state["indices"].numpy(force=True)
        _grow(table._direct, int(indices.max(initial=-1)) + 1, _DIRECT)
        table._direct[indices] = state["indexed"].numpy(force=True)
        table._slots = {key: slot for slot, key in enumerate(state["keys"])}
        table._keyed = state["keyed"].numpy(force=True).copy()
        return table


def _grow(rows: Array, needed: int, limit: int) -> None:
    """In place, so that the old and the new array never exist side by side."""
    if needed > len(rows):
        rows.resize((max(needed, min(limit, len(rows) * 9 // 8)), _WIDTH), refcheck=False)


def _inputs(rows: Array) -> Array:
    return rows[:, _LEVEL:] / rows[:, _VISITS, None]


def _oddness(rows: Array, scales: Array) -> Array:
    """The larger of the two robust z-scores. Each side of the median has its own deviation, as inputs are skewed."""
    (low, median, high), inputs = scales, _inputs(rows)
    # Normalised inputs agree to rounding, and a deviation of that size would make noise of the score.
    deviations = np.maximum(np.where(inputs > median, high - median, median - low) / 1.28, 0.01 * np.abs(median))
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = np.minimum(np.abs(inputs - median) / deviations, _SPOILED)
    return np.asarray(np.fmax(0, np.fmax(scores[:, 0], scores[:, 1])))


def _score(rows: Array, scales: Array) -> Array:
    excess = np.maximum(_oddness(rows, scales) - _ODD, 0)
    return np.asarray(rows[:, _ERROR] / rows[:, _VISITS] * (1 + excess), np.float32)
