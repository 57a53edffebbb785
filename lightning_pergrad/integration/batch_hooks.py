"""Following a batch's examples through the hooks before the training step, which may sort, filter or mix them."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_pergrad.batch.description import Batch, BatchFormat
from lightning_pergrad.batch.matching import content_id
from lightning_pergrad.batch.origin import Origin, UnknownIds
from lightning_pergrad.batch.reading import read_batch
from lightning_pergrad.compiled.client import GraphHistory
from lightning_pergrad.compiled.lookout import Lookout
from lightning_pergrad.tracing.layout import FREE
from lightning_pergrad.tracing.owners import NOBODY
from lightning_pergrad.tracing.tracer import Tracer

_HOOKED = "a batch hook mixes the examples, or makes them anew outside of torch"


class HookedBatch:
    """Traces what is done to one batch between `start` and `close`. It came from `origin`."""

    def __init__(self, origin: Origin, format: BatchFormat) -> None:
        self._delivered, self._format, self._unknown = origin, format, origin.changed(_HOOKED)
        self._followed: tuple[Batch, Origin, Tracer] | None = None
        self._undo = contextlib.ExitStack()

    def start(self, batch: Any, graphs: GraphHistory) -> None:
        origin = self._delivered
        if not (self._format.identifies or origin.columns or origin.ids):
            return
        try:
            dim = (origin.parts[0][1] if origin.parts else origin).dim
            before = read_batch(batch, dataclasses.replace(self._format, dim=dim), None, origin)
            known = origin.by_example(before)
        except Exception as error:  # It may be the hooks that make the batch readable.
            self._unknown = origin.changed(str(error) if isinstance(error, UnknownIds) else _HOOKED)
            return
        tracer = Tracer(before.size)
        for field in before.fields:
            tracer.anchor(*field)
        self._followed = before, known, tracer
        # A compiled hook then tells the tracer what it does.
        self._undo.enter_context(contextlib.closing(Lookout(graphs, tracer.fail))).start()
        self._undo.enter_context(contextlib.closing(tracer)).start()

    def close(self) -> None:
        self._undo.close()

    def origin(self, batch: Any) -> Origin:
        """That of the `batch` which the hooks have made, as far as its examples could be followed."""
        if self._followed is None:
            return self._unknown
        before, known, tracer = self._followed
        with contextlib.suppress(ValueError):
            if (sources := _sources(before, read_batch(batch, self._format, None, self._unknown), tracer)) is not None:
                moved = known.taken(sources)
                kept = {name: getattr(moved, name) for name in ("ids", "columns", "prints", "is_confirmed")}
                return dataclasses.replace(self._unknown, dim=self._format.dim, **kept)
        return self._unknown


def through_hooks(hooks: Callable[[Any], Any], batch: Any, origin: Origin, format: BatchFormat) -> tuple[Any, Origin]:
    """Outside a Trainer: the batch after the `hooks`, and its origin."""
    with contextlib.closing(HookedBatch(origin, format)) as hooked:
        hooked.start(batch, GraphHistory())
        batch = hooks(batch)
    return batch, hooked.origin(batch)


def _sources(before: Batch, after: Batch, tracer: Tracer) -> Sequence[int] | None:
    """Each example's largest tensor must be traced to one delivered example, and no other may tell another story."""
    if not after.fields:
        is_unchanged = not before.fields and content_id(before.data) == content_id(after.data)
        return range(after.size) if is_unchanged else None
    sources = np.full(after.size, NOBODY)
    for field in sorted(after.fields, key=lambda field: -field.tensor.numel()):
        known, shape = tracer.labels[field.tensor], field.tensor.shape
        if 0 in shape:
            continue
        traced = tracer.labels.owners(field.tensor)
        mine, theirs = np.broadcast_arrays(field.owners.expanded(shape), traced.expanded(shape))
        if known.coupled or traced.shared or (known.layout == FREE and (sources[mine[mine >= 0]] < 0).any()):
            return None
        mine, theirs = (ids[(mine >= 0) & (theirs >= 0)] for ids in (mine, theirs))
        sources[mine] = np.where(sources[mine] < 0, theirs, sources[mine])
        if (sources[mine] != theirs).any():
            return None
    return list(sources.tolist()) if tracer.error is None and (sources >= 0).all() else None
