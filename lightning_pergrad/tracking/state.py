"""Everything that a run remembers, and its form in a checkpoint."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_pergrad.tracking.details import SampleDetails
from lightning_pergrad.tracking.gradients import Tracker
from lightning_pergrad.tracking.host_stats import HostStats
from lightning_pergrad.tracking.outliers import Outlier
from lightning_pergrad.tracking.samples import SampleTable
from lightning_pergrad.tracking.usual import Usual, UsualError

VERSION = 2


@dataclass
class RunState:
    """Every rank keeps the same trackers. The rest is rank 0's alone."""

    trackers: dict[int, Tracker] = field(default_factory=dict)
    samples: SampleTable = field(default_factory=SampleTable)
    details: SampleDetails = field(default_factory=SampleDetails)
    #: The steps that have not been reported yet, with their outliers.
    backlog: list[tuple[HostStats, list[Outlier]]] = field(default_factory=list)
    #: The outliers that were in the backlog when the checkpoint was saved.
    carried: list[Outlier] = field(default_factory=list)
    saved_batches: int = 0

    def add(self, stats: HostStats) -> None:
        """Take in one step, but for its samples."""
        if stats.optimizer not in self.trackers:
            self.trackers[stats.optimizer] = Tracker(stats.layers)
        tracker = self.trackers[stats.optimizer]
        with np.errstate(all="ignore"):
            self.backlog.append((stats, tracker.add(stats)))

    def clear_backlog(self) -> None:
        """Its steps have been reported."""
        self.backlog, self.carried = [], []

    def clear_samples(self) -> None:
        self.samples = SampleTable()
        self.details.samples.clear()

    def count_saved_batch(self) -> int:
        self.saved_batches += 1
        return self.saved_batches

    def noise_scales(self, optimizer: int) -> dict[str, tuple[float, float, float]]:
        """The noise scale and the ends of its interval, for the model as `""` and for each layer that was measured."""
        if (tracker := self.trackers.get(optimizer)) is None:
            return {}
        rows = zip(*(column.reshape(-1).tolist() for column in tracker.noise.estimate()), strict=True)
        named = zip(("", *tracker.layers), (1, *tracker.usual), rows, strict=True)
        return {name: row for name, usual, row in named if usual > 0}

    def state(self) -> dict[str, Any]:
        """Tensors and plain values only, so that it loads with `weights_only=True`."""
        unreported = [*self.carried, *(outlier for _, outliers in self.backlog for outlier in outliers)]
        return {
            "version": VERSION,
            "trackers": {index: tracker.state() for index, tracker in self.trackers.items()},
            "samples": self.samples.state(),
            "dossiers": json.dumps(self.details.stored()),
            "outliers": [[o.step, o.optimizer, o.position, o.sample_id, o.norm, o.threshold] for o in unreported],
            "saved_batches": self.saved_batches,
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "RunState":
        state = _from_version_1(state) if state.get("version") == 1 else state
        if state.get("version") != VERSION:
            raise ValueError(
                f"The saved statistics have format {state.get('version')!r}, and this release reads formats up to "
                f"{VERSION}. Upgrade lightning-pergrad to continue them."
            )
        return cls(
            {index: Tracker.restore(tracker) for index, tracker in state["trackers"].items()},
            SampleTable.restore(state["samples"]),
            SampleDetails.restore(json.loads(state["dossiers"])),
            [],
            [Outlier(*fields) for fields in state["outliers"]],
            state["saved_batches"],
        )


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """It had no labels or rarities, and kept the usual loss with each tracker."""
    usual = {
        index: Usual(UsualError(tracker["usual_error"], tracker["usual_error"], tracker["examples"])).state()
        for index, tracker in state["trackers"].items()
    }
    samples = state["samples"] | {"more": {}, "usual": usual, "supervised": False, "reads_losses": True}
    return state | {"version": 2, "samples": samples}
