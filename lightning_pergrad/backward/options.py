"""What a step is asked to measure."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from lightning_pergrad.backward.gradient_sketches import Projection

Reduction = Literal["mean", "sum", "step_mean"]
DEFAULT_MAX_BYTES = 1 << 30


def check_count(name: str, value: Any, least: int) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")


def check_reduction(reduction: Any) -> None:
    """Refuse an unknown reduction."""
    if reduction is not None and reduction not in get_args(Reduction):
        raise ValueError(
            f"reduction must be 'mean' or 'sum', as your loss is over examples, or 'step_mean', not {reduction!r}."
        )


def in_bytes(count: float) -> str:
    """A size for a message."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"


@dataclass(frozen=True)
class Options:
    """See `capture` for those that users set."""

    grads: bool = False
    elementwise: bool = False
    cosines: bool = False
    gram: bool = False
    fallback: bool = True
    several_backwards: bool = False
    max_bytes: int = DEFAULT_MAX_BYTES
    #: Take the norm of each gradient as it arrives, which a variance needs.
    totals: bool = True
    #: Check every parameter, and keep the sum of the shares of the small ones.
    sums: bool = False
    #: Let reductions wait to be done together. Without it, a parameter's results are ready once its gradient is.
    defers: bool = True
    #: Read each example's loss.
    losses: bool = False
    #: Read as much of the loss as shows whether it is a mean or a sum.
    pooling: bool = False
    #: Sketch what the last layer sees of each example.
    features: bool = False
    #: Sketch each example's gradient by this map.
    projection: Projection | None = None
    #: Hand over each parameter's factor, even for a batch of one.
    factors: bool = False

    @property
    def details(self) -> bool:
        """Whether more than norms is wanted of each parameter."""
        return self.grads or self.elementwise or self.cosines or self.gram or self.factors
