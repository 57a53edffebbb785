"""Totals over the batch that a loss may be divided by, such as its number of targets."""

from dataclasses import dataclass

from torch import Tensor

from lightning_pergrad.tracing.calls import BoundCall
from lightning_pergrad.tracing.owners import Owners, pool

_MEAN = 1
#: A count keeps its terms alive for the step, so larger sums are not taken for counts.
_LARGEST = 1 << 22


@dataclass(frozen=True)
class Count:
    """A sum of `terms`, which have these `owners`. With `ignored`, they are classes, and each counts as its weight."""

    terms: Tensor
    owners: Owners
    ignored: int | None = None
    class_weights: Tensor | None = None

    @classmethod
    def of(cls, call: BoundCall) -> "Count | None":
        """The count that a sum of data, or a mean over classes, takes."""
        source = call["self"]
        if call.shape or source.owners.free or source.owners.pooled:
            return None
        if call.name == "sum":
            is_data = source.tensor is not None and source.tensor.numel() <= _LARGEST
            return cls(source.tensor, source.owners) if is_data and not source.operand.differentiable else None
        if call["reduction"] != _MEAN or source.ndim < 2:
            return None
        weights = call["weight"] and call["weight"].tensor
        return cls(call["target"].tensor, Owners(pool(source.owners.ids, [1])[:, 0]), call["ignore_index"], weights)
