"""Keeping the direction of a gradient whose prediction is all but certain.

A classifier's gradient at the label is `p - 1`, which rounds to zero in single precision once `p` is within 6e-8 of 1,
and in bfloat16 within 0.002. Training does not miss it. A cosine does, as all that is left of such a gradient is the
rival's part, and these are the very samples that a model has learnt. So that entry is computed without the subtraction.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.backward.saved import peeking
from lightning_pergrad.base.reasons import Unmeasurable
from lightning_pergrad.factors import widen
from lightning_pergrad.plan.terms import AVERAGED
from lightning_pergrad.plan.topology import Root, walk
from lightning_pergrad.rules.use import saved_value

#: Corrects a node's result in place.
Mend = Callable[[Tensor], Any]


@contextlib.contextmanager
def unsaturated(loss: Tensor) -> Iterator[None]:
    """For a backward pass from `loss` within this block."""
    roots = [] if loss.grad_fn is None else [Root(loss.grad_fn, loss.output_nr)]
    with contextlib.ExitStack() as undo:
        for node in walk(roots, {}, lambda leaves: [None for _ in leaves]).nodes:
            if node.name() in _MENDS:
                _hook(node, undo)
        yield


def _hook(node: Any, undo: contextlib.ExitStack) -> None:
    """What a checkpointed node has saved can be read only before it runs."""
    mends: list[Mend] = []

    def before(grads: Sequence[Tensor | None]) -> None:
        if grads[0] is not None and grads[0].numel():
            with contextlib.suppress(Unmeasurable):
                mends.append(_MENDS[node.name()](node, grads[0]))

    def after(results: Sequence[Tensor | None], _: Any) -> None:
        if mends and results[0] is not None:
            mends.pop()(results[0])

    undo.enter_context(node.register_prehook(before))
    undo.enter_context(node.register_hook(after))


def _of_softmax(node: Any, grad: Tensor) -> Mend:
    """The logits' gradients add up to zero, so the label's is minus the sum of the others."""
    dim = saved_value(node, "dim")
    label = grad.abs().argmax(dim, keepdim=True)
    return lambda result: result.scatter_(dim, label, -result.scatter_(dim, label, 0).sum(dim, keepdim=True))


def _of_binary(node: Any, grad: Tensor) -> Mend:
    """`1 - sigmoid(x)` is `sigmoid(-x)`."""
    with peeking(node):
        logits, target = widen(saved_value(node, "self")), saved_value(node, "target")
        weight, of_ones = (1 if (x := saved_value(node, name)) is None else x for name in ("weight", "pos_weight"))
    count = logits.numel() if saved_value(node, "reduction") == AVERAGED else 1
    errors = (1 - target) * torch.sigmoid(logits) - of_ones * target * torch.sigmoid(-logits)
    return lambda result: result.copy_(errors * weight * grad / count)


_MENDS = {
    "LogSoftmaxBackward0": _of_softmax,
    "SoftmaxBackward0": _of_softmax,
    "BinaryCrossEntropyWithLogitsBackward0": _of_binary,
}
