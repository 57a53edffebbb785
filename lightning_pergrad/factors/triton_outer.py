"""A Triton kernel that gives a linear map's weight gradient and each example's squared norm in one pass.

A program owns one tile of the weight. It forms that tile of each example's gradient in registers, so that none is ever
written to memory, and needs no atomics, so that its sums are the same on every run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE, RUN = 64, 32


@triton.jit  # type: ignore[untyped-decorator]
def kernel(  # type: ignore[no-untyped-def]
    left, right, total, sq_norms,
    size, positions, height, width,
    left_b, left_t, left_p, right_b, right_t, right_d,
    TILE: tl.constexpr, RUN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)
    sq_norms += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64) * size
    summed = tl.zeros((TILE, TILE), tl.float32)
    for example in range(size):
        gradient = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, positions, RUN):
            at = (start + tl.arange(0, RUN)).to(tl.int64)
            a_mask = (rows[:, None] < height) & (at[None, :] < positions)
            b_mask = (at[:, None] < positions) & (columns[None, :] < width)
            a = tl.load(left + rows[:, None] * left_p + at[None, :] * left_t, a_mask, 0.0)
            b = tl.load(right + at[:, None] * right_t + columns[None, :] * right_d, b_mask, 0.0)
            gradient = tl.dot(a, b, gradient, input_precision=PRECISION)
        tl.store(sq_norms + example, tl.sum(gradient * gradient))
        summed += gradient
        left += left_b
        right += right_b
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(total + rows[:, None] * width + columns[None, :], summed, inside)


def reduce(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """For `[B, T, p]` and `[B, T, d]`: each example's squared norm `[B]`, and the sum of the gradients `[p · d]`."""
    (size, positions, height), width = left.shape, right.shape[2]
    grid = triton.cdiv(height, TILE), triton.cdiv(width, TILE)
    total = left.new_empty(height * width, dtype=torch.float32)
    sq_norms = total.new_empty(grid[0] * grid[1], size)
    # The sum becomes training's gradient, so it has the precision that training asked for.
    precision = "tf32" if torch.backends.cuda.matmul.allow_tf32 else "ieee"
    with torch.cuda.device_of(left):
        shape = size, positions, height, width
        kernel[grid](left, right, total, sq_norms, *shape, *left.stride(), *right.stride(), TILE, RUN, precision)
    return sq_norms.sum(0), total
