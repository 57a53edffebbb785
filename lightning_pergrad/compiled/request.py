"""What is asked of a compiled graph, in terms that hold at any length and batch size."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_pergrad.backward.options import Options
from lightning_pergrad.base.reasons import Reason
from lightning_pergrad.tracing.calls import label
from lightning_pergrad.tracing.layout import FREE, write
from lightning_pergrad.tracing.owners import Owners, in_turn, memoized
from lightning_pergrad.tracing.storages import StorageLabels, locate


class Along(NamedTuple):
    """The examples share this dimension equally and in order, however many they are."""

    dim: int
    ndim: int


Pattern = Along | Owners


@memoized
def pattern_of(owners: Owners, size: int) -> Pattern:
    return Along(owners.dims[0], owners.ids.ndim) if in_turn(owners) == size else owners


@memoized
def owners_of(pattern: Pattern, size: int) -> Owners:
    if isinstance(pattern, Owners):
        return pattern
    return Owners(np.arange(size).reshape([size if dim == pattern.dim else 1 for dim in range(pattern.ndim)]))


def holds_at_any_size(pattern: Pattern) -> bool:
    return isinstance(pattern, Along) or not pattern.dims


class PortableLabel(NamedTuple):
    """A tensor's `Label`, without its place in memory."""

    pattern: Pattern
    coupled: frozenset[Reason]
    lost: str | None
    foreign: bool
    noise: bool
    sampled: bool

    @classmethod
    def of(cls, tensor: Tensor, labels: StorageLabels, size: int) -> "PortableLabel":
        known, pattern = labels[tensor], pattern_of(labels.owners(tensor), size)
        return cls(pattern, known.coupled, known.lost, known.foreign, known.noise, known.sampled)

    def put(self, tensor: Tensor, labels: StorageLabels, size: int) -> None:
        geometry, nbytes = locate(tensor)
        layout = write(
            labels[tensor].layout if tensor in labels else FREE, nbytes, geometry, owners_of(self.pattern, size)
        )
        labels[tensor] = label(layout, self.coupled, self.lost, self.foreign, self.noise, sampled=self.sampled)


class Request(NamedTuple):
    """Inputs go by their position."""

    #: Of the tensors that are no parameters.
    labelled: tuple[tuple[int, PortableLabel], ...]
    #: The parameters to measure, and those whose factors are needed outside the graph.
    measured: tuple[int, ...]
    exported: tuple[int, ...]
    #: How many counts the step has taken so far.
    counts: int
    options: Options
    #: If gradients are to be sketched, the rows of the projection's table, which is then the graph's last input.
    table_rows: int = 0
