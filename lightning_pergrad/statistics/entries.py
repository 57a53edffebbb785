"""A step's entry in the ledger: all that one rank notes of it while training goes on.

Making an entry launches a few copies and does no arithmetic. That is left to the host, for many steps at once.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward.checks import Findings
from lightning_pergrad.backward.options import Reduction
from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.engine.grad_hooks import GradHooks
from lightning_pergrad.engine.result import BatchResult, Coupling
from lightning_pergrad.plan.pooling import Pooling
from lightning_pergrad.plan.terms import LossKind, Remainder
from lightning_pergrad.statistics.coverage import Coverage, Layers, Names, extent_of
from lightning_pergrad.statistics.group_names import Members
from lightning_pergrad.statistics.lags import Momentum
from lightning_pergrad.statistics.ledger import Ledger, Span
from lightning_pergrad.tracing.attention import ACROSS

_UNSEEN = Reason(Cause.LOSS_UNREAD, "its backward pass could not be followed")
#: On the first step, this many small parameters show whether `.grad` is the mean over ranks.
_PROBES = 4


class GroupNotes(NamedTuple):
    """What the loop knows of a micro-batch's groups."""

    #: See `SketchSchedule`.
    window: int
    #: Each example's group, or what gives those from the integers that the ledger has as "groups".
    names: Members | Callable[[Array], Members]
    is_confirmed: Callable[[], bool] | None


@dataclass
class BatchNotes:
    """What the loop knows of a micro-batch, beside its result."""

    ids: Tensor | list[str] | None
    #: Where the ids rest on evidence that is still coming in, tells whether there is enough by now.
    is_confirmed: Callable[[], bool] | None
    #: More values for each example, under the names of their columns.
    columns: dict[str, Tensor]
    #: How the loss pools the examples. Unless the user has said so, that is filled in when an optimizer steps.
    reduction: Reduction | None
    #: What it is taken for if it has been divided, or if the graph does not tell.
    divided_as: Reduction = "mean"
    #: What the loop had divided it by when it was watched, if it divides.
    divisor: int | None = None
    #: Whether the loss reads a part of the batch that the model does not.
    is_supervised: bool = False
    #: Whether several of its examples came from one item of the loader, as the crops of a scan do.
    shares_items: bool = False
    #: Whether the model reads tokens, and whether its predictions depend on their labels, if that is known.
    reads_tokens: bool = True
    sees_label: bool | None = None
    #: More such columns, which describe the examples' data, and whether they do so in full.
    description: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    is_described: bool = False
    groups: GroupNotes | None = None
    #: The examples that may be shown later, and with `save_batches` a copy of the whole batch.
    excerpt: Any = None
    copy: Any = None

    @property
    def factor(self) -> float:
        return 1 / (self.divisor or 1)


class BatchEntry(NamedTuple):
    """What one micro-batch gave to one optimizer step. The fields are `BatchResult`'s, whose tensors are in `spans`."""

    size: int
    names: Names
    spans: Mapping[str, Span]
    notes: BatchNotes
    uncovered: Mapping[str, Reason]
    slow: Mapping[str, frozenset[str]]
    findings: tuple[Findings, ...]
    dtype: torch.dtype
    coupled: frozenset[Reason]
    grad_hooks: GradHooks
    remainder: Remainder
    #: Without the loop's own division.
    pooling: Pooling
    #: Why the graph did not give the examples' losses.
    unread: Reason | None
    classes: int
    is_preference: bool

    @classmethod
    def of(cls, result: BatchResult, notes: BatchNotes, ledger: Ledger) -> "BatchEntry":
        losses, ids = result.losses, notes.ids if result.read_batch else None
        groups = notes.groups if result.read_batch else None
        tensors = {
            "sq_norms": result.sq_norms,
            "checked_sq_norms": result.example_sq_norms() if result.findings else None,
            "sq_totals": result.sq_totals,
            "loss_scale": result.loss_scale,
            "features": result.features,
            "gradient_sketches": result.sketches,
            "crossing": result.coupling.crossing,
            "total": losses.total,
            "terms": losses.terms,
            "target_weights": losses.weights,
            "targets": losses.targets if losses.unreadable is None else None,
            "labels": losses.labels,
            "label_losses": losses.label_losses,
            "top_classes": losses.top_classes,
            "top_log_probs": losses.top_log_probs,
            "ids": ids if isinstance(ids, Tensor) else None,
            **notes.columns,
            **notes.description,
        }
        if losses.kind is LossKind.ADJUSTED if notes.sees_label is None else notes.sees_label:
            del tensors["label_losses"], tensors["top_classes"], tensors["top_log_probs"]
        for number, count in enumerate(result.coupling.counts):
            tensors[f"count {number}"] = count
        for number, findings in enumerate(result.findings):
            tensors[f"flags {number}"] = findings.flags
        for name in sorted(result.sums)[:_PROBES]:
            tensors[f"sum {name}"] = result.sums[name]
        is_read = losses.total is not None and (losses.terms is not None or (result.size == 1 and losses.remainder))
        return cls(
            size=result.size,
            names=result.names,
            spans=ledger.write(tensors),
            notes=dataclasses.replace(
                notes, ids=ids if isinstance(ids, list) else None, columns={}, description={}, groups=groups
            ),
            uncovered=result.uncovered,
            slow=result.slow,
            findings=result.findings,
            dtype=result.dtype,
            coupled=result.coupling.certain,
            grad_hooks=result.grad_hooks,
            remainder=losses.remainder,
            pooling=losses.pooling._replace(divisions=max(0, losses.pooling.divisions - bool(notes.divisor))),
            unread=losses.unreadable or (None if is_read else _UNSEEN),
            classes=losses.classes if notes.reads_tokens else 0,
            is_preference=losses.kind is LossKind.PREFERENCE,
        )

    def imbalance(self) -> float:
        """See `Coupling.imbalance`. This waits for the device."""
        counts = [span for name, span in self.spans.items() if name.startswith("count ") and not span.page.is_meta]
        unequal = tuple(span.on_host() for span in counts if len(set(span.array().tolist())) > 1)
        return Coupling(counts=unequal).imbalance() if unequal else 0.0

    def coupling(self) -> frozenset[Reason]:
        """Every reason why its examples depend on one another. This waits for the device."""
        flag = self.spans.get("crossing")
        crosses = flag is not None and not flag.page.is_meta and flag.array().item()
        return self.coupled.union([ACROSS] if crosses else [], [Reason(Cause.TOKEN_MEAN)] if self.imbalance() else [])

    @property
    def is_named(self) -> bool:
        """Whether it came with ids, which may yet have to be confirmed."""
        return self.notes.ids is not None or "ids" in self.spans

    @property
    def has_ids(self) -> bool:
        return self.is_named and (self.notes.is_confirmed is None or self.notes.is_confirmed())


class NamedNorms(NamedTuple):
    """The squared norms of some parameters' gradients."""

    names: Names
    span: Span


class Change(enum.IntEnum):
    """What became of some gradients."""

    NONE = 0
    #: All by one factor, as in clipping by norm and in undoing a loss scale.
    RESCALED = 1
    #: None has grown, as in clipping by value or for each layer.
    CLIPPED = 2
    OTHER = 3


class Comparison(NamedTuple):
    """The norms of gradients that may have been changed. If the change is worse than `allowed`, that is the `cause`."""

    before: NamedNorms
    after: NamedNorms
    allowed: Change
    cause: Cause

    def change(self) -> Change:
        """This waits for the device."""
        if self.after.span.page.is_meta:
            return Change.NONE
        _, old, new = np.intersect1d(self.before.names, self.after.names, True, return_indices=True)
        before, after = self.before.span.array()[old].astype(float), self.after.span.array()[new].astype(float)
        if not np.isfinite(before.sum() + after.sum()) or not before.any():
            return Change.NONE
        # Half precision rounds each element, and loses a gradient that is tiny beside the others.
        slack = 0.02 * after + 1e-8 * after.sum()
        if (np.abs(after - before) <= slack).all():
            return Change.NONE
        if (np.abs(after - before * after.sum() / before.sum()) <= slack).all():
            return Change.RESCALED
        return Change.CLIPPED if (after <= before + slack).all() else Change.OTHER


class TrailEntry(NamedTuple):
    """A `Trail` whose sketch is in the ledger."""

    span: Span
    momentum: Momentum
    follows: bool


class StepEntry(NamedTuple):
    """One rank's side of one optimizer step."""

    layers: Layers
    batches: tuple[BatchEntry, ...]
    #: The parameters that have a gradient, but none from these micro-batches.
    missed: Mapping[str, Reason]
    #: This rank's piece of each `.grad`, as the last backward pass left it.
    totals: NamedNorms
    #: If some are sharded, the number of ranks that hold each of those pieces.
    copies: tuple[int, ...]
    #: Whatever was in `.grad` without having been measured.
    strays: tuple[NamedNorms, ...]
    no_variance: Reason | None
    comparisons: tuple[Comparison, ...] = ()
    #: Where the noise scale needs successive steps: this one's sketch, or why there is none.
    trail: TrailEntry | Reason | None = None

    @property
    def size(self) -> int:
        return sum([batch.size for batch in self.batches])

    def why_no_variance(self) -> Reason | None:
        """This waits for the device if there are comparisons."""
        causes = (Reason(each.cause) for each in self.comparisons if each.change() > each.allowed)
        return self.no_variance or next(causes, None)

    def example_weight(self, batch: BatchEntry) -> float:
        """An example's share over its gradient, but for the loss scale. Over their sum, this is its weight."""
        if batch.notes.reduction == "step_mean":
            return batch.notes.factor / self.size
        return batch.notes.factor / (batch.size if batch.notes.reduction == "mean" else 1)

    def uncovered(self, on_host: bool) -> dict[str, Reason]:
        """The checks' flags are read from the ledger's pages `on_host`, or else from the device."""
        found = dict(self.missed)
        for batch in self.batches:
            found |= batch.uncovered
            for number, findings in enumerate(batch.findings):
                if on_host:
                    findings = dataclasses.replace(findings, flags=batch.spans[f"flags {number}"].on_host())
                found |= {name: why for name, why in findings.failures().items() if name in batch.names}
        return found

    def slow(self) -> dict[str, str]:
        return {name: ", ".join(sorted(nodes)) for batch in self.batches for name, nodes in batch.slow.items()}

    def coverage(self) -> Coverage:
        """This rank's alone, which needs no value from the device but those of its checks and its counts."""
        uncovered = self.uncovered(on_host=False)
        coupled = frozenset().union(*(batch.coupling() for batch in self.batches))
        return self.layers.coverage(self.extent(tuple(uncovered))[0], uncovered, self.slow(), coupled)

    def extent(self, uncovered: Names) -> tuple[int, Array]:
        """See `extent_of`."""
        return extent_of(self.layers, frozenset([self.totals.names, uncovered, *[each.names for each in self.batches]]))

    def locate(self, position: int) -> tuple[BatchEntry, int]:
        """The micro-batch that has this rank's example at `position`, and its place in there."""
        for batch in self.batches:
            if position < batch.size:
                return batch, position
            position -= batch.size
        raise IndexError(position)
