"""Handing autograd a weight gradient that was already formed example by example, so that the work is done once.

Whether a use is fused follows from its shapes alone, and whether a sum of ours is trusted from values alone. So the
gradient is the same on every run, however far the host is ahead of the device.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.factors import Conv, Factor, Fusable, Outer, devices
from lightning_pergrad.factors.factor import wide_dtype
from lightning_pergrad.factors.outer import has_wide_result
from lightning_pergrad.rules import Use

_MM, _T, _CONV = torch.ops.aten.mm.default, torch.ops.aten.t.default, torch.ops.aten.convolution_backward.default
#: The operations that have a fused form, and which input is the weight.
_WEIGHTS = {"MmBackward0": 1, "AddmmBackward0": 2, "ConvolutionBackward0": 1}


def joined_bytes(shape: Sequence[int], dtype: torch.dtype, weight: int) -> float:
    """About what a use holds: an output gradient of `shape`, and the input that met a weight of `weight` elements."""
    inputs = weight / shape[1] ** 2 if weight else 1
    return math.prod(shape) * dtype.itemsize * (1 + inputs)


def is_worth_joining(shape: Sequence[int], dtype: torch.dtype, device: torch.device, size: int, weight: int) -> bool:
    """Whether a use is better copied into a group than reduced, or fused, by itself."""
    rates, rows = devices.rates(device), math.prod(shape) // shape[1] if weight else 0
    nbytes = joined_bytes(shape, dtype, weight)
    return rows <= size * rates.long and rates.is_small(rows * weight, nbytes, dtype.itemsize)


class Trial:
    """Whether our sums at one shape agree with the library's. The first gradient that can tell decides."""

    def __init__(self) -> None:
        #: 1 if they agree, -1 if they differ, and 0 while every gradient was zero or had overflowed.
        self.verdict = 0
        self._on_device: Tensor | None = None
        self._copy: devices.HostCopy | None = None

    def refresh(self) -> None:
        """Take in the verdict, if it has reached the host."""
        if self._copy is not None and self._copy.has_arrived:
            self.verdict, self._copy = int(self._copy.values()), None

    def compare(self, ours: Tensor, theirs: Tensor, sq_norms: Tensor) -> Tensor:
        """The verdict so far, on the device."""
        norm = functools.partial(torch.linalg.vector_norm, dtype=wide_dtype(ours))
        # Each is rounded once. In single precision, the library may keep only TensorFloat-32's digits.
        allowed = {torch.float32: 2e-3, torch.float64: 1e-9}.get(ours.dtype, torch.finfo(ours.dtype).eps)
        gap, length, spread = ours - theirs, norm(theirs), sq_norms.sum().sqrt()
        # A sum that cancels is judged on the scale of its terms.
        agrees = norm(gap) <= allowed * length.maximum(spread)
        agrees &= norm(gap, math.inf) <= 4 * allowed * norm(theirs, math.inf).maximum(spread / math.sqrt(ours.numel()))
        verdict: Tensor = torch.where(agrees, 1, -1) * (length.isfinite() & (length > 0))
        if self._on_device is not None:
            verdict = torch.where(self._on_device == 0, verdict, self._on_device)
        self._on_device = verdict
        if verdict.is_meta:
            self.verdict = 1
        elif self._copy is None:
            self._copy = devices.HostCopy(verdict)
        return verdict


@functools.lru_cache(maxsize=1 << 14)
def _trial_of(_shapes: Hashable) -> Trial:
    return Trial()


class Substitute(TorchDispatchMode):
    """While one node runs, answers its call for the weight gradient with `total`. Every other call goes through.

    Args:
        trial: If the sum is not yet trusted. The library's is then computed too, and the device picks one of them.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self, grads: Tensor, factor: Fusable, total: Tensor, trial: Trial | None) -> None:
        super().__init__()
        self._grads, self._transposed, self._factor, self._total, self._trial = grads, None, factor, total, trial
        #: After a trial, whether it has failed, so that the factor's norms cannot be trusted either. On the device.
        self.refuted: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The weight's gradient is `inputs.T @ grads` or `grads.T @ inputs`, and the input's has `grads` the other way.
        if func is _MM and (args[1] is self._grads or args[0] is self._transposed):
            return self._total if self._trial is None else self._judge(self._trial, func(*args))
        if func is _CONV and args[0] is self._grads:
            return self._convolution(*args)
        result = func(*args, **(kwargs or {}))
        if func is _T and args[0] is self._grads:
            self._transposed = result
        return result

    def _convolution(self, grads: Tensor, inputs: Tensor, weight: Tensor, *arguments: Any) -> tuple[Any, ...]:
        *geometry, (of_input, _, of_bias) = arguments
        input_grad = _CONV(grads, inputs, weight, *geometry, [True, False, False])[0] if of_input else None
        bias_grad = grads.sum([0, *range(2, grads.ndim)]) if of_bias else None
        if self._trial is None:
            return input_grad, self._total, bias_grad
        theirs = _CONV(grads, inputs, weight, *geometry, [False, True, False])[1]
        return input_grad, self._judge(self._trial, theirs), bias_grad

    def _judge(self, trial: Trial, theirs: Tensor) -> Tensor:
        try:
            with torch_internals.measuring():
                verdict = trial.compare(self._total, theirs, self._factor.sq_norms())
                self.refuted = verdict < 0
                return torch.where(verdict > 0, self._total, theirs, out=self._total)
        except Exception:
            devices.distrust(*self._factor.tensors())
            return theirs

    def start(self) -> None:
        # If the node raises, autograd restores the thread's stack of modes by itself.
        torch_internals.push_dispatch_mode(self)

    def stop(self) -> None:
        """Autograd copies a gradient that someone else still holds, so let go of everything."""
        torch_internals.pop_dispatch_mode(None)
        del self._grads, self._transposed, self._factor, self._total


def fuse(use: Use, factor: Factor) -> Substitute | None:
    """Where forming `factor`'s gradients is the quickest way to their norms, do it now and keep their sum."""
    if not isinstance(factor, Outer | Conv) or not _may_fuse(use):
        return None
    if use.grad_output.is_cpu:
        total = _total(use, factor)
        return None if total is None else Substitute(use.grad_output, factor, total, None)
    trial = _trial_for(factor)
    if trial.verdict < 0:
        devices.distrust(*factor.tensors())
    try:
        total = _total(use, factor) if devices.is_trusted(*factor.tensors()) else None
    except Exception:  # The other methods may still work. For one thing, they need less memory.
        devices.distrust(*factor.tensors())
        return None
    return None if total is None else Substitute(use.grad_output, factor, total, None if trial.verdict else trial)


def _total(use: Use, factor: Outer | Conv) -> Tensor | None:
    """The sum of the gradients, laid out as autograd's would be: like the weight, which `F.linear` transposes."""
    is_product, shape, own = use.grad_output.ndim == 2, use.shape, factor
    if is_product and isinstance(factor, Outer) and use.saved("mat2_sym_strides") == (1, shape[0]):
        shape, own = shape[::-1], factor.transposed()
    total = own.fuse()
    if total is None:
        return None
    factor.known, total = own.known, total.view(shape)
    if is_product or total.stride() == use.saved("weight").stride():
        return total
    return torch.empty_like(use.saved("weight")).copy_(total)


def _may_fuse(use: Use) -> bool:
    grads = use.grad_output
    if _WEIGHTS.get(use.node.name()) != use.index or not use.owners.complete or not has_wide_result(grads):
        return False
    # A compiled graph has no way to compare with the library first, and only these devices are modelled.
    is_plain = (grads.is_cuda or grads.is_meta) and type(grads) is Tensor and not devices.is_for_compiler()
    if not (grads.is_cpu or is_plain):
        return False
    shape, size, weight = list(map(hint, grads.shape)), hint(use.size), hint(math.prod(use.shape))
    return math.prod(shape) > size * shape[1] and not is_worth_joining(shape, grads.dtype, grads.device, size, weight)


def _trial_for(factor: Outer | Conv) -> Trial:
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in factor.tensors()]
    trial = _trial_of((*layouts, factor.geometry if isinstance(factor, Conv) else None))
    trial.refresh()
    return trial
