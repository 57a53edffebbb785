"""The examples that may turn out to be outliers, kept on the device until the host has seen the norms."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.batch.structure import map_batch

#: Each micro-batch offers this many examples, and this many of those outlast a sifting.
OFFERED, _SIFTED = 8, 32
_MAX_BLOCKS, _MAX_BYTES = 16, 16 << 20
_POSITIONS = 1 << 32


@dataclass(frozen=True)
class _Slot:
    index: int


@dataclass(frozen=True)
class Excerpt:
    """Some examples of a batch."""

    #: Their places in it, on the device.
    positions: Tensor
    tensors: list[Tensor]
    #: The batch, with slots in place of its tensors.
    outline: Any
    size: int

    @classmethod
    def of(cls, batch: Any, positions: Tensor, size: int, dim: int) -> "Excerpt":
        tensors: list[Tensor] = []

        def take(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value if isinstance(value, str | int | float | list | tuple) else None
            if value.layout is not torch.strided or value.is_nested or value.device != positions.device:
                return None
            if value.shape[dim : dim + 1] != (size,):
                return None
            tensors.append((value.movedim(dim, 0) if dim else value).index_select(0, positions))
            return _Slot(len(tensors) - 1)

        return cls(positions, tensors, map_batch(take, batch), size)


@dataclass(frozen=True)
class Candidate:
    """One example, on the host."""

    serial: int
    #: Its place among this rank's examples.
    position: int
    #: The batch with this one example in place of all, if that could be kept.
    example: Any


@dataclass
class _Block:
    """Along their first dimension: a key, a priority, and then the batch's tensors."""

    columns: list[Tensor]

    @property
    def form(self) -> Hashable:
        return tuple((column.shape[1:], column.dtype) for column in self.columns)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns)


class Candidates:
    """A bounded buffer, which never waits for the device until it is drained."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._requested: list[_Block] = []
        #: For each excerpt: its step's serial, the place of its micro-batch in that, its outline and its size.
        self._sources: list[tuple[int, int, Any, int]] = []
        self._fresh = 0

    def add(self, serial: int, start: int, excerpt: Excerpt, priorities: Tensor | None) -> None:
        """Offer examples of the micro-batch that begins at `start`. Those without `priorities` were asked for."""
        key, positions = len(self._sources) * _POSITIONS, excerpt.positions
        self._sources.append((serial, start, excerpt.outline, excerpt.size))
        ranks = positions if priorities is None else priorities.index_select(0, positions)
        block = _Block([positions + key, ranks, *excerpt.tensors])
        if priorities is None:
            if block.nbytes + _nbytes(self._requested) <= _MAX_BYTES:
                self._requested.append(block)
            return
        self._blocks.append(block)
        self._fresh += 1
        if self._fresh >= _MAX_BLOCKS or _nbytes(self._blocks) > _MAX_BYTES:
            self._sift()

    def _sift(self) -> None:
        """Keep the most extreme of each shape. Over the limit, the oldest shapes keep only their keys."""
        alike: dict[Hashable, list[_Block]] = defaultdict(list)
        for block in self._blocks:
            alike[block.form].append(block)
        self._blocks, self._fresh = [], 0
        for first, *others in alike.values():
            columns = [torch.cat(parts) for parts in zip(first.columns, *(b.columns for b in others), strict=True)]
            room = max(1, _MAX_BYTES // 2 * len(first.columns[0]) // first.nbytes)
            best = columns[1].topk(min(len(columns[1]), _SIFTED, room)).indices
            self._blocks.append(_Block([column.index_select(0, best) for column in columns]))
        for block in self._blocks:
            if _nbytes(self._blocks) > _MAX_BYTES:
                del block.columns[2:]

    def drain(self, keys: set[tuple[int, int]]) -> Iterator[Candidate]:
        """Empty the buffer, and yield those of its examples whose serial and position are among `keys`."""
        blocks, sources = self._blocks + self._requested, self._sources
        self._blocks, self._requested, self._sources, self._fresh = [], [], [], 0
        for block in blocks if keys else ():
            for row, key in enumerate(block.columns[0].tolist()):
                (serial, start, outline, size), position = sources[key // _POSITIONS], key % _POSITIONS
                if (serial, start + position) in keys:
                    tensors = [column[row].cpu() for column in block.columns[2:]]
                    yield Candidate(serial, start + position, _example(outline, tensors, position, size))


def _nbytes(blocks: list[_Block]) -> int:
    return sum(block.nbytes for block in blocks)


def _example(outline: Any, tensors: list[Tensor], position: int, size: int) -> Any:
    def fill(value: Any) -> Any:
        if isinstance(value, _Slot):
            return tensors[value.index]
        return value[position] if isinstance(value, list | tuple) and len(value) == size else value

    try:
        return map_batch(fill, outline, leaves=_Slot)
    except IndexError:  # Its tensors were dropped for room.
        return None
