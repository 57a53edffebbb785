"""What the engine gives for one batch."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward.accumulator import ParameterDetails
from lightning_pergrad.backward.checks import Findings
from lightning_pergrad.backward.losses import ExampleLosses, count_parts
from lightning_pergrad.backward.options import Reduction
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.engine.grad_hooks import GradHooks
from lightning_pergrad.factors.devices import index_of
from lightning_pergrad.plan.pooling import TargetWeights
from lightning_pergrad.tracing.attention import ACROSS, MASKED
from lightning_pergrad.tracing.tracer import Tracer


@dataclass(frozen=True)
class Coupling:
    """How the examples influence each other."""

    certain: frozenset[Reason] = frozenset()
    #: For each total that the loss was divided by, the examples' parts of it. Unequal ones couple them.
    counts: tuple[Tensor, ...] = ()
    #: For packed rows, whether a mask lets attention cross from one document to another.
    crossing: Tensor | None = None

    def joined(self, reasons: frozenset[Reason], tracer: Tracer) -> "Coupling":
        """With that of a further loss, whose label has these `reasons`."""
        certain, counts, crossing = set(self.certain), list(self.counts), self.crossing
        for reason in reasons:
            if reason.cause is Cause.TOKEN_MEAN:
                counts.append(count_parts(tracer.counts[int(reason.detail)], tracer.size))
            elif reason != MASKED:
                certain.add(reason)
            elif tracer.tokens is None or (crossing := tracer.tokens.crossing()) is None:
                certain.add(ACROSS)
        return Coupling(frozenset(certain), tuple(counts), crossing)

    def reasons(self) -> frozenset[Reason]:
        """This waits for the device if there are counts or masks."""
        crosses = self.crossing is not None and not self.crossing.is_meta and bool(self.crossing)
        return self.certain.union([ACROSS] if crosses else [], [Reason(Cause.TOKEN_MEAN)] if self.imbalance() else [])

    def imbalance(self) -> float:
        """The variance over the squared mean of the most unequal count's parts. This waits like `reasons`."""
        parts = (count.float().numpy(force=True) for count in self.counts if not count.is_meta)
        unequal = (np.abs(each) for each in parts if np.ptp(each) > 1e-6 * np.abs(each).max())
        return max((max(float(each.var() / each.mean() ** 2), 1e-12) for each in unequal), default=0.0)


@dataclass(frozen=True)
class BatchResult:
    """The examples' shares of the gradient, in the units of `.grad`. Making one never waits for the device."""

    size: int
    #: The parameters that were measured, in the order in which the backward pass finished with them.
    names: tuple[str, ...]
    #: The squared norms of their shares, `[len(names), size]`.
    sq_norms: Tensor
    #: With `Options.totals`, the squared norm of each one's sum of shares.
    sq_totals: Tensor | None
    uncovered: Mapping[str, Reason]
    #: For each parameter that took the fallback, the operations that have no rule.
    slow: Mapping[str, frozenset[str]]
    #: Checks that may yet take parameters out of `names`. See `resolved`.
    findings: tuple[Findings, ...]
    #: The coarsest precision on the way.
    dtype: torch.dtype
    details: Mapping[str, ParameterDetails]
    #: With `Options.sums`, the sums of some small parameters' shares.
    sums: Mapping[str, Tensor]
    coupling: Coupling
    #: The gradient that reached the watched loss: a factor on every share, such as a loss scale.
    loss_scale: Tensor | None
    #: Whether the loss depends on the batch's data, and not on noise alone.
    read_batch: bool
    #: With any, `.grad` may not be the sum of the shares, and there are `sq_totals`.
    grad_hooks: GradHooks
    #: With `Options.features`, a sketch of the last layer's input, `[size, k]`.
    features: Tensor | None
    #: With `Options.projection`, a sketch of each example's share, `[size, k]`.
    sketches: Tensor | None
    losses: ExampleLosses

    def __bool__(self) -> bool:
        return bool(self.names or self.uncovered)

    def without(self, names: Collection[str], reasons: Mapping[str, Reason] | None = None) -> "BatchResult":
        """The result of the other parameters. Those that have `reasons` become uncovered."""
        rows = tuple(row for row, name in enumerate(self.names) if name not in names)
        uncovered = {name: reason for name, reason in self.uncovered.items() if name not in names} | dict(reasons or {})
        if len(rows) == len(self.names):
            return dataclasses.replace(self, uncovered=uncovered)
        index = index_of(rows, self.sq_norms.device)
        return dataclasses.replace(
            self,
            names=tuple(self.names[row] for row in rows),
            sq_norms=self.sq_norms.index_select(0, index),
            sq_totals=None if self.sq_totals is None else self.sq_totals.index_select(0, index),
            sketches=None,
            uncovered=uncovered,
            slow={name: operations for name, operations in self.slow.items() if name not in names},
        )

    def resolved(self) -> "BatchResult":
        """The result without the parameters that failed a check. This waits for the device if there were checks."""
        if not self.findings:
            return self
        measured = set(self.names)
        failures = {name: why for each in self.findings for name, why in each.failures().items() if name in measured}
        return dataclasses.replace(self.without(failures, failures), findings=())

    def gradient_over_share(self, reduction: Reduction | None) -> Tensor | int:
        """The batch's size for a mean and 1 for a sum. Without a `reduction` the graph tells, with no wait."""
        if reduction is not None:
            return self.size if reduction == "mean" else 1
        losses = self.losses
        if losses.pooling.needs_weights and losses.weights is not None and losses.targets is not None:
            weights = losses.weights if self.loss_scale is None else losses.weights / self.loss_scale
            return torch.where(TargetWeights(weights.abs(), losses.targets).make_a_sum(losses.pooling), 1, self.size)
        return 1 if losses.pooling.is_plain_sum else self.size

    def example_sq_norms(self) -> Tensor:
        """The squared norm of each example's whole share, without waiting for the checks. NaN if nothing is covered."""
        if not self.names:
            return torch.full((self.size,), torch.nan)
        if not self.findings:
            return self.sq_norms.sum(0)
        rows, device, nowhere = (
            {name: row for row, name in enumerate(self.names)},
            self.sq_norms.device,
            len(self.names),
        )
        failures = torch.zeros(nowhere + 1, dtype=torch.int32, device=device)
        for each in self.findings:
            places = tuple(rows.get(name, nowhere) if isinstance(why, Reason) else nowhere for name, why in each.claims)
            failures.index_add_(0, index_of(places, device), each.flags.to(device, torch.int32))
        failed = failures[:-1] > 0
        return self.sq_norms.masked_fill(failed[:, None], 0).sum(0).masked_fill_(failed.all(), torch.nan)
