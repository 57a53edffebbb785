"""The factor of a matrix product: a sum of outer products for each example."""

import functools

import torch
from torch import Tensor

from lightning_pergrad.factors.base import Fusable, join, row_norms, spans, widen
from lightning_pergrad.factors.race import faster


def product(a: Tensor, b: Tensor) -> Tensor:
    """The batched product `a @ b`, accumulated and returned in at least single precision."""
    if a.dtype == b.dtype and a.dtype.itemsize == 2 and a.is_cuda and hasattr(torch.ops.aten.bmm, "dtype"):
        flat: Tensor = torch.ops.aten.bmm.dtype(a.flatten(0, -3), b.flatten(0, -3), torch.float32)
        return flat.view(*a.shape[:-1], b.shape[-1])
    a, b = widen(a), widen(b)
    return a @ b if a.dtype == b.dtype else a.double() @ b.double()


class Outer(Fusable):
    """Example `i`'s gradient is `left[i].mT @ right[i]`.

    `left` is `[B, T, p]` and `right` is `[B, T, d]`, for a `p × d` matrix used at `T` positions. A stack of `G`
    matrices takes `[B, G, T, ·]`.
    """

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left, self.right = (left.unsqueeze(1), right.unsqueeze(1)) if left.ndim == 3 else (left, right)
        self.size, self.groups, self.positions, self.height = self.left.shape
        self.width = right.shape[-1]
        self.numel, self.device = self.groups * self.height * self.width, left.device

    @property
    def blocks(self) -> tuple[int, int, int]:
        """The gradient's shape as a stack of matrices."""
        return self.groups, self.height, self.width

    def transposed(self) -> "Outer":
        """The factor of the transposed matrices."""
        flipped = Outer(self.right, self.left)
        flipped._sq_norms = self._sq_norms
        return flipped

    def dense(self, examples: slice) -> Tensor:
        return product(self.left[examples].mT, self.right[examples]).flatten(1)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.left, self.right

    def costs(self) -> tuple[int, int]:
        grams = self.groups * self.positions**2 * (self.height + self.width)
        return grams if self.positions > 1 else 0, self.positions * self.numel

    def formed(self, summed: bool) -> tuple[Tensor, ...]:
        left, right, plain = self.left, self.right, functools.partial(super().formed, summed)
        if not left.is_cuda or self.groups > 1 or left.dtype != right.dtype or left.dtype == torch.float64:
            return plain()

        def with_triton() -> tuple[Tensor, ...]:
            from lightning_pergrad.factors import triton_outer  # Triton is optional.

            return triton_outer.reduce(left[:, 0], right[:, 0])[: 1 + summed]

        key = self.blocks, left.dtype, self.device, summed
        return faster(key, plain, with_triton, tolerance=5e-3 if torch.backends.cuda.matmul.allow_tf32 else 1e-4)

    def implicit_sq_norms(self) -> Tensor:
        if self.positions == 1:
            squares = (row_norms(self.left) * row_norms(self.right)).square_()
            return squares.view(self.size) if self.groups == 1 else squares.sum((1, 2))
        # Rounding can take a sum of signed terms just below zero.
        return self.inner(self).clamp_(min=0)

    def inner(self, other: "Outer") -> Tensor:
        """Each example's dot product with its gradient in `other`: `⟨LᵀR, L′ᵀR′⟩ = ⟨LL′ᵀ, RR′ᵀ⟩`."""
        pieces = []
        for examples in spans(self.size, self.groups * self.positions * other.positions, self.device):
            lefts = product(self.left[examples], other.left[examples].mT)
            rights = product(self.right[examples], other.right[examples].mT)
            pieces.append(lefts.mul_(rights).sum((1, 2, 3)))
        return join(pieces)

    def dots(self, vector: Tensor) -> Tensor:
        pieces = []
        for examples in spans(self.size, self.groups * self.positions * self.width, self.device):
            left = widen(self.left[examples])
            mapped = torch.einsum("bgtp,gpd->bgtd", left, vector.to(left.dtype).reshape(self.blocks))
            pieces.append((mapped * self.right[examples]).sum((1, 2, 3)))
        return join(pieces)

    def total(self) -> Tensor:
        left, right = (side.transpose(0, 1).flatten(1, 2) for side in self.tensors())
        return product(left.mT, right).flatten()

    def gram(self) -> Tensor:
        if self.positions > 1:
            return super().gram()
        left, right = (side[:, :, 0].transpose(0, 1) for side in self.tensors())
        return (product(left, left.mT) * product(right, right.mT)).sum(0)
