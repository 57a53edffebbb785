"""Factors with no structure to exploit beyond their size."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.factors.devices import with_triton
from lightning_pergrad.factors.factor import Factor, cut, join, row_sq_norms, spans, squared_norm, wide_dtype, widen


class Dense(Factor):
    """The gradients themselves, `[B, ...]`."""

    def __init__(self, gradients: Tensor) -> None:
        self.size, self.device = gradients.shape[0], gradients.device
        self.numel = gradients.numel() // self.size
        self.rows = gradients if gradients.ndim == 2 else gradients.reshape(self.size, self.numel)

    def dense(self, examples: slice) -> Tensor:
        return widen(cut(self.rows, examples))

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.rows,)

    def sq_norms(self) -> Tensor:
        return row_sq_norms(self.rows)

    def gram(self) -> Tensor:
        return (rows := widen(self.rows)) @ rows.T


class Summed(Factor):
    """The gradients of a bias or a scale: `grads · (inputs − mean) · rstd`, summed over `dims`.

    The terms are `grads`, `inputs`, `rstd` and `mean`, or the first few of them. All have the examples first.
    """

    def __init__(self, dims: tuple[int, ...], *terms: Tensor) -> None:
        self.dims, self.terms = dims, terms
        self.size, self.device = terms[0].shape[0], terms[0].device

    @functools.cached_property
    def numel(self) -> int:  # type: ignore[override]
        return math.prod([size for dim, size in enumerate(self.terms[0].shape) if dim and dim not in self.dims])

    def dense(self, examples: slice) -> Tensor:
        grads, *others = self.terms if examples.stop is None else [term[examples] for term in self.terms]
        if not others:
            return self._sum(grads)
        if self.dims and (sums := with_triton("summed_products", grads, self.dims, *others)) is not None:
            return sums  # type: ignore[no-any-return]
        parts = spans(grads.shape[0], math.prod(grads.shape[1:]), self.device)
        if len(parts) == 1:
            return self._sum(grads, *others)
        return join([self._sum(grads[part], *[term[part] for term in others]) for part in parts])

    def sq_norms(self) -> Tensor:
        return row_sq_norms(self.dense(slice(None)))

    def condensed(self) -> Tensor | None:
        return self.dense(slice(None)) if self.dims else None

    def sq_terms(self, alone: bool) -> Tensor:
        return squared_norm(self.terms[0]) if len(self.terms) == 1 else super().sq_terms(alone)

    def _sum(self, grads: Tensor, inputs: Any = None, rstd: Any = None, mean: Any = None) -> Tensor:
        # A scale that is the same for all terms of a sum, as batch norm's is, costs less after it.
        is_late = mean is not None and all(rstd.shape[dim] == 1 for dim in self.dims)
        if mean is not None:
            centred = torch.sub(inputs, widen(mean))
            grads = (centred if is_late else centred.mul_(rstd)).mul_(grads)
        elif inputs is not None:
            grads = grads * inputs if rstd is None else (inputs * rstd).mul_(grads)
        sums = grads.sum(self.dims, keepdim=is_late, dtype=wide_dtype(grads)) if self.dims else widen(grads)
        if is_late:
            sums = sums.mul_(rstd)
        return sums if sums.ndim == 2 else sums.reshape(sums.shape[0], -1)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.terms


class RankOne(Factor):
    """Multiples of one vector, as a loss term that is the same for every example gives."""

    def __init__(self, weights: Tensor, vector: Tensor) -> None:
        self.vector = widen(vector.reshape(-1))
        self.weights = weights.to(self.vector)
        self.size, self.numel, self.device = weights.shape[0], vector.numel(), vector.device

    def dense(self, examples: slice) -> Tensor:
        return torch.outer(self.weights[examples], self.vector)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.weights, self.vector

    def sq_norms(self) -> Tensor:
        return self.weights.square() * squared_norm(self.vector)

    def dots(self, vector: Tensor) -> Tensor:
        return self.weights * (self.vector @ vector.to(self.vector.dtype))

    def total(self) -> Tensor:
        return self.weights.sum() * self.vector


class Computed(Factor):
    """Gradients that `compute` forms on demand from `sources`, a few examples at a time.

    Args:
        sweep: Gives the squared norms and the sum at once, where that is cheaper than asking `compute` for each.
    """

    def __init__(
        self,
        compute: Callable[[slice], Tensor],
        size: int,
        numel: int,
        sources: tuple[Tensor, ...],
        lasting: bool = True,
        sweep: Callable[[], tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        self.compute, self.sources, self.sweep = compute, sources, sweep
        self.size, self.numel, self.device, self.lasting = size, numel, sources[0].device, lasting

    def dense(self, examples: slice) -> Tensor:
        block = self.compute(examples)
        return widen(block.reshape(block.shape[0], self.numel))

    def tensors(self) -> tuple[Tensor, ...]:
        return self.sources

    def sq_norms(self) -> Tensor:
        return self.sweep()[0] if self.sweep else super().sq_norms()

    def total(self) -> Tensor:
        return self.sweep()[1] if self.sweep else super().total()
