"""One optimizer step's statistics, once they are on the host."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
SampleId = int | str


@dataclass(frozen=True)
class Coverage:
    """What a step's numbers include, and with what caveats."""

    #: The number of elements in the parameters that were measured.
    measured: int
    #: For each parameter that was not: the reason, and its number of elements.
    uncovered: Mapping[str, tuple[str, int]]
    #: For each parameter that took the fallback, the operations that have no rule.
    slow: Mapping[str, str]
    coupled: tuple[str, ...]

    @property
    def total(self) -> int:
        return self.measured + sum(count for _, count in self.uncovered.values())

    @property
    def fraction(self) -> float:
        return self.measured / max(1, self.total)


@dataclass(frozen=True)
class Reading:
    """Arrays have an entry for each of the step's examples or each of the model's layers. Unknown values are NaN."""

    #: Counts the measurements of this process, of which a step may have several.
    serial: int
    step: int
    optimizer: int
    coverage: Coverage
    #: Whether a loss scale overflowed, which is no example's fault.
    overflow: bool

    #: Integers, or strings as objects.
    ids: Array | None
    norms: Array
    weights: Array
    #: The mean cross-entropy over the example's targets, and their number.
    losses: Array
    targets: Array
    #: The norm of the gradient at the model's output.
    errors: Array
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
    no_variance: str | None

    def sample(self, position: int) -> SampleId | None:
        return None if self.ids is None else self.ids.item(position)
