"""Factors that wait, and what stands in for those that could not be made."""

from dataclasses import dataclass

from lightning_pergrad.factors import Factor


@dataclass(frozen=True)
class Failure:
    """Takes the place of a factor that could not be made."""

    reason: str


class Held:
    """A factor that waits while other code runs, which could write to the tensors that it holds."""

    def __init__(self, factor: Factor) -> None:
        self._factor = factor
        self._versions = [(tensor, tensor._version) for tensor in factor.tensors()]

    def take(self) -> Factor | Failure:
        """The factor, if it is still what it was."""
        if any(tensor._version != version for tensor, version in self._versions):
            return Failure("an input or gradient of one of its uses was overwritten before the last use")
        return self._factor
