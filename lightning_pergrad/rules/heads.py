"""The fused heads of TRL, Liger and Cut Cross-Entropy, which go from hidden states to a loss and keep no logits.

Each library's call is described as one `Head`. The gradient's rule and the reader of the losses work from that.
None of those libraries is imported here.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_pergrad.base.containment import surround
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.factors import widen
from lightning_pergrad.tracing.counts import Count
from lightning_pergrad.tracing.followers import followers, give_up, tracing_suspended
from lightning_pergrad.tracing.owners import Owners, uniform
from lightning_pergrad.tracing.tracer import Tracer

Arguments = dict[str, Any]
#: A batch of one is not traced.
_ONE_EXAMPLE = uniform(0, 1)


@dataclass(frozen=True)
class Head:
    """One call, as a row for each position. Its result is `scales · class_weights[targets] · losses`, or their sum."""

    #: Without a `weight`, the call is a loss on logits, and these are not kept.
    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    classes: int
    #: The target and the scale of a row that is not counted are zero.
    targets: Tensor
    counted: Tensor
    losses: Tensor
    scales: Tensor
    is_mean: bool = False
    #: A row's place in the result is this much further on.
    shift: int = 0
    owners: Owners = _ONE_EXAMPLE

    #: The precision of the product's operands, and whether the logits are rounded to it too.
    dtype: torch.dtype = torch.float32
    rounds_logits: bool = True
    #: The softmax reads `softcap · tanh(logit_scale · logits / softcap) / temperature`.
    logit_scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    class_weights: Tensor | None = None
    smoothing: float = 0.0
    #: The weight of each row's squared log-normaliser.
    z_scales: Tensor | None = None
    #: Whether each loss is multiplied by its target's probability, as a constant.
    scales_by_probability: bool = False
    #: The second output, where that has a gradient.
    entropy: Tensor | None = None
    #: An option for which there is no rule.
    obstacle: str | None = None

    @property
    def target_weights(self) -> Tensor:
        """The weight that each row's loss has in the result."""
        return self.scales if self.class_weights is None else self.scales * self.class_weights[self.targets]

    def at_rows(self, grad: Tensor) -> Tensor:
        """The gradient of the result, for each row."""
        flat = widen(grad).flatten()
        return flat.roll(-self.shift) if self.shift else flat


def _trl(call: Arguments, outputs: tuple[Tensor, ...], _: Tensor) -> Head:
    """Its result is the targets' log-probabilities. The caller masks those that do not count."""
    weight, losses = call["weight"], -outputs[0]
    is_truncated = call.get("support_ids") is not None or call.get("score_ids") is not None
    return Head(
        hidden=call["hidden"],
        weight=weight,
        bias=call["bias"],
        classes=call.get("vocab_size") or len(weight),
        targets=call["targets"],
        counted=torch.ones_like(losses, dtype=torch.bool),
        losses=losses,
        scales=torch.full_like(losses, -1),
        logit_scale=call["logit_scale"],
        softcap=call["final_logit_softcapping"],
        temperature=call["temperature"],
        entropy=None if outputs[1] is None else outputs[1].clone(),
        obstacle="support_ids or score_ids" if is_truncated else None,
    )


def _liger(call: Arguments, _: tuple[Tensor, ...], terms: Tensor) -> Head:
    has_product = "ce_weight" in call
    weight, class_weights = (call["weight"], call["ce_weight"]) if has_product else (None, call["weight"])
    counted = call["target"] != call["ignore_index"]
    targets, is_mean = call["target"] * counted, call["reduction"] == "mean"
    scales = z_scales = counted.float()
    weights = scales if class_weights is None else scales * class_weights[targets]
    if is_mean:
        total = weights.sum().clamp(min=torch.finfo().tiny)
        scales, weights, z_scales = scales / total, weights / total, scales / scales.sum().clamp(min=1)
    return Head(
        hidden=call["_input"],
        weight=weight,
        bias=call.get("bias"),
        classes=call["_input"].shape[1] if weight is None else len(weight),
        targets=targets,
        counted=counted,
        losses=torch.where(weights != 0, terms / weights, 0),
        scales=scales,
        is_mean=is_mean,
        softcap=call["softcap"],
        class_weights=class_weights,
        smoothing=call["label_smoothing"],
        z_scales=call["lse_square_scale"] * z_scales if call["lse_square_scale"] else None,
        scales_by_probability=call.get("use_token_scaling", False),
    )


def _cut(call: Arguments, _: tuple[Tensor, ...], terms: Tensor) -> Head:
    """It computes the rows that are `valids`, each with the target that comes `shift` rows later."""
    options, shift = call["params"], int(call["params"].shift)
    losses, counted = widen(terms).flatten().clone(), torch.ones_like(options.targets, dtype=torch.bool)
    if options.valids is not None:
        rows = options.valids.long()
        counted = torch.zeros_like(counted).index_fill_(0, rows, True)
        if options.reduction == "none":
            losses = losses.roll(-shift)
        else:
            losses = losses.new_zeros(len(counted)).index_copy_(0, rows, losses)
    is_mean = options.reduction == "mean"
    return Head(
        hidden=call["e"],
        weight=call["c"],
        bias=call.get("bias"),
        classes=len(call["c"]),
        targets=options.targets.roll(-shift) * counted,
        counted=counted,
        losses=losses,
        scales=counted / (terms.numel() if is_mean else 1),
        is_mean=is_mean,
        shift=shift,
        rounds_logits=False,
        softcap=options.softcap,
    )


#: By the function's package and name. Each is given the call's arguments, its outputs, and the terms of the first.
_DESCRIBERS = {
    ("trl", "ChunkedLogProbFunction"): _trl,
    ("liger_kernel", "LigerCrossEntropyFunction"): _liger,
    ("liger_kernel", "LigerFusedLinearCrossEntropyFunction"): _liger,
    ("cut_cross_entropy", "LinearCrossEntropyFunction"): _cut,
}
#: The calls of the batch that is being measured, by their nodes.
HEADS: weakref.WeakKeyDictionary[Any, Head] = weakref.WeakKeyDictionary()


def _key(function: type) -> tuple[str, str]:
    return function.__module__.partition(".")[0], function.__name__


def is_head(function: type | None) -> bool:
    return function is not None and _key(function) in _DESCRIBERS


class _Sums(TorchFunctionMode):
    """A head that returns a total has added up its rows' losses, which nothing else gives without the logits."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.sum, Tensor.sum, Tensor.mean) and args and args[0].ndim == 1:
            self._seen.append((result, args[0]))
        return result

    def terms_of(self, result: Tensor) -> Tensor:
        return result if result.ndim else next(terms for total, terms in self._seen if total is result)


def described_forward(function: Any) -> Any:
    """A `forward` for a head's function, which keeps a description of each call in `HEADS`."""
    if hasattr(function.forward, "is_described"):
        return vars(function)["forward"]
    forward, signature = function.forward, inspect.signature(function.forward)

    @functools.wraps(forward)
    def described(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args)
        return surround(give_up, forward, follow, *args)

    def follow(run: Callable[..., Any], *args: Any) -> Any:
        following = followers()
        with tracing_suspended(following):
            with _Sums() as sums:
                result = run(*args)
            inputs = [arg for arg in args if isinstance(arg, Tensor)]
            outputs = [each for each in _as_tuple(result) if isinstance(each, Tensor)]
            (bound := signature.bind(*args)).apply_defaults()
            head = _DESCRIBERS[_key(function)](bound.arguments, _as_tuple(result), sums.terms_of(outputs[0]))
            head = _detached(head)
            for follower in following:
                # A row is its hidden state's, though in a packed row its target may be the next document's token.
                follower.ran_apart(inputs, outputs, function.__name__, is_opaque=True, sources=inputs[:1])
                head = _with_owners(head, follower.tracer, inputs, outputs[0])
            HEADS[args[0]] = head
        return result

    described.is_described = True  # type: ignore[attr-defined]
    return staticmethod(described)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _detached(head: Head) -> Head:
    """ZeRO-3 empties a parameter once its layer has run, but not an alias of it."""
    device = head.hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.hidden.dtype
    weight, bias = (None if each is None else each.detach() for each in (head.weight, head.bias))
    hidden = head.hidden.detach() if weight is not None else head.losses
    return replace(head, hidden=hidden, weight=weight, bias=bias, dtype=dtype)


def _with_owners(head: Head, tracer: Tracer, inputs: list[Tensor], result: Tensor) -> Head:
    owners = Owners(tracer.examples_of(inputs[0]).ids[:, 0])
    if head.is_mean and owners.dims:
        tracer.count(Count(head.target_weights, owners), result)
    if head.weight is not None and not tracer.labels.owners(inputs[1]).free:
        mixed = Reason(Cause.MIXED, "a head whose weight is computed from the batch")
        tracer.labels[result] = tracer.labels[result].with_coupling(mixed)
    return replace(head, owners=owners)
