"""What a compiled graph's backward pass hands over to the pass around it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pergrad.backward.accumulator import NormAccumulator
from lightning_pergrad.backward.documents import Documents
from lightning_pergrad.backward.losses import ExampleLosses
from lightning_pergrad.backward.options import Options
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.factors import Factor
from lightning_pergrad.plan.plan import Plan, Route, Site

#: No less than the factors that the accumulator keeps unasked, nor than the losses, sketches and norms of a batch.
_COPIED_BYTES = 8 << 20


class GraphResults(NamedTuple):
    """Inputs go by their position."""

    #: The parameters whose uses in the graph were reduced there, and those of them whose terms might cancel unseen.
    reduced: tuple[int, ...]
    by_gram: tuple[int, ...]
    #: A row of squared norms for each of the former, then a row of `Outer.diagonal` for each of the latter.
    table: Tensor | None
    #: If they were asked for, the sketches of the former's gradients, `[len(reduced), size, ·]`.
    sketches: Tensor | None
    factors: Mapping[int, Factor]
    losses: ExampleLosses
    features: Tensor | None
    dtype: torch.dtype


class GraphCall(NamedTuple):
    """Left on a compiled graph's node."""

    #: The results, with placeholders for their tensors. `unpack` fills those of any part.
    outline: Any
    unpack: Callable[[Any, Sequence[Any]], Any]
    #: The node's edge for each input that needs a gradient, and the edges along which the results arrive.
    edges: Mapping[int, int]
    sinks: Sequence[int]
    #: The results' tensors, from when the node has run until the pass ends. Several measurements may read them.
    arrived: list[Any]
    #: For packed rows, whose factors and losses arrive token by token.
    documents: Documents | None

    def exported_edges(self) -> dict[int, Any]:
        return {self.edges[position]: factor for position, factor in self.outline.factors.items()}


class Handover:
    """Takes the results out of `grads`, which the node has just given.

    A CUDA graph writes its next results over these. So they are copied, but for large factors that will be reduced
    before this pass ends.
    """

    def __init__(self, call: GraphCall, grads: list[Any], options: Options) -> None:
        if not call.arrived:
            all_last = options.details or options.several_backwards or torch_internals.pass_keeps_graph()
            for tensor in (grads[edge] for edge in call.sinks):
                call.arrived.append(tensor.clone() if all_last or tensor.nbytes <= _COPIED_BYTES else tensor)
        self._call, self._tensors = call, list(call.arrived)
        for edge in call.sinks:
            grads[edge] = None
        self._is_given, self._exported = [grad is not None for grad in grads], call.exported_edges()
        self._rows = {call.edges[position]: row for row, position in enumerate(call.outline.reduced)}

    def unpack(self, outline: Any) -> Any:
        found, documents = self._call.unpack(outline, self._tensors), self._call.documents
        if documents is None:
            return found
        if documents.errors:
            error, documents.errors = documents.errors[0], []
            raise error
        if isinstance(found, Factor):
            return documents.factor(found)
        return documents.losses(found) if isinstance(found, ExampleLosses) else found

    def record_norms(self, site: Site, plan: Plan, accumulator: NormAccumulator, checks: bool) -> tuple[Route, ...]:
        """Record the norms of the parameters of which nothing else is needed, and return the other routes."""
        outline, rows, exported = self._call.outline, self._rows, self._exported
        special, names, spare, others = accumulator.special(), [""] * len(rows), {}, []
        for route in site.routes:
            edge, name = route.input, plan.leaves.get(route.place)
            is_whole = edge in rows and plan.sites[route.place].expected == 1
            if (
                special is not None
                and is_whole
                and type(name) is str
                and (name not in special or self._has_only_norms(edge, name, accumulator))
            ):
                names[rows[edge]], spare[name] = name, exported.get(edge)
            else:
                others.append(route)
        accumulator.note_dtype(outline.dtype)
        if spare:
            table = self.unpack(outline.table)
            accumulator.expect(spare, outline.dtype)
            accumulator.add_norms(names, [table[: len(names)].flatten()])
            if accumulator.sketcher is not None and outline.sketches is not None:
                accumulator.sketcher.add_sketches(tuple(names), self.unpack(outline.sketches))
            held = [name for name, factor in spare.items() if factor is not None]
            accumulator.spare(held, self._tensors, lambda name: self.unpack(spare[name]))
            for diagonal, position in enumerate(outline.by_gram if checks else (), len(names)):
                if name := names[row := rows[self._call.edges[position]]]:
                    accumulator.checker.doubt([name], Reason(Cause.NOT_EXPORTED), _cancels(table[row], table[diagonal]))
        return tuple(others)

    def _has_only_norms(self, edge: int, name: str, accumulator: NormAccumulator) -> bool:
        """Accept norms without an exported factor, which only a second backward pass would need."""
        return edge not in self._exported and accumulator.is_fresh(name)

    def factor(self, edge: int) -> Factor | Reason | None:
        """That of one input. `None` if its gradient is zero."""
        if edge in self._exported:
            return self.unpack(self._exported[edge])  # type: ignore[no-any-return]
        return (
            Reason(Cause.NOT_EXPORTED if edge in self._rows else Cause.UNOWNED_ROWS) if self._is_given[edge] else None
        )


def _cancels(sq_norms: Tensor, diagonals: Tensor) -> Tensor:
    """Whether rounding in the Gram matrices may have cost some example's squared norm its third digit."""
    return (diagonals * torch.finfo(sq_norms.dtype).eps > 1e-3 * sq_norms).any()
