"""Fused kernels of Liger, flash-attn and torchao. None of those libraries is imported here."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.base.reasons import Cause, Unmeasurable
from lightning_pergrad.factors import Computed, Factor, widen
from lightning_pergrad.factors.factor import add_up, spans, squared_norm
from lightning_pergrad.factors.outer import product
from lightning_pergrad.rules.rows import sort_rows
from lightning_pergrad.rules.use import Decline, Use, pools_examples, register_rule
from lightning_pergrad.tracing.counts import Count
from lightning_pergrad.tracing.declared import declared_forward
from lightning_pergrad.tracing.owners import Owners
from lightning_pergrad.tracing.tracer import Tracer

_LOSSES = ("LigerCrossEntropyFunction", "LigerFusedLinearCrossEntropyFunction")
#: The custom functions that work row by row, or example by example.
_APART = re.compile(
    r"Liger((FusedAdd)?RMSNorm|(Layer|Group|Poly)Norm|DyT|\w*Rope|(FusedGateUp)?SiLUMul|GELUMul"
    r"|ReLUSquared|Softmax|Sparsemax|(FusedLinear)?CrossEntropy)Function"
    r"|ApplyRotaryEmb(QKV_)?|matmul_with_hp_or_float8_args"
)
_HOMES = ("liger_kernel.", "flash_attn.", "torchao.")
_CALL = object()


@contextlib.contextmanager
def known_functions_declared() -> Iterator[None]:
    """Within this block, the `forward` of each such function that has been imported has a wrapper."""
    wrapped = [
        (function, own, ours) for function, own, ours in _wrappers(len(sys.modules)) if _forward(function) is own
    ]
    for function, _, ours in wrapped:
        function.forward = ours
    try:
        yield
    finally:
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
        if _APART.fullmatch(function.__name__) and function.__module__.startswith(_HOMES) and _forward(function):
            on_call = functools.partial(_note_loss, inspect.signature(function.forward))
            ours = declared_forward(function, on_call if function.__name__ in _LOSSES else None)
            found.append((function, _forward(function), ours))
    return found


def _note_loss(signature: inspect.Signature, tracer: Tracer, args: Any, kwargs: Any, result: Any) -> None:
    """The fused losses save gradients and not their inputs, and count their targets on the host."""
    (bound := signature.bind(*args, **kwargs)).apply_defaults()
    node, call, is_fused = args[0], dict(list(bound.arguments.items())[1:]), "ce_weight" in bound.arguments
    owners = Owners(tracer.examples_of(call["_input"]).ids[:, 0])
    if is_fused and any(node.needs_input_grad[1:]):
        node.metadata[_CALL] = call, owners
    if call["reduction"] == "mean" and owners.dims:
        class_weights = call["ce_weight" if is_fused else "weight"]
        tracer.count(Count(call["target"], owners, call["ignore_index"], class_weights), result[0])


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


@register_rule("LigerFusedLinearCrossEntropyFunctionBackward")
@pools_examples
def linear_cross_entropy(use: Use) -> Factor:
    """The logits are computed again, a few rows at a time, and one example's gradient exists at a time."""
    call, owners = use.node.metadata.get(_CALL, (None, None))
    if call is None or not owners.complete or use.index == 0 or call.get("use_token_scaling"):
        raise Decline("only its weight and bias have a rule, and only without token scaling")
    targets, weights = call["target"], call["ce_weight"]
    counted = targets != call["ignore_index"]
    scales = z_scales = widen(use.grad_output) * counted
    if call["reduction"] == "mean":
        z_scales = scales / counted.sum().clamp(min=1)
        scales = z_scales if weights is None else scales / (weights[targets * counted] * counted).sum()
    rows = sort_rows(owners, tuple(targets.shape), use.size)
    columns = [rows.arrange(column, 1) for column in (call["_input"].detach(), targets, scales, z_scales)]

    def gradients(examples: slice) -> Iterator[Tensor]:
        for example in zip(*(column[examples] for column in columns), strict=True):
            parts = spans(len(example[0]), len(call["weight"]), targets.device)
            yield functools.reduce(Tensor.add_, (gradient(*(column[part] for column in example)) for part in parts))

    def gradient(hidden: Tensor, *others: Tensor) -> Tensor:
        errors = _errors(call, hidden, *others)
        return (
            widen(product(errors.T[None].to(hidden.dtype), hidden[None])).flatten() if use.index == 1 else errors.sum(0)
        )

    @functools.cache
    def sweep() -> tuple[Tensor, Tensor]:
        norms: list[Tensor] = []
        total = add_up(norms.append(squared_norm(each)) or each for each in gradients(slice(None)))  # type: ignore[func-returns-value]
        return torch.stack(norms), total

    numel, sources = call["weight" if use.index == 1 else "bias"].numel(), (*columns, call["weight"])
    return Computed(lambda examples: torch.stack(list(gradients(examples))), use.size, numel, sources, sweep=sweep)


def _errors(call: dict[str, Any], hidden: Tensor, targets: Tensor, scales: Tensor, z_scales: Tensor) -> Tensor:
    """The loss's gradient at the logits of some rows."""
    weight, bias = (None if each is None else each.detach().to(hidden.dtype) for each in (call["weight"], call["bias"]))
    with torch.enable_grad():
        logits = widen(F.linear(hidden, weight, bias)).requires_grad_()  # type: ignore[arg-type]
        capped = (logits / cap).tanh() * cap if (cap := call["softcap"]) else logits
        options = {key: call[key] for key in ("ignore_index", "label_smoothing")}
        loss = F.cross_entropy(capped, targets, call["ce_weight"], reduction="none", **options) @ scales
        if call["lse_square_scale"]:
            loss = loss + call["lse_square_scale"] * capped.logsumexp(1).square() @ z_scales
        return torch.autograd.grad(loss, logits)[0]
