"""A few numbers for each example, whose distances are about those between the tensors that they stand for.

Only ordinary operators run here: nothing is read on the host, and no random stream moves.
"""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.factors.factor import add_up
from lightning_pergrad.rules.rows import sort_rows
from lightning_pergrad.tracing.owners import Owners

#: The lengths of the sketches of the last layer's input and of the batch's.
FEATURES, INPUTS = 64, 32
#: The second has this many groups of columns.
GROUPS = 4
#: An image has at least this many pixels a side.
_LEAST_SIDE = 8
#: 2⁶⁴ over the golden ratio, as a signed integer.
_GOLDEN = -0x61C8864680B583EB
#: Longer axes are folded to this length. Pairs of tokens are counted in this many buckets, which is a prime.
_LONGEST, _BUCKETS = 8192, 8191
#: A pair of values below this, such as two flags or two bases, says little without its position.
_SMALL = 32


@functools.cache
def signs(device: torch.device) -> Tensor:
    """Two fixed matrices of random signs, one for each axis of what is projected."""
    with torch.inference_mode(False):
        return on_device(
            np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (2, _LONGEST, FEATURES)), device
        )


def project(values: Tensor, width: int) -> Tensor:
    """`[B, width]` from `[B, d]` or `[B, T, d]`. Zeros at the end of an axis, as in padding, change nothing."""
    values, (columns, rows) = values.float(), signs(values.device)[..., :width].unbind()
    if values.ndim == 3 and values.shape[2] < min(width, values.shape[1]):  # The same sum, through less memory.
        values, columns, rows = values.mT, rows, columns
    values = _folded(values)
    values = values @ columns[: values.shape[-1]]
    if values.ndim == 2:
        return values
    values = _folded(values.mT).mT if values.shape[1] > _LONGEST else values
    return (values * rows[: values.shape[1]]).sum(1)


def _folded(values: Tensor) -> Tensor:
    if values.shape[-1] <= _LONGEST:
        return values
    return torch.unflatten(F.pad(values, (0, -values.shape[-1] % _LONGEST)), -1, (-1, _LONGEST)).sum(-2)


def sketch(rows: Tensor, owners: Owners, size: int, grad: Tensor, by_token: bool = False) -> Tensor:
    """`[size, FEATURES]` from a layer's input `[N, d]`: the mean of each example's rows, projected.

    Args:
        owners: Those of the `N` rows.
        grad: The gradient of the layer's output, `[N, ·]`. Rows that have none, such as padding, are left out.
        by_token: Leave out even an example's only row, which gives NaN.
    """
    if owners.in_order == size == rows.shape[0] and not by_token:
        return project(rows, FEATURES)
    order = sort_rows(owners, (rows.shape[0],), size)
    counted = order.arrange(grad[:, :FEATURES].any(1), 1)
    weights = (counted / counted.sum(1, keepdim=True)).to(rows.dtype)
    return project(torch.bmm(weights[:, None], order.arrange(rows, 1))[:, 0], FEATURES)


def pair_buckets(tokens: Tensor) -> Tensor:
    """For `[B, rows, T]` integers, each pair of neighbours hashed to a bucket, `[B, rows · T]`.

    Equal neighbours go to bucket 0, which stands for nothing, so that the amount of padding does not matter.
    """
    tokens = tokens.long()
    before = F.pad(tokens[..., :-1], (1, 0), value=-1)
    positions = torch.arange(tokens.shape[-1], device=tokens.device) * (torch.maximum(before, tokens) < _SMALL)
    buckets = tokens.add(before, alpha=2_654_435).add_(positions, alpha=40_503).remainder_(_BUCKETS)
    return buckets.mul_(tokens != before).flatten(1)


def project_buckets(buckets: Tensor) -> Tensor:
    """`[B, INPUTS]`: the projection of how often each example has each bucket."""
    return F.embedding_bag(buckets, _bucket_signs(buckets.device), mode="sum")


def side_by_side(parts: list[Tensor]) -> Tensor:
    """One sketch from those of several tensors. Each has its own columns, so that its scale cannot hide the rest."""
    if len(parts) == 1:
        return parts[0]
    members = [parts[group::GROUPS] or [parts[group % len(parts)]] for group in range(GROUPS)]
    return torch.cat([add_up(own).chunk(GROUPS, 1)[group] for group, own in enumerate(members)], 1)


def key(numbers: list[Tensor]) -> Tensor:
    """`[B]`: a hash of 24 bits, of tensors that have one number for each example."""
    hashes: Any = 0
    for values in numbers:
        bits = values.float().view(torch.int32) if values.is_floating_point() else values
        hashes = (bits.flatten().long() + hashes).mul_(_GOLDEN)
    return torch.bitwise_right_shift(hashes, 40)


def spectrum(values: Tensor) -> Tensor:
    """For images, the magnitudes of their spatial frequencies, which a shift or a flip hardly changes.

    They are multiplied by the frequency, as the low ones are much the same for all images. Other tensors are unchanged.
    """
    dims = sorted(range(1, values.ndim), key=lambda dim: -values.shape[dim])[:2]
    if not is_measured(values) or len(dims) < 2 or values.shape[dims[1]] < _LEAST_SIDE:
        return values
    images = values.movedim(sorted(dims), (1, 2))
    images = images.reshape(*images.shape[:3], -1).mean(3, dtype=torch.float32)
    sizes: Tensor = torch.fft.rfft2(images).abs()
    return ((sizes + sizes.flip(1).roll(1, 1)) * _frequencies(*images.shape[1:], images.device)).flatten(1)


@functools.lru_cache(maxsize=16)
def _frequencies(height: int, width: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return on_device(np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width), dtype=np.float32), device)


def is_measured(tensor: Tensor) -> bool:
    """Whether it holds measurements, and not tokens or flags."""
    return tensor.is_floating_point() or tensor.dtype == torch.uint8


@functools.cache
def _bucket_signs(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return F.pad(signs(device)[0, 1:, :INPUTS], (0, 0, 1, 0))
