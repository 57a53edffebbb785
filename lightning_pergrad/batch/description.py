"""One description of a batch: how many examples it has, and which of them owns each row of its tensors."""

import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_pergrad.base.containers import children, is_plain_list, nodes_in, rebuilt, tensors_in
from lightning_pergrad.tracing.owners import Ids, Owners, in_order

Examples = Callable[[Any], Any] | None
#: Gives one example's part of something in a batch.
Cut = Callable[[int], Any]


@dataclass(frozen=True)
class BatchFormat:
    """What the user has said about the batches."""

    dim: int = 0
    packed: bool = False
    examples: Examples = None
    #: Whether ids are to come from the loader.
    identifies: bool = True
    #: Whether the `collate_fn` is a library's that is known to keep the order of its items.
    in_order: bool = False
    #: The keys whose values are to come from the loader's items, if the batch lacks them.
    carried: tuple[str, ...] = ()
    #: Whether the loader's indices are wanted even if they are not the ids.
    needs_indices: bool = False
    #: Whether several loaders give examples of their own even if their batches are of one size.
    splits_loaders: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.packed, bool):
            raise TypeError(f"packed must be True or False, not {self.packed!r}.")
        if not (self.examples is None or callable(self.examples)):
            raise TypeError(f"examples must be a function of the batch, not {self.examples!r}.")
        if self.packed and self.examples is not None:
            raise ValueError("packed and examples both say what the examples are. Pass only one.")


class Form(enum.Enum):
    #: Tensors have a slice for each example.
    STACKED = enum.auto()
    #: The batch holds lists that have an item for each example.
    COLUMNS = enum.auto()
    #: The batch is such a list.
    ITEMS = enum.auto()
    #: Examples have unequal numbers of rows in one tensor.
    RAGGED = enum.auto()


LISTED = (Form.COLUMNS, Form.ITEMS)


class Field(NamedTuple):
    """A tensor whose slices along `dim`, or along as many dimensions from there as `rows` has, have these owners."""

    tensor: Tensor
    dim: int
    rows: Owners

    @property
    def owners(self) -> Owners:
        """With a dimension for each of the tensor's."""
        shape = (*[1] * self.dim, *self.rows.ids.shape, *[1] * self.tensor.ndim)
        return Owners(self.rows.ids.reshape(shape[: self.tensor.ndim]))


@dataclass(frozen=True, eq=False)
class Batch:
    size: int
    #: If there are none, the examples are the rows of whatever data enters the model.
    fields: tuple[Field, ...]
    dim: int = 0
    data: Any = None
    form: Form = Form.STACKED
    #: By `id`, for whatever in `data` is not stacked.
    cuts: Mapping[int, Cut] = field(default_factory=dict)
    #: For packed documents, the row that holds each.
    rows: Ids | None = None
    #: And the document of each token, `[rows, tokens]`.
    documents: Ids | None = None
    #: For several loaders, each one's batch under its name.
    parts: tuple[tuple[str, "Batch"], ...] = ()
    #: Without `fields`, this is told of each tensor that is taken for the examples as it enters the model.
    on_entry: Callable[[Tensor], None] | None = None

    @property
    def is_stacked(self) -> bool:
        return self.form is Form.STACKED

    @property
    def nbytes(self) -> int:
        held = (node.data if isinstance(node, PackedSequence) else node for _, node in nodes_in(self.data))
        return sum(each.numel() * each.element_size() for each in held if isinstance(each, Tensor))

    def flat_fields(self) -> tuple[Field, ...]:
        """The fields as views that have their owners along one dimension. Empty and sparse ones stay as they are."""
        return self.fields if self.is_stacked else tuple(map(_flat, self.fields))

    def example(self, position: int) -> Any:
        """The batch with this one example in place of all, and without shared tensors. It waits for no device."""
        return self._cut(self.data, position)

    def _cut(self, node: Any, position: int) -> Any:
        if (cut := self.cuts.get(id(node))) is not None:
            return cut(position)
        if isinstance(node, Tensor):
            is_sliced = node.layout is torch.strided and has_rows(node, self.dim, self.size)
            return node.select(self.dim, position) if is_sliced else None
        if (contents := children(node)) is not None:
            return rebuilt(node, [(key, self._cut(item, position)) for key, item in contents])
        is_listed = is_plain_list(node) or (isinstance(node, np.ndarray) and node.ndim)
        return node[position] if is_listed and len(node) == self.size else node


def _flat(field: Field) -> Field:
    tensor, dim, rows = field
    if not tensor.numel() or tensor.layout is not torch.strided:
        return field
    return Field(tensor.flatten(dim, dim + rows.ids.ndim - 1), dim, Owners(_in_full(rows, tensor.shape[dim:]).ravel()))


def _in_full(rows: Owners, shape: tuple[int, ...]) -> Ids:
    return np.broadcast_to(rows.expanded(shape), shape[: rows.ids.ndim] or (1,))


def has_rows(tensor: Tensor, dim: int, count: int) -> bool:
    return tensor.shape[dim : dim + 1] == (count,)


def describe(batch: Any, size: int, dim: int) -> Batch:
    """The batch whose examples are the `size` slices of its tensors along `dim`."""
    rows = in_order(size)
    return Batch(size, tuple([Field(t, dim, rows) for t in tensors_in(batch) if has_rows(t, dim, size)]), dim, batch)


class Claims:
    """What the readers of one batch have found. Whatever none of them claims is stacked or shared."""

    def __init__(self, data: Any, dim: int) -> None:
        self._data, self._dim = data, dim
        self.fields: list[Field] = []
        self.cuts: dict[int, Cut] = {}

    def add(self, tensor: Tensor, dim: int, ids: Ids) -> None:
        """The slices of `tensor` from `dim` on have these owners."""
        self.fields.append(Field(tensor, dim, Owners(ids)))
        self.cuts[id(tensor)] = functools.partial(rows_of, tensor, dim, ids)

    def share(self, node: Any) -> None:
        """`node` is no one example's, whatever its size."""
        self.cuts[id(node)] = lambda _: None

    def unclaimed(self) -> list[Tensor]:
        nodes = [self._data]
        for node in nodes:
            nodes += () if id(node) in self.cuts else [item for _, item in children(node) or ()]
        return [node for node in nodes if isinstance(node, Tensor) and id(node) not in self.cuts]

    def batch(self, size: int, form: Form = Form.RAGGED) -> Batch:
        stacked = describe(self.unclaimed(), size, self._dim).fields
        return Batch(size, (*self.fields, *stacked), self._dim, self._data, form, self.cuts)


def rows_of(tensor: Tensor, dim: int, ids: Ids, position: int) -> Tensor:
    """One example's slices, along a single dimension."""
    flat, own = tensor.flatten(dim, dim + ids.ndim - 1), np.flatnonzero(ids == position)
    if not len(own) or own[-1] - own[0] < len(own):
        return flat.narrow(dim, int(own[0]) if len(own) else 0, len(own))
    return flat.index_select(dim, torch.from_numpy(own).to(tensor.device, non_blocking=True))
