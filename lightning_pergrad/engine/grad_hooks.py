"""Finding other people's hooks that might change `.grad` before the backward pass has ended."""

import enum

import torch
from torch import nn

from lightning_pergrad.backward.arrivals import has_foreign_hooks
from lightning_pergrad.base.torch_internals import accumulate_hooks, grad_hooks, has_backward_hooks
from lightning_pergrad.engine.model import MeasuredModel


class GradHooks(enum.IntEnum):
    NONE = 0
    #: On parameters or modules. Most only look on, though LOMO steps from one.
    NEARBY = 1
    #: Run as soon as `.grad` is written, and made to work on it.
    ON_GRAD = 2


def find_grad_hooks(model: MeasuredModel) -> GradHooks:
    nodes = model.nodes()
    if any(_works_on_grad(leaf) or has_foreign_hooks(node.register_hook) for node, (_, leaf) in nodes.items()):
        return GradHooks.ON_GRAD
    if may_reduce():  # Only `.grad` has the other ranks' part, so it must be trusted.
        return GradHooks.NONE
    layers = model.model.modules() if isinstance(model.model, nn.Module) else ()
    on_layers = any(map(has_backward_hooks, layers))
    return GradHooks.NEARBY if on_layers or any(grad_hooks(leaf) for _, leaf in nodes.values()) else GradHooks.NONE


def _works_on_grad(leaf: torch.Tensor) -> bool:
    """DeepSpeed's hooks only take the gradient to where it is reduced."""
    modules = (getattr(hook, "__module__", None) or "" for hook in (accumulate_hooks(leaf) or {}).values())
    return not all(module.startswith("deepspeed.") for module in modules)


def may_reduce() -> bool:
    """Whether other processes may add to `.grad`."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()
