"""The sample table as it is read: the most suspect samples, with what is known of each."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from lightning_pergrad.base.aliases import Array, SampleId
from lightning_pergrad.samples.causes import CAUSES, MEANINGS

#: However few are asked for, a ranking has this many of each cause.
OF_EACH_CAUSE = 200
#: These have previews: more than the tab's galleries show at first, since scores shift.
WATCHED, WATCHED_OF_EACH = 150, 24


@dataclass(frozen=True)
class Ranking:
    """Samples, most suspect first."""

    #: The table's columns by name. What is unknown is NaN among numbers, -1 among classes and `None` among ids.
    columns: dict[str, Array]
    #: The order within each cause, highest first.
    priorities: Array
    #: Of all samples, not only of these: how many there are, and how many have each cause.
    total: int
    counts: dict[str, int]
    #: How many of each group have a cause.
    by_group: Array
    #: A key of `causes.BASES`.
    basis: str
    #: How many samples were searched for copies.
    compared: int

    @functools.cached_property
    def ids(self) -> list[SampleId]:
        return list(self.columns["sample"].tolist())

    @property
    def scores(self) -> Array:
        return self.columns["score"]

    @property
    def causes(self) -> Array:
        return self.columns["cause"]

    def by_cause(self, count: int = OF_EACH_CAUSE) -> dict[str, list[SampleId]]:
        """The `count` most telling samples of each cause."""
        return {cause: self.columns["sample"][self._of(cause, count)].tolist() for cause in MEANINGS}

    def top(self, count: int, of_each_cause: int = 0) -> "Ranking":
        """The first `count`, and if asked the most telling of each cause and all their copies."""
        rows = np.arange(min(count, len(self.priorities)))
        if of_each_cause:
            rows = np.concatenate([rows, *(self._of(cause, of_each_cause) for cause in MEANINGS)])
            copies = set(self.columns["duplicate_of"][rows].tolist())
            rows = np.union1d(rows, np.flatnonzero([key in copies for key in self.ids]))
        columns = {name: column[rows] for name, column in self.columns.items()}
        return dataclasses.replace(self, columns=columns, priorities=self.priorities[rows])

    def watched(self) -> list[SampleId]:
        """The samples that should have previews."""
        return self.top(WATCHED, WATCHED_OF_EACH).ids

    def _of(self, cause: str, count: int) -> Array:
        rows = np.flatnonzero(self.causes == cause)
        return rows[np.argsort(-self.priorities[rows], kind="stable")[:count]]


def choose(scores: Array, codes: Array, priorities: Array, count: int, of_each_cause: int) -> Array:
    """The places of the `count` highest scores, and of the most telling samples of each cause."""
    chosen = np.zeros(len(scores), bool)
    chosen[np.argpartition(-scores, count)[:count] if count < len(scores) else slice(None)] = True
    for code in range(1, len(CAUSES)):
        rows = np.flatnonzero(codes == code)
        chosen[rows[np.argsort(-priorities[rows], kind="stable")[:of_each_cause]]] = True
    return np.flatnonzero(chosen)
