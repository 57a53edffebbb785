"""The factor of a table lookup: a few rows of a large matrix."""

import torch
from torch import Tensor

from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.factors.devices import rates
from lightning_pergrad.factors.factor import Factor, add_up, cut, join, row_sq_norms, spans, widen
from lightning_pergrad.factors.outer import Outer, product


class Scattered(Factor):
    """Example `i` adds `values[i, t]` to row `rows[i, t]` of a table of `height` rows.

    `rows` is `[B, T]` and `values` is `[B, T, d]`. A rule for `table[ids]` returns:

    ```python
    Scattered(use.by_example(ids), use.by_example(use.grad_output), use.shape[0])
    ```
    """

    def __init__(self, rows: Tensor, values: Tensor, height: int) -> None:
        self.rows, self.values, self.height = rows.long(), values, height
        self.size, self.positions, self.width = values.shape
        self.numel, self.device = height * self.width, values.device

    def dense(self, examples: slice) -> Tensor:
        return _add_rows(self.rows[examples], self.values[examples], self.height).flatten(1)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.rows, self.values

    def sq_norms(self) -> Tensor:
        if self.height <= hint(self.positions):
            return super().sq_norms()
        pairs = hint(self.size * self.positions**2)
        if rates(self.device).is_small(pairs * hint(self.width), 4 * pairs, 4):
            # Each position's value meets the sum of its row's.
            values = widen(self.values)
            same = (self.rows.unsqueeze(1) == self.rows.unsqueeze(2)).to(values.dtype)
            return torch.bmm(same, values).mul_(values).sum((1, 2)).clamp_(min=0)
        # Repeats of a row add up before squaring. Its rank among the sorted rows is a slot that they share.
        rows = self.rows.contiguous()
        slots = torch.searchsorted(rows.sort(1).values, rows)
        chunks = spans(self.size, self.positions * self.width, self.device)
        merged = (_add_rows(cut(slots, examples), cut(self.values, examples), self.positions) for examples in chunks)
        return join([row_sq_norms(block.flatten(1)) for block in merged])

    def dots(self, vector: Tensor) -> Tensor:
        return (vector.reshape(self.height, self.width)[self.rows] * widen(self.values)).sum((1, 2))

    def total(self) -> Tensor:
        return _add_rows(self.rows.reshape(1, -1), self.values.flatten(0, 1)[None], self.height).flatten()

    def total_like(self, gradient: Tensor) -> Tensor:
        """That sum in the shape of `gradient`, and sparse if that is."""
        if not gradient.is_sparse or gradient.shape != (self.height, self.width):
            return self.total().view(gradient.shape)
        rows, values = self.rows.reshape(1, -1), widen(self.values).flatten(0, 1)
        return torch.sparse_coo_tensor(rows, values, gradient.shape, check_invariants=False)

    def inner(self, other: Outer) -> Tensor:
        """Each example's dot product with its gradient in `other`, as between an embedding and its tied head."""
        pieces = []
        for examples in spans(self.size, self.positions * other.positions, self.device):
            (left, right), rows, values = other.sides(examples), cut(self.rows, examples), cut(self.values, examples)
            parts = []
            for band in spans(other.positions, self.positions, self.device):
                rights = product(right[:, band], values.mT)
                lefts = left[:, band].gather(2, rows[:, None].expand_as(rights))
                parts.append(widen(rights).mul_(lefts).sum((1, 2)))
            pieces.append(add_up(parts))
        return join(pieces)


def _add_rows(rows: Tensor, values: Tensor, height: int) -> Tensor:
    """Add each example's values into a table of its own, `[n, height, d]`."""
    count, _, width = values.shape
    values = widen(values).flatten(0, 1)
    targets = torch.arange(count, device=rows.device)[:, None].mul_(height) + rows
    return values.new_zeros(count * height, width).index_add_(0, targets.flatten(), values).view(count, height, width)
