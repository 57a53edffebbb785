"""The examples that may turn out to be outliers or suspects, kept on the device until the host has seen the numbers."""

import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_pergrad.base.containers import children, map_batch
from lightning_pergrad.batch.description import Batch, has_rows

#: A large batch offers this many examples by each priority, and this many by each outlast a sifting.
_OFFERED, _SIFTED = 12, 128
#: Each of the three stores holds this many bytes: whole batches, excerpts, and single examples.
_MAX_BYTES = 24 << 20
#: A stacked batch is held whole only if this many like it would fit.
_FEWEST = 8
_MAX_BLOCKS, _POSITIONS, _ARRAY_BYTES = 16, 1 << 32, 1 << 16
#: Tensors that go with a batch, and have its examples along their first dimension.
Notes = Sequence[Tensor | None]


@dataclass(frozen=True)
class Candidate:
    """One example, on the host: the batch with it in place of all, and its rows of the notes."""

    example: Any
    notes: Notes

    @property
    def nbytes(self) -> int:
        return _size([self.example, self.notes])

    def copied(self, device: str | None) -> "Candidate":
        def copy(value: Any) -> Any:
            return value.detach().to(device or value.device, copy=True) if isinstance(value, Tensor) else value

        return Candidate(*map_batch(copy, [self.example, list(self.notes)]))


@dataclass(frozen=True)
class _Whole:
    batch: Batch
    notes: Notes
    nbytes: int
    #: A ragged batch is not copied, and is worthless once it has been written to.
    versions: list[int]

    def cut(self, position: int) -> Candidate:
        return Candidate(
            self.batch.example(position), [None if each is None else each[position] for each in self.notes]
        )


@dataclass(frozen=True)
class _Slot:
    index: int


@dataclass(frozen=True)
class _Excerpt:
    """Some examples of a stacked batch."""

    #: Along their first dimension: each one's key, its priorities, and its slices of the tensors.
    columns: list[Tensor]
    #: The batch and the notes, with slots in place of their tensors.
    outline: Any = None
    size: int = 0

    @classmethod
    def of(cls, batch: Batch, notes: Notes, priorities: Tensor) -> "_Excerpt":
        positions, size = _best(priorities, _OFFERED), batch.size
        columns = [positions, priorities.index_select(0, positions)]

        def take(value: Any, dim: int = batch.dim) -> Any:
            if not isinstance(value, Tensor):
                is_small = isinstance(value, np.ndarray) and value.nbytes <= _ARRAY_BYTES
                return value if is_small or isinstance(value, str | int | float | list | tuple) else None
            if value.layout is not torch.strided or value.is_nested or not has_rows(value, dim, size):
                return None
            if value.device != positions.device:
                return None
            columns.append((value.movedim(dim, 0) if dim else value).index_select(0, positions))
            return _Slot(len(columns) - 1)

        return cls(columns, [map_batch(take, batch.data), [take(each, 0) for each in notes]], size)

    @property
    def form(self) -> Hashable:
        return tuple((column.shape[1:], column.dtype) for column in self.columns)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns)


@dataclass(frozen=True)
class Kept:
    """What is left of one micro-batch."""

    whole: _Whole | None = None
    excerpt: _Excerpt | None = None
    singles: dict[int, Candidate] = dataclasses.field(default_factory=dict)


class Candidates:
    """A bounded buffer, which never waits for the device until it is drained.

    Small batches are held whole. Of a stacked one that is too large, the examples with the highest priorities stay.
    A ragged one cannot be cut by positions that are on the device, and pushes out the oldest.
    """

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        #: By their step's serial, and the place of their micro-batch in that.
        self._wholes: dict[tuple[int, int], _Whole] = {}
        self._singles: dict[tuple[int, int], Candidate] = {}
        self._blocks: list[_Excerpt] = []
        #: For each excerpt: that serial and place, its outline and its size.
        self._sources: list[tuple[int, int, Any, int]] = []
        self._whole_bytes = self._single_bytes = self._fresh = 0

    def keep(
        self, batch: Batch, notes: Notes, priorities: Callable[[], Tensor], asked: Callable[[], list[int]]
    ) -> Kept:
        """What to hold of a batch until its step.

        Args:
            priorities: Gives `[B, K]`, by each of which the highest are kept.
            asked: Gives the positions of the examples that are wanted in any case.
        """
        nbytes = _size([batch.data, notes])
        fits = self._whole_bytes + nbytes <= _MAX_BYTES and _FEWEST * nbytes <= _MAX_BYTES
        self._whole_bytes += nbytes if fits else 0
        if fits and batch.is_stacked:
            copy = map_batch(_copied, batch.data)
            return Kept(_Whole(Batch(batch.size, (), batch.dim, copy), notes, nbytes, []))
        whole, singles = _Whole(batch, notes, nbytes, [] if batch.is_stacked else _versions(batch)), {}
        for position in () if fits else asked():
            if self._single_bytes < _MAX_BYTES:
                singles[position] = whole.cut(position).copied(None)
                self._single_bytes += singles[position].nbytes
        return (
            Kept(None, _Excerpt.of(batch, notes, priorities()), singles)
            if batch.is_stacked
            else Kept(whole, None, singles)
        )

    def add(self, serial: int, start: int, kept: Kept) -> None:
        """The micro-batch has turned out to begin at `start` in the step that has this `serial`."""
        self._singles |= {(serial, start + position): single for position, single in kept.singles.items()}
        if kept.whole is not None:
            self._wholes[serial, start] = kept.whole
            excess = sum(each.nbytes for each in self._wholes.values()) - _MAX_BYTES if kept.whole.versions else 0
            while excess > 0 and len(self._wholes) > 1:
                excess -= self._wholes.pop(next(iter(self._wholes))).nbytes
        if (excerpt := kept.excerpt) is not None:
            self._blocks.append(_Excerpt([excerpt.columns[0] + len(self._sources) * _POSITIONS, *excerpt.columns[1:]]))
            self._sources.append((serial, start, excerpt.outline, excerpt.size))
            self._fresh += 1
            if self._fresh >= _MAX_BLOCKS or _nbytes(self._blocks) > _MAX_BYTES:
                self._sift()

    def _sift(self) -> None:
        """Keep the highest of each shape. Over the limit, the oldest shapes go."""
        alike: dict[Hashable, list[_Excerpt]] = defaultdict(list)
        for block in self._blocks:
            alike[block.form].append(block)
        self._blocks, self._fresh = [], 0
        for blocks in alike.values():
            columns = [torch.cat(parts) for parts in zip(*(block.columns for block in blocks), strict=True)]
            room = max(1, _MAX_BYTES // 2 * len(columns[0]) // (_nbytes(blocks) * columns[1].shape[1]))
            # An example that two priorities chose is here twice, and must not take two places in one.
            keys, order = columns[0].sort()
            is_repeat = torch.zeros_like(keys, dtype=torch.bool).index_copy_(0, order[1:], keys[1:] == keys[:-1])
            best = _best(columns[1].masked_fill(is_repeat[:, None], -torch.inf), min(_SIFTED, room))
            self._blocks.append(_Excerpt([column.index_select(0, best) for column in columns]))
        while _nbytes(self._blocks) > _MAX_BYTES and len(self._blocks) > 1:
            del self._blocks[0]

    def batches(self) -> Iterator[Batch]:
        """The stacked batches that are held whole."""
        return (whole.batch for whole in self._wholes.values() if whole.batch.is_stacked)

    def drain(self, keys: Collection[tuple[int, int]]) -> dict[tuple[int, int], Candidate]:
        """Empty the buffer, and give those of its examples whose serial and place on this rank are among `keys`."""
        wholes, blocks, sources = self._wholes, self._blocks, self._sources
        found = {key: single for key, single in self._singles.items() if key in keys}
        self._clear()
        by_serial = defaultdict(list)
        for serial, place in keys:
            by_serial[serial].append(place)
        for (serial, start), whole in wholes.items():
            inside = [place for place in by_serial[serial] if 0 <= place - start < whole.batch.size]
            if inside and (not whole.versions or whole.versions == _versions(whole.batch)):
                found |= {(serial, place): whole.cut(place - start) for place in inside}
        for block in blocks if keys else ():
            for row, key in enumerate(block.columns[0].tolist()):
                (serial, start, outline, size), position = sources[key // _POSITIONS], key % _POSITIONS
                if (serial, start + position) in keys:
                    found[serial, start + position] = _filled(outline, block.columns, row, position, size)
        return {key: candidate.copied("cpu") for key, candidate in found.items()}


def _size(value: Any) -> int:
    """The bytes that holding part of a batch takes, on the device or on the host."""
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    if (contents := children(value)) is not None:
        return sum([_size(item) for _, item in contents])
    if isinstance(value, PackedSequence):
        return _size(value.data)
    if isinstance(value, list | tuple):
        return sum(map(sys.getsizeof, value))
    return 4 * value.width * value.height if isinstance(value, Image) else getattr(value, "nbytes", 0)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value.copy() if isinstance(value, np.ndarray) else value


def _best(priorities: Tensor, count: int) -> Tensor:
    if len(priorities) <= priorities.shape[1] * count:
        return torch.arange(len(priorities), device=priorities.device)
    return priorities.topk(count, 0).indices.flatten()


def _versions(batch: Batch) -> list[int]:
    return [0, *(field.tensor._version for field in batch.fields if not field.tensor.is_inference())]


def _nbytes(blocks: list[_Excerpt]) -> int:
    return sum(block.nbytes for block in blocks)


def _filled(outline: Any, columns: list[Tensor], row: int, position: int, size: int) -> Candidate:
    def fill(value: Any) -> Any:
        if isinstance(value, _Slot):
            return columns[value.index][row]
        is_listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
        return value[position] if is_listed and len(value) == size else value

    return Candidate(*map_batch(fill, outline, leaves=_Slot))
