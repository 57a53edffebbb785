"""Measuring a batch whose gradient is backpropagated in pieces, as under gradient caching (Gao et al., 2021).

The loss is computed from embeddings that have no graph. Its backward pass then embeds a few examples at a time again,
one of their texts after another, and backpropagates each piece by itself. So each piece gets a session of its own.
Those of the same examples share an accumulator, which holds their factors until the last, for the cross terms.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward.accumulator import NormAccumulator
from lightning_pergrad.backward.losses import ExampleLosses
from lightning_pergrad.backward.options import in_bytes
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containers import tensors_in
from lightning_pergrad.base.containment import contain
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.batch.description import Batch, Field, has_rows
from lightning_pergrad.engine.result import BatchResult, Coupling
from lightning_pergrad.engine.session import Session
from lightning_pergrad.factors.devices import index_of
from lightning_pergrad.factors.factor import wide_dtype
from lightning_pergrad.plan.pooling import Pooling
from lightning_pergrad.tracing.owners import NOBODY, Owners

#: What the loss does with the embeddings is not followed, so it may compare them across ranks too.
_COUPLED = Coupling(frozenset([Reason(Cause.MAY_INTERACT, "a cached loss sees all their embeddings at once")]))
_UNREAD = Reason(Cause.LOSS_UNREAD, "it is computed apart from the model's graph")
#: The cached losses are all means over the batch.
_MEAN = Pooling(averaged=True)


class PiecewiseSession(Session):
    """Follows nothing itself. Each piece is `announce`d in the forward pass, and run by `measure` in the backward."""

    def open(self, batch: Batch, own: Sequence[Tensor]) -> None:
        self.is_open, self._own = True, own
        #: For each range of examples, how many pieces are still to come, what they have given, and at last the result.
        self._awaited: dict[range, int] = {}
        self._accumulators: dict[range, NormAccumulator] = {}
        self._results: dict[range, BatchResult] = {}
        self._piece: tuple[range, Session] | None = None
        self._features_of: dict[range, Tensor | None] = {}
        self._refusal: Reason | None = Reason(Cause.UNWATCHED)

    def announce(self, examples: range) -> None:
        self._awaited[examples] = self._awaited.get(examples, 0) + 1

    def watch(self, loss: Tensor) -> None:
        """`loss` is the leaf whose hook runs the pieces. Ours comes after that one."""
        if loss.grad_fn is not None:
            self._refusal = Reason(Cause.PIECES, "other terms are added to it")
        elif sum(map(len, self._awaited)) != self.size:
            self._refusal = Reason(Cause.PIECES, "its columns are cut at different rows")
        else:
            self._refusal = None
            loss.register_hook(functools.partial(contain, self._accumulator.fail, self._finish, loss.detach().clone()))

    def measure(self, examples: range, data: Any, embed: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """`embed` takes these `examples` from the whole batch's `data`, and first gives what is backpropagated next."""
        self._end_piece()
        if self._refusal is not None or not self._awaited.get(examples):
            return embed()
        options = dataclasses.replace(self._accumulator.options, totals=False, sums=False, losses=False)
        known = self._accumulators.get(examples)
        session = Session(self._model, self._history, len(examples), options, self._names, self._listener, known)
        accumulator = self._accumulators[examples] = session.hold_factors()
        accumulator.decline(self._history.too_large_to_hold, self._too_large)
        rows = np.arange(self.size) - examples.start
        owners = Owners(np.where((rows >= 0) & (rows < len(examples)), rows, NOBODY))
        fields = [Field(tensor, 0, owners) for tensor in tensors_in(data) if has_rows(tensor, 0, self.size)]
        self._piece = examples, session
        session.open(Batch(len(examples), tuple(fields), data=data), self._own)
        try:
            result = embed()
            session.watch(result[0])
        finally:
            session.pause()
        return result

    @property
    def _too_large(self) -> Reason:
        limit = in_bytes(self._accumulator.options.max_bytes)
        return Reason(Cause.PIECES, f"over {limit} would be held from one column to the next")

    def _end_piece(self) -> None:
        if self._piece is None:
            return
        (examples, session), self._piece = self._piece, None
        session.close()
        self.passes += session.passes
        self._accumulator.errors += session.take_errors()
        self._awaited[examples] -= 1
        result = session.result()
        self._features_of.setdefault(examples, result.features)
        if self._awaited[examples]:
            self._make_room(result.names)
        else:
            self._results[examples] = result
            self._accumulators.pop(examples).release()

    def _make_room(self, names: Sequence[str]) -> None:
        """Caching is used to save memory. The first layers give way, and stay out so that steps can be compared."""
        held, room = [each.held_bytes() for each in self._accumulators.values()], self._accumulator.options.max_bytes
        totals = np.cumsum([sum(each.get(name, 0) for each in held) for name in names])
        if excess := [name for name, total in zip(names, totals, strict=True) if total > room]:
            self._history.too_large_to_hold.update(excess)
            for accumulator in self._accumulators.values():
                accumulator.decline(excess, self._too_large)

    def _finish(self, value: Tensor, grad: Tensor) -> None:
        self._end_piece()
        self._loss_scale = grad.detach().reshape(()).to(wide_dtype(grad), copy=True)
        self._losses = ExampleLosses(total=self._loss_scale * value, pooling=_MEAN, unreadable=_UNREAD)

    def close(self) -> None:
        if self._piece is not None:
            self._piece[1].close()
        self._piece, self._accumulators = None, {}
        super().close()

    def result(self, names: Collection[str] | None = None) -> BatchResult:
        parts = [self._results[examples] for examples in sorted(self._results, key=lambda examples: examples.start)]
        if self._refusal is not None or self._accumulator.failure or sum(part.size for part in parts) != self.size:
            trained = [name for name in self._names if self._model.tensors[name].requires_grad]
            self._accumulator.decline(trained, self._refusal or self._accumulator.failure or Reason(Cause.UNWATCHED))
            return dataclasses.replace(super().result(names), read_batch=True)
        uncovered = {name: why for part in parts for name, why in part.uncovered.items()}
        measured = {name: None for part in parts for name in part.names if name not in uncovered}
        rows, columns = {name: row for row, name in enumerate(measured)}, []
        features = [self._features_of[examples] for examples in sorted(self._results, key=lambda each: each.start)]
        with torch_internals.measuring():
            for part in (part.without(uncovered) for part in parts):
                index = index_of(tuple(rows[name] for name in part.names), part.sq_norms.device)
                columns.append(part.sq_norms.new_zeros(len(rows), part.size).index_copy_(0, index, part.sq_norms))
            known = [each for each in features if each is not None]
            joined = dataclasses.replace(
                parts[0],
                size=self.size,
                names=tuple(rows),
                sq_norms=torch.cat(columns, 1),
                sq_totals=None,
                uncovered=uncovered,
                slow={name: nodes for part in parts for name, nodes in part.slow.items() if name in rows},
                findings=tuple(each for part in parts for each in part.findings),
                details={},
                coupling=_COUPLED,
                loss_scale=self._loss_scale,
                features=torch.cat(known) if len(known) == len(parts) else None,
                losses=self._losses,
            )
        return joined if names is None else joined.without((rows.keys() | uncovered.keys()) - set(names))
