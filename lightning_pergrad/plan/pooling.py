"""Whether a loss is a mean or a sum over its examples.

The graph tells most of it: a loss whose examples meet in a mean is one, and so for a sum that nothing multiplies. Where
a sum is weighted or divided, the gradient that reaches the targets shows whether that makes a mean of it.
"""

from typing import NamedTuple

from torch import Tensor

#: Half the squared error is still a sum.
_LEAST_OF_A_SUM = 0.49


class Pooling(NamedTuple):
    """What lies between the examples' targets and the loss."""

    #: Whether any term pools its examples by a mean, and whether any does by a sum.
    averaged: bool = False
    summed: bool = False
    multiplied: bool = False
    #: How often it is divided once the examples are pooled, and whether the terms of a sum are before that.
    divisions: int = 0
    has_divided_terms: bool = False

    def merged(self, other: "Pooling") -> "Pooling":
        """That of two parts of a loss."""
        return Pooling(
            self.averaged or other.averaged,
            self.summed or other.summed,
            self.multiplied or other.multiplied,
            self.divisions + other.divisions,
            self.has_divided_terms or other.has_divided_terms,
        )

    @property
    def is_plain_sum(self) -> bool:
        return self.summed and not (self.averaged or self.multiplied or self.divisions or self.has_divided_terms)

    @property
    def needs_weights(self) -> bool:
        """Whether only the targets' weights can tell."""
        return self.summed and not self.averaged and not self.is_plain_sum


NO_POOLING = Pooling()


class TargetWeights(NamedTuple):
    """The weight that each example's targets have in the loss, and their number. Nothing here waits for the device."""

    weights: Tensor
    targets: Tensor

    def make_a_mean(self) -> Tensor:
        """Whether the loss was divided by its targets, or by its examples."""
        return _is_near(self.weights.sum(), 1) | _is_near(self.of_a_target() * len(self.weights), 1)

    def make_a_sum(self, pooling: Pooling) -> Tensor:
        """Whether a target or an example has a whole weight. A divisor may be a count, so then it must be exact."""
        of_a_target, of_an_example = self.of_a_target(), self.weights.sum() / self.targets.count_nonzero()
        if pooling.divisions:  # A count with a factor before it can come to any weight.
            is_whole = _is_near(of_a_target, 0.5) & (not pooling.multiplied)
        elif pooling.has_divided_terms:
            is_whole = _is_near(of_a_target, 1) | _is_near(of_a_target, 0.5) | _is_near(of_an_example, 1)
        else:
            is_whole = (of_a_target > _LEAST_OF_A_SUM) | (of_an_example > _LEAST_OF_A_SUM)
        return is_whole & ~self.make_a_mean()

    def of_a_target(self) -> Tensor:
        return self.weights.sum() / self.targets.sum()


def _is_near(value: Tensor, goal: float) -> Tensor:
    """Half precision rounds a weight by up to 0.4%."""
    return (value - goal).abs() < 0.005 * goal
