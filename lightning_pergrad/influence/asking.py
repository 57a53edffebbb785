"""The queries: checking them, choosing the worst, and holding their preconditioned gradients in chunks."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from lightning_pergrad.influence.curvature import Preconditioner
from lightning_pergrad.influence.exhibits import Exhibits, classes_of
from lightning_pergrad.influence.gradients import GradientReader, Gradients, ReadyBatch
from lightning_pergrad.influence.matrices import Matrices, MatrixShape, pieces

#: One pass over a loader.
Batches = Callable[[], Iterable[ReadyBatch]]
NO_QUERIES = "There are no queries. Pass a batch or a loader with at least one example."
NEEDS_TARGET = "A query must be in the training data's form, with the answer to be explained as its target."


class Survey(NamedTuple):
    #: A row for each query that is to be explained: its `sample`, `label`, `predicted` class and `loss`.
    table: pd.DataFrame
    #: For each of those, its place among all that the loader gives.
    places: list[int]


def survey(reader: GradientReader, queries: Batches, worst: int | None) -> Survey:
    """Look at every query once. With `worst`, those that cannot be explained are passed over, and are no error."""
    rows: list[dict[str, Any]] = []
    for ready in queries():
        gradients, norms = reader.read(ready)
        losses, size = gradients.losses, ready.batch.size
        columns = {
            "sample": ready.ids or range(len(rows), len(rows) + size),
            "label": classes_of(losses) or [None] * size,
            "predicted": [None] * size if losses.top_classes is None else losses.top_classes[:, 0].tolist(),
            "loss": gradients.mean_losses.tolist(),
            "norm": norms.tolist(),
            "is_finite": gradients.is_finite.tolist(),
            "has_target": [True] * size if losses.targets is None else (losses.targets != 0).tolist(),
        }
        rows += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if not rows:
        raise ValueError(NO_QUERIES)
    table = pd.DataFrame(rows).astype({"label": "Int64", "predicted": "Int64"})
    if worst is not None and (usable := table[table.has_target & table.is_finite]).size:
        table = usable.nlargest(worst, "norm" if usable.loss.isna().any() else "loss")
    for place in table.index[~table.has_target]:
        raise ValueError(f"Query {place} has no target: the loss ignores all of its labels. {NEEDS_TARGET}")
    for place in table.index[~table.is_finite]:
        raise ValueError(f"The gradient of query {place} is not finite. Look for NaN in its input and its target.")
    return Survey(table[["sample", "label", "predicted", "loss"]].reset_index(drop=True), table.index.tolist())


def inverse_roots(sq_lengths: Tensor) -> Tensor:
    """0 for a gradient whose square underflows, which has no direction that can be told."""
    return torch.where(sq_lengths > torch.finfo(sq_lengths.dtype).tiny ** 0.9, sq_lengths.rsqrt(), 0)


@dataclass
class QueryChunk:
    """Some queries, each with its row in the results, `H⁻¹ g` and `gᵀ H⁻¹ g`."""

    rows: list[int] = field(default_factory=list)
    sq_lengths: list[Tensor] = field(default_factory=list)
    #: For each parameter: runs of queries, each after its first one's place in the chunk.
    gradients: dict[str, list[tuple[int, Matrices]]] = field(default_factory=lambda: defaultdict(list))
    nbytes: int = 0

    @functools.cached_property
    def inverse_lengths(self) -> Tensor:
        """Of a chunk that is complete."""
        return inverse_roots(torch.cat(self.sq_lengths))


class QueryChunker:
    """Cuts the queries into chunks of at most `max_bytes`, or of one query if that takes more."""

    def __init__(
        self, shapes: Mapping[str, MatrixShape], preconditioners: Mapping[str, Preconditioner], max_bytes: int
    ) -> None:
        self._shapes, self._preconditioners, self._max_bytes = shapes, preconditioners, max_bytes

    def chunks(
        self, reader: GradientReader, queries: Batches, places: list[int], exhibits: Exhibits
    ) -> Iterator[QueryChunk]:
        """A chunk is emptied once the next is asked for. The queries are put among the `exhibits` under their rows."""
        rows, chunk, start = {place: row for row, place in enumerate(places)}, QueryChunk(), 0
        for ready in queries():
            own = {at: rows[start + at] for at in range(ready.batch.size) if start + at in rows}
            start += ready.batch.size
            if not own:
                continue
            copies, gradients = exhibits.copies(ready.batch, list(own)), reader.read(ready)[0]
            exhibits.put(own, copies, ready.ids, gradients.losses)
            each = self._bytes_of_one(gradients)
            for run in _runs(list(own)):
                while run:
                    if chunk.rows and chunk.nbytes + each > self._max_bytes:
                        yield chunk
                        chunk.gradients.clear()
                        chunk = QueryChunk()
                    taken = run[: max(1, (self._max_bytes - chunk.nbytes) // each)]
                    self._add(chunk, gradients, taken)
                    chunk.rows += map(own.__getitem__, taken)
                    chunk.nbytes, run = chunk.nbytes + each * len(taken), run[len(taken) :]
        if start <= max(places):
            raise ValueError(
                "The queries' loader gave fewer examples the second time. It must give the same each time."
            )
        yield chunk

    def _pieces(self, gradients: Gradients, run: range) -> Iterator[tuple[str, slice, Matrices]]:
        for name in filter(gradients.factors.__contains__, self._preconditioners):
            for at, matrices in pieces(gradients.factors[name], self._shapes[name], gradients.as_query, run):
                yield name, at, matrices

    def _bytes_of_one(self, gradients: Gradients) -> int:
        return 1 + sum(tensor.nbytes for *_, first in self._pieces(gradients, range(1)) for tensor in first.tensors())

    def _add(self, chunk: QueryChunk, gradients: Gradients, run: range) -> None:
        sq_lengths = torch.zeros_like(gradients.as_query)
        for name, at, matrices in self._pieces(gradients, run):
            preconditioner = self._preconditioners[name]
            chunk.gradients[name].append((len(chunk.rows) + at.start - run.start, preconditioner.applied(matrices)))
            sq_lengths[at] += preconditioner.sq_lengths(matrices).to(sq_lengths.device)
        chunk.sq_lengths.append(sq_lengths[run.start : run.stop])


def _runs(positions: list[int]) -> Iterator[range]:
    """Rising positions as runs of consecutive ones."""
    for _, group in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        own = [position for _, position in group]
        yield range(own[0], own[-1] + 1)
