"""The summary of one optimizer's steps between two logging steps."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_pergrad.reporting import formats, layers, verdict
from lightning_pergrad.tracking.gradients import Tracker
from lightning_pergrad.tracking.host_stats import Array, HostStats
from lightning_pergrad.tracking.outliers import Outlier
from lightning_pergrad.tracking.state import RunState

#: Those of the whole model, which a callback may watch before they are known.
TAGS = (
    *("norm_mean", "norm_max", "norm_p05", "norm_median", "norm_p95", "grad_norm", "variance"),
    *("noise_scale", "noise_scale_lower", "noise_scale_interval/low", "noise_scale_interval/high"),
    *("noise_scale_tokens", "batch_size", "batch_tokens", "coverage"),
    *("outliers", "outlier_share", "nonfinite", "skipped"),
)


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
    #: The indices of the layers that got no gradient in any of the steps.
    frozen: list[int]
    #: What a verdict needs besides `noise`, as fields of a history line.
    circumstances: dict[str, Any]

    @classmethod
    def of(cls, state: RunState, optimizer: int, prefix: str) -> "Interval":
        steps = [(stats, outliers) for stats, outliers in state.backlog if stats.optimizer == optimizer]
        tracker, latest = state.trackers[optimizer], steps[-1][0]
        norms = np.concatenate([np.empty(0), *(stats.norms for stats, _ in steps if stats.coverage.measured)])
        finite = np.isfinite(norms)
        scale, lower, upper = tracker.noise.estimate()[:, 0].tolist()
        alike = np.array([(r.layer_sq_norms, r.layer_variances) for r, _ in steps if r.layers == latest.layers])
        known = np.isfinite(alike)
        with np.errstate(invalid="ignore"):
            means = np.where(known, alike, 0).sum(0) / known.sum(0)
        rows = np.vstack([means, tracker.noise.margins()[:, 1:]])
        rows = np.where(((tracker.usual > 0) | (means[0] > 0)) & np.isfinite(rows), rows, np.nan)
        flagged = [outlier for _, outliers in steps for outlier in outliers]
        size, spoiled = max(len(stats.norms) for stats, _ in steps), int((~finite).sum())
        trained = [r.trained for r, _ in steps if r.layers == latest.layers and r.trained is not None]
        frozen = np.flatnonzero(~np.any(trained, 0)).tolist() if trained else []
        noise, circumstances = (scale, lower, upper), _circumstances(tracker, size)
        return cls(prefix, latest, np.sort(norms[finite]), spoiled, flagged, noise, size, rows, frozen, circumstances)

    def quantiles(self) -> list[float]:
        if not len(self.norms):
            return [np.nan] * (len(formats.QUANTILES) + 1)
        return [float(self.norms[round(share * (len(self.norms) - 1))]) for share in (*formats.QUANTILES, 1)]

    @property
    def scalars(self) -> dict[str, float]:
        """By tag. What is not known at this step is left out."""
        return {tag: value for tag, value in self.metrics.items() if math.isfinite(value)}

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        """By tag. What is not known at this step is NaN."""
        low, _, median, _, high, largest = self.quantiles()
        known, tokens = self.circumstances, self.circumstances.get("tokens", np.nan)
        values = {
            "norm_mean": self.latest.norms.mean(),
            "norm_max": largest,
            "norm_p05": low,
            "norm_median": median,
            "norm_p95": high,
            "grad_norm": self.latest.grad_norm,
            "variance": self.latest.variance,
            **_noise_tags("", *self.noise),
            "noise_scale_interval/low": self.noise[1] if np.isfinite(self.noise[0]) else np.nan,
            "noise_scale_interval/high": self.noise[2],
            "noise_scale_tokens": self.noise[0] * tokens,
            "batch_size": self.batch_size,
            "batch_tokens": known["usual_batch"] * tokens,
            "coverage": self.latest.coverage.fraction,
            "outliers": len(self.outliers),
            "outlier_share": known.get("outlier_share", 0) if len(self.norms) else np.nan,
            "nonfinite": self.spoiled,
            "skipped": len(known["skipped"]) if "skipped" in known else np.nan,
        }
        names, members = zip(*layers.groups(self.latest.layers), strict=True)
        latest = np.where(np.isnan(self.layers[:2]), np.nan, [self.latest.layer_sq_norms, self.latest.layer_variances])
        sq_norms, variances, *smoothed = layers.fold(np.vstack([latest, self.layers[2:]]), list(members))
        for name, norm, variance, noise in zip(
            names, np.sqrt(sq_norms), variances, layers.noise_scales(*smoothed).T, strict=True
        ):
            values |= {f"per_layer/{name}/norm_rms": norm, f"per_layer/{name}/variance": variance}
            values |= _noise_tags(f"per_layer/{name}/", *noise)
        return {self.prefix + tag: float(value) if math.isfinite(value) else np.nan for tag, value in values.items()}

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
            "grad_norm": self.latest.grad_norm,
            **self.circumstances,
        }


def _circumstances(tracker: Tracker, size: int) -> dict[str, Any]:
    """Those that do not apply are left out."""
    noise, incidents = tracker.noise, tracker.incidents
    fields = {
        "usual_batch": noise.batch or size,
        "accumulation": noise.accumulation,
        "tokens": noise.tokens if noise.tokens > 0 else None,
        "withheld": (why := noise.withheld) and verdict.withheld(why),
        "coupled": noise.coupled,
        "not_finite": incidents.is_broken and {"step": incidents.since, "layer": incidents.layer},
        "outlier_share": noise.spikes.share,
        "spikes": noise.spikes.count,
        "skipped_total": incidents.skipped,
    }
    skipped = {} if incidents.skipped is None else {"skipped": list(incidents.unreported)}
    return {name: value for name, value in fields.items() if value} | skipped


def _noise_tags(prefix: str, scale: float, lower: float, _: float) -> dict[str, float]:
    return {f"{prefix}noise_scale": scale, f"{prefix}noise_scale_lower": np.nan if np.isfinite(scale) else lower}
