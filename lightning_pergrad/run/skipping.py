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
from lightning_pergrad.base.containment import Safeguard
from lightning_pergrad.output import messages
from lightning_pergrad.run.selection import held_by
from lightning_pergrad.run.settings import Skip
from lightning_pergrad.run.state import RunState
from lightning_pergrad.run.window import GradNorms, gradients
from lightning_pergrad.statistics.ranks import Ranks
from lightning_pergrad.statistics.tracker import Tracker

SKIP = "decide whether to skip a step"
#: The number of skipped steps that the console names, and of the steps among which half may be skipped unremarked.
_NAMED, _RECENT = 3, 40


class Skipper:
    """An optimizer passes over a parameter that has no gradient: no momentum moves it, and no weight decay.

    So a step is left out by dropping its gradients. That waits for the optimizer's own pre-hook, so that hooks,
    clipping and a loss scaler all see what they would have seen.
    """

    def __init__(
        self, model: nn.Module, skip: Skip, ranks: Ranks, safeguard: Safeguard, say: Callable[[str], None]
    ) -> None:
        self._model, self._skip, self._ranks, self._safeguard, self._say = model, skip, ranks, safeguard, say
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
        if self._skip is None or not self.has_judged:
            return
        with self._safeguard(SKIP):
            self._hook = self._hook or register_optimizer_step_pre_hook(self._before_step)
            if any(self._recent) and not self._met_optimizer:
                self._safeguard.warn(
                    "no step can be skipped, as no torch.optim.Optimizer steps after the backward pass."
                )
            self.has_judged, self._dropping = False, set()
            norms = (layer for layer in self._model.modules() if getattr(layer, "track_running_stats", False))
            buffers = (each for layer in norms for each in layer.buffers(False) if not nn.parameter.is_lazy(each))
            # Through `.data`, putting them back does not disturb a graph that has saved them.
            self._statistics = [(buffer.data, buffer.clone()) for buffer in buffers]

    def judge(self, optimizer: Optimizer | None, index: int, step: int, state: RunState) -> None:
        """Decide on the step that `optimizer`, or else the whole model, is about to take. Collective, and it waits."""
        self.has_judged, outliers, overflow = True, [], False
        tensors = list(self._model.parameters()) if optimizer is None else held_by([optimizer])
        with torch_internals.measuring():
            grads = gradients({str(number): tensor for number, tensor in enumerate(tensors)})
            spoiled = not GradNorms.of(grads).values.isfinite().all()
        for table, flagged in state.backlog[-1:]:
            if (table.facts[-1].step, table.optimizer) == (step, index) and table.is_measured[-1]:
                start, overflow = table.steps.starts[-1], table.overflows[-1]
                spoiled = spoiled or not np.isfinite(table.examples.norms[start:]).all()
                if spoiled or self._skip == "outliers":
                    outliers = [outlier for row, outlier in flagged.items() if row >= start]
        told = self._ranks.exchange("skip", (spoiled, bool(outliers)))
        spoiled = any(theirs for theirs, _ in told.values())
        # Ranks that have parted still share their gradients, but no longer their outliers.
        skips = spoiled or (len(told) == self._ranks.count and any(theirs for _, theirs in told.values()))
        if skips:
            self._dropping.update(map(id, tensors))
            for buffer, value in self._statistics:
                buffer.copy_(value)
        else:
            self._dropping.difference_update(map(id, tensors))
        if index not in state.trackers:
            state.trackers[index] = Tracker()
        state.trackers[index].incidents.decide(step, skips)
        if skips:
            state.trackers[index].detector.watch.skipped(step)
        if not overflow:
            self._comment(messages.skipped(step, spoiled, outliers) if skips else None)

    def _comment(self, message: str | None) -> None:
        self._recent.append(message is not None)
        if message is not None and self._named < _NAMED:
            self._named += 1
            self._say(message + (" Later ones are only logged." if self._named == _NAMED else ""))
        if 2 * sum(self._recent) > _RECENT and self._ranks.rank == 0:
            self._safeguard.warn("most of the recent steps were skipped. Look at the data and the learning rate.")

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
        with self._safeguard(SKIP):
            held = set(map(id, tensors := held_by([optimizer])))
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
