"""The summary of one optimizer's steps between two logging steps."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_pergrad.reporting import formats, layers
from lightning_pergrad.tracking.host_stats import Array, HostStats
from lightning_pergrad.tracking.noise_scale import margins
from lightning_pergrad.tracking.outliers import Outlier
from lightning_pergrad.tracking.state import RunState


@dataclass(frozen=True)
class Interval:
    """Distributions, maxima and counts cover every step. Other values are the `latest` step's, as with `self.log`."""

    prefix: str
    latest: HostStats
    #: The finite norms of all steps, in order of size.
    norms: Array
    spoiled: int
    outliers: list[Outlier]
    noise: tuple[float, float, float]
    #: The largest number of examples in a step, since an epoch's last may be short.
    batch_size: int
    #: A row for each of `formats.LAYER_ROWS`, the first two as means over the steps. Unknown values are NaN.
    layers: Array

    @classmethod
    def of(cls, state: RunState, optimizer: int, prefix: str) -> "Interval":
        steps = [(stats, outliers) for stats, outliers in state.backlog if stats.optimizer == optimizer]
        tracker, latest = state.trackers[optimizer], steps[-1][0]
        norms = np.concatenate([np.empty(0), *(stats.norms for stats, _ in steps if stats.coverage.measured)])
        finite = np.isfinite(norms)
        scale, lower, upper = (float(value.reshape(-1)[0]) for value in tracker.noise.estimate())
        alike = np.array([(r.layer_sq_norms, r.layer_variances) for r, _ in steps if r.layers == latest.layers])
        known = np.isfinite(alike)
        with np.errstate(invalid="ignore"):
            means = np.where(known, alike, 0).sum(0) / known.sum(0)
        rows = np.vstack([means, margins(tracker.noise).numpy()[:, 1:]])
        rows = np.where(((tracker.usual > 0) | (means[0] > 0)) & np.isfinite(rows), rows, np.nan)
        flagged = [outlier for _, outliers in steps for outlier in outliers]
        size, spoiled = max(len(stats.norms) for stats, _ in steps), int((~finite).sum())
        return cls(prefix, latest, np.sort(norms[finite]), spoiled, flagged, (scale, lower, upper), size, rows)

    def quantiles(self) -> list[float]:
        if not len(self.norms):
            return [np.nan] * (len(formats.QUANTILES) + 1)
        return [float(self.norms[round(share * (len(self.norms) - 1))]) for share in (*formats.QUANTILES, 1)]

    @functools.cached_property
    def scalars(self) -> dict[str, float]:
        """By tag. What is not known at this step is left out."""
        low, _, median, _, high, largest = self.quantiles()
        values = {
            "norm_mean": self.latest.norms.mean(),
            "norm_max": largest,
            "norm_p05": low,
            "norm_median": median,
            "norm_p95": high,
            "variance": self.latest.variance,
            **_noise_tags("", *self.noise),
            "noise_scale_interval/low": self.noise[1] if np.isfinite(self.noise[0]) else np.nan,
            "noise_scale_interval/high": self.noise[2],
            "batch_size": self.batch_size,
            "coverage": self.latest.coverage.fraction,
            "outliers": len(self.outliers),
            "nonfinite": self.spoiled,
        }
        names, members = zip(*layers.groups(self.latest.layers), strict=True)
        latest = np.where(np.isnan(self.layers[:2]), np.nan, [self.latest.layer_sq_norms, self.latest.layer_variances])
        sq_norms, variances, *smoothed = layers.fold(np.vstack([latest, self.layers[2:]]), list(members))
        for name, norm, variance, noise in zip(
            names, np.sqrt(sq_norms), variances, layers.noise_scales(*smoothed).T, strict=True
        ):
            values |= {f"per_layer/{name}/norm_rms": norm, f"per_layer/{name}/variance": variance}
            values |= _noise_tags(f"per_layer/{name}/", *noise)
        return {self.prefix + tag: float(value) for tag, value in values.items() if np.isfinite(value)}

    def line(self) -> dict[str, Any]:
        """Its entry in the history, without the layers."""
        return {
            "step": self.latest.step,
            "optimizer": self.latest.optimizer,
            "quantiles": self.quantiles(),
            "variance": self.latest.variance,
            "noise": self.noise,
            "batch_size": self.batch_size,
            "coverage": self.latest.coverage.fraction,
        }


def _noise_tags(prefix: str, scale: float, lower: float, _: float) -> dict[str, float]:
    return {f"{prefix}noise_scale": scale} if np.isfinite(scale) else {f"{prefix}noise_scale_lower": lower}
