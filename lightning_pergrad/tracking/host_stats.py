"""One optimizer step's statistics, once they are on the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_pergrad.base.reasons import Reason

Array = NDArray[Any]
SampleId = int | str
#: What the sample table alone reads of an example: sketches of its input and of the last layer's, and more of `Inputs`.
SKETCHES = np.dtype([("input", "f4", 32), ("features", "f4", 64), ("cross_roughness", "f4"), ("pairs", "f4")])


@dataclass(frozen=True)
class Coverage:
    """What a step's numbers include, and with what caveats."""

    #: The number of elements in the parameters that were measured.
    measured: int
    #: For each parameter that was not: the reason, and its number of elements.
    uncovered: Mapping[str, tuple[Reason, int]]
    #: For each parameter that took the fallback, the operations that have no rule.
    slow: Mapping[str, str]
    coupled: frozenset[Reason]

    @property
    def total(self) -> int:
        return self.measured + sum(count for _, count in self.uncovered.values())

    def stored(self) -> dict[str, Any]:
        """As plain data."""
        uncovered = {name: (str(reason), count) for name, (reason, count) in self.uncovered.items()}
        coupled = sorted(map(str, self.coupled))
        return {"measured": self.measured, "uncovered": uncovered, "slow": self.slow, "coupled": coupled}

    @property
    def fraction(self) -> float:
        return self.measured / max(1, self.total)


@dataclass(frozen=True)
class NoiseSample:
    """What one step gives toward the noise scale."""

    #: Unbiased estimates, of the whole model and then of each layer.
    variances: Array
    signals: Array
    #: The number of examples in the first micro-batch if examples are coupled, and otherwise in the step.
    together: int
    #: Whether they come from comparing whole micro-batches.
    coupled: bool = False
    #: If examples were weighed by their targets, the variance over the squared mean of the numbers of those.
    imbalance: float = 0.0


@dataclass(frozen=True)
class HostStats:
    """Arrays have an entry for each of the step's examples or each of the model's layers. Unknown values are NaN."""

    #: Tells this from every other measurement of the run, of which a step may have several.
    serial: int
    step: int
    optimizer: int
    coverage: Coverage
    #: Whether a loss scale overflowed, which is no example's fault.
    overflow: bool

    #: The number of examples, and their samples: integers, or strings as objects.
    size: int
    all_ids: Array | None
    #: The places of those to which training gave a weight. The other arrays leave out the rest.
    positions: Array
    ids: Array | None
    norms: Array
    weights: Array
    #: The example's loss in the units of its norm, the same for each counted target, and their number.
    terms: Array
    losses: Array
    targets: Array
    #: With one class target for each example: that class and the likeliest other, each with its probability.
    labels: Array
    label_probs: Array
    rivals: Array
    rival_probs: Array
    #: The root mean square and the roughness of the input. The first is infinite if the input is not finite.
    levels: Array
    roughness: Array

    layers: tuple[str, ...]
    layer_sq_norms: Array
    layer_variances: Array
    layer_signals: Array
    variance: float
    signal: float
    #: Why the variance is NaN, where that is something for the user to know.
    no_variance: Reason | None
    #: This rank's examples: the place of its first, each one's squared norm by layer up to a factor, and the parameters
    #: in the order in which the backward pass finished with them.
    own: tuple[int, Array, Sequence[str]] | None = None
    #: What to call the layers whose names are those of whole modules, such as `net.pos` for `net`.
    layer_labels: Mapping[str, str] = field(default_factory=dict)
    #: Records of type `SKETCHES`.
    sketches: Array | None = None
    #: Why the losses are NaN, if they are.
    no_losses: Reason | None = None
    #: If the targets are tokens, the number of classes that they are among.
    classes: int = 0
    #: Whether the targets come from a part of the batch that the model does not read.
    supervised: bool = False
    #: Or why there is none. `None` for a step that says nothing either way.
    noise: NoiseSample | Reason | None = None
    #: The norm of the loss's gradient, and the number of micro-batches on one rank.
    grad_norm: float = np.nan
    accumulation: int = 1
    #: Whether each layer got a gradient.
    trained: Array | None = None

    @property
    def tokens(self) -> bool:
        return self.classes > 0

    def index(self, position: int) -> int:
        """Where the arrays have the example at this place."""
        return int(np.searchsorted(self.positions, position))

    def sample(self, position: int) -> SampleId | None:
        return None if self.ids is None else self.ids.item(self.index(position))
