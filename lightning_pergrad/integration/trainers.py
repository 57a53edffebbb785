"""What the callback needs to know about a Trainer. Classes go by name, as Lightning is installed under two."""

import operator
from typing import Any

import lightning
import torch
from tqdm import tqdm

from lightning_pergrad.base import torch_internals
from lightning_pergrad.monitor import models
from lightning_pergrad.monitor.guard import WRITE, Guard
from lightning_pergrad.reporting.files import Folder
from lightning_pergrad.reporting.loggers import Loggers, class_names
from lightning_pergrad.reporting.reporter import Outputs

_PRIVATE = ("fit_loop.epoch_loop._batches_that_stepped", "fit_loop._should_accumulate", "fit_loop._combined_loader")
_UNSUPPORTED = {
    "DeepSpeedStrategy": "DeepSpeed",
    "SingleDeviceXLAStrategy": "XLA",
    "XLAStrategy": "XLA",
}


def lack(trainer: Any) -> str | None:
    """The obstacle, if this version of Lightning or torch has dropped a private name that is needed."""
    lacking = []
    for path in _PRIVATE:
        try:
            operator.attrgetter(path)(trainer)
        except AttributeError:
            lacking.append(f"Trainer.{path}")
    if lacking:
        return torch_internals.describe_lack(f"Lightning {lightning.__version__}", lacking)
    return (
        torch_internals.describe_lack(f"torch {torch.__version__}", names)
        if (names := torch_internals.missing())
        else None
    )


def obstacle(trainer: Any) -> str | None:
    """What keeps this Trainer's gradients from being measured, if anything does."""
    names = class_names(trainer.strategy)
    if "ModelParallelStrategy" in names and trainer.strategy.device_mesh["tensor_parallel"].size() > 1:
        return "tensor parallelism"
    named = next((_UNSUPPORTED[name] for name in names if name in _UNSUPPORTED), None)
    return (
        named
        or lack(trainer)
        or models.obstacle(trainer.strategy.model, trainer.lightning_module.automatic_optimization)
    )


def logging_step(trainer: Any) -> int:
    """The step under which `self.log` files this batch. Unlike `global_step`, it counts two optimizers as one."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_due(trainer: Any, every: int) -> bool:
    """Whether this batch belongs to a step that is a multiple of `every`, counting as `log_every_n_steps` does."""
    return every > 0 and (logging_step(trainer) + 1) % every == 0


def accumulates(trainer: Any) -> bool:
    """Whether more batches will come before the optimizer steps."""
    return bool(trainer.fit_loop._should_accumulate())


def outputs(trainer: Any, guard: Guard, name: str | None) -> Outputs:
    """Where results go."""
    loggers, folder = Loggers(trainer.loggers), None
    if trainer.is_global_zero and not trainer.fast_dev_run:
        if loggers.board is None:
            guard.warn(
                "there is no TensorBoardLogger, so histograms, previews and the dashboard are not written. "
                "Scalars still reach the other loggers and trainer.callback_metrics."
            )
        with guard(WRITE):
            folder = Folder(loggers.run_folder(trainer.default_root_dir), name)
    writer = None if (board := loggers.board) is None else lambda: board.experiment
    # This clears a tqdm progress bar first and redraws it after. Rich's bar does so by itself.
    return Outputs(loggers.log, writer, folder, tqdm.write, len(trainer.optimizers), name, loggers.log_table)
