"""Writing a run's results to its loggers and its folder, on rank 0."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorboard.compat.proto.summary_pb2 import Summary
from tqdm import tqdm

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.output import events, formats, sample_frames, stored
from lightning_pergrad.output.folder import Claimant, Folder
from lightning_pergrad.output.group_reports import GroupReport
from lightning_pergrad.output.interval import Interval
from lightning_pergrad.output.journal import Journal
from lightning_pergrad.output.loggers import Loggers, Scalars
from lightning_pergrad.samples import listed
from lightning_pergrad.samples.details import SampleDetails
from lightning_pergrad.samples.preview_data import Album, previews_in, without_previews
from lightning_pergrad.samples.ranking import OF_EACH_CAUSE, Ranking
from lightning_pergrad.samples.sample_table import SampleTable
from lightning_pergrad.statistics.outliers import Outlier

#: The samples in the table: one for each step so far within these limits, until training has ended.
_FEWEST, _MOST = 1000, 10_000
#: Files that are rewritten whole wait this many times as long as they took, and at least this many seconds.
_REST, _PAUSE = 200, 2.0
#: The details of a new outlier wait for less.
_SHORT_REST = 50
#: The number of samples that go to the loggers.
_SENT = 100
#: Layers are written no closer than this share of the step apart, which bounds the history of any run.
_LAYER_SPACING = 1 / 400


@dataclass(frozen=True)
class Destinations:
    """Where a run's results go."""

    loggers: Loggers
    #: The folder that gets the callback's own, and whether it also gets TensorBoard's events.
    log_dir: formats.Location | None = None
    has_events: bool = True
    #: The callback's name, if it has one, and the number of optimizers. With several, each has tags of its own.
    name: str | None = None
    optimizers: int = 1
    #: See `Folder`.
    uploaded: Path | None = None
    #: The `log_dir` in which the checkpoint that the run resumes from was found.
    resumed_from: formats.Location | None = None
    #: The loop's setting for the number of batches in a step, if it has one.
    accumulation: str | None = None
    #: This clears a tqdm progress bar first and redraws it after. Rich's bar does so by itself.
    say: Callable[[str], None] = tqdm.write

    def prefix(self, optimizer: int) -> str:
        label = formats.label(self.name)
        return f"{label}/opt{optimizer}/" if self.optimizers > 1 else f"{label}/"


class Reporter:
    """Each method may fail, as on a full disk, without keeping the others from working."""

    def __init__(self, destinations: Destinations, run: str) -> None:
        self._to, self._run, log_dir = destinations, run, destinations.log_dir
        self.folder = None if log_dir is None else Folder(log_dir, destinations.name, destinations.uploaded)
        #: What each optimizer's latest step covered.
        self._status: dict[int, Json] = {}
        self._begin()

    def _begin(self) -> None:
        self._scalars: Scalars | None = None
        self._history = None if self.folder is None else Journal(self.folder.next_history)
        self._outlier_events: events.EventFile | None = None
        #: For each optimizer, its layers' names and the step at which their values were last written.
        self._layers: dict[int, tuple[tuple[str, ...], int]] = {}
        self._previews: Json = {"outliers": {}, "samples": []}
        self._album = Album()
        #: What the details say of the sample table, and whether there are outliers that they lack.
        self._about_table: Json = {}
        self._has_news = False
        self._next_rewrite = self._next_news = self._next_groups = 0.0

    def claim(self, claimant: Claimant) -> str | None:
        """Make sure that the folder is this run's, before anything is written to it. See `Folder.claim`."""
        if self.folder is None or self.folder.is_held():
            return None
        self._begin()
        return self.folder.claim(claimant)

    def write_scalars(self, intervals: Sequence[Interval]) -> None:
        besides, folder = [], self.folder
        if self._scalars is None:
            besides.append(events.layout(map(self._to.prefix, range(self._to.optimizers))))
            place = None
            if folder is not None and self._to.has_events:
                place = folder.path if folder.is_beside_another else folder.log_dir
            elif folder is not None:  # TensorBoard knows a run by its events, so the tab needs an empty one.
                events.EventFile(folder.path).add(Summary(), 0)
            self._scalars = Scalars(self._to.loggers, place)
        for interval in intervals:
            besides.append(events.histogram(f"{interval.prefix}norms", interval.norms))
            self._scalars.log(interval.scalars, besides, interval.step)
            besides = []

    def write_outliers(self, intervals: Sequence[Interval], extreme: Sequence[Outlier]) -> None:
        """For TensorBoard's own tabs. The logger's events are no place for previews, so these have their own file."""
        self._has_news |= bool(extreme)
        for interval in intervals:
            own = [outlier for outlier in extreme if outlier.optimizer == interval.table.optimizer]
            if own and self.folder is not None and self._to.has_events:
                self._outlier_events = self._outlier_events or events.EventFile(self.folder.private(self._run))
                self._outlier_events.add(events.outliers(interval.prefix, own), interval.step)

    def write_history(
        self, intervals: Sequence[Interval], carried: Sequence[Outlier], first_step: int, resumed: Json | None
    ) -> None:
        """Readers drop what earlier fits wrote from `first_step` on. `resumed` says `from` which folder, if it was."""
        if self._history is None:
            return
        lines: list[Json] = []
        layers = {} if self._history.begins_file else dict(self._layers)
        if self._history.begins_file:
            lines.append({"version": formats.VERSION, "first_step": first_step, "resumed": resumed})
        if flagged := [*carried, *(outlier for interval in intervals for outlier in interval.outliers)]:
            flags = [[o.step, o.optimizer, o.position, o.sample_id, float(f"{o.norm:.6g}")] for o in flagged]
            lines.append({"flags": flags})
        for interval in intervals:
            table, line = interval.table, dict(interval.line)
            names, written = layers.get(table.optimizer, ((), 0))
            if names != table.layers.names:
                line["layer_names"] = table.layers.names
            if names != table.layers.names or interval.step - written >= interval.step * _LAYER_SPACING:
                line |= {"layers": formats.pack(interval.layers), "frozen": interval.frozen}
                line |= {} if interval.groups is None else {"groups": formats.pack(interval.groups)}
                layers[table.optimizer] = table.layers.names, interval.step
            lines.append(line)
            self._status[table.optimizer] = _status(interval)
        self._history.add("".join(f"\n{formats.as_json(line)}" for line in lines).encode())
        self._layers = layers

    def write_groups(self, reports: Mapping[int, GroupReport], refusal: str | None, final: bool) -> None:
        """Replace the groups' figures and cosines, if there are any and they are due."""
        started = time.monotonic()
        if self.folder is None or not (reports or refusal) or (started < self._next_groups and not final):
            return
        by_optimizer = [[optimizer, report.stored()] for optimizer, report in reports.items()]
        contents = {"version": formats.VERSION, "optimizers": by_optimizer, "refusal": refusal}
        formats.write_json(self.folder / formats.GROUPS, contents)
        self._next_groups = started + max(_PAUSE, _REST * (time.monotonic() - started))

    def write_previews(self, details: SampleDetails, album: Album) -> None:
        """Only those that have changed."""
        if self.folder is None:
            return
        previews = previews_in(details.stored())
        if previews != self._previews:
            formats.write_json(self._private(self.folder, formats.PREVIEWS), {"version": formats.VERSION, **previews})
            self._previews = previews
        if album != self._album:
            stored.write_album(self._private(self.folder, formats.ALBUM), album)
            self._album = dict(album)

    def _private(self, folder: Folder, pattern: str) -> formats.Location:
        return formats.locate(folder.private(self._run), pattern.replace("*", self._run))

    def write_samples(
        self,
        samples: SampleTable,
        details: SampleDetails,
        album: Album,
        illustrate: Callable[[Ranking], None],
        final: listed.Audit | None,
    ) -> None:
        """Replace the sample table, the details and the previews, if they are due.

        Args:
            illustrate: Adds a running fit's suspects to the `album`.
            final: What the table shows, if the fit has ended.
        """
        folder, started = self.folder, time.monotonic()
        if folder is None or not self._status:
            return
        if not final and started < self._next_rewrite:
            if self._has_news and started >= self._next_news:
                self._write_details(folder, details, album)
                self._next_news = started + _SHORT_REST * (time.monotonic() - started)
            return
        step = max(status["step"] for status in self._status.values())
        try:
            ranking = final.ranking if final else samples.rank(min(max(step, _FEWEST), _MOST))
            if ranking.total:
                sample_frames.write_table(folder / formats.SAMPLES, sample_frames.frame(ranking.columns))
            if not final:
                illustrate(ranking)
            self._about_table = _about_samples(final or listed.Audit(ranking, {}))
            self._write_details(folder, details, album)
        finally:
            self._next_rewrite = started + max(_PAUSE, _REST * (time.monotonic() - started))
        if final and ranking.total:
            top = sample_frames.frame(ranking.top(_SENT).columns)
            self._to.loggers.log_table(f"{folder.label}/suspects", top, step)

    def _write_details(self, folder: Folder, details: SampleDetails, album: Album) -> None:
        self._has_news = False
        self.write_previews(details, album)
        about = {"version": formats.VERSION, "status": list(self._status.values())}
        for name, pattern in (("previews", formats.PREVIEWS), ("album", formats.ALBUM)):
            about[name] = os.path.relpath(self._private(folder, pattern), folder.path)
        formats.write_json(folder / formats.DETAILS, about | self._about_table | without_previews(details.stored()))

    def archive(self, samples: SampleTable, step: int) -> None:
        """Keep the sample table as it stands under a name of its own."""
        if self.folder is not None and len(samples):
            table = sample_frames.frame(samples.rank(listed.FINAL, compare=True).columns)
            sample_frames.write_table(self.folder / f"samples-before-step-{step}.csv", table)

    def write_batch(self, number: int, step: int, data: bytes) -> formats.Location | None:
        if self.folder is None:
            return None
        path = formats.locate(self.folder.private(self._run), "batches", f"{number:03}-step-{step}.pt")
        formats.write(path, data)
        return path


def _status(interval: Interval) -> Json:
    table, facts = interval.table, interval.table.facts[-1]
    status = {"optimizer": table.optimizer, "step": facts.step, "layer_labels": table.layers.labels}
    status["chosen"] = table.layers.chosen
    return status | {"no_variance": facts.no_variance and str(facts.no_variance)} | facts.coverage.stored()


def _about_samples(found: listed.Audit) -> Json:
    """The table's most telling rows, and its summary."""
    ranking = found.ranking
    audit = {
        "samples": ranking.total,
        "basis": ranking.basis,
        "causes": ranking.counts,
        "by_cause": ranking.by_cause(),
        "similar": list(found.similar.items()),
        "classes": 1 + max(int(ranking.columns[name].max(initial=-1)) for name in ("label", "suggested_label")),
        "compared": ranking.compared,
    }
    suspects = {}
    for name, column in ranking.top(listed.SHOWN, OF_EACH_CAUSE).columns.items():
        if column.dtype.kind == "f":
            suspects[name] = [float(f"{x:.6g}") if x == x else None for x in column.tolist()]
        elif column.dtype.kind == "i":
            suspects[name] = [None if x < 0 else x for x in column.tolist()]
        else:
            suspects[name] = column.tolist()
    return {"suspects": suspects, "audit": audit}
