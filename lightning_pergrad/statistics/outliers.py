"""Which of a step's examples are extreme against those before it."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_pergrad.base.aliases import Array, SampleId
from lightning_pergrad.statistics.step_table import StepTable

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


#: A table's outliers by their rows among its examples: step by step, and the most extreme of a step first.
Flagged = dict[int, Outlier]


class Detector:
    """Remembers recent norms and lengths."""

    def __init__(self) -> None:
        self.norms: Array = np.empty(0)
        self.targets: Array = np.empty(0)
        self._is_broken = False

    def flag(self, table: StepTable) -> Flagged:
        """Each step is held against the history, and then joins it."""
        examples, flagged = table.examples, Flagged()
        # An example without a gradient, such as one that is all padding, says nothing about the others.
        is_telling = np.isfinite(examples.norms) & (examples.norms > 0)
        largest, has_lengths = table.steps.max(examples.norms).tolist(), (examples.targets > 1).any()
        for step in np.flatnonzero(table.is_measured & ~table.overflows).tolist():
            rows, threshold = table.steps.slices[step], self._threshold()
            norms, kept = examples.norms[rows], is_telling[rows]
            was_broken, self._is_broken = self._is_broken, not math.isfinite(largest[step])
            if self._is_broken or largest[step] > threshold:
                limits = threshold * self._allowance(examples.targets[rows])
                is_extreme = kept & (norms > limits)
                found = np.flatnonzero(is_extreme | _culprits(norms, examples.levels[rows], was_broken))
                ratios = np.nan_to_num(norms[found] / limits[found], nan=np.inf)
                for at in found[np.argsort(-ratios, kind="stable")].tolist():
                    flagged[rows.start + at] = _outlier(table, rows.start + at, float(limits[at]))
                kept = kept & (~is_extreme | (is_extreme.mean() > _SHIFT))
            span = max(_HISTORY_EXAMPLES, _HISTORY_STEPS * len(norms))
            self.norms = np.concatenate([self.norms, norms[kept]])[-span:]
            if has_lengths:
                targets = examples.targets[rows]
                self.targets = np.concatenate([self.targets, targets[kept & (targets > 1)]])[-span:]
        return flagged

    def _threshold(self) -> float:
        return _MULTIPLE * _quantile(self.norms, _TAIL) if len(self.norms) >= WARM_UP else np.inf

    def _allowance(self, targets: Array) -> Array:
        """A sum over `T` targets grows no faster than `T`, and the noise of a mean over them falls as `1/√T`."""
        if not len(self.targets):
            return np.ones(len(targets))
        longer = targets / _quantile(self.targets, 0.9)
        shorter = np.sqrt(_quantile(self.targets, 0.1) / np.maximum(targets, 1))
        return np.asarray(np.fmax(1, np.fmax(longer, shorter)))


def extremity(norm: float, threshold: float) -> float:
    """How many times its threshold a norm is."""
    return norm / threshold if math.isfinite(norm) else math.inf


def _culprits(norms: Array, levels: Array, was_broken: bool) -> Array:
    """One bad example can spoil the gradients of all, through batch statistics or through the weights."""
    is_spoiled = ~np.isfinite(norms)
    has_bad_input = is_spoiled & np.isinf(levels)
    return np.asarray(has_bad_input if has_bad_input.any() else is_spoiled & ~(was_broken & is_spoiled.all()))


def _outlier(table: StepTable, row: int, threshold: float) -> Outlier:
    position, norm = table.examples.positions.item(row), table.examples.norms.item(row)
    return Outlier(table.facts_of(row).step, table.optimizer, position, table.sample_of(row), norm, threshold)


def _quantile(values: Array, share: float) -> float:
    rank = int(share * (len(values) - 1) + 0.5)
    return float(np.partition(values, rank)[rank])
