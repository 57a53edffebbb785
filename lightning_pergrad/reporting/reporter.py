"""Writing out a run's state, on rank 0."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_pergrad.reporting import events, formats, sample_table
from lightning_pergrad.reporting.files import Folder
from lightning_pergrad.reporting.interval import Interval
from lightning_pergrad.tracking.host_stats import HostStats
from lightning_pergrad.tracking.outliers import Outlier
from lightning_pergrad.tracking.state import RunState

#: The number of samples in the table while training runs, and once it has ended.
_RUNNING, _FINAL = 10_000, 1_000_000
#: Files that are rewritten whole wait this many times as long as they took, and at least this many seconds.
_REST, _PAUSE = 200, 2.0
#: The number of suspects that go to the loggers.
_SENT = 100


@dataclass(frozen=True)
class Outputs:
    """Where a run's results go."""

    #: Takes scalars and their step.
    log: Callable[[dict[str, float], int], None]
    #: Gives a `SummaryWriter`, if there is one.
    writer: Callable[[], Any] | None
    folder: Folder | None
    say: Callable[[str], None]
    #: With more than one, each has tags of its own.
    optimizers: int = 1
    #: The callback's, if it has one.
    name: str | None = None
    #: Takes a key, the columns of a table, and its step.
    log_table: Callable[[str, dict[str, list[Any]], int], None] | None = None

    def prefix(self, optimizer: int) -> str:
        label = formats.label(self.name)
        return f"{label}/opt{optimizer}/" if self.optimizers > 1 else f"{label}/"


class Reporter:
    """Each method may fail, as on a full disk, without keeping the others from working."""

    def __init__(self, outputs: Outputs) -> None:
        self.outputs = outputs
        if outputs.folder is not None:
            outputs.folder.start_history()
        self._failures = self._events_skipped = 0
        self._laid_out = False
        self._next_rewrite = 0.0
        self._latest: dict[int, HostStats] = {}

    def write_events(self, intervals: Sequence[Interval], outliers: list[Outlier]) -> None:
        """`outliers` are those worth showing, most extreme first."""
        self._events_skipped += 1
        if self._events_skipped < 2**self._failures:  # Each new try opens another event file.
            return
        self._events_skipped, writer = 0, None if self.outputs.writer is None else self.outputs.writer()
        try:
            for interval in intervals:
                self.outputs.log(interval.scalars, interval.latest.step)
            if writer is not None:
                self._write_summaries(writer, intervals, outliers)
                writer.flush()
        except Exception:
            self._failures += 1
            events.revive(writer)
            raise

    def _write_summaries(self, writer: Any, intervals: Sequence[Interval], outliers: list[Outlier]) -> None:
        outputs = self.outputs
        if not self._laid_out:
            self._laid_out = True
            events.write_layout(writer, map(outputs.prefix, range(outputs.optimizers)))
        for interval in intervals:
            own = [outlier for outlier in outliers if outlier.optimizer == interval.latest.optimizer]
            events.write_histogram(writer, interval)
            events.write_outliers(writer, interval.prefix, own, interval.latest.step)

    def write_history(self, intervals: Sequence[Interval], carried: list[Outlier], first_step: int) -> None:
        self._latest |= {interval.latest.optimizer: interval.latest for interval in intervals}
        if self.outputs.folder is not None and self.outputs.writer is not None:
            flagged = [outlier for interval in intervals for outlier in interval.outliers]
            self.outputs.folder.append(intervals, carried + flagged, first_step)

    def send_suspects(self, state: RunState) -> None:
        """Give the top of the sample table to the loggers."""
        folder, send = self.outputs.folder, self.outputs.log_table
        if (
            folder is not None
            and send is not None
            and self._latest
            and (top := state.samples.rank(_SENT, compare=True)).ids
        ):
            columns = sample_table.columns(top.top(_SENT), folder.base_indices)
            send(f"{folder.label}/suspects", columns, max(stats.step for stats in self._latest.values()))

    def archive(self, state: RunState, step: int) -> None:
        """Keep the sample table as it stands under a name of its own."""
        if (folder := self.outputs.folder) is not None and (ranking := state.samples.rank(_FINAL, compare=True)).ids:
            sample_table.write(folder / f"samples-before-step-{step}.csv", ranking, folder.base_indices)

    def rewrite(self, state: RunState, final: bool) -> None:
        """Replace the sample table and the details, if they are due."""
        folder, started = self.outputs.folder, time.monotonic()
        if folder is None or not self._latest or not (final or started >= self._next_rewrite):
            return
        try:
            ranking = state.samples.rank(_FINAL if final else _RUNNING, compare=final)
            if ranking.ids:
                sample_table.write(folder / formats.SAMPLES, ranking, folder.base_indices)
            if self.outputs.writer is not None:
                suspects = sample_table.summary(state.samples, ranking, folder.base_indices, final)
                status = [
                    {"optimizer": index, "no_variance": stats.no_variance and str(stats.no_variance)}
                    | {"step": stats.step, "layer_labels": stats.layer_labels}
                    | stats.coverage.stored()
                    for index, stats in self._latest.items()
                ]
                folder.write_details({"status": status, **suspects, **state.details.stored()})
        finally:
            self._next_rewrite = started + max(_PAUSE, _REST * (time.monotonic() - started))
