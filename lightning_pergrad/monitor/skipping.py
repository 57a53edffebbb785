"""`skip=`: leaving out an optimizer step before it spoils the weights."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_pergrad.base import torch_internals
from lightning_pergrad.monitor.guard import Guard
from lightning_pergrad.monitor.reports import Reports
from lightning_pergrad.monitor.window import sq_norms
from lightning_pergrad.reporting import messages
from lightning_pergrad.tracking.gradients import Tracker

SKIP = "decide whether to skip a step"
#: The number of skipped steps that the console names, and of the steps among which half may be skipped unremarked.
_NAMED, _RECENT = 3, 40


class Skipper:
    """An optimizer passes over a parameter that has no gradient: no momentum moves it, and no weight decay.

    So a step is left out by dropping its gradients. That waits for the optimizer's own pre-hook, so that hooks,
    clipping and a loss scaler all see what they would have seen.
    """

    def __init__(self, model: nn.Module, reports: Reports, guard: Guard) -> None:
        self._model, self._reports, self._guard = model, reports, guard
        #: Called with an optimizer of the model as it is about to step, in case the loop has not called `judge` yet.
        self.last_chance: Callable[[Optimizer], None] = lambda _: None
        #: Whether a step has been judged since the last batch began.
        self.has_judged = True
        self._hook: Any = None
        self._met_optimizer = False
        #: The ids of the parameters whose step is to be left out.
        self._dropping: set[int] = set()
        #: The running statistics of batch norm, each with its value when the step began.
        self._statistics: list[tuple[Tensor, Tensor]] = []
        self._recent: deque[bool] = deque(maxlen=_RECENT)
        self._named = 0

    def begin(self) -> None:
        """A batch begins, measured or not."""
        if self._reports.settings.skip is None or not self.has_judged:
            return
        with self._guard(SKIP):
            self._hook = self._hook or register_optimizer_step_pre_hook(self._before_step)
            if any(self._recent) and not self._met_optimizer:
                self._guard.warn("no step can be skipped, as no torch.optim.Optimizer steps after the backward pass.")
            self.has_judged, self._dropping = False, set()
            norms = (layer for layer in self._model.modules() if getattr(layer, "track_running_stats", False))
            # Through `.data`, putting them back does not disturb a graph that has saved them.
            self._statistics = [(buffer.data, buffer.clone()) for layer in norms for buffer in layer.buffers(False)]

    def judge(self, optimizer: Optimizer | None, index: int, step: int) -> None:
        """Decide on the step that `optimizer`, or else the whole model, is about to take. Collective, and it waits."""
        reports, self.has_judged = self._reports, True
        tensors = list(self._model.parameters()) if optimizer is None else _parameters(optimizer)
        grads = {str(number): tensor.grad for number, tensor in enumerate(tensors) if tensor.grad is not None}
        with torch_internals.measuring():
            spoiled = not sq_norms(grads).read(list(grads)).isfinite().all()
        state, outliers, overflow = reports.digest(), [], False
        for stats, flagged in state.backlog[-1:]:
            if (stats.step, stats.optimizer) == (step, index) and stats.coverage.measured:
                spoiled, overflow = spoiled or not np.isfinite(stats.norms).all(), stats.overflow
                outliers = flagged if reports.settings.skip == "outliers" or spoiled else []
        told = reports.ranks.exchange("skip", (spoiled, bool(outliers)))
        spoiled = any(theirs for theirs, _ in told.values())
        # Ranks that have parted still share their gradients, but no longer their outliers.
        skips = spoiled or (len(told) == reports.ranks.count and any(theirs for _, theirs in told.values()))
        (self._dropping.update if skips else self._dropping.difference_update)(map(id, tensors))
        for buffer, value in self._statistics if skips else ():
            buffer.copy_(value)
        if index not in state.trackers:
            state.trackers[index] = Tracker(())
        state.trackers[index].incidents.decide(step, skips)
        if not overflow:
            self._comment(messages.skipped(step, spoiled, outliers) if skips else None)

    def _comment(self, message: str | None) -> None:
        self._recent.append(message is not None)
        if message is not None and self._named < _NAMED:
            self._named += 1
            self._reports.console.say(message + (" Later ones are only logged." if self._named == _NAMED else ""))
        if 2 * sum(self._recent) > _RECENT and self._reports.ranks.rank == 0:
            self._guard.warn("most of the recent steps were skipped. Look at the data and the learning rate.")

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """With a closure, the gradients come only once that has run."""
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": functools.partial(self._run_closure, optimizer, closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], functools.partial(self._run_closure, optimizer, args[1]), *args[2:]), kwargs
        self._drop(optimizer)
        return None

    def _run_closure(self, optimizer: Optimizer, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._drop(optimizer)
        return loss

    def _drop(self, optimizer: Optimizer) -> None:
        with self._guard(SKIP):
            held = set(map(id, tensors := _parameters(optimizer)))
            if torch_internals.running_pass() >= 0 or held.isdisjoint(map(id, self._model.parameters())):
                return
            self._met_optimizer = True
            self.last_chance(optimizer)
            for tensor in () if held.isdisjoint(self._dropping) else tensors:
                tensor.grad = None

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self.last_chance, self._statistics = lambda _: None, []


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]
