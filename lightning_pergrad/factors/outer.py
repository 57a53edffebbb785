"""The factor of a matrix product: a sum of outer products for each example."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.factors import costs
from lightning_pergrad.factors.devices import HALF, has_wide_products, is_for_compiler, rates, with_triton
from lightning_pergrad.factors.factor import Fusable, add_up, cut, join, row_norms, slices, spans, widen

#: Terms that nearly cancel, as in a finite difference, need twice the digits in a Gram matrix. Up to this many
#: positions they come at no cost worth counting.
_FEW = 8
#: On a GPU the same holds of a product that is over before the next kernel has been launched.
_LITTLE_WORK = 1 << 25
#: A product with fewer rows than this spends its time reading the other side.
_BAND = 256


def has_wide_result(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether products of such matrices come out in at least single precision."""
    return dtype not in HALF or (device.type in ("cuda", "meta") and has_wide_products(device, dtype))


def product(a: Tensor, b: Tensor) -> Tensor:
    """The batched product of two stacks of matrices. Half precision stays so if it can without overflowing."""
    if a.dtype != b.dtype:
        dtype = torch.promote_types(a.dtype, b.dtype)
        a, b = a.to(dtype), b.to(dtype)
    if a.dtype in HALF and has_wide_result(a.dtype, a.device):
        try:
            return torch.ops.aten.bmm.dtype(a, b, torch.float32)  # type: ignore[no-any-return]
        except TypeError:  # Torch's flop counter cannot take the third argument.
            return torch.bmm(a.float(), b.float())
    return torch.bmm(a.float(), b.float()) if a.dtype == torch.float16 else torch.bmm(a, b)


class Outer(Fusable):
    """Example `i`'s gradient is `left[i].mT @ right[i]`.

    `left` is `[B, T, p]` and `right` is `[B, T, d]`, for a `p × d` matrix used at `T` positions. A stack of `G`
    matrices takes `[B, G, T, ·]`. A rule for `x @ weight` returns:

    ```python
    Outer(use.by_example(x), use.by_example(use.grad_output))
    ```
    """

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left, self.right, self.device = left, right, left.device
        self.size, *stack, self.positions, self.height = left.shape
        self.groups, self.width = stack[0] if stack else 1, right.shape[-1]
        self.numel = self.groups * self.height * self.width

    @property
    def blocks(self) -> tuple[int, int, int]:
        """The gradient's shape as a stack of matrices."""
        return self.groups, self.height, self.width

    def transposed(self) -> "Outer":
        """The factor of the transposed matrices."""
        flipped = Outer(self.right, self.left)
        flipped.known, flipped.is_joined = self.known, self.is_joined
        return flipped

    def tensors(self) -> tuple[Tensor, ...]:
        return self.left, self.right

    def sides(self, examples: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Both sides for some examples, as `[n · G, T, ·]`."""
        left, right = cut(self.left, examples), cut(self.right, examples)
        return (left, right) if left.ndim == 3 else (left.flatten(0, 1), right.flatten(0, 1))

    def _over_groups(self, values: Tensor) -> Tensor:
        return values if self.groups == 1 else values.view(-1, self.groups).sum(1)

    def dense(self, examples: slice) -> Tensor:
        left, right = self.sides(examples)
        return widen(product(left.mT, right)).view(-1, self.numel)

    def sizes(self) -> costs.Product:
        count, positions, height, width = map(hint, (self.size * self.groups, self.positions, self.height, self.width))
        return costs.Product(rates(self.device), self.left.itemsize, count, positions, height, width, height + width)

    def kernel_arguments(self) -> tuple[Any, ...] | None:
        left = self.left
        return self.sides() if left.is_cuda and left.dtype in HALF and left.dtype == self.right.dtype else None

    def sq_norms(self) -> Tensor:
        if self.positions == 1:
            return self._over_groups((row_norms(self.left) * row_norms(self.right)).square_().view(-1))
        if self.known is None and (arguments := self.kernel_arguments()):
            norms = with_triton("outer_sq_norms", *arguments)
            if norms is not None:
                return self._over_groups(norms)
        return super().sq_norms()

    def careful_sq_norms(self) -> Tensor | None:
        return None if self.positions == 1 or self.is_doubled() else super().careful_sq_norms()

    def sq_terms(self, alone: bool) -> Tensor:
        return (row_norms(self.left) * row_norms(self.right)).square_().sum()

    def formed(self, summed: torch.dtype | None = None) -> tuple[Tensor, ...]:
        # All examples form one band of rows before the next, so that its sum is finished while it is at hand.
        bands = spans(self.height, self.size * self.groups * self.width, self.device)
        if len(bands) > 1 and bands[0].stop < _BAND:
            bands = slices(self.height, _BAND)
        if len(bands) == 1:
            return super().formed(summed)
        norms, total = [], self.left.new_empty(self.blocks if summed else 0, dtype=summed)
        for band in bands:
            found = Fusable.formed(Outer(self.left[..., band], self.right), summed)
            norms.append(found[0])
            if summed:
                total[:, band] = found[1].view(self.groups, -1, self.width)
        return torch.stack(norms, 1), total

    def is_doubled(self) -> bool:
        if self.left.dtype != torch.float32 or self.device.type == "mps":
            return False
        work = hint(self.size * self.groups * self.positions**2 * (self.height + self.width))
        return hint(self.positions) <= _FEW or (self.device.type == "cuda" and work <= _LITTLE_WORK)

    def by_gram(self, bands: int) -> Tensor:
        """`‖LᵀR‖² = ⟨LLᵀ, RRᵀ⟩`."""
        positions, doubled, pieces = hint(self.positions), self.is_doubled(), []
        looks, diagonals = not doubled and (self.left.is_cpu or is_for_compiler()), list[Tensor]()
        rows = min(math.ceil(positions / bands / 8) * 8, max(8, rates(self.device).chunk // (positions or 1)))
        for examples in spans(self.size, self.groups * positions * min(rows, positions), self.device):
            left, right = self.sides(examples)
            if doubled:
                left, right = left.double(), right.double()
            if is_for_compiler() or rows >= positions:
                terms = widen(product(left, left.mT)).mul_(product(right, right.mT))
                pieces.append(terms.sum((1, 2)))
                diagonals += [terms.diagonal(0, 1, 2).sum(1)] if looks else []
            else:
                pieces.append(add_up(_gram_band(left, right, start, rows) for start in range(0, positions, rows)))
                diagonals += [(row_norms(left) * row_norms(right)).square_().sum(1)] if looks else []
        self.diagonal = self._over_groups(join(diagonals)) if looks else None
        # Rounding can take a sum of signed terms just below zero.
        norms = self._over_groups(join(pieces)).clamp_(min=0)
        return norms.float() if doubled else norms

    def dots(self, vector: Tensor) -> Tensor:
        pieces = []
        for examples in spans(self.size, self.groups * self.positions * self.width, self.device):
            left, right = (widen(side).unflatten(0, (-1, self.groups)) for side in self.sides(examples))
            mapped = torch.einsum("bgtp,gpd->bgtd", left, vector.to(left.dtype).reshape(self.blocks))
            pieces.append((mapped * right).sum((1, 2, 3)))
        return join(pieces)

    def total(self) -> Tensor:
        left, right = (side.unflatten(0, (-1, self.groups)).transpose(0, 1).flatten(1, 2) for side in self.sides())
        return widen(product(left.mT, right)).flatten()

    def gram(self) -> Tensor:
        if self.positions > 1:
            return super().gram()
        left, right = (widen(side).reshape(self.size, self.groups, -1).transpose(0, 1) for side in self.tensors())
        return (product(left, left.mT) * product(right, right.mT)).sum(0)


def _gram_band(left: Tensor, right: Tensor, start: int, rows: int) -> Tensor:
    """The part of `⟨LLᵀ, RRᵀ⟩` from some rows, as far as the diagonal, and from their mirror image."""
    lefts, rights = (product(side[:, start : start + rows], side[:, : start + rows].mT) for side in (left, right))
    terms = widen(lefts).mul_(rights).sum(1)
    return terms.sum(1) + terms[:, :start].sum(1) if start else terms.sum(1)
