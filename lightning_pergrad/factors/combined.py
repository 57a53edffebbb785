"""The factor of a tensor that is used several times: a sum, with its cross terms."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.factors.conv import Conv
from lightning_pergrad.factors.dense import Dense, RankOne, Summed
from lightning_pergrad.factors.factor import Factor, Fusable, add_up
from lightning_pergrad.factors.outer import Outer
from lightning_pergrad.factors.scattered import Scattered
from lightning_pergrad.factors.views import Partitioned, Placed, Scaled


class Sum(Factor):
    """The sum of factors that do not merge into one form."""

    def __init__(self, terms: Sequence[Factor]) -> None:
        self.terms = terms
        self.size, self.numel, self.device = terms[0].size, terms[0].numel, terms[0].device
        self.lasting = all(term.lasting for term in terms)

    def dense(self, examples: slice) -> Tensor:
        return add_up(term.dense(examples) for term in self.terms)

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
        return add_up(itertools.chain((term.sq_norms() for term in self.terms), crossed)).clamp(min=0)

    def dots(self, vector: Tensor) -> Tensor:
        return add_up(term.dots(vector) for term in self.terms)

    def total(self) -> Tensor:
        return add_up(term.total() for term in self.terms)


def combine(factors: Sequence[Factor]) -> Factor:
    """Add the factors of one tensor. Those of the same kind merge, as if used at more positions."""
    if len(factors) == 1:
        return factors[0]
    alike: dict[Hashable, list[Factor]] = defaultdict(list)
    for factor in factors:
        for term in factor.terms if isinstance(factor, Sum) else [factor]:
            if isinstance(term, Scaled) and isinstance(source := term.source, Outer):
                term = Outer(source.left * term.scale, source.right)
            alike[_kind(term)].append(term)
    terms = [_merge(group) if len(group) > 1 else group[0] for group in alike.values()]
    return Sum(terms) if len(terms) > 1 else terms[0]


def _kind(factor: Factor) -> Hashable:
    match factor:
        case Outer():
            return Outer, factor.blocks, factor.left.ndim
        case Dense() | Summed():
            return Dense
        case Scattered():
            return Scattered, factor.height
        case Conv():
            return factor.geometry, factor.inputs.shape[1:], factor.grads.shape[1:]
        case Partitioned():
            return Partitioned
    return object()


def _merge(group: list[Factor]) -> Factor:
    first = group[0]
    if isinstance(first, Partitioned):
        return _merge_partitions([factor for factor in group if isinstance(factor, Partitioned)])
    if isinstance(first, Dense | Summed):
        rows = [factor.dense(slice(None)) for factor in group]
        return Dense(torch.stack(rows).sum(0) if len(rows) > 2 else add_up(rows))
    columns = zip(*(factor.tensors() for factor in group), strict=True)
    if isinstance(first, Conv):
        frames = ([side.unflatten(0, (first.size, -1)) for side in column] for column in columns)
        inputs, grads = (torch.cat(column, 1).flatten(0, 1) for column in frames)
        return _as_joined(Conv(inputs, grads, first.geometry, first.size))
    left, right = (torch.cat(column, -2 if isinstance(first, Outer) else 1) for column in columns)
    return Scattered(left, right, first.height) if isinstance(first, Scattered) else _as_joined(Outer(left, right))


def _as_joined(factor: Fusable) -> Factor:
    factor.is_joined = True
    return factor


def _merge_partitions(group: list[Partitioned]) -> Factor:
    by_members: dict[tuple[int, ...], list[Factor]] = defaultdict(list)
    for factor in group:
        for members, part in zip(factor.members, factor.parts, strict=True):
            by_members[tuple(members.tolist())].append(part)
    if len(set().union(*by_members)) < sum(map(len, by_members)):
        return Sum(group)
    return Partitioned(list(map(combine, by_members.values())), list(map(np.array, by_members)), group[0].size)


def _inner(a: Factor, b: Factor) -> Tensor | None:
    """Each example's `⟨a, b⟩`, if the two forms have a shortcut in this order."""
    if isinstance(a, RankOne):
        return a.weights * b.dots(a.vector)
    if isinstance(a, Scaled):
        cross = _inner(a.source, b)
        return None if cross is None else cross * a.scale
    # With more positions than rows, the table is smaller than the positions' pairs.
    if isinstance(a, Scattered) and isinstance(b, Outer) and b.blocks == (1, a.height, a.width):
        return a.inner(b) if hint(a.positions) < a.height else None
    return a.cross(b)
