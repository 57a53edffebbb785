"""Which of a step's examples are extreme against those before it."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_pergrad.tracking.host_stats import Array, HostStats, SampleId

#: Healthy norms are too skewed for a rule on their median and spread, so the threshold is a multiple of their tail.
_MULTIPLE, _TAIL = 3.0, 0.99
WARM_UP = 256
_HISTORY_EXAMPLES, _HISTORY_STEPS = 4096, 32
#: When more of a step than this is flagged, training has moved, and the history must follow.
_SHIFT = 0.25


@dataclass(frozen=True)
class Outlier:
    """An example whose gradient was extreme or not finite."""

    step: int
    optimizer: int
    #: Its place in that step's `norms`.
    position: int
    #: `None` where the sample is unknown.
    sample_id: SampleId | None
    norm: float
    #: The largest norm that would have passed. Infinite during the warm-up.
    threshold: float
    #: The layers that hold most of its squared norm, and the share of each. Only the most extreme examples have this
    #: and what follows.
    layers: dict[str, float] = field(default_factory=dict)
    #: The first layer of the backward pass at which its gradient was extreme.
    first_layer: str | None = None
    #: An image `[C, H, W]` of bytes, or text.
    preview: Tensor | str | None = None
    #: Where its batch was saved, with `save_batches`. Under a remote folder this is a URL.
    batch_path: Path | str | None = None


class Detector:
    """Remembers recent norms and lengths."""

    def __init__(self) -> None:
        self.norms: Array = np.empty(0)
        self.targets: Array = np.empty(0)
        self.broken = False

    def flag(self, stats: HostStats) -> list[Outlier]:
        """The step's outliers, most extreme first. The step then joins the history."""
        if stats.overflow or not stats.coverage.measured:
            return []
        norms, finite = stats.norms, np.isfinite(stats.norms)
        limits = self._threshold() * self._allowance(stats.targets)
        extreme = finite & (norms > limits)
        indices = np.flatnonzero(extreme | self._culprits(stats, ~finite))
        # An example without a gradient, such as one that is all padding, says nothing about the others.
        kept = finite & (norms > 0) & (~extreme | (extreme.mean() > _SHIFT))
        span = max(_HISTORY_EXAMPLES, _HISTORY_STEPS * len(norms))
        self.norms = np.concatenate([self.norms, norms[kept]])[-span:]
        self.targets = np.concatenate([self.targets, stats.targets[kept & (stats.targets > 1)]])[-span:]
        flagged = [
            Outlier(stats.step, stats.optimizer, at, stats.sample(at), float(norms[i]), float(limits[i]))
            for i, at in zip(indices.tolist(), stats.positions[indices].tolist(), strict=True)
        ]
        return sorted(flagged, key=lambda outlier: -extremity(outlier.norm, outlier.threshold))

    def _threshold(self) -> float:
        return _MULTIPLE * _quantile(self.norms, _TAIL) if len(self.norms) >= WARM_UP else np.inf

    def _allowance(self, targets: Array) -> Array:
        """A sum over `T` targets grows no faster than `T`, and the noise of a mean over them falls as `1/√T`."""
        if not len(self.targets):
            return np.ones(len(targets))
        longer = targets / _quantile(self.targets, 0.9)
        shorter = np.sqrt(_quantile(self.targets, 0.1) / np.maximum(targets, 1))
        return np.asarray(np.fmax(1, np.fmax(longer, shorter)))

    def _culprits(self, stats: HostStats, spoiled: Array) -> Array:
        """One bad example can spoil the gradients of all, through batch statistics or through the weights."""
        was_broken, self.broken = self.broken, bool(spoiled.any())
        if not self.broken:
            return spoiled
        if (inputs := spoiled & np.isinf(stats.levels)).any():
            return np.asarray(inputs)
        return spoiled & ~(was_broken and spoiled.all())


def extremity(norm: float, threshold: float) -> float:
    """How many times its threshold a norm is."""
    return norm / threshold if np.isfinite(norm) else np.inf


def _quantile(values: Array, share: float) -> float:
    rank = int(share * (len(values) - 1) + 0.5)
    return float(np.partition(values, rank)[rank])
