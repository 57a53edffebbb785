"""Factors seen through a change that keeps their norms cheap: scaling, permuting, padding with zeros."""

import math
from collections.abc import Sequence

from torch import Tensor

from lightning_pergrad.factors.base import Factor
from lightning_pergrad.factors.outer import Outer


class _View(Factor):
    def __init__(self, source: Factor, numel: int) -> None:
        self.source, self.numel = source, numel
        self.size, self.device, self.lasting = source.size, source.device, source.lasting

    def tensors(self) -> tuple[Tensor, ...]:
        return self.source.tensors()

    def sq_norms(self) -> Tensor:
        return self.source.sq_norms()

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

    def dots(self, vector: Tensor) -> Tensor:
        return self.source.dots(vector) * self.scale

    def gram(self) -> Tensor:
        return self.source.gram() * self.scale**2


class Placed(_View):
    """`source` as the slice `indices` along `dim` of a larger gradient of `shape`, which is zero elsewhere."""

    def __init__(self, source: Factor, shape: Sequence[int], dim: int, indices: range) -> None:
        super().__init__(source, math.prod(shape))
        self.frame = (math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))
        self.window = slice(indices.start, indices.stop, indices.step)

    def avoids(self, other: "Placed") -> bool:
        """Whether the two slices are known to share no element."""
        apart = self.window.stop <= other.window.start or other.window.stop <= self.window.start
        return apart and self.frame == other.frame

    def dense(self, examples: slice) -> Tensor:
        block = self.source.dense(examples)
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

    def dots(self, vector: Tensor) -> Tensor:
        undo = sorted(range(len(self.order)), key=self.order.__getitem__)
        return self.source.dots(vector.reshape([self.shape[dim] for dim in self.order]).permute(undo).flatten())


def permute(source: Factor, shape: Sequence[int], order: Sequence[int]) -> Factor:
    """The factor of `gradient.view(shape).permute(order)`."""
    moved = [dim for dim in order if shape[dim] > 1]
    if moved == sorted(moved):
        return source
    if isinstance(source, Outer) and len(moved) > 1:
        *stack, rows, columns = sorted(moved)
        if moved == [*stack, columns, rows] and (shape[rows], shape[columns]) == source.blocks[1:]:
            return source.transposed()
    return _Permuted(source, shape, order)
