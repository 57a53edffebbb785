"""The signal in a gradient whose step has no independent parts, from its products with the gradients before it.

Each batch's noise is new, so the product `C(k)` with the gradient of `k` steps before has no term for the noise itself.
It has the optimizer's answer to that noise, though, and how that can be taken out depends on the momentum.
"""

from typing import NamedTuple

import numpy as np

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.reasons import Reason

#: The optimizer's answer has faded by the `_FAR` last of this many lags.
LAGS, _FAR = 32, 9
#: However many steps an estimate has, it may be off by a factor within these limits.
_BIAS = 1.25, 2.0
#: From this momentum on, the answer builds up slowly enough to be traced back.
_HEAVY = 0.75
#: That fails if a step leaves less than this part of the signal, as a mean over about `_MEMORY` steps.
_LEAST_LEFT, _MEMORY = 0.2, 512


class Momentum(NamedTuple):
    beta: float
    #: 1 under Nesterov's method, and between 0 and 1 if only some parameters use it.
    nesterov: float = 0

    @property
    def is_heavy(self) -> bool:
        return self.beta >= _HEAVY

    def weights(self) -> Array:
        """Those of `C(1)`, `C(2)` and so on in the estimate of the signal. They sum to 1.

        Under heavy momentum, a line through the first two leads back to before the answer. Otherwise the weights are
        those that give the signal exactly on a quadratic loss at equilibrium, whatever its curvature (compare Yaida
        2019), and the far lags make up for the part of the gradient that lasts.
        """
        if self.is_heavy:
            slope = 1 + self.nesterov / self.beta
            return np.array([1 + slope, -slope])
        moves = self.beta ** np.arange(LAGS + 1.0)  # What one gradient adds to each later update.
        if self.nesterov:
            moves = self.beta * moves + (np.arange(LAGS + 1) == 0)
        weights = -(moves[:-1] + moves[1:]) / moves[0]
        weights[-_FAR:] += (1 - weights.sum()) / _FAR
        return np.asarray(weights)


class Trail(NamedTuple):
    """A sketch of one step's whole gradient."""

    sketch: Array
    momentum: Momentum
    #: Whether the optimizer's step before it has one too.
    follows: bool


def joined_trail(trails: list[Trail | Reason | None]) -> Trail | Reason | None:
    """That of all ranks, or any rank's reason for having none."""
    known = [trail for trail in trails if isinstance(trail, Trail)]
    if len(known) < len(trails):
        return next((why for why in trails if isinstance(why, Reason)), None)
    return Trail(np.sum([trail.sketch for trail in known], 0), known[0].momentum, all(each.follows for each in known))


class LaggedSignal:
    """Takes one optimizer's steps in order."""

    def __init__(self) -> None:
        #: The latest sketches, newest last, as far back as none is missing.
        self._earlier: list[Array] = []
        #: Decaying sums over steps of 1, the signal, `C(1)` and its square, in units of the step's squared norm.
        self._sums: Array = np.zeros(4)
        #: The number of estimates that have rested on the far lags.
        self._far_steps = 0

    def interrupt(self) -> None:
        """A step is left out."""
        self._earlier = []

    def add(self, trail: Trail, sq_norm: float) -> float:
        """The estimate of the signal in a gradient of this squared norm, or NaN until there are enough before it."""
        length = float(trail.sketch @ trail.sketch)
        if not (trail.follows and 0 < length < np.inf):
            self.interrupt()
        if not 0 < length < np.inf:
            return np.nan
        # This also undoes a loss scale, which may change from step to step.
        sketch, weights = trail.sketch * (sq_norm / length) ** 0.5, trail.momentum.weights()
        earlier, self._earlier = self._earlier[-len(weights) :], [*self._earlier[1 - LAGS :], sketch]
        if len(earlier) < len(weights):
            return np.nan
        products = np.einsum("ij,j->i", earlier[::-1], sketch)
        signal = float(products @ weights)
        self._far_steps += not trail.momentum.is_heavy
        left = products[0] / sq_norm if trail.momentum.is_heavy else np.nan
        news = np.array([1, signal / sq_norm, left, left**2])
        self._sums = (1 - 1 / _MEMORY) * self._sums + news if np.isfinite(news).all() else 0 * self._sums
        return signal

    @property
    def bias(self) -> float:
        """The factor by which the estimate may be off.

        It is larger while training is far from equilibrium, or where much of the signal is traced back.
        """
        _, signal, left, _ = self._sums
        if signal > 0:
            return float(np.clip(2 - left / signal, *_BIAS))
        return float(np.interp(self._far_steps, [0, _MEMORY], _BIAS[::-1]))

    @property
    def overshoots(self) -> bool:
        """Whether one step surely undoes so much of the gradient that the signal cannot be traced back."""
        count = self._sums[0]
        if count < LAGS:
            return False
        signal, left, square = self._sums[1:] / count
        return bool(left + 3 * np.sqrt(max(square - left**2, 0) / count) < _LEAST_LEFT * max(signal, 0))
