"""Handing autograd a weight gradient that was already formed example by example, so that the work is done once.

This is for CPUs in full precision. On a GPU, and in half precision, training keeps the library's gradient, bit for bit.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.factors import Conv, Factor, Outer, devices
from lightning_pergrad.rules import Use
from lightning_pergrad.tracing.storages import locate
from lightning_pergrad.tracing.tracer import base_id

_MM, _CONV = torch.ops.aten.mm.default, torch.ops.aten.convolution_backward.default
#: For each product that has a fused form: which input is the weight, and the name under which the other is saved.
_PRODUCTS = {"MmBackward0": (1, "self"), "AddmmBackward0": (2, "mat1")}


class Substitute(TorchDispatchMode):
    """While one node runs, answers its call for the weight gradient. Every other call goes through."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self, operator: Any, answer: Callable[..., Any]) -> None:
        super().__init__()
        self.operator, self.answer = operator, answer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is self.operator:
            with contextlib.suppress(Exception):  # The operator itself gives the same.
                return self.answer(*args)
        return func(*args, **(kwargs or {}))

    def start(self) -> None:
        # If the node raises, autograd restores the thread's stack of modes by itself.
        torch_internals.push_dispatch_mode(self)

    def stop(self) -> None:
        torch_internals.pop_dispatch_mode(None)


def fuse(use: Use, factor: Factor) -> tuple[Factor, Substitute | None]:
    """Where forming `factor`'s gradients is the cheapest way to their norms, do it now and keep their sum."""
    grads, limits = use.grad_output, devices.costs(factor.device)
    if not limits.fuses or not isinstance(factor, Outer | Conv) or grads.dtype in devices.HALF:
        return factor, None
    if (
        hint(grads.numel()) * grads.element_size() <= limits.groupable
        or not use.owners.complete
        or not factor.forms_gradients(fused=True)
    ):
        return factor, None
    name = use.node.name()
    if name == "ConvolutionBackward0":
        return factor, _convolution(factor.fuse().view(use.shape))
    if not isinstance(factor, Outer) or name not in _PRODUCTS or use.index != _PRODUCTS[name][0]:
        return factor, None
    inputs = use.saved(_PRODUCTS[name][1])
    # Autograd lays a gradient out like its weight, which for `F.linear` is the transpose.
    if use.saved("mat2_sym_strides") == (1, use.shape[0]):
        flipped = factor.transposed()
        total = flipped.fuse().view(use.shape[::-1])
        return flipped.transposed(), _product(grads.T, inputs, total)
    return factor, _product(inputs.T, grads, factor.fuse().view(use.shape))


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return base_id(tensor), locate(tensor)[0]


def _product(left: Tensor, right: Tensor, total: Tensor) -> Substitute:
    answers = {(_identity(left), _identity(right)): total.to(left.dtype)}

    def answer(a: Tensor, b: Tensor) -> Tensor:
        known = answers.pop((_identity(a), _identity(b)), None)
        return torch.mm(a, b) if known is None else known

    return Substitute(_MM, answer)


def _convolution(total: Tensor) -> Substitute:
    answers = [total]

    def answer(grads: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
        *geometry, (of_input, _, of_bias) = arguments
        input_grad = _CONV(grads, *geometry, [True, False, False])[0] if of_input else None
        bias_grad = grads.sum([0, *range(2, grads.ndim)]) if of_bias else None
        return input_grad, answers.pop().to(grads.dtype), bias_grad

    return Substitute(_CONV, answer)
