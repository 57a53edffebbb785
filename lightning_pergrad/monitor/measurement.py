"""One optimizer step over all of its micro-batches and ranks."""

import enum
import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.engine.parameters import layer_of
from lightning_pergrad.stats import moments
from lightning_pergrad.tracking.reading import Array, Coverage, Reading

INCOMPLETE = "a part of the step could not be measured, so its examples are missing"


class ByExample(enum.IntEnum):
    """The rows of the table with a column for each example."""

    #: The squared norm of the example's share, in the units of `.grad`.
    SQ_SHARE = 0
    #: The share over the example's gradient. Scaled to sum to 1, this is its weight.
    MASS = 1
    LOSS = 2
    TARGETS = 3
    SQ_ERROR = 4
    LEVEL = 5
    ROUGHNESS = 6
    #: 1 if a finite loss was scaled up in half precision, where an overflow is routine.
    MAY_OVERFLOW = 7


class ByLayer(enum.IntEnum):
    """The rows of each rank's table with a column for each layer."""

    #: `Σ mass · ‖g‖²`.
    MOMENT = 0
    #: The squared norm of `.grad`, for the parameters that every rank holds whole, and for its shards of the others.
    WHOLE = 1
    SHARD = 2
    STRAY = 3


@dataclass(frozen=True)
class Facts:
    """What the host knows about a step without waiting for the device."""

    serial: int
    step: int
    optimizer: int
    layers: tuple[str, ...]
    coverage: Coverage
    #: The coarsest precision on the way to the gradients.
    dtype: torch.dtype
    no_variance: str | None


class Measurement:
    """The statistics of one optimizer step, over all of its examples on all ranks."""

    def __init__(self, facts: Facts, examples: Tensor, layers: Tensor, ids: Tensor | list[str] | None) -> None:
        self._facts, self._examples, self._layers, self._ids = facts, examples, layers, ids

    def __repr__(self) -> str:
        return f"Measurement(step={self.step}, examples={self._examples.shape[1]})"

    @property
    def step(self) -> int:
        """The step, as the logger counts."""
        return self._facts.step

    @property
    def norms(self) -> Tensor:
        """Each example's gradient norm, rank by rank and within that micro-batch by micro-batch. On the device."""
        return self._examples[ByExample.SQ_SHARE].sqrt() / self._examples[ByExample.MASS]

    @property
    def weights(self) -> Tensor:
        """The weight that training gave each example. They sum to 1."""
        return self._examples[ByExample.MASS] / self._examples[ByExample.MASS].sum()

    @property
    def variance(self) -> Tensor | None:
        """The trace of the gradients' covariance, or `None` where it is undefined. Reading it waits for the device."""
        reading = self._reading
        undefined = np.isnan(reading.variance) and (reading.no_variance or np.isfinite(reading.norms).all())
        return None if undefined else self._examples.new_tensor(reading.variance)

    @property
    def sample_ids(self) -> Tensor | list[str] | None:
        """Each example's sample, in the order of `norms`. `None` where that is unknown."""
        return self._ids

    @property
    def uncovered(self) -> dict[str, str]:
        """For each parameter that is left out of the numbers, the reason."""
        return {name: reason for name, (reason, _) in self._facts.coverage.uncovered.items()}

    @property
    def coupled(self) -> list[str]:
        """Why the examples influence each other, if they do."""
        return list(self._facts.coverage.coupled)

    @functools.cached_property
    def _reading(self) -> Reading:
        examples, layers = (np.asarray(x.numpy(force=True), float) for x in (self._examples, self._layers))
        ids = (
            self._ids.numpy(force=True) if isinstance(self._ids, Tensor) else self._ids and np.array(self._ids, object)
        )
        with np.errstate(all="ignore"):
            return _read(self._facts, examples, layers, ids if isinstance(ids, np.ndarray) else None)


def on_host(measurement: Measurement) -> Reading:
    """Wait for the device, and work out the statistics."""
    return measurement._reading


def _read(facts: Facts, examples: Array, layers: Array, ids: Array | None) -> Reading:
    masses = examples[ByExample.MASS]
    if np.isnan(masses).any():
        # A rank failed after it had announced its examples, and sent blanks in their place.
        facts = replace(facts, no_variance=INCOMPLETE, coverage=replace(facts.coverage, measured=0))
    norms, weights = np.sqrt(examples[ByExample.SQ_SHARE]) / masses, masses / masses.sum()
    sum_sq_weights = float(weights @ weights)
    moment, _, shard, stray = layers.sum(0)
    wholes = layers[:, ByLayer.WHOLE]
    # `.grad` is the mean over ranks of their sums of shares.
    mean_sq_norms, of_mean = moment / masses.sum(), (wholes[0] + shard) * (len(layers) / masses.sum()) ** 2
    variances = moments.variance(mean_sq_norms, of_mean, sum_sq_weights)
    signals = moments.signal(of_mean, variances, sum_sq_weights)
    errors = of_mean * moments.resolution(facts.dtype)

    why, finite = facts.no_variance, np.isfinite(variances).all()
    if why is None and stray.any():
        why = "the gradients held more than the measured backward passes, as when they are not zeroed after a step"
    elif why is None and finite and np.ptp(wholes.sum(1)) > 1e-3 * wholes[0].sum():
        why = "the ranks' gradients differ after the backward pass, so they were not averaged in it"
    defined = why is None and len(norms) > 1 and finite and facts.coverage.measured > 0
    resolved = defined and variances.sum() >= errors.sum()
    if defined and not resolved:
        why = "the examples' gradients agree so closely that the variance is below its rounding error"
    if facts.coverage.uncovered:
        lacking = np.isin(facts.layers, [layer_of(name) for name in facts.coverage.uncovered])
        mean_sq_norms = np.where(lacking & (mean_sq_norms == 0), np.nan, mean_sq_norms)
    known = defined & (variances >= errors) & ~np.isnan(mean_sq_norms)
    spoiled = not (np.isfinite(norms).all() and np.isfinite(of_mean).all())
    return Reading(
        serial=facts.serial,
        step=facts.step,
        optimizer=facts.optimizer,
        coverage=facts.coverage,
        overflow=spoiled and bool((examples[ByExample.MAY_OVERFLOW] == 1).all()),
        ids=ids,
        norms=norms,
        weights=weights,
        losses=examples[ByExample.LOSS] / np.maximum(examples[ByExample.TARGETS], 1),
        targets=examples[ByExample.TARGETS],
        errors=np.sqrt(examples[ByExample.SQ_ERROR]) / masses,
        levels=examples[ByExample.LEVEL],
        roughness=examples[ByExample.ROUGHNESS],
        layers=facts.layers,
        layer_sq_norms=mean_sq_norms,
        layer_variances=np.where(known, variances, np.nan),
        layer_signals=np.where(known, signals, np.nan),
        variance=float(variances.sum()) if resolved else np.nan,
        signal=float(signals.sum()) if resolved else np.nan,
        no_variance=why,
    )
