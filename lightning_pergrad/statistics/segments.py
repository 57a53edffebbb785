"""Sums over consecutive runs of rows, so that a statistic is computed for all steps at once."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from lightning_pergrad.base.aliases import Array


class Segments:
    """Runs of these `sizes`, none of them empty, such as the examples of each step."""

    def __init__(self, sizes: Sequence[int] | Array) -> None:
        self.sizes: Array = np.asarray(sizes, int)
        self.starts: Array = self.sizes.cumsum() - self.sizes

    @functools.cached_property
    def slices(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise([0, *self.sizes.cumsum().tolist()])))

    def containing(self, row: int) -> int:
        """The number of the run that has this row."""
        return int(self.starts.searchsorted(row, "right")) - 1

    def spread(self, values: Sequence[float] | Array) -> Array:
        """For each row, the value of its run."""
        return np.repeat(values, self.sizes, 0)

    def sum(self, values: Array) -> Array:
        return np.add.reduceat(values, self.starts, dtype=float)

    def max(self, values: Array) -> Array:
        return np.maximum.reduceat(values, self.starts)

    def range(self, values: Array) -> Array:
        """The largest less the smallest."""
        return np.asarray(self.max(values) + self.max(-values))

    def any(self, values: Array) -> Array:
        return np.logical_or.reduceat(values, self.starts)

    def all(self, values: Array) -> Array:
        return np.logical_and.reduceat(values, self.starts)
