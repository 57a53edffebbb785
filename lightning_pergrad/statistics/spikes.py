"""Keeping a few extreme steps from deciding a running mean, and noting how much of the noise they are."""

import numpy as np

from lightning_pergrad.base.aliases import Array

#: A spike is this many times what nine in ten of the `_RECENT` steps stay under, without spikes and outliers.
_MULTIPLE, _RECENT, _FEWEST = 10.0, 256, 8
#: What half of this many steps reach is no spike: training has moved, or outliers are everywhere.
_LATEST = 64
_REMEMBERED = 1024
#: The columns of `steps`: the size, its part that is in no outlier or spike, and the size if the step is in the mean.
_SIZE, _ORDINARY, _IN_MEAN = range(3)


class SpikeFilter:
    """A step's size is its examples' mean squared norm."""

    def __init__(self, steps: Array | None = None) -> None:
        #: A row for each recent step. A spike has NaN for `_IN_MEAN`.
        self.steps: Array = np.empty((0, 3)) if steps is None else steps
        self._usual = np.inf

    def admits(self, size: float, without_outliers: float) -> bool:
        """Take in a step, and say whether it belongs in the running mean."""
        self.steps = np.concatenate([self.steps[1 - _REMEMBERED :], [(size, without_outliers, size)]])
        usual = max(_quantile(self.steps[-_RECENT:, _ORDINARY], 0.9), _quantile(self.steps[-_LATEST:, _SIZE], 0.5))
        self._usual = usual if len(self.steps) >= _FEWEST and usual > 0 else np.inf
        if is_spike := size > _MULTIPLE * self._usual:
            self._mark(-1)
        return not is_spike

    def starts_over(self) -> bool:
        """Whether a step in the mean dwarfs the recent ones, as an early or a long spike does. If so, it is emptied."""
        dwarfing = np.flatnonzero(self.steps[:, _IN_MEAN] > _MULTIPLE**2 * self._usual)
        if len(dwarfing) and len(self.steps) == _FEWEST:  # It came before there was anything to compare it with.
            self._mark(dwarfing)
        if len(dwarfing):
            self.steps[:, _IN_MEAN] *= 0
        return len(dwarfing) > 0

    def _mark(self, rows: int | Array) -> None:
        self.steps[rows, _ORDINARY] = np.minimum(self.steps[rows, _ORDINARY], self._usual)
        self.steps[rows, _IN_MEAN] = np.nan

    @property
    def count(self) -> int:
        """The number of recent steps that were left out."""
        return int(np.isnan(self.steps[:, _IN_MEAN]).sum())

    @property
    def share(self) -> float:
        """The part of the recent squared norms that is in outliers and spikes."""
        sizes, ordinary, _ = self.steps.sum(0)
        return float(1 - ordinary / sizes) if sizes > 0 else 0.0


def _quantile(values: Array, share: float) -> float:
    rank = int(share * (len(values) - 1))
    return float(np.partition(values, rank)[rank])
