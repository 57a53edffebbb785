"""Bringing measurements to the host at logging steps, and reporting on them."""

import dataclasses
from typing import Any

import numpy as np

from lightning_pergrad.monitor.evidence import Evidence, Place, examine
from lightning_pergrad.monitor.guard import Guard
from lightning_pergrad.monitor.measurement import Measurement, on_host
from lightning_pergrad.monitor.ranks import Ranks
from lightning_pergrad.monitor.settings import Settings
from lightning_pergrad.monitor.window import Share
from lightning_pergrad.ownership.batch import map_batch
from lightning_pergrad.reporting import messages
from lightning_pergrad.reporting.interval import Interval
from lightning_pergrad.reporting.reporter import Outputs, Reporter
from lightning_pergrad.tracking.candidates import Candidates
from lightning_pergrad.tracking.dossiers import KEPT
from lightning_pergrad.tracking.memory import Memory
from lightning_pergrad.tracking.outliers import Outlier, extremity
from lightning_pergrad.tracking.reading import SampleId
from lightning_pergrad.tracking.samples import SampleTable

TRACK, WRITE = "keep its statistics", "write its logs"
#: However rarely the Trainer logs, a report is due once this many bytes or steps wait for one.
_WAITING_BYTES, _WAITING_STEPS = 64 << 20, 1024


class Bookkeeper:
    """`report` and `save_batches` are collective: every rank must call them, whatever has failed on it."""

    def __init__(self, settings: Settings, memory: Memory, outputs: Outputs, ranks: Ranks, guard: Guard) -> None:
        self.settings, self.memory, self.outputs, self.ranks, self.guard = settings, memory, outputs, ranks, guard
        self.candidates = Candidates()
        #: The samples whose previews the dossiers lack.
        self.wanted: frozenset[SampleId] = frozenset()
        self._reporter = Reporter(outputs)
        self._queue: list[Measurement] = []
        self._waiting_bytes = self._waiting_steps = self._unranked = 0
        self._suspects: list[SampleId] = []

    @property
    def overdue(self) -> bool:
        return self._waiting_bytes > _WAITING_BYTES or self._waiting_steps >= _WAITING_STEPS

    def add(self, measurement: Measurement) -> None:
        self._queue.append(measurement)
        self._waiting_bytes += measurement._examples.nbytes + measurement._layers.nbytes
        self._waiting_steps += 1

    def digest(self) -> None:
        """Wait for the device, and bring the running statistics up to date."""
        queue, self._queue = self._queue, []
        with self.guard(TRACK):
            for reading in map(on_host, queue):
                self.memory.add(reading, scores_samples=self.ranks.rank == 0)
                self._unranked += len(reading.norms)

    def intervals(self) -> list[Interval]:
        """For each optimizer that has stepped since the last report, a summary of those steps."""
        self.digest()
        with self.guard(TRACK):
            indices = sorted({reading.optimizer for reading, _ in self.memory.backlog})
            return [Interval.of(self.memory, index, self.outputs.prefix(index)) for index in indices]
        return []

    def report(self, final: bool = False, alone: bool = False) -> list[Interval]:
        """Write out the steps since the last report. After an exception a rank must do so `alone`."""
        intervals, memory, evidence = self.intervals(), self.memory, {}
        self._waiting_bytes = self._waiting_steps = 0
        try:
            with self.guard(TRACK):
                self._choose_suspects()
                evidence = examine(self.candidates, memory, self.wanted, self.settings, self.guard)
            message = evidence, self.wanted
            told = [message] if alone else self.ranks.tell(message)
            self.wanted = told[0][1]
            if self.ranks.rank != 0:
                return intervals
            outliers: list[Outlier] = []
            shown: list[Outlier] = []
            with self.guard(TRACK):
                outliers, shown = self._file({place: item for found, _ in told for place, item in found.items()})
            self._write(intervals, shown, final)
            self._warn(outliers)
        finally:
            memory.backlog, memory.carried = [], []
        for outlier in outliers if self.settings.on_outlier else ():
            self.settings.on_outlier(outlier)  # type: ignore[misc]
        return intervals

    def _choose_suspects(self) -> None:
        """Ranking reads the whole table, so it waits until a part of the table has changed."""
        if self.ranks.rank == 0 and self.outputs.writer is not None and 8 * self._unranked >= len(self.memory.samples):
            self._suspects, self._unranked = self.memory.samples.rank(KEPT).ids, 0
            self.memory.dossiers.watch(self._suspects)
            self.wanted = self.memory.dossiers.wanted()

    def _file(self, evidence: dict[Place, Evidence]) -> tuple[list[Outlier], list[Outlier]]:
        """The backlog's outliers with their evidence, and those among them that the dossiers kept."""
        dossiers, outliers, kept = self.memory.dossiers, [], []
        for reading, flagged in self.memory.backlog:
            for outlier in flagged:
                if (found := evidence.get((reading.serial, outlier.position))) is not None:
                    content = found.preview.content if found.preview else None
                    outlier = dataclasses.replace(
                        outlier, layers=found.layers, first_layer=found.first_layer, preview=content
                    )
                outliers.append(outlier)
                if dossiers.admits(outlier):
                    dossiers.add(outlier, reading, found.preview.stored() if found and found.preview else None)
                    kept.append(outlier)
        if self.outputs.writer is not None:
            dossiers.watch(self._suspects or list(dossiers.samples)[:KEPT])
            readings = {reading.serial: reading for reading, _ in self.memory.backlog}
            for (serial, position), item in evidence.items():
                if (key := readings[serial].sample(position)) is not None and key in dossiers.samples:
                    preview = item.preview and item.preview.stored()
                    dossiers.samples[key] |= {"layers": list(item.layers.items()), "preview": preview}
            dossiers.follow(list(readings.values()))
            self.wanted = dossiers.wanted()
        return outliers, sorted(kept, key=lambda outlier: -extremity(outlier.norm, outlier.threshold))

    def _write(self, intervals: list[Interval], shown: list[Outlier], final: bool) -> None:
        if intervals:
            with self.guard(WRITE):
                self._reporter.write_events(intervals, shown)
            with self.guard(WRITE):
                self._reporter.write_history(intervals, self.memory.carried, self.memory.backlog[0][0].step)
        with self.guard(WRITE):
            self._reporter.rewrite(self.memory, final)

    def _warn(self, outliers: list[Outlier]) -> None:
        for reading, _ in self.memory.backlog:
            if reading.no_variance is not None:
                self.guard.warn(f"step {reading.step} has no variance: {reading.no_variance}.", reading.no_variance)
            if reading.coverage.measured and not reading.overflow and not np.isfinite(reading.norms).all():
                culprits = [o for o in outliers if o.step == reading.step and not np.isfinite(o.norm)]
                self.guard.warn(messages.not_finite(reading.step, culprits), "not finite")

    def restart_samples(self, step: int) -> None:
        """From `step` on, ids stand for other samples."""
        self.digest()
        try:
            self._reporter.archive(self.memory, step)
        finally:
            self.memory.samples, self.memory.dossiers.samples, self._suspects = SampleTable(), {}, []
        if self.ranks.rank == 0:
            self.guard.warn("the dataset has changed, so its sample table is set aside and a new one begins.")

    def save_batches(self, share: Share, start: int) -> None:
        """Store the latest measurement's micro-batches that have outliers. This rank's examples begin at `start`."""
        if self.memory.saved_batches >= self.settings.save_batches:
            return
        self.digest()
        own: list[tuple[Any, int, int]] = []
        with self.guard(TRACK):
            for part in share.parts:
                if any(0 <= outlier.position - start < part.size for outlier in self.memory.backlog[-1][1]):
                    batch = map_batch(lambda value: value.cpu() if hasattr(value, "cpu") else value, part.source.copy)
                    own.append((batch, start, part.size))
                start += part.size
        for batch, start, size in (item for told in self.ranks.tell(own) for item in told):
            if self.memory.saved_batches >= self.settings.save_batches:
                break
            self.memory.saved_batches += 1
            if self.ranks.rank == 0 and self.outputs.folder is not None:
                with self.guard(WRITE):
                    reading, outliers = self.memory.backlog[-1]
                    inside = [outlier for outlier in outliers if 0 <= outlier.position - start < size]
                    rows, ids = [o.position - start for o in inside], [o.sample_id for o in inside]
                    path = self.outputs.folder.save_batch(self.memory.saved_batches, reading.step, batch, rows, ids)
                    outliers[:] = [dataclasses.replace(o, batch_path=path) if o in inside else o for o in outliers]
