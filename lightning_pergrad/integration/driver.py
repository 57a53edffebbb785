"""Driving a `Run` from the events of one `Trainer.fit`."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_pergrad.integration import trainers
from lightning_pergrad.integration.identity import Identity, base_indices
from lightning_pergrad.monitor import models
from lightning_pergrad.monitor.bookkeeper import WRITE
from lightning_pergrad.monitor.run import Run
from lightning_pergrad.reporting.interval import Interval
from lightning_pergrad.tracking.reading import Array


class Driver:
    """With automatic optimization a batch has one backward pass. With manual optimization anything may happen in it."""

    def __init__(self, trainer: Any, run: Run, identity: Identity | None) -> None:
        self.trainer, self.run, self.identity = trainer, run, identity
        self.automatic = trainer.lightning_module.automatic_optimization
        self.every = 0
        self._measuring = self._armed = self._stepped = False
        #: Whether an optimizer stepped in the latest batch, so that the next one begins a step.
        self._fresh = True
        #: While `optimizer.step` runs, how many times its closure has.
        self._closures: int | None = None
        self._dataset: tuple[int, Array | None] | None = None
        self._tags: set[str] = set()
        self._hooks = contextlib.ExitStack()
        for optimizer in () if self.automatic else trainer.optimizers:
            self._hooks.callback(optimizer.register_step_pre_hook(self._enter_step).remove)
            self._hooks.callback(optimizer.register_step_post_hook(self._leave_step).remove)

    def start(self) -> None:
        """Training begins, so the model is as compiled as it will be."""
        run = self.run
        self.every = models.cadence(run.model, run.settings.every_n_steps, self.trainer.log_every_n_steps, run.say)

    def is_due(self) -> bool:
        """Whether to measure the coming batch. Where the module accumulates by hand, its steps are measured whole."""
        due = trainers.is_due(self.trainer, self.every)
        if self.automatic or self.every == 1:
            return due
        return (due or self._armed) if self._fresh else self._measuring

    def start_batch(self, batch: Any) -> None:
        measuring, ids = self.is_due(), None if self.identity is None else self.identity.ids(batch)
        self._armed = not measuring and (self._armed or trainers.is_due(self.trainer, self.every))
        self._measuring, self._stepped, self._closures = measuring, False, None
        if measuring:
            self.run.begin(batch, ids, self.trainer.optimizers)
        else:
            self.run.abandon()

    def before_backward(self, loss: Tensor) -> None:
        if self.run.current is not None and not self._closures:
            self._pause()
            self.run.watch(loss, trainers.loss_factor(self.trainer, loss))

    def after_backward(self) -> None:
        if self.automatic:
            self.run.end()
        elif not self._closures:
            self._resume()

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """A closure that runs several times counts once, at the weights that the step starts from."""
        repeated = self._stepped if self.automatic else bool(self._closures)
        self._stepped = True
        if not self._measuring or (repeated and self.automatic):
            return
        self._pause()
        index = next((i for i, known in enumerate(self.trainer.optimizers) if known is optimizer), None)
        if self.automatic:
            self.run.end()
        self.run.collect(optimizer, 0 if self.automatic else None if repeated else index)
        if self.automatic or self.run.ranks.count == 1:
            self._commit()
        if self._closures is None:
            self._resume()
        else:
            self._closures += 1

    def _enter_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The optimizer's own arithmetic is not worth tracing, but a closure's forward pass is."""
        self._closures = 0
        if len(args) < 2 and kwargs.get("closure") is None:
            self._pause()

    def _leave_step(self, *_: Any) -> None:
        self._closures = None
        self._resume()

    def _pause(self) -> None:
        if self.run.current is not None:
            self.run.current.recorder.pause()

    def _resume(self) -> None:
        if self.run.current is not None:
            self.run.current.recorder.resume()

    def _commit(self) -> None:
        trainer = self.trainer
        self.run.commit(trainers.logging_step(trainer), trainers.is_due(trainer, trainer.log_every_n_steps))

    def end_batch(self) -> None:
        self.run.end()
        self._fresh = self._stepped
        if not self.automatic and self.run.ranks.count > 1:
            self._commit()  # Ranks need not agree on which optimizers step, but all of them get here.
        logs = trainers.is_due(self.trainer, self.trainer.log_every_n_steps) or self.run.books.overdue
        if logs and not trainers.accumulates(self.trainer):
            self._publish(self.run.books.report())

    def refresh(self) -> None:
        """Bring `callback_metrics` up to date for a checkpoint or early stopping to monitor."""
        self.run.end()
        if self.identity is not None:
            self.identity.forget()
        self._publish(self.run.books.intervals())

    def _publish(self, intervals: list[Interval]) -> None:
        """A value that is no longer known becomes NaN, except that a noise scale and its bound replace each other."""
        metrics = self.trainer.callback_metrics
        for interval in intervals:
            scalars = interval.scalars
            for tag in [tag for tag in self._tags - scalars.keys() if tag.startswith(interval.prefix)]:
                metrics[tag] = torch.tensor(torch.nan)
                if f"{tag}_lower" in scalars or tag.removesuffix("_lower") in scalars:
                    del metrics[tag]
            metrics.update(zip(scalars, torch.tensor(list(scalars.values())), strict=True))
            self._tags |= scalars.keys()

    def start_epoch(self) -> None:
        """Once a reloaded loader has other samples under the same ids, the table must start again."""
        if self.identity is None or not hasattr(dataset := self.identity.dataset(), "__len__"):
            return
        with self.run.guard(WRITE):
            before, self._dataset = self._dataset, (len(dataset), base_indices(dataset))
            if before is not None and not all(map(np.array_equal, before, self._dataset)):  # type: ignore[arg-type]
                self.run.books.restart_samples(trainers.logging_step(self.trainer))
            if (folder := self.run.outputs.folder) is not None:
                folder.base_indices = self._dataset[1]

    def close(self, alone: bool) -> None:
        self._hooks.close()
        self._publish(self.run.close(alone))
