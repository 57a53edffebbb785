"""How wrong the model is about each example, read from the same backward pass as its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.engine.plan import Kind, Site
from lightning_pergrad.engine.saved import Unmeasurable, peeking
from lightning_pergrad.factors import widen
from lightning_pergrad.factors.base import row_sq_norms
from lightning_pergrad.ownership.owners import Owners, in_order
from lightning_pergrad.rules.rows import row_owners, sort_rows
from lightning_pergrad.rules.use import saved_value

_CLASS_LOSSES = ("NllLossBackward0", "NllLoss2DBackward0")


@dataclass
class Fit:
    """Each field is `[B]`, or `None` where the graph does not tell."""

    #: The squared norm of the gradient at the output of the last layer that is trained.
    sq_error: Tensor | None = None
    #: The sum of the cross-entropy over the example's targets, and their number.
    loss: Tensor | None = None
    targets: Tensor | None = None

    def read_error(self, owners: Owners, grad: Tensor, size: int) -> None:
        rows = [dim for dim, count in enumerate(owners.ids.shape) if count > 1]
        if self.sq_error is not None or not rows or not grad.is_floating_point():
            return
        squares = row_sq_norms(grad.flatten(rows[-1] + 1)) if rows[-1] + 1 < grad.ndim else widen(grad).square()
        self.sq_error = _per_example(squares, row_owners(owners, tuple(range(squares.ndim))), size)

    def read_loss(self, site: Site, size: int) -> None:
        scores = site.inputs[0].site.owners[site.inputs[0].output]
        try:
            with peeking(site.node):
                log_probs, target, ignored = (saved_value(site.node, k) for k in ("self", "target", "ignore_index"))
        except Unmeasurable:
            return
        if log_probs.ndim < 2 or (owners := row_owners(scores, (0, *range(2, log_probs.ndim)))) is None:
            return
        losses = widen(F.nll_loss(log_probs, target, ignore_index=ignored, reduction="none"))
        self.loss, self.targets = _per_example(losses, owners, size), _per_example(target != ignored, owners, size)


def class_loss_site(sites: Sequence[Site]) -> Site | None:
    """The graph's cross-entropy, if it has exactly one."""
    found = [site for site in sites if site.inputs and site.node.name() in _CLASS_LOSSES]
    return found[0] if len(found) == 1 and found[0].inputs[0].site.kind is Kind.OWNED else None


def _per_example(values: Tensor, owners: Owners | None, size: int) -> Tensor | None:
    if values.ndim == 1 and owners == in_order(size, 1):
        return values
    return None if owners is None else sort_rows(owners, tuple(values.shape), size).arrange(values, values.ndim).sum(1)
