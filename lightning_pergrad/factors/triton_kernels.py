"""Triton kernels that reduce a factor in one launch, without writing any example's gradient to memory.

They only read what training computed. Each program stores its own partial sum, so results are the same on every run.
A function returns `None` for tensors that its kernel does not take.
"""
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE, GRAM_TILE, RUN = 128, 64, 64
#: A program of `summed_products` takes this many positions.
_SPAN = 256
_GRID_LIMIT, _OFFSET_LIMIT = 65535, 1 << 31


@triton.jit(do_not_specialize=["positions", "columns", "in_rows", "in_columns"])
def formed_kernel(
    left, right, out, positions, height, width,
    left_b, left_t, left_c, right_b, right_y, right_t, right_c,
    columns, in_rows, in_columns,
    SIDE: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Forms one tile of one example's gradient in registers. With a `SIDE`, at one offset of a square kernel."""
    rows = tl.program_id(0) // tl.cdiv(width, N) * M + tl.arange(0, M)[None, :]
    cols = tl.program_id(0) % tl.cdiv(width, N) * N + tl.arange(0, N)[None, :]
    offset, example = tl.program_id(1), tl.program_id(2).to(tl.int64)
    left += example * left_b + rows * left_c
    right += example * right_b + cols * right_c
    gradient = tl.zeros((M, N), tl.float32)
    for start in range(0, positions, K):
        at = start + tl.arange(0, K)[:, None]
        inside = at < positions
        a = tl.load(left + at * left_t, inside & (rows < height), 0.0)
        if SIDE:
            y = at // columns * STRIDE + offset // SIDE - PAD
            x = at % columns * STRIDE + offset % SIDE - PAD
            inside = inside & (y >= 0) & (y < in_rows) & (x >= 0) & (x < in_columns)
            place = y * right_y + x * right_t
        else:
            place = at * right_t
        gradient = tl.dot(tl.trans(a), tl.load(right + place, inside & (cols < width), 0.0), gradient)
    out += (example * tl.num_programs(1) + offset) * tl.num_programs(0) + tl.program_id(0)
    tl.store(out, tl.sum(gradient * gradient))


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


def _fits(*tensors: Tensor) -> bool:
    """Whether the examples fit the grid, and offsets within one of them fit 32 bits."""
    return all(t.shape[0] <= _GRID_LIMIT and t.untyped_storage().nbytes() < _OFFSET_LIMIT * t.itemsize for t in tensors)


def _tile(size: int) -> int:
    return TILE if size > 64 else 64 if size > 16 else 16


def _launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any) -> None:
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments)


def outer_sq_norms(left: Tensor, right: Tensor) -> Tensor | None:
    """For `[B, T, p]` and `[B, T, d]`, the squared norm of each `left[i].mT @ right[i]`."""
    (size, positions, height), width = left.shape, right.shape[2]
    if not _fits(left, right):
        return None
    bands, m, n = -(-positions // GRAM_TILE), _tile(height), _tile(width)
    gram_tiles, tiles = bands * (bands + 1) // 2, -(-height // m) * -(-width // n)
    # The Gram kernel's smaller tiles do about half as much arithmetic in the same time.
    if 2 * gram_tiles * GRAM_TILE**2 * (height + width) < tiles * m * n * positions:
        out = left.new_empty(size, gram_tiles, dtype=torch.float32)
        strides = *left.stride(), *right.stride()
        _launch(gram_kernel, (gram_tiles, size), left, right, out, positions, height, width, *strides, GRAM_TILE, RUN)
        return out.sum(1).clamp_(min=0)
    out, (right_b, right_t, right_c) = left.new_empty(size, tiles, dtype=torch.float32), right.stride()
    strides = *left.stride(), right_b, 0, right_t, right_c
    shape = positions, height, width
    _launch(formed_kernel, (tiles, 1, size), left, right, out, *shape, *strides, 0, 0, 0, 0, 1, 0, m, n, RUN)
    return out.sum(1)


def conv_sq_norms(inputs: Tensor, grads: Tensor, conv: Any) -> Tensor | None:
    """The same for a plain, square 2-D convolution with its channels last."""
    height, width, *kernel = conv.weight
    square = len(kernel) == 2 and all(a == b for a, b in (kernel, conv.stride, conv.padding))
    plain = square and conv.groups == 1 and conv.dilation == (1, 1) and width >= 16 and _fits(inputs, grads)
    if not plain or not all(side.is_contiguous(memory_format=torch.channels_last) for side in (inputs, grads)):
        return None
    (size, _, rows, columns), m, n = grads.shape, _tile(height), _tile(width)
    grid = -(-height // m) * -(-width // n), kernel[0] ** 2, size
    out = grads.new_empty(size, grid[0] * grid[1], dtype=torch.float32)
    strides = rows * columns * height, height, 1, inputs[0].numel(), inputs.shape[3] * width, width, 1
    geometry = columns, *inputs.shape[2:], kernel[0], conv.stride[0], conv.padding[0]
    _launch(formed_kernel, grid, grads, inputs, out, rows * columns, height, width, *strides, *geometry, m, n, RUN)
    return out.sum(1)


def summed_products(grads: Tensor, dims: tuple[int, ...], *others: Tensor) -> Tensor | None:
    """`Summed`'s gradients, where `dims` are the first or the last after the examples'."""
    (inputs, *statistics), size = others, grads.shape[0]
    positions = math.prod([grads.shape[dim] for dim in dims])
    width = grads.numel() // (size * positions)
    if grads.dtype == torch.float64 or inputs.shape != grads.shape or not _fits(grads, inputs):
        return None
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
