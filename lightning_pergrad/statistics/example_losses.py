"""From what the backward passes read to each example's loss and prediction, once the terms are seen to add up."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.plan.terms import Remainder
from lightning_pergrad.statistics.entries import BatchEntry
from lightning_pergrad.statistics.segments import Segments
from lightning_pergrad.statistics.step_rows import RawColumns

#: A binary target that is further from 0 and 1 is a probability, and no class.
_SMOOTHING = 0.2 + 1e-3


class Losses(NamedTuple):
    #: The example's loss in the units of its norm, and the same for each of its targets.
    terms: Array
    per_target: Array
    #: Whether its micro-batch's terms add up to the loss that was trained.
    adds_up: Array


class Predictions(NamedTuple):
    """With one class target for each example: that class and the likeliest other, each with its probability."""

    labels: Array
    label_probs: Array
    rivals: Array
    rival_probs: Array


def tolerance(dtype: torch.dtype) -> float:
    """By what share of their sizes the terms may miss the loss."""
    return max(1e-3, 4 * torch.finfo(dtype).eps)


def losses_of(raw: RawColumns, batches: Segments, tolerances: Array) -> Losses:
    def per_batch(values: Array) -> Array:
        return batches.spread(batches.sum(values))

    # A mean over no targets is NaN, and yet has no gradient.
    is_empty, sizes = raw.targets == 0, batches.spread(batches.sizes)
    terms = np.where(is_empty & np.isnan(raw.terms), 0, raw.terms)
    weights = np.where(is_empty & np.isnan(raw.target_weights), 0, np.abs(raw.target_weights))
    rest, has_rest = raw.total - per_batch(terms), raw.remainder != Remainder.NOTHING
    adds_up = has_rest | ~(np.abs(rest) > tolerances * per_batch(np.abs(terms)) + 1e-30)
    rest = np.where(has_rest & (np.isfinite(rest) | (sizes == 1)), rest, 0)  # One example's NaN is not the others'.
    constant = np.where((raw.remainder == Remainder.CONSTANT) & (weights != 0), rest / per_batch(weights), 0)
    per_target = terms / np.where(weights == 0, np.inf, weights) + constant
    is_recorded = raw.is_recorded > 0
    return Losses(
        terms=np.where(is_recorded, raw.recorded, (terms + rest / sizes) / raw.scale),
        per_target=np.where(is_recorded, raw.recorded, per_target),
        adds_up=adds_up | is_recorded,
    )


def terms_on_device(batch: BatchEntry, scale: Tensor) -> Tensor:
    """`Losses.terms` of one micro-batch, or NaN, without waiting for the device."""
    known = {name: batch.spans[name].on_device() for name in batch.spans.keys() & {"recorded", "total", "terms"}}
    if "recorded" in known:
        return known["recorded"]
    if batch.unread is not None:
        return scale * torch.nan
    terms = known.get("terms", known["total"].new_zeros(1))
    if "targets" in batch.spans:
        terms = terms.masked_fill((batch.spans["targets"].on_device() == 0) & terms.isnan(), 0)
    rest = known["total"].reshape(1) - terms.sum()
    if batch.remainder is Remainder.NOTHING:
        terms = terms.masked_fill(rest.abs() > tolerance(batch.dtype) * terms.abs().sum() + 1e-30, torch.nan)
    else:
        terms = terms + (rest.nan_to_num(0, 0, 0) if batch.size > 1 else rest) / batch.size
    return terms.to(scale.device) / scale


def predictions_of(raw: RawColumns) -> Predictions:
    labels, is_binary, probs = np.abs(raw.labels.round()), raw.is_binary > 0, np.exp(-raw.label_losses)
    agrees = raw.first_class == labels
    rivals = np.where(is_binary, 1 - labels + 0 * probs, np.where(agrees, raw.second_class, raw.first_class))
    rival_probs = np.where(is_binary, 1 - probs, np.exp(np.where(agrees, raw.second_log_prob, raw.first_log_prob)))
    is_known = (raw.labels >= 0) & (np.abs(raw.labels - labels) <= _SMOOTHING) & ~(is_binary & (labels > 1))
    return Predictions(*np.where(is_known, [labels, probs, rivals, rival_probs], np.nan))
