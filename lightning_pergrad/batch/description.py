"""One description of a batch: how many examples it has, and which of them owns each row of its tensors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lightning_pergrad.batch.structure import tensors_in
from lightning_pergrad.ownership.owners import Owners, in_order


class Field(NamedTuple):
    """A tensor whose slices along `dim` have the owners `rows`."""

    tensor: Tensor
    dim: int
    rows: Owners


@dataclass(frozen=True)
class Batch:
    size: int
    #: If there are none, the examples are the rows of whatever data enters the model.
    fields: tuple[Field, ...]
    dim: int = 0


def describe(batch: Any, size: int, dim: int) -> Batch:
    """The batch whose examples are the `size` slices of its tensors along `dim`."""
    rows = [tensor for tensor in tensors_in(batch) if tensor.shape[dim : dim + 1] == (size,)]
    return Batch(size, tuple(Field(tensor, dim, in_order(size)) for tensor in rows), dim)
