"""The reduction of each micro-batch's loss, where the user has not given one."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_pergrad.backward.options import Reduction
from lightning_pergrad.base import torch_internals
from lightning_pergrad.plan.pooling import Pooling, TargetWeights
from lightning_pergrad.statistics.entries import BatchEntry, StepEntry

_UNCLEAR = (
    "the loss is a sum that was divided by something other than its examples or its targets. It is taken for a mean. "
    "If it is none, pass reduction='sum'."
)
_UNTOLD = (
    "pergrad: the loss does not show whether it is a mean or a sum over the examples, and is taken for a mean. "
    "For a sum, pass reduction='sum', or the norms are too large by the batch size."
)


class ReductionReader:
    """Each kind of loss is judged on the first step that has it, which may wait for the device."""

    def __init__(self, warn: Callable[[str], None], say: Callable[[str, str], None]) -> None:
        self._warn, self._say = warn, say
        self._known: dict[tuple[int, Pooling, bool, bool], Reduction] = {}

    def settle(self, optimizer: int, entry: StepEntry) -> None:
        """Fill in the reductions that this step's notes leave open."""
        for batch in entry.batches:
            notes, pooling = batch.notes, batch.pooling
            if notes.reduction is not None:
                continue
            if pooling.is_plain_sum:
                notes.reduction = "sum"
            elif pooling.averaged and not pooling.divisions:
                notes.reduction = "mean"
            elif pooling.needs_weights and _has_weights(batch):
                key = optimizer, pooling, batch.size > 1, len(entry.batches) > 1
                if key not in self._known:
                    self._known[key] = self._judge(batch, entry)
                notes.reduction = self._known[key]
            else:
                notes.reduction = self._by_default(batch)

    def _judge(self, batch: BatchEntry, entry: StepEntry) -> Reduction:
        own, divided_as = _weights_of(batch), batch.notes.divided_as
        if own.make_a_mean():
            return divided_as
        alike = [_weights_of(each) for each in entry.batches if _has_weights(each)]
        if TargetWeights(*map(torch.cat, zip(*alike, strict=True))).make_a_mean():
            return "step_mean"
        if own.make_a_sum(batch.pooling) and not (batch.pooling.divisions and divided_as == "step_mean"):
            return "sum"
        if divided_as == "mean" and own.of_a_target() > max(0.49, 12 / batch.size):
            self._warn(_UNCLEAR)
            return divided_as
        return self._by_default(batch)

    def _by_default(self, batch: BatchEntry) -> Reduction:
        """Where nothing divides the loss either, there is no evidence at all."""
        pooling, divided_as = batch.pooling, batch.notes.divided_as
        is_divided = pooling.averaged or pooling.divisions or pooling.has_divided_terms or divided_as != "mean"
        if batch.size > 1 and batch.names and not is_divided:
            self._say(_UNTOLD, "reduction")
        return divided_as


def _has_weights(batch: BatchEntry) -> bool:
    return "target_weights" in batch.spans and "targets" in batch.spans and not batch.spans["targets"].page.is_meta


def _weights_of(batch: BatchEntry) -> TargetWeights:
    """Without what the loop has multiplied the loss by."""
    scale = batch.notes.factor * (batch.spans["loss_scale"].array().item() if "loss_scale" in batch.spans else 1)
    weights = batch.spans["target_weights"].on_host().double() / scale
    return TargetWeights(weights.abs(), batch.spans["targets"].on_host().double())


def is_quotient(loss: Tensor, dividend: Tensor) -> bool:
    """Whether `loss` is `dividend` over a constant."""
    with torch_internals.without_function_modes():
        node = loss.grad_fn
        if node is None or not node.name().startswith("DivBackward"):
            return False
        return [source for source, _ in node.next_functions if source] == [dividend.grad_fn]
