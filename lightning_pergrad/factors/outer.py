"""The factor of a matrix product: a sum of outer products for each example."""

import torch
from torch import Tensor

from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.factors.devices import HALF, costs, has_wide_products, is_for_compiler, with_triton
from lightning_pergrad.factors.factor import Fusable, add_up, cut, join, row_norms, row_sq_norms, spans, widen

#: Terms that nearly cancel, as in a finite difference, need twice the digits in a Gram matrix. Up to this many
#: positions they come at no cost worth counting.
_FEW = 8
#: On a CPU, only the blocks of this many rows on and below a Gram matrix's diagonal are computed.
_BLOCK = 64


def product(a: Tensor, b: Tensor) -> Tensor:
    """The batched product of two stacks of matrices. Half precision stays so if it can without overflowing."""
    if a.dtype != b.dtype:
        dtype = torch.promote_types(a.dtype, b.dtype)
        a, b = a.to(dtype), b.to(dtype)
    if a.dtype in HALF and a.is_cuda and has_wide_products(a.device, a.dtype):
        return torch.ops.aten.bmm.dtype(a, b, torch.float32)  # type: ignore[no-any-return]
    return torch.bmm(a.float(), b.float()) if a.dtype == torch.float16 else torch.bmm(a, b)


class Outer(Fusable):
    """Example `i`'s gradient is `left[i].mT @ right[i]`.

    `left` is `[B, T, p]` and `right` is `[B, T, d]`, for a `p × d` matrix used at `T` positions. A stack of `G`
    matrices takes `[B, G, T, ·]`. A rule for `x @ weight` returns:

    ```python
    Outer(use.by_example(x), use.by_example(use.grad_output))
    ```
    """

    #: For a compiler, once Gram matrices have given the norms: what those would be if no terms cancelled.
    diagonal: Tensor | None = None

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
        flipped.known = self.known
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

    def costs(self) -> tuple[int, int]:
        grams = self.groups * self.positions**2 * (self.height + self.width)
        return grams if self.positions > 1 else 0, self.positions * self.numel

    def sq_norms(self) -> Tensor:
        if self.positions > 1 and self.left.dtype in HALF and self.left.dtype == self.right.dtype:
            norms = with_triton("outer_sq_norms", *self.sides())
            if norms is not None:
                return self._over_groups(norms)
        return super().sq_norms()

    def careful_sq_norms(self) -> Tensor | None:
        if self.positions == 1 or self._is_doubled():
            return None
        return self.formed(summed=False)[0] if self.left.is_cuda else super().careful_sq_norms()

    def sq_terms(self, alone: bool) -> Tensor:
        return (row_norms(self.left) * row_norms(self.right)).square_().sum()

    def formed(self, summed: bool) -> tuple[Tensor, ...]:
        total = self.left.new_zeros(self.blocks) if summed else None
        pieces, bands = [], spans(self.height, self.groups * self.width, self.device)
        for examples in self.chunks():
            left, right = self.sides(examples)
            norms = []
            for band in bands:
                block = product(left.mT if band.stop is None else left.mT[:, band], right)
                norms.append(row_sq_norms(block.flatten(1)))
                if total is not None:
                    block = block.view(-1, self.groups, *block.shape[1:])
                    total[:, band] += block[0] if hint(block.shape[0]) == 1 else block.sum(0)
            pieces.append(add_up(norms))
        return (self._over_groups(join(pieces)),) + (() if total is None else (total.flatten(),))

    def _is_doubled(self) -> bool:
        few = hint(self.positions) <= _FEW and not self.forms_gradients()
        return few and self.left.dtype == torch.float32 and self.device.type != "mps"

    def implicit_sq_norms(self) -> Tensor:
        """`‖LᵀR‖² = ⟨LLᵀ, RRᵀ⟩`."""
        if self.positions == 1:
            return self._over_groups((row_norms(self.left) * row_norms(self.right)).square_().view(-1))
        count, doubled = self.positions, self._is_doubled()
        rows = _BLOCK if self.left.is_cpu else max(_BLOCK, costs(self.device).chunk // hint(count))
        pieces = []
        for examples in spans(self.size, self.groups * count * min(rows, hint(count)), self.device):
            left, right = (side.double() if doubled else side for side in self.sides(examples))
            if is_for_compiler() or rows >= count:
                terms = widen(product(left, left.mT)).mul_(product(right, right.mT))
                pieces.append(terms.sum((1, 2)))
                if is_for_compiler() and not doubled:
                    self.diagonal = self._over_groups(terms.diagonal(0, 1, 2).sum(1))
            else:
                pieces.append(add_up(_gram_band(left, right, start, rows) for start in range(0, count, rows)))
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
