"""Attention within a row that holds several examples, which keeps them apart only if its mask does.

Fused attention over token ids leaves the check to `Tokens`, which does not wait. The other checks each read one flag
from the device. Rows that hold one example each never get here.
"""

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.tracing.calls import Argument, BoundCall, NeedsValues
from lightning_pergrad.tracing.owners import Ids, Owners, pool

ACROSS = Reason(Cause.MIXED, "attention")
#: Queries have met every key. It is taken back if a softmax then gives other examples' keys no weight.
UNMASKED = Reason(Cause.COMBINED, "a product of queries and keys")
#: Fused attention over token ids, which crosses examples only if its mask does.
MASKED = Reason(Cause.MIXED, "attention under a mask")
#: A mask that adds this much to a score leaves its key a weight of exactly 0.
_NO_WEIGHT = -1e3


def is_fused(operator: str) -> bool:
    return operator.startswith("_scaled_dot_product") and not operator.endswith("backward")


def attend(call: BoundCall) -> tuple[list[Owners], frozenset[Reason]] | None:
    """The outputs' owners and the coupling, if the call is a step of such attention."""
    if is_fused(call.name) and (rows := _rows(call["query"], -2)) is not None:
        if not _are_same(rows, _rows(call["key"], -2), _rows(call["value"], -2)):
            return None
        mask = call.get("attn_mask", "attn_bias")
        if mask is not None and call["query"].owners.has_tokens:
            return _owned_by(rows, call), frozenset([MASKED])
        return _owned_by(rows, call), frozenset(
            [ACROSS] if mask is None or crosses(allowed(_tensor(mask)), rows) else []
        )
    if call.name in ("bmm", "baddbmm"):
        left, right = call.inputs[-2:]
        if (rows := _rows(left, -2)) is None:
            return None
        if _are_same(rows, _rows(right, -1)) and (call.name == "bmm" or call["self"].owners.free):
            return _owned_by(rows, call), frozenset([UNMASKED])
        if _are_same(rows, _rows(right, -2)) and call.name == "bmm":
            return _owned_by(rows, call), frozenset([ACROSS] if crosses(_tensor(left) != 0, rows) else [])
    return None


def after_softmax(call: BoundCall, coupled: frozenset[Reason]) -> frozenset[Reason]:
    """What is left of `coupled`, now that the weights of the keys are known."""
    if call.name not in ("_softmax", "_safe_softmax") or call["dim"] % call.ndim != call.ndim - 1:
        return coupled
    if (rows := _rows(call["self"], -2)) is None or call.shape[-1] != call.shape[-2]:
        return coupled
    return coupled - {UNMASKED} | ({ACROSS} if crosses(call.output(0) != 0, rows) else set())


def _rows(arg: Argument, dim: int) -> Ids | None:
    """The owners `[..., tokens]` of a stack of matrices with tokens along `dim`, if some example has several."""
    if arg.ndim < 3 or not arg.owners.complete or not arg.varies(dim) or arg.varies(-3 - dim):
        return None
    rows = arg.ids.squeeze(-3 - dim)
    # Rows that are all different examples are a batch, as in a contrastive loss.
    return rows if arg.owners.has_tokens or (rows[..., 1:] == rows[..., :-1]).any() else None


def _are_same(rows: Ids, *others: Ids | None) -> bool:
    def fits(other: Ids) -> bool:
        return all(a == b or 1 in (a, b) for a, b in zip(rows.shape, other.shape, strict=True))

    return all(
        other is not None and other.ndim == rows.ndim and fits(other) and (rows == other).all() for other in others
    )


def _owned_by(rows: Ids, call: BoundCall) -> list[Owners]:
    """The first output has a row for each token. The others are the kernel's notes for its backward pass."""
    notes = (pool(rows, range(rows.ndim)).reshape([1] * len(shape or ())) for shape in call.shapes[1:])
    return [Owners(rows[..., None]), *map(Owners, notes)]


def _tensor(arg: Argument) -> Tensor:
    if arg.tensor is None:
        raise NeedsValues
    return arg.tensor.detach()


def allowed(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > _NO_WEIGHT


def crosses(meets: Tensor, rows: Ids) -> Tensor:
    """Whether some query `meets` another example's key."""
    ids = torch.from_numpy(np.array(rows)).to(meets.device, non_blocking=True)
    return (meets & (ids[..., :, None] != ids[..., None, :])).any()
