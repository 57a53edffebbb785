"""Two numbers that describe each example's input, and that a corrupt one seldom shares with the rest."""

import torch
from torch import Tensor

from lightning_pergrad.factors.base import row_sq_norms, widen


def describe(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """For `[B, ...]` inputs, each one's root mean square, and its roughness.

    Roughness is the mean squared step between neighbouring values over their variance (von Neumann 1941): 2 for white
    noise, and far less for an image or a sound.
    """
    rows = widen(inputs.detach().reshape(len(inputs), -1))
    count = rows.shape[1]
    squares = row_sq_norms(rows)
    spread = squares - rows.sum(1).square_().div_(count)
    return (squares / count).sqrt_(), row_sq_norms(torch.diff(rows)).div_(spread)
