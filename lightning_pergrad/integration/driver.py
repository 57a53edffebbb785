"""Driving a `Run` from the events of one `Trainer.fit`."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import IDENTIFY, MEASURE
from lightning_pergrad.base.library_internals import accumulates, logging_step
from lightning_pergrad.base.shadows import Shadow
from lightning_pergrad.integration import trainers
from lightning_pergrad.integration.identity import SampleIdTracker
from lightning_pergrad.integration.outlines import base_indices, outline_of
from lightning_pergrad.integration.pulls import Pulls, takes_iterator
from lightning_pergrad.output.interval import TAGS, Interval
from lightning_pergrad.output.reporter import Destinations
from lightning_pergrad.run.run import Run
from lightning_pergrad.run.selection import held_by

#: The hooks that can reach `.grad` before our `on_before_optimizer_step` has taken the step, and after it.
_BEFORE_OURS = "backward", "on_after_backward", "on_before_optimizer_step"
_AFTER_OURS = "on_before_optimizer_step", "configure_gradient_clipping"


class Driver:
    """With automatic optimization a batch has one backward pass. With manual optimization anything may happen in it."""

    def __init__(self, trainer: Any, run: Run, identity: SampleIdTracker | None, to: Destinations) -> None:
        self._tags = {to.prefix(index) + tag for index in range(to.optimizers) for tag in TAGS}
        self.trainer, self.run, self._ids = trainer, run, identity
        self.automatic = trainer.lightning_module.automatic_optimization
        self._has_later_hook = self.automatic and trainers.has_hook(trainer, *_AFTER_OURS)
        if self.automatic and not trainers.has_hook(trainer, *_BEFORE_OURS):
            run.trust_marks()
        self._measuring = self._armed = self._stepped = False
        #: Whether an optimizer stepped in the latest batch, so that the next one begins a step.
        self._fresh = True
        #: While `optimizer.step` runs, how many times its closure has.
        self._closures: int | None = None
        self._hooks = contextlib.ExitStack()
        #: How many calls of `optimizer.step` are running, and whether the next has been announced by the Trainer.
        self._depth, self._announced = 0, False
        self._pulls: Pulls | None = None
        if identity is not None and takes_iterator(trainer.lightning_module):
            self._pulls = Pulls(run, identity.delivered, trainer.optimizers)
            identity.wrap_iterators(self._pulls.wrap)
        report = functools.partial(run.safeguard.report, MEASURE)
        self._hooks.callback(Shadow(trainer.precision_plugin, "pre_backward", self._before_backward, report).remove)
        if not self.automatic:
            # On all optimizers, since a wrapper such as SAM's steps an inner one that the Trainer does not know.
            self._hooks.callback(register_optimizer_step_pre_hook(self._enter_step).remove)
            self._hooks.callback(register_optimizer_step_post_hook(self._leave_step).remove)
            run.skipper.last_chance = self._before_update

    def start(self) -> None:
        self.run.look_in(self.trainer.train_dataloader, self.trainer.datamodule)
        self._publish([])

    @property
    def every(self) -> int:
        return self.run.cadence.every

    def is_due(self) -> bool:
        """Whether to measure the coming batch. Where the module accumulates by hand, its steps are measured whole."""
        due = trainers.is_due(self.trainer, self.every)
        if self.automatic or self.every == 1:
            return due
        return (due or self._armed) if self._fresh else self._measuring

    def start_batch(self, batch: Any) -> None:
        measuring, origin = self.is_due(), None if self._ids is None else self._ids.origin(batch)
        self._announced = False
        self._armed = not measuring and (self._armed or trainers.is_due(self.trainer, self.every))
        self._measuring, self._stepped, self._closures, self._depth = measuring, False, None, 0
        self.run.skipper.begin()
        if self._pulls is not None:
            self._pulls.start_step(measuring)
        if not measuring:
            self.run.skip()
        elif self._pulls is None:
            self.run.begin(batch, origin, self.trainer.optimizers)

    def before_zero_grad(self) -> None:
        if self.automatic:  # The forward pass is over.
            self._stop_awaiting()
            self.run.pause()
            self.run.restart()

    @torch_internals.not_compiled
    def _before_backward(self, scale: Callable[..., Tensor], loss: Tensor, *args: Any) -> Tensor:
        """`on_before_backward` would come too late: it gets the loss scaled, by code that is not followed."""
        with self.run.together():
            self._stop_awaiting()
            if self.run.is_measuring and not self._closures:
                self.run.pause()
                self.run.watch(loss, self.trainer.accumulate_grad_batches if self.automatic else None)
        return scale(loss, *args)

    def after_backward(self) -> None:
        if self._pulls is not None:
            self._pulls.after_backward()
        if self.automatic:
            self.run.end()
        elif not self._closures:
            self.run.resume()

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """A closure that runs several times counts once, at the weights that the step starts from."""
        repeated = self._stepped if self.automatic else bool(self._closures)
        self._collect(optimizer, repeated)
        if self.automatic and self._measuring and self._has_later_hook and not repeated:
            self.run.await_optimizer(optimizer)
        if self._closures is None:
            self._announced = True
            self.run.resume()
        else:
            self._closures += 1

    def _collect(self, optimizer: Optimizer, repeated: bool) -> None:
        if self.run.is_accumulating:
            return
        self._stepped = True
        if repeated and self.automatic:
            return
        skips = self.run.settings.skip is not None
        if not (self._measuring or skips):
            return
        index = 0 if self.automatic else None if repeated else self._number(optimizer)
        if self._measuring:
            self.run.pause()
            if self.automatic:
                self.run.end()
            self.run.collect(optimizer, index)
            if self.automatic or self.run.ranks.count == 1 or skips:
                self._commit()
        if index is not None:
            self.run.judge(optimizer, index, logging_step(self.trainer))

    def _number(self, optimizer: Optimizer) -> int | None:
        """Which of the Trainer's optimizers this is, or else shares its parameters with."""
        known, held = self.trainer.optimizers, _parameter_ids(optimizer)
        same = (index for index, other in enumerate(known) if other is optimizer)
        sharing = (index for index, other in enumerate(known) if not held.isdisjoint(_parameter_ids(other)))
        return next(itertools.chain(same, sharing), None)

    def _is_own_step(self, optimizer: Optimizer) -> bool:
        """Not one that another optimizer's step encloses, that a backward pass's hook takes, or of another model."""
        return not self._depth and torch_internals.running_pass() < 0 and self._number(optimizer) is not None

    def _enter_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The optimizer's own arithmetic is not worth tracing, but a closure's forward pass is."""
        with self.run.together():
            is_own, self._depth = self._is_own_step(optimizer), self._depth + 1
            if is_own:
                self._closures = 0
                if len(args) < 2 and kwargs.get("closure") is None:
                    self._collect_raw(optimizer)
                    self.run.pause()

    def _leave_step(self, optimizer: Optimizer, *_: Any) -> None:
        with self.run.together():
            self._depth = max(0, self._depth - 1)
            if self._is_own_step(optimizer):
                self._collect_raw(optimizer)
                self._closures, self._announced = None, False
                self.run.resume()

    def _before_update(self, optimizer: Optimizer) -> None:
        """With `skip`, a step must be judged before it is taken, also where only its closure made the gradients."""
        with self.run.together():
            if self._depth == 1 and self._number(optimizer) is not None:
                self._collect_raw(optimizer)

    def _collect_raw(self, optimizer: Optimizer) -> None:
        """The Trainer does not announce the step of an optimizer that it has not wrapped."""
        if not (self._announced or self._closures):
            self._announced = True
            self._collect(optimizer, repeated=False)

    def _commit(self) -> None:
        trainer = self.trainer
        self.run.commit(logging_step(trainer), trainers.is_due(trainer, trainer.log_every_n_steps))

    def _stop_awaiting(self) -> None:
        if self._has_later_hook and self._stepped:
            self.run.stop_awaiting()

    def end_batch(self) -> None:
        self._stop_awaiting()
        self.run.end()
        self._fresh = self._stepped
        if not self.automatic and self.run.ranks.count > 1:
            self._commit()  # Ranks need not agree on which optimizers step, but all of them get here.
        logs = trainers.is_due(self.trainer, self.trainer.log_every_n_steps) or self.run.steps.is_overdue
        if logs and not accumulates(self.trainer):
            self._publish(self.run.report())

    def refresh(self) -> None:
        """Bring `callback_metrics` up to date for a checkpoint or early stopping to monitor."""
        self.run.end()
        if self._ids is not None:
            self._ids.forget()
        self._publish(self.run.intervals())

    def _publish(self, intervals: list[Interval]) -> None:
        """A value that is not known, yet or any more, is NaN."""
        metrics = self.trainer.callback_metrics
        values = dict.fromkeys(sorted(self._tags - metrics.keys()), np.nan)
        for interval in intervals:
            values |= {tag: np.nan for tag in self._tags if tag.startswith(interval.prefix)} | interval.metrics
        metrics.update(zip(values, torch.tensor(list(values.values())).unbind(), strict=True))
        self._tags |= values.keys()

    def start_epoch(self) -> None:
        if self._ids is not None:
            with self.run.safeguard(IDENTIFY):
                self.run.groups.set_dataset(self._ids.only_dataset())
        if self._ids is not None and (datasets := self._ids.datasets()):
            with self.run.safeguard(IDENTIFY):
                self.run.begin_epoch(outline_of(datasets), logging_step(self.trainer))
                self.run.set_dataset(base_indices(datasets[0]) if len(datasets) == 1 else None)

    def close(self, alone: bool) -> None:
        self._hooks.close()
        reader = None
        if self._ids is not None:
            self._ids.forget()
            reader = self._ids.reader(self.run.settings.sample_id, needs_examples=callable(self.run.settings.preview))
        self._publish(self.run.close(alone, reader))


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, held_by([optimizer])))
