"""Driving a `Monitor` from one `train` of a transformers `Trainer`.

Its callbacks see neither batches nor losses, so some of its methods are shadowed on the Trainer's own objects.
"""

import contextlib
import dataclasses
import functools
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.api.monitor import Monitor
from lightning_pergrad.backward.options import Reduction
from lightning_pergrad.base.containment import IDENTIFY, MEASURE, WRITE
from lightning_pergrad.base.library_internals import GENERATE
from lightning_pergrad.base.shadows import Shadow
from lightning_pergrad.influence.explanation import Explanation
from lightning_pergrad.integration import after_fit, libraries
from lightning_pergrad.integration.accelerated import BatchOrigins
from lightning_pergrad.integration.cached_losses import CachedLosses
from lightning_pergrad.integration.outlines import base_indices, outline_of
from lightning_pergrad.integration.report_to import TrainerBoard, TrainerReporters
from lightning_pergrad.integration.rollouts import Rollouts
from lightning_pergrad.integration.row_names import LOST, RowNames
from lightning_pergrad.output import formats
from lightning_pergrad.output.reporter import Destinations
from lightning_pergrad.run import reductions
from lightning_pergrad.samples.evidence import Reader

_SUPPORTED = ("NO", "FSDP", "DEEPSPEED", "MULTI_")


def obstacle(trainer: Any) -> str | None:
    """What keeps this Trainer's gradients from being measured, apart from its model."""
    if trainer is None:
        return "a loop that is not a transformers.Trainer"
    if not (kind := trainer.accelerator.distributed_type.value).startswith(_SUPPORTED):
        return str(kind)
    if getattr(getattr(trainer.accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
        return "tensor, context or sequence parallelism"
    return None


class Training(Monitor):
    """Counts steps as the Trainer's logs do, from 1."""

    _is_automatic = True

    def __init__(
        self, trainer: Any, callback: object, log_dir: Any, log_every_n_steps: int | None, **settings: Any
    ) -> None:
        self._trainer, self._callback = trainer, callback
        self.reporters = TrainerReporters(trainer)
        loggers: list[Any] = [self.reporters]
        writer, args = self.reporters.writer(), trainer.args
        if log_dir is None and args.push_to_hub:  # The Hub gets all of `output_dir` but such names.
            log_dir = os.path.join(args.output_dir, "_logs")
        if writer is not None:
            loggers.append(TrainerBoard(writer))
        log_dir = log_dir or (args.output_dir if writer is None else writer.get_logdir())
        every = log_every_n_steps or int(trainer.state.logging_steps) or 500
        settings |= libraries.implied_settings(trainer, settings)
        super().__init__(trainer.model_wrapped, log_dir, log_every_n_steps=every, loggers=loggers, **settings)
        self._shadows = contextlib.ExitStack()
        self._origins = BatchOrigins(self._run.settings.format)
        self._names: RowNames | None = None
        self._cached = CachedLosses(trainer, self._run, self._report_error)
        self._shadows.callback(self._cached.close)
        self._rollouts = Rollouts() if libraries.generates(trainer) else None
        #: Ends the measuring of the running training step's batch. `None` between those steps.
        self._step_end: contextlib.ExitStack | None = None
        #: What `compute_loss` last gave in this training step.
        self._computed: Any = None

    def start(self, loader: Any, checkpoint: str | None) -> None:
        trainer, safeguard = self._trainer, self._run.safeguard
        if checkpoint is not None and (path := Path(checkpoint, self._file)).exists():
            with safeguard("continue the checkpoint's statistics"):
                self.load_state_dict(torch.load(path, weights_only=True))
        self._run.look_in(trainer, loader)
        self._run.previews.exchange_of = libraries.exchange_reader(trainer)
        with safeguard(IDENTIFY):
            self._follow(loader)
        self._shadow(trainer, "get_resumed_dataloader", self._resume_loader)
        self._shadow(trainer, "get_batch_samples", functools.partial(self._unless_ended, self._fetch))
        self._shadow(trainer, "training_step", functools.partial(self._unless_ended, self._train_on))
        self._shadow(trainer, "compute_loss", self._compute)
        self._shadow(trainer.accelerator, "backward", self._backward)
        # The reporters end their runs in their own `on_train_end`, which comes before ours.
        self._shadow(trainer.callback_handler, "on_train_end", self._end)

    def _follow(self, loader: Any) -> None:
        trainer, settings = self._trainer, self._run.settings
        self._names = RowNames(trainer, loader, settings.format)
        self._run.groups.set_dataset(self._names.indexed)
        self._origins = BatchOrigins(self._names.format)
        self._origins.follow(loader)
        self._run.set_dataset(base_indices(trainer.train_dataset))
        if self._names.is_lost and settings.sample_id is None and trainer.is_world_process_zero():
            self._run.safeguard.warn(LOST)
        if self._rollouts is not None and libraries.generates_in_order(trainer):
            self._shadow(trainer, GENERATE, self._rollouts.generate)

    def _shadow(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        if hasattr(owner, name):
            self._shadows.callback(Shadow(owner, name, function, self._report_error).remove)

    def _unless_ended(self, function: Callable[..., Any], method: Callable[..., Any], *args: Any) -> Any:
        """The Trainer tells its callbacks neither of an exception nor of their removal."""
        if self._callback not in self._trainer.callback_handler.callbacks:
            self.stop(alone=True)
            return method(*args)
        try:
            return function(method, *args)
        except BaseException:
            with contextlib.suppress(Exception):  # It must not take the place of the one that is on its way up.
                self.stop(alone=True)
            raise

    def _report_error(self, error: Exception) -> None:
        with self._run.safeguard(MEASURE):
            raise error

    def _destinations(self, *args: Any) -> Destinations:
        """The Trainer may upload its `output_dir`, and advice names its own argument."""
        to, uploaded = super()._destinations(*args), Path(self._trainer.args.output_dir)
        self._to = dataclasses.replace(to, uploaded=uploaded, accumulation="gradient_accumulation_steps")
        return self._to

    def _due(self, every: int) -> bool:
        return every > 0 and self._step % every == 0

    def begin_epoch(self) -> None:
        self._origins.begin_epoch()
        tapped = self._origins.tapped
        if tapped is not None and self._run.settings.sample_id is None and not self._closed:
            with self._run.safeguard(IDENTIFY):
                self._run.begin_epoch(outline_of([tapped.original.dataset]), self._trainer.state.global_step + 1)

    def _resume_loader(self, method: Callable[..., Any], *args: Any) -> Any:
        loader = method(*args)
        with self._run.safeguard(IDENTIFY):
            self._origins.follow(loader)
        return loader

    def _fetch(self, method: Callable[..., Any], epoch_iterator: Any, *args: Any) -> Any:
        def note(batch: Any) -> Any:
            with self._run.safeguard(IDENTIFY):
                self._origins.note(batch)
            return batch

        self._origins.begin_step()
        return method(map(note, epoch_iterator), *args)

    def _train_on(self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any) -> Any:
        self._step, origin = self._trainer.state.global_step + 1, None
        with self._run.safeguard(IDENTIFY):
            if self._names is not None:
                origin = self._names.named(self._origins.take(inputs), inputs)
        self._run.expects_pieces = self._cached.apply_to(inputs)
        try:
            with contextlib.ExitStack() as self._step_end:
                if self._rollouts is None:
                    self._step_end.enter_context(self._capture(inputs, origin))
                else:  # These are prompts. The batch is what the loss is computed from.
                    self._rollouts.prompts = origin
                result = method(model, inputs, *args)
        finally:
            self._step_end = None
            if self._rollouts is not None:
                self._rollouts.prompts = None
        self._computed = None
        if self._trainer.accelerator.sync_gradients:
            self.step()
        return result

    def _compute(self, method: Callable[..., Any], *args: Any) -> Any:
        if self._rollouts is not None and self._step_end is not None:
            model, inputs, *rest = args
            inputs, origin = self._rollouts.take(inputs)
            self._step_end.enter_context(self._capture(inputs, origin))
            args = (model, inputs, *rest)
        result = method(*args)
        self._computed = result if self._run.is_measuring else None
        return result

    def _backward(self, method: Callable[..., Any], loss: Tensor, *args: Any) -> Any:
        if self._run.is_measuring:
            with self._run.safeguard(MEASURE):
                watched, divided_as = self._as_written(loss)
                self._run.watch(watched, None, divided_as)
        self._run.pause()  # Under DeepSpeed, the optimizer steps in here.
        try:
            return method(loss, *args)
        finally:
            self._run.resume()

    def _as_written(self, loss: Tensor) -> tuple[Tensor, Reduction]:
        """The Trainer divides a micro-batch's mean by their number. A loss that it leaves has been divided already."""
        if isinstance(self._computed, Tensor) and (self._run.in_pieces or reductions.is_quotient(loss, self._computed)):
            return self._computed, "mean"
        return loss, "step_mean"

    def report(self) -> None:
        """Collective."""
        if self._every and not self._closed:
            with self._run.together():
                self._run.report()

    @property
    def _file(self) -> str:
        return f"{formats.label(self._run.settings.name)}.pt"

    def save(self) -> None:
        """Put the running statistics in the checkpoint that has just been saved."""
        folder = Path(self._trainer.args.output_dir, f"checkpoint-{self._trainer.state.global_step}")
        if folder.is_dir():
            with self._run.safeguard(WRITE), io.BytesIO() as file:
                torch.save(self.state_dict(), file)
                formats.write(folder / self._file, file.getvalue())

    def _end(self, method: Callable[..., Any], *args: Any) -> Any:
        settings, reader = self._run.settings, None
        if self._names is not None and self._rollouts is None:
            by = functools.partial(self._origins.reader, needs_examples=callable(settings.preview))
            reader = self._names.reader(by(None), settings.sample_id) or by(settings.sample_id)
        self.stop(alone=False, reader=reader)
        return method(*args)

    def explain(self, count: int) -> Explanation | None:
        """The worst rows of the Trainer's `eval_dataset`. Collective."""
        run, is_first = self._run, self._trainer.is_world_process_zero()
        with run.safeguard(after_fit.EXPLAIN):
            request = after_fit.ExplainRequest.of_run(count, run.settings, run.digest().run, self._to, is_first)
            return after_fit.explain_transformers(self._trainer, request)
        return None

    def stop(self, alone: bool, reader: Reader | None = None) -> None:
        """Write what is left, and give the Trainer back its methods. Collective, unless this rank stops `alone`."""
        try:
            self._close(alone, reader)
            self.reporters.add_to_history()
        finally:
            self._shadows.close()
            self._origins.close()
            self._computed = None
