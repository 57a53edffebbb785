"""What is remembered about one optimizer's gradients."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.engine.parameters import layer_of
from lightning_pergrad.statistics.blow_ups import BlowUpWatch
from lightning_pergrad.statistics.outliers import Detector, Flagged
from lightning_pergrad.statistics.running_noise import RunningNoise
from lightning_pergrad.statistics.step_table import StepTable

#: The number of examples over which the usual norms of layers are averaged.
_MEMORY = 2048


@dataclass
class Incidents:
    """What has gone wrong with the steps."""

    #: The number of examples that were flagged, and of steps that were skipped. The second is `None` without `skip`.
    flagged: int = 0
    skipped: int | None = None
    #: The skipped steps that have not been reported yet.
    unreported: list[int] = field(default_factory=list)
    #: The first of the latest steps whose gradients were all not finite, and its first such layer.
    since: int | None = None
    layer: str | None = None
    #: Whether that is one step, which was skipped.
    averted: bool = False

    @property
    def is_broken(self) -> bool:
        """Whether the gradient is no longer finite."""
        return self.since is not None and not self.averted

    def add(self, table: StepTable, is_finite: Array, flagged: int) -> None:
        self.flagged += flagged
        for step in np.flatnonzero(table.is_measured & ~table.overflows).tolist():
            self.averted, facts = False, table.facts[step]
            if is_finite[step]:
                self.since = self.layer = None
            elif self.since is None:
                spoiled = set(np.compress(~np.isfinite(table.sq_norms[step]), table.layers.names))
                backward = map(layer_of, facts.own.batches[0].names if facts.own and facts.own.batches else ())
                self.since, self.layer = facts.step, next((layer for layer in backward if layer in spoiled), None)

    def decide(self, step: int, skips: bool) -> None:
        """Note whether a step is left out. If it was measured, it has been added."""
        self.skipped = (self.skipped or 0) + skips
        if skips:
            self.unreported.append(step)
            self.averted = self.since == step


class Tracker:
    """Follows the noise scale of the model and of each of its `layers`, and finds outliers."""

    def __init__(self, layers: Sequence[str] = ()) -> None:
        self.layers = tuple(layers)
        self.detector, self.incidents, self.noise = Detector(), Incidents(), RunningNoise(len(layers))
        #: Each layer's usual mean squared norm. It is zero for one that was never measured.
        self.usual: Array = np.zeros(len(layers))
        self._examples = 0

    @np.errstate(all="ignore")
    def add(self, table: StepTable) -> Flagged:
        """Take in some steps, and return their outliers."""
        if table.layers.names != self.layers:
            self._relabel(table.layers.names)
        flagged, is_finite = self.detector.flag(table), table.steps.all(np.isfinite(table.examples.norms))
        self.incidents.add(table, is_finite, len(flagged))
        self.noise.add(table, flagged)
        with_outliers = set(map(table.steps.containing, flagged))
        for step, sq_norms in enumerate(np.nan_to_num(table.sq_norms, posinf=0)):
            if is_finite[step] and not (step in with_outliers and self._examples):
                size = table.steps.sizes.item(step)
                self._examples = min(self._examples + size, max(_MEMORY, 8 * size))
                self.usual += size / self._examples * (sq_norms - self.usual)
            else:
                self.usual = np.where(self.usual > 0, self.usual, sq_norms)
        return flagged

    def _relabel(self, layers: tuple[str, ...]) -> None:
        """The model gained or lost layers. Those that stay keep their statistics."""
        before = {name: index for index, name in enumerate(self.layers)}
        sources = np.array([before.get(name, -1) for name in layers], int)
        self.layers, self.usual = layers, np.append(self.usual, 0)[sources]
        self.noise.relabel(sources)

    def noise_scales(self) -> tuple[Array, Array]:
        """The `estimate` and the `margins` of the running noise, or NaN where they cannot be trusted."""
        factor = 1.0 if self.noise.withheld is None and not self.incidents.is_broken else np.nan
        return self.noise.estimate() * factor, self.noise.margins() * factor

    def state(self) -> dict[str, Any]:
        return {
            "layers": list(self.layers),
            **self.noise.state(),
            "incidents": dataclasses.asdict(self.incidents),
            "usual": torch.tensor(self.usual),
            "examples": self._examples,
            "recent_norms": torch.tensor(self.detector.norms),
            "recent_targets": torch.tensor(self.detector.targets),
            "level": float(self.detector.level),
            "last_step": self.detector.watch.last_step,
            "blow_up": self.detector.watch.latest,
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Tracker":
        tracker = cls(state["layers"])
        tracker.incidents, tracker._examples = Incidents(**state.get("incidents", {})), state["examples"]
        tracker.noise.load(state)
        arrays = (state[key].numpy(force=True).copy() for key in ("usual", "recent_norms", "recent_targets"))
        tracker.usual, tracker.detector.norms, tracker.detector.targets = arrays
        tracker.detector.level = state.get("level", np.nan)
        tracker.detector.watch = BlowUpWatch(state.get("last_step"), state.get("blow_up"))
        return tracker
