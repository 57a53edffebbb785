"""Fused kernels of Liger, flash-attn and torchao. None of those libraries is imported here."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from lightning_pergrad.base.reasons import Cause, Unmeasurable
from lightning_pergrad.factors import Factor
from lightning_pergrad.rules.heads import HEADS, described_forward, is_head
from lightning_pergrad.rules.use import Decline, Use, register_rule
from lightning_pergrad.tracing.declared import declared_forward

#: The custom functions that work row by row, or example by example.
_APART = re.compile(
    r"Liger((FusedAdd)?RMSNorm|(Layer|Group|Poly)Norm|DyT|\w*Rope|(FusedGateUp)?SiLUMul|GELUMul"
    r"|ReLUSquared|Softmax|Sparsemax)Function"
    r"|ApplyRotaryEmb(QKV_)?|matmul_with_hp_or_float8_args"
)
_HOMES = ("liger_kernel.", "flash_attn.", "torchao.")


@contextlib.contextmanager
def known_functions_declared() -> Iterator[None]:
    """Within this block, the `forward` of each such function that has been imported has a wrapper, and each head's."""
    wrapped = [
        (function, own, ours) for function, own, ours in _wrappers(len(sys.modules)) if _forward(function) is own
    ]
    for function, _, ours in wrapped:
        function.forward = ours
    try:
        yield
    finally:
        if wrapped:
            HEADS.clear()
        for function, own, ours in wrapped:
            if _forward(function) is ours:
                function.forward = own


def _forward(function: type) -> Any:
    return vars(function).get("forward")


@functools.lru_cache(maxsize=1)
def _wrappers(modules_imported: int) -> list[tuple[Any, Any, Any]]:
    """Each function's class, its own `forward`, and ours."""
    found = []
    for function in torch.autograd.Function.__subclasses__():
        if _forward(function) is None:
            continue
        if is_head(function):
            found.append((function, _forward(function), described_forward(function)))
        elif _APART.fullmatch(function.__name__) and function.__module__.startswith(_HOMES):
            found.append((function, _forward(function), declared_forward(function)))
    return found


@register_rule("matmul_with_hp_or_float8_argsBackward")
def float8_product(_: Use) -> Factor:
    raise Unmeasurable(Cause.FLOAT8)


@register_rule("LigerRMSNormFunctionBackward")
def rms_norm(use: Use) -> Factor:
    inputs, _, rstd = use.node.saved_tensors
    if use.index != 1:
        raise Decline("the parameter is the input of the normalisation")
    grads = use.grad_output
    return use.summed(grads, times=[inputs.view(grads.shape), rstd.view(*grads.shape[:-1], 1)])


@register_rule("LigerLayerNormFunctionBackward")
def layer_norm(use: Use) -> Factor:
    (inputs, _, _, mean, rstd), grads = use.node.saved_tensors, use.grad_output
    if use.index == 0:
        raise Decline("the parameter is the input of the normalisation")
    statistics = [each.view(*grads.shape[:-1], 1) for each in (rstd, mean)]
    return use.summed(grads, times=[inputs.view(grads.shape), *statistics] if use.index == 1 else ())
