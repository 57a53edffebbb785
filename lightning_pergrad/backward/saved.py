"""Reading what a node saved, without taking it from the backward pass that needs it next."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.reasons import Cause, Unmeasurable
from lightning_pergrad.base.torch_internals import saved_slots


class _Unspent(dict[Any, Any]):
    """A checkpoint drops a recomputed tensor by setting its handle to `None`. This ignores that."""

    def __setitem__(self, key: Any, value: Any) -> None:
        if value is not None:
            super().__setitem__(key, value)


def _holders(node: Any) -> Iterator[Any]:
    """The placeholders that non-reentrant checkpointing left in place of the node's tensors."""
    for slot in saved_slots(node):
        for saved in slot if isinstance(slot, tuple) else [slot]:
            if (hook := getattr(saved, "unpack_hook", None)) is None:
                continue
            if isinstance(saved.data, torch_internals.CheckpointHolder):
                yield saved.data
            else:
                _check_repeatable(hook)


def _check_repeatable(hook: Any) -> None:
    if not getattr(hook, "__qualname__", "").startswith("save_on_cpu."):
        raise Unmeasurable(Cause.SAVED_HOOKS)


@contextlib.contextmanager
def peeking(node: Any) -> Iterator[None]:
    """Within this block the node's saved tensors may be read any number of times."""
    holders = [holder for holder in _holders(node) if type(holder.handles) is not _Unspent]
    for holder in holders:
        holder.handles = _Unspent(holder.handles)
    try:
        yield
    finally:
        for holder in holders:
            holder.handles = dict(holder.handles)
