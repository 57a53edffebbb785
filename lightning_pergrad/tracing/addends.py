"""What reading each example's loss needs of the forward pass, and autograd's nodes do not save."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.torch_internals import TorchDispatchMode
from lightning_pergrad.tracing.calls import BoundCall, operator_name
from lightning_pergrad.tracing.owners import Owners, clash

_SUMS = frozenset({"sum", "mean", "dot"})
_FUSED = frozenset(
    {"nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss", "soft_margin_loss"}
    | {"mse_loss", "huber_loss", "smooth_l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
)
_PRODUCTS = frozenset({"mm", "bmm"})
NOTED = _SUMS | _FUSED | _PRODUCTS
#: A product over the examples with more elements than this is no table of losses, and its operand is not worth a copy.
_TOTALS = 256
#: For a sum that pools examples, the dimensions along which its input may be added up at once. For a fused loss whose
#: targets are not its rows' own, as under mixup, the targets' owners. For any other call of those operators, `None`.
Note = tuple[int, ...] | Owners | None


def note_of(call: BoundCall) -> Note:
    """What to keep of a call of one of the `NOTED` operators."""
    if len(needing := [arg for arg in call.inputs if arg.operand.differentiable]) != 1 or not torch.is_grad_enabled():
        return None
    (source,), owners = needing, needing[0].owners
    if owners.free or owners.pooled:
        return None
    if call.name in _FUSED:
        labels = call["target"].owners
        return labels if labels.free or _labels_are_permuted(labels, owners) else None
    if call.name in _PRODUCTS:
        contracted = source.ndim - 1 if source is call.inputs[0] else source.ndim - 2
        totals = math.prod(call.inputs[0].shape[:-1]) * call.inputs[1].shape[-1]
        return () if contracted in owners.dims and torch_internals.hint(totals) <= _TOTALS else None
    reduced = {dim % source.ndim for dim in call.get("dim") or range(source.ndim)} if source.ndim else set()
    if len(reduced) < source.ndim and reduced.isdisjoint(owners.dims):
        return None
    return () if call.name == "dot" else tuple(sorted(reduced.difference(owners.dims)))


def _labels_are_permuted(labels: Owners, rows: Owners) -> bool:
    """Whether each example has all its labels from one other. A shift by one token does not count."""
    if labels.ids.size != rows.ids.size and max(len(labels.dims), len(rows.dims)) > 1:
        return False
    count = math.lcm(labels.ids.size, rows.ids.size)
    pairs = np.stack([each.ids.ravel().repeat(count // each.ids.size) for each in (rows, labels)])
    is_moved = bool(clash(*pairs).any())
    return is_moved and np.unique(pairs, axis=1).shape[1] == len(np.unique(pairs[0]))


class Addends(TorchDispatchMode):
    """One step's notes, by the number of the node that their operator made."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self) -> None:
        super().__init__()
        #: What each sum added up, at size 1 along the dimensions of its note.
        self.values: dict[int, Tensor] = {}
        self.label_owners: dict[int, Owners] = {}
        self._script: Iterator[Note] = iter(())

    def keep(self, note: Note, tensors: Sequence[Any]) -> None:
        """An operator has just run on these tensors."""
        number = torch_internals.next_node_number() - 1
        if isinstance(note, Owners):
            self.label_owners.setdefault(number, note)
        elif note is not None:
            source = tensors[0] if tensors[0].requires_grad else tensors[1]
            wide = torch.promote_types(source.dtype, torch.float32)
            with torch.no_grad():
                kept = source.sum(note, keepdim=True, dtype=wide) if note else source.to(wide, copy=True)
            self.values.setdefault(number, kept)

    @contextlib.contextmanager
    def replaying(self, notes: Sequence[Note]) -> Iterator[None]:
        """Within this block runs a call that the tracer has seen before, and whose operators had these notes."""
        self._script = iter(notes)
        torch_internals.push_dispatch_mode(self)
        try:
            yield
        finally:
            torch_internals.pop_dispatch_mode(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if operator_name(func) in NOTED:
            with contextlib.suppress(Exception):  # Without its note the loss is reported as unreadable.
                self.keep(next(self._script), args)
        return result
