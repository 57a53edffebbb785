"""What happens at a logging step: the steps come to the host, the run's state takes them in, and rank 0 writes."""

from lightning_pergrad.monitor.console import Console
from lightning_pergrad.monitor.evidence import examine
from lightning_pergrad.monitor.guard import TRACK, WRITE, Guard
from lightning_pergrad.monitor.ranks import Ranks
from lightning_pergrad.monitor.settings import Settings
from lightning_pergrad.monitor.steps import StepQueue
from lightning_pergrad.reporting.files import Folder
from lightning_pergrad.reporting.interval import Interval
from lightning_pergrad.reporting.reporter import Outputs, Reporter
from lightning_pergrad.tracking.candidates import Candidates
from lightning_pergrad.tracking.details import KEPT, Evidence, Place
from lightning_pergrad.tracking.host_stats import SampleId
from lightning_pergrad.tracking.outliers import Outlier
from lightning_pergrad.tracking.state import RunState

#: The seconds that a rank which is stopping alone waits for the others' last steps.
_PATIENCE = 10.0


class Reports:
    def __init__(self, settings: Settings, state: RunState, outputs: Outputs, ranks: Ranks, guard: Guard) -> None:
        self.settings, self.state, self.outputs, self.ranks, self.guard = settings, state, outputs, ranks, guard
        self.steps, self.candidates = StepQueue(ranks, guard, settings.reduction), Candidates()
        self.console = Console(outputs, guard, speaks=ranks.rank == 0)
        #: The samples whose previews are still lacking.
        self.wanted: frozenset[SampleId] = frozenset()
        self._reporter = Reporter(outputs)
        self._owns_folder = bool(state.trackers)
        self._unranked = 0
        self._suspects: list[SampleId] = []

    def restore(self, state: RunState) -> None:
        """Go on from `state`, and forget all that came after it."""
        self.steps.drain()
        self.state, self.candidates, self._suspects = state, Candidates(), []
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
        intervals, evidence = self.intervals(_PATIENCE if alone else None), {}
        self.steps.reported()
        outliers: list[Outlier] = []
        try:
            with self.guard(TRACK):
                self._choose_suspects()
                evidence = examine(self.candidates, self.state, self.wanted, self.settings, self.guard)
            message = evidence, self.wanted
            told = {0: message} if alone else self.ranks.exchange("report", message)
            self.wanted = next(iter(told.values()))[1]
            if self.ranks.rank == 0:
                outliers = self._write(intervals, {k: v for found, _ in told.values() for k, v in found.items()}, final)
        finally:
            for interval in intervals:
                self.state.trackers[interval.latest.optimizer].incidents.unreported.clear()
            self.state.clear_backlog()
        for outlier in outliers if self.settings.on_outlier else ():
            self.guard.call_user(self.settings.on_outlier, outlier)  # type: ignore[arg-type]
        return intervals

    def _choose_suspects(self) -> None:
        """Ranking reads the whole table, so it waits until a part of the table has changed."""
        if self.ranks.rank == 0 and self.outputs.writer is not None and 2 * self._unranked >= len(self.state.samples):
            self._suspects, self._unranked = self.state.samples.rank(KEPT).watched(), 0
            self.state.details.watch(self._suspects)
            self.wanted = self.state.details.wanted()

    def _write(self, intervals: list[Interval], evidence: dict[Place, Evidence], final: bool) -> list[Outlier]:
        """Returns the outliers of these steps, with their evidence."""
        state = self.state
        outliers: list[Outlier] = []
        shown: list[Outlier] = []
        with self.guard(TRACK):
            outliers, shown = state.details.file_outliers(state.backlog, evidence)
            if self.outputs.writer is not None:
                state.details.watch(self._suspects or list(state.details.samples)[:KEPT])
                state.details.follow([stats for stats, _ in state.backlog], evidence)
                self.wanted = state.details.wanted()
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
        if self.ranks.rank == 0:
            self.guard.warn("the dataset has changed, so its sample table is set aside and a new one begins.")
