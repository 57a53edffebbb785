"""Factors with no structure to exploit beyond their size."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_pergrad.factors.base import Factor, row_sq_norms, squared_norm, widen


class Dense(Factor):
    """The gradients themselves, `[B, ...]`: right for biases and other small tensors."""

    def __init__(self, gradients: Tensor) -> None:
        size = gradients.shape[0]
        self.rows = widen(gradients if gradients.ndim == 2 else gradients.reshape(size, gradients.numel() // size))
        self.size, self.numel = self.rows.shape
        self.device = gradients.device

    def dense(self, examples: slice) -> Tensor:
        return self.rows[examples]

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.rows,)

    def sq_norms(self) -> Tensor:
        return row_sq_norms(self.rows)

    def gram(self) -> Tensor:
        return self.rows @ self.rows.T


class RankOne(Factor):
    """Multiples of one vector, as a loss term that is the same for every example gives."""

    def __init__(self, weights: Tensor, vector: Tensor) -> None:
        self.vector = widen(vector.reshape(-1))
        self.weights = weights.to(self.vector)
        self.size, self.numel, self.device = len(weights), vector.numel(), vector.device

    def dense(self, examples: slice) -> Tensor:
        return torch.outer(self.weights[examples], self.vector)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.weights, self.vector

    def sq_norms(self) -> Tensor:
        return self.weights.square() * squared_norm(self.vector)

    def dots(self, vector: Tensor) -> Tensor:
        return self.weights * (self.vector @ vector.to(self.vector.dtype))


class Computed(Factor):
    """Gradients that `compute` forms on demand from `sources`, a few examples at a time."""

    def __init__(
        self,
        compute: Callable[[slice], Tensor],
        size: int,
        numel: int,
        sources: tuple[Tensor, ...],
        lasting: bool = True,
    ) -> None:
        self.compute, self.sources = compute, sources
        self.size, self.numel, self.device, self.lasting = size, numel, sources[0].device, lasting

    def dense(self, examples: slice) -> Tensor:
        block = self.compute(examples)
        return widen(block.reshape(len(block), self.numel))

    def tensors(self) -> tuple[Tensor, ...]:
        return self.sources
