"""What is usual at the present stage of training. A visit is judged against that, as losses fall and features move."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lightning_pergrad.tracking.host_stats import SKETCHES, Array

#: The numbers of examples over which errors and features are averaged, and between two updates of the whitening.
_ERRORS, _FEATURES, _BLOCK = 2048, 1024, 256
#: A value counts towards the usual as no more than this multiple of it.
_MOST = 100.0
_WIDTH = SKETCHES["features"].shape[0]


@dataclass
class UsualError:
    """Of a loss, which may be negative, or of a gradient's norm."""

    mean: float = 0.0
    size: float = 0.0
    count: int = 0

    def add(self, values: Array) -> None:
        if count := len(values):
            values = values.clip(-_MOST * self.size, _MOST * self.size) if self.size else values
            self.count = min(self.count + count, max(_ERRORS, 8 * count))
            self.mean += float(values.sum() - count * self.mean) / self.count
            self.size += float(np.abs(values).sum() - count * self.size) / self.count

    def relative(self, errors: Array) -> Array:
        """`errors / mean` if none are negative, and still rising with them if some are."""
        return np.asarray((errors + (self.size - self.mean)) / self.size if self.size else errors + 1)


@dataclass
class UsualFeatures:
    """A running Gaussian that gives outliers little weight, so that a small group of them cannot hide in it."""

    mean: Array = field(default_factory=lambda: np.zeros(_WIDTH))
    #: Weighted sums of `[x, 1]ᵀ[x, 1]`, which decay, and so hold the covariance, the mean and the weight.
    moments: Array = field(default_factory=lambda: np.zeros((_WIDTH + 1, _WIDTH + 1)))
    whitening: Array = field(default_factory=lambda: np.zeros((_WIDTH, _WIDTH)))
    #: The mean logarithm of recent squared distances.
    log_scale: float = 0.0
    scaled: int = 0
    pending: int = 0

    def rarity(self, features: Array) -> Array:
        """Each row's squared Mahalanobis distance over the usual one: NaN until a first block has been seen."""
        rarity, known = np.full(len(features), np.nan), np.flatnonzero(np.isfinite(features.sum(1)))
        for rows in np.split(known, range(_BLOCK - self.pending, len(known), _BLOCK)) if len(known) else ():
            rarity[rows] = self._take(features[rows])
        return rarity

    def _take(self, features: Array) -> Array:
        count, rarity = len(features), np.full(len(features), np.nan)
        rows = np.ones((count, _WIDTH + 1))
        rows[:, :-1] = features
        if self.whitening[0, 0]:
            whitened = (features - self.mean) @ self.whitening
            logs = np.log(np.einsum("ij,ij->i", whitened, whitened) + 1e-6)
            self.scaled = min(self.scaled + count, _BLOCK)
            self.log_scale += float(logs.sum() - count * self.log_scale) / self.scaled
            rarity = np.exp(logs - self.log_scale)
            rows *= np.minimum(1, 2 / rarity)[:, None]
        self.moments += rows.T @ rows
        self.pending += count
        if self.pending >= _BLOCK:
            self._refit()
        return rarity

    def _refit(self) -> None:
        moments = self.moments / self.moments[-1, -1]
        self.mean = moments[-1, :-1]
        covariance = moments[:-1, :-1] - np.outer(self.mean, self.mean)
        floor = (3e-3 * np.trace(covariance) + 1e-9 * np.trace(moments)) / _WIDTH
        self.whitening = np.linalg.inv(np.linalg.cholesky(covariance + floor * np.eye(_WIDTH))).T
        self.moments *= np.exp(-self.pending / _FEATURES)
        self.pending = 0


@dataclass
class Usual:
    """For one optimizer."""

    loss: UsualError = field(default_factory=UsualError)
    norm: UsualError = field(default_factory=UsualError)
    #: The probability that the model does not give to the label.
    doubt: UsualError = field(default_factory=UsualError)
    features: UsualFeatures = field(default_factory=UsualFeatures)

    def state(self) -> dict[str, Any]:
        return {
            name: {key: torch.tensor(x) if isinstance(x, np.ndarray) else x for key, x in vars(part).items()}
            for name, part in vars(self).items()
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Usual":
        features: dict[str, Any] = {
            key: x.numpy(force=True).copy() if torch.is_tensor(x) else x for key, x in state["features"].items()
        }
        return cls(
            **{name: UsualError(**state[name]) for name in ("loss", "norm", "doubt")},
            features=UsualFeatures(**features),
        )
