"""One fit: the core that `PerGradCallback` and `Monitor` both drive.

A batch goes through a `Session` of the engine, and its result waits in the window until an optimizer steps. The step is
then entered in the ledger. At a logging step the entries become tables, which the reports take in.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pergrad.backward.options import Options, Reduction
from lightning_pergrad.base import deepspeed_internals, library_internals, torch_internals
from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.containers import map_batch
from lightning_pergrad.base.containment import MEASURE, TRACK, Safeguard
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.batch.origin import Origin
from lightning_pergrad.engine.history import ModelHistory
from lightning_pergrad.engine.model import MeasuredModel
from lightning_pergrad.engine.parameters import contents
from lightning_pergrad.engine.pieces import PiecewiseSession
from lightning_pergrad.engine.session import Session
from lightning_pergrad.output.interval import Interval
from lightning_pergrad.output.reporter import Destinations
from lightning_pergrad.run import wrappers
from lightning_pergrad.run.batch_reader import BatchReader
from lightning_pergrad.run.cadence import Cadence
from lightning_pergrad.run.group_reader import GroupReader
from lightning_pergrad.run.micro_batch import MicroBatch
from lightning_pergrad.run.progress import Stage, why_idle
from lightning_pergrad.run.reductions import ReductionReader
from lightning_pergrad.run.reports import Reports
from lightning_pergrad.run.selection import Selection
from lightning_pergrad.run.settings import Settings
from lightning_pergrad.run.skipping import Skipper
from lightning_pergrad.run.state import RunState
from lightning_pergrad.run.trails import TrailMaker
from lightning_pergrad.run.window import AccumulationWindow, GradNorms
from lightning_pergrad.run.zero import ZeroWindow
from lightning_pergrad.samples.admission import DatasetOutline
from lightning_pergrad.samples.evidence import Reader
from lightning_pergrad.samples.inputs import InputDescriber
from lightning_pergrad.samples.previews import PreviewContext
from lightning_pergrad.statistics import scatter
from lightning_pergrad.statistics.entries import BatchNotes, Change, StepEntry, TrailEntry
from lightning_pergrad.statistics.measurement import coverage_of
from lightning_pergrad.statistics.ranks import Ranks
from lightning_pergrad.statistics.step_queue import Commit, Key, StepQueue

#: The seconds that a rank which is stopping alone waits for the others' last steps.
_PATIENCE = 10.0
#: A micro-batch's own gradient norm costs a hook on every parameter. After this many steps, one in five pays for it.
_TOTALS_UNTIL, _THEN_EVERY = 1024, 5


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
        state: RunState,
        destinations: Destinations,
        ranks: Ranks,
        safeguard: Safeguard,
        continuous: bool,
        log_every_n_steps: int,
    ) -> None:
        self._engine = deepspeed_internals.engine_in(model)
        if self._engine is not None and settings.skip is not None:
            safeguard.warn("no step is skipped under DeepSpeed, whose optimizer keeps the gradients itself.")
            settings = dataclasses.replace(settings, skip=None)
        self.settings, self.ranks, self.safeguard = settings, ranks, safeguard
        self._model, self._replicators = library_internals.unwrapped(model), wrappers.replicators(model)
        self._is_compiled = functools.cache(lambda: library_internals.is_compiled(model))
        self._selection = Selection(self._model, settings, self._engine)
        for pattern in settings.unmatched(self._selection.all):
            safeguard.warn(f"the pattern {pattern!r} matches no parameter.")
        self._measured, self._history = MeasuredModel(self._model, self._selection.tensors), ModelHistory()
        self._trails = TrailMaker(ranks)
        self._window, self.steps = AccumulationWindow(continuous, self._trails), StepQueue(ranks, safeguard)
        if self._engine is not None and deepspeed_internals.unsupported(self._engine) is None:
            self._window = ZeroWindow(self._engine, self._trails, functools.partial(safeguard.report, MEASURE))
        self._reports = Reports(settings, state, destinations, ranks, safeguard)
        self._console, self._examiner = self._reports.console, self._reports.examiner
        self._reader = BatchReader(settings, safeguard, self._console.say)
        vocabularies = {layer.num_embeddings for layer in self._model.modules() if isinstance(layer, nn.Embedding)}
        self._describer = InputDescriber(self._examiner.context.id_key, vocabularies)
        self.groups = GroupReader(settings.group_source, self._reader, safeguard, self._console.say)
        self.groups.go_on_from(state.groups, ranks.count)
        self.cadence = Cadence(settings.cadence, log_every_n_steps, ranks, self._console.say)
        self.skipper = Skipper(self._model, settings.skip, ranks, safeguard, self._console.say)
        self._current: tuple[Session, MicroBatch] | None = None
        self._collected: dict[Key, StepEntry] = {}
        self._stage, self._commits, self._renamings = Stage.NOTHING, 0, 0
        self._reductions = ReductionReader(safeguard.warn, self._console.say)
        #: Whether steps have several micro-batches or ranks of coupled examples, whose own norms the noise scale needs.
        self._compares_batches = False
        self._is_empty = self._has_failed = self._has_several_backwards = False
        #: Whether the next batch's gradient will be backpropagated in pieces.
        self.expects_pieces = False
        self.look_in(self._model)

    @property
    def is_measuring(self) -> bool:
        """Whether a batch is going through the model."""
        return self._current is not None

    @property
    def in_pieces(self) -> PiecewiseSession | None:
        """The session of the batch that is going through the model, if pieces were expected."""
        session = None if self._current is None else self._current[0]
        return session if isinstance(session, PiecewiseSession) else None

    @property
    def previews(self) -> PreviewContext:
        """What is known for the previews of all examples."""
        return self._examiner.context

    @property
    def is_accumulating(self) -> bool:
        """Whether DeepSpeed, whose loops call `step` after every batch, has yet to come to the end of a step."""
        return self._window.is_accumulating

    def look_in(self, *holders: Any) -> None:
        """Find a tokenizer and the classes' names in these models, loaders and modules."""
        self._examiner.look_in(*holders)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A block with collective calls. If an error skips some of them, the ranks part, so that none waits."""
        return self.safeguard(MEASURE, self._break_off)

    def _break_off(self) -> None:
        self.ranks.part("an error on one of them")
        self._fail()

    def _fail(self) -> None:
        self._has_failed, self._stage = True, Stage.DONE  # The error has had its warning.
        self.abandon()

    # The way of a batch.

    def begin(self, batch: Any, origin: Origin | None = None, optimizers: Sequence[Optimizer] | None = None) -> None:
        """Start measuring a batch, for the parameters of `optimizers` or for all."""
        self.end()
        self._stage = max(self._stage, Stage.BATCH)
        with self.safeguard(MEASURE, self._fail):
            everything, own = contents(self._model)
            if not self._window.pending and not self._selection.describes(everything):
                self._measured.close()
                self._selection = Selection(self._model, self.settings, self._engine)
                self._measured = MeasuredModel(self._model, self._selection.tensors)
            described, tensors = self._reader.read(batch, origin), self._selection.trained_by(optimizers)
            # An empty batch's pass still writes to `.grad`. It is followed as one example, which `end` takes out.
            self._is_empty = not described.size
            described = Batch(1, ()) if self._is_empty else described
            if described.size > 1 and not described.fields and self._is_compiled():
                self._history.graphs.refusal, self._history.graphs.is_eager = Reason(Cause.NO_TENSORS), True
            notes = self._note(described, origin)
            with torch_internals.measuring():
                projection = self.groups.note(described, origin, notes, self._selection.tensors)
            options = Options(
                fallback=self.settings.fallback,
                several_backwards=self._has_several_backwards,
                totals=self._compares_batches and (self._commits < _TOTALS_UNTIL or not self._commits % _THEN_EVERY),
                sums=self.ranks.together and not self._commits,
                losses=True,
                features=origin is not None or self.settings.sample_id is not None,
                projection=projection,
            )
            kind = PiecewiseSession if self.expects_pieces else Session
            session = kind(self._measured, self._history, described.size, options, tensors, self._window)
            micro = MicroBatch(session, described, notes, self._examiner, self._describer)
            self._window.add(micro, tensors)
            self._current = session, micro
            session.open(described, own)
            if self._describer.awaits_roles and session.sees_every_operator:
                micro.find_roles()

    def _note(self, described: Batch, origin: Origin | None) -> BatchNotes:
        """What is noted of a batch before the step gets at it."""
        with torch_internals.measuring():
            rank = self.ranks.rank if self._reports.names_ranks else None
            ids, is_confirmed, prints = self._reader.identify(described, origin, rank)
            notes = BatchNotes(ids, is_confirmed, {}, self.settings.reduction, is_described=self._describer.is_due(ids))
            notes.shares_items = origin is not None and origin.shares_items(described)
            if prints is not None:
                notes.columns["prints"] = prints
            if self._saves_batches:
                notes.copy = map_batch(lambda x: x.clone() if isinstance(x, Tensor) else x, described.data)
        return notes

    @property
    def _saves_batches(self) -> bool:
        return self._reports.state.saved_batches < self.settings.save_batches

    def watch(self, loss: Tensor, divisor: int | None = None, divided_as: Reduction = "mean") -> None:
        """`loss` is about to be backpropagated. See `BatchNotes` for the rest."""
        if self._current is not None:
            self._stage = max(self._stage, Stage.LOSS)
            with self.safeguard(MEASURE, self._fail):
                self._current[1].watch(loss, divisor, divided_as)

    def pause(self) -> None:
        """What runs until `resume` is no forward pass, and not worth tracing."""
        if self._current is not None:
            self._current[0].pause()

    def resume(self) -> None:
        if self._current is not None:
            self._current[0].resume()

    def end(self) -> None:
        """The batch has had its last backward pass."""
        if self._current is None:
            return
        session, micro = self._current
        with self.safeguard(MEASURE, self._fail):
            session.close()
            self._current = None
            result = micro.end()
            if result and not micro.is_watched:
                self.safeguard.warn(
                    "a backward pass ran without monitor.watch(loss), or under a Trainer without manual_backward, "
                    "and was not measured."
                )
            self._stage = max(self._stage, Stage.BACKWARD if result or session.passes else Stage.BATCH)
            if result and not (result.names or result.read_batch):
                self._reader.note_unread()
            if result and self._is_empty:
                self._window.add_stray(GradNorms(result.names, result.sq_norms[:, 0]))
                micro.forget(self._selection.tensors)
            self._window.prune()
            self._window.listen()
            self._has_several_backwards |= session.saw_second_pass
        for error in session.take_errors()[:1]:
            self.safeguard.report(MEASURE, error)

    def abandon(self) -> None:
        """Drop the batches that no optimizer has used yet."""
        self._window.clear()
        self._trails.interrupt()
        if self._current is not None:
            self._current[0].close()  # If this stops halfway, the next call takes the rest of its hooks off.
        self._current = None

    def skip(self) -> None:
        """A batch or a step goes by that is not to be measured."""
        self._stage = max(self._stage, Stage.STEP)
        self.abandon()

    def restart(self) -> None:
        """In a continuous run, the gradients are being zeroed."""
        self._window.restart()

    # The way of a step.

    def inspect(self, optimizer: Optimizer) -> None:
        """`optimizer` is about to step, and `collect` may come only after that."""
        with self.safeguard(MEASURE, self._fail), torch_internals.measuring():
            if tensors := self._selection.trained_by([optimizer]):
                self._trails.optimizers.add(optimizer)
                if self._window.pending:
                    self._window.inspect(tensors)

    @property
    def lacks_optimizer(self) -> bool:
        """Whether the noise scale needs to know the optimizer, and `inspect` has not been shown one."""
        return self._trails.is_on and not self._trails.optimizers

    def trust_marks(self) -> None:
        """None of the user's code runs between the backward pass and `collect`, so `.grad` need not be read again."""
        self._window.is_exposed = False

    def await_optimizer(self, optimizer: Optimizer) -> None:
        """Others' hooks run between `collect` and the optimizer's step. `stop_awaiting` ends that."""
        self._window.listen_until_used(self._selection.trained_by([optimizer]))

    def stop_awaiting(self) -> None:
        if self._window.stop_listening():
            self.steps.doubt_last(Reason(Cause.LATE_PASS))
            self.safeguard.warn(f"the variance is not measured: {Reason(Cause.LATE_PASS)}.", "late pass")

    def collect(self, optimizer: Optimizer | None, index: int | None) -> None:
        """`optimizer` steps on the gradients as they are. Without an `index`, they are only forgotten."""
        if self._is_empty:
            self.end()
        with self.safeguard(MEASURE, self._fail), torch_internals.measuring():
            tensors = self._selection.trained_by(None if optimizer is None else [optimizer])
            self._selection.count_again()
            entry = self._window.take(tensors, self._selection.layers, self.steps.ledger)
            if index is not None:
                self._reductions.settle(index, entry)
                if self._trails.is_on:
                    entry = entry._replace(trail=self._trail(index, optimizer, entry))
                self._collected[index, [key[0] for key in self._collected].count(index)] = entry

    def _trail(self, index: int, optimizer: Optimizer | None, entry: StepEntry) -> TrailEntry | Reason:
        if self.cadence.every > 1:
            return Reason(Cause.NO_LAGS, f"only one in {self.cadence.every} is measured")
        return self._trails.enter(index, optimizer, entry.layers, entry.totals.names, self.steps.ledger)

    def commit(self, step: int, logs: bool) -> None:
        """Turn what was collected into measurements. Collective. Only the first, and one that `logs`, may wait."""
        self._part_under_join()
        why = None
        if self._has_failed:
            why = Reason(Cause.INCOMPLETE)
        elif any(map(library_internals.has_communication_hook, self._replicators)):
            why = Reason(Cause.COMMUNICATION_HOOK)
        entries, self._collected, self._has_failed = self._collected, {}, False
        self._commits += 1
        self.groups.schedule.advance()
        device = next(iter(self._selection.tensors.values())).device
        self.steps.add(Commit(step, self._selection.layers, entries, why), device)
        if logs or self._commits == 1 or (self.ranks.count == 1 and self._history.graphs.refusal):
            self.cadence.review(self._history.graphs)
        with self.safeguard(MEASURE):
            measured = {key[0]: entry for key, entry in entries.items() if entry.batches}
            self._stage = max(self._stage, Stage.DONE if measured else Stage.STEP)
            for optimizer, entry in measured.items():
                self._learn_from(optimizer, entry, logs)
        if self._saves_batches:
            self._save_batches()

    def _learn_from(self, optimizer: int, entry: StepEntry, logs: bool) -> None:
        is_first = optimizer not in self._console.introduced
        if logs or is_first:
            self._history.checks.read(wait=True)
        if is_first:
            self._introduce(optimizer, entry)
            if any(each.change() is each.allowed is Change.CLIPPED for each in entry.comparisons):
                self._console.say(
                    "pergrad: parts of .grad were reduced after the backward pass. The figures are from before."
                )
        has_parts = self.ranks.count > 1 or len(entry.batches) > 1
        if has_parts and not self._compares_batches:
            # Unequal numbers of targets show only on the host.
            self._compares_batches = any(
                batch.notes.shares_items or (batch.coupling() if logs or is_first else batch.coupled)
                for batch in entry.batches
            )
        if (logs or is_first) and not self._trails.is_on:
            coupled = frozenset[Reason]().union(*(batch.coupling() for batch in entry.batches))
            shares_items = any(batch.notes.shares_items for batch in entry.batches)
            why = scatter.mixing(coupled, shares_items, entry.layers.are_synced, self.ranks.count)
            self._trails.is_on = why is not None and (why.cause is Cause.RANKS_COUPLED or not has_parts)

    def _introduce(self, optimizer: int, entry: StepEntry) -> None:
        if (measurement := self.steps.by_optimizer.get(optimizer)) is None:
            return
        coverage = coverage_of(measurement)
        is_identified = all(batch.is_named for batch in entry.batches)
        self._console.introduce(optimizer, coverage, is_identified, self._reader.why_unknown)

    def _save_batches(self) -> None:
        known = len(self._reports.state.backlog)
        self._reports.save_batches(self.digest().backlog[known:])

    def judge(self, optimizer: Optimizer | None, index: int, step: int) -> None:
        """With `skip`, decide on the step that is about to be taken. Collective, and after any `commit` of it."""
        if self.settings.skip is not None:
            self._part_under_join()
            self.skipper.judge(optimizer, index, step, self.digest())

    def _part_under_join(self) -> None:
        if any(map(library_internals.is_under_join, self._replicators)):
            self.ranks.part("under DDP's join, some may run out of batches")

    # The way of the tables.

    def digest(self, timeout: float | None = None) -> RunState:
        """Wait for the device, and bring the run's state up to date."""
        tables = self.steps.drain(timeout)
        self._reports.add(tables)
        if self._reports.state.groups.is_refused:
            self.groups.stop()
        with self.safeguard(TRACK):
            if self._renamings != self._reports.renamings:
                self._describer.forget()
                self._renamings, tables = self._reports.renamings, []
            for table in tables:
                self._describer.remember(table)
            if self._describer.has_other_labels:
                self._examiner.drop_dataset_names()
        return self._reports.state

    def settled(self) -> RunState:
        """The same, with every step in the sample table."""
        self.digest()
        self._reports.settle()
        return self._reports.state

    def intervals(self) -> list[Interval]:
        """For each optimizer that has stepped since the last report, a summary of those steps."""
        self.digest()
        return self._reports.intervals()

    def report(self) -> list[Interval]:
        """Write out the steps since the last report. Collective."""
        with self.safeguard(MEASURE):
            self._history.checks.read(wait=True)
        self._say_what_is_missing(final=False)
        self.digest()
        self.steps.mark_reported()
        return self._reports.report()

    def _say_what_is_missing(self, final: bool) -> None:
        if self.ranks.rank == 0 and (why := why_idle(self._stage, final)) is not None:
            self.safeguard.warn(f"nothing has been measured: {why}", "idle")
        self._reader.say_if_unconfirmed(final)

    def checkpoint(self) -> dict[str, Any]:
        self.digest()
        return self._reports.checkpoint()

    def restore(self, state: RunState) -> None:
        """Go on from `state`, and forget all that came after it."""
        self.steps.drain()
        self._describer.forget()
        self._reports.restore(state)
        self.groups.go_on_from(state.groups, self.ranks.count)

    def begin_epoch(self, outline: DatasetOutline, step: int) -> None:
        """From `step` on, ids are the indices of these datasets."""
        self.digest()
        self._reports.begin_epoch(outline, step)
        self.digest()  # What was known of the samples may be void now.

    def set_dataset(self, base_indices: Array | None) -> None:
        """Ids index a dataset, which may be a `Subset`."""
        self._reports.set_base_indices(base_indices)

    def close(self, alone: bool, reader: Reader | None = None) -> list[Interval]:
        """Report what is left, with previews from the `reader`. Collective, unless this rank must stop `alone`."""
        try:
            self.skipper.close()
            self._window.close()
            self.abandon()
            self._measured.close()
            if not alone:
                self._say_what_is_missing(final=True)
            self.digest(_PATIENCE if alone else None)
            return self._reports.report(final=True, alone=alone, reader=None if alone else reader)
        finally:
            try:
                self.ranks.close(wait=not alone)
            finally:
                self._reports.release()
