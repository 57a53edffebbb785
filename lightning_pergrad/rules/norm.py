"""The scale and shift of the norm layers: the shift takes `g`, and the scale `g` times the normalised input."""

from torch import Tensor

from lightning_pergrad.base.torch_internals import saved_argument_names
from lightning_pergrad.factors import Factor, widen
from lightning_pergrad.rules.use import Decline, Needs, Use, register_rule

_SCALE, _SHIFT = 1, 2
_WITH_STATISTICS = ("input", "result1", "result2")


def _check(use: Use) -> None:
    if use.index not in (_SCALE, _SHIFT):
        raise Decline("the parameter is the input of the normalisation")


@register_rule("NativeLayerNormBackward0")
@Needs({_SCALE: _WITH_STATISTICS, _SHIFT: ()}, broadcasts=True)
def layer_norm(use: Use) -> Factor:
    _check(use)
    if use.index == _SHIFT:
        return use.summed(use.grad_output)
    return use.summed(use.grad_output, times=[use.saved("input"), use.saved("result2"), use.saved("result1")])


@register_rule("FusedRmsNormBackward0")
@Needs({_SCALE: ("input", "result1")}, broadcasts=True)
def rms_norm(use: Use) -> Factor:
    _check(use)
    return use.summed(use.grad_output, times=[use.saved("input"), use.saved("result1")])


def _channel_shift(use: Use) -> Factor:
    return use.summed(use.grad_output, [*use.shape, *[1] * (use.grad_output.ndim - 2)])


def _channel_scale(use: Use, inputs: Tensor, mean: Tensor, rstd: Tensor) -> Factor:
    """The statistics are `[C]`, or `[B, C]`."""
    space = [1] * (use.grad_output.ndim - 2)
    statistics = [value.view(*value.shape, *space) for value in (rstd, mean)]
    return use.summed(use.grad_output, [*use.shape, *space], times=[inputs, *statistics])


@register_rule("NativeGroupNormBackward0")
@Needs({_SCALE: _WITH_STATISTICS, _SHIFT: ()}, settings=("group",))
def group_norm(use: Use) -> Factor:
    _check(use)
    if use.index == _SHIFT:
        return _channel_shift(use)
    width = use.shape[0] // use.saved("group")
    mean, rstd = (use.saved(name)[..., None].expand(-1, -1, width).flatten(1) for name in ("result1", "result2"))
    return _channel_scale(use, use.saved("input"), mean, rstd)


@register_rule("SyncBatchNormBackward")
def synchronised_batch_norm(use: Use) -> Factor:
    """Its backward talks to the other ranks, so it could never be run again for each example."""
    _check(use)
    if use.index == _SHIFT:
        return _channel_shift(use)
    inputs, _, mean, rstd, _ = use.node.saved_tensors
    return _channel_scale(use, inputs, mean, rstd)


@register_rule(
    "NativeBatchNormBackward0",
    "NativeBatchNormLegitBackward0",
    "NativeBatchNormLegitBackward1",
    "NativeBatchNormLegitNoTrainingBackward0",
    "CudnnBatchNormBackward0",
    "MiopenBatchNormBackward0",
)
@Needs(
    {_SCALE: ("input",), _SHIFT: ()},
    shared=("result1", "result2", "running_mean", "running_var"),
    settings=("training", "eps", "epsilon"),
)
def batch_norm(use: Use) -> Factor:
    _check(use)
    if use.index == _SHIFT:
        return _channel_shift(use)
    settings = saved_argument_names(use.node.__class__)
    if "training" in settings and use.saved("training"):
        return _channel_scale(use, use.saved("input"), use.saved("result1"), use.saved("result2"))
    eps = use.saved("eps" if "eps" in settings else "epsilon")
    rstd = (widen(use.saved("running_var")) + eps).rsqrt()
    return _channel_scale(use, use.saved("input"), use.saved("running_mean"), rstd)
