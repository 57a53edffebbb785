"""Convolutions of any rank: strided, dilated, grouped and transposed."""

from torch import Tensor

from lightning_pergrad.factors import Conv, ConvGeometry, Factor
from lightning_pergrad.rules.use import Decline, Use, register_rule


def _weight(use: Use, inputs: Tensor, grads: Tensor) -> Factor:
    rank = len(use.shape) - 2
    stride, padding, dilation = ((use.saved(name) * rank)[:rank] for name in ("stride", "padding", "dilation"))
    geometry = ConvGeometry(tuple(use.shape), stride, padding, dilation, use.saved("groups"))
    if use.saved("transposed"):
        # A transposed convolution is the ordinary one with input and output exchanged.
        if any(extra >= step for extra, step in zip(use.saved("output_padding"), stride, strict=False)):
            raise Decline("its output padding is as large as its stride")
        inputs, grads = grads, inputs
    return Conv(use.by_example(inputs, [0]), use.by_example(grads, [0]), geometry)


@register_rule("ConvolutionBackward0")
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
