"""The micro-batches whose gradients are in `.grad`, waiting for an optimizer to use them."""

import itertools
import math
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_pergrad.backward.named_rows import NamedRows, write_sq_norms
from lightning_pergrad.base.fsdp_internals import FlatShard
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.engine.parameters import is_sharded
from lightning_pergrad.monitor.microbatch import MicroBatch
from lightning_pergrad.monitor.rank_step import NamedValues, RankStep

_LONGEST = 1 << 14


class AccumulationWindow:
    """Watches `.grad` between backward passes, since nobody says when it is zeroed.

    Args:
        continuous: Gradients are zeroed only at a `restart`, so any other change to them is not that.
    """

    def __init__(self, continuous: bool) -> None:
        self.continuous = continuous
        self.pending: list[MicroBatch] = []
        self._tensors: Mapping[str, Tensor] = {}
        #: Each gradient as the latest pass left it: the tensor, and its version.
        self._marks: dict[str, tuple[weakref.ref[Tensor], int]] = {}
        self._totals = NamedRows(())
        #: The squared norms of whatever was in `.grad` without having been measured.
        self._strays: list[NamedValues] = []

    def add(self, micro: MicroBatch, tensors: Mapping[str, Tensor]) -> None:
        """The next backward passes are of `micro`, for these parameters."""
        if len(self.pending) >= _LONGEST:
            self.clear()
            raise RuntimeError(f"{_LONGEST} batches went by without a step. Call monitor.step() after the optimizer's")
        self.pending.append(micro)
        self._tensors = tensors

    def add_stray(self, sq_norms: NamedValues) -> None:
        """A pass that had no examples added gradients of these squared norms."""
        self._strays.append(sq_norms)

    def before_pass(self) -> None:
        # FSDP has a flat shard's gradient aside by now, so that is measured only in a `continuous` window.
        grads = {name: t.grad for name, t in self._tensors.items() if not isinstance(t, FlatShard)}
        zeroed, unknown = set(), {}
        for name, grad in grads.items() if self._marks or any(grad is not None for grad in grads.values()) else ():
            mark = self._marks.get(name)
            if mark is not None and grad is not None and mark[0]() is grad and mark[1] == grad._version:
                continue
            if mark is not None and (grad is None or not self.continuous):
                zeroed.add(name)
            if grad is not None:
                unknown[name] = grad
        self._forget(zeroed)
        if unknown:
            self._strays.append(_read(sq_norms(unknown), unknown))

    def expect(self, nodes: Mapping[str, Any]) -> None:
        pass

    def after_pass(self) -> None:
        grads = {name: grad for name, tensor in self._tensors.items() if (grad := tensor.grad) is not None}
        self._marks = {name: (weakref.ref(grad), grad._version) for name, grad in grads.items()}
        self._totals = sq_norms(grads)

    def take(self, tensors: Mapping[str, Tensor]) -> RankStep:
        """Hand over all that is known about these parameters, which an optimizer is about to use or has just used."""
        parts = tuple(part for micro in self.pending if (part := micro.take(tensors)) is not None)
        totals, uncovered = _read(self._totals, tensors), {}
        if parts and len(totals.names) < len(tensors):
            missed = (name for name in tensors if name not in self._totals.rows and tensors[name].grad is not None)
            uncovered = dict.fromkeys(missed, Reason(Cause.TAKEN))
        has_shards = set(map(type, tensors.values())) != {nn.Parameter} and any(map(is_sharded, tensors.values()))
        copies = tuple(_copies(tensors[name]) for name in totals.names) if has_shards else ()
        strays = tuple(stray for stray in self._strays if not tensors.keys().isdisjoint(stray.names))
        self._forget(tensors, in_batches=False)
        return RankStep(parts, uncovered, totals, copies, strays, has_grad_hooks(tensors))

    def _forget(self, names: Collection[str], in_batches: bool = True) -> None:
        if not names:
            return
        self._marks = {name: mark for name, mark in self._marks.items() if name not in names}
        self._totals.discard(names)
        self._strays = [kept for stray in self._strays if (kept := stray.without(names)).names]
        for micro in self.pending if in_batches else ():
            micro.forget(names)
        self.prune()

    def prune(self) -> None:
        """Let go of the micro-batches that have nothing more to give."""
        self.pending = [micro for micro in self.pending if not micro.is_spent]

    def restart(self) -> None:
        """The gradients are being zeroed, so only a batch that is still on its way can count."""
        pending = [micro for micro in self.pending if micro.is_open]
        self.clear()
        self.pending = pending

    def clear(self) -> None:
        self.pending, self._marks, self._totals, self._strays = [], {}, NamedRows(()), []


def has_grad_hooks(tensors: Mapping[str, Tensor]) -> bool:
    """Whether a hook works on some `.grad` during the backward pass, as an optimizer that steps there does."""
    return any(map(getattr, tensors.values(), itertools.repeat("_post_accumulate_grad_hooks"), itertools.repeat(None)))


def sq_norms(grads: Mapping[str, Tensor]) -> NamedRows:
    """Of a sharded gradient, this rank counts its own piece."""
    table = NamedRows(())
    write_sq_norms(table, {name: g if type(g) is Tensor else _local(g) for name, g in grads.items()})
    return table


def _local(grad: Any) -> Tensor:
    return grad.to_local() if is_sharded(grad) else grad  # type: ignore[no-any-return]


def _read(table: NamedRows, wanted: Collection[str]) -> NamedValues:
    names = tuple([name for name in table.rows if name in wanted])
    return NamedValues(names, table.read(names))


def _copies(tensor: Any) -> int:
    """The number of ranks that hold the same piece of a sharded parameter."""
    if isinstance(tensor, FlatShard):
        return int(tensor.replicas)
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True) if is_sharded(tensor) else ()
    return math.prod(size for size, placement in sizes if placement.is_replicate())
