"""A few numbers for each example, whose distances are about those between the tensors that they stand for.

Only ordinary operators run here: nothing is read on the host, and no random stream moves.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.rules.rows import sort_rows
from lightning_pergrad.tracing.owners import Owners

#: The lengths of the sketches of the last layer's input and of the batch's.
FEATURES, INPUTS = 64, 32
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


def sketch(rows: Tensor, owners: Owners, size: int, grad: Tensor) -> Tensor:
    """`[size, FEATURES]` from a layer's input `[N, d]`: the mean of each example's rows, projected.

    Args:
        owners: Those of the `N` rows.
        grad: The gradient of the layer's output, `[N, ·]`. Rows that have none, such as padding, are left out.
    """
    if owners.in_order == size == rows.shape[0]:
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


def count_distinct(buckets: Tensor) -> Tensor:
    """The number of different buckets that each example has."""
    is_present = buckets.new_zeros(buckets.shape[0], _BUCKETS, dtype=torch.bool).scatter_(1, buckets, True)
    return is_present[:, 1:].count_nonzero(1)


@functools.cache
def _bucket_signs(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return F.pad(signs(device)[0, 1:, :INPUTS], (0, 0, 1, 0))
