"""The micro-batches whose gradients are in `.grad`, waiting for an optimizer to use them."""

import functools
import math
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.engine.backward import measuring
from lightning_pergrad.engine.fit import Fit
from lightning_pergrad.engine.flat import FlatShard
from lightning_pergrad.engine.ledger import Entry
from lightning_pergrad.engine.parameters import is_sharded
from lightning_pergrad.engine.recorder import Recorder
from lightning_pergrad.factors import squared_norm
from lightning_pergrad.monitor.batches import Ids
from lightning_pergrad.tracking.candidates import Excerpt

_LONGEST = 1 << 14
_TAKEN = "its gradient was there before the measured backward passes, or another optimizer took it first"


@dataclass(eq=False)
class MicroBatch:
    """One batch that went through the model."""

    recorder: Recorder
    ids: Ids
    inputs: tuple[Tensor, Tensor] | None
    #: Kept until the next one begins. From then on, only the `excerpt` is.
    batch: Any
    excerpt: Excerpt | None = None
    #: The samples whose previews are wanted.
    requested: Excerpt | None = None
    #: With `save_batches`, the batch as it was before the step.
    copy: Any = None
    #: The latest loss, and what it had been multiplied by.
    loss: Tensor | None = None
    factor: Tensor | float = 1.0


@dataclass(frozen=True)
class Part:
    """What one micro-batch gave to one optimizer step."""

    source: MicroBatch
    entries: dict[str, Entry]
    #: The parameters, in the order of the backward pass.
    order: list[str]
    fit: Fit
    ids: Ids
    loss: Tensor | None
    #: All that multiplied the loss: the loss scale, over the number of micro-batches.
    unit: Tensor | float

    @property
    def size(self) -> int:
        return self.source.recorder.options.size


@dataclass
class Share:
    """This rank's side of one optimizer step."""

    parts: list[Part] = field(default_factory=list)
    uncovered: dict[str, str] = field(default_factory=dict)
    #: For each parameter, the squared norm of this rank's piece of `.grad`, as the last backward pass left it.
    totals: dict[str, Tensor] = field(default_factory=dict)
    #: The same for whatever was in `.grad` without having been measured.
    strays: dict[str, Tensor] = field(default_factory=dict)


class Window:
    """Watches `.grad` between backward passes, since nobody says when it is zeroed.

    Args:
        continuous: Gradients are zeroed only at a `restart`, so any other change to them is not that.
    """

    def __init__(self, continuous: bool) -> None:
        self.continuous = continuous
        self.pending: list[MicroBatch] = []
        self._marks: dict[str, tuple[weakref.ref[Tensor], int]] = {}
        self._totals: dict[str, Tensor] = {}
        self._strays: dict[str, Tensor] = {}

    def add(self, micro: MicroBatch) -> None:
        if len(self.pending) >= _LONGEST:
            self.clear()
            raise RuntimeError(f"{_LONGEST} batches went by without a step. Call monitor.step() after the optimizer's")
        self.pending.append(micro)
        tensors, ledger = micro.recorder.parameters.tensors, micro.recorder.ledger

        def safely(method: Any) -> None:
            try:
                with measuring():
                    method(tensors)
            except Exception as error:
                ledger.blame(error, "reading .grad")
                self._totals = {}

        micro.recorder.on_pass = functools.partial(safely, self._begin), functools.partial(safely, self._end)

    def _begin(self, tensors: Mapping[str, Tensor]) -> None:
        reset, unknown = [], {}
        for name, tensor in tensors.items():
            if isinstance(tensor, FlatShard):
                continue  # FSDP has its gradient aside by now, so it is measured only in a `continuous` window.
            grad, mark = tensor.grad, self._marks.get(name)
            if mark is not None and grad is not None and mark[0]() is grad and mark[1] == grad._version:
                continue
            if mark is not None and (grad is None or not self.continuous):
                reset.append(name)
            if grad is not None:
                unknown[name] = grad
        self._forget(reset)
        for name, stray in _sq_norms(unknown).items():
            self._strays[name] = stray + self._strays[name] if name in self._strays else stray

    def _end(self, tensors: Mapping[str, Tensor]) -> None:
        grads = {name: grad for name, tensor in tensors.items() if (grad := tensor.grad) is not None}
        self._marks = {name: (weakref.ref(grad), grad._version) for name, grad in grads.items()}
        self._totals = _sq_norms(grads)
        for name in grads:
            if isinstance(shard := tensors[name], FlatShard):
                self._totals[name] = self._totals[name] / shard.replicas

    def take(self, tensors: Mapping[str, Tensor]) -> Share:
        """Hand over all that is known about these parameters, which an optimizer is about to use or has just used."""
        share = Share()
        for micro in self.pending:
            recorder = micro.recorder
            entries, uncovered = recorder.ledger.settle()
            entries = {name: entry for name, entry in entries.items() if name in tensors}
            uncovered = {name: reason for name, reason in uncovered.items() if name in tensors}
            if entries or uncovered:
                unit = micro.factor if recorder.seed is None else recorder.seed.abs().float() * micro.factor
                ids, order = micro.ids if recorder.read_batch else None, recorder.ledger.order()
                share.parts.append(Part(micro, entries, order, recorder.fit or Fit(), ids, micro.loss, unit))
                share.uncovered |= uncovered
                recorder.fit, recorder.wants_seed = Fit(), True
        share.totals = {name: self._totals[name] for name in tensors if name in self._totals}
        share.strays = {name: self._strays[name] for name in tensors if name in self._strays}
        if share.parts:
            missed = (name for name, tensor in tensors.items() if name not in share.totals and tensor.grad is not None)
            share.uncovered = dict.fromkeys(missed, _TAKEN) | share.uncovered
        self._forget(list(tensors))
        return share

    def _forget(self, names: Iterable[str]) -> None:
        names = list(names)
        if not names:
            return
        for name in names:
            for table in (self._marks, self._totals, self._strays):
                table.pop(name, None)
        for micro in self.pending:
            micro.recorder.ledger.remove(names)
        self.prune()

    def prune(self) -> None:
        """Let go of the micro-batches that have nothing more to give."""
        self.pending = [micro for micro in self.pending if micro.recorder.is_open or micro.recorder.ledger.holds_any()]

    def restart(self) -> None:
        """The gradients are being zeroed, so only a batch that is still on its way can count."""
        pending = [micro for micro in self.pending if micro.recorder.is_open]
        self.clear()
        self.pending = pending

    def clear(self) -> None:
        self.pending, self._marks, self._totals, self._strays = [], {}, {}, {}


def _sq_norms(grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of a sharded gradient, this rank counts its own piece, divided among the ranks that hold a copy of it."""
    local = {name: grad.to_local() if is_sharded(grad) else grad for name, grad in grads.items()}  # type: ignore[attr-defined]
    # A GPU sums in a tree and takes them all in one launch. On a CPU, `squared_norm` is the more exact.
    together = {name: grad for name, grad in local.items() if grad.is_cuda and grad.dtype == torch.float32}
    together = {name: grad for name, grad in together.items() if not grad.is_sparse and grad.numel()}
    results = {}
    if together:
        results = dict(zip(together, torch._foreach_pow(torch._foreach_norm(list(together.values())), 2), strict=True))
    for name, grad in grads.items():
        if name not in results:
            results[name] = squared_norm(local[name])
        if is_sharded(grad):
            sizes = zip(grad.device_mesh.shape, grad.placements, strict=True)  # type: ignore[attr-defined]
            results[name] = results[name] / math.prod(size for size, placement in sizes if placement.is_replicate())
    return results
