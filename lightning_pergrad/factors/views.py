"""Factors seen through a change that keeps their norms cheap: scaling, permuting, padding, regrouping."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.factors.devices import index_of, is_for_compiler, on_device
from lightning_pergrad.factors.factor import Factor, add_up
from lightning_pergrad.factors.outer import Outer


class _View(Factor):
    def __init__(self, source: Factor, numel: int) -> None:
        self.source, self.numel = source, numel
        self.size, self.device, self.lasting = source.size, source.device, source.lasting

    def tensors(self) -> tuple[Tensor, ...]:
        return self.source.tensors()

    def sq_norms(self) -> Tensor:
        return self.source.sq_norms()

    def careful_sq_norms(self) -> Tensor | None:
        return self.source.careful_sq_norms()

    def gram(self) -> Tensor:
        return self.source.gram()


class Scaled(_View):
    """`source` times a number."""

    def __init__(self, source: Factor, scale: Tensor | float) -> None:
        super().__init__(source, source.numel)
        self.scale = scale

    def dense(self, examples: slice) -> Tensor:
        return self.source.dense(examples) * self.scale

    def sq_norms(self) -> Tensor:
        return self.source.sq_norms() * self.scale**2

    def careful_sq_norms(self) -> Tensor | None:
        norms = self.source.careful_sq_norms()
        return None if norms is None else norms * self.scale**2

    def dots(self, vector: Tensor) -> Tensor:
        return self.source.dots(vector) * self.scale

    def total(self) -> Tensor:
        return self.source.total() * self.scale

    def gram(self) -> Tensor:
        return self.source.gram() * self.scale**2


class Placed(_View):
    """`source` as the slice `window` along `dim` of a larger gradient of `shape`, which is zero elsewhere."""

    def __init__(self, source: Factor, shape: Sequence[int], dim: int, window: slice) -> None:
        super().__init__(source, math.prod(shape))
        self.frame = (math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))
        self.window = window

    def avoids(self, other: "Placed") -> bool:
        """Whether the two slices are known to share no element."""
        apart = self.window.stop <= other.window.start or other.window.stop <= self.window.start
        return apart and self.frame == other.frame

    def dense(self, examples: slice) -> Tensor:
        return self._padded(self.source.dense(examples))

    def total(self) -> Tensor:
        return self._padded(self.source.total()[None])[0]

    def _padded(self, block: Tensor) -> Tensor:
        whole = block.new_zeros(len(block), *self.frame)
        window = whole[:, :, self.window]
        window.copy_(block.reshape(window.shape))
        return whole.flatten(1)

    def dots(self, vector: Tensor) -> Tensor:
        return self.source.dots(vector.reshape(self.frame)[:, self.window].flatten())


class _Permuted(_View):
    def __init__(self, source: Factor, shape: Sequence[int], order: Sequence[int]) -> None:
        super().__init__(source, source.numel)
        self.shape, self.order = shape, order

    def dense(self, examples: slice) -> Tensor:
        block = self.source.dense(examples).reshape(-1, *self.shape)
        return block.permute(0, *(dim + 1 for dim in self.order)).flatten(1)

    def total(self) -> Tensor:
        return self.source.total().view(self.shape).permute(*self.order).flatten()

    def dots(self, vector: Tensor) -> Tensor:
        undo = sorted(range(len(self.order)), key=self.order.__getitem__)
        return self.source.dots(vector.reshape([self.shape[dim] for dim in self.order]).permute(undo).flatten())


class Partitioned(Factor):
    """Examples in sets that each have a factor of their own, so that short ones are not padded to the longest.

    `members[k]` has the examples of `parts[k]`, in rising order. The gradient of an example in no set is zero.
    """

    def __init__(self, parts: Sequence[Factor], members: Sequence[np.ndarray], size: int) -> None:
        self.parts, self.members, self.size = parts, members, size
        self.numel, self.device, self.lasting = parts[0].numel, parts[0].device, all(part.lasting for part in parts)

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for part in self.parts for tensor in part.tensors())

    def _in_order(self, pieces: list[Tensor], places: Sequence[np.ndarray], count: int) -> Tensor:
        values, order = torch.cat(pieces), np.concatenate(places)
        index = on_device(order, self.device) if is_for_compiler() else index_of(tuple(order.tolist()), self.device)
        return values.new_zeros(count, *values.shape[1:]).index_copy_(0, index, values)

    def dense(self, examples: slice) -> Tensor:
        start, stop, _ = examples.indices(self.size)
        ranges = [slice(*np.searchsorted(members, [start, stop]).tolist()) for members in self.members]
        # One row of the first part gives the dtype, even if none of these examples is in any set.
        pieces = [self.parts[0].dense(slice(0, 1))[:0]]
        pieces += [part.dense(own) for part, own in zip(self.parts, ranges, strict=True) if own.start < own.stop]
        places = [members[own] - start for members, own in zip(self.members, ranges, strict=True)]
        return self._in_order(pieces, places, stop - start)

    def by_example(self, pieces: list[Tensor]) -> Tensor:
        """From a result of each part, one with a row for each example."""
        return self._in_order(pieces, self.members, self.size)

    def sq_norms(self) -> Tensor:
        return self.by_example([part.sq_norms() for part in self.parts])

    def careful_sq_norms(self) -> Tensor | None:
        found = ((part, part.careful_sq_norms()) for part in self.parts)
        return self.by_example([part.sq_norms() if x is None else x for part, x in found])

    def total(self) -> Tensor:
        return add_up(part.total() for part in self.parts)


class Folded(_View):
    """Each run of `count` examples of `source` is one example, whose gradient is the stack of theirs."""

    def __init__(self, source: Factor, count: int) -> None:
        super().__init__(source, source.numel * count)
        self.size, self.count = source.size // count, count

    def dense(self, examples: slice) -> Tensor:
        start, stop, _ = examples.indices(self.size)
        return self.source.dense(slice(start * self.count, stop * self.count)).view(-1, self.numel)

    def sq_norms(self) -> Tensor:
        return self.source.sq_norms().view(-1, self.count).sum(1)

    def careful_sq_norms(self) -> Tensor | None:
        return None

    gram = Factor.gram


def permute(source: Factor, shape: Sequence[int], order: Sequence[int]) -> Factor:
    """The factor of `gradient.view(shape).permute(order)`."""
    moved = [dim for dim in order if shape[dim] > 1]
    if moved == sorted(moved):
        return source
    if isinstance(source, Partitioned):
        return Partitioned([permute(part, shape, order) for part in source.parts], source.members, source.size)
    if isinstance(source, Outer) and len(moved) > 1:
        *stack, rows, columns = sorted(moved)
        if moved == [*stack, columns, rows] and (shape[rows], shape[columns]) == source.blocks[1:]:
            return source.transposed()
    return _Permuted(source, shape, order)
