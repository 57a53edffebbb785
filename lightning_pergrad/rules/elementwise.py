"""Scales, biases and other parameters that are broadcast over the batch."""

import math

import torch

from lightning_pergrad.factors import Factor, Scaled
from lightning_pergrad.rules.use import Decline, Needs, Use, register_rule
from lightning_pergrad.tracing.layout import reshape


@register_rule("ExpandBackward0")
def expand(use: Use) -> Factor:
    return use.summed(use.grad_output)


@register_rule("AddBackward0", "SubBackward0")
@Needs({0: (), 1: ()}, settings=("alpha",), broadcasts=True)
def add(use: Use) -> Factor:
    sign = -1 if use.node.name() == "SubBackward0" else 1
    factor, scale = use.summed(use.grad_output), sign * use.saved("alpha") if use.index else 1
    return factor if scale == 1 else Scaled(factor, scale)


@register_rule("MulBackward0")
@Needs({0: ("other",), 1: ("self",)}, broadcasts=True)
def mul(use: Use) -> Factor:
    other = use.saved("self" if use.index else "other")
    if not isinstance(other, torch.Tensor) or other.ndim == 0:  # A number, which may be on the host.
        return use.summed(use.grad_output * other)
    return use.summed(use.grad_output, times=[other])


@register_rule("DivBackward0")
def div(use: Use) -> Factor:
    terms = use.grad_output / use.saved("other")
    return use.summed(-terms * use.saved("self") / use.saved("other") if use.index else terms)


@register_rule("AddcmulBackward0")
def addcmul(use: Use) -> Factor:
    if use.index == 0:
        return use.summed(use.grad_output)
    return use.summed(use.grad_output * use.saved("tensor1" if use.index == 2 else "tensor2") * use.saved("value"))


@register_rule("WhereBackward0")
def where(use: Use) -> Factor:
    taken = ~use.saved("condition") if use.index else use.saved("condition")
    return use.summed(torch.where(taken, use.grad_output, 0))


@register_rule("PreluKernelBackward0")
def prelu(use: Use) -> Factor:
    if use.index == 0:
        raise Decline("the parameter is the input of the activation")
    return use.summed(use.saved("self").clamp(max=0) * use.grad_output)


@register_rule("RepeatBackward0")
def repeat(use: Use) -> Factor:
    """With each dimension split into copies and elements, repeating is broadcasting."""
    repeats = use.saved("repeats")
    sizes = [*[1] * (len(repeats) - len(use.shape)), *use.shape]
    split = tuple(n for pair in zip(repeats, sizes, strict=True) for n in pair)
    if not math.prod(split):
        raise Decline("its output is empty")
    grads, owners = (
        use.grad_output.reshape(split),
        reshape(use.owners, tuple(map(int, use.grad_output.shape)), tuple(map(int, split))),
    )
    unsplit = [n for size in sizes for n in (1, size)]
    return use.with_output(grads, owners).summed(grads, unsplit)
