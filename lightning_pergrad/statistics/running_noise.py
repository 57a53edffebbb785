"""One optimizer's noise scale: which steps count toward it, and when it cannot be trusted."""

from typing import Any

import numpy as np
import torch

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.statistics.draws import DrawTest
from lightning_pergrad.statistics.lags import LaggedSignal
from lightning_pergrad.statistics.noise_scale import NoiseScale, margins
from lightning_pergrad.statistics.outliers import Flagged
from lightning_pergrad.statistics.spikes import SpikeFilter
from lightning_pergrad.statistics.step_table import StepTable

#: What is usual is judged over this many steps. The scale is withheld if more than this part of them gave no estimate.
_RECENT, _MOST_LACKING = 32, 2 / 3
#: What is noted of each of them. The last two are NaN for one that gave no estimate.
_EXAMPLES, _TOKENS, _MICRO_BATCHES, _LACKING, _IMBALANCE, _COUPLED = range(6)
#: The mean starts again from this many of the latest steps, if its signal is above this multiple of theirs by this many
#: of their standard errors.
_WINDOWS, _FALLEN, _SURE = (16, 32, 64), 1.5, 4.0
#: A verdict takes this many steps.
_FEWEST_STEPS = 8
_OVERSHOOTS = Reason(Cause.NO_LAGS, "at this learning rate each step undoes nearly all of the gradient before it")


class RunningNoise:
    """Output 0 is the whole model's, and the others are those of its `layers`."""

    def __init__(self, layers: int) -> None:
        self.spikes, self._draws, self._metric = SpikeFilter(), DrawTest(), NoiseScale(1 + layers)
        self._recent: Array = np.empty((0, 6))
        self._lack: Reason | None = None
        #: The variances and signals of the latest steps in the mean, `[steps, 2, outputs]`.
        self._latest: Array = np.empty((0, 2, 1 + layers))
        #: And whether the last of those came from successive steps.
        self._lags, self.is_lagged = LaggedSignal(), False

    def add(self, table: StepTable, flagged: Flagged) -> None:
        examples, steps, noise = table.examples, table.steps, table.noise
        squares = examples.weights * np.square(examples.norms)
        sizes = steps.sum(squares)
        squares[list(flagged)] = 0
        ordinary_sizes, is_lacking = steps.sum(squares), np.array([why is not None for why in noise.lacks])
        counts, is_admitted = (noise.is_given | is_lacking) & np.isfinite(sizes), noise.is_given.copy()
        for number, step in enumerate(np.flatnonzero(counts).tolist()):
            is_admitted[step] &= self.spikes.admits(sizes[step], ordinary_sizes[step])
            # Version 1 took coupled examples for independent ones.
            is_first = not (number or len(self._recent))
            if self.spikes.starts_over() or (is_first and table.facts[step].coverage.coupled):
                self._metric.reset()
                self._latest = self._latest[:0]
                self._draws, is_admitted[:step] = DrawTest(), False
            self._lack = noise.lacks[step] or self._lack
        is_admitted &= counts
        samples, compares = self._samples(table, is_admitted)[is_admitted], noise.compares_batches.copy()
        compares[list(noise.trails)] = True
        if is_admitted.any():
            self.is_lagged = int(np.flatnonzero(is_admitted)[-1]) in noise.trails
            self._average(samples)
            self._draws.add(table, is_admitted)
        tokens = np.where([facts.classes for facts in table.facts], steps.sum(examples.targets), np.nan)
        given = np.where(is_lacking, np.nan, [noise.imbalances, compares])
        notes = np.column_stack([steps.sizes, tokens, [each.accumulation for each in table.facts], is_lacking, *given])
        self._recent = np.concatenate([self._recent, notes[counts]])[-_RECENT:]

    def _samples(self, table: StepTable, is_admitted: Array) -> Array:
        """Each step's variances and signals. Successive steps give only the whole model's."""
        samples = np.stack([table.noise.variances, table.noise.signals], 1)
        for step in range(len(samples)) if table.noise.trails else ():
            if step not in table.noise.trails or not is_admitted[step]:
                self._lags.interrupt()
                continue
            trail, sq_norm, sq_weights = table.noise.trails[step]
            signal = self._lags.add(trail, sq_norm)
            samples[step, :, 0] = (sq_norm - signal) / sq_weights, signal
        return samples

    def _average(self, samples: Array) -> None:
        """A running mean of a signal that falls fast would be that of its oldest steps."""
        self._metric.update(*torch.from_numpy(samples).unbind(1))
        self._latest = np.concatenate([self._latest, samples[np.isfinite(samples[:, 1, 0])]])[-_WINDOWS[-1] :]
        for count in (count for count in reversed(_WINDOWS) if count <= len(self._latest)):
            signals = self._latest[-count:, 1, 0]
            if self.margins()[2, 0] > _FALLEN * max(signals.mean(), 0) + _SURE * signals.std(ddof=1) / np.sqrt(count):
                self._metric.reset()
                self._latest = self._latest[-count:]
                self._metric.update(*torch.from_numpy(self._latest).unbind(1))

    def _mean(self, column: int) -> float:
        values = self._recent[:, column]
        return float(np.nanmean(values)) if np.isfinite(values).any() else np.nan

    def _median(self, column: int) -> int | None:
        return int(np.sort(self._recent[:, column])[len(self._recent) // 2]) if len(self._recent) else None

    @property
    def batch(self) -> int | None:
        """The usual number of examples in a step."""
        return self._median(_EXAMPLES)

    @property
    def accumulation(self) -> int | None:
        """The usual number of micro-batches in a step, on one rank."""
        return self._median(_MICRO_BATCHES)

    @property
    def tokens(self) -> float:
        """Target tokens per example, or NaN."""
        return self._mean(_TOKENS) / self._mean(_EXAMPLES)

    @property
    def coupled(self) -> bool:
        """Whether the estimate compares whole micro-batches, or whole steps."""
        return self._mean(_COUPLED) > 0.5

    @property
    def is_early(self) -> bool:
        """Whether the mean has so few steps that their scatter says little."""
        return bool(self._metric.sums[0, -1, 0] < _FEWEST_STEPS - 0.5)

    @property
    def withheld(self) -> Reason | None:
        """Why there is no noise scale, if more steps would not give one."""
        if self._mean(_LACKING) > _MOST_LACKING:
            return self._lack
        why = self._draws.finding(self.coupled)
        return why or (_OVERSHOOTS if self.is_lagged and self._lags.overshoots else None)

    def estimate(self) -> Array:
        """For each output the noise scale and the ends of its interval, `[3, outputs]`.

        A mean over unequal numbers of targets is estimated as if a target's mean gradient did not depend on their
        number. By Cauchy and Schwarz, that is off from the true scale `b` by at most `2√(imbalance · b)`.
        """
        scale, lower, upper = found = torch.stack(self._metric.estimate()).reshape(3, -1).numpy()
        if (imbalance := self._mean(_IMBALANCE)) > 0:
            lower = np.square(np.sqrt(lower + imbalance) - np.sqrt(imbalance))
            found = np.stack([scale, lower, np.square(np.sqrt(np.maximum(upper, 0) + imbalance) + np.sqrt(imbalance))])
        bias = self._lags.bias if self.is_lagged else 1
        return np.asarray(np.maximum(found, 0) * [[1], [1 / bias], [bias]])

    def margins(self) -> Array:
        """For each output the mean variance, the mean signal and their margins."""
        return margins(self._metric).numpy()

    def relabel(self, sources: Array) -> None:
        """Each layer goes on from the one at this index, or from nothing at −1."""
        sums = torch.nn.functional.pad(self._metric.sums, (0, 1))
        self._metric, self._latest = NoiseScale(1 + len(sources)), np.empty((0, 2, 1 + len(sources)))
        self._metric.sums = sums[..., np.append(0, np.where(sources < 0, -1, sources + 1))]

    def state(self) -> dict[str, Any]:
        return {
            "noise": self._metric.sums.clone(),
            "recent_steps": torch.tensor(self._recent),
            "spikes": torch.tensor(self.spikes.steps),
            "draws": self._draws.state(),
            "lack": self._lack and [self._lack.cause.name, self._lack.detail],
            "is_lagged": self.is_lagged,
            "latest_samples": torch.tensor(self._latest),
        }

    def load(self, state: dict[str, Any]) -> None:
        """Version 1 has only `noise`."""
        self._metric.sums = state["noise"].cpu().clone()
        if "draws" in state:
            self._recent = state["recent_steps"].numpy(force=True).copy()
            self.spikes = SpikeFilter(state["spikes"].numpy(force=True).copy())
            self._draws.load(state["draws"])
            self._lack = state["lack"] and Reason(Cause[state["lack"][0]], state["lack"][1])
        if "is_lagged" in state:
            self.is_lagged, self._latest = state["is_lagged"], state["latest_samples"].numpy(force=True).copy()
