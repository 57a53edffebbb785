"""The variance and the signal of a set of weighted gradients, from norms alone."""

from typing import TypeVar

import torch
from torch import Tensor

from lightning_pergrad.base.aliases import Array

A = TypeVar("A", Tensor, Array)


def spread(mean_sq_norm: A, sq_norm_of_mean: A, sum_sq_weights: A | float, resolution: A | float) -> tuple[A, A, A]:
    """The variance, the signal and the rounding error, from `Σ wᵢ‖gᵢ‖²`, `‖ḡ‖²` and `Σ wᵢ²` with `Σ wᵢ = 1`.

    The variance is the trace of the unbiased sample covariance. It is a difference, and means nothing below the error.
    The signal is an unbiased estimate of the true gradient's squared norm (McCandlish et al. 2018).
    """
    variance = (mean_sq_norm - sq_norm_of_mean) / (1 - sum_sq_weights)
    return variance, sq_norm_of_mean - variance * sum_sq_weights, sq_norm_of_mean * resolution


def resolution(dtype: torch.dtype) -> float:
    """The relative rounding error of a squared norm, for gradients that were computed in `dtype`."""
    # Half precision is dominated by one rounding of each element, and the others by their long sums.
    return torch.finfo(dtype).eps * (2 if dtype.itemsize <= 2 else 64)
