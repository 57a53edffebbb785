"""What has gone wrong with one optimizer's steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lightning_pergrad.engine.parameters import layer_of
from lightning_pergrad.tracking.host_stats import HostStats
from lightning_pergrad.tracking.outliers import Outlier


@dataclass
class Incidents:
    #: The number of examples that were flagged, and of steps that were skipped. The second is `None` without `skip`.
    flagged: int = 0
    skipped: int | None = None
    #: The skipped steps that have not been reported yet.
    unreported: list[int] = field(default_factory=list)
    #: The first of the latest steps whose gradients were all not finite, and its first such layer.
    since: int | None = None
    layer: str | None = None
    #: Whether that is one step, which was skipped.
    averted: bool = False

    @property
    def is_broken(self) -> bool:
        """Whether the gradient is no longer finite."""
        return self.since is not None and not self.averted

    def add(self, stats: HostStats, outliers: Sequence[Outlier]) -> None:
        self.flagged += len(outliers)
        if stats.overflow or not stats.coverage.measured:
            return
        self.averted = False
        if np.isfinite(stats.norms).all():
            self.since = self.layer = None
        elif self.since is None:
            spoiled = {stats.layers[index] for index in np.flatnonzero(~np.isfinite(stats.layer_sq_norms))}
            backward = map(layer_of, () if stats.own is None else stats.own[2])
            self.since, self.layer = stats.step, next((layer for layer in backward if layer in spoiled), None)

    def decide(self, step: int, skips: bool) -> None:
        """Note whether a step is left out. If it was measured, it has been added."""
        self.skipped = (self.skipped or 0) + skips
        if skips:
            self.unreported.append(step)
            self.averted = self.since == step
