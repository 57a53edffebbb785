"""The factor of a tensor that is used several times: a sum, with its cross terms."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_pergrad.factors.base import Factor, join
from lightning_pergrad.factors.conv import Conv
from lightning_pergrad.factors.dense import Dense, RankOne
from lightning_pergrad.factors.outer import Outer
from lightning_pergrad.factors.scattered import Scattered
from lightning_pergrad.factors.views import Placed, Scaled


class Sum(Factor):
    """The sum of factors that do not merge into one form."""

    def __init__(self, terms: Sequence[Factor]) -> None:
        self.terms = terms
        self.size, self.numel, self.device = terms[0].size, terms[0].numel, terms[0].device
        self.lasting = all(term.lasting for term in terms)

    def dense(self, examples: slice) -> Tensor:
        return _add(term.dense(examples) for term in self.terms)

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for term in self.terms for tensor in term.tensors())

    def sq_norms(self) -> Tensor:
        """`‖Σ a‖² = Σ ‖a‖² + 2 Σ ⟨a, b⟩` while every pair has a shortcut, and dense chunks otherwise."""
        crossed = []
        for a, b in itertools.combinations(self.terms, 2):
            if isinstance(a, Placed) and isinstance(b, Placed) and a.avoids(b):
                continue
            if (cross := _inner(a, b)) is None and (cross := _inner(b, a)) is None:
                return super().sq_norms()
            crossed.append(2 * cross)
        return _add(itertools.chain((term.sq_norms() for term in self.terms), crossed)).clamp(min=0)

    def dots(self, vector: Tensor) -> Tensor:
        return _add(term.dots(vector) for term in self.terms)

    def total(self) -> Tensor:
        return _add(term.total() for term in self.terms)


def combine(factors: Sequence[Factor]) -> Factor:
    """Add the factors of one tensor. Those of the same form merge, as if used at more positions."""
    if len(factors) == 1:
        return factors[0]
    alike: dict[Hashable, list[Factor]] = defaultdict(list)
    for factor in factors:
        for term in factor.terms if isinstance(factor, Sum) else [factor]:
            alike[_form(term)].append(term)
    terms = [_merge(group) if len(group) > 1 else group[0] for group in alike.values()]
    return Sum(terms) if len(terms) > 1 else terms[0]


def _form(factor: Factor) -> Hashable:
    match factor:
        case Dense():
            return Dense
        case Outer():
            return Outer, factor.blocks
        case Scattered():
            return Scattered, factor.height
        case Conv():
            return Conv, factor.geometry, factor.inputs.shape[2:], factor.grads.shape[2:]
    return object()


def _merge(group: list[Factor]) -> Factor:
    first, columns = group[0], list(zip(*(factor.tensors() for factor in group), strict=True))
    match first:
        case Outer():
            return Outer(torch.cat(columns[0], 2), torch.cat(columns[1], 2))
        case Scattered():
            return Scattered(torch.cat(columns[0], 1), torch.cat(columns[1], 1), first.height)
        case Conv():
            return Conv(torch.cat(columns[0], 1), torch.cat(columns[1], 1), first.geometry)
    return Dense(_add(iter(columns[0])))


def _inner(a: Factor, b: Factor) -> Tensor | None:
    """Each example's `⟨a, b⟩`, if the two forms have a shortcut in this order."""
    if isinstance(a, RankOne):
        return a.weights * b.dots(a.vector)
    if isinstance(a, Scaled):
        cross = _inner(a.source, b)
        return None if cross is None else cross * a.scale
    if isinstance(a, Scattered) and isinstance(b, Outer) and b.blocks == (1, a.height, a.width):
        return a.inner(b)
    if isinstance(a, Dense):
        return join([(a.dense(examples) * b.dense(examples)).sum(1) for examples in a.chunks()])
    return None


def _add(tensors: Iterator[Tensor]) -> Tensor:
    return sum(tensors, next(tensors))
