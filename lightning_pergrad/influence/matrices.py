"""One parameter's gradients as matrices, and the algebra that influence needs of them.

The engine has many kinds of factor. Here they become two: `OuterSums` while that is the smaller form, and `Formed`
otherwise. Each operation gives the same result in either.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.factors import Factor, Outer, Partitioned, Scaled, Scattered, Sum, widen
from lightning_pergrad.factors.factor import add_up, join, row_sq_norms, slices

#: The number of elements in a temporary tensor, unless one example needs more.
_TEMPORARY = 1 << 24
#: Maps vectors, which are along the last dimension.
SideMap = Callable[[Tensor], Tensor]


class MatrixShape(NamedTuple):
    """A parameter as a matrix, and for each side whether its curvature is a whole matrix or only a diagonal."""

    height: int
    width: int
    whole_left: bool = False
    whole_right: bool = False

    @classmethod
    def of(cls, shape: Sequence[int]) -> "MatrixShape":
        """The first dimension against all others. A vector is one row."""
        sizes = [size for size in shape if size != 1]
        return cls(sizes[0], math.prod(sizes[1:])) if len(sizes) > 1 else cls(1, math.prod(sizes))

    @property
    def numel(self) -> int:
        return self.height * self.width


class OuterTerm(NamedTuple):
    """Example `i`'s matrix is `left[i].mT @ right[i]`. For a lookup, `left` is `[B, T]` and has the rows' numbers."""

    left: Tensor
    right: Tensor

    @property
    def is_lookup(self) -> bool:
        return self.left.ndim == 2

    @property
    def positions(self) -> int:
        return self.right.shape[1]

    def take(self, examples: slice | list[int]) -> "OuterTerm":
        return OuterTerm(self.left[examples], self.right[examples])

    def as_one_example(self) -> "OuterTerm":
        return OuterTerm(self.left.flatten(0, 1)[None], self.right.flatten(0, 1)[None])

    def left_products(self, other: "OuterTerm") -> Tensor:
        """The dot products of each example's positions with its positions in `other`, `[B, T, T']`."""
        if self.is_lookup and other.is_lookup:
            return (self.left[:, :, None] == other.left[:, None]).to(self.right.dtype)
        if self.is_lookup:
            return other.left.gather(2, self.left[:, None].expand(-1, other.positions, -1)).mT
        return other.left_products(self).mT if other.is_lookup else self.left @ other.left.mT

    def products(self, other: "OuterTerm") -> Tensor:
        """The same for the positions' whole outer products."""
        return (self.right @ other.right.mT).mul_(self.left_products(other))


@dataclass(frozen=True)
class Formed:
    """The matrices themselves, `[B, p, d]`."""

    values: Tensor

    def __len__(self) -> int:
        return len(self.values)

    def tensors(self) -> list[Tensor]:
        return [self.values]

    def formed(self, examples: slice) -> Tensor:
        return self.values[examples]

    def sq_norms(self) -> Tensor:
        return row_sq_norms(self.values.flatten(1))

    def mapped(self, left: SideMap, right: SideMap) -> "Formed":
        return Formed(left(right(self.values).mT).mT.contiguous())

    def add_moments(self, left: Tensor, right: Tensor) -> None:
        """Add each `G Gᵀ` to `left` and each `Gᵀ G` to `right`, or their diagonals if these are vectors."""
        _add_products(left, self.values.mT, self.values.mT)
        _add_products(right, self.values, self.values)


@dataclass(frozen=True)
class OuterSums:
    """Each matrix is the sum of its `terms`, as a tied embedding's is of a lookup and a product."""

    terms: Sequence[OuterTerm]
    shape: MatrixShape

    def __len__(self) -> int:
        return len(self.terms[0].right)

    @property
    def positions(self) -> int:
        return sum(term.positions for term in self.terms)

    def tensors(self) -> list[Tensor]:
        return list(itertools.chain(*self.terms))

    def formed(self, examples: slice) -> Tensor:
        return add_up(self._formed(term.take(examples)) for term in self.terms)

    def _formed(self, term: OuterTerm) -> Tensor:
        if term.is_lookup:
            tables = Scattered(term.left, term.right, self.shape.height).dense(slice(None))
            return tables.view(len(tables), self.shape.height, -1)
        return term.left.mT @ term.right

    def sq_norms(self) -> Tensor:
        return add_up(a.products(b).sum((1, 2)) for a in self.terms for b in self.terms).clamp(min=0)

    def mapped(self, left: SideMap, right: SideMap) -> "OuterSums":
        """Lookups are kept only where the left side's map is diagonal, so it scales their values."""
        terms = []
        for term in self.terms:
            if term.is_lookup:
                diagonal = left(term.right.new_ones(self.shape.height))
                terms.append(OuterTerm(term.left.clone(), right(term.right) * diagonal[term.left, None]))
            else:
                terms.append(OuterTerm(left(term.left), right(term.right)))
        return OuterSums(terms, self.shape)

    def add_moments(self, left: Tensor, right: Tensor) -> None:
        """As `Formed.add_moments`. With `G = LᵀR`, `G Gᵀ` is `Lᵀ (R Rᵀ) L`."""
        for a in self.terms:
            _add_products(right, a.right, add_up(a.left_products(b) @ b.right for b in self.terms))
        for a, b in itertools.product(self.terms, repeat=2):
            if a.is_lookup or b.is_lookup:
                lookup, other = (a, b) if a.is_lookup else (b, a)
                left.index_add_(0, lookup.left.flatten(), lookup.products(other).sum(2).flatten())
            else:
                _add_products(left, a.left, (a.right @ b.right.mT) @ b.left)


Matrices = Formed | OuterSums


def _add_products(moment: Tensor, first: Tensor, second: Tensor) -> None:
    first, second = first.flatten(0, 1), second.flatten(0, 1)
    if moment.ndim == 2:
        moment.addmm_(first.T, second)
    else:
        moment += (first * second).sum(0)


def terms_of(factor: Factor, shape: MatrixShape) -> list[OuterTerm]:
    """`factor` as outer products at its positions, or nothing if it has no such form."""
    if isinstance(factor, Outer) and factor.blocks == (1, shape.height, shape.width):
        return [OuterTerm(*factor.sides())]
    if isinstance(factor, Scattered) and (factor.height, factor.width) == shape[:2]:
        return [OuterTerm(factor.rows, factor.values)]
    if isinstance(factor, Scaled):
        return [OuterTerm(left, right * factor.scale) for left, right in terms_of(factor.source, shape)]
    if isinstance(factor, Sum):
        each = [terms_of(term, shape) for term in factor.terms]
        return list(itertools.chain(*each)) if all(each) else []
    if isinstance(factor, Partitioned):
        each = [terms_of(part, shape) for part in factor.parts]
        if all(len(terms) == 1 and terms[0].is_lookup == each[0][0].is_lookup for terms in each):
            return [_padded([terms[0] for terms in each], factor)]
    return []


def _padded(parts: list[OuterTerm], factor: Partitioned) -> OuterTerm:
    longest = max(part.positions for part in parts)
    whole = OuterTerm(*(side.new_zeros(factor.size, longest, *side.shape[2:]) for side in parts[0]))
    for part, members in zip(parts, factor.members, strict=True):
        for side, own in zip(whole, part, strict=True):
            side[members.tolist(), : part.positions] = own
    return whole


def scaled(term: OuterTerm, scales: Tensor) -> OuterTerm:
    """In at least single precision, with each example times its scale. A scale of 0 removes even a NaN."""
    left = term.left if term.is_lookup else widen(term.left).nan_to_num(0, 0, 0)
    return OuterTerm(left, widen(term.right).nan_to_num(0, 0, 0).mul_(scales[:, None, None]))


def pieces(factor: Factor, shape: MatrixShape, scales: Tensor, rows: range) -> Iterator[tuple[slice, Matrices]]:
    """The examples in `rows`, each times its scale, a few at a time."""
    terms, scales = terms_of(factor, shape), scales.to(factor.device)
    positions = sum(term.positions for term in terms)
    numel = sum(term.positions * shape.width for term in terms)
    numel += sum(term.positions * shape.height for term in terms if shape.whole_left or not term.is_lookup)
    is_smaller = 0 < numel < shape.numel
    each = numel + positions**2 if is_smaller else shape.numel + numel
    step = max(1, _TEMPORARY // each)
    for start in rows[::step]:
        at = slice(start, min(start + step, rows.stop))
        if is_smaller:
            yield at, OuterSums([_for_side(scaled(term.take(at), scales[at]), shape) for term in terms], shape)
        elif terms:
            yield (
                at,
                Formed(OuterSums([scaled(term.take(at), scales[at]) for term in terms], shape).formed(slice(None))),
            )
        else:
            values = _dense(factor, at).nan_to_num(0, 0, 0).mul_(scales[at, None])
            yield at, Formed(values.reshape(-1, shape.height, shape.width))


def _dense(factor: Factor, at: slice) -> Tensor:
    """In the factor's own chunks, which allow for what forming takes besides the result."""
    step = factor.chunks()[0].stop or factor.size
    return join([factor.dense(slice(start, min(start + step, at.stop))) for start in range(at.start, at.stop, step)])


def _for_side(term: OuterTerm, shape: MatrixShape) -> OuterTerm:
    if term.is_lookup and shape.whole_left:
        return OuterTerm(F.one_hot(term.left, shape.height).to(term.right.dtype), term.right)
    return term


def dots(queries: Matrices, samples: Matrices, shape: MatrixShape) -> Tensor:
    """The dot product of each query's matrix with each sample's, `[Q, B]`."""
    at_once = max(1, _TEMPORARY // shape.numel)
    if isinstance(queries, OuterSums) and isinstance(samples, OuterSums):
        by_positions = queries.positions * samples.positions * (shape.height + shape.width)
        formations = samples.positions / len(queries) + queries.positions / min(len(samples), at_once)
        if by_positions < (1 + formations) * shape.numel or any(term.is_lookup for term in samples.terms):
            return add_up(dots_by_position(queries, term).sum(2) for term in samples.terms)
    columns = []
    for own in slices(len(samples), at_once):
        flat = samples.formed(own).flatten(1)
        columns.append(join([queries.formed(some).flatten(1) @ flat.T for some in slices(len(queries), at_once)]))
    return torch.cat(columns, 1)


def dots_by_position(queries: Matrices, samples: OuterTerm) -> Tensor:
    """What each position of the samples adds to those dot products, `[Q, B, T]`."""
    if isinstance(queries, Formed):
        mapped = (matrix[samples.left] if samples.is_lookup else samples.left @ matrix for matrix in queries.values)
        return torch.stack([(rows * samples.right).sum(2) for rows in mapped])
    flat, shape, parts = samples.as_one_example(), samples.right.shape[:2], []
    for some in slices(len(queries), _TEMPORARY // (queries.positions * flat.positions)):
        own = [term.take(some) for term in queries.terms]
        products = (term.as_one_example().products(flat).reshape(-1, term.positions, *shape) for term in own)
        parts.append(add_up(each.sum(1) for each in products))
    return join(parts)


def one_of(matrices: Matrices, example: int) -> Matrices:
    at = slice(example, example + 1)
    if isinstance(matrices, Formed):
        return Formed(matrices.values[at])
    return OuterSums([term.take(at) for term in matrices.terms], matrices.shape)
