"""The variance and the signal of a set of weighted gradients, from norms alone."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

A = TypeVar("A", Tensor, NDArray[Any])


@dataclass(frozen=True)
class Spread(Generic[A]):
    #: Trace of the unbiased sample covariance: `(Σ wᵢ‖gᵢ‖² − ‖ḡ‖²) / (1 − Σ wᵢ²)`.
    variance: A
    #: Unbiased estimate of the true gradient's squared norm: `‖ḡ‖² − tr Σ · Σ wᵢ²` (McCandlish et al. 2018).
    signal: A
    #: The variance is a difference, and means nothing below this rounding error.
    error: A


def spread(mean_sq_norm: A, sq_norm_of_mean: A, sum_sq_weights: float, dtype: torch.dtype) -> Spread[A]:
    """From `Σ wᵢ‖gᵢ‖²`, `‖ḡ‖²` and `Σ wᵢ²`, for weights that sum to 1 and gradients that were computed in `dtype`."""
    variance = (mean_sq_norm - sq_norm_of_mean) / (1 - sum_sq_weights)
    return Spread(variance, sq_norm_of_mean - variance * sum_sq_weights, sq_norm_of_mean * _resolution(dtype))


def _resolution(dtype: torch.dtype) -> float:
    """The relative rounding error of a squared norm, for gradients that were computed in `dtype`."""
    # Half precision is dominated by one rounding of each element, and the others by their long sums.
    return torch.finfo(dtype).eps * (2 if dtype.itemsize <= 2 else 64)
