"""How wrong the model is about each example, read from the same backward pass as its gradient."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.factors import widen
from lightning_pergrad.factors.base import row_sq_norms
from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.ownership.counts import Count
from lightning_pergrad.ownership.owners import Owners
from lightning_pergrad.rules.rows import row_owners, sort_rows
from lightning_pergrad.rules.use import saved_value


@dataclass(frozen=True)
class ExampleLosses:
    """Each field is `[B]`, or `None` where the graph does not tell."""

    #: The squared norm of the gradient at the output of the last layer that is trained.
    sq_error: Tensor | None = None
    #: The sum of the cross-entropy over the example's targets, and their number.
    loss: Tensor | None = None
    targets: Tensor | None = None


def read_error(owners: Owners, grad: Tensor, size: int) -> Tensor | None:
    if not owners.dims or not grad.is_floating_point():
        return None
    rows = owners.dims[-1] + 1
    squares = row_sq_norms(grad.flatten(rows)) if rows < grad.ndim else widen(grad).square()
    return _per_example(squares, row_owners(owners, tuple(range(squares.ndim))), size)


def read_class_loss(node: Any, scores: Owners, size: int) -> tuple[Tensor | None, Tensor | None]:
    log_probs, target, ignored = (saved_value(node, name) for name in ("self", "target", "ignore_index"))
    if log_probs.ndim < 2 or (owners := row_owners(scores, (0, *range(2, log_probs.ndim)))) is None:
        return None, None
    losses = widen(F.nll_loss(log_probs, target, ignore_index=ignored, reduction="none"))
    return _per_example(losses, owners, size), _per_example(target != ignored, owners, size)


def count_parts(count: Count, size: int) -> Tensor:
    """What each example adds to a count, on the device. If these differ, dividing by the count couples the examples."""
    terms, owners = count.terms, count.owners
    if count.ignored is not None:
        counted, weights = terms != count.ignored, count.class_weights
        terms = counted if weights is None else weights[terms * counted] * counted
    if terms.shape == (owners.in_order,) and owners.in_order == size:
        return terms
    parts = sort_rows(owners, tuple(terms.shape), size).arrange(terms, terms.ndim).sum(1, dtype=torch.float32)
    rows = np.bincount(owners.ids[owners.ids >= 0], minlength=size)
    if rows.all():
        return parts
    # A chunk of the loss holds some examples in part, and others not at all.
    present = np.flatnonzero(rows)
    return parts[on_device(present, parts.device)] / on_device(rows[present].astype(np.float32), parts.device)


def _per_example(values: Tensor, owners: Owners | None, size: int) -> Tensor | None:
    if owners is not None and values.shape == (owners.in_order,) == (size,):
        return values
    return None if owners is None else sort_rows(owners, tuple(values.shape), size).arrange(values, values.ndim).sum(1)
