"""`Monitor`: the callback's tracking and logging, for Fabric and plain loops."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from lightning_pergrad.backward.options import Reduction, check_count
from lightning_pergrad.base.containment import WRITE, Safeguard
from lightning_pergrad.batch.description import Examples
from lightning_pergrad.batch.origin import Origin
from lightning_pergrad.engine.hook_count import own_hooks
from lightning_pergrad.output import formats
from lightning_pergrad.output.loggers import Loggers
from lightning_pergrad.output.reporter import Destinations
from lightning_pergrad.run import wrappers
from lightning_pergrad.run.queries import Queries
from lightning_pergrad.run.run import Run
from lightning_pergrad.run.settings import (
    BatchSize,
    GroupSource,
    OnOutlier,
    Patterns,
    PreviewSource,
    SampleIdSource,
    Settings,
    Skip,
)
from lightning_pergrad.run.state import RunState
from lightning_pergrad.samples.evidence import Reader
from lightning_pergrad.statistics.measurement import Measurement
from lightning_pergrad.statistics.ranks import Ranks

#: A run's hook is on every optimizer, from the end of a measured batch until `step`, or until one has been seen.
_HOOKS: dict["weakref.ref[Run]", RemovableHandle] = {}


class Monitor(Queries):
    """Measures every step of a training loop, and writes what `PerGradCallback` would.

    ```python
    with Monitor(model, "logs") as monitor:
        for x, y in loader:
            with monitor.capture((x, y)):
                monitor.watch(loss_fn(model(x), y)).backward()
            optimizer.step()
            monitor.step()
            optimizer.zero_grad()
    ```

    Args:
        model: The model as it is trained, with its DDP, DeepSpeed or Fabric wrapper. With two optimizers, give each
            network a monitor of its own.
        log_dir: Where TensorBoard's events and the `pergrad` folder go, which may be a URL. By default that is the
            run's folder under the `loggers`, and without those nothing is written.
        log_every_n_steps: How often results are brought to the host and written.
        distributed: Whether all processes of the default group train this model together, and each has a monitor.
        loggers: Fabric's or Lightning's, such as `fabric.loggers`. They get the scalars and the top suspects.

    The other arguments are those of `PerGradCallback`.
    """

    #: Whether the loop is known to zero the gradients after each step, and at no other time.
    _is_automatic = False

    def __init__(
        self,
        model: nn.Module,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        log_every_n_steps: int = 50,
        distributed: bool = True,
        loggers: Any = (),
        every_n_steps: int | None = None,
        reduction: Reduction | None = None,
        batch_dim: int = 0,
        batch_size: BatchSize = None,
        packed: bool = False,
        examples: Examples = None,
        include: Patterns = None,
        exclude: Patterns = None,
        sample_id: SampleIdSource = None,
        group: GroupSource = None,
        preview: PreviewSource = None,
        tokenizer: Any = None,
        class_names: Sequence[str] | None = None,
        on_outlier: OnOutlier = None,
        save_batches: int = 0,
        skip: Skip = None,
        fallback: bool = True,
        strict: bool = False,
        name: str | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
        if not isinstance(log_dir, str | os.PathLike | None):
            raise TypeError(f"log_dir must be a folder or a URL, not {log_dir!r}. Loggers are given as loggers=.")
        check_count("log_every_n_steps", log_every_n_steps, 1)
        settings = Settings.among(locals())
        self._loggers, self._log_every, self._step, self._closed = Loggers(loggers), log_every_n_steps, 0, False
        self._capturing = self._committed = False
        ranks = Ranks(alone=not distributed)
        to = self._destinations(log_dir, name, ranks)
        self._run = Run(
            model, settings, RunState(), to, ranks, Safeguard(strict), self._is_automatic, log_every_n_steps
        )
        if skip is not None:
            self._run.skipper.last_chance = self._before_optimizer
        if (obstacle := wrappers.obstacle(model, self._is_automatic)) is not None:
            self._run.cadence.every = 0
            self._run.safeguard.decline(obstacle)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(alone=kind is not None)

    @property
    def last(self) -> Measurement | None:
        """The latest step that was measured."""
        return self._run.steps.last

    def _current_state(self) -> RunState:
        return self._run.settled()

    def capture(self, batch: Any) -> contextlib.AbstractContextManager[None]:
        """Run one batch's forward and backward passes inside this block. Several blocks accumulate."""
        return self._capture(batch, None)

    @contextlib.contextmanager
    def _capture(self, batch: Any, origin: Origin | None) -> Iterator[None]:
        if self._closed:
            raise RuntimeError("This monitor is closed. Make another, and give it the state_dict of this one.")
        with self._run.together():
            self._run.skipper.begin()
            if self._due(self._every):
                self._run.begin(batch, origin)
        self._capturing = True
        try:
            yield
        except BaseException:
            with self._run.together():
                self._run.abandon()
            raise
        finally:
            self._capturing = False
        with self._run.together():
            if self._run.is_measuring:
                self._hook_optimizers()
            self._run.end()

    def _hook_optimizers(self) -> None:
        if (run := weakref.ref(self._run)) not in _HOOKS:
            with own_hooks():
                _HOOKS[run] = register_optimizer_step_pre_hook(functools.partial(_inspect, run))

    def _unhook(self) -> None:
        """Also for monitors that were dropped unclosed. A finalizer could run while an optimizer calls its hooks."""
        for run in list(_HOOKS):
            if run() in (self._run, None) and (hook := _HOOKS.pop(run, None)) is not None:
                hook.remove()

    def watch(self, loss: Tensor) -> Tensor:
        """Name the batch's loss, and return it. Dividing or scaling it after this call is undone in the results."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss must be a tensor, not {type(loss).__name__}.")
        if not self._capturing and self._due(self._every):
            raise RuntimeError("Call watch inside the `with monitor.capture(batch)` block.")
        with self._run.together():
            self._run.watch(loss)
        return loss

    def step(self) -> None:
        """Call once for each optimizer step, just before or after it, on every rank.

        Under DeepSpeed it may follow every `engine.step()`, and does nothing while the engine accumulates.
        """
        run = self._run
        with run.together():
            if run.is_accumulating:
                return
            try:
                self._unhook()
                logs = self._due(self._log_every)
                self._commit()
            finally:
                self._step, self._committed = self._step + 1, False
            if self._every and (logs or run.steps.is_overdue):
                run.report()
            if run.lacks_optimizer and not self._closed:  # It steps after this call.
                self._hook_optimizers()

    def _before_optimizer(self, _: object) -> None:
        """With `skip`, the step must be judged now, even if `step` is called after the optimizer's."""
        if not self._run.skipper.has_judged:
            self._commit()

    def _commit(self) -> None:
        run, is_done, self._committed = self._run, self._committed, True
        if is_done:
            return
        with run.together():
            if self._due(self._every):
                run.end()
                run.collect(None, 0)
                run.commit(self._step, self._due(self._log_every))
            elif self._every:
                run.skip()
            run.judge(None, 0, self._step)

    def close(self) -> None:
        """Write what is left. Call it on every rank."""
        self._close(alone=False)

    def state_dict(self) -> dict[str, Any]:
        """The running statistics, for a checkpoint. Rank 0's include the sample table."""
        return self._run.checkpoint() | {"step": self._step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`, and forget any steps that came after it."""
        self._run.restore(RunState.restore(state))
        self._step = state.get("step", 0)

    @property
    def _every(self) -> int:
        return self._run.cadence.every

    def _due(self, every: int) -> bool:
        return every > 0 and (self._step + 1) % every == 0

    def _destinations(self, log_dir: str | os.PathLike[str] | None, name: str | None, ranks: Ranks) -> Destinations:
        if ranks.rank or (log_dir is None and not self._loggers.all):
            return Destinations(self._loggers, name=name)
        folder = self._loggers.run_folder(".") if log_dir is None else formats.locate(log_dir)
        return Destinations(self._loggers, folder, name=name)

    def _close(self, alone: bool, reader: Reader | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        self._unhook()
        try:
            with self._run.together():
                self._run.close(alone, reader)
        finally:
            if self._run.ranks.rank == 0:
                with self._run.safeguard(WRITE):
                    self._loggers.save()


def _inspect(run: "weakref.ref[Run]", optimizer: Optimizer, *_: object) -> None:
    """Some optimizers write to `.grad`, so what they were given cannot be seen once they have stepped."""
    if not torch.compiler.is_compiling() and (alive := run()) is not None:
        alive.inspect(optimizer)
