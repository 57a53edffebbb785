"""What is asked of a compiled graph, in terms that hold at any length and batch size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_pergrad.backward.options import Options
from lightning_pergrad.base.reasons import Reason
from lightning_pergrad.tracing.calls import label
from lightning_pergrad.tracing.layout import FREE, write
from lightning_pergrad.tracing.owners import Owners, memoized
from lightning_pergrad.tracing.storages import StorageLabels, locate


class Along(NamedTuple):
    """The examples share this dimension equally and in order, however many they are."""

    dim: int
    ndim: int
    #: If 1, the last example comes first.
    shift: int = 0


Pattern = Along | Owners


@memoized
def pattern_of(owners: Owners, size: int) -> Pattern:
    if len(owners.dims) != 1 or owners.ids.size != size:
        return owners
    candidates = (Along(owners.dims[0], owners.ids.ndim, shift) for shift in (0, 1))
    return next((each for each in candidates if owners_of(each, size) is owners), owners)


@memoized
def owners_of(pattern: Pattern, size: int) -> Owners:
    if isinstance(pattern, Owners):
        return pattern
    shape = [size if dim == pattern.dim else 1 for dim in range(pattern.ndim)]
    return Owners(np.roll(np.arange(size), pattern.shift).reshape(shape))


def holds_at_any_size(pattern: Pattern) -> bool:
    return isinstance(pattern, Along) or not pattern.dims


class Numbering:
    """Turns the owners of `size` examples into patterns, and back."""

    def __init__(self, size: int) -> None:
        self.size = size

    def pattern(self, owners: Owners, tensor: Tensor) -> Pattern:
        return pattern_of(owners, self.size)

    def owners(self, pattern: Pattern, shape: Sequence[int]) -> Owners:
        return owners_of(pattern, self.size)


class PortableLabel(NamedTuple):
    """A tensor's `Label`, without its place in memory."""

    pattern: Pattern
    coupled: frozenset[Reason]
    lost: str | None
    foreign: bool
    noise: bool
    sampled: bool

    @classmethod
    def of(cls, tensor: Tensor, labels: StorageLabels, numbering: Numbering) -> "PortableLabel":
        known, pattern = labels[tensor], numbering.pattern(labels.owners(tensor), tensor)
        return cls(pattern, known.coupled, known.lost, known.foreign, known.noise, known.sampled)

    def put(self, tensor: Tensor, labels: StorageLabels, numbering: Numbering) -> None:
        geometry, nbytes = locate(tensor)
        owners = numbering.owners(self.pattern, geometry.shape)
        layout = write(labels[tensor].layout if tensor in labels else FREE, nbytes, geometry, owners)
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
    #: Whether the examples are the tokens of packed rows. The last input then has their documents' bounds.
    by_token: bool = False
