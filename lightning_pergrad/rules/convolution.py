"""Convolutions of any rank: strided, dilated, grouped and transposed."""

import math

from torch import Tensor

from lightning_pergrad.factors import Conv, ConvGeometry, Factor, Outer
from lightning_pergrad.rules.use import Decline, Needs, Use, register_rule


def _weight(use: Use, inputs: Tensor, grads: Tensor) -> Factor:
    shape, rank = use.shape, grads.ndim - 2
    stride, padding, dilation = [(use.saved(name) * rank)[:rank] for name in ("stride", "padding", "dilation")]
    geometry = ConvGeometry(shape, stride, padding, dilation, use.saved("groups"))
    if use.saved("transposed"):
        # A transposed convolution is the ordinary one with input and output exchanged.
        if any(extra >= step for extra, step in zip(use.saved("output_padding"), stride, strict=False)):
            raise Decline("its output padding is as large as its stride")
        inputs, grads = grads, inputs
    if use.owners.in_order != use.size:
        inputs, grads = (use.by_example(side, [0]).flatten(0, 1) for side in (inputs, grads))
    if math.prod(shape[2:]) > 1 or any(padding) or geometry.groups > 1 or grads.shape[0] > use.size:
        return Conv(inputs, grads, geometry, use.size)
    # A 1 × 1 convolution is a matrix product at each pixel.
    if math.prod(stride) > 1:
        inputs = inputs[tuple(slice(None, None, step) for step in (1, 1, *stride))]
    return Outer(grads.flatten(2).mT, inputs.flatten(2).mT)


@register_rule("ConvolutionBackward0")
@Needs({1: ("input",), 2: ()}, settings=("stride", "padding", "dilation", "groups", "transposed", "output_padding"))
def convolution(use: Use) -> Factor:
    if use.index == 1:
        return _weight(use, use.saved("input"), use.grad_output)
    if use.index == 2:
        return use.summed(use.grad_output, [*use.shape, *[1] * (use.grad_output.ndim - 2)])
    raise Decline("the parameter is the input of the convolution")


@register_rule("ConvolutionBackwardBackward0")
def input_gradient_of_convolution(use: Use) -> Factor:
    """In a gradient penalty, the gradient that reaches the input gradient takes the input's place."""
    if use.index != 2:
        raise Decline("only the weight has a rule")
    return _weight(use, use.grad_output, use.saved("grad_output"))
