"""The measured steps, from the moment that an optimizer takes them until they are in a table.

A single process reads its ledger only when a table is wanted. Several ranks exchange each step's rows as it is taken,
on a thread of their own, so that any one of them can read `last` without the others.
"""

import functools
import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import torch

from lightning_pergrad.base.containment import MEASURE, Safeguard
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.statistics.coverage import Layers
from lightning_pergrad.statistics.entries import StepEntry
from lightning_pergrad.statistics.ledger import Ledger, Page
from lightning_pergrad.statistics.measurement import LocalMeasurement, Measurement
from lightning_pergrad.statistics.ranks import Ranks
from lightning_pergrad.statistics.step_rows import StepRow, read_row
from lightning_pergrad.statistics.step_table import JoinedStep, StepTable, build_table

#: However rarely the Trainer logs, a report is due once this many bytes or steps wait for one.
_WAITING_BYTES, _WAITING_STEPS = 64 << 20, 1024

#: An optimizer, and which of its steps in one batch this is.
Key = tuple[int, int]


class Commit(NamedTuple):
    """What one rank's optimizers did at one step."""

    step: int
    layers: Layers
    entries: Mapping[Key, StepEntry]
    #: Why none of them has a variance.
    no_variance: Reason | None


class StepQueue:
    """Adding a step waits neither for the device nor for the other ranks. Reading one may wait for both."""

    def __init__(self, ranks: Ranks, safeguard: Safeguard) -> None:
        self.ledger = Ledger()
        self._ranks, self._safeguard = ranks, safeguard
        self._local: list[Commit] = []
        self._exchanges: deque[Future[list[tuple[JoinedStep, Measurement]]]] = deque()
        self._joined: list[JoinedStep] = []
        self._last: Measurement | None = None
        self._by_optimizer: dict[int, Measurement] = {}
        self._unreported, self._is_averaged = 0, True
        #: The device and the dtype of the latest measurement.
        self._kind = torch.device("cpu"), torch.float32

    @property
    def last(self) -> Measurement | None:
        self._receive()
        return self._last

    @property
    def by_optimizer(self) -> dict[int, Measurement]:
        self._receive()
        return dict(self._by_optimizer)

    @property
    def is_overdue(self) -> bool:
        """Ranks must agree on this. With several, the ledger is emptied at every step, so only the steps count."""
        return self._unreported >= _WAITING_STEPS or (self._ranks.count == 1 and self.ledger.nbytes > _WAITING_BYTES)

    def mark_reported(self) -> None:
        self._unreported = 0

    def add(self, commit: Commit, device: torch.device) -> None:
        """Collective."""
        self._unreported += 1
        batches = [batch for entry in commit.entries.values() for batch in entry.batches]
        is_double = any(batch.spans["sq_norms"].page.values.dtype == torch.float64 for batch in batches)
        self._kind = device, dtype = device, torch.float64 if is_double else torch.float32
        if self._ranks.count > 1:
            job = functools.partial(self._exchange, commit, self.ledger.send(), device, dtype)
            self._exchanges.append(self._ranks.submit(job))
            return
        self._local.append(commit)
        if commit.no_variance is not None and not batches:
            self._last = None
        for key, entry in commit.entries.items():
            if entry.batches:
                join = functools.partial(_join_alone, commit, key)
                self._last = self._by_optimizer[key[0]] = LocalMeasurement(commit.step, entry, join, device, dtype)

    def doubt_last(self, why: Reason) -> None:
        """The step that was added last turns out to have no variance. This waits for the device and the ranks."""
        self._join()
        if self._joined:
            step = self._joined[-1] = self._joined[-1]._replace(doubt=why)
            self._last = self._by_optimizer[step.optimizer] = Measurement(step._replace(own=None), *self._kind)

    def drain(self, timeout: float | None = None) -> list[StepTable]:
        """The steps since the last call. A rank that must stop alone gives the others a `timeout`."""
        self._join(timeout)
        joined, self._joined, tables = self._joined, [], []
        with self._safeguard(MEASURE):
            joined = [step for step in joined if any(row.sizes for row in step.rows)]
            joined.sort(key=lambda step: step.optimizer)
            for _, alike in itertools.groupby(joined, lambda step: (step.optimizer, step.layers)):
                tables.append(build_table(list(alike)))
        return tables

    def _join(self, timeout: float | None = None) -> None:
        self._receive(timeout)
        local, self._local = self._local, []
        with self._safeguard(MEASURE):
            if local:
                self.ledger.send()
            self._joined += [_join_alone(commit, key) for commit in local for key in commit.entries]

    def _receive(self, timeout: float | None = None) -> None:
        while self._exchanges:
            with self._safeguard(MEASURE, self._exchanges.clear if timeout else None):
                for joined, measurement in self._exchanges.popleft().result(timeout):
                    self._joined.append(joined)
                    self._last = self._by_optimizer[joined.optimizer] = measurement

    @np.errstate(all="ignore")
    def _exchange(
        self, commit: Commit, pages: list[Page], device: torch.device, dtype: torch.dtype
    ) -> list[tuple[JoinedStep, Measurement]]:
        """A job of the ranks: each optimizer step in which any of them had examples."""
        for page in pages:
            if page.is_travelling and self._ranks.has_thread:
                torch.accelerator.set_device_index(page.device)  # A new thread would open a context on GPU 0.
            _ = page.on_host
        rows, why = self._gather(commit, {key: entry.uncovered(on_host=True) for key, entry in commit.entries.items()})
        # What one rank could not measure, all must leave out.
        uncovered = {key: {n: r for row in rows[key].values() for n, r in row.uncovered.items()} for key in rows}
        if any(row.uncovered.keys() != uncovered[key].keys() for key in rows for row in rows[key].values()):
            rows, why = self._gather(commit, uncovered)
        found = []
        for key, by_rank in rows.items():
            start = sum(row.size for rank, row in by_rank.items() if rank < self._ranks.rank)
            theirs = list(by_rank.values())
            if any(row.size for row in theirs):
                doubt = self._doubt(theirs, commit.layers, why)
                own, ranks = commit.entries.get(key), tuple(by_rank)
                step = JoinedStep(commit.step, key[0], commit.layers, theirs, doubt, own, start, ranks)
                found.append((step, Measurement(step._replace(own=None), device, dtype)))
        return found

    def _gather(
        self, commit: Commit, uncovered: Mapping[Key, Mapping[str, Reason]]
    ) -> tuple[dict[Key, dict[int, StepRow]], Reason | None]:
        """Each step's rows by rank, and any rank's reason against a variance."""
        own = {key: read_row(entry, uncovered[key]) for key, entry in commit.entries.items()}
        told = self._ranks.all_gather_object(f"step {commit.step}", (own, commit.no_variance))
        rows: dict[Key, dict[int, StepRow]] = {}
        for rank, (theirs, _) in told.items():
            for key, row in theirs.items():
                rows.setdefault(key, {})[rank] = row
        return rows, next((why for _, why in told.values() if why), None)

    def _doubt(self, rows: Sequence[StepRow], layers: Layers, why: Reason | None) -> Reason | None:
        if self._ranks.parted is not None:
            return Reason(Cause.PARTED, self._ranks.parted)
        self._is_averaged &= _is_averaged(rows, layers)
        if why := why or next((row.no_variance for row in rows if row.no_variance), None):
            return why
        if len(rows) < self._ranks.count:
            return Reason(Cause.RANKS_DIFFER)
        return None if self._is_averaged else Reason(Cause.NOT_AVERAGED)


@np.errstate(all="ignore")
def _join_alone(commit: Commit, key: Key) -> JoinedStep:
    entry = commit.entries[key]
    row = read_row(entry, entry.uncovered(on_host=True))
    return JoinedStep(commit.step, key[0], commit.layers, [row], commit.no_variance or row.no_variance, entry, 0)


def _is_averaged(rows: Sequence[StepRow], layers: Layers) -> bool:
    """Whether `.grad` is the mean of the ranks' gradients, as far as the probes tell. It could also be their sum."""
    want, got = 0.0, 0.0
    for name in set(rows[0].probes).intersection(*(row.probes for row in rows)):
        gradients, counts = zip(*(row.probes[name] for row in rows), strict=True)
        want += float(np.square(np.mean(gradients, 0)).sum())
        got += sum(counts) if name in layers.sharded else counts[0]
    return not abs(got - want) > 0.25 * want
