"""The passes over the training data: one for the curvature, and one for each chunk of queries."""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from lightning_pergrad.base.aliases import Array, SampleId
from lightning_pergrad.base.reasons import Reason
from lightning_pergrad.influence.asking import Batches, QueryChunk, QueryChunker, Survey, inverse_roots, survey
from lightning_pergrad.influence.curvature import Curvature, Preconditioner, matrix_shapes
from lightning_pergrad.influence.exhibits import Exhibits, classes_of
from lightning_pergrad.influence.explanation import SHOWN, SHOWN_QUERIES, Explanation, ScoreTable
from lightning_pergrad.influence.gradients import GradientReader, Gradients, ReadyBatch
from lightning_pergrad.influence.matrices import dots, pieces
from lightning_pergrad.influence.peers import Peers
from lightning_pergrad.influence.scores import Pairs, PairStore, kept_at_each_end
from lightning_pergrad.influence.shading import Shades

#: A sample's id, and how many examples had that id before, as the crops of one image do.
Key = tuple[SampleId, int]
_OTHER_SAMPLES = (
    "The training loader gave other samples the second time. explain reads it twice, so a stream must repeat itself, "
    "and name its samples with sample_id= if it augments them."
)
_NO_GRADIENT = (
    "pergrad: {count} queries, such as query {first}, have no gradient, so their scores are 0 and rank nothing. The "
    "model fits them to the last digit. Divide their logits by a temperature in loss=, or ask about another target."
)


class _Census(NamedTuple):
    """What the first pass has shown on one rank."""

    #: The label and the group of each example.
    examples: dict[Key, tuple[int | None, Any]]
    not_finite: list[SampleId]
    uncovered: dict[str, Reason]
    coupled: set[Reason]
    queries: Survey


class Scorer:
    """One call of `explain`. Each rank has its own part of the `samples`, and all of the `queries`."""

    def __init__(
        self,
        reader: GradientReader,
        samples: Batches,
        queries: Batches,
        exhibits: tuple[Exhibits, Exhibits],
        peers: Peers,
        base_indices: Array | None,
    ) -> None:
        self._base_indices = base_indices
        self._reader, self._samples, self._queries, self._peers = reader, samples, queries, peers
        self._exhibits, self._query_exhibits = exhibits
        self._shapes = matrix_shapes(reader.tensors)
        self._preconditioners: dict[str, Preconditioner] = {}
        #: The column of each example that this rank has, or `None` if an earlier rank has it too.
        self._columns: dict[Key, int | None] = {}
        self._shades = Shades(self._shapes)

    def run(self, worst: int | None, max_bytes: int, shades: bool) -> Explanation:
        curvature = Curvature(self._reader.tensors, self._shapes)
        found = self._peers.gather(lambda: self._first_pass(curvature, worst))
        asked, examples = found[0].queries, self._place(found)
        if any(len(each.queries.places) != len(asked.places) or not _are_alike(each.queries, asked) for each in found):
            raise ValueError("The ranks have different queries. Give each the same, or pass distributed=False.")
        uncovered = {name: why for each in found for name, why in each.uncovered.items()}
        names = [name for name in self._reader.tensors if name not in uncovered]
        count = sum(len(each.examples) - len(each.not_finite) for each in found)
        self._preconditioners = curvature.finish(names, max(count, 1), self._peers.add_up)
        if not self._preconditioners:
            why = "".join(f" {name}: {why}." for name, why in list(uncovered.items())[:1])
            raise ValueError(f"No parameter has a finite gradient that could be measured.{why}")
        if self._peers.rank == 0:
            _warn(found, uncovered)

        kept = kept_at_each_end(len(asked.places), len(examples), max_bytes, SHOWN)
        scores = ScoreTable.empty(len(asked.places), len(examples), kept)
        chunks = QueryChunker(self._shapes, self._preconditioners, max_bytes).chunks(
            self._reader, self._queries, asked.places, self._query_exhibits
        )
        parts = self._peers.gather(lambda: self._score(chunks, scores, shades))
        for tensor in scores.sums():
            self._peers.add_up(tensor)
        if kept is not None:
            scores.keep(Pairs.joined([part[0] for part in parts], 1).extremes(kept))
        for _, kept_examples, shaded in parts if self._peers.count > 1 else ():
            self._exhibits.items |= kept_examples
            self._shades.values |= shaded
        self._exhibits.context.roles = self._reader.roles
        return Explanation(
            scores,
            _facts(examples, self._base_indices),
            asked.table,
            {name: str(why) for name, why in uncovered.items()},
            (self._exhibits, self._query_exhibits),
            self._shades.values,
        )

    def _keyed(self) -> Iterator[tuple[ReadyBatch, list[Key]]]:
        met = Counter[SampleId]()
        for ready in self._samples():
            keys = []
            for sample in ready.ids or ():
                keys.append((sample, met[sample]))
                met[sample] += 1
            yield ready, keys

    def _first_pass(self, curvature: Curvature, worst: int | None) -> _Census:
        reader = self._reader
        census = _Census({}, [], reader.uncovered, reader.coupled, survey(reader, self._queries, worst))
        for ready, keys in self._keyed():
            gradients, unknown = reader.read(ready)[0], [None] * len(keys)
            facts = zip(classes_of(gradients.losses) or unknown, ready.groups or unknown, strict=True)
            census.examples.update(zip(keys, facts, strict=True))
            census.not_finite.extend(keys[at][0] for at in (~gradients.is_finite).nonzero()[:, 0].tolist())
            for name, factor in gradients.factors.items():
                for _, matrices in pieces(factor, self._shapes[name], gradients.as_sample, range(factor.size)):
                    curvature.add(name, matrices)
            del gradients  # The next batch needs the room.
        self._exhibits.context.roles = reader.roles
        return census

    def _place(self, found: list[_Census]) -> list[tuple[SampleId, int | None, Any]]:
        """Give each example a column, in the order of the ids. Returns the id, the label and the group of each."""
        ranks = {key: rank for rank in reversed(range(len(found))) for key in found[rank].examples}
        if not ranks:
            raise ValueError("The training loader gave no samples.")
        keys = sorted(ranks, key=lambda key: (isinstance(key[0], str), key))
        own = found[self._peers.rank].examples
        for column, key in enumerate(keys):
            if key in own:
                self._columns[key] = column if ranks[key] == self._peers.rank else None
        return [(key[0], *found[ranks[key]].examples[key]) for key in keys]

    def _score(self, chunks: Iterator[QueryChunk], scores: ScoreTable, shades: bool) -> tuple[Any, ...]:
        """Returns what the other ranks need, apart from the sums in `scores`."""
        rows, kept, wanted, flat = [], [], set[int](), []
        for chunk in chunks:
            if self._query_exhibits.is_full:
                self._query_exhibits.keep_only(range(SHOWN_QUERIES))
            own_rows = torch.tensor(chunk.rows)
            flat += own_rows[chunk.inverse_lengths.cpu() == 0].tolist()
            shown = (own_rows < SHOWN_QUERIES).nonzero()[:, 0]
            store, leaders = PairStore(len(own_rows), scores.kept), PairStore(len(shown), SHOWN)
            for gradients, pairs, positions in self._second_pass(chunk, scores.samples):
                scores.add(own_rows, pairs)
                if scores.kept is not None:
                    store.add(pairs)
                leaders.add(pairs.of(shown))
                if shades and gradients.losses.has_positions:
                    self._shades.add(chunk, shown.tolist(), leaders.pairs(), gradients, positions)
                if self._exhibits.is_full:
                    self._exhibits.keep_only(wanted.union(leaders.pairs().columns.flatten().tolist()))
                del gradients
            wanted.update(leaders.pairs().columns.flatten().tolist())
            rows.append(own_rows)
            kept.append(store.pairs())
        if flat and self._peers.rank == 0:
            warnings.warn(_NO_GRADIENT.format(count=len(flat), first=min(flat)), stacklevel=2)
        pairs = Pairs.joined(kept, 0).of(torch.cat(rows).argsort())
        if self._peers.count == 1:
            return pairs, {}, {}
        self._exhibits.keep_only(wanted)
        return pairs, self._exhibits.items, self._shades.values

    def _second_pass(self, chunk: QueryChunk, count: int) -> Iterator[tuple[Gradients, Pairs, dict[int, int]]]:
        """For each batch: its gradients, its scores, and the column of each position that is this rank's to score."""
        seen = 0
        for ready, keys in self._keyed():
            if not all(map(self._columns.__contains__, keys)):
                raise ValueError(_OTHER_SAMPLES)
            seen += len(keys)
            own = {at: column for at, key in enumerate(keys) if (column := self._columns[key]) is not None}
            if not own:
                continue
            copies, gradients = self._exhibits.copies(ready.batch, list(own)), self._reader.read(ready)[0]
            self._exhibits.put(own, copies, ready.ids, gradients.losses)
            products, cosines = (each[:, list(own)].float().cpu() for each in self._compare(chunk, gradients))
            columns = torch.tensor(list(own.values())).expand_as(products)
            yield gradients, Pairs(columns, products / count, cosines), own
            del gradients
        if seen != len(self._columns):
            raise ValueError(_OTHER_SAMPLES)

    def _compare(self, chunk: QueryChunk, gradients: Gradients) -> tuple[Tensor, Tensor]:
        """`qᵀ H⁻¹ g` for each query and example, and the cosine."""
        for name in self._preconditioners.keys() & self._reader.uncovered.keys():
            why = self._reader.uncovered[name]
            raise RuntimeError(f"{name} was measured in the first pass over the data, but not in the second: {why}.")
        sq_lengths = torch.zeros_like(gradients.as_sample)
        products = sq_lengths.new_zeros(len(chunk.rows), len(sq_lengths))
        for name in filter(gradients.factors.__contains__, self._preconditioners):
            factor, shape = gradients.factors[name], self._shapes[name]
            for at, matrices in pieces(factor, shape, gradients.as_sample, range(factor.size)):
                sq_lengths[at] += self._preconditioners[name].sq_lengths(matrices).to(products.device)
                for start, queries in chunk.gradients.get(name, ()):
                    products[start : start + len(queries), at] += dots(queries, matrices, shape).to(products.device)
        cosines = (products * chunk.inverse_lengths[:, None] * inverse_roots(sq_lengths)).clamp_(-1, 1)
        is_spoiled = ~gradients.is_finite
        return products.masked_fill(is_spoiled, torch.nan), cosines.masked_fill(is_spoiled, torch.nan)


def _facts(examples: list[tuple[SampleId, int | None, Any]], base_indices: Array | None) -> pd.DataFrame:
    """A row for each column of the scores. Under a `Subset`, it has the index in the dataset underneath too."""
    ids, labels, groups = zip(*examples, strict=True)
    facts = pd.DataFrame({"sample": ids, "label": pd.array(labels, "Int64")})
    if base_indices is not None and facts["sample"].dtype.kind == "i":
        facts["base_index"] = base_indices[facts["sample"]]
    if any(group is not None for group in groups):
        facts["group"] = pd.Series(groups, dtype=object)
    return facts


def _are_alike(first: Survey, second: Survey) -> bool:
    """Losses may differ between ranks, as they do under noise."""
    return bool(first.table[["sample", "label"]].equals(second.table[["sample", "label"]]))


def _warn(found: list[_Census], uncovered: dict[str, Reason]) -> None:
    messages = []
    for name, why in list(uncovered.items())[:1]:
        others = f" So are {len(uncovered) - 1} more, which `uncovered` names." if len(uncovered) > 1 else ""
        messages.append(f"{name} is left out of the scores: {why}.{others}")
    if coupled := sorted({str(why) for each in found for why in each.coupled}):
        messages.append(f"a sample's scores depend on the others in its batch, because {coupled[0]}.")
    if spoiled := [sample for each in found for sample in each.not_finite]:
        messages.append(
            f"{len(spoiled)} samples, such as {spoiled[0]!r}, have no finite gradient. Their scores are NaN."
        )
    for message in messages:
        warnings.warn(f"pergrad: {message}", stacklevel=2)
