"""What is known of a batch from the way it came: its samples, its form, and its values on the host."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_pergrad.base.containers import Path, nodes_in
from lightning_pergrad.batch.description import LISTED, Batch, Form
from lightning_pergrad.tracing.owners import Ids

#: For tensors by their paths: a dimension and each item's number of rows along it, or `None` for one that is no item's.
JoinedRows = dict[Path, tuple[int, Ids] | None]


class UnknownIds(Exception):
    """Its text is a clause that says why."""


@dataclass(frozen=True)
class Origin:
    #: The item that each example was made from, if that is known. Otherwise `why` not.
    ids: Sequence[int | str] | None = None
    why: str = "the loader is not seen from here"
    #: The number of items, and the form and dimension in which they were found.
    count: int | None = None
    form: Form | None = None
    dim: int = 0
    #: Whether each item is a row of packed documents.
    by_row: bool = False
    #: The batch as it was before it went to the device.
    host: Any = None
    #: With several loaders, where the batch has each one's, and whether they are known to differ in size.
    parts: tuple[tuple[Path, "Origin"], ...] = ()
    unequal: bool = False
    #: Whether the parts are of different loaders, so that their ids need their names.
    named: bool = True
    #: Where the order of the `ids` rests on evidence that is still coming in, tells whether there is enough by now.
    is_confirmed: Callable[[], bool] | None = None
    #: Columns of the dataset that the batch lacks, with their values in the order of the `ids`, if those are known.
    columns: Mapping[Any, Sequence[Any] | None] = field(default_factory=dict)
    #: The items' `fingerprints`, in that order too.
    prints: Any = None
    #: Where the items' rows are, if the batch joins them end to end.
    joined: JoinedRows | None = None
    #: How many documents each item holds, if the batch is packed and that is known.
    documents: Sequence[int] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the batch can be read from its shapes alone."""
        return self.form is Form.STACKED and not self.by_row

    def shares_items(self, batch: Batch) -> bool:
        """Whether several examples are from one item, as a scan's crops are. Packed documents do not count."""
        return batch.rows is None and self.count is not None and batch.size > self.count

    def confirmation(self) -> Callable[[], bool] | None:
        """`is_confirmed`, for it and all its parts."""
        checks = list(filter(None, [self.is_confirmed, *[part.confirmation() for _, part in self.parts]]))
        return (lambda: all(check() for check in checks)) if checks else None

    def changed(self, why: str) -> "Origin":
        """What still holds once other code has had the batch."""
        parts = tuple((path, origin.changed(why)) for path, origin in self.parts)
        form, columns = self.form if self.form in LISTED else None, dict.fromkeys(self.columns)
        kept: dict[str, Any] = {"count": self.count, "unequal": self.unequal, "joined": self.joined}
        return Origin(why=why, form=form, parts=parts, columns=columns, **kept)

    def taken(self, rows: Sequence[int]) -> "Origin":
        """The origin of a batch whose examples are these `rows` of this one's."""
        columns = {key: values and [values[row] for row in rows] for key, values in self.columns.items()}
        prints = None
        if isinstance(self.prints, np.ndarray):  # An item that has several rows has still been visited only once.
            items, firsts = np.unique(rows, return_index=True)
            prints = np.full((len(rows), self.prints.shape[1]), np.nan, np.float32)
            prints[firsts] = self.prints[items]
        return dataclasses.replace(
            self, ids=self.ids and [self.ids[row] for row in rows], columns=columns, prints=prints
        )

    def by_example(self, batch: Batch) -> "Origin":
        """The same with an id, columns and a fingerprint for each example, where it has them for rows or loaders."""
        ids = self._ids_of(batch)
        if self.ids is None:
            origins = {name_of(path): origin for path, origin in self.parts}
            parts = [origins[name].by_example(part) for name, part in batch.parts]
            is_joint = len(parts) > 1 and batch.parts[0][1].size == batch.size
            has_prints = not is_joint and all(isinstance(part.prints, np.ndarray) for part in parts)
            prints = np.concatenate([part.prints for part in parts]) if has_prints else None
            return Origin(ids, prints=prints, is_confirmed=self.confirmation())
        if self.by_row and batch.rows is not None:
            return dataclasses.replace(self.taken(batch.rows.tolist()), ids=ids, by_row=False)
        return self

    def _ids_of(self, batch: Batch) -> Sequence[int | str]:
        if self.ids is None and batch.parts:
            origins = {name_of(path): origin for path, origin in self.parts}
            found = {name: origins[name]._ids_of(part) for name, part in batch.parts}
            if not self.named:
                return [each for ids in found.values() for each in ids]
            columns = [[f"{name}:{each}" for each in ids] for name, ids in found.items()]
            if len(columns[0]) == batch.size:
                return ["+".join(row) for row in zip(*columns, strict=True)]
            return [each for column in columns for each in column]
        if self.ids is None:
            raise UnknownIds(self.why)
        if self.dim != batch.dim and batch.is_stacked and batch.fields:
            raise UnknownIds(f"the loader has them along dimension {self.dim}, and batch_dim is {batch.dim}")
        return for_documents(self.ids, batch) if self.by_row else _counted(self.ids, batch.size)


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def for_documents(ids: Sequence[int | str], batch: Batch) -> Sequence[int | str]:
    """From an id for each row, one such as "12/0" for each of its documents."""
    if (rows := batch.rows) is None:
        return _counted(ids, batch.size)
    ids, places = _counted(ids, rows[-1] + 1), np.arange(len(rows)) - np.searchsorted(rows, rows)
    return [f"{ids[row]}/{place}" for row, place in zip(rows.tolist(), places.tolist(), strict=True)]


def _counted(ids: Sequence[int | str], count: int) -> Sequence[int | str]:
    if len(ids) != count:
        raise UnknownIds(f"the loader drew {len(ids)} samples for a batch of {count}")
    return ids


class HostValues:
    """Reads the tensors that say who owns rows. It waits for the device only if the `host`'s batch lacks them."""

    def __init__(self, batch: Any, host: Any) -> None:
        self._batch, self._host = batch, host

    @functools.cached_property
    def _twins(self) -> dict[int, Tensor]:
        before = _by_path(self._host)
        pairs = ((tensor, before.get(path)) for path, tensor in _by_path(self._batch).items())
        return {id(tensor): twin for tensor, twin in pairs if twin is not None and twin.shape == tensor.shape}

    def __call__(self, tensor: Tensor) -> Ids:
        return np.asarray((tensor if tensor.is_cpu else self._twins.get(id(tensor), tensor)).numpy(force=True))


def _by_path(batch: Any) -> dict[Path, Tensor]:
    nodes = ((path, n.sorted_indices if isinstance(n, PackedSequence) else n) for path, n in nodes_in(batch))
    return {path: node for path, node in nodes if isinstance(node, Tensor)}
