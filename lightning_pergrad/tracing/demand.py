"""Ownership in reverse: rows that no example has touched yet belong to the one example that reads them."""

import functools

import numpy as np
import torch

from lightning_pergrad.tracing.axes import axis_rule, carry
from lightning_pergrad.tracing.calls import Argument, BoundCall, Call, is_view
from lightning_pergrad.tracing.layout import Geometry, review
from lightning_pergrad.tracing.owners import NOBODY, SEVERAL, Owners, agreed, uniform

_CLASS_LOSSES = ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss")
_POINTWISE_LOSSES = "mse_loss huber_loss smooth_l1_loss soft_margin_loss binary_cross_entropy"
_FUSED_LOSSES = frozenset({*_CLASS_LOSSES, *_POINTWISE_LOSSES.split(), "binary_cross_entropy_with_logits"})


def demand(call: Call, position: int, outputs: tuple[Owners | None, ...]) -> Owners:
    """Which example reads each element of one operand, given the owners of those outputs that matter."""
    bound = BoundCall(call)
    arg = next(arg for arg in (*bound.inputs, *bound.written) if arg.operand.position == position)
    everybody = uniform(SEVERAL, arg.ndim)
    if bound.name in _FUSED_LOSSES and not bound.ndim:
        return _by_targets(bound, arg) or everybody
    known = [(index, owners) for index, owners in enumerate(outputs) if owners is not None]
    if any(index >= len(bound.shapes) or len(bound.shapes[index] or ()) != o.ids.ndim for index, o in known):
        return everybody
    if is_view(call.operator):
        if bound.name.startswith(("as_strided", "_reshape_alias", "view_as_")):
            return everybody
        base, views = _logical_views(call, arg)
        if any(views[index].itemsize != base.itemsize for index, _ in known):
            return everybody
        parts = [review(owners, views[index], base) for index, owners in known]
    elif bound.name in ("cat", "stack"):
        parts = [_piece(bound, arg, known[0][1])]
    elif (rule := axis_rule(call.operator)) is not None:
        spec, parts = rule(bound), []
        mixes = set(spec.mixes)
        for index, owners in known:
            names = [None if name in mixes else name for name in spec.output_names(index, owners.ids.ndim)]
            parts.append(carry(owners, bound.shapes[index] or (), names, arg.shape, spec.input_names(arg)))
    else:
        return everybody
    return functools.reduce(agreed, parts) if parts else everybody


def _by_targets(loss: BoundCall, arg: Argument) -> Owners | None:
    """Inside a loss that sums its terms, a prediction is read by the example whose target it meets."""
    target = loss["target"]
    if arg is not loss["self"] or not target.owners.complete or not target.ndim:
        return None
    if loss.name in _CLASS_LOSSES:
        return Owners(np.expand_dims(target.owners.ids, 1)) if arg.ndim == target.ndim + 1 else None
    return target.owners if arg.shape == target.shape else None


def _logical_views(call: Call, arg: Argument) -> tuple[Geometry, list[Geometry]]:
    """Run a view on a contiguous stand-in: an expanded tensor's positions have no memory of their own to label."""
    base = torch.empty(arg.shape, device="meta")
    geometry, views = Geometry.of(base), call.operator(base, *call.args[1:], **dict(call.kwargs))
    return geometry, [Geometry.of(view) for view in ([views] if isinstance(views, torch.Tensor) else views)]


def _piece(bound: BoundCall, arg: Argument, owners: Owners) -> Owners:
    dim, parts, ids = bound["dim"] % bound.ndim, bound["tensors"], owners.expanded(bound.shape)
    before = parts[: parts.index(arg)]
    if bound.name == "stack":
        return Owners(ids.take(len(before) if dim in owners.dims else 0, dim))
    if arg.ndim != bound.ndim:
        return uniform(NOBODY, arg.ndim)
    start = sum(part.shape[dim] for part in before if part.ndim == bound.ndim)
    return Owners(ids.take(np.arange(start, start + arg.shape[dim]), dim)) if dim in owners.dims else owners
