"""Noticing a backward pass that reaches `.grad` after the batch's own have ended."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_pergrad.engine.hook_count import own_hooks


class StrayPasses:
    """Hooks on the first and the last parameter. A pass that misses both shows as a change of `.grad` by hand."""

    def __init__(self) -> None:
        self._hooks: list[tuple[Any, Any]] = []
        self._has_run = False

    def listen(self, tensors: Iterable[Tensor]) -> None:
        self.stop()
        with torch.enable_grad():
            nodes = [get_gradient_edge(each).node for each in tensors if each.requires_grad and each.is_leaf]
        # A parameter does not keep its node alive.
        with own_hooks():
            self._hooks = [(node, node.register_prehook(self._note)) for node in nodes]

    def stop(self) -> bool:
        """Whether a pass has run since `listen`."""
        while self._hooks:
            self._hooks.pop()[1].remove()
        has_run, self._has_run = self._has_run, False
        return has_run

    def _note(self, grads: Any) -> None:
        self._has_run = True
