"""Which of a step's examples are extreme against those before it."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_pergrad.base.aliases import Array, SampleId
from lightning_pergrad.statistics.blow_ups import BlowUpWatch, Lead
from lightning_pergrad.statistics.step_table import StepTable

#: Healthy norms are too skewed for a rule on their median and spread, so the threshold is a multiple of their tail.
_MULTIPLE, _TAIL = 3.0, 0.99
#: That tail takes this many norms. Fewer give a rougher threshold, of at least this multiple of their 90th percentile.
WARM_UP, _ROUGH_MULTIPLE = 256, 10.0
#: That takes this many, and a run's first examples are compared with up to twice as many that follow.
_FEWEST = 8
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
    #: The largest norm that would have passed. Infinite if there were too few to compare it with.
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
        #: The largest level of an input that was not flagged.
        self.level = np.nan
        self.watch = BlowUpWatch()
        #: For each step of the latest table, whether its weights were ruined.
        self.is_ruined: Array = np.empty(0, bool)

    def flag(self, table: StepTable) -> Flagged:
        """Each step is held against the history, and then joins it."""
        examples, flagged = table.examples, Flagged()
        # An example without a gradient, such as one that is all padding, says nothing about the others.
        is_telling = np.isfinite(examples.norms) & (examples.norms > 0)
        largest, has_lengths = table.steps.max(examples.norms).tolist(), (examples.targets > 1).any()
        levels = table.steps.max(examples.levels).tolist()
        losses = table.steps.sum(examples.weights * examples.terms).tolist()
        self.is_ruined = np.zeros(len(table.facts), bool)
        for step in np.flatnonzero(table.is_measured & ~table.overflows).tolist():
            rows, reference = table.steps.slices[step], self.norms
            norms, kept = examples.norms[rows], is_telling[rows]
            if len(reference) < 2 * _FEWEST:
                ahead = examples.norms[rows.start :][is_telling[rows.start :]]
                reference = np.append(reference, ahead[: max(len(norms), 2 * _FEWEST - len(reference))])
            usual, threshold = _bounds(reference)
            self.is_ruined[step] = self.watch.blames_weights(
                table.facts[step].step, norms, losses[step], usual, threshold
            )
            if largest[step] <= threshold and math.isfinite(largest[step]):
                self.watch.conclude(norms, None)
                self.level = np.fmax(self.level, levels[step])
            else:
                is_flagged = self._flag_step(table, step, threshold, flagged)
                kept = kept & (~is_flagged | (is_flagged.mean() > _SHIFT))
            span = max(_HISTORY_EXAMPLES, _HISTORY_STEPS * len(norms))
            self.norms = np.concatenate([self.norms, norms[kept]])[-span:]
            if has_lengths:
                targets = examples.targets[rows]
                self.targets = np.concatenate([self.targets, targets[kept & (targets > 1)]])[-span:]
        return flagged

    def _flag_step(self, table: StepTable, step: int, threshold: float, flagged: Flagged) -> Array:
        """Add the step's outliers to `flagged`, and say which of its examples they are."""
        rows, is_ruined = table.steps.slices[step], self.is_ruined[step]
        norms, levels = table.examples.norms[rows], table.examples.levels[rows]
        is_finite, limits = np.isfinite(norms), threshold * self._allowance(table.examples.targets[rows])
        if is_ruined:  # An example must then stand out from its own step, or have an odd input.
            own_threshold = _bounds(norms[is_finite & (norms > 0)])[1]
            limits = np.where(levels > _MULTIPLE * self.level, limits, np.maximum(limits, own_threshold))
        elif self.watch.is_disturbed and len(self.norms) and (norms > limits).mean() <= _SHIFT:
            limits *= np.fmax(1, np.median(norms) / np.median(self.norms))  # The whole step has risen.
        # One bad input can spoil the gradients of all, through batch statistics.
        is_spoiled = ~is_finite & np.isinf(levels)
        if not (is_spoiled.any() or is_ruined):
            is_spoiled = ~is_finite
        is_flagged = is_spoiled | (is_finite & (norms > limits))
        found, lead = np.flatnonzero(is_flagged), None
        outliers = [_outlier(table, rows.start + at, float(limits[at])) for at in found.tolist()]
        sizes = np.array([extremity(outlier.norm, outlier.threshold) for outlier in outliers])
        flagged |= {rows.start + found.item(at): outliers[at] for at in np.argsort(-sizes, kind="stable").tolist()}
        if 0 < len(found) <= max(1, _SHIFT * len(norms)) and (is_spoiled.any() or not is_ruined):
            worst = outliers[sizes.argmax()]
            lead = Lead(worst.step, worst.position, worst.sample_id, sizes.max())
        self.watch.conclude(norms[~is_flagged], lead)
        return np.asarray(is_flagged)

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


def _bounds(norms: Array) -> tuple[float, float]:
    """The 90th percentile of some norms, and the threshold that they set."""
    if len(norms) < _FEWEST:
        return math.inf, math.inf
    median, usual, tail = np.sort(norms)[[int(share * (len(norms) - 1) + 0.5) for share in (0.5, 0.9, _TAIL)]].tolist()
    if len(norms) >= WARM_UP:
        return usual, _MULTIPLE * tail
    # A model that fits most examples already has norms that span many orders of magnitude.
    return usual, usual * max(_ROUGH_MULTIPLE, (usual / median) * (usual / median))


def _outlier(table: StepTable, row: int, threshold: float) -> Outlier:
    position, norm = table.examples.positions.item(row), table.examples.norms.item(row)
    return Outlier(table.facts_of(row).step, table.optimizer, position, table.sample_of(row), norm, threshold)


def _quantile(values: Array, share: float) -> float:
    rank = int(share * (len(values) - 1) + 0.5)
    return float(np.partition(values, rank)[rank])
