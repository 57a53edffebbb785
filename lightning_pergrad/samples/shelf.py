"""The batches that stay on the host after their logging step, so that any of their samples can still be shown.

Who is a suspect, a copy or a neighbour is known only when the fit ends, and not every dataset can be read again.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lightning_pergrad.base.aliases import Array, SampleId
from lightning_pergrad.samples.excerpts import HostRows, KeptExample
from lightning_pergrad.samples.passages import ByPosition
from lightning_pergrad.samples.previews import Seen
from lightning_pergrad.statistics.step_table import StepTable

#: Past either limit, the oldest batches go.
_MAX_BYTES, _MAX_EXAMPLES = 256 << 20, 100_000


class _ShelvedBatch(NamedTuple):
    rows: HostRows
    #: Of the examples that it has: their places in the batch, their samples and their labels.
    places: list[int]
    samples: list[SampleId]
    labels: Array
    step: int
    classes: int


class Shelf:
    """One visit to each sample. Texts are taken again whenever the step has doubled, for their tokens' losses."""

    def __init__(self) -> None:
        self._batches: deque[_ShelvedBatch] = deque()
        self._latest: dict[SampleId, _ShelvedBatch] = {}
        #: The samples that need not be taken again, and the step since which that holds for texts.
        self._fresh: set[SampleId] = set()
        self._fresh_since = 0
        self._nbytes = self._examples = 0
        self._has_been_full = False
        #: Whether large batches are worth keeping whole: there is room, and new samples are still coming.
        self.is_filling = True

    def add(self, tables: Iterable[StepTable]) -> None:
        """Take this rank's batches, while their excerpts are still there."""
        has_news = False
        for table in tables:
            for facts, rows in zip(table.facts, table.steps.slices, strict=True):
                if facts.own is None or not facts.has_ids:
                    continue
                if facts.classes and facts.step > 2 * self._fresh_since:
                    self._fresh, self._fresh_since = set(), facts.step
                if not self._fresh.issuperset(table.examples.ids[rows].tolist()):
                    has_news = True
                    self._add_step(table, rows)
        self.is_filling = has_news and not self._has_been_full

    def _add_step(self, table: StepTable, rows: slice) -> None:
        facts, examples = table.facts_of(rows.start), table.examples
        assert facts.own is not None
        places = examples.positions[rows] - facts.start
        for batch in facts.own.batches:
            kept = None if batch.notes.excerpt is None else batch.notes.excerpt.on_host()
            if kept is not None:
                is_kept = (places >= 0) & (places < batch.size)
                if kept.picked is not None:
                    is_kept &= np.isin(places, kept.picked)
                samples, labels = examples.ids[rows][is_kept].tolist(), examples.labels[rows][is_kept]
                if not self._fresh.issuperset(samples):
                    own = places[is_kept].tolist()
                    self._put(_ShelvedBatch(kept.copy(), own, samples, labels, facts.step, facts.classes))
            places = places - batch.size

    def _put(self, batch: _ShelvedBatch) -> None:
        self._batches.append(batch)
        self._latest.update(zip(batch.samples, itertools.repeat(batch)))
        self._fresh.update(batch.samples)
        self._nbytes += batch.rows.nbytes
        self._examples += len(batch.samples)
        while self._nbytes > _MAX_BYTES or self._examples > _MAX_EXAMPLES:
            oldest, self._has_been_full = self._batches.popleft(), True
            self._nbytes -= oldest.rows.nbytes
            self._examples -= len(oldest.samples)
            for sample in oldest.samples:
                if self._latest.get(sample) is oldest:
                    del self._latest[sample]
                    self._fresh.discard(sample)

    def find(self, samples: Iterable[SampleId]) -> Iterator[tuple[KeptExample, Seen]]:
        """Those of these samples that it has."""
        for sample in samples:
            if (batch := self._latest.get(sample)) is not None:
                at = batch.samples.index(sample)
                label = None if np.isnan(batch.labels[at]) else int(batch.labels[at])
                seen = Seen(sample, batch.step, label, ByPosition(classes=batch.classes))
                yield batch.rows.example(batch.places[at]), seen
