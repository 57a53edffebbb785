"""The micro-batches whose gradients are in `.grad`, waiting for an optimizer to use them.

Nobody says when `.grad` is zeroed, so it is watched between the backward passes. On the usual step that takes no loop
over the parameters in Python.
"""

import itertools
import math
import operator
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lightning_pergrad.backward.named_rows import NamedRows, write_sq_norms
from lightning_pergrad.base.fsdp_internals import FlatShard
from lightning_pergrad.base.library_internals import has_hooks_on_grad, version_of
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.engine.grad_hooks import GradHooks
from lightning_pergrad.engine.parameters import is_sharded
from lightning_pergrad.factors.devices import index_of
from lightning_pergrad.run.micro_batch import MicroBatch
from lightning_pergrad.run.stray_passes import StrayPasses
from lightning_pergrad.run.trails import TrailMaker
from lightning_pergrad.statistics.coverage import Layers, Names
from lightning_pergrad.statistics.entries import BatchEntry, Change, Comparison, NamedNorms, StepEntry
from lightning_pergrad.statistics.ledger import Ledger

_LONGEST = 1 << 14
_GRAD = operator.attrgetter("grad")


class GradNorms(NamedTuple):
    """The squared norms of some parameters' gradients, on the device."""

    names: Names
    values: Tensor

    @classmethod
    def of(cls, grads: Mapping[str, Any]) -> "GradNorms":
        """Of a sharded gradient, this rank counts its own piece."""
        if set(map(type, grads.values())) != {Tensor}:
            grads = {name: grad.to_local() if is_sharded(grad) else grad for name, grad in grads.items()}
        write_sq_norms(table := NamedRows(()), dict(grads))
        return cls(names := tuple(table.rows), table.read(names))

    def only(self, names: Collection[str], inside: bool = True) -> "GradNorms":
        """Those among `names`, or those that are not `inside`."""
        rows = tuple(row for row, name in enumerate(self.names) if (name in names) == inside)
        values = self.values.index_select(0, index_of(rows, self.values.device)) if rows else self.values[:0]
        return GradNorms(tuple(self.names[row] for row in rows), values)


def gradients(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that there are, by name."""
    grads = list(map(_GRAD, tensors.values()))
    return dict(
        itertools.compress(zip(tensors, grads, strict=True), map(operator.is_not, grads, itertools.repeat(None)))
    )


def _marks(grads: Mapping[str, Tensor]) -> dict[str, tuple[int, int]]:
    """What changes if a gradient is replaced or written to. A tensor has one weak reference while that is held."""
    references = map(id, map(weakref.ref, grads.values()))
    return dict(zip(grads, zip(references, map(version_of, grads.values()), strict=True), strict=True))


class AccumulationWindow:
    """A `PassListener` of each session.

    Args:
        continuous: Gradients are zeroed only at a `restart`, so any other change to them is not that.
    """

    #: Whether a training engine that decides this itself has more passes to come in its step.
    is_accumulating = False

    def __init__(self, continuous: bool, trails: TrailMaker) -> None:
        self._trails = trails
        self._continuous, self._tensors, self._has_flat_shards = continuous, dict[str, Tensor](), False
        self._listener = StrayPasses()
        #: Whether the user's code runs between a batch's passes and the step. A write through `.data` leaves no mark.
        self.is_exposed = True
        #: Whether a pass has come after a step was taken from here, but before the optimizer had read `.grad`.
        self._has_late_passes = False
        self.clear()

    def clear(self) -> None:
        self._listener.stop()
        self.pending: list[MicroBatch] = []
        #: Each gradient as the latest pass left it, and the references that keep those marks true.
        self._marks: dict[str, tuple[int, int]] = {}
        self._references: list[weakref.ref[Tensor]] = []
        self._totals: GradNorms | None = None
        #: Whatever was in `.grad` without having been measured.
        self._strays: list[GradNorms] = []
        #: `.grad` after the first of several passes, in which a hook could have changed it.
        self._first: GradNorms | None = None
        self._has_stray_pass = False
        #: What `inspect` found, if `.grad` may have been written to: its norms, and what may have been done to them.
        self._latest: tuple[GradNorms, Change] | None = None
        self._is_inspected = False

    def close(self) -> None:
        """The run has ended."""

    def restart(self) -> None:
        """The gradients are being zeroed, so only a batch that is still on its way can count."""
        pending = [micro for micro in self.pending if micro.is_open]
        self.clear()
        self.pending = pending

    def add(self, micro: MicroBatch, tensors: dict[str, Tensor]) -> None:
        """The next backward passes are of `micro`, for these parameters."""
        if len(self.pending) >= _LONGEST:
            self.clear()
            raise RuntimeError(f"{_LONGEST} batches went by without a step. Call monitor.step() after the optimizer's")
        self.pending.append(micro)
        self._listener.stop()  # What such a pass has left is found before the next one.
        if tensors is not self._tensors:
            self._tensors, self._has_flat_shards = tensors, FlatShard in set(map(type, tensors.values()))

    def add_stray(self, norms: GradNorms) -> None:
        """A pass that had no examples added gradients of these squared norms."""
        self._strays.append(norms)

    def prune(self) -> None:
        """Let go of the micro-batches that have nothing more to give."""
        self.pending = [micro for micro in self.pending if not micro.is_spent]

    def before_pass(self) -> None:
        tensors, before = self._tensors, self._marks
        if self._has_flat_shards:  # FSDP has their gradients aside by now, so they need a `continuous` window.
            tensors = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, FlatShard)}
        grads = gradients(tensors)
        if (marks := _marks(grads)) == before:
            return
        changed = [name for name in tensors if marks.get(name) != before.get(name)] if before else grads
        zeroed = {name for name in changed if name in before and not (self._continuous and name in grads)}
        self._forget(zeroed)
        for micro in self.pending if zeroed else ():
            micro.forget(zeroed)
        self.prune()
        if unknown := {name: grads[name] for name in changed if name in grads}:
            self._strays.append(GradNorms.of(unknown))

    def expect(self, nodes: Mapping[str, Any]) -> None:
        pass

    def after_pass(self) -> None:
        grads, is_first = gradients(self._tensors), not self._marks
        self._references = list(map(weakref.ref, grads.values()))
        self._marks, self._totals = _marks(grads), GradNorms.of(grads)
        self._trails.sample(grads)
        self._first = self._totals if is_first else self._first
        self._latest, self._is_inspected = None, False

    def listen(self) -> None:
        """A batch has had its passes. Any other that comes before the optimizer's step is not measured."""
        if self._marks and not self._has_flat_shards:
            ends = next(iter(self._marks)), next(reversed(self._marks))
            self._listener.listen(self._tensors[name] for name in ends if name in self._tensors)

    def inspect(self, tensors: Mapping[str, Tensor]) -> None:
        """An optimizer is about to read these parameters' gradients, and may then write to them."""
        self._has_stray_pass |= self._listener.stop()
        self._is_inspected, grads = True, gradients(tensors)
        marks = _marks(grads)
        may_differ = self.is_exposed or not marks.items() <= self._marks.items()
        if grads and self._totals and not self._has_flat_shards and may_differ:
            is_replaced = any(mark[0] != self._marks.get(name, (0,))[0] for name, mark in marks.items())
            self._latest = GradNorms.of(grads), Change.RESCALED if is_replaced else Change.CLIPPED

    def listen_until_used(self, tensors: Mapping[str, Tensor]) -> None:
        """These parameters' step has been taken from here, but other hooks run before the optimizer does."""
        if tensors and not self._has_flat_shards:
            self._listener.listen([next(iter(tensors.values())), next(reversed(list(tensors.values())))])

    def stop_listening(self) -> bool:
        """Whether the first late pass has come. The steps that follow one are entered without a variance."""
        is_first = self._listener.stop() and not self._has_late_passes
        self._has_late_passes |= is_first
        return is_first

    def take(self, tensors: dict[str, Tensor], layers: Layers, ledger: Ledger) -> StepEntry:
        """Enter all that is known about these parameters, which an optimizer is about to use or has just used."""
        is_all = tensors is self._tensors
        if not self._is_inspected:
            self.inspect(tensors)
        batches = tuple(filter(None, [micro.take(tensors, is_all, ledger) for micro in self.pending]))
        totals, strays, first = self._totals or GradNorms.of({}), self._strays, self._first
        latest, has_stray_pass = self._latest, self._has_stray_pass or self._has_late_passes
        self._latest, self._is_inspected, self._has_stray_pass = None, False, False
        if is_all:
            self._marks, self._totals, self._strays, self._first = {}, None, [], None
        else:
            totals, strays = totals.only(tensors), [stray.only(tensors) for stray in strays]
            self._forget(tensors)
        self.prune()
        missed = {}
        if batches and len(totals.names) < len(tensors):
            missed = dict.fromkeys(gradients(tensors).keys() - set(totals.names), Reason(Cause.TAKEN))
        whole, *unknown = _entered([totals, *strays], ledger)
        copies = tuple(_copies(tensors[name]) for name in totals.names) if layers.sharded else ()
        why, comparisons = Reason(Cause.LATE_PASS) if has_stray_pass else None, []
        if latest is not None:
            (after,) = _entered([latest[0]], ledger)
            comparisons.append(Comparison(whole, after, latest[1], Cause.CHANGED_BY_HAND))
        arrived = _as_arrived(batches[0]) if batches and not copies else None
        if arrived is not None and len(batches) == 1:
            whole = arrived
        elif batches and _may_have_changed(batches[-1], totals.names, tensors):
            why = Reason(Cause.CHANGED_IN_BACKWARD)
        elif arrived is not None and first is not None:
            (after,) = _entered([first], ledger)
            comparisons.append(Comparison(arrived, after, Change.NONE, Cause.CHANGED_IN_BACKWARD))
        return StepEntry(layers, batches, missed, whole, copies, tuple(unknown), why, tuple(comparisons))

    def _forget(self, names: Collection[str]) -> None:
        if names:
            self._marks = {name: mark for name, mark in self._marks.items() if name not in names}
            self._totals = self._totals and self._totals.only(names, inside=False)
            strays = (stray.only(names, inside=False) for stray in self._strays)
            self._strays = [stray for stray in strays if stray.names]


def _entered(norms: list[GradNorms], ledger: Ledger) -> list[NamedNorms]:
    spans = ledger.write({str(number): each.values for number, each in enumerate(norms)})
    return [NamedNorms(each.names, spans[str(number)]) for number, each in enumerate(norms)]


def _as_arrived(batch: BatchEntry) -> NamedNorms | None:
    """Where a hook may change `.grad`, the gradient's norms were taken on its way there."""
    return (
        NamedNorms(batch.names, batch.spans["sq_totals"]) if batch.grad_hooks and "sq_totals" in batch.spans else None
    )


def _may_have_changed(last: BatchEntry, with_grads: Names, tensors: Mapping[str, Tensor]) -> bool:
    """Whether a hook works on `.grad` during the backward pass, or has taken one away."""
    is_hooked = last.grad_hooks is GradHooks.ON_GRAD or has_hooks_on_grad(tensors.values())
    return is_hooked or not set(last.names) <= set(with_grads)


def _copies(tensor: Any) -> int:
    """The number of ranks that hold the same piece of a sharded parameter."""
    if isinstance(tensor, FlatShard):
        return int(tensor.replicas)
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True) if is_sharded(tensor) else ()
    return math.prod(size for size, placement in sizes if placement.is_replicate())
