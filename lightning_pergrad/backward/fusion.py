"""Handing autograd a weight gradient that was already formed example by example, so that the work is done once.

Whether a use is fused follows from its shapes alone, and whether a sum of ours is trusted from values alone. So the
gradient is the same on every run, however far the host is ahead of the device.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.torch_internals import TorchDispatchMode, hint
from lightning_pergrad.factors import Conv, Factor, Outer, devices
from lightning_pergrad.factors.factor import wide_dtype
from lightning_pergrad.factors.outer import has_wide_result
from lightning_pergrad.rules import Use
from lightning_pergrad.tracing.owners import Owners

_MM, _T, _CONV = torch.ops.aten.mm.default, torch.ops.aten.t.default, torch.ops.aten.convolution_backward.default
#: The operations that have a fused form, and which input is the weight.
_WEIGHTS = {"MmBackward0": 1, "AddmmBackward0": 2, "ConvolutionBackward0": 1}
#: The shape, dtype and device of an output.
Layout = tuple[Sequence[int], torch.dtype, torch.device]


def joined_bytes(layout: Layout, weight: int) -> float:
    """About what a use holds: its output's gradient, and the input that met a weight of `weight` elements."""
    shape, dtype, _ = layout
    inputs = weight / shape[1] ** 2 if weight else 1
    return math.prod(shape) * dtype.itemsize * (1 + inputs)


def is_worth_joining(layout: Layout, size: int, weight: int) -> bool:
    """Whether a use is better copied into a group than reduced, or fused, by itself."""
    shape, dtype, device = layout
    rates, rows = devices.rates(device), math.prod(shape) // shape[1] if weight else 0
    return rows <= size * rates.long and rates.is_small(rows * weight, joined_bytes(layout, weight), dtype.itemsize)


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
    """While one node runs, answers its call for the weight gradient. Every other call goes through.

    Args:
        answer: The gradient, or a function of the library's that gives it.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self, grads: Tensor, answer: Tensor | Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._grads: Tensor | None = grads
        self._transposed: Tensor | None = None
        self._answer = answer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _T:
            transposed = args[0].t()
            if args[0] is self._grads:
                self._transposed = transposed
            return transposed
        # The weight's gradient is `inputs.T @ grads` or `grads.T @ inputs`. The input's has `grads` the other way.
        if func is _MM and (args[1] is self._grads or args[0] is self._transposed):
            return self._give(lambda: torch.mm(*args))
        if func is _CONV and args[0] is self._grads:
            grads, *others, (of_input, _, of_bias) = args
            input_grad = _CONV(grads, *others, [True, False, False])[0] if of_input else None
            bias_grad = grads.sum([0, *range(2, grads.ndim)]) if of_bias else None
            return input_grad, self._give(lambda: _CONV(grads, *others, [False, True, False])[1]), bias_grad
        return torch.mm(*args) if func is _MM else func(*args, **(kwargs or {}))

    def _give(self, library: Callable[[], Tensor]) -> Tensor:
        self._grads = self._transposed = None  # A later product with the gradient is that of someone's hook.
        return self._answer(library()) if callable(self._answer) else self._answer

    def start(self) -> None:
        """Call this from the node's hook. Autograd restores the thread's stack of modes once the node has run."""
        torch_internals.push_dispatch_mode(self)


def fusable_input(operation: str, owners: Owners, layout: Layout, size: int, weight: int) -> int | None:
    """Which input of a use is a weight that may be fused, if any. `layout` is that of the use's output."""
    shape, dtype, device = layout
    if operation not in _WEIGHTS or not owners.complete or not has_wide_result(dtype, device):
        return None
    # A compiled graph has no way to compare with the library first, and other accelerators are not modelled.
    if device.type not in (("cpu",) if devices.is_for_compiler() else ("cpu", "cuda", "meta")):
        return None
    if torch.are_deterministic_algorithms_enabled() or math.prod(shape) <= size * shape[1]:
        return None
    return None if is_worth_joining(layout, size, weight) else _WEIGHTS[operation]


def is_fusable(use: Use) -> bool:
    grads, size, weight = use.grad_output, hint(use.size), hint(math.prod(use.shape))
    layout = list(map(hint, grads.shape)), grads.dtype, grads.device
    return fusable_input(use.node.name(), use.owners, layout, size, weight) == use.index


def fuse(use: Use, factor: Factor, doubt: Callable[[Tensor], None]) -> Substitute | None:
    """Where forming `factor`'s gradients is the quickest way to their norms, do it now and keep their sum.

    Args:
        doubt: Given a flag on the device, which is true if the sum, and so the norms, turn out to be wrong.
    """
    grads = use.grad_output
    if not isinstance(factor, Outer | Conv):
        return None
    if grads.is_cpu:
        total = _total(use, factor)
        return None if total is None else Substitute(grads, total)
    if type(grads) is not Tensor:
        return None
    trial = _trial_for(factor)
    if trial.verdict < 0:
        devices.distrust(*factor.tensors())
    try:
        total = _total(use, factor) if devices.is_trusted(*factor.tensors()) else None
    except Exception:  # The other methods may still work. For one thing, they need less memory.
        devices.distrust(*factor.tensors())
        return None
    if total is None:
        return None
    return Substitute(grads, total if trial.verdict else functools.partial(_judge, trial, factor, doubt, total))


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


def _trial_for(factor: Outer | Conv) -> Trial:
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in factor.tensors()]
    trial = _trial_of((*layouts, factor.geometry if isinstance(factor, Conv) else None))
    trial.refresh()
    return trial


def _judge(trial: Trial, factor: Factor, doubt: Callable[[Tensor], None], ours: Tensor, theirs: Tensor) -> Tensor:
    """Until the host knows the verdict, both gradients are computed and the device picks one."""
    try:
        with torch_internals.measuring():
            verdict = trial.compare(ours, theirs, factor.sq_norms())
            doubt(verdict < 0)
            return torch.where(verdict > 0, ours, theirs, out=ours)
    except Exception:
        devices.distrust(*factor.tensors())
        return theirs
