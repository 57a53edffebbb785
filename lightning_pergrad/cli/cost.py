"""`pergrad cost`: what the callback costs the user's own model, on their own device."""

import statistics
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from lightning_pergrad.base.library_internals import accumulates
from lightning_pergrad.integration import trainers
from lightning_pergrad.integration.callback import PerGradCallback

#: Whether the callback takes part in each turn. The first two warm up, and the order of the rest cancels a drift.
_TURNS = (True, False, True, False, False, True, True, False)
_WARM_UP = 2


class Turn(NamedTuple):
    seconds_a_step: float
    #: On a CPU, zero.
    peak_bytes: int


@dataclass(frozen=True)
class Cost:
    device: str
    steps: int
    plain: tuple[Turn, ...]
    measured: tuple[Turn, ...]

    @property
    def time(self) -> float:
        return _median_seconds(self.measured) / _median_seconds(self.plain)

    @property
    def memory(self) -> float | None:
        return _peak(self.measured) / _peak(self.plain) if _peak(self.plain) else None

    def __str__(self) -> str:
        lines = [f"On {self.device}, in {len(self.plain)} turns each of {self.steps} steps:"]
        for name, turns in (("without pergrad", self.plain), ("with pergrad", self.measured)):
            times = sorted(1000 * turn.seconds_a_step for turn in turns)
            memory = f", peak memory {_peak(turns) / 2**20:,.0f} MiB" if self.memory else ""
            lines.append(
                f"  {name:16}{statistics.median(times):8.2f} ms a step ({times[0]:.2f} to {times[-1]:.2f}){memory}"
            )
        memory = f" and {self.memory:.2f} times the memory" if self.memory else ""
        return "\n".join([*lines, f"It takes {self.time:.2f} times the time{memory}."])


def _median_seconds(turns: tuple[Turn, ...]) -> float:
    return statistics.median(turn.seconds_a_step for turn in turns)


def _peak(turns: tuple[Turn, ...]) -> int:
    return max(turn.peak_bytes for turn in turns)


class _Stopwatch(Callback):
    """Takes `callback` in and out of the Trainer. A turn lasts from one logging step to the next.

    The device is waited for only between turns, so that within one the host runs ahead of it as it does in training.
    """

    def __init__(self, callback: PerGradCallback) -> None:
        self.callback, self.turns, self._start = callback, list[Turn](), 0.0

    def on_train_batch_end(self, trainer: Any, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if accumulates(trainer) or not trainers.is_due(trainer, trainer.log_every_n_steps):
            return
        device = torch.get_device_module(pl_module.device)
        device.synchronize()
        peak = device.max_memory_allocated() if hasattr(device, "reset_peak_memory_stats") else 0
        self.turns.append(Turn((time.perf_counter() - self._start) / trainer.log_every_n_steps, peak))
        trainer.should_stop = is_over = len(self.turns) >= len(_TURNS)
        others = [other for other in trainer.callbacks if other is not self.callback]
        trainer.callbacks = [self.callback, *others] if is_over or _TURNS[len(self.turns)] else others
        if peak:
            device.reset_peak_memory_stats()
        self._start = time.perf_counter()


def measure_cost(trainer: Trainer, module: LightningModule, data: LightningDataModule | Any) -> Cost:
    """Train for eight logging intervals, in half of them without the Trainer's `PerGradCallback`."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    callbacks.append(stopwatch := _Stopwatch(next(each for each in callbacks if isinstance(each, PerGradCallback))))
    trainer.fit(module, data)
    if len(stopwatch.turns) < len(_TURNS):
        raise NotImplementedError(f"training stopped before {len(_TURNS)} logging steps had gone by.")
    turns, device = list(zip(stopwatch.turns, _TURNS, strict=False))[_WARM_UP:], trainer.strategy.root_device
    plain, measured = (tuple(turn for turn, has_it in turns if has_it == wanted) for wanted in (False, True))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    return Cost(name, trainer.log_every_n_steps, plain, measured)  # type: ignore[attr-defined]
