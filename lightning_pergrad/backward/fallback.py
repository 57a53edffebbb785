"""The exact fallback: apply a node's own backward to one example's gradient at a time."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_pergrad.backward.sandbox import run_backward
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.reasons import Cause, Unmeasurable
from lightning_pergrad.factors import Computed, Dense, Factor, RankOne, widen
from lightning_pergrad.factors.factor import add_up, join, row_sq_norms, spans

# Results up to this many elements are kept. Larger ones are recomputed in chunks by whoever reduces them.
_KEPT = 1 << 22
#: Gives a block in which a node's saved tensors may be read any number of times.
Peek = Callable[[Any], contextlib.AbstractContextManager[None]]


class PerExampleFallback:
    """Calls `node` for the gradients of the inputs at `indices`."""

    def __init__(self, node: Any, indices: Sequence[int], peeking: Peek) -> None:
        if "CppNode" in node.name():
            raise Unmeasurable(Cause.UNSAFE_BACKWARD, "its backward is C++ code that may overwrite what it saved")
        self.node, self.outputs, self.peeking = node, torch_internals.output_metadata(node), peeking
        self.indices, self.shapes = indices, [torch_internals.input_shape(node, index) for index in indices]
        self.is_custom = isinstance(node, BackwardCFunction)
        self.vectorise = not self.is_custom

    def once(self, grads: Mapping[int, Tensor]) -> list[Tensor]:
        """Flat input gradients, from the gradients of some outputs in any shape and precision."""
        given = [
            grads[output].reshape(meta.shape).to(meta.dtype) if output in grads else None
            for output, meta in enumerate(self.outputs)
        ]
        with self.peeking(self.node):
            results = self._run_custom(given) if self.is_custom else self.node(*given)
        results = results if isinstance(results, tuple | list) else [results]
        zero = next(iter(grads.values())).new_zeros(())
        return [
            zero.expand(math.prod(shape)) if (grad := results[index]) is None else _flat(grad, shape)
            for index, shape in zip(self.indices, self.shapes, strict=True)
        ]

    def _run_custom(self, given: list[Tensor | None]) -> Any:
        """A node does not tell whether it wants zeros for the gradients that it lacks, as most do, or `None`."""
        try:
            return run_backward(self.node, self._materialised(given))
        except (TypeError, AttributeError):
            if all(grad is not None for grad in given):
                raise
            return run_backward(self.node, given)

    def _materialised(self, given: list[Tensor | None]) -> list[Tensor | None]:
        return [
            torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device) if grad is None else grad
            for grad, meta in zip(given, self.outputs, strict=True)
        ]

    def pull(self, factors: Mapping[int, Factor]) -> list[Factor]:
        """The factors of the inputs, from those of the outputs."""
        first, *others = factors.values()
        if isinstance(first, RankOne) and not others and not self.is_custom:
            return [RankOne(first.weights, vector) for vector in self.once(dict.fromkeys(factors, first.vector))]
        numels = [math.prod(shape) for shape in self.shapes]
        if first.size * sum(numels) <= _KEPT:
            return [Dense(rows) for rows in self._rows(factors, slice(0, first.size))]
        sources = tuple(tensor for factor in factors.values() for tensor in factor.tensors())
        sweep = functools.cache(lambda: self._sweep(factors))

        def computed(k: int) -> Factor:
            def compute(examples: slice) -> Tensor:
                return self._rows(factors, examples)[k]

            return Computed(compute, first.size, numels[k], sources, lasting=False, sweep=lambda: sweep()[k])

        return list(map(computed, range(len(numels))))

    def _blocks(self, factors: Mapping[int, Factor], examples: slice) -> Iterator[list[Tensor]]:
        """The gradients of every input, for a few of `examples` at a time."""
        first = next(iter(factors.values()))
        chosen = range(first.size)[examples]
        cost = sum(factor.numel for factor in factors.values()) + sum(map(math.prod, self.shapes))
        for span in spans(len(chosen), cost, first.device):
            part = slice(chosen[span].start, chosen[span].stop)
            yield self._block({output: factor.dense(part) for output, factor in factors.items()})

    def _rows(self, factors: Mapping[int, Factor], examples: slice) -> list[Tensor]:
        return [join(column) for column in zip(*self._blocks(factors, examples), strict=True)]

    def _sweep(self, factors: Mapping[int, Factor]) -> list[tuple[Tensor, Tensor]]:
        """Every input's squared norms and sum, from one call of the node for each example."""
        norms, totals = [], None
        for blocks in self._blocks(factors, slice(None)):
            norms.append([row_sq_norms(block) for block in blocks])
            sums = [block.sum(0) for block in blocks]
            totals = sums if totals is None else list(map(add_up, zip(totals, sums, strict=True)))
        return list(zip(map(join, zip(*norms, strict=True)), totals or (), strict=True))

    def _block(self, grads: dict[int, Tensor]) -> list[Tensor]:
        count = len(next(iter(grads.values())))
        if self.vectorise and count > 1:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "There is a performance drop")
                    return list(torch.vmap(self.once)(grads))
            except (RuntimeError, UserWarning):
                self.vectorise = False
        rows = [self.once({output: grad[row] for output, grad in grads.items()}) for row in range(count)]
        return [torch.stack(column) for column in zip(*rows, strict=True)]


def _flat(grad: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Sum over broadcast dimensions, as autograd does with every node's result."""
    return widen(grad.to_dense() if grad.is_sparse else grad).sum_to_size(shape).reshape(-1)
