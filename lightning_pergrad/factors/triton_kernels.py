"""Triton kernels that reduce a factor in one launch, without writing any example's gradient to memory.

Each program stores its own partial sums, with no atomics, so results are the same on every run. `costs` chooses their
configurations.
"""
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_pergrad.factors import costs
from lightning_pergrad.factors.costs import GRAM_TILE
from lightning_pergrad.factors.factor import row_sq_norms

#: A program of `summed_products` takes this many positions.
_SPAN = 256
_GRID_LIMIT, _OFFSET_LIMIT = 65535, 1 << 31


@triton.jit(do_not_specialize=["size", "run", "columns", "in_rows", "in_columns"])
def formed_kernel(
    left, right, norms, sums, size, run, positions, height, width,
    left_b, left_t, left_c, right_b, right_t, right_c, columns, in_rows, in_columns,
    SIDE: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr,
    SUMMED: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Forms one tile of the gradients of `run` examples in registers, and stores their norms and their sum.

    With a `SIDE`, `right` is a convolution's input, and the tile is at one offset of a square kernel.
    """
    # Programs that run together take a block of tiles eight high, and so find each other's operands in the cache.
    tile, offset = tl.program_id(0), tl.program_id(1)
    block, within = tile // (8 * tl.cdiv(width, N)), tile % (8 * tl.cdiv(width, N))
    high = tl.minimum(tl.cdiv(height, M) - 8 * block, 8)
    rows = (8 * block + within % high) * M + tl.arange(0, M)
    cols = within // high * N + tl.arange(0, N)
    left, right = left + rows[None, :] * left_c, right + cols[None, :] * right_c
    example = tl.program_id(2).to(tl.int64) * run
    examples, steps = tl.minimum(run, size - example).to(tl.int32), tl.cdiv(positions, K)
    gradient, total = tl.zeros((M, N), tl.float32), tl.zeros((M, N), tl.float32)
    # One loop over examples and positions, so that the next example's operands load while this one is squared.
    for turn in range(examples * steps):
        own, at = example + turn // steps, turn % steps * K + tl.arange(0, K)[:, None]
        inside = at < positions
        a = tl.load(left + own * left_b + at * left_t, inside & (rows[None, :] < height), 0.0)
        if SIDE:
            y = at // columns * STRIDE + offset // SIDE - PAD
            x = at % columns * STRIDE + offset % SIDE - PAD
            inside = inside & (y >= 0) & (y < in_rows) & (x >= 0) & (x < in_columns)
            at = y * in_columns + x
        b = tl.load(right + own * right_b + at * right_t, inside & (cols[None, :] < width), 0.0)
        gradient = tl.dot(tl.trans(a), b, gradient)
        if turn % steps == steps - 1:
            place = (own * tl.num_programs(1) + offset) * tl.num_programs(0) + tile
            tl.store(norms + place, tl.sqrt_rn(tl.sum(tl.sum(gradient * gradient, 1))))
            if SUMMED:
                total += gradient
            gradient = tl.zeros((M, N), tl.float32)
    if SUMMED:
        starts = ((tl.program_id(2).to(tl.int64) * height + rows[:, None]) * tl.num_programs(1) + offset) * width
        inside = (rows[:, None] < height) & (cols[None, :] < width)
        tl.store(sums + starts + cols[None, :], total.to(sums.dtype.element_ty), inside)


@triton.jit
def _gram_tile(side, i, j, positions, width, step_t, step_c, M: tl.constexpr, K: tl.constexpr):
    gram = tl.zeros((M, M), tl.float32)
    for start in range(0, width, K):
        at = start + tl.arange(0, K)[None, :]
        a = tl.load(side + i * step_t + at * step_c, (i < positions) & (at < width), 0.0)
        b = tl.load(side + j * step_t + at * step_c, (j < positions) & (at < width), 0.0)
        gram = tl.dot(a, tl.trans(b), gram)
    return gram


@triton.jit(do_not_specialize=["positions"])
def gram_kernel(
    left, right, out, positions, height, width,
    left_b, left_t, left_c, right_b, right_t, right_c,
    M: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """One tile of the product of an example's two Gram matrices, on or below the diagonal."""
    tile, example = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row = ((tl.sqrt(8.0 * tile + 1.5) - 1) / 2).to(tl.int32)
    column = tile - row * (row + 1) // 2
    i, j = row * M + tl.arange(0, M)[:, None], column * M + tl.arange(0, M)[:, None]
    a = _gram_tile(left + example * left_b, i, j, positions, height, left_t, left_c, M, K)
    b = _gram_tile(right + example * right_b, i, j, positions, width, right_t, right_c, M, K)
    tl.store(out + example * tl.num_programs(0) + tile, tl.sum(a * b) * tl.where(row == column, 1.0, 2.0))


@triton.jit(do_not_specialize=["positions"])
def sums_kernel(
    grads, inputs, rstd, mean, out, positions, width,
    grads_b, grads_t, grads_c, inputs_b, inputs_t, inputs_c, stats_b,
    TERMS: tl.constexpr, BY_CHANNEL: tl.constexpr, SPAN: tl.constexpr, M: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Sums `grads · (inputs − mean) · rstd` over some positions. The statistics go by position or `BY_CHANNEL`."""
    cols, example = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(2).to(tl.int64)
    total = tl.zeros((K, M), tl.float32)
    for start in range(0, SPAN, K):
        at = tl.program_id(1) * SPAN + start + tl.arange(0, K)[:, None]
        inside = (at < positions) & (cols[None, :] < width)
        term = tl.load(inputs + example * inputs_b + at * inputs_t + cols[None, :] * inputs_c, inside, 0.0)
        term = term.to(tl.float32)
        if BY_CHANNEL:
            place, known = example * stats_b + cols[None, :], cols[None, :] < width
        else:
            place, known = example * stats_b + at, at < positions
        if TERMS > 3:
            term -= tl.load(mean + place, known, 0.0)
        if TERMS > 2:
            term *= tl.load(rstd + place, known, 0.0)
        total += term * tl.load(grads + example * grads_b + at * grads_t + cols[None, :] * grads_c, inside, 0.0)
    tl.store(out + (example * tl.num_programs(1) + tl.program_id(1)) * width + cols, tl.sum(total, 0), cols < width)


def _check_limits(*tensors: Tensor) -> None:
    for tensor in tensors:
        reach = sum(size * stride for size, stride in zip(tensor.shape[1:], tensor.stride()[1:], strict=True))
        if len(tensor) > _GRID_LIMIT or reach >= _OFFSET_LIMIT:
            raise OverflowError("The examples must fit the grid, and offsets within one of them 32 bits.")


def _launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, warps: int = 4) -> None:
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, num_warps=warps, num_stages=3)


def _sizes(left: Tensor, width: int, offsets: int = 1) -> costs.Product:
    size, positions, height = left.shape
    return costs.Product(costs.H100, left.itemsize, size, positions, height, offsets * width, height + width, offsets)


def _quick_to_load(side: Tensor, shifted: bool) -> Tensor:
    """A kernel loads whole runs of channels, or of positions if those runs are aligned. Anything else is copied."""
    _, along_positions, along_channels = side.stride()
    is_aligned = along_positions == 1 and along_channels % 16 == 0 and not shifted
    return side if along_channels == 1 or is_aligned else side.contiguous()


def _form(left: Tensor, right: Tensor, conv: Any, summed: bool) -> tuple[Tensor, Tensor]:
    """Run `formed_kernel` on `[B, T, p]` and `[B, T, d]`, or with a `conv` on its gradients and its inputs."""
    geometry, side = [0, 0, 0, 0, 1, 0], 1
    if conv is not None:
        side = conv.weight[2]
        geometry = [left.shape[3], *right.shape[2:], side, conv.stride[0], conv.padding[0]]
        left, right = (each.permute(0, 2, 3, 1).flatten(1, 2) for each in (left, right))
    left, right = _quick_to_load(left, shifted=False), _quick_to_load(right, shifted=conv is not None)
    _check_limits(left, right)
    (size, positions, height), width = left.shape, right.shape[2]
    rows, columns, step, run = costs.tiling(_sizes(left, width, side**2), summed)
    grid = math.ceil(height / rows) * math.ceil(width / columns), side**2, math.ceil(size / run)
    norms = sums = left.new_empty(size, grid[0] * grid[1], dtype=torch.float32)
    if summed:  # Only a finished sum is rounded to half precision.
        sums = left.new_empty(grid[2], height, side**2 * width, dtype=left.dtype if run == size else torch.float32)
    layout = size, run, positions, height, width, *left.stride(), *right.stride(), *geometry
    warps = 8 if rows * columns >= 64 * 128 else 4
    _launch(formed_kernel, grid, left, right, norms, sums, *layout, summed, rows, columns, step, warps=warps)
    return norms, sums


def condense_and_sum(left: Tensor, right: Tensor, conv: Any = None) -> tuple[Tensor, Tensor]:
    """The norms of each gradient's tiles, and the gradients' sum. That of a convolution has its channels last."""
    norms, sums = _form(left, right, conv, summed=True)
    total = sums[0] if len(sums) == 1 else sums.sum(0).to(left.dtype)
    return norms, total if conv is None else total.view(len(total), *conv.weight[2:], -1).permute(0, 3, 1, 2)


def conv_sq_norms(grads: Tensor, inputs: Tensor, conv: Any) -> Tensor:
    """The squared norm of each example's gradient, for a plain, square convolution in two dimensions."""
    return row_sq_norms(_form(grads, inputs, conv, summed=False)[0])


def outer_sq_norms(left: Tensor, right: Tensor) -> Tensor:
    """For `[B, T, p]` and `[B, T, d]`, the squared norm of each `left[i].mT @ right[i]`."""
    (size, positions, height), width = left.shape, right.shape[2]
    if costs.choose(_sizes(left, width), by_kernel=True, may_fuse=False).method is costs.Method.FORMED:
        return row_sq_norms(_form(left, right, None, summed=False)[0])
    _check_limits(left, right)
    bands = math.ceil(positions / GRAM_TILE)
    out = left.new_empty(size, bands * (bands + 1) // 2, dtype=torch.float32)
    layout = positions, height, width, *left.stride(), *right.stride()
    _launch(gram_kernel, (out.shape[1], size), left, right, out, *layout, GRAM_TILE, 64)
    return out.sum(1).clamp_(min=0)


def summed_products(grads: Tensor, dims: tuple[int, ...], *others: Tensor) -> Tensor | None:
    """`Summed`'s gradients, where `dims` are the first or the last after the examples'. `None` for any others."""
    (inputs, *statistics), size = others, grads.shape[0]
    positions = math.prod([grads.shape[dim] for dim in dims])
    width = grads.numel() // (size * positions)
    if grads.dtype == torch.float64 or inputs.shape != grads.shape:
        return None
    _check_limits(grads, inputs)
    if by_channel := dims == tuple(range(grads.ndim - len(dims), grads.ndim)):
        grads, inputs = (side.reshape(size, width, positions).mT for side in (grads, inputs))
    elif dims != tuple(range(1, 1 + len(dims))):
        return None
    elif grads.shape != (size, positions, width):
        grads, inputs = (side.reshape(size, positions, width) for side in (grads, inputs))
    count = width if by_channel else positions
    if any(each.numel() != size * count or (each.shape[dims[0]] > 1 and by_channel) for each in statistics):
        return None
    statistics = [each.reshape(size, count) for each in statistics]
    if any(each.stride() != (statistics[0].stride(0), 1) for each in statistics):
        return None
    m, k = (64, 32) if grads.stride(2) == 1 else (16, 128)
    grid = -(-width // m), -(-positions // _SPAN), size
    out = grads.new_empty(size, grid[1], width, dtype=torch.float32)
    rstd, mean, *_ = *statistics, out, out
    strides = *grads.stride(), *inputs.stride(), rstd.stride(0) if statistics else 0
    terms = len(others) + 1
    _launch(
        sums_kernel, grid, grads, inputs, rstd, mean, out, positions, width, *strides, terms, by_channel, _SPAN, m, k
    )
    return out.sum(1)
