"""Table lookups."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.factors import Factor, Scattered, widen
from lightning_pergrad.rules.rows import row_owners
from lightning_pergrad.rules.use import Decline, Use, padded_apart, register_rule
from lightning_pergrad.tracing.owners import Owners

_BAG_MEAN, _BAG_MAX = 1, 2


def without_padding(rows: Tensor, values: Tensor, padding_idx: int) -> Tensor:
    """The padding row is read in forward but gets no gradient."""
    return values if padding_idx < 0 else values.masked_fill((rows == padding_idx)[..., None], 0)


@register_rule("EmbeddingBackward0")
def embedding(use: Use) -> Factor:
    """Each position adds its output gradient to one row of the table."""
    rows = use.saved("indices")
    values = without_padding(rows, use.grad_output, use.saved("padding_idx"))
    if use.saved("scale_grad_by_freq"):
        counts = rows.new_zeros(use.shape[0]).index_add_(0, rows.flatten(), torch.ones_like(rows).flatten())
        values = values / counts[rows, None]
    return Scattered(use.by_example(rows), use.by_example(values), use.shape[0])


@register_rule("EmbeddingBagBackward0")
def embedding_bag(use: Use) -> Factor:
    """Each member of a bag takes the bag's gradient, times its weight in the bag."""
    owners = row_owners(use.owners, (0,))
    if use.index != 0 or owners is None or use.saved("mode") == _BAG_MAX or use.saved("scale_grad_by_freq"):
        raise Decline("only sums and means of whole rows have a rule")
    rows, offsets, count, height = use.saved("indices"), use.saved("offsets"), len(use.grad_output), use.shape[0]
    bags = torch.searchsorted(offsets[:count], torch.arange(len(rows), device=rows.device), right=True) - 1
    weights = (rows != use.saved("padding_idx")).to(widen(use.grad_output).dtype)
    if use.saved("mode") == _BAG_MEAN:
        weights = weights / weights.new_zeros(count).index_add_(0, bags, weights).clamp(min=1)[bags]
    if (given := use.saved("per_sample_weights")) is not None:
        weights = weights * given
    members = np.broadcast_to(owners.expanded([count]), count)[bags.numpy(force=True)]
    by_member = use.with_output(use.grad_output[bags] * weights[:, None], Owners(members[:, None]))
    return padded_apart(by_member, lambda use: Scattered(use.by_example(rows), use.by_example(use.grad_output), height))


def _lookup(use: Use, index: Tensor) -> Factor:
    if index.dtype in (torch.bool, torch.uint8) or not index.ndim:
        raise Decline("only lookups by row number have a rule")
    rows, values = range(index.ndim), use.grad_output.reshape(*index.shape, math.prod(use.shape[1:]))
    return Scattered(use.by_example(index % use.shape[0], rows), use.by_example(values, rows), use.shape[0])


@register_rule("IndexBackward0")
def indexed(use: Use) -> Factor:
    """`table[ids]`."""
    first, *others = use.saved("indices")
    if first is None or others:
        raise Decline("only lookups along the first dimension have a rule")
    return _lookup(use, first)


@register_rule("IndexSelectBackward0")
def selected(use: Use) -> Factor:
    if use.saved("dim") % len(use.shape):
        raise Decline("only lookups along the first dimension have a rule")
    return _lookup(use, use.saved("index"))
