"""Reading from the top of a loss's graph how it pools the examples, to notice a `reduction` that does not fit."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_pergrad.backward.options import Reduction
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.library_internals import node_saved

#: As torch numbers the reductions of its losses.
_MEAN, _SUM = 1, 2
_POOLING = {"Mean": _MEAN, "Sum": _SUM}
#: Nodes whose inputs count as they are. A sign does not matter here.
_PASSING = ("Add", "Sub", "Neg", "ToCopy", "Clone", "View", "UnsafeView", "Squeeze", "Unsqueeze", "Alias")
_SUMMED = (
    "the loss is a sum over its {size} examples, but reduction is 'mean', so the norms are {size} times too large. "
    "Pass reduction='sum'."
)
_STEP_MEAN = (
    "the loss is a sum that was divided by the count of the whole step, but reduction is 'mean', so the norms "
    "shrink as more micro-batches are accumulated. Pass reduction='step_mean'."
)
Number = Tensor | float


class PooledTerm(NamedTuple):
    """A sum or a mean that the loss adds up. Its numbers may be on the device."""

    is_sum: bool
    #: The shape of what is pooled, and how many of those elements count.
    shape: tuple[int, ...]
    elements: Number
    #: Whether the elements were multiplied or averaged before, so that their sum may be a mean.
    weighted: bool
    #: The constants that it is multiplied by, each with its power.
    factors: tuple[tuple[Number, int], ...]

    def coefficient(self) -> float:
        """This waits for the device."""
        return math.prod(abs(float(value)) ** power if float(value) else 0.0 for value, power in self.factors)


def terms_of(loss: Tensor) -> list[PooledTerm]:
    """Those that can be read. It takes a few nodes, and never waits."""
    with torch_internals.without_function_modes():
        return list(_terms((loss.grad_fn, loss.output_nr), (), set())) if loss.numel() == 1 else []


def undivided(terms: Sequence[PooledTerm]) -> Reduction | None:
    """The reduction of a loss that is all means, or all plain sums, and that was divided by nothing since."""
    if not terms or any(power < 0 for term in terms for _, power in term.factors):
        return None
    if not any(term.is_sum for term in terms):
        return "mean"
    return "sum" if all(term.is_sum and not (term.weighted or term.factors) for term in terms) else None


def is_quotient(loss: Tensor, dividend: Tensor) -> bool:
    """Whether `loss` is `dividend` over a constant."""
    with torch_internals.without_function_modes():
        node: Any = loss.grad_fn
        return _kind(node) == "Div" and [source for source, _ in node.next_functions if source] == [dividend.grad_fn]


class Watched(NamedTuple):
    """One micro-batch's loss, and what the loop had multiplied it by."""

    terms: list[PooledTerm]
    size: int
    factor: float


def misfit(step: Sequence[Watched]) -> str | None:
    """What speaks against `reduction="mean"` for the micro-batches of one step. This waits for the device."""
    by_element = by_example = 0.0
    for terms, size, factor in step:
        if not all(term.is_sum for term in terms) or not factor:
            return None
        own = [term for term in terms if any(length % size == 0 for length in term.shape)]
        for term in own:
            coefficient = term.coefficient() / factor
            if not term.weighted and coefficient > max(0.49, 1.5 / size) and size > 1:
                return _SUMMED.format(size=size)
            if len(own) == 1 and not _is_one(whole := coefficient * float(term.elements)):
                by_element, by_example = by_element + whole, by_example + coefficient * size
    return _STEP_MEAN if len(step) > 1 and (_is_one(by_element) or _is_one(by_example)) else None


def _is_one(value: float) -> bool:
    return abs(value - 1) < 1e-4


def _kind(node: Any) -> str:
    return "" if node is None else str(node.name()).partition("Backward")[0]


def _terms(edge: tuple[Any, int], factors: tuple[tuple[Number, int], ...], seen: set[Any]) -> Iterator[PooledTerm]:
    node, output = edge
    if node is not None and (index := torch_internals.behind_ddp_sink(node, output)) is not None:
        node, output = node.next_functions[index]
    if node is None or node in seen or len(seen) > 200:
        return
    seen.add(node)
    kind, sources = _kind(node), [source for source, _ in node.next_functions]
    if kind in _PASSING:
        for below in node.next_functions:
            yield from _terms(below, factors, seen)
    elif kind in ("Mul", "Div"):
        # Which operand is the term, where the other is a constant.
        side = 0 if sources[1:] in ([], [None]) else 1 if kind == "Mul" and sources[0] is None else None
        if side is not None and (constant := node_saved(node, ("other", "self")[side])) is not None:
            yield from _terms(node.next_functions[side], (*factors, (constant, 1 if kind == "Mul" else -1)), seen)
    elif (how := _POOLING.get(kind) or node_saved(node, "reduction")) and sources[0] is not None:
        shape = torch_internals.input_shape(node, 0)
        elements = node_saved(node, "total_weight") if kind.startswith("NllLoss") else None
        weighted = kind == "Sum" and _is_weighted(sources[0])
        yield PooledTerm(how == _SUM, shape, math.prod(shape) if elements is None else elements, weighted, factors)


def _is_weighted(node: Any) -> bool:
    while _kind(node) in (*_PASSING, "Sum"):
        node = node.next_functions[0][0]
    return _kind(node) in ("Mul", "Div", "Mean")
