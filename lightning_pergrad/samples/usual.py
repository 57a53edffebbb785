"""What is usual at the present stage of training. A visit is judged against that, as losses fall and features move."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lightning_pergrad.backward.sketches import FEATURES
from lightning_pergrad.base.aliases import Array
from lightning_pergrad.statistics.segments import Segments

#: The numbers of examples over which errors and features are averaged, and between two updates of the whitening.
_ERROR_MEMORY, _FEATURE_MEMORY, _BLOCK = 2048, 1024, 256
#: All changes fast at first, so the present level is that of the last sixteenth of the examples, within these limits.
_LEAST_RECENT, _MOST_RECENT = 16, 256
#: A value counts towards the usual as no more than this multiple of it.
_MOST = 100.0
#: The present level is at most this multiple of the long-term one, so that a stretch of bad samples cannot set its own.
_RISE = 1.5


def _recent(seen: int) -> float:
    return min(max(seen / 16, _LEAST_RECENT), _MOST_RECENT)


@dataclass
class UsualError:
    """Of a loss, which may be negative, or of a gradient's norm: the mean, and the mean of the absolute values."""

    mean: float = 0.0
    size: float = 0.0
    count: int = 0
    #: The same two over the latest examples, and the number of all that were seen.
    recent_mean: float = 0.0
    recent_size: float = 0.0
    seen: int = 0

    def follow(self, values: Array, is_counted: Array, steps: Segments, restarts: Array) -> tuple[Array, Array]:
        """Take in some steps' values, and return the usual mean and size at each one's step.

        A step that `restarts` owes nothing to those before it.
        """
        values, found = np.where(is_counted, values, 0), []
        sums = steps.sum(is_counted), steps.sum(values), steps.sum(np.abs(values)), steps.max(np.abs(values)), restarts
        for rows, (count, total, size, largest, restart) in zip(steps.slices, np.transpose(sums).tolist(), strict=True):
            if restart and count:
                self.count = self.seen = 0
            elif 0 < _MOST * self.size < largest:
                clipped = values[rows].clip(-_MOST * self.size, _MOST * self.size)
                total, size = float(clipped.sum()), float(np.abs(clipped).sum())
            if count:
                self._take(int(count), total / count, size / count)
            shrunk = min(1, _RISE * self.size / self.recent_size) if self.recent_size else 1
            mean = self.recent_mean if shrunk == 1 else _RISE * self.mean
            found.append((mean, self.recent_size * shrunk))
        means, sizes = steps.spread(np.array(found)).T
        return means, sizes

    def _take(self, count: int, mean: float, size: float) -> None:
        self.count, self.seen = min(self.count + count, max(_ERROR_MEMORY, 8 * count)), self.seen + count
        self.mean += (mean - self.mean) * count / self.count
        self.size += (size - self.size) * count / self.count
        memory = min(_recent(self.seen), self.seen)
        self.recent_mean += (mean - self.recent_mean) * min(1, count / memory)
        self.recent_size += (size - self.recent_size) * min(1, count / memory)


def relative(errors: Array, means: Array, sizes: Array) -> Array:
    """`errors / means` if none are negative, and still rising with them if some are."""
    return np.where(sizes > 0, (errors + (sizes - means)) / sizes, errors + 1)


@dataclass
class UsualFeatures:
    """A running Gaussian that gives outliers little weight, so that a small group of them cannot hide in it."""

    mean: Array = field(default_factory=lambda: np.zeros(FEATURES))
    #: Weighted sums of `[x, 1]ᵀ[x, 1]`, which decay, and so hold the covariance, the mean and the weight.
    moments: Array = field(default_factory=lambda: np.zeros((FEATURES + 1, FEATURES + 1)))
    whitening: Array = field(default_factory=lambda: np.zeros((FEATURES, FEATURES)))
    #: The mean logarithm of recent squared distances, and the number of all that were seen.
    log_scale: float = 0.0
    scaled: int = 0
    pending: int = 0

    def rarity(self, features: Array) -> Array:
        """Each row's squared Mahalanobis distance over the usual one: NaN until a first block has been seen."""
        rarity, known = np.full(len(features), np.nan), np.flatnonzero(np.isfinite(np.einsum("ij->i", features)))
        for rows in np.split(known, range(_BLOCK - self.pending, len(known), _BLOCK)) if len(known) else ():
            rarity[rows] = self._take(features[rows])
        return rarity

    def _take(self, features: Array) -> Array:
        # The products go through torch: NumPy's would wake a second pool of threads beside training's.
        count, rarity = len(features), np.full(len(features), np.nan)
        rows = np.ones((count, FEATURES + 1))
        rows[:, :-1] = features
        if self.whitening[0, 0]:
            whitened = (torch.from_numpy(rows[:, :-1] - self.mean) @ torch.from_numpy(self.whitening)).numpy()
            logs = np.log(np.einsum("ij,ij->i", whitened, whitened) + 1e-6)
            rarity = np.exp(logs - self._follow(logs))
            rows *= np.minimum(1, 2 / rarity)[:, None]
        torch.from_numpy(self.moments).addmm_(torch.from_numpy(rows.T), torch.from_numpy(rows))
        self.pending += count
        if self.pending >= _BLOCK:
            self._refit()
        return rarity

    def _follow(self, logs: Array) -> Array:
        """The usual value at the time of each. Young features drift so fast that distances grow within a block."""
        usual, memory = np.empty(len(logs)), int(_recent(self.scaled))
        for start in range(0, len(logs), memory):
            own = logs[start : start + memory]
            self.scaled += len(own)
            self.log_scale += float(own.sum() - len(own) * self.log_scale) / min(self.scaled, memory)
            usual[start : start + memory] = self.log_scale
        return usual

    def _refit(self) -> None:
        moments = self.moments / self.moments[-1, -1]
        self.mean = moments[-1, :-1]
        covariance = moments[:-1, :-1] - np.outer(self.mean, self.mean)
        floor = (3e-3 * np.trace(covariance) + 1e-9 * np.trace(moments)) / FEATURES
        root = torch.linalg.cholesky(torch.from_numpy(covariance + floor * np.eye(FEATURES)), upper=True)
        self.whitening = torch.linalg.solve_triangular(root, torch.from_numpy(np.eye(FEATURES)), upper=True).numpy()
        self.moments *= np.exp(-self.pending / _FEATURE_MEMORY)
        self.pending = 0


@dataclass
class Usual:
    """For one optimizer."""

    loss: UsualError = field(default_factory=UsualError)
    norm: UsualError = field(default_factory=UsualError)
    #: The probability that the model does not give to the label.
    doubt: UsualError = field(default_factory=UsualError)
    #: The logarithm of the odds for a pair's chosen side.
    preference: UsualError = field(default_factory=UsualError)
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
            **{name: UsualError(**state.get(name, {})) for name in ("loss", "norm", "doubt", "preference")},
            features=UsualFeatures(**features),
        )
