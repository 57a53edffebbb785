"""Reaching the traces that are running on this thread, from code that they cannot see into."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.tracing.guard import CallGuard
from lightning_pergrad.tracing.tracer import Tracer


@dataclass(frozen=True)
class Follower:
    """A tracer, and the guard above it if there is one."""

    tracer: Tracer
    guard: CallGuard | None

    def read(self, tensors: Sequence[Tensor]) -> None:
        """An unseen operation reads these. Afterwards the tracer has their labels, and their nodes have records."""
        for tensor in tensors:
            if self.guard is not None:
                self.guard.read(tensor)
            elif tensor.requires_grad:
                self.tracer.note(tensor)

    def made(self, tensors: Sequence[Tensor]) -> None:
        """An unseen operation has given these, and the tracer has their labels."""
        self.hand_over(tensors)
        for tensor in tensors:
            if tensor.requires_grad:
                (self.guard or self.tracer).note(tensor)

    def ran_apart(
        self, inputs: list[Tensor], outputs: list[Tensor], name: str, is_opaque: bool, sources: list[Tensor]
    ) -> None:
        """Code that keeps examples apart has run, and its outputs have them where the `sources` do."""
        for tensor in (*inputs, *outputs):
            self.tracer.labels.accept_writes(tensor)
        self.read(inputs)
        self.hand_over(outputs if is_opaque else None)
        self.tracer.label_apart(sources, outputs, name)

    def hand_over(self, tensors: Sequence[Tensor] | None) -> None:
        """The tracer is about to relabel these, or any."""
        if self.guard is not None:
            self.guard.states.retire(None if tensors is None else map(id, tensors))


def followers() -> list[Follower]:
    guards = {mode.tracer: mode for mode in torch_internals.function_modes() if isinstance(mode, CallGuard)}
    tracers = [*guards, *(mode for mode in torch_internals.dispatch_modes() if isinstance(mode, Tracer))]
    return [Follower(tracer, guards.get(tracer)) for tracer in dict.fromkeys(tracers) if tracer.is_tracing]


def give_up(error: Exception) -> None:
    """The traces on this thread have missed something, and must not be believed."""
    for follower in followers():
        follower.tracer.fail(error)
        if follower.guard is not None:
            follower.guard.leave_stack()


@contextlib.contextmanager
def tracing_suspended(following: Sequence[Follower]) -> Iterator[None]:
    """Within this block, these see nothing. Anyone else's modes stay on."""
    with contextlib.ExitStack() as stack:
        for follower in following:
            stack.enter_context(follower.tracer.paused())
            if follower.guard is not None:
                stack.callback(follower.guard.enter_stack, follower.guard.leave_stack())
        yield
