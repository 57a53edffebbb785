"""Noticing a hook or a custom backward that moves gradient from one example's rows to another's.

The forward pass shows nothing of that, and the shares would still sum to the gradient. So while such code runs, a
tracer of its own follows the gradients that it was given.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import OnError, contain, surround
from lightning_pergrad.base.reasons import Cause, Reason, operation_name
from lightning_pergrad.base.torch_internals import custom_function
from lightning_pergrad.plan.roles import Role, Roles
from lightning_pergrad.tracing.owners import Owners
from lightning_pergrad.tracing.tracer import Tracer, flatten

#: The owners of some gradients, where each row has one.
Expected = Sequence[Owners | None]
#: These move parameters and activations about, and leave the gradients of the rows as they are.
_TRUSTED = ("lightning_pergrad.", "torch.distributed.", "torch.utils.checkpoint", "torch._", "deepspeed.")
_HOOK = "a gradient hook"


class MixingWatch:
    """Watches one backward pass, until `close`. What it finds is added to `found`."""

    def __init__(self, size: int, found: set[Reason], on_error: OnError) -> None:
        self._size, self._found, self._on_error = size, found, on_error
        self._undo: list[Callable[[], Any]] = []

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def watch_hooks(self, nodes: Sequence[Any], roles: Roles, of_tensors: Iterable[tuple[Any, Owners]]) -> None:
        """`of_tensors` has the tables of the hooks on tensors, which their nodes do not show."""
        for table, owners in of_tensors:
            self._wrap(table, [owners], [owners])
        for node, outputs, inputs in _owned_nodes(nodes, roles):
            self._wrap(_table(node.register_prehook), outputs, outputs)
            self._wrap(_table(node.register_hook), [*inputs, *outputs], inputs)

    def watch_functions(self, nodes: Sequence[Any], roles: Roles) -> None:
        for node, outputs, inputs in _owned_nodes(nodes, roles):
            if (function := custom_function(node)) is not None and not function.__module__.startswith(_TRUSTED):
                tracer, what = Tracer(self._size), f"the backward of {operation_name(node.name())}"
                before = functools.partial(contain, self._on_error, _start, tracer, outputs)
                after = functools.partial(contain, self._on_error, self._finish, tracer, inputs, what)
                self._undo += node.register_prehook(before).remove, node.register_hook(after).remove

    def _wrap(self, table: dict[int, Any], given: Expected, returned: Expected) -> None:
        for key, hook in list(table.items()):
            if not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_TRUSTED):
                follow = functools.partial(self._follow, given, returned)
                table[key] = ours = functools.partial(surround, self._on_error, hook, follow)
                self._undo.append(functools.partial(_restore, table, key, ours, hook))

    def _follow(self, given: Expected, returned: Expected, hook: Callable[..., Any], *grads: Any) -> Any:
        _start(tracer := Tracer(self._size), given, grads)
        try:
            result = hook(*grads)
        finally:
            tracer.stop()
        # A hook that returns nothing may have worked in place.
        self._finish(tracer, returned, _HOOK, grads[0] if result is None else result)
        return result

    def _finish(self, tracer: Tracer, expected: Expected, what: str, grads: Any, *_: Any) -> None:
        tracer.close()
        for grad, owners in zip(flatten(grads), expected, strict=False) if tracer.error is None else ():
            if isinstance(grad, Tensor) and owners is not None and _is_mixed(grad, owners, tracer, what == _HOOK):
                self._found.add(Reason(Cause.MIXED, what))


def _is_mixed(grad: Tensor, expected: Owners, tracer: Tracer, is_hook: bool) -> bool:
    known, found = tracer.labels[grad], tracer.labels.owners(grad)
    # What a custom function has saved may be a mask that keeps the examples apart, as in attention over packed rows.
    if known.lost is not None or (known.foreign and known.coupled and not is_hook):
        return False
    if found.pooled:
        return is_hook or not known.foreign
    is_combined = any(reason.cause in (Cause.MIXED, Cause.COMBINED) for reason in known.coupled)
    return is_combined or (found.complete and found is not expected)


def _start(tracer: Tracer, expected: Expected, grads: Any) -> None:
    for grad, owners in zip(flatten(grads), expected, strict=False):
        if isinstance(grad, Tensor) and owners is not None:
            tracer.labels.assign(grad, owners)
    tracer.start()


def _owned_nodes(nodes: Sequence[Any], roles: Roles) -> Iterable[tuple[Any, Expected, Expected]]:
    """Each with the owners of its outputs and of its inputs."""
    places = {node: place for place, node in enumerate(nodes)}

    def owners(node: Any, output: int) -> Owners | None:
        is_owned = node in places and roles.roles[places[node]] == Role.OWNED
        found = roles.owners[places[node]].get(output) if is_owned else None
        return found if found is not None and found.complete and found.dims else None

    for node, place in places.items():
        if roles.roles[place] == Role.OWNED:
            outputs = [owners(node, output) for output in range(len(torch_internals.output_metadata(node)))]
            yield node, outputs, [owners(*edge) for edge in node.next_functions]


def _table(register: Callable[[Any], Any]) -> dict[int, Any]:
    """A handle shows all of a node's Python hooks of its kind."""
    handle = register(print)
    table: dict[int, Any] = handle.hooks_dict_ref()
    handle.remove()
    return table


def _restore(table: dict[int, Any], key: int, ours: Any, theirs: Any) -> None:
    if table.get(key) is ours:
        table[key] = theirs
