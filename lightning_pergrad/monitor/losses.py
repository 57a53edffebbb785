"""From what a backward pass read to each example's loss, once the terms are seen to add up."""

import enum
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.engine.result import BatchResult
from lightning_pergrad.plan.terms import Remainder
from lightning_pergrad.tracking.host_stats import Array

#: The micro-batches that are on their way through a model.
RUNNING: "weakref.WeakSet[Any]" = weakref.WeakSet()
_UNSEEN = Reason(Cause.LOSS_UNREAD, "its backward pass could not be followed")
_WRONG_SUM = Reason(Cause.LOSS_UNREAD, "the examples' terms do not add up to it")


def record_losses(losses: Tensor) -> None:
    """Give each example's loss yourself, where it cannot be read from the graph or another should rank the samples.

    Call it in the training step. It does nothing unless a `PerGradCallback` or a `Monitor` is measuring the batch.

    ```python
    def training_step(self, batch, _):
        masks = self(batch["image"])
        record_losses(dice_of_each_image(masks, batch["mask"]))
        return dice_of_the_batch(masks, batch["mask"])
    ```
    """
    if not isinstance(losses, Tensor) or losses.is_complex():
        raise TypeError(f"losses must be a real tensor with one value for each example, not {losses!r:.80}.")
    for micro_batch in list(RUNNING):
        micro_batch.record(losses)


class _Settled(NamedTuple):
    """Of tensors or of arrays."""

    #: The examples' parts of the watched loss, times the gradient that reached it.
    shares: Any
    per_target: Any
    adds_up: Any


def _settle(result: BatchResult, read: Callable[[Tensor], Any], xp: Any) -> _Settled:
    """With `xp` as torch nothing waits for the device. With NumPy, nothing runs there."""
    losses, size = result.losses, result.size
    assert losses.total is not None
    total = read(losses.total).reshape(1)
    terms = xp.zeros_like(total) if losses.terms is None else read(losses.terms)
    # A loss without targets that can be told apart counts as one.
    known = result.loss_scale if losses.weights is None else losses.weights
    weights = xp.ones_like(total) if known is None else abs(read(known))
    if losses.targets is not None:  # A mean over no targets is NaN, and yet has no gradient.
        is_empty = read(losses.targets) == 0
        terms, weights = (
            xp.where(is_empty & xp.isnan(terms), 0, terms),
            xp.where(is_empty & xp.isnan(weights), 0, weights),
        )
    rest, per_target = total - terms.sum(), terms / xp.where(weights == 0, xp.inf, weights)
    if losses.remainder is Remainder.NOTHING:
        tolerance = max(1e-3, 4 * torch.finfo(result.dtype).eps)
        return _Settled(terms, per_target, ~(abs(rest) > tolerance * abs(terms).sum() + 1e-30))
    if size > 1:  # One example's NaN is not the others'.
        rest = xp.where(xp.isfinite(rest), rest, 0)
    if losses.remainder is Remainder.CONSTANT:
        per_target = xp.where(weights == 0, 0, per_target + rest / weights.sum())
    return _Settled(terms + rest / size, per_target, xp.ones_like(total) > 0)


def _why_not(result: BatchResult) -> Reason | None:
    losses = result.losses
    is_read = losses.total is not None and (losses.terms is not None or (result.size == 1 and losses.remainder))
    return losses.unreadable or (None if is_read else _UNSEEN)


def losses_on_device(result: BatchResult, weight: Tensor | float) -> Tensor:
    """The examples' losses in the units of their norms, or NaN. Their shares of the gradient have this `weight`."""
    if result.losses.recorded is not None:
        return result.losses.recorded
    if _why_not(result) is not None:
        return torch.full((result.size,), torch.nan, device=result.sq_norms.device)
    settled = _settle(result, lambda tensor: tensor, torch)
    return torch.where(settled.adds_up, settled.shares / weight, torch.nan)


class _Row(enum.IntEnum):
    """Named as the fields of `HostStats`."""

    terms = 0
    losses = 1
    targets = 2
    labels = 3
    label_probs = 4
    rivals = 5
    rival_probs = 6


@dataclass(frozen=True)
class LossTable:
    """One micro-batch's, with a column for each example."""

    #: Its `terms` are still to be divided by the examples' weights, unless the user `recorded` them.
    rows: Array
    recorded: bool
    no_losses: Reason | None
    classes: int
    supervised: bool


def tabulate_losses(result: BatchResult, supervised: bool, host: Callable[[Any], Array]) -> LossTable:
    losses, rows, why = result.losses, np.full((len(_Row), result.size), np.nan), _why_not(result)
    if why is None:
        settled = _settle(result, host, np)
        rows[_Row.terms], rows[_Row.losses] = settled.shares, settled.per_target
        why = None if settled.adds_up.all() else _WRONG_SUM
    if losses.recorded is not None:
        rows[_Row.terms] = rows[_Row.losses] = host(losses.recorded)
        why = None
    if losses.unreadable is None:
        rows[_Row.targets] = host(losses.targets)
    if losses.labels is not None:
        labels, sure = host(losses.labels), np.exp(-host(losses.label_losses))
        if losses.labels.is_floating_point():  # Of a binary loss, whose targets may be soft.
            known, rivals, doubt = (labels == 0) | (labels == 1), 1 - labels + 0 * sure, 1 - sure
        elif losses.top_classes is None:
            known, rivals, doubt = labels >= 0, sure, sure
        else:
            classes, probs = host(losses.top_classes).T, np.exp(host(losses.top_log_probs)).T
            known, agrees = labels >= 0, classes[0] == labels
            rivals, doubt = np.where(agrees, classes[1], classes[0]), np.where(agrees, probs[1], probs[0])
        for row, values in enumerate((labels, sure, rivals, doubt), _Row.labels):
            rows[row] = np.where(known, values, np.nan)
    return LossTable(rows, losses.recorded is not None, why, losses.classes, supervised or losses.labels is not None)


def loss_statistics(tables: Sequence[LossTable], positions: Array, weights: Array) -> dict[str, Any]:
    """The fields of `HostStats` for a step's micro-batches. If one has no losses, the step has none."""
    rows = np.concatenate([table.rows for table in tables], 1)[:, positions]
    recorded = np.repeat([table.recorded for table in tables], [table.rows.shape[1] for table in tables])
    rows[_Row.terms] /= np.where(recorded[positions], 1, weights)
    if (why := next((table.no_losses for table in tables if table.no_losses), None)) is not None:
        rows[[_Row.terms, _Row.losses]] = np.nan
    return dict(zip(_Row.__members__, rows, strict=True)) | {
        "no_losses": why,
        "classes": max((table.classes for table in tables), default=0),
        "supervised": any(table.supervised for table in tables),
    }
