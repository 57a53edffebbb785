"""One fit: the core that `PerGradCallback` and `Monitor` both drive."""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pergrad.backward.options import Options, Reduction
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containers import map_batch
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.batch.origin import Origin
from lightning_pergrad.engine.history import ModelHistory
from lightning_pergrad.engine.model import MeasuredModel
from lightning_pergrad.engine.parameters import contents
from lightning_pergrad.engine.session import Session
from lightning_pergrad.monitor import models, reductions, scatter
from lightning_pergrad.monitor.assembly import Commit, Key, local_coverage
from lightning_pergrad.monitor.batches import BatchReader
from lightning_pergrad.monitor.cadence import Cadence
from lightning_pergrad.monitor.guard import MEASURE, Guard
from lightning_pergrad.monitor.measurement import on_host
from lightning_pergrad.monitor.microbatch import BatchContents, MicroBatch
from lightning_pergrad.monitor.parameters import ParameterIndex
from lightning_pergrad.monitor.progress import Progress, Stage
from lightning_pergrad.monitor.rank_step import NamedValues, RankStep
from lightning_pergrad.monitor.ranks import Ranks
from lightning_pergrad.monitor.reports import Reports
from lightning_pergrad.monitor.saving import save_batches
from lightning_pergrad.monitor.settings import Settings
from lightning_pergrad.monitor.skipping import Skipper
from lightning_pergrad.monitor.window import AccumulationWindow
from lightning_pergrad.reporting.interval import Interval
from lightning_pergrad.reporting.reporter import Outputs
from lightning_pergrad.stats.inputs import summarise
from lightning_pergrad.tracking.state import RunState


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
        outputs: Outputs,
        ranks: Ranks,
        guard: Guard,
        continuous: bool,
        log_every_n_steps: int,
    ) -> None:
        self.model, self.settings, self.ranks, self.guard = models.unwrapped(model), settings, ranks, guard
        self._index = ParameterIndex(self.model, settings)
        for pattern in settings.unmatched(self._index.all):
            guard.warn(f"the pattern {pattern!r} matches no parameter.")
        self.reports, self._progress = Reports(settings, state, outputs, ranks, guard), Progress()
        self.reports.examiner.look_in(self.model)
        self._measured, self._history = MeasuredModel(self.model, self._index.tensors), ModelHistory()
        self._reader = BatchReader(settings, guard, self.reports.console.say)
        self._window, self._is_empty = AccumulationWindow(continuous), False
        self.skipper = Skipper(self.model, self.reports, guard)
        #: Whether steps have several micro-batches or ranks of coupled examples, whose own norms the noise scale needs.
        self._compares_batches = False
        self.cadence = Cadence(settings.cadence, log_every_n_steps, ranks, self.reports.console.say)
        self._is_compiled = functools.cache(lambda: models.is_compiled(model))
        self._replicators = models.replicators(model)
        self._current: tuple[Session, MicroBatch] | None = None
        self._collected: dict[Key, RankStep] = {}
        self._commits = 0
        #: The losses of the first step.
        self._watched: list[reductions.Watched] = []
        self._failed = self._several_backwards = False

    @property
    def is_measuring(self) -> bool:
        """Whether a batch is going through the model."""
        return self._current is not None

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A block with collective calls. If an error skips some of them, the ranks part, so that none waits."""
        return self.guard(MEASURE, self._break_off)

    def _break_off(self) -> None:
        self.ranks.part("an error on one of them")
        self._fail()

    def begin(self, batch: Any, origin: Origin | None = None, optimizers: Sequence[Optimizer] | None = None) -> None:
        """Start measuring a batch, for the parameters of `optimizers` or for all."""
        self.end()
        self._progress.reach(Stage.BATCH)
        with self.guard(MEASURE, self._fail):
            everything, own = contents(self.model)
            if not self._window.pending and not self._index.describes(everything):
                self._measured.close()
                self._index = ParameterIndex(self.model, self.settings)
                self._measured = MeasuredModel(self.model, self._index.tensors)
            described, tensors = self._reader.read(batch, origin), self._index.trained_by(optimizers)
            # An empty batch's pass still writes to `.grad`. It is followed as one example, which `end` takes out.
            self._is_empty, size = not described.size, described.size or 1
            described = Batch(1, ()) if self._is_empty else described
            if size > 1 and not described.fields and self._is_compiled():
                self._history.graphs.refusal, self._history.graphs.is_eager = Reason(Cause.NO_TENSORS), True
            options = Options(
                fallback=self.settings.fallback,
                several_backwards=self._several_backwards,
                totals=self._compares_batches and scatter.takes_totals(self._commits),
                sums=self.ranks.together and not self._commits,
                losses=True,
                features=origin is not None or self.settings.sample_id is not None,
            )
            session = Session(self._measured, self._history, size, options, tensors, self._window)
            with torch_internals.measuring():
                for earlier in self._window.pending[-1:]:
                    earlier.shrink()
                micro = MicroBatch(session, described, self._note(described, origin), self.reports.examiner)
            self._window.add(micro, tensors)
            self._current = session, micro
            session.open(described, own)
            micro.find_roles()

    def _note(self, described: Batch, origin: Origin | None) -> BatchContents:
        batch, ids, copy = described.data, self._reader.ids(described, origin), None
        if self._saves_batches:
            copy = map_batch(lambda value: value.clone() if isinstance(value, Tensor) else value, batch)
        return BatchContents(ids, summarise(described.flattened(), ids is not None), copy)

    @property
    def _saves_batches(self) -> bool:
        return self.reports.state.saved_batches < self.settings.save_batches

    def watch(self, loss: Tensor, factor: Tensor | float = 1.0, reduction: Reduction | None = None) -> None:
        """`loss`, which was multiplied by `factor`, is about to be backpropagated."""
        if self._current is not None:
            self._progress.reach(Stage.LOSS)
            with self.guard(MEASURE, self._fail):
                if not self._commits and (reduction or self.settings.reduction) == "mean":
                    self._watched.append(reductions.Watched(reductions.terms_of(loss), self._current[0].size, factor))
                self._current[1].watch(loss, factor, reduction)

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
        with self.guard(MEASURE, self._fail):
            session.close()
            self._current = None
            if (result := micro.end()) and not micro.is_watched:
                self.guard.warn(
                    "a backward pass ran without monitor.watch(loss), or under a Trainer without manual_backward, "
                    "and was not measured."
                )
            self._progress.reach(Stage.BACKWARD if result or session.passes else Stage.BATCH)
            if result is not None and result.uncovered and not (result.names or result.read_batch):
                self._reader.note_unread()
            if result and self._is_empty:
                self._window.add_stray(NamedValues(result.names, result.sq_norms[:, 0]))
                micro.forget(self._index.tensors)
            self._window.prune()
            self._several_backwards |= session.saw_second_pass
        for error in session.take_errors()[:1]:
            self.guard.report(MEASURE, error)

    def _fail(self) -> None:
        self._failed = True
        self._progress.reach(Stage.DONE)  # The error has had its warning.
        self.abandon()

    def abandon(self) -> None:
        """Drop the batches that no optimizer has used yet."""
        self._window.clear()
        if self._current is not None:
            self._current[0].close()  # If this stops halfway, the next call takes the rest of its hooks off.
        self._current = None

    def skip(self) -> None:
        """A batch or a step goes by that is not to be measured."""
        self._progress.reach(Stage.STEP)
        self.abandon()

    def restart(self) -> None:
        """In a continuous run, the gradients are being zeroed."""
        self._window.restart()

    def collect(self, optimizer: Optimizer | None, index: int | None) -> None:
        """`optimizer` steps on the gradients as they are. Without an `index`, they are only forgotten."""
        if self._is_empty:
            self.end()
        with self.guard(MEASURE, self._fail), torch_internals.measuring():
            step = self._window.take(self._index.trained_by(None if optimizer is None else [optimizer]))
            if index is not None:
                self._collected[index, Counter(key[0] for key in self._collected)[index]] = step

    def commit(self, step: int, logs: bool) -> None:
        """Turn what was collected into measurements. Collective. Only the first, and one that `logs`, may wait."""
        self._part_under_join()
        hooked = any(wrapper._comm_hooks for wrapper in self._replicators)
        why = Reason(Cause.INCOMPLETE) if self._failed else Reason(Cause.COMMUNICATION_HOOK) if hooked else None
        commit = Commit(self._commits, step, self._collected, self._index, why)
        self._commits, self._collected, self._failed = self._commits + 1, {}, False
        self.reports.steps.add(commit)
        if logs or self._commits == 1 or (self.ranks.count == 1 and self._history.graphs.refusal):
            self.cadence.review(self._history.graphs)
        with self.guard(MEASURE), torch_internals.measuring():
            firsts = {key[0]: own for key, own in commit.steps.items() if own.parts}
            self._progress.reach(Stage.DONE if firsts else Stage.STEP)
            self._offer(commit)
            firsts = {index: own for index, own in firsts.items() if index not in self.reports.console.introduced}
            if logs or firsts:
                self._history.checks.read(wait=True)
            for index, own in firsts.items():
                self._introduce(index, own)
            self._compares_batches = self._compares_batches or any(
                scatter.compares_batches(own, self.ranks.count, may_wait=logs or bool(firsts))
                for own in commit.steps.values()
            )
        if self._saves_batches:
            save_batches(commit, self.reports)

    def judge(self, optimizer: Optimizer | None, index: int, step: int) -> None:
        """With `skip`, decide on the step that is about to be taken. Collective, and after any `commit` of it."""
        if self.settings.skip is not None:
            self._part_under_join()
            self.skipper.judge(optimizer, index, step)

    def _part_under_join(self) -> None:
        if any(wrapper._join_config.enable for wrapper in self._replicators):
            self.ranks.part("under DDP's join, some may run out of batches")

    def _offer(self, commit: Commit) -> None:
        for key, own in commit.steps.items():
            start = 0
            for part in own.parts:
                if part.kept is not None:
                    self.reports.examiner.candidates.add(commit.serial(key), start, part.kept)
                start += part.result.size

    def _introduce(self, index: int, own: RankStep) -> None:
        shared = self.reports.steps.by_optimizer.get(index) if self.ranks.count > 1 else None
        coverage = local_coverage(own, self._index) if shared is None else on_host(shared).coverage
        watched, self._watched = self._watched, []
        is_bent = any(why.cause is Cause.BENT_LOSS for why in coverage.coupled)  # Then it sums no examples.
        if self.ranks.rank == 0 and not is_bent and (message := reductions.misfit(watched)):
            self.guard.warn(message)
        identified = all(part.ids is not None for part in own.parts)
        self.reports.console.introduce(index, coverage, identified, self._reader.why_unknown)

    def report(self) -> list[Interval]:
        """Write out the steps since the last report. Collective."""
        with self.guard(MEASURE):
            self._history.checks.read(wait=True)
        self._say_if_idle(final=False)
        return self.reports.report()

    def _say_if_idle(self, final: bool) -> None:
        if self.ranks.rank == 0 and (why := self._progress.why_idle(final)) is not None:
            self.guard.warn(f"nothing has been measured: {why}", "idle")

    def close(self, alone: bool) -> list[Interval]:
        """Report what is left. Collective, unless this rank must stop `alone`."""
        try:
            self.skipper.close()
            self.abandon()
            self._measured.close()
            if not alone:
                self._say_if_idle(final=True)
            return self.reports.report(final=True, alone=alone)
        finally:
            self.ranks.close()
            if not alone:
                self.ranks.join()
