"""What happens at a logging step: the run's state takes in the tables of steps, and rank 0 writes what they show."""

import dataclasses
import functools
import io
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lightning_pergrad.base.aliases import Array, SampleId
from lightning_pergrad.base.containers import map_batch
from lightning_pergrad.base.containment import PREVIEW, TRACK, WRITE, Safeguard
from lightning_pergrad.output import formats
from lightning_pergrad.output.console import Console
from lightning_pergrad.output.group_reports import GroupReport
from lightning_pergrad.output.interval import Interval
from lightning_pergrad.output.reporter import Destinations, Reporter
from lightning_pergrad.run.illustrator import Illustrator
from lightning_pergrad.run.settings import Settings
from lightning_pergrad.run.state import RunState
from lightning_pergrad.samples import listed
from lightning_pergrad.samples.admission import DatasetOutline, IdChange
from lightning_pergrad.samples.details import Backlog, SampleDetails
from lightning_pergrad.samples.evidence import Examiner, RankEvidence, Reader
from lightning_pergrad.samples.index import as_array
from lightning_pergrad.samples.passages import Decoder
from lightning_pergrad.samples.preview_data import previews_in, without_previews
from lightning_pergrad.samples.previews import PreviewContext
from lightning_pergrad.statistics.group_names import TOO_MANY
from lightning_pergrad.statistics.outliers import Outlier
from lightning_pergrad.statistics.ranks import Ranks
from lightning_pergrad.statistics.step_table import StepTable

_CHANGED = (
    "the dataset has changed: from step {step} on, its indices have other samples. So the sample table is set aside as "
    "samples-before-step-{step}.csv and a new one begins, as after any later change. sample_id= keeps one table."
)
_BY_RANK = "pergrad: each rank has samples of its own under the same indices, so ids name the rank, as in 'rank1:5'."
_BLIND = (
    "pergrad: nothing in an item stays alike between its visits, so it cannot be checked that an index keeps its "
    "sample. If the dataset changes or reorders itself, name the samples with sample_id=."
)


class Reports:
    """Owns the run's `state` for the length of a fit."""

    def __init__(
        self, settings: Settings, state: RunState, to: Destinations, ranks: Ranks, safeguard: Safeguard
    ) -> None:
        self._settings, self._to, self._ranks, self._safeguard = settings, to, ranks, safeguard
        self._writes = ranks.rank == 0
        id_key = None if callable(settings.sample_id) else settings.sample_id
        context = PreviewContext(Decoder(settings.tokenizer), settings.class_names, id_key=id_key)
        self.examiner = Examiner(context, settings.preview, safeguard)
        self._illustrator = Illustrator(self.examiner, ranks, safeguard)
        self.console = Console(to, safeguard, self._writes, self._notice)
        #: How often ids have come to mean something else.
        self.renamings = 0
        self._continue(state)

    def _continue(self, state: RunState) -> None:
        self.state, self._claimant, self._reporter = state, state.claimant(), Reporter(self._to, state.run)
        self._is_released = False
        self._resumed = {"from": state.previews_folder} if state.trackers else None
        #: The changes of which the other ranks have not been told yet, and whether all know that ids name the rank.
        self._untold: list[IdChange] = []
        self.names_ranks = state.by_rank
        folder, label = self._reporter.folder, formats.label(self._to.name)
        if self._settings.preview is False:
            state.details, state.album = SampleDetails(without_previews(state.details.stored())), {}
        elif folder is not None:
            earlier = [] if self._to.resumed_from is None else [formats.locate(self._to.resumed_from, label)]
            with self._safeguard("find the checkpoint's previews"):
                state.recover_previews([folder.private(state.run), *earlier])

    def restore(self, state: RunState) -> None:
        """Go on from `state`, and forget all that came after it."""
        self.release()
        self.examiner.forget()
        if state.run == self.state.run:
            state.add_previews(previews_in(self.state.details.stored()) | {"album": self.state.album})
        state.samples.base_indices = self.state.samples.base_indices
        self._continue(state)

    def add(self, tables: Sequence[StepTable]) -> None:
        was_refused = self.state.groups.is_refused
        for table in tables:
            with self._safeguard(TRACK):
                self.state.add(table, keeps_samples=self._writes)
            self._tell_of_samples()
        if self.state.groups.is_refused and not was_refused:
            self._safeguard.report("keep figures by group", ValueError(TOO_MANY))

    def settle(self) -> None:
        """Bring the sample table up to date, with the steps that were waiting for more evidence."""
        with self._safeguard(TRACK):
            self.state.admit(now=True)
        self._tell_of_samples()

    def begin_epoch(self, outline: DatasetOutline, step: int) -> None:
        self.settle()
        change = self.state.admission.begin_epoch(outline, step)
        if change is not None and len(self.state.samples):
            self.state.keep_apart(change)
            self._tell_of_samples()

    def _tell_of_samples(self) -> None:
        state = self.state
        if state.samples.forgotten:
            full = f"the sample table is at its limit of {2 * state.samples.forgotten:,} samples"
            self._safeguard.warn(f"{full}, and drops the half with the lower scores whenever it is full.", "full")
        if state.admission.is_blind:
            self.console.say(_BLIND, "blind")
        while state.changes:
            change, ended = state.changes.pop(0)
            self._untold.append(change)
            self._forget_samples()
            if ended is None:
                self.console.say(_BY_RANK)
                continue
            self._safeguard.warn(_CHANGED.format(step=change.step), "changed")
            if self._claim():
                with self._safeguard(WRITE):
                    self._reporter.archive(ended, change.step)

    def _forget_samples(self) -> None:
        self.examiner.forget()
        self.renamings += 1

    def _share(self, wanted: list[SampleId]) -> list[SampleId]:
        """Rank 0 tells the others which samples want a preview, and what has become of the ids. Collective."""
        wanted, changes = next(iter(self._ranks.exchange("suspects", (wanted, self._untold)).values()))
        self._untold = []
        for change in () if self._writes else changes:
            self.state.rename_backlog(change)
            self._forget_samples()
        self.names_ranks = self.state.by_rank
        return wanted

    def _groups(self, final: bool) -> dict[int, GroupReport]:
        with self._safeguard(TRACK):
            return self.state.group_reports(exact=final)
        return {}

    def intervals(self, groups: dict[int, GroupReport] | None = None) -> list[Interval]:
        """For each optimizer that has stepped since the last report, a summary of those steps."""
        state, intervals = self.state, []
        groups = self._groups(final=False) if groups is None else groups
        with self._safeguard(TRACK):
            for optimizer, tracker in sorted(state.trackers.items()):
                if steps := [each for each in state.backlog if each[0].optimizer == optimizer]:
                    prefix = self._to.prefix(optimizer)
                    intervals.append(Interval.of(steps, tracker, groups.get(optimizer), prefix, self._to.accumulation))
        return intervals

    def report(self, final: bool = False, alone: bool = False, reader: Reader | None = None) -> list[Interval]:
        """Write out the backlog. Collective, unless an exception has left this rank `alone`."""
        if final:
            self.settle()
        groups = self._groups(final)
        state, intervals, found = self.state, self.intervals(groups), RankEvidence({}, {})
        outliers: list[Outlier] = []
        wanted: list[SampleId] = []
        audit = None
        try:
            with self._safeguard(TRACK):
                audit = listed.audit(state.samples) if final and self._writes else None
                wanted = self._watch(audit) if self._writes else []
            wanted = wanted if alone else self._share(wanted)
            with self._safeguard(PREVIEW):
                usual = {optimizer: tracker.usual for optimizer, tracker in state.trackers.items()}
                found = self.examiner.examine(state.backlog, usual, wanted, final)
            evidence = [found] if alone else list(self._ranks.exchange("report", found).values())
            outliers, extreme = self._file(evidence) if self._writes else ([], [])
            if final:
                self._illustrator.finish(state, audit, alone, reader)
            if self._writes:
                self._write(intervals, groups, extreme, final, audit)
                self._say(intervals, groups, outliers, audit)
        finally:
            state.clear_backlog()
        if (on_outlier := self._settings.on_outlier) is not None:
            for outlier in outliers:
                self._safeguard.call_user(on_outlier, outlier)
        return intervals

    def _watch(self, final: listed.Audit | None) -> list[SampleId]:
        """Choose the samples whose details are kept, and return those that want a preview.

        A stream shows each sample once, so those of the latest steps must compete now.
        """
        samples, details, tables = self.state.samples, self.state.details, [table for table, _ in self.state.backlog]
        if final:
            details.watch(final.ranking.watched())
        elif len(samples):
            recent = [table.examples.ids[table.is_identified()] for table in tables]
            details.watch(samples.watched_among(np.concatenate([as_array(list(details.samples)), *recent])))
        return details.wanted(math.inf if final or not tables else tables[-1].facts[-1].step)

    def _file(self, evidence: list[RankEvidence]) -> tuple[list[Outlier], list[Outlier]]:
        """Add the evidence to the details. Returns the backlog's outliers with theirs, and the extreme ones."""
        state, details, names = self.state, self.state.details, self.examiner.context.class_names
        outliers: tuple[list[Outlier], list[Outlier]] = [], []
        with self._safeguard(TRACK):
            known = {key: found for each in evidence for key, found in each.outliers.items()}
            culprits = {each for tracker in state.trackers.values() for each in tracker.detector.watch.culprits()}
            outliers = details.file_outliers(state.backlog, known, culprits)
            for sample, found in (item for each in evidence for item in each.suspects.items()):
                details.show(sample, found)
            for table, _ in state.backlog:
                details.follow(table)
            details.class_names = None if names is None else list(names)
        return outliers

    def _write(
        self,
        intervals: list[Interval],
        groups: dict[int, GroupReport],
        extreme: list[Outlier],
        final: bool,
        audit: listed.Audit | None,
    ) -> None:
        state, reporter = self.state, self._reporter
        is_claimed = bool(intervals or (final and self.console.introduced)) and self._claim()
        with self._safeguard(WRITE):
            if intervals:
                reporter.write_scalars(intervals)
        if not is_claimed:
            return
        with self._safeguard(WRITE):
            if intervals:
                first_step = min(table.facts[0].step for table, _ in state.backlog)
                reporter.write_history(intervals, state.carried, first_step, self._resumed)
                reporter.write_outliers(intervals, extreme)
        with self._safeguard(WRITE):
            reporter.write_groups(groups, TOO_MANY if state.groups.is_refused else None, final)
        with self._safeguard(WRITE):
            illustrate = functools.partial(self._illustrator.keep_up, state.album)
            reporter.write_samples(state.samples, state.details, state.album, illustrate, audit)

    def _say(
        self,
        intervals: list[Interval],
        groups: dict[int, GroupReport],
        outliers: list[Outlier],
        final: listed.Audit | None,
    ) -> None:
        state = self.state
        for table, _ in state.backlog:
            self.console.comment(table, outliers)
        with self._safeguard(WRITE):
            for interval in intervals:
                self.console.follow(interval)
            if final:
                kept, folder = state.details.outliers, self._reporter.folder
                self.console.conclude(state.trackers, groups, kept, final.ranking, folder)

    def _claim(self) -> bool:
        """Whether there is a folder, and it is this run's to write to."""
        if (folder := self._reporter.folder) is not None and not self._is_released:
            with self._safeguard(WRITE):
                if news := self._reporter.claim(self._claimant):
                    self._safeguard.warn(news)
                self.state.previews_folder = formats.absolute(folder.private(self.state.run))
                return True
        return False

    def _notice(self) -> str:
        folder = self._reporter.folder
        if folder is None or self._settings.preview is False or not self._claim():
            return ""
        return f"Previews of the training data are kept in {folder.private(self.state.run)}; preview=False keeps none."

    def checkpoint(self) -> dict[str, Any]:
        """The state, whose previews are now in the folder."""
        self.settle()
        previews = previews_in(self.state.details.stored())
        if any(previews.values()) and self._claim():
            with self._safeguard(WRITE):
                self._reporter.write_previews(self.state.details, self.state.album)
        return self.state.state()

    def release(self) -> None:
        """Leave the folder to other runs."""
        self._is_released = True
        if self._reporter.folder is not None:
            with self._safeguard(WRITE):
                self._reporter.folder.release(self.state.revision)

    def set_base_indices(self, base_indices: Array | None) -> None:
        self.state.samples.base_indices = base_indices

    def save_batches(self, fresh: Backlog) -> None:
        """Store the micro-batches of these steps that have outliers. Collective."""
        own = []
        with self._safeguard("save a batch"):
            own = list(_packed(fresh))
        for number, rows, data in (item for told in self._ranks.exchange("batches", own).values() for item in told):
            if self.state.saved_batches >= self._settings.save_batches:
                return
            self.state.saved_batches += 1
            with self._safeguard(WRITE):
                flagged = fresh[number][1]
                if self._claim():
                    path = self._reporter.write_batch(self.state.saved_batches, flagged[rows[0]].step, data)
                    flagged.update({row: dataclasses.replace(flagged[row], batch_path=path) for row in rows})


def pack_batch(step: int, batch: Any, rows: list[int], ids: list[SampleId | None]) -> bytes:
    """The file of a saved batch, with the rows and samples of its outliers."""
    file = io.BytesIO()
    torch.save({"version": formats.BATCH_VERSION, "step": step, "batch": batch, "rows": rows, "sample_ids": ids}, file)
    return file.getvalue()


def _packed(fresh: Backlog) -> Iterator[tuple[int, list[int], bytes]]:
    """For each of this rank's micro-batches that has outliers: its table, their rows in that, and its file.

    It travels as bytes, so that a batch that cannot be pickled fails here and not between the ranks.
    """
    for number, (table, flagged) in enumerate(fresh):
        for facts, rows in zip(table.facts, table.steps.slices, strict=True):
            start = facts.start
            for batch in facts.own.batches if facts.own else ():
                copy, batch.notes.copy = batch.notes.copy, None
                places, start = range(start, start + batch.size), start + batch.size
                inside = [row for row, o in flagged.items() if rows.start <= row < rows.stop and o.position in places]
                if inside and copy is not None:
                    data = map_batch(lambda value: value.cpu() if hasattr(value, "cpu") else value, copy)
                    positions = [flagged[row].position - places.start for row in inside]
                    ids = [flagged[row].sample_id for row in inside]
                    yield number, inside, pack_batch(facts.step, data, positions, ids)
