"""The scale and shift of the norm layers: the shift takes `g`, and the scale `g` times the normalised input."""

import torch
from torch import Tensor

from lightning_pergrad.factors import Factor, widen
from lightning_pergrad.rules.use import Decline, Use, register_rule

_SCALE, _SHIFT = 1, 2


def _check(use: Use) -> None:
    if use.index not in (_SCALE, _SHIFT):
        raise Decline("the parameter is the input of the normalisation")


def _normalised_times(grads: Tensor, inputs: Tensor, mean: Tensor, rstd: Tensor) -> Tensor:
    return torch.sub(inputs, widen(mean)).mul_(rstd).mul_(grads)


@register_rule("NativeLayerNormBackward0")
def layer_norm(use: Use) -> Factor:
    _check(use)
    if use.index == _SHIFT:
        return use.summed(use.grad_output)
    return use.summed(_normalised_times(use.grad_output, *map(use.saved, ("input", "result1", "result2"))))


@register_rule("FusedRmsNormBackward0")
def rms_norm(use: Use) -> Factor:
    _check(use)
    return use.summed((use.saved("input") * use.saved("result1")).mul_(use.grad_output))


def _per_channel(use: Use, mean: Tensor | None = None, rstd: Tensor | None = None) -> Factor:
    """Statistics are constant over space, so sum over it first: `Σ g·x̂ = (Σ g·x − μ Σ g) / σ`."""
    grads, shape = widen(use.grad_output), [*use.shape, *[1] * (use.grad_output.ndim - 2)]
    if mean is None or rstd is None:
        return use.summed(grads, shape)
    inputs, space = use.saved("input"), tuple(range(2, grads.ndim))
    mean, rstd = (value.reshape(*value.shape, *[1] * len(space)) for value in (mean, rstd))
    if not space or any(use.owners.ids.shape[dim] > 1 for dim in space):
        return use.summed(_normalised_times(grads, inputs, mean, rstd), shape)
    centred = (grads * inputs).sum(space, keepdim=True) - mean * grads.sum(space, keepdim=True)
    return use.summed(centred * rstd, shape)


@register_rule("NativeGroupNormBackward0")
def group_norm(use: Use) -> Factor:
    _check(use)
    if use.index == _SHIFT:
        return _per_channel(use)
    width = use.shape[0] // use.saved("group")
    mean, rstd = (use.saved(name)[..., None].expand(-1, -1, width).flatten(1) for name in ("result1", "result2"))
    return _per_channel(use, mean, rstd)


@register_rule(
    "NativeBatchNormBackward0",
    "NativeBatchNormLegitBackward0",
    "NativeBatchNormLegitBackward1",
    "CudnnBatchNormBackward0",
    "MiopenBatchNormBackward0",
)
def batch_norm(use: Use) -> Factor:
    _check(use)
    if use.index == _SHIFT:
        return _per_channel(use)
    if use.saved("training"):
        return _per_channel(use, use.saved("result1"), use.saved("result2"))
    eps = use.saved("eps" if hasattr(use.node, "_saved_eps") else "epsilon")
    return _per_channel(use, use.saved("running_mean"), (widen(use.saved("running_var")) + eps).rsqrt())
