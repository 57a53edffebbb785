"""One optimizer's noise scale: which steps count toward it, and when it cannot be trusted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.tracking.draws import DrawTest
from lightning_pergrad.tracking.host_stats import Array, HostStats, NoiseSample
from lightning_pergrad.tracking.incidents import Incidents
from lightning_pergrad.tracking.noise_scale import NoiseScale, margins
from lightning_pergrad.tracking.outliers import Outlier
from lightning_pergrad.tracking.spikes import SpikeFilter

#: What is usual is judged over this many steps. The scale is withheld if more than this part of them gave no estimate.
_RECENT, _MOST_LACKING = 32, 2 / 3


class RunningNoise:
    """Output 0 is the whole model's, and the others are those of its `layers`."""

    def __init__(self, layers: int, incidents: Incidents) -> None:
        self.spikes, self._draws, self._incidents = SpikeFilter(), DrawTest(), incidents
        self._metric = NoiseScale(1 + layers)
        self._unmerged: list[NoiseSample] = []
        #: For each recent step: its examples, tokens and micro-batches, whether it gave no estimate, and if it did,
        #: its `imbalance` and whether it was `coupled`.
        self._recent: Array = np.empty((0, 6))
        self._lack: Reason | None = None

    def add(self, stats: HostStats, outliers: Sequence[Outlier]) -> None:
        squares, sample = stats.weights * np.square(stats.norms), stats.noise
        if sample is None or not np.isfinite(size := float(squares.sum())):
            return
        if stats.coverage.coupled and not len(self._recent):
            self._start_over()  # Version 1 took coupled examples for independent ones.
        squares[[stats.index(outlier.position) for outlier in outliers]] = 0
        is_ordinary = self.spikes.admits(size, float(squares.sum()))
        if self.spikes.starts_over():
            self._start_over()
        if isinstance(sample, Reason):
            self._lack, found = sample, (1, np.nan, np.nan)
        else:
            found = 0, sample.imbalance, sample.coupled
            if is_ordinary:
                self._unmerged.append(sample)
                self._draws.add(stats, sample.together)
        row = len(squares), stats.targets.sum() if stats.tokens else np.nan, stats.accumulation, *found
        self._recent = np.concatenate([self._recent[1 - _RECENT :], [row]])

    def _start_over(self) -> None:
        self._metric.reset()
        self._unmerged, self._draws = [], DrawTest()

    def _merged(self) -> NoiseScale:
        if self._unmerged:
            steps = torch.from_numpy(np.array([(sample.variances, sample.signals) for sample in self._unmerged]))
            self._unmerged.clear()
            self._metric.update(steps[:, 0], steps[:, 1])
        return self._metric

    def _mean(self, column: int) -> float:
        values = self._recent[:, column]
        return float(np.nanmean(values)) if np.isfinite(values).any() else np.nan

    def _median(self, column: int) -> int | None:
        return int(np.sort(self._recent[:, column])[len(self._recent) // 2]) if len(self._recent) else None

    @property
    def batch(self) -> int | None:
        """The usual number of examples in a step."""
        return self._median(0)

    @property
    def accumulation(self) -> int | None:
        """The usual number of micro-batches in a step, on one rank."""
        return self._median(2)

    @property
    def tokens(self) -> float:
        """Target tokens per example, or NaN."""
        return self._mean(1) / self._mean(0)

    @property
    def coupled(self) -> bool:
        """Whether the estimate compares whole micro-batches."""
        return self._mean(5) > 0.5

    @property
    def withheld(self) -> Reason | None:
        """Why there is no noise scale, if more steps would not give one."""
        return self._lack if self._mean(3) > _MOST_LACKING else self._draws.finding(self.coupled)

    @property
    def _is_valid(self) -> bool:
        return self.withheld is None and not self._incidents.is_broken

    def estimate(self) -> Array:
        """For each output the noise scale and the ends of its interval, `[3, outputs]`.

        A mean over unequal numbers of targets is estimated as if a target's mean gradient did not depend on their
        number. By Cauchy and Schwarz, that is off from the true scale `b` by at most `2√(imbalance · b)`.
        """
        scale, lower, upper = found = torch.stack(self._merged().estimate()).reshape(3, -1).numpy()
        if (imbalance := self._mean(4)) > 0:
            lower = np.square(np.sqrt(lower + imbalance) - np.sqrt(imbalance))
            found = np.stack([scale, lower, np.square(np.sqrt(np.maximum(upper, 0) + imbalance) + np.sqrt(imbalance))])
        return np.maximum(found, 0) if self._is_valid else np.full_like(found, np.nan)

    def margins(self) -> Array:
        """For each output the mean variance, the mean signal and their margins."""
        found = margins(self._merged()).numpy()
        return found if self._is_valid else np.full_like(found, np.nan)

    def relabel(self, sources: Array) -> None:
        """Each layer goes on from the one at this index, or from nothing at −1."""
        sums = torch.nn.functional.pad(self._merged().sums, (0, 1))
        self._metric = NoiseScale(1 + len(sources))
        self._metric.sums = sums[..., np.append(0, np.where(sources < 0, -1, sources + 1))]

    def state(self) -> dict[str, Any]:
        return {
            "noise": self._merged().sums.clone(),
            "recent_steps": torch.tensor(self._recent),
            "spikes": torch.tensor(self.spikes.steps),
            "draws": self._draws.state(),
            "lack": self._lack and [self._lack.cause.name, self._lack.detail],
        }

    def load(self, state: dict[str, Any]) -> None:
        """Version 1 has only `noise`."""
        self._metric.sums = state["noise"].cpu().clone()
        if "draws" in state:
            self._recent = state["recent_steps"].numpy(force=True).copy()
            self.spikes = SpikeFilter(state["spikes"].numpy(force=True).copy())
            self._draws.load(state["draws"])
            self._lack = state["lack"] and Reason(Cause[state["lack"][0]], state["lack"][1])
