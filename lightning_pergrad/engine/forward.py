"""Following one batch's forward passes."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.reasons import Cause, Unmeasurable
from lightning_pergrad.base.torch_internals import version
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.compiled.client import GraphHistory
from lightning_pergrad.compiled.lookout import Lookout
from lightning_pergrad.tracing import effects
from lightning_pergrad.tracing.blocks import Block, BlockHistory, BlockRunner
from lightning_pergrad.tracing.calls import Label
from lightning_pergrad.tracing.guard import CallGuard, OnBackward
from lightning_pergrad.tracing.records import NodeRecord
from lightning_pergrad.tracing.signatures import ArgumentChecks
from lightning_pergrad.tracing.tokens import Tokens
from lightning_pergrad.tracing.tracer import Tracer, eagerly

#: A replayed call may leave these without a record: cached casts, and views whose base was written to.
_UNRECORDED = frozenset({"ToCopyBackward0", "AsStridedBackward0", "torch::autograd::AccumulateGrad"})


class ForwardTrace:
    """The tracer and, once `replay_calls` has put it there, the guard above it.

    Args:
        bare: Whether the model is a dict of tensors.
    """

    def __init__(self, batch: Batch, bare: bool, graphs: GraphHistory) -> None:
        self.tracer = Tracer(batch.size, batch.dim if bare and not batch.fields else None)
        self.guard: CallGuard | None = None
        self.blocks: BlockRunner | None = None
        #: Whether the step was like none before it, or had nodes that only a watchful tracer can account for.
        self.was_new = False
        self._versions = [
            (field.tensor, version(field.tensor)) for field in batch.fields if not field.tensor.is_inference()
        ]
        if batch.documents is not None:
            self.tracer.tokens = Tokens(batch.documents)
        for tensor, dim, rows in batch.fields:
            self.tracer.anchor(tensor, dim, rows)
        with contextlib.ExitStack() as undo:
            undo.enter_context(contextlib.closing(Lookout(graphs, self.give_up))).start()
            if not (bare or batch.fields):  # The layers' hooks must see the data enter.
                undo.enter_context(eagerly())
            self._undo = undo.pop_all()

    def replay_calls(self, on_backward: OnBackward, watchful: bool, audit: bool) -> None:
        self.guard = CallGuard(self.tracer, on_backward, watchful, audit)
        self.tracer.tell_first(self.guard)

    def declare(self, own: Sequence[Tensor], blocks: Callable[[], Sequence[Block]], history: BlockHistory) -> None:
        """Say which tensors are the model's `own`, and let its safe `blocks` run without the guard."""
        if self.guard is None:
            self.tracer.declare(own)
        elif self.guard.watchful or not history.is_trusted or not (found := blocks()):
            self.guard.states.declare(own)
        else:
            self.blocks = BlockRunner(self.guard, history)
            self._undo.enter_context(self.blocks.around(found, own))

    def check_blocks(self, arguments: ArgumentChecks, nodes: Sequence[Any]) -> None:
        if self.blocks is not None and not arguments.hold(nodes):
            raise self.blocks.changed()

    @property
    def packs(self) -> bool:
        """Whether any call may have run under `saved_tensors_hooks`. A block without the guard does not tell."""
        is_unseen = self.blocks is not None and bool(self.blocks.unguarded)
        return is_unseen or self.tracer.packs or (self.guard is not None and self.guard.packs)

    def joins(self) -> int:
        """A count of the calls that have brought together two tensors that need gradients."""
        return self.tracer.joins + (0 if self.guard is None else self.guard.nodes.joins())

    def hand_over(self, tensors: Iterable[Tensor] | None) -> Tracer:
        """The tracer, which from now on has the last word on these tensors, or on all."""
        if self.guard is not None:
            self.guard.states.retire(None if tensors is None else map(id, tensors))
        return self.tracer

    def note(self, tensor: Tensor) -> Label:
        """Record the owners of a tensor at which a backward pass will start."""
        self.tracer.note(tensor) if self.guard is None else self.guard.read(tensor)
        return self.tracer.labels[tensor]

    def signature(self, nodes: Sequence[Any]) -> Hashable:
        """Equal for two steps only if these nodes would get the same `records`. `None` if that is not certain."""
        return None if self.guard is None else self.guard.nodes.signature(nodes)

    @property
    def may_differ(self) -> bool:
        """Whether the records of some nodes may be others on every step."""
        return self.guard is None or self.guard.nodes.may_differ

    def writes_to_batch(self) -> tuple[int, ...]:
        """How often each of the batch's tensors has been written to."""
        return tuple([version(tensor) - old for tensor, old in self._versions])

    def records(self, nodes: Sequence[Any]) -> list[NodeRecord | None]:
        key, guard = self.tracer.key, self.guard
        if self.blocks is not None:
            self.blocks.check(nodes)
        if guard is not None:
            guard.stamp(nodes)
            if guard.nodes.unexpected:
                effects.distrust(guard.nodes.unexpected)
        records = [node.metadata.get(key) for node in nodes]
        unknown = (node for node, record in zip(nodes, records, strict=True) if record is None)
        if any(node.name() not in _UNRECORDED for node in unknown):
            self.was_new = True
            if guard is not None and not guard.watchful and not guard.nodes.unexpected:
                raise Unmeasurable(Cause.LOOSE_OPERATOR)
        return records

    def start(self) -> None:
        (self.guard or self.tracer).start()

    def stop(self) -> None:
        (self.guard or self.tracer).stop()

    def give_up(self, error: Exception) -> None:
        self.tracer.fail(error)
        if self.guard is not None:
            self.guard.leave_stack()

    def close(self) -> None:
        self.stop()
        self.tracer.close()
        self._undo.close()
        self._versions.clear()

    @contextlib.contextmanager
    def inside_backward(self) -> Iterator[None]:
        """Follow a forward pass that runs during a backward pass. Its thread may number nodes in its own way."""
        was_on, outer = self.tracer in torch_internals.dispatch_modes(), self.guard
        blocks, self.blocks = self.blocks, None
        try:
            if outer is not None:
                outer.states.retire()
                self.replay_calls(lambda run, _: run(), watchful=True, audit=outer.audit)
            self.start()
            yield
        finally:
            inner, self.guard, self.blocks = self.guard, outer, blocks
            (inner or self.tracer).stop()
            self.tracer.tell_first(outer)
            if was_on:
                self.tracer.start()
            self.tracer.pause()
