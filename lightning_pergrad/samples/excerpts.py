"""Keeping the examples that may turn out to be outliers or suspects, until the host has seen the numbers.

Which those are is known only at the next logging step. So a small batch is copied whole, and of a large one the device
picks the examples that stand out. The copies go into a ledger, whose pages leave the device as they fill.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_pergrad.base.containers import Path, is_plain_list, map_batch, nodes_in
from lightning_pergrad.base.library_internals import version_of
from lightning_pergrad.batch.description import Batch, has_rows
from lightning_pergrad.engine.result import BatchResult
from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.samples.passages import ByPosition
from lightning_pergrad.statistics.ledger import Ledger, Span

#: The store holds this many bytes on the host. A byte that stays on the device counts as this many.
_MAX_BYTES, _ON_DEVICE = 256 << 20, 10
#: A batch of this many bytes is kept whole. So are larger ones while the shelf is filling, and among the first
#: examples, which show what is usual.
_WHOLE_BYTES, _FIRST_WHOLE_BYTES, _FIRST = 256 << 10, 4 << 20, 512
#: Of any other, up to this many examples are picked by each criterion, as far as they fit in this many bytes.
_PICKED, _PICKED_BYTES = 12, 2 << 20
_BY_POSITION = ("labels", "losses", "norms")


class KeptExample(NamedTuple):
    """One example on the host: the batch with it in place of all, and `ExampleLosses.positions` for it."""

    data: Any
    positions: list[Tensor | None]

    @property
    def nbytes(self) -> int:
        return _nbytes([self.data, self.positions])

    def by_position(self, classes: int) -> ByPosition:
        labels, losses, norms = (None if each is None else each.tolist() for each in self.positions)
        return ByPosition(labels=labels, losses=losses, norms=norms, classes=classes)


@dataclass(frozen=True)
class _Placeholder:
    """Stands for the tensor that the ledger has under this name."""

    name: str


class HostRows(NamedTuple):
    """A stacked batch on the host, or the examples that were `picked` from it."""

    size: int
    picked: list[int] | None
    tensors: dict[str, Tensor]
    #: The batch with placeholders for its tensors.
    outline: Any
    nbytes: int

    def copy(self) -> "HostRows":
        """One that does not keep the ledger's pages alive."""
        return self._replace(tensors={name: tensor.clone() for name, tensor in self.tensors.items()})

    def example(self, position: int) -> KeptExample:
        at = position if self.picked is None else self.picked.index(position)
        rows = {name: tensor[at].clone() for name, tensor in self.tensors.items()}

        def fill(value: Any) -> Any:
            if isinstance(value, _Placeholder):
                return rows.get(value.name)
            is_listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
            return value[position] if is_listed and len(value) == self.size else value

        return KeptExample(map_batch(fill, self.outline, leaves=_Placeholder), list(map(rows.get, _BY_POSITION)))


class Excerpt:
    """What is kept of one micro-batch, in `nbytes`."""

    def __init__(self, size: int, spans: dict[str, Span], outline: Any, ragged: Batch | None, nbytes: int) -> None:
        self._size, self._spans, self._outline, self._ragged, self.nbytes = size, spans, outline, ragged, nbytes
        # A ragged batch cannot be cut by positions that are on the device. It is held as it is, until it is written to.
        self._versions = _versions(ragged)
        self._is_dropped = False

    def drop(self) -> None:
        self._spans, self._outline, self._ragged, self._is_dropped = {}, None, None, True

    def on_host(self) -> HostRows | None:
        """`None` for a batch that is ragged, or has been dropped. This waits for the device."""
        return None if self._is_dropped or self._ragged is not None else self._rows()

    def _rows(self) -> HostRows:
        tensors = {name: span.on_host() for name, span in self._spans.items()}
        picked = tensors.pop("picked").tolist() if "picked" in tensors else None
        return HostRows(self._size, picked, tensors, self._outline, self.nbytes)

    def example(self, position: int) -> KeptExample | None:
        """`None` if it was not kept. This waits for the device."""
        if self._is_dropped or _versions(self._ragged) != self._versions:
            return None
        rows = self._rows()
        if rows.picked is not None and position not in rows.picked:
            return None
        if self._ragged is None:
            return rows.example(position)
        return rows.example(position)._replace(data=map_batch(copy_to_host, self._ragged.example(position)))

    def whole_fields(self) -> Iterator[tuple[Path, Span]]:
        """The tensors of a stacked batch that was kept whole, with its examples along their first dimension."""
        for path, node in () if "picked" in self._spans else nodes_in(self._outline):
            if isinstance(node, _Placeholder):
                yield path, self._spans[node.name]


class ExcerptStore:
    """Adding to it never waits for the device. When it is full, the oldest excerpts go."""

    def __init__(self) -> None:
        self._ledger = Ledger()
        self._excerpts: deque[Excerpt] = deque()
        self._nbytes = self._examples = 0
        #: Whether large batches are kept whole too.
        self.keeps_large = False

    def __iter__(self) -> Iterator[Excerpt]:
        return iter(self._excerpts)

    def keep(
        self, batch: Batch, result: BatchResult, columns: dict[str, Tensor], wanted: Callable[[], list[int]]
    ) -> Excerpt:
        """`columns` are those of the batch's notes, and `wanted` gives the positions to keep in any case."""
        tensors = dict(zip(_BY_POSITION, result.losses.positions, strict=True))
        outline, ragged, written = None, None, self._ledger.nbytes
        if batch.is_stacked:
            outline, held = _take_apart(batch, tensors)
            nbytes = sum([tensor.nbytes for tensor in tensors.values() if tensor is not None])
            if nbytes > (_FIRST_WHOLE_BYTES if self.keeps_large or self._examples < _FIRST else _WHOLE_BYTES):
                tensors = _pick(tensors, _criteria(result, columns), _PICKED_BYTES * batch.size // nbytes, wanted())
        else:
            ragged, held = batch, _ON_DEVICE * _nbytes(batch.data)
        spans = self._ledger.write(tensors)
        excerpt = Excerpt(batch.size, spans, outline, ragged, held + self._ledger.nbytes - written)
        self._ledger.send_full()
        self._excerpts.append(excerpt)
        self._nbytes, self._examples = self._nbytes + excerpt.nbytes, self._examples + batch.size
        while self._nbytes > _MAX_BYTES and len(self._excerpts) > 1:
            self._drop_oldest()
        return excerpt

    def clear(self) -> None:
        self._ledger = Ledger()
        while self._excerpts:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        excerpt = self._excerpts.popleft()
        excerpt.drop()
        self._nbytes -= excerpt.nbytes


def _take_apart(batch: Batch, tensors: dict[str, Tensor | None]) -> tuple[Any, int]:
    """Add the batch's tensors to `tensors`. Returns the batch with slots in their place, and the bytes of that."""
    held = []

    def take(value: Any) -> Any:
        if not isinstance(value, Tensor):
            held.append(_leaf_bytes(value))
            return value.copy() if isinstance(value, np.ndarray) else value
        if value.layout is not torch.strided or value.is_nested or not has_rows(value, batch.dim, batch.size):
            return None
        slot = _Placeholder(f"field {len(tensors)}")
        tensors[slot.name] = value.movedim(batch.dim, 0) if batch.dim else value
        return slot

    return map_batch(take, batch.data), sum(held)


def _criteria(result: BatchResult, columns: dict[str, Tensor]) -> Tensor:
    """`[criteria, B]`: the gradient, the loss, and what makes an input odd. NaN counts as the highest."""
    criteria, losses = [result.sq_norms.sum(0)], result.losses
    if "recorded" in columns:
        criteria.append(columns["recorded"])
    elif losses.terms is not None and losses.weights is not None:
        criteria.append((losses.terms / losses.weights).nan_to_num_(0))
    if "levels" in columns:
        criteria += [columns["levels"], -columns["levels"]]
    if "roughness" in columns:
        criteria.append(columns["roughness"])
    return torch.stack([each.to(criteria[0]) for each in criteria])


def _pick(
    tensors: dict[str, Tensor | None], criteria: Tensor, room: int, wanted: list[int]
) -> dict[str, Tensor | None]:
    count = min(max(room // len(criteria), 1), _PICKED)
    if count * len(criteria) >= criteria.shape[1]:
        return tensors
    picked = criteria.topk(count).indices.flatten()
    if wanted:
        picked = torch.cat([picked, on_device(np.array(wanted[: max(room, 1)]), picked.device)])
    # Rows on the host, beside a model on the device, are left out: picking them would wait.
    rows = {
        name: x.index_select(0, picked) for name, x in tensors.items() if x is not None and x.device == picked.device
    }
    return {"picked": picked, **rows}


def _versions(batch: Batch | None) -> list[int]:
    fields = () if batch is None else batch.fields
    return [version_of(field.tensor) for field in fields if not field.tensor.is_inference()]


def copy_to_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _nbytes(data: Any) -> int:
    return sum([_leaf_bytes(node) for _, node in nodes_in(data)])


def _leaf_bytes(value: Any) -> int:
    if isinstance(value, PackedSequence):
        value = value.data
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, Image):
        return 4 * value.width * value.height
    if is_plain_list(value):
        return sum(map(sys.getsizeof, value))
    return value.nbytes if isinstance(value, np.ndarray) else 0
