"""What is remembered about one optimizer's gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_pergrad.tracking.host_stats import Array, HostStats
from lightning_pergrad.tracking.incidents import Incidents
from lightning_pergrad.tracking.outliers import Detector, Outlier
from lightning_pergrad.tracking.running_noise import RunningNoise

#: The number of examples over which the usual norms of layers are averaged.
_MEMORY = 2048


class Tracker:
    """Follows the noise scale of the model and of each of its `layers`, and finds outliers."""

    def __init__(self, layers: Sequence[str]) -> None:
        self.layers = tuple(layers)
        self.detector = Detector()
        self.incidents = Incidents()
        self.noise = RunningNoise(len(layers), self.incidents)
        #: Each layer's usual mean squared norm. It is zero for one that was never measured.
        self.usual: Array = np.zeros(len(layers))
        self._examples = 0

    def add(self, stats: HostStats) -> list[Outlier]:
        """Take in a step, and return its outliers."""
        if stats.layers != self.layers:
            self._relabel(stats.layers)
        outliers = self.detector.flag(stats)
        self.incidents.add(stats, outliers)
        self.noise.add(stats, outliers)
        size, sq_norms = len(stats.norms), np.where(np.isfinite(stats.layer_sq_norms), stats.layer_sq_norms, 0)
        if np.isfinite(stats.norms).all() and not (outliers and self._examples):
            self._examples = min(self._examples + size, max(_MEMORY, 8 * size))
            self.usual += size / self._examples * (sq_norms - self.usual)
        else:
            self.usual = np.where(self.usual > 0, self.usual, sq_norms)
        return outliers

    def _relabel(self, layers: tuple[str, ...]) -> None:
        """The model gained or lost layers. Those that stay keep their statistics."""
        before = {name: index for index, name in enumerate(self.layers)}
        sources = np.array([before.get(name, -1) for name in layers], int)
        self.layers, self.usual = layers, np.append(self.usual, 0)[sources]
        self.noise.relabel(sources)

    def state(self) -> dict[str, Any]:
        return {
            "layers": list(self.layers),
            **self.noise.state(),
            "incidents": dataclasses.asdict(self.incidents),
            "usual": torch.tensor(self.usual),
            "examples": self._examples,
            "recent_norms": torch.tensor(self.detector.norms),
            "recent_targets": torch.tensor(self.detector.targets),
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Tracker":
        tracker = cls(state["layers"])
        tracker.incidents = Incidents(**state.get("incidents", {}))
        tracker.noise = RunningNoise(len(tracker.layers), tracker.incidents)
        tracker.noise.load(state)
        tracker._examples = state["examples"]
        arrays = (state[key].numpy(force=True).copy() for key in ("usual", "recent_norms", "recent_targets"))
        tracker.usual, tracker.detector.norms, tracker.detector.targets = arrays
        return tracker
