"""The preconditioner: for each parameter, a Kronecker product that stands for its gradients' second moment.

With the samples' gradients `Gᵢ` as `p × d` matrices, `L = Σ Gᵢ Gᵢᵀ` and `R = Σ Gᵢᵀ Gᵢ` are each scaled to a mean
eigenvalue of 1, and `m` is the mean square of the gradients' elements. Then

    H = m · (L + 300/p · I) ⊗ (R + 300/d · I)

Unlike K-FAC's factors, these depend on the gradients alone, so neither padding nor the kind of layer matters. Since
each side is damped by itself, a gradient that is a few outer products stays so when it is preconditioned.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_pergrad.factors.factor import wide_dtype
from lightning_pergrad.influence.matrices import Matrices, MatrixShape

#: Narrow sides are damped more. Otherwise biases and small layers count again what the wide ones have explained.
DAMPING = 300
#: A side has only a diagonal if it is wider than this, or if those as wide would take the total past this many numbers.
_WIDEST, _MOST = 4096, 1 << 29
#: This share of the whole model's `m` is added to each, so that a gradient of mere rounding errors is not blown up.
FLOOR = 1e-6


def matrix_shapes(tensors: Mapping[str, Tensor]) -> dict[str, MatrixShape]:
    shapes = {name: MatrixShape.of(tensor.shape) for name, tensor in tensors.items()}
    sides = [side for shape in shapes.values() if shape.height > 1 for side in shape[:2]]
    fitting = (n for n in set(sides) if n <= _WIDEST and sum(side**2 for side in sides if side <= n) <= _MOST)
    widest = max(fitting, default=0)
    return {
        name: MatrixShape(height, width, 1 < height <= widest, height > 1 and width <= widest)
        for name, (height, width, *_) in shapes.items()
    }


class _SideRoot(NamedTuple):
    """The upper Cholesky factor `U` of one side, or the square root of its diagonal."""

    values: Tensor

    @classmethod
    def of(cls, moment: Tensor, scale: float) -> "_SideRoot":
        """This overwrites `moment`."""
        diagonal = moment.diagonal() if moment.ndim == 2 else moment
        moment /= diagonal.mean()
        diagonal += DAMPING / len(moment)
        if moment.ndim == 1:
            return cls(moment.clamp_(min=DAMPING / len(moment)).sqrt_().mul_(scale**0.5))
        root, failed = torch.linalg.cholesky_ex(moment, upper=True)
        while failed:  # Products in TensorFloat-32 can leave an eigenvalue further below zero than the damping.
            diagonal *= 1.1
            root, failed = torch.linalg.cholesky_ex(moment, upper=True)
        return cls(root.mul_(scale**0.5))

    def whiten(self, rows: Tensor) -> Tensor:
        """`rows U⁻¹`."""
        return self._solve(self.values, rows, upper=True)

    def invert(self, rows: Tensor) -> Tensor:
        """`rows (UᵀU)⁻¹`."""
        return self._solve(self.values.t(), self.whiten(rows), upper=False)

    @staticmethod
    def _solve(root: Tensor, rows: Tensor, upper: bool) -> Tensor:
        if root.ndim == 1:
            return rows / root
        solved: Tensor = torch.linalg.solve_triangular(root, rows.flatten(0, -2), upper=upper, left=False)
        return solved.reshape(rows.shape)


class Preconditioner(NamedTuple):
    """One parameter's `H`."""

    left: _SideRoot
    right: _SideRoot

    def applied(self, gradients: Matrices) -> Matrices:
        """`H⁻¹ g`."""
        return gradients.mapped(self.left.invert, self.right.invert)

    def sq_lengths(self, gradients: Matrices) -> Tensor:
        """`gᵀ H⁻¹ g`."""
        return gradients.mapped(self.left.whiten, self.right.whiten).sq_norms()


class Curvature:
    """`L` and `R` of each parameter, as they add up over the samples."""

    def __init__(self, tensors: Mapping[str, Tensor], shapes: Mapping[str, MatrixShape]) -> None:
        self._tensors, self._shapes = tensors, shapes
        self._moments: dict[str, tuple[Tensor, Tensor]] = {}

    def _of(self, name: str) -> tuple[Tensor, Tensor]:
        if name not in self._moments:
            tensor, (height, width, whole_left, whole_right) = self._tensors[name], self._shapes[name]
            left = tensor.new_zeros((height, height) if whole_left else height, dtype=wide_dtype(tensor))
            self._moments[name] = left, left.new_zeros((width, width) if whole_right else width)
        return self._moments[name]

    def add(self, name: str, gradients: Matrices) -> None:
        gradients.add_moments(*self._of(name))

    def finish(self, names: list[str], count: int, add_ranks: Callable[[Tensor], None]) -> dict[str, Preconditioner]:
        """The preconditioners of those of `names` that any of the `count` samples has a gradient for."""
        totals = {}
        for name in names:
            left, right = self._of(name)
            add_ranks(left)
            add_ranks(right)
            totals[name] = float(left.trace() if left.ndim == 2 else left.sum()) / count
            if not (left.isfinite().all() and right.isfinite().all()):
                raise OverflowError(f"The squares of the gradients of {name} overflow. Has training diverged?")
        totals = {name: total for name, total in totals.items() if total > 0}
        floor = FLOOR * sum(totals.values()) / max(1, sum(self._shapes[name].numel for name in totals))
        found = {}
        for name, total in totals.items():
            left, right = self._moments.pop(name)
            mean_square = total / self._shapes[name].numel + floor
            found[name] = Preconditioner(_SideRoot.of(left, 1), _SideRoot.of(right, mean_square))
        self._moments.clear()
        return found
