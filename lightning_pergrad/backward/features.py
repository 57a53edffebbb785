"""What the last layer sees of each example: one half of that layer's gradient."""

from typing import Any

from torch import Tensor

from lightning_pergrad.backward.sketches import sketch
from lightning_pergrad.plan.plan import WEIGHTED
from lightning_pergrad.rules.rows import row_owners
from lightning_pergrad.rules.use import saved_value
from lightning_pergrad.tracing.owners import Owners


def read_features(node: Any, owners: Owners, grad: Tensor, size: int, by_token: bool) -> Tensor | None:
    """The sketch of the input of a node in `WEIGHTED`, whose output has these owners and this gradient."""
    rows = saved_value(node, WEIGHTED[node.name()][1])
    if rows.is_complex() or rows.is_sparse or rows.is_sparse_csr or (by_row := row_owners(owners, (0,))) is None:
        return None
    if node.name() == "ConvolutionBackward0":
        rows = rows.flatten(2).mean(2)
    elif rows.ndim > 2:
        rows, grad = rows.flatten(0, -2), grad.flatten(0, -2)
    return sketch(rows, by_row, size, grad.flatten(1), by_token)
