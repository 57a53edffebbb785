"""What is remembered about one optimizer's gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_pergrad.tracking.noise_scale import NoiseScale
from lightning_pergrad.tracking.outliers import Detector, Outlier
from lightning_pergrad.tracking.reading import Array, Reading

#: The number of examples over which the usual error and the usual norms of layers are averaged.
_MEMORY = 2048


class Tracker:
    """Follows the noise scale of the model and of each of its `layers`, and finds outliers."""

    def __init__(self, layers: Sequence[str]) -> None:
        self.layers = tuple(layers)
        self.detector = Detector()
        #: Output 0 is the whole model's.
        self._noise = NoiseScale(1 + len(layers))
        self._unmerged: list[Reading] = []
        #: Each layer's usual mean squared norm. It is zero for one that was never measured.
        self.usual: Array = np.zeros(len(layers))
        self._usual_error, self._examples = 0.0, 0

    @property
    def noise(self) -> NoiseScale:
        if self._unmerged:
            variances = np.stack([np.append(r.variance, r.layer_variances) for r in self._unmerged])
            signals = np.stack([np.append(r.signal, r.layer_signals) for r in self._unmerged])
            self._unmerged.clear()
            self._noise.update(torch.from_numpy(variances), torch.from_numpy(signals))
        return self._noise

    def add(self, reading: Reading) -> tuple[list[Outlier], Array]:
        """The step's outliers, and each example's error as a multiple of what is usual at this stage of training."""
        if reading.layers != self.layers:
            self._relabel(reading.layers)
        self._unmerged.append(reading)
        outliers = self.detector.flag(reading)
        errors = next((x for x in (reading.losses, reading.errors) if not np.isnan(x).all()), reading.norms)
        finite = np.isfinite(errors) & np.isfinite(reading.norms)
        if finite.all() and not (outliers and self._examples):
            self._examples = min(self._examples + len(errors), max(_MEMORY, 8 * len(errors)))
            rate = len(errors) / self._examples
            self._usual_error += rate * (float(errors.mean()) - self._usual_error)
            self.usual += rate * (np.nan_to_num(reading.layer_sq_norms, posinf=0) - self.usual)
        elif outliers:
            self.usual = np.where(self.usual > 0, self.usual, np.nan_to_num(reading.layer_sq_norms, posinf=0))
        return outliers, errors / self._usual_error if self._usual_error > 0 else errors * np.nan

    def _relabel(self, layers: tuple[str, ...]) -> None:
        """The model gained or lost layers. Those that stay keep their statistics."""
        before = {name: index for index, name in enumerate(self.layers)}
        sources = np.array([before.get(name, -1) for name in layers], int)
        sums = torch.nn.functional.pad(self.noise.sums, (0, 1))
        self.layers, self.usual = layers, np.append(self.usual, 0)[sources]
        self._noise = NoiseScale(1 + len(layers))
        self._noise.sums = sums[..., np.append(0, np.where(sources < 0, -1, sources + 1))]

    def state(self) -> dict[str, Any]:
        return {
            "layers": list(self.layers),
            "noise": self.noise.sums.clone(),
            "usual": torch.tensor(self.usual),
            "usual_error": self._usual_error,
            "examples": self._examples,
            "recent_norms": torch.tensor(self.detector.norms),
            "recent_targets": torch.tensor(self.detector.targets),
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Tracker":
        tracker = cls(state["layers"])
        tracker._noise.sums = state["noise"].cpu().clone()
        tracker._usual_error, tracker._examples = state["usual_error"], state["examples"]
        arrays = (state[key].numpy(force=True).copy() for key in ("usual", "recent_norms", "recent_targets"))
        tracker.usual, tracker.detector.norms, tracker.detector.targets = arrays
        return tracker
