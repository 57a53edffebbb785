"""Inputs that are plain numbers: a series, or a row of a table."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from torch import Tensor

from lightning_pergrad.base.aliases import Array

_ROWS, _SHOWN, _CHANNELS, _POINTS = 512, 12, 4, 256


class Columns:
    """What is usual in a field that has a vector for each example, from the first rows of the run."""

    def __init__(self) -> None:
        self._rows: Array | None = None
        self.form: Literal["row", "series", "image"] | None = None
        self._median = self._spread = np.empty(0)

    @property
    def is_full(self) -> bool:
        return self._rows is not None and len(self._rows) >= _ROWS

    def add(self, rows: Tensor) -> None:
        new = rows[:_ROWS].float().numpy(force=True).reshape(min(len(rows), _ROWS), -1)
        new = new[np.isfinite(new).all(1)]
        is_alike = self._rows is not None and self._rows.shape[1] == new.shape[1]
        self._rows, self.form = np.concatenate([self._rows, new]) if is_alike else new, None

    def fitted(self, width: int) -> bool:
        """Whether enough rows of this width are known."""
        if (rows := self._rows) is None or len(rows) < 8 or rows.shape[1] != width:
            return False
        if self.form is None:
            low, self._median, high = np.quantile(rows, [0.1, 0.5, 0.9], axis=0)
            self._spread = np.where(high > low, (high - low) / 2.563, rows.std(0))
            self.form = _form(np.clip(self.deviations(rows), -3, 3))
        return True

    def usual_range(self) -> list[float | None]:
        """Between which values nine in ten lie."""
        assert self._rows is not None
        return [_plain(value) for value in np.quantile(self._rows, [0.05, 0.95]).tolist()]

    def deviations(self, values: Array) -> Array:
        """From each column's median. In a column that never varied, any other value counts as 99."""
        with np.errstate(all="ignore"):
            offsets = values - self._median
            return np.where(self._spread > 0, offsets / self._spread, 99 * np.sign(offsets))


def _form(scores: Array) -> Literal["row", "series", "image"]:
    """Neighbours move together in a series, and in a flattened image so do those one line apart."""
    scores, side = scores - scores.mean(0), math.isqrt(width := scores.shape[1])

    def correlation(lag: int) -> float:
        return float((scores[:, lag:] * scores[:, :-lag]).mean() / (np.square(scores).mean() + 1e-12))

    if (
        side >= 8
        and side**2 == width
        and correlation(side) > max(0.25, correlation(side // 2) + 0.1, correlation(side - 2))
    ):
        return "image" if correlation(1) > 0.1 else "row"
    return "series" if width >= 12 and _is_smooth(scores) else "row"


def _is_smooth(scores: Array) -> bool:
    """Whether nearly every column is closer to the next than to the others. In a table, only some are."""
    steps = np.square(np.diff(scores)).mean(0)
    between_any_two = 2 * scores.var(1).mean()
    return bool(np.quantile(steps, 0.9) < 0.75 * between_any_two)


def row(fields: Sequence[tuple[str, Tensor, Columns | None]]) -> tuple[str, list[list[Any]]]:
    """The most extreme values of these named vectors, as text and in their stored form."""
    cells: list[tuple[float, str, float, float]] = []
    for name, tensor, columns in fields:
        values = tensor.double().numpy().reshape(-1)
        scores = columns.deviations(values) if columns and columns.fitted(len(values)) else values * np.nan
        sizes = np.where(np.isfinite(values), np.nan_to_num(np.abs(scores)), np.inf)
        for at in np.lexsort((-np.abs(values), -sizes))[:_SHOWN].tolist():
            cells.append((sizes[at], f"{name}[{at}]" if tensor.ndim else name, values[at], scores[at]))
    cells = sorted(cells, key=lambda cell: -cell[0])[:_SHOWN]
    words = (
        f"{name}={_number(value)}" + (f" ({z:+.0f} sd)" if 3 <= abs(z) < np.inf else "") for _, name, value, z in cells
    )
    return ", ".join(words), [[name, _plain(value), _plain(z)] for _, name, value, z in cells]


def is_series(tensor: Tensor) -> bool:
    """Whether a matrix is a few channels over time, and not an image."""
    short, long = sorted(tensor.shape) if tensor.ndim == 2 else (0, 0)
    return 0 < short <= 3 or (0 < short <= 32 and long >= 4 * short)


def lines(tensor: Tensor, like: Tensor) -> list[list[float | None]]:
    """The first channels, with time along the axis where `like` is longer. Thinning them out keeps their spikes."""
    values = tensor.double().numpy()
    values = values[None] if values.ndim == 1 else values.T if like.shape[0] > like.shape[-1] else values
    drawn = []
    for line in values[:_CHANNELS]:
        step = -(-len(line) // _POINTS)
        runs = np.pad(line, (0, -len(line) % step), "edge").reshape(-1, step)
        with np.errstate(all="ignore"):
            farthest = np.abs(runs - np.median(np.nan_to_num(line))).argmax(1)
        drawn.append([_plain(value) for value in runs[np.arange(len(runs)), farthest].tolist()])
    return drawn


def _number(value: float) -> str:
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.4g}"


def _plain(value: float) -> float | None:
    return float(_number(value)) if math.isfinite(value) else None
