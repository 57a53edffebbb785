"""The exact fallback: apply a node's own backward to one example's gradient at a time."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_pergrad.engine.plan import Edge
from lightning_pergrad.engine.sandbox import run_backward
from lightning_pergrad.engine.saved import Unmeasurable, peeking
from lightning_pergrad.factors import Computed, Dense, Factor, RankOne, widen
from lightning_pergrad.factors.base import join, spans

# Results up to this many elements are kept. Larger ones are recomputed in chunks by whoever reduces them.
_KEPT = 1 << 22


def is_custom(node: Any) -> bool:
    """Whether the node runs a user's Python code."""
    return isinstance(node, BackwardCFunction)


class Replay:
    """Calls `node` for the gradients of some of its inputs."""

    def __init__(self, node: Any, edges: Sequence[Edge]) -> None:
        if "CppNode" in node.name():
            raise Unmeasurable("its backward is C++ code from outside PyTorch, which may overwrite what it saved")
        self.node, self.outputs = node, node._input_metadata
        self.indices, self.shapes = [edge.index for edge in edges], [edge.shape for edge in edges]
        self.vectorise = not is_custom(node)

    def once(self, grads: Mapping[int, Tensor]) -> list[Tensor]:
        """Flat input gradients, from the gradients of some outputs in any shape and precision."""
        given = [
            grads[output].reshape(meta.shape).to(meta.dtype) if output in grads else None
            for output, meta in enumerate(self.outputs)
        ]
        with peeking(self.node):
            results = run_backward(self.node, self._materialised(given)) if is_custom(self.node) else self.node(*given)
        results = results if isinstance(results, tuple | list) else [results]
        zero = next(iter(grads.values())).new_zeros(())
        return [
            zero.expand(math.prod(shape)) if (grad := results[index]) is None else _flat(grad, shape)
            for index, shape in zip(self.indices, self.shapes, strict=True)
        ]

    def _materialised(self, given: list[Tensor | None]) -> list[Tensor | None]:
        return [
            torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device) if grad is None else grad
            for grad, meta in zip(given, self.outputs, strict=True)
        ]

    def pull(self, factors: Mapping[int, Factor]) -> list[Factor]:
        """The factors of the inputs, from those of the outputs."""
        first, *others = factors.values()
        if isinstance(first, RankOne) and not others and not is_custom(self.node):
            return [RankOne(first.weights, vector) for vector in self.once(dict.fromkeys(factors, first.vector))]
        numels = [math.prod(shape) for shape in self.shapes]
        if first.size * sum(numels) <= _KEPT:
            pulled: list[Factor] = [Dense(rows) for rows in self._rows(factors, slice(0, first.size))]
        else:
            sources = tuple(tensor for factor in factors.values() for tensor in factor.tensors())
            pulled = [
                Computed(lambda examples, k=k: self._rows(factors, examples)[k], first.size, numel, sources, False)  # type: ignore[misc]
                for k, numel in enumerate(numels)
            ]
        if is_custom(self.node):
            self._check_linear(factors, pulled)
        return pulled

    def _rows(self, factors: Mapping[int, Factor], examples: slice) -> list[Tensor]:
        first = next(iter(factors.values()))
        chosen = range(first.size)[examples]
        cost = sum(factor.numel for factor in factors.values()) + sum(map(math.prod, self.shapes))
        blocks = []
        for span in spans(len(chosen), cost, first.device):
            part = slice(chosen.start + span.start, chosen.start + span.stop)
            blocks.append(self._block({output: factor.dense(part) for output, factor in factors.items()}))
        return [join(list(column)) for column in zip(*blocks, strict=True)]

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

    def _check_linear(self, factors: Mapping[int, Factor], pulled: list[Factor]) -> None:
        """A backward that clips its input or adds noise to it has no shares: they would not sum to its result."""
        tolerance = max(torch.finfo(self.outputs[output].dtype).eps for output in factors) ** 0.5
        wholes = self.once({output: factor.total() for output, factor in factors.items()})
        for whole, factor in zip(wholes, pulled, strict=True):
            total, scale = torch.zeros_like(whole), 0.0
            for block in map(factor.dense, factor.chunks()):
                total, scale = total + block.sum(0), scale + float(block.norm(dim=1).sum())
            if (total - whole).norm() > tolerance * scale:
                raise Unmeasurable("its backward is not linear in the gradient that it is given")


def _flat(grad: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Sum over broadcast dimensions, as autograd does with every node's result."""
    return widen(grad.to_dense() if grad.is_sparse else grad).sum_to_size(shape).reshape(-1)
