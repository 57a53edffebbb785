"""Dividing a run into windows of steps, and choosing those that sketch their examples' gradients."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.backward.gradient_sketches import Projection
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.statistics.group_book import GroupBook

#: Every window is sketched until there have been this many examples and windows. After that one in this many is.
_FIRST_EXAMPLES, _FIRST_WINDOWS, _THEN_EVERY = 16_384, 12, 4
#: A window's sketches end once they cover this many of a rank's examples, and this many steps.
_ENOUGH_EXAMPLES, _ENOUGH_STEPS = 2048, 4


class SketchSchedule:
    """Goes on from what the `book` has. Windows grow: that of the measured step `n` has about `√n` steps."""

    def __init__(self, book: GroupBook, ranks: int) -> None:
        #: All ranks agree on this, and so on the projection.
        self.window = max(book.window + 1, 2)
        self._ranks, self._examples = ranks, book.examples
        self._begin()

    def _begin(self) -> None:
        is_early = self._examples < _FIRST_EXAMPLES or self.window < _FIRST_WINDOWS
        self._is_due = is_early or not self.window % _THEN_EVERY
        self._steps = self._in_window = 0
        self._projection: Projection | None = None

    def projection(self, size: int, parameters: Mapping[str, Any]) -> Projection | None:
        """That for a batch of this size that has groups, if it is to be sketched."""
        self._in_window += size
        if self._is_due and (self._projection is None or self._projection.parameters is not parameters):
            self._projection = Projection(self.window, parameters)
        return self._projection if self._is_due else None

    def advance(self) -> None:
        """A step has been measured."""
        self._steps += 1
        if self._steps >= math.ceil(self.window / 2):
            self.window, self._examples = self.window + 1, self._examples + self._in_window * self._ranks
            self._begin()
        elif self._steps >= _ENOUGH_STEPS and self._in_window >= _ENOUGH_EXAMPLES:
            self._is_due = False


def checksums(batch: Batch) -> Tensor | None:
    """A number for each example that tells its sample from others, for a batch without ids."""
    total = None
    for tensor, dim, _ in batch.fields if batch.is_stacked else ():
        if tensor.layout is torch.strided and tensor.numel() and not tensor.is_complex():
            rows = tensor.detach().movedim(dim, 0).reshape(batch.size, -1)
            own = (rows * torch.arange(1.0, rows.shape[1] + 1, device=rows.device).sin()).sum(1)
            total = own if total is None else total + own.to(total.device)
    return total
