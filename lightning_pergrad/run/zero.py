"""The accumulation window under DeepSpeed, which takes gradients out of `.grad` and decides when a step ends."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lightning_pergrad.base import deepspeed_internals, torch_internals
from lightning_pergrad.base.containment import OnError
from lightning_pergrad.base.library_internals import version_of
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.base.shadows import Shadow
from lightning_pergrad.run.micro_batch import MicroBatch
from lightning_pergrad.run.trails import TrailMaker
from lightning_pergrad.run.window import AccumulationWindow, GradNorms
from lightning_pergrad.statistics.coverage import Layers
from lightning_pergrad.statistics.entries import NamedNorms, StepEntry
from lightning_pergrad.statistics.ledger import Ledger
from lightning_pergrad.tracing.followers import followers, tracing_suspended


class ZeroWindow(AccumulationWindow):
    """It reads this rank's pieces of the gradient when the engine has reduced a step's last pass."""

    def __init__(self, engine: Any, trails: TrailMaker, on_error: OnError) -> None:
        super().__init__(continuous=True, trails=trails)
        self._engine, self._shadows = engine, contextlib.ExitStack()
        self._trained: dict[str, Tensor] = {}
        #: The engine's step, its backward passes whether measured or not, and those that it took for the last.
        self._step, self._all_passes, self._last_passes = engine.global_steps, 0, 0
        self._parameters = set(map(id, engine.module.parameters()))
        self._inexact = deepspeed_internals.inexact_reduction(engine)
        self._shadows.callback(Shadow(engine, "allreduce_gradients", self._reduce, on_error).remove)
        if (gatherer := deepspeed_internals.gatherer(engine)) is not None:
            for name in deepspeed_internals.GATHERING:
                self._shadows.callback(Shadow(gatherer, name, self._gather, on_error).remove)
        if deepspeed_internals.can_be_zeroed(engine):
            self._shadows.callback(Shadow(engine.optimizer, "zero_grad", self._zero, on_error).remove)

    def clear(self) -> None:
        super().clear()
        self._measured_passes = 0
        self._reduced: GradNorms | None = None
        #: Under stages 0 and 1, gradients accumulate in `.grad`. This is one of them, as the latest pass left it.
        self._witness: tuple[Tensor, weakref.ref[Tensor], int] | None = None

    def close(self) -> None:
        self._shadows.close()

    def restart(self) -> None:
        """The loop's idea of a step may not be the engine's, and its zeroing may have no effect."""

    def inspect(self, tensors: Mapping[str, Tensor]) -> None:
        pass

    def listen_until_used(self, tensors: Mapping[str, Tensor]) -> None:
        pass

    def add(self, micro: MicroBatch, tensors: dict[str, Tensor]) -> None:
        self._follow_engine()
        super().add(micro, {})
        self._trained = tensors

    def before_pass(self) -> None:
        if self._witness is not None:
            tensor, grad, version = self._witness
            if tensor.grad is None or tensor.grad is not grad() or version_of(tensor.grad) != version:
                self._drop_earlier_passes()
        self._measured_passes += 1

    def after_pass(self) -> None:
        pass

    def _zero(self, method: Callable[..., Any], *args: Any) -> Any:
        """Lightning zeroes in the middle of the engine's step, once an epoch has ended in the middle of one."""
        if self.is_accumulating:
            self._drop_earlier_passes()
        return method(*args)

    def _drop_earlier_passes(self) -> None:
        super().restart()
        self._all_passes = 0

    def _follow_engine(self) -> None:
        """A step that the engine has made, and that nobody has taken from here, is dropped."""
        if self._step != self._engine.global_steps:
            self._step, self._all_passes, self._last_passes = self._engine.global_steps, 0, 0
            self.clear()

    def _gather(self, method: Callable[..., None], *args: Any) -> None:
        """Gathering takes many operators for each layer, and none of them meets an example."""
        with tracing_suspended(following := followers()):
            method(*args)
        for follower in following:
            if follower.guard is not None:
                follower.guard.states.retire(follower.guard.states.known.keys() & self._parameters)

    def _reduce(self, method: Callable[..., None], *args: Any) -> None:
        self._follow_engine()
        self.is_accumulating = not self._engine.is_gradient_accumulation_boundary()
        self._all_passes += 1
        self._last_passes += not self.is_accumulating
        with tracing_suspended(followers()):
            method(*args)
        self._witness = None
        if self.pending and self.is_accumulating:
            with tracing_suspended(followers()):
                tensor = next((each for each in self._trained.values() if each.grad is not None), None)
                if tensor is not None and tensor.grad is not None:
                    self._witness = tensor, weakref.ref(tensor.grad), version_of(tensor.grad)
        elif self.pending:
            with tracing_suspended(followers()), torch_internals.measuring():
                trained = {name: tensor for name, tensor in self._trained.items() if tensor.requires_grad}
                self._reduced = GradNorms.of(deepspeed_internals.reduced_pieces(self._engine, trained))

    def take(self, tensors: dict[str, Tensor], layers: Layers, ledger: Ledger) -> StepEntry:
        batches = tuple(filter(None, [micro.take(tensors, True, ledger) for micro in self.pending]))
        totals, why = self._reduced or GradNorms.of({}), None
        if self._inexact is not None:
            why = Reason(Cause.INEXACT_REDUCTION, self._inexact)
        elif self._reduced is None:
            why = Reason(Cause.INCOMPLETE)
        elif self._measured_passes < self._all_passes:
            why = Reason(Cause.STRAY)
        elif self._last_passes > 1:
            why = Reason(Cause.INEXACT_REDUCTION, "more backward passes than gradient_accumulation_steps")
        self.clear()
        whole = NamedNorms(totals.names, ledger.write({"totals": totals.values})["totals"])
        copies = (deepspeed_internals.replicas(self._engine),) * len(totals.names)
        return StepEntry(layers, batches, {}, whole, copies, (), why)
