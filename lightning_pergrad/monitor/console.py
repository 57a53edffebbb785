"""What a run says, each thing once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_pergrad.base.reasons import Cause
from lightning_pergrad.monitor.guard import WRITE, Guard
from lightning_pergrad.reporting import messages
from lightning_pergrad.reporting.interval import Interval
from lightning_pergrad.reporting.reporter import Outputs
from lightning_pergrad.reporting.summary import summary
from lightning_pergrad.reporting.verdict import verdict
from lightning_pergrad.tracking.host_stats import Coverage, HostStats
from lightning_pergrad.tracking.outliers import Outlier
from lightning_pergrad.tracking.state import RunState


class Console:
    """Only rank 0 `speaks`."""

    def __init__(self, outputs: Outputs, guard: Guard, speaks: bool) -> None:
        self._outputs, self._guard, self._speaks = outputs, guard, speaks
        self._named: set[str] = set()
        self._said_norms = False
        #: The optimizers whose first step has been described.
        self.introduced: set[int] = set()
        #: Each optimizer's latest history line, and by cause the reasons that were given for a lack of a noise scale.
        self._lines: dict[int, dict[str, Any]] = {}
        self._withheld: dict[str, str] = {}

    def say(self, message: str) -> None:
        if self._speaks:
            with self._guard(WRITE):
                self._outputs.say(message)

    def introduce(self, optimizer: int, coverage: Coverage, identified: bool, why_not: str | None = None) -> None:
        """Say what an optimizer's numbers include."""
        self.introduced.add(optimizer)
        self._named.update(coverage.uncovered)
        number = optimizer if self._outputs.optimizers > 1 else None
        self.say(messages.coverage_line(coverage, number, identified, why_not))

    def follow(self, interval: Interval) -> None:
        """Say why the noise scale is withheld. A step without a variance has had its warning."""
        line = self._lines[interval.latest.optimizer] = interval.line()
        cause = None if "not_finite" in line else line.get("withheld", {}).get("cause")
        if cause in ("coupled", "ranks_coupled", "not_random") and cause not in self._withheld:
            self._withheld[cause] = verdict([line]).detail
            self.say(f"pergrad: there is no noise scale. {self._withheld[cause]}")

    def conclude(self, state: RunState) -> None:
        """Say what the fit has found."""
        if self._lines:
            self.say(summary(self._lines, state, self._outputs, self._withheld.values()))

    def comment(self, stats: HostStats, outliers: Sequence[Outlier]) -> None:
        """Warn of what is new about a step."""
        if stats.optimizer not in self.introduced:
            self.introduce(stats.optimizer, stats.coverage, stats.ids is not None)
        news = {name: reason for name, (reason, _) in stats.coverage.uncovered.items() if name not in self._named}
        self._named.update(news)
        # An error of ours has had its warning.
        if news := {name: reason for name, reason in news.items() if reason.cause is not Cause.FAILED}:
            self._guard.warn(f"at step {stats.step}: {messages.not_measured(news)}")
        if stats.no_losses is not None and stats.ids is not None and not self._said_norms:
            self._said_norms = True
            self.say(f"pergrad: samples are ranked by their gradient's norm, not by their loss: {stats.no_losses}.")
        if (why := stats.no_variance) is not None:
            self._guard.warn(f"step {stats.step} has no variance: {why}.", why.cause.name)
        if stats.coverage.measured and not stats.overflow and not np.isfinite(stats.norms).all():
            culprits = [o for o in outliers if o.step == stats.step and not np.isfinite(o.norm)]
            self._guard.warn(messages.not_finite(stats.step, culprits), "not finite")
