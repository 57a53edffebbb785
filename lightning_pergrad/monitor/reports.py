"""What happens at a logging step: the steps come to the host, the run's state takes them in, and rank 0 writes."""

import math

from lightning_pergrad.monitor.console import Console
from lightning_pergrad.monitor.evidence import Examiner, Findings
from lightning_pergrad.monitor.guard import TRACK, WRITE, Guard
from lightning_pergrad.monitor.ranks import Ranks
from lightning_pergrad.monitor.settings import Settings
from lightning_pergrad.monitor.steps import StepQueue
from lightning_pergrad.reporting.files import Folder
from lightning_pergrad.reporting.interval import Interval
from lightning_pergrad.reporting.reporter import Outputs, Reporter
from lightning_pergrad.tracking.details import KEPT
from lightning_pergrad.tracking.host_stats import SampleId
from lightning_pergrad.tracking.outliers import Outlier
from lightning_pergrad.tracking.state import RunState

#: The seconds that a rank which is stopping alone waits for the others' last steps.
_PATIENCE = 10.0


class Reports:
    def __init__(self, settings: Settings, state: RunState, outputs: Outputs, ranks: Ranks, guard: Guard) -> None:
        self.settings, self.state, self.outputs, self.ranks, self.guard = settings, state, outputs, ranks, guard
        self.steps, self.examiner = StepQueue(ranks, guard, settings.reduction), Examiner(settings, guard)
        self.console = Console(outputs, guard, speaks=ranks.rank == 0)
        self._reporter = Reporter(outputs)
        self._owns_folder = bool(state.trackers)
        self._unranked = 0
        self._suspects: list[SampleId] = []

    def restore(self, state: RunState) -> None:
        """Go on from `state`, and forget all that came after it."""
        self.steps.drain()
        self.state, self._suspects = state, []
        self.examiner.forget()
        self._reporter = Reporter(self.outputs)
        self._owns_folder = True

    def digest(self, timeout: float | None = None) -> RunState:
        """Wait for the device, and bring the running statistics up to date."""
        start = len(self.state.backlog)
        for stats in self.steps.drain(timeout):
            with self.guard(TRACK):
                self.state.add(stats)
                self._unranked += len(stats.norms)
        with self.guard(TRACK):
            self.state.samples.add(self.state.backlog[start:] if self.ranks.rank == 0 else ())
        return self.state

    def intervals(self, timeout: float | None = None) -> list[Interval]:
        """For each optimizer that has stepped since the last report, a summary of those steps."""
        state = self.digest(timeout)
        with self.guard(TRACK):
            indices = sorted({stats.optimizer for stats, _ in state.backlog})
            return [Interval.of(state, index, self.outputs.prefix(index)) for index in indices]
        return []

    def report(self, final: bool = False, alone: bool = False) -> list[Interval]:
        """Write out the steps since the last report. Collective, unless an exception has left this rank `alone`."""
        intervals, wanted = self.intervals(_PATIENCE if alone else None), []
        self.steps.reported()
        outliers: list[Outlier] = []
        found: Findings = {}, {}
        try:
            with self.guard(TRACK):
                wanted = self._choose_suspects(final) if self.ranks.rank == 0 else []
            wanted = wanted if alone else next(iter(self.ranks.exchange("suspects", wanted).values()))
            with self.guard(TRACK):
                found = self.examiner.examine(self.state, wanted, final)
            told = {0: found} if alone else self.ranks.exchange("report", found)
            if self.ranks.rank == 0:
                outliers = self._write(intervals, list(told.values()), final)
        finally:
            for interval in intervals:
                self.state.trackers[interval.latest.optimizer].incidents.unreported.clear()
            self.state.clear_backlog()
        for outlier in outliers if self.settings.on_outlier else ():
            self.guard.call_user(self.settings.on_outlier, outlier)  # type: ignore[arg-type]
        return intervals

    def _choose_suspects(self, final: bool) -> list[SampleId]:
        """Returns those that want a preview. Ranking reads the whole table, so it waits until a part has changed."""
        samples, details, steps = self.state.samples, self.state.details, [stats for stats, _ in self.state.backlog]
        if final or not self._suspects or 2 * self._unranked >= len(samples):
            self._suspects, self._unranked = samples.rank(KEPT, compare=final).watched(), 0
        details.watch(self._suspects, steps, samples.scores)
        return details.wanted(math.inf if final or not steps else steps[-1].step)

    def _write(self, intervals: list[Interval], found: list[Findings], final: bool) -> list[Outlier]:
        """Returns the outliers of these steps, with their evidence."""
        state, details, names = self.state, self.state.details, self.examiner.context.class_names
        outliers: list[Outlier] = []
        shown: list[Outlier] = []
        with self.guard(TRACK):
            outliers, shown = details.file_outliers(state.backlog, {k: v for each, _ in found for k, v in each.items()})
            for sample, evidence in (item for _, each in found for item in each.items()):
                details.show(sample, evidence)
            details.follow([stats for stats, _ in state.backlog])
            details.class_names = None if names is None else list(names)
        if final:
            self.examiner.complete(state)
        if intervals:
            with self.guard(WRITE):
                self.folder()
                self._reporter.write_history(intervals, state.carried, state.backlog[0][0].step)
            with self.guard(WRITE):
                self._reporter.write_events(intervals, shown)
        with self.guard(WRITE):
            self._reporter.rewrite(state, final)
        if final:
            with self.guard(WRITE):
                self._reporter.send_suspects(state)
        for stats, _ in state.backlog:
            self.console.comment(stats, outliers)
        with self.guard(WRITE):
            for interval in intervals:
                self.console.follow(interval)
            if final:
                self.console.conclude(state)
        return outliers

    def folder(self) -> Folder | None:
        """The run's folder, once any files of an earlier run that this one does not continue are out of it."""
        if (folder := self.outputs.folder) is not None and not self._owns_folder:
            self._owns_folder = True
            if (moved := folder.set_aside()) is not None:
                self.guard.warn(f"{folder.path} had the files of an earlier run, which are now in {moved}.")
        return folder

    def restart_samples(self, step: int) -> None:
        """From `step` on, ids stand for other samples."""
        try:
            self._reporter.archive(self.digest(), step)
        finally:
            self.state.clear_samples()
            self._suspects = []
            self.examiner.forget()
        if self.ranks.rank == 0:
            self.guard.warn("the dataset has changed, so its sample table is set aside and a new one begins.")
