"""Hooks that see a parameter's real gradient arrive, and finding the hooks of others."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from lightning_pergrad.base.containment import OnError, contain
from lightning_pergrad.plan.plan import Plan
from lightning_pergrad.plan.topology import Leaf


class GradientHooks:
    """Calls `listener` with a parameter's name, its leaf, and the gradient that is about to be added to `leaf.grad`.

    The hooks sit on autograd's nodes and not on the model. A replayed step with nothing to check needs none.
    """

    def __init__(self, listener: Callable[[str, Tensor, Tensor], None], on_error: OnError) -> None:
        self._listener: Callable[[str, Tensor, Tensor], None] | None = functools.partial(contain, on_error, listener)
        self._handles: dict[Any, Any] = {}

    def hook(self, node: Any, name: str, leaf: Tensor) -> None:
        """Put the hook on `node`, after any others."""
        if node in self._handles:
            self._handles[node].remove()
        self._handles[node] = node.register_prehook(functools.partial(self._arrive, name, leaf))

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()
        self._listener = None

    def _arrive(self, name: str, leaf: Tensor, grads: Sequence[Tensor | None]) -> None:
        if self._listener is not None and grads[0] is not None:
            self._listener(name, leaf, grads[0])


def hooked_leaves(plan: Plan, nodes: Sequence[Any], in_batch: bool) -> Iterator[Leaf]:
    """The leaves whose gradient someone else's hook on a node may change after the shares are taken.

    Only a leaf's own node outlasts a batch, so the others need a look only if hooks were added `in_batch`.
    """
    for site in (*plan.uses, *plan.graphs) if in_batch else ():
        if has_foreign_hooks(nodes[site.place].register_hook):
            yield from (leaf for route in site.routes for leaf in route.leaves)
    for place, leaves in plan.chains.items() if in_batch else ():
        if has_foreign_hooks(nodes[place].register_hook) or has_foreign_hooks(nodes[place].register_prehook):
            yield from leaves
    yield from (leaf for place, leaf in plan.leaves.items() if has_foreign_hooks(nodes[place].register_prehook))


def has_foreign_hooks(register: Callable[[Any], Any]) -> bool:
    """A handle shows all of a node's Python hooks of its kind."""
    handle = register(print)
    hooks = handle.hooks_dict_ref()
    handle.remove()
    modules = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks.values())
    return bool(hooks) and not all(module.startswith("lightning_pergrad.") for module in modules)
