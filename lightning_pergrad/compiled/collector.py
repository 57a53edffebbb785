"""Which of a graph's factors are reduced inside it, and which leave it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.backward.accumulator import NormAccumulator
from lightning_pergrad.backward.gradient_sketches import TwoSides
from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.compiled.request import Request
from lightning_pergrad.factors import Computed, Dense, Factor, Scattered, Summed, widen

#: A graph whose factors are this small exports them all, for checks and for uses that nobody has announced.
_SPARE_BYTES = 1 << 20
#: A larger one exports this many of its smallest, which show whether the ranks' gradients are averaged.
_PROBES = 4


class Collector(NormAccumulator):
    """Reduces each factor as soon as it is made, so that the compiler can let go of its tensors."""

    def __init__(
        self, size: Any, request: Request, exported: set[str], table: Tensor | None, shapes: Mapping[str, torch.Size]
    ) -> None:
        super().__init__(size, request.options, ())
        self.sq_norms: dict[str, Tensor] = {}
        self.diagonals: dict[str, Tensor] = {}
        #: With the `table` of a projection, each parameter's own.
        self.sketches: dict[str, Tensor] = {}
        self._sides, self._shapes = None if table is None else TwoSides(table), shapes
        self._factors: dict[str, Factor] = {}
        self._exported = exported
        self._reduced = set() if request.options.details else set(map(str, request.measured))

    def add(self, name: str, factor: Factor, uses: Sequence[Factor] = ()) -> None:
        if isinstance(factor, Summed) or _computes(factor):
            factor = self.formed(factor)
        if name in self._reduced:
            self.sq_norms[name] = factor.sq_norms()
            if (diagonal := vars(factor).pop("diagonal", None)) is not None:
                self.diagonals[name] = diagonal
            if self._sides is not None:
                self.sketches[name] = widen(self._sides.sketch(factor, list(map(hint, self._shapes[name]))))
        # Several uses may cancel, and a table is often the head's weight too.
        if len(uses) > 1 or isinstance(factor, Scattered):
            self._exported.add(name)
        self._factors[name] = factor

    def exports(self) -> dict[str, Factor]:
        factors = self._factors
        sizes = {name: sum(hint(t.numel()) * t.element_size() for t in f.tensors()) for name, f in factors.items()}
        if sum(sizes.values()) <= _SPARE_BYTES:
            return factors
        smallest = sorted((name for name in factors if isinstance(factors[name], Dense)), key=sizes.__getitem__)
        return {
            name: factor for name, factor in factors.items() if name in self._exported or name in smallest[:_PROBES]
        }


def _computes(value: Any) -> bool:
    """Whether a factor has a closure in it, which cannot leave the graph."""
    parts = vars(value).values() if isinstance(value, Factor) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, Computed) or any(map(_computes, parts))
