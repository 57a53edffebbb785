"""The summary of one optimizer's steps between two logging steps."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_pergrad.base.aliases import Array, Json
from lightning_pergrad.output import formats, layer_groups, verdict
from lightning_pergrad.output.group_reports import GroupReport, group_tags
from lightning_pergrad.statistics.outliers import Flagged, Outlier
from lightning_pergrad.statistics.step_table import StepTable
from lightning_pergrad.statistics.tracker import Tracker

#: Those of the whole model, which a callback may watch before they are known.
TAGS = (
    *("norm_mean", "norm_max", "norm_p05", "norm_median", "norm_p95", "grad_norm", "variance"),
    *("noise_scale", "noise_scale_lower", "noise_scale_interval/low", "noise_scale_interval/high"),
    *("noise_scale_tokens", "batch_size", "batch_tokens", "coverage"),
    *("outliers", "outlier_share", "nonfinite", "skipped"),
)


@dataclass(frozen=True)
class Interval:
    """Distributions, maxima and counts cover every step. Other values are the last step's, as with `self.log`."""

    prefix: str
    #: The table that has the last step.
    table: StepTable
    #: The finite norms of all steps, in order of size, and the number of the others.
    norms: Array
    spoiled: int
    outliers: list[Outlier]
    #: A row for each of `formats.LAYER_ROWS`, the first two as means over the steps. Unknown values are NaN.
    layers: Array
    #: The indices of the layers that got no gradient in any of the steps.
    frozen: list[int]
    #: Its entry in the history, without the layers.
    line: Json
    #: If the steps had groups, a row for each of `CURVES` and a column for each of the table's `group_names`.
    groups: Array | None

    @classmethod
    @np.errstate(all="ignore")
    def of(
        cls,
        steps: Sequence[tuple[StepTable, Flagged]],
        tracker: Tracker,
        groups: GroupReport | None,
        prefix: str,
        setting: str | None,
    ) -> "Interval":
        """`setting` is the loop's for the number of batches in a step."""
        tables, last = [table for table, _ in steps], steps[-1][0]
        norms = np.concatenate([table.examples.norms[table.steps.spread(table.is_measured)] for table in tables])
        finite, (noise, margins) = np.sort(norms[np.isfinite(norms)]), tracker.noise_scales()

        alike = [table for table in tables if table.layers.names == last.layers.names]
        by_step = np.concatenate([[table.sq_norms, table.variances[:, 1:]] for table in alike], 1)
        means = np.where(np.isfinite(by_step), by_step, 0).sum(1) / np.isfinite(by_step).sum(1)
        layers = np.vstack([means, margins[:, 1:]])
        layers = np.where(((tracker.usual > 0) | (means[0] > 0)) & np.isfinite(layers), layers, np.nan)
        frozen = np.flatnonzero(~np.concatenate([table.trained for table in alike]).any(0)).tolist()

        size = max(int(table.steps.sizes.max()) for table in tables)  # An epoch's last step may be short.
        line = {
            "step": last.facts[-1].step,
            "optimizer": last.optimizer,
            "quantiles": _quantiles(finite),
            "variance": last.variances.item(-1, 0),
            "noise": tuple(noise[:, 0].tolist()),
            "batch_size": size,
            "coverage": last.facts[-1].coverage.fraction,
            "grad_norm": last.grad_norms.item(-1),
            "setting": setting,
            **_circumstances(tracker, size),
        }
        outliers = [outlier for _, flagged in steps for outlier in flagged.values()]
        if outliers:
            is_flagged = np.isin(finite, [outlier.norm for outlier in outliers])
            line["unflagged"] = _quantiles(finite[~is_flagged])
        curves = None if groups is None else groups.curves(tables)
        return cls(prefix, last, finite, len(norms) - len(finite), outliers, layers, frozen, line, curves)

    @property
    def step(self) -> int:
        return self.table.facts[-1].step

    @property
    def scalars(self) -> dict[str, float]:
        """By tag. What is not known at this step is left out."""
        return {tag: value for tag, value in self.metrics.items() if math.isfinite(value)}

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        """By tag. What is not known at this step is NaN."""
        table, line, tokens = self.table, self.line, self.line.get("tokens", np.nan)
        (low, _, median, _, high, largest), (scale, lower, upper) = line["quantiles"], line["noise"]
        values = {
            "norm_mean": table.examples.norms[table.steps.starts[-1] :].mean(),
            "norm_max": largest,
            "norm_p05": low,
            "norm_median": median,
            "norm_p95": high,
            **{name: line[name] for name in ("grad_norm", "variance", "batch_size", "coverage")},
            **_noise_tags("", scale, lower),
            "noise_scale_interval/low": lower if math.isfinite(scale) else np.nan,
            "noise_scale_interval/high": upper,
            "noise_scale_tokens": scale * tokens,
            "batch_tokens": line["usual_batch"] * tokens,
            "outliers": len(self.outliers),
            "outlier_share": line.get("outlier_share", 0) if len(self.norms) else np.nan,
            "nonfinite": self.spoiled,
            "skipped": len(line["skipped"]) if "skipped" in line else np.nan,
        }
        names, members = zip(*layer_groups.groups(table.layers.names), strict=True)
        latest = np.where(np.isnan(self.layers[:2]), np.nan, [table.sq_norms[-1], table.variances[-1, 1:]])
        sq_norms, variances, *smoothed = layer_groups.fold(np.vstack([latest, self.layers[2:]]), list(members))
        by_group = np.column_stack([np.sqrt(sq_norms), variances, *layer_groups.noise_scales(*smoothed)[:2]]).tolist()
        for name, (norm, variance, scale, lower) in zip(names, by_group, strict=True):
            values |= {f"per_layer/{name}/norm_rms": norm, f"per_layer/{name}/variance": variance}
            values |= _noise_tags(f"per_layer/{name}/", scale, lower)
        if self.groups is not None:
            values |= group_tags(table.group_names, self.groups)
        return {self.prefix + tag: float(value) if math.isfinite(value) else np.nan for tag, value in values.items()}


def _quantiles(norms: Array) -> list[float]:
    """Of sorted norms, with the largest."""
    places = [round(share * (len(norms) - 1)) for share in (*formats.QUANTILES, 1)]
    return list(norms[places].tolist()) if len(norms) else [np.nan] * len(places)


def _circumstances(tracker: Tracker, size: int) -> Json:
    """What a verdict needs besides the noise scale. Those that do not apply are left out."""
    noise, incidents = tracker.noise, tracker.incidents
    fields = {
        "usual_batch": noise.batch or size,
        "accumulation": noise.accumulation,
        "tokens": noise.tokens > 0 and noise.tokens,
        "withheld": (why := noise.withheld) and verdict.withheld(why),
        "coupled": noise.coupled,
        "early": noise.is_early,
        "lagged": noise.is_lagged,
        "not_finite": incidents.is_broken and {"step": incidents.since, "layer": incidents.layer},
        "blow_up": tracker.detector.watch.latest,
        "outlier_share": noise.spikes.share,
        "spikes": noise.spikes.count,
        "skipped_total": incidents.skipped,
    }
    skipped = {} if incidents.skipped is None else {"skipped": list(incidents.unreported)}
    return {name: value for name, value in fields.items() if value} | skipped


def _noise_tags(prefix: str, scale: float, lower: float) -> dict[str, float]:
    return {f"{prefix}noise_scale": scale, f"{prefix}noise_scale_lower": np.nan if math.isfinite(scale) else lower}
