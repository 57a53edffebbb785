"""The gradients of a fused head's weight and bias, from logits that are computed again, a band of classes at a time.

The weight's gradient is `Eᵀ H`, where `H` has the hidden states and `E` the *errors*: the loss's gradient at the
logits. Given a few numbers for each row, any column of `E` follows from that column of the logits alone. So a band of
classes is an ordinary `Outer`, and the cross term with a tied embedding needs only the columns of the example's tokens.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base.reasons import Cause, Unmeasurable
from lightning_pergrad.factors import Factor, Outer, Partitioned, Scattered, widen
from lightning_pergrad.factors.devices import index_of, rates
from lightning_pergrad.factors.factor import add_up, join, slices, spans
from lightning_pergrad.factors.outer import product
from lightning_pergrad.rules.heads import HEADS, Head
from lightning_pergrad.rules.rows import among, partition, sort_rows
from lightning_pergrad.rules.use import Decline, Use, pools_examples, reads_all_outputs, register_rule
from lightning_pergrad.tracing.owners import Ids, Owners

#: A product with fewer classes than this spends its time reading the hidden states.
_NARROWEST_BAND = 256


class _Rows(NamedTuple):
    """What the errors of some examples depend on, each as `[B, T, ·]`."""

    hidden: Tensor
    targets: Tensor
    log_normalisers: Tensor
    #: A class's error is its probability times this, except for the target's, which is given.
    masses: Tensor
    target_errors: Tensor
    #: Label smoothing takes this from every class, times the class's weight.
    floors: Tensor | None
    entropy: Tensor | None
    entropy_grads: Tensor | None


@register_rule(
    "ChunkedLogProbFunctionBackward",
    "LigerFusedLinearCrossEntropyFunctionBackward",
    "LinearCrossEntropyFunctionBackward",
)
@reads_all_outputs
@pools_examples
def fused_head(use: Use) -> Factor:
    head, grads = HEADS.get(use.node), use.outputs.given()
    if head is None or use.index == 0:
        raise Decline("only the weight and the bias of a known head have a rule")
    if head.obstacle is not None:
        raise Unmeasurable(Cause.COSTLY_HEAD, head.obstacle)
    owners, shape = head.owners, use.grad_output.shape
    if shape:
        owners = Owners(np.broadcast_to(use.owners.expanded(shape), shape).ravel())
    elif not owners.complete:
        raise Decline("some of its rows belong to no one example")
    rows = _rows(head, grads.get(0, torch.zeros_like(use.grad_output)), grads.get(1))
    return HeadGradients(head, rows, owners, use.size, of_bias=use.index != 1)


def _rows(head: Head, grad: Tensor, entropy_grad: Tensor | None) -> _Rows:
    """All rows, as one example's."""
    hidden, targets = head.hidden.to(head.dtype), head.targets[:, None]
    at_targets = _capped(head, _logits(head, hidden[:, None], targets))[0].flatten()
    grads, losses, floors = head.at_rows(grad), head.losses, None
    if head.smoothing or head.z_scales is not None or head.scales_by_probability:
        bands = (_capped(head, _logits(head, hidden[None], band))[0] for band in _bands(head, len(hidden)))
        losses = torch.stack([band.logsumexp(2)[0] for band in bands]).logsumexp(0) - at_targets
    if head.scales_by_probability:
        grads = grads * losses.neg().exp()
    log_normalisers, weights = at_targets + losses, grads * head.target_weights * (1 - head.smoothing)
    # Where the target's probability rounds to one, its loss still has the difference.
    masses, target_errors = weights, weights * losses.neg().expm1()
    extras = [] if head.z_scales is None else [2 * grads * head.z_scales * log_normalisers]
    if head.smoothing:
        floors = grads * head.scales * head.smoothing / head.classes
        extras.append(floors * (head.classes if head.class_weights is None else head.class_weights.sum()))
    for extra in extras:
        masses, target_errors = masses + extra, target_errors + extra * losses.neg().exp()
    log_normalisers = log_normalisers.masked_fill(~head.counted, torch.inf)
    entropy = (None, None) if head.entropy is None or entropy_grad is None else (head.entropy, entropy_grad)
    columns = head.targets, log_normalisers, masses, target_errors, floors, *entropy
    return _Rows(hidden[None], *(None if column is None else column[None, :, None] for column in columns))  # type: ignore[arg-type]


def _bands(head: Head, rows: int) -> list[slice]:
    width = max(_NARROWEST_BAND, rates(head.hidden.device).chunk // max(rows, 1))
    return [slice(*band.indices(head.classes)) for band in slices(head.classes, width)]


def _logits(head: Head, hidden: Tensor, classes: slice | Tensor) -> Tensor:
    """The logits of a band of classes, or of each example's own `[B, K]`, rounded as the library rounds them."""
    assert head.weight is not None
    weights = head.weight[classes].to(head.dtype).mT
    logits = hidden @ weights if head.rounds_logits else product(hidden, weights.expand(len(hidden), -1, -1))
    if head.bias is not None:
        logits += head.bias[classes].unsqueeze(-2).to(head.dtype)
    return widen(logits)


def _capped(head: Head, logits: Tensor) -> tuple[Tensor, Tensor | float]:
    """What the softmax reads, and its derivative by the logits, which are overwritten."""
    scale = head.logit_scale / head.temperature
    if head.softcap:
        tanh = logits.mul_(head.logit_scale / head.softcap).tanh_()
        return tanh * (head.softcap / head.temperature), (1 - tanh.square_()).mul_(scale)
    return logits if scale == 1 else logits.mul_(scale), scale


def _errors(head: Head, rows: _Rows, classes: slice | Tensor) -> Tensor:
    """`[B, T, K]`, for classes as `_logits` takes them."""
    logits, slopes = _capped(head, _logits(head, rows.hidden, classes))
    if isinstance(classes, slice):
        numbers = torch.arange(classes.start, classes.stop, device=logits.device)
    else:
        numbers = classes[:, None]
    log_probs = logits.sub_(rows.log_normalisers)
    errors = torch.where(numbers == rows.targets, rows.target_errors, log_probs.exp().mul_(rows.masses))
    if rows.floors is not None:
        errors -= rows.floors if head.class_weights is None else rows.floors * head.class_weights[numbers]
    if rows.entropy is not None:
        errors -= log_probs.exp().mul_(log_probs + rows.entropy).mul_(rows.entropy_grads)  # type: ignore[arg-type]
    return errors.mul_(slopes) if isinstance(slopes, Tensor) or slopes != 1 else errors


class HeadGradients(Factor):
    """The factor of a head's weight, or of its bias. `rows` has all of its rows, which have these `owners`."""

    def __init__(self, head: Head, rows: _Rows, owners: Owners, size: int, of_bias: bool) -> None:
        assert head.weight is not None
        self._head, self._rows, self._owners, self._of_bias = head, rows, owners, of_bias
        self._weight, self._shape = head.weight, (len(head.weight), 1 if of_bias else head.weight.shape[1])
        self.size, self.numel, self.device = size, self._shape[0] * self._shape[1], head.hidden.device

    def tensors(self) -> tuple[Tensor, ...]:
        return self._head.hidden, self._weight

    def _of(self, members: Ids) -> _Rows:
        """The rows of some examples, padded to their longest."""
        order = sort_rows(among(self._owners, members), tuple(self._head.targets.shape), len(members))
        return _Rows(*(None if column is None else order.arrange(column[0], 1) for column in self._rows))  # type: ignore[arg-type]

    def _outers(self, rows: _Rows) -> Iterator[Outer]:
        inputs = torch.ones_like(rows.masses, dtype=rows.hidden.dtype) if self._of_bias else rows.hidden
        for band in _bands(self._head, rows.targets.numel()):
            yield Outer(_errors(self._head, rows, band).to(inputs.dtype), inputs)

    def bands(self) -> Iterator[Outer]:
        """The factors of the weight's rows, a band at a time from the first."""
        return self._outers(self._of(np.arange(self.size)))

    def _formed(self, rows: _Rows) -> Tensor:
        """A head that is padded beyond the vocabulary has no gradient there."""
        gradients, start = rows.masses.new_zeros(len(rows.hidden), self.numel), 0
        for outer in self._outers(rows):
            gradients[:, start : start + outer.numel] = outer.dense(slice(None))
            start += outer.numel
        return gradients

    def dense(self, examples: slice) -> Tensor:
        return self._formed(self._of(np.arange(self.size)[examples]))

    def total(self) -> Tensor:
        return self._formed(self._rows)[0]

    def sq_norms(self) -> Tensor:
        return self._sq_norms

    @functools.cached_property
    def _sq_norms(self) -> Tensor:
        sets = partition(self._owners, len(self._head.targets) * self._head.classes, self.size)
        members = [np.arange(self.size)] if sets is None else sets[0]
        norms = [add_up(outer.sq_norms() for outer in self._outers(self._of(own))) for own in members]
        return self._in_order(norms, members)

    def cross(self, other: Factor) -> Tensor | None:
        parts, members = [other], [np.arange(self.size)]
        if isinstance(other, Partitioned):
            parts, members = list(other.parts), list(other.members)
        lookups = [part for part in parts if isinstance(part, Scattered) and (part.height, part.width) == self._shape]
        if self._of_bias or len(lookups) < len(parts):
            return None
        return self._in_order(list(map(self._with_lookup, lookups, members)), members)

    def _with_lookup(self, lookup: Scattered, members: Ids) -> Tensor:
        head, rows, terms = self._head, self._of(members), []
        for part in spans(lookup.positions, rows.targets.numel(), self.device):
            tokens, values = lookup.rows[:, part], lookup.values[:, part]
            errors = _errors(head, rows, tokens.clamp(max=head.classes - 1)) * (tokens < head.classes)[:, None]
            terms.append(errors.mul_(product(rows.hidden, values.mT)).sum((1, 2)))
        return add_up(terms)

    def _in_order(self, pieces: list[Tensor], members: list[Ids]) -> Tensor:
        index, values = index_of(tuple(np.concatenate(members).tolist()), self.device), join(pieces)
        return values.new_zeros(self.size).index_copy_(0, index, values)
