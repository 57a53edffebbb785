"""What the callback needs to know about a Trainer. Classes go by name, as Lightning is installed under two."""

from typing import Any

from lightning_pergrad.base.containment import WRITE, Safeguard
from lightning_pergrad.base.library_internals import lack_in_trainer, logging_step
from lightning_pergrad.engine.trial_step import torch_fault
from lightning_pergrad.output import formats
from lightning_pergrad.output.loggers import Loggers, class_names
from lightning_pergrad.output.reporter import Destinations
from lightning_pergrad.run import wrappers

_UNSUPPORTED = {
    "SingleDeviceXLAStrategy": "XLA",
    "XLAStrategy": "XLA",
}


def lack(trainer: Any) -> str | None:
    """The obstacle, if this version of Lightning or torch has dropped a private name that is needed."""
    return lack_in_trainer(trainer) or torch_fault()


def obstacle(trainer: Any) -> str | None:
    """What keeps this Trainer's gradients from being measured, if anything does."""
    names = class_names(trainer.strategy)
    if "ModelParallelStrategy" in names and trainer.strategy.device_mesh["tensor_parallel"].size() > 1:
        return "tensor parallelism"
    named = next((_UNSUPPORTED[name] for name in names if name in _UNSUPPORTED), None)
    return (
        named
        or lack(trainer)
        or wrappers.obstacle(trainer.strategy.model, trainer.lightning_module.automatic_optimization)
    )


def is_due(trainer: Any, every: int) -> bool:
    """Whether this batch belongs to a step that is a multiple of `every`, counting as `log_every_n_steps` does."""
    return every > 0 and (logging_step(trainer) + 1) % every == 0


def destinations(trainer: Any, safeguard: Safeguard, name: str | None) -> Destinations:
    """Where results go. Without any logger, that is the folder alone."""
    loggers, log_dir, resumed_from = Loggers(trainer.loggers), None, None
    if trainer.is_global_zero and not trainer.fast_dev_run:
        with safeguard(WRITE):
            log_dir = loggers.run_folder(trainer.default_root_dir)
    if trainer.ckpt_path:  # By default it is in <log_dir>/checkpoints.
        resumed_from = formats.split(formats.split(formats.locate(trainer.ckpt_path))[0])[0]
    setting = "accumulate_grad_batches" if trainer.lightning_module.automatic_optimization else None
    return Destinations(
        loggers, log_dir, bool(loggers.all), name, len(trainer.optimizers), None, resumed_from, accumulation=setting
    )


def has_hook(trainer: Any, *names: str) -> bool:
    """Whether the module, or a callback that is neither Lightning's nor ours, does something in one of these hooks."""
    holders = trainer.lightning_module, *trainer.callbacks
    hooks = (getattr(holder, name) for holder in holders for name in names if hasattr(holder, name))
    modules = {getattr(hook, "__module__", None) or "" for hook in hooks}
    return not all(module.startswith(("lightning.", "pytorch_lightning.", "lightning_pergrad.")) for module in modules)
