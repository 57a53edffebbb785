"""Which of a graph's factors are reduced inside it, and which leave it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.backward import documents
from lightning_pergrad.backward.accumulator import NormAccumulator
from lightning_pergrad.backward.gradient_sketches import TwoSides
from lightning_pergrad.base.reasons import Cause, Unmeasurable
from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.compiled.request import Request
from lightning_pergrad.factors import Computed, Dense, Factor, Outer, Scattered, Summed, widen

#: A graph whose factors are this small exports them all, for checks and for uses that nobody has announced.
_SPARE_BYTES = 1 << 20
#: A larger one exports this many of its smallest, which show whether the ranks' gradients are averaged.
_PROBES = 4


class Collector(NormAccumulator):
    """Reduces each factor as soon as it is made, so that the compiler can let go of its tensors.

    Args:
        bounds: If the examples are tokens, where their documents begin. Norms and sketches are then the documents'.
    """

    def __init__(
        self,
        size: Any,
        request: Request,
        exported: set[str],
        table: Tensor | None,
        shapes: Mapping[str, torch.Size],
        bounds: Tensor | None,
    ) -> None:
        super().__init__(size, request.options, ())
        self.sq_norms: dict[str, Tensor] = {}
        self.diagonals: dict[str, Tensor] = {}
        #: With the `table` of a projection, each parameter's own.
        self.sketches: dict[str, Tensor] = {}
        self._sides, self._shapes = None if table is None else TwoSides(table), shapes
        self._factors: dict[str, Factor] = {}
        self._exported, self._bounds = exported, bounds
        self._reduced = set() if request.options.details else set(map(str, request.measured))

    def add(self, name: str, factor: Factor, uses: Sequence[Factor] = ()) -> None:
        if isinstance(factor, Summed) or (self._bounds is None and _computes(factor)):
            factor = self.formed(factor)
        # Several uses may cancel, and a table is often the head's weight too.
        if len(uses) > 1 or isinstance(factor, Scattered):
            self._exported.add(name)
        if self._bounds is not None:
            self._reduce_by_document(name, factor, self._bounds)
        elif name in self._reduced:
            self.sq_norms[name] = factor.sq_norms()
            if (diagonal := vars(factor).pop("diagonal", None)) is not None:
                self.diagonals[name] = diagonal
            self._sketch(name, factor)
        self._factors[name] = factor

    def _reduce_by_document(self, name: str, factor: Factor, bounds: Tensor) -> None:
        if not documents.can_regroup(factor):
            raise Unmeasurable(Cause.TOKENS_MEET)
        if name in self._exported or name not in self._reduced or not isinstance(factor, Dense | Outer):
            self._exported.add(name)
        elif isinstance(factor, Dense):
            summed = Dense(documents.sums_in_graph(factor.rows, bounds))
            self.sq_norms[name] = summed.sq_norms()
            self._sketch(name, summed)
        else:
            self.sq_norms[name] = documents.sq_norms_in_graph(factor, bounds)
            self._sketch(name, factor)
            if name in self.sketches:
                self.sketches[name] = documents.sums_in_graph(self.sketches[name], bounds)

    def _sketch(self, name: str, factor: Factor) -> None:
        if self._sides is not None:
            self.sketches[name] = widen(self._sides.sketch(factor, list(map(hint, self._shapes[name]))))

    def pooled(self, features: Tensor | None) -> Tensor | None:
        """A document's features are the mean of its tokens', of which those without a gradient have NaN."""
        if features is None or self._bounds is None:
            return features
        counts = documents.sums_in_graph(features[:, :1].isfinite().float(), self._bounds)
        return documents.sums_in_graph(features.nan_to_num(), self._bounds) / counts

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
