"""One fit: the core that `PerGradCallback` and `Monitor` both drive."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pergrad.engine.backward import measuring
from lightning_pergrad.engine.ledger import AGAIN, WRONG_SUM
from lightning_pergrad.engine.options import Options
from lightning_pergrad.engine.parameters import named_tensors
from lightning_pergrad.engine.recorder import Recorder
from lightning_pergrad.engine.results import stacked
from lightning_pergrad.monitor import models, tables
from lightning_pergrad.monitor.assembly import MEASURE, Assembler, Header, averaged
from lightning_pergrad.monitor.batches import BatchReader, Ids
from lightning_pergrad.monitor.bookkeeper import WRITE, Bookkeeper
from lightning_pergrad.monitor.guard import Guard
from lightning_pergrad.monitor.measurement import INCOMPLETE, Measurement
from lightning_pergrad.monitor.ranks import Ranks
from lightning_pergrad.monitor.roster import Roster
from lightning_pergrad.monitor.settings import Settings
from lightning_pergrad.monitor.window import MicroBatch, Share, Window
from lightning_pergrad.ownership.batch import map_batch
from lightning_pergrad.reporting import messages
from lightning_pergrad.reporting.interval import Interval
from lightning_pergrad.reporting.reporter import Outputs
from lightning_pergrad.rules.rows import on_device
from lightning_pergrad.tracking.candidates import Excerpt
from lightning_pergrad.tracking.memory import Memory

#: Shares are held against `.grad` until every optimizer has stepped, or this many steps have been measured.
_CHECKED_STEPS = 8
_HOOKED = "DDP reduces gradients through a communication hook, so their mean is not known exactly"
_NO_MEAN = ".grad is not the mean of the ranks' gradients when the backward pass ends"
_FROM_NOW = "several backward passes reach it, which is allowed for from the next step on"


class Run:
    """For each batch: `begin`, `watch` and `end`. For each step: `collect` for each optimizer, then `commit`.

    Args:
        model: With its wrappers.
        continuous: Gradients are zeroed only at a `restart`.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        memory: Memory,
        outputs: Outputs,
        ranks: Ranks,
        guard: Guard,
        continuous: bool,
    ) -> None:
        self.model, self.settings, self.outputs = models.unwrapped(model), settings, outputs
        self.ranks, self.guard = ranks, guard
        self.roster = Roster(self.model, settings)
        for pattern in settings.unmatched(named_tensors(self.model)):
            guard.warn(f"the pattern {pattern!r} matches no parameter.")
        self.books = Bookkeeper(settings, memory, outputs, ranks, guard)
        self.by_optimizer: dict[int, Measurement] = {}
        self.last: Measurement | None = None
        #: The batch that is going through the model.
        self.current: MicroBatch | None = None
        self._reader, self._window = BatchReader(settings, guard), Window(continuous)
        self._assembler, self._replicators = Assembler(ranks, guard, self.books.candidates), models.replicators(model)
        self._shares: list[tuple[int, Share]] = []
        self.failed = self._several_backwards = False
        self._averaged = True
        self._wrong: set[str] = set()
        self._named: set[str] = set()
        self._coupled: set[str] = set()

    def begin(self, batch: Any, ids: Ids = None, optimizers: Sequence[Optimizer] | None = None) -> None:
        """Start measuring a batch, for the parameters of `optimizers` or for all."""
        self.end()
        with self.guard(MEASURE, self._fail):
            if not self._window.pending and not self.roster.describes(self.model):
                self.roster = Roster(self.model, self.settings)
            settings, size = self.settings, self._reader.size(batch)
            rows = self._reader.rows(batch, size)
            check = len(self.by_optimizer) < self.outputs.optimizers and self._assembler.serial < _CHECKED_STEPS
            options = Options(
                size,
                settings.reduction,
                settings.batch_dim,
                fallback=settings.fallback,
                several_backwards=self._several_backwards,
                check=check,
                totals=False,
                fit=True,
            )
            recorder = Recorder(self.model, self._tensors(optimizers), rows or None, options)
            kept = map_batch(lambda value: value, batch)  # The step may put other tensors in its lists and dicts.
            with measuring():
                micro = MicroBatch(recorder, self._reader.ids(batch, size, ids), self._reader.inputs(rows), kept)
                self._prepare(micro)
            self._window.add(micro)
            self.current = micro
            recorder.open()

    def _prepare(self, micro: MicroBatch) -> None:
        if self._window.pending:
            self._shrink(self._window.pending[-1])
        micro.requested = self._requested(micro)
        if self.books.memory.saved_batches < self.settings.save_batches:
            micro.copy = map_batch(lambda value: value.clone() if isinstance(value, Tensor) else value, micro.batch)

    def _tensors(self, optimizers: Sequence[Optimizer] | None) -> dict[str, Tensor]:
        tensors = self.roster.tensors
        return tensors if optimizers is None else {name: tensors[name] for name in self.roster.trained_by(optimizers)}

    def _shrink(self, micro: MicroBatch) -> None:
        """While gradients accumulate, earlier batches are cut down to their most extreme examples."""
        if micro.excerpt is None and (entries := micro.recorder.ledger.settle()[0]):
            sq_norms = stacked([entry.sq_norms for entry in entries.values()]).sum(0)
            micro.excerpt = tables.excerpt(micro, tables.priorities(sq_norms, micro))
            micro.batch = None

    def _requested(self, micro: MicroBatch) -> Excerpt | None:
        ids, wanted, options = micro.ids, self.books.wanted, micro.recorder.options
        if not wanted or ids is None or (isinstance(ids, Tensor) and not ids.is_cpu):
            return None
        keys = ids.numpy().tolist() if isinstance(ids, Tensor) else ids
        if not (positions := [position for position, key in enumerate(keys) if key in wanted]):
            return None
        device = next(iter(self.roster.tensors.values())).device
        return Excerpt.of(micro.batch, on_device(np.array(positions), device), options.size, options.batch_dim)

    def watch(self, loss: Tensor, factor: Tensor | float = 1.0) -> None:
        """`loss`, which was multiplied by `factor`, is about to be backpropagated."""
        if (micro := self.current) is not None:
            with self.guard(MEASURE, self._fail):
                micro.recorder.watch(loss)
                micro.loss, micro.factor = loss.detach(), factor

    def end(self) -> None:
        """The batch has had its last backward pass."""
        micro, self.current = self.current, None
        if micro is not None:
            micro.recorder.close()
            self._window.prune()
            self._several_backwards |= micro.recorder.ledger.needed_factors
            self._report_errors(micro)

    def _report_errors(self, micro: MicroBatch) -> None:
        errors, micro.recorder.ledger.errors = micro.recorder.ledger.errors, []
        if errors:
            self.guard.report(MEASURE, errors[0])

    def _fail(self) -> None:
        self.failed = True
        self.abandon()

    def abandon(self) -> None:
        """Drop the batches that no optimizer has used yet."""
        micro, self.current = self.current, None
        if micro is not None:
            micro.recorder.close()
        self._window.clear()

    def restart(self) -> None:
        """In a continuous run, the gradients are being zeroed."""
        self._window.restart()

    def collect(self, optimizer: Optimizer | None, index: int | None) -> None:
        """`optimizer` steps on the gradients as they are. Without an `index`, they are only forgotten."""
        with self.guard(MEASURE, self._fail):
            share = self._window.take(self._tensors(None if optimizer is None else [optimizer]))
            self._wrong |= {name for name, reason in share.uncovered.items() if reason == WRONG_SUM}
            share.uncovered |= dict.fromkeys(self._wrong & share.totals.keys(), WRONG_SUM)
            share.uncovered |= {name: _FROM_NOW for name, reason in share.uncovered.items() if reason == AGAIN}
            if index is not None:
                self._shares.append((index, share))

    def commit(self, step: int, logs: bool) -> None:
        """Turn the collected shares into measurements. Collective. Only a step that `logs` may wait for the device."""
        shares, self._shares, seen = self._shares, [], Counter[int]()
        keyed: dict[tuple[int, int], Share] = {}
        headers: dict[tuple[int, int], Header] = {}
        for index, share in shares:
            seen[index] += 1
            with self.guard(MEASURE, self._fail):
                wait = logs or index not in self.by_optimizer
                headers[index, seen[index]] = Header.of(share, self.roster, wait, self._coupled)
                keyed[index, seen[index]] = share
        told, self.failed = self.ranks.tell((headers, self.failed)), False
        failed = any(flag for _, flag in told)
        keys = dict.fromkeys(key for theirs, _ in told for key in theirs)
        if failed:
            self.last = None
        hooked = any(wrapper._comm_hooks for wrapper in self._replicators)
        with measuring():
            for key in keys:
                share, row = keyed.get(key, Share()), [theirs.get(key, Header()) for theirs, _ in told]
                self._averaged &= self.ranks.count == 1 or averaged(row, self.roster)
                no_variance = INCOMPLETE if failed else _HOOKED if hooked else None if self._averaged else _NO_MEAN
                measurement = self._assembler.assemble(share, row, self.roster, step, key[0], no_variance)
                if measurement is not None:
                    self._announce(measurement, key[0])
                    self.last = self.by_optimizer[key[0]] = measurement
                    self.books.add(measurement)
                    self.books.save_batches(share, sum(header.size for header in row[: self.ranks.rank]))

    def _announce(self, measurement: Measurement, index: int) -> None:
        news = {name: reason for name, reason in measurement.uncovered.items() if name not in self._named}
        self._named |= news.keys()
        self._coupled.update(measurement.coupled)
        if self.ranks.rank != 0:
            return
        if index not in self.by_optimizer:
            optimizer = index if self.outputs.optimizers > 1 else None
            coverage, identified = measurement._facts.coverage, measurement.sample_ids is not None
            self.say(messages.coverage_line(coverage, optimizer, identified))
        elif news := {name: reason for name, reason in news.items() if not reason.startswith("measuring failed")}:
            self.guard.warn(f"at step {measurement.step}: {messages.not_measured(news)}")

    def say(self, message: str) -> None:
        if self.ranks.rank == 0:
            with self.guard(WRITE):
                self.outputs.say(message)

    def close(self, alone: bool) -> list[Interval]:
        """Report what is left. Collective, unless this rank must stop `alone`."""
        self.abandon()
        self._shares.clear()
        try:
            return self.books.report(final=True, alone=alone)
        finally:
            if not alone:
                self.ranks.close()
