"""A score for each sample over the whole run, in bounded host memory."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from lightning_pergrad.tracking.host_stats import Array, HostStats, SampleId

#: A row has these sums over a sample's visits, in single precision.
_VISITS, _FLAGS, _ERROR, _NORM, _LEVEL, _ROUGHNESS = range(6)
_WIDTH = 6
#: Ids from zero up to this index arrays directly, in pages, so that growing never copies more than one.
_DIRECT, _PAGE = 15_000_000, 1_000_000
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
    """The score is the relative error, raised by oddness: a wrong label has the first, and a corrupt input both."""

    def __init__(self) -> None:
        self._pages: dict[int, Array] = {}
        self._keyed: Array = np.zeros((0, _WIDTH), np.float32)
        self._slots: dict[SampleId, int] = {}

    def __len__(self) -> int:
        """The number of rows, some of which may be unvisited."""
        return sum(map(len, self._pages.values())) + len(self._slots)

    def add(self, stats: HostStats, errors: Array, levels: Array, flagged: list[int]) -> None:
        """Count a visit to each of a step's samples."""
        if stats.ids is None or stats.overflow:
            return
        rows = np.zeros((len(errors), _WIDTH), np.float32)
        rows[:, _VISITS], rows[flagged, _FLAGS] = 1, 1
        sound = np.isfinite(stats.norms) & np.isfinite(errors)
        with np.errstate(over="ignore"):
            rows[:, _ERROR] = np.where(sound, np.minimum(errors, _SPOILED), _SPOILED)
            rows[:, _NORM], rows[:, _LEVEL], rows[:, _ROUGHNESS] = stats.norms, levels, stats.roughness
        counted = sound | (rows[:, _FLAGS] > 0)
        ids, rows = stats.ids[counted], rows[counted]
        direct = np.zeros(len(ids), bool) if ids.dtype == object else (ids >= 0) & (ids < _DIRECT)
        if direct.any():
            self._add_direct(ids[direct], rows[direct])
        if not direct.all():
            self._add_keyed(ids[~direct].tolist(), rows[~direct])

    def _add_direct(self, ids: Array, rows: Array) -> None:
        pages, places = np.divmod(ids, _PAGE)
        for number in np.flatnonzero(np.bincount(pages)).tolist():
            own = pages == number
            page = self._pages[number] = _grown(self._pages.get(number), int(places[own].max()) + 1, _PAGE)
            _add_rows(page, places[own], rows[own])

    def _add_keyed(self, ids: list[SampleId], rows: Array) -> None:
        if len(self._slots) >= _KEYED:
            kept = np.argsort(-_score(self._keyed[: len(self._slots)], self._scales()))[: _KEYED // 2]
            known = list(self._slots)
            self._slots = {known[old]: new for new, old in enumerate(kept.tolist())}
            self._keyed = self._keyed[kept]
        slots = [self._slots.setdefault(key, len(self._slots)) for key in ids]
        self._keyed = _grown(self._keyed, len(self._slots), _KEYED)
        _add_rows(self._keyed, np.array(slots), rows)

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
        places, rows, keys = places[order], np.empty((len(places), _WIDTH), np.float32), list(self._slots)
        for start, chunk in self._chunks():
            inside = (start <= places) & (places < start + len(chunk))
            rows[inside] = chunk[places[inside] - start]
        ids: list[SampleId] = [place if place < _DIRECT else keys[place - _DIRECT] for place in places.tolist()]
        visits, flags = rows[:, _VISITS], rows[:, _FLAGS]
        errors, norms = rows[:, _ERROR] / visits, rows[:, _NORM] / visits
        return Ranking(ids, scores[order], errors, _oddness(rows, scales), norms, visits.astype(int), flags.astype(int))

    def _chunks(self) -> Iterator[tuple[int, Array]]:
        """Every row, in runs, each with the place of its first. Keyed rows are placed after all direct ones."""
        for number, page in self._pages.items():
            for start in range(0, len(page), _CHUNK):
                yield number * _PAGE + start, page[start : start + _CHUNK]
        yield _DIRECT, self._keyed[: len(self._slots)]

    def _scales(self) -> Array:
        """For both descriptions of an input, the 10th, 50th and 90th percentile over a part of the samples."""
        stride = 1 + len(self) // _CHUNK
        rows = np.concatenate([rows[np.flatnonzero(rows[:, _VISITS])[::stride]] for _, rows in self._chunks()])
        columns = (values[np.isfinite(values)] for values in _inputs(rows).T)
        return np.array([np.quantile(x, [0.1, 0.5, 0.9]) if len(x) else [np.nan] * 3 for x in columns]).T

    def state(self) -> dict[str, Any]:
        visited = {number: np.flatnonzero(page[:, _VISITS]) for number, page in sorted(self._pages.items())}
        indices = np.concatenate([[], *(number * _PAGE + places for number, places in visited.items())])
        rows = np.concatenate([self._keyed[:0], *(self._pages[number][places] for number, places in visited.items())])
        return {
            "indices": torch.from_numpy(indices.astype(np.int32)),
            "indexed": torch.from_numpy(rows),
            "keys": list(self._slots),
            "keyed": torch.tensor(self._keyed[: len(self._slots)]),
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "SampleTable":
        table = cls()
        for ids, rows in zip(state["indices"].split(_CHUNK), state["indexed"].split(_CHUNK), strict=True):
            table._add_direct(ids.numpy(force=True), rows.numpy(force=True))
        table._slots = {key: slot for slot, key in enumerate(state["keys"])}
        table._keyed = state["keyed"].numpy(force=True).copy()
        return table


def _grown(rows: Array | None, needed: int, limit: int) -> Array:
    rows = np.zeros((0, _WIDTH), np.float32) if rows is None else rows
    missing = max(needed, min(limit, 2 * len(rows))) - len(rows)
    return np.pad(rows, ((0, missing), (0, 0))) if needed > len(rows) else rows


def _add_rows(table: Array, places: Array, rows: Array) -> None:
    """NumPy's fast path for repeated indices takes only flat arrays."""
    np.add.at(table.reshape(-1), (places[:, None] * _WIDTH + np.arange(_WIDTH)).ravel(), rows.ravel())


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
    errors, excess = rows[:, _ERROR] / rows[:, _VISITS], np.maximum(_oddness(rows, scales) - _ODD, 0)
    # A passage of one repeated token is odd and yet easy, so a small error must not cancel its oddness.
    return np.asarray(errors + excess * np.maximum(errors, 1), np.float32)
