"""What `explain` gives its user."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_pergrad.backward.options import check_count
from lightning_pergrad.base.aliases import Json, SampleId
from lightning_pergrad.influence.exhibits import Exhibits
from lightning_pergrad.influence.scores import ENDS, Pairs, Score
from lightning_pergrad.samples.preview_data import as_cell

#: Previews are sure to be kept for this many samples at each end of each score, for this many queries.
SHOWN, SHOWN_QUERIES = 12, 256
_NAMED = 5


@dataclass
class ScoreTable:
    """The scores, as they are filled in."""

    samples: int
    #: How many each query keeps at each end, or `None` for all.
    kept: int | None
    pairs: Pairs
    #: Both scores, summed over the queries.
    totals: Tensor

    @classmethod
    def empty(cls, queries: int, samples: int, kept: int | None) -> "ScoreTable":
        width = samples if kept is None else 0
        pairs = Pairs(torch.arange(width).expand(queries, -1), torch.zeros(queries, width), torch.zeros(queries, width))
        return cls(samples, kept, pairs, torch.zeros(2, samples, dtype=torch.float64))

    def add(self, rows: Tensor, batch: Pairs) -> None:
        columns = batch.columns[0]
        self.totals[:, columns] += torch.stack([batch.influence.sum(0), batch.similarity.sum(0)])
        if self.kept is None:
            self.pairs.influence[rows[:, None], columns] = batch.influence
            self.pairs.similarity[rows[:, None], columns] = batch.similarity

    def sums(self) -> list[Tensor]:
        """What is to be added up over the ranks, each of which has filled in its own columns."""
        return [self.totals] if self.kept is not None else [self.totals, self.pairs.influence, self.pairs.similarity]

    def keep(self, pairs: Pairs) -> None:
        self.pairs = pairs


class Explanation:
    """How each training sample bears on each query. Made by `explain`.

    ```python
    found.top(query=0)  # the samples that taught it most
    found.bottom(query=0)  # those that taught against it
    found.samples().tail(20)  # those that hurt the queries most, all told
    ```
    """

    def __init__(
        self,
        scores: ScoreTable,
        facts: pd.DataFrame,
        queries: pd.DataFrame,
        uncovered: dict[str, str],
        exhibits: tuple[Exhibits, Exhibits],
        shades: Mapping[tuple[int, int], Tensor],
    ) -> None:
        #: The sample of each column of the scores, in rising order.
        self.sample_ids: list[SampleId] = facts["sample"].tolist()
        #: A row for each query: its `sample` in its own loader, its `label`, the `predicted` class and its `loss`.
        self.queries = queries.rename_axis("query")
        #: For each parameter that is left out of the scores, the reason.
        self.uncovered = uncovered
        self._scores, self._shades, (self._exhibits, self._query_exhibits) = scores, shades, exhibits
        self._facts = facts

    def __repr__(self) -> str:
        return f"<Explanation of {len(self.queries):,} queries by {len(self.sample_ids):,} samples>"

    @property
    def kept(self) -> int | None:
        """`None` if all scores are kept. Otherwise they are sparse, with each query's highest and lowest this many."""
        return self._scores.kept

    @property
    def influence(self) -> Tensor:
        """By how much each sample lowers each query's loss, `[queries, samples]`."""
        return self._table(self._scores.pairs.influence)

    @property
    def similarity(self) -> Tensor:
        """The cosine of their preconditioned gradients, `[queries, samples]`. It also finds what has been learnt."""
        return self._table(self._scores.pairs.similarity)

    def _table(self, values: Tensor) -> Tensor:
        if self.kept is None:
            return values
        columns, shape = self._scores.pairs.columns, (len(values), len(self.sample_ids))
        places = torch.stack([torch.arange(len(values))[:, None].expand_as(columns), columns]).flatten(1)
        return torch.sparse_coo_tensor(places, values.flatten(), shape, check_invariants=False).coalesce()

    def top(self, query: int = 0, k: int = 10, by: Score = "similarity") -> pd.DataFrame:
        """The `k` samples that taught a query its answer most, with both scores, their labels and their previews."""
        return self._listing(query, k, by, 1)

    def bottom(self, query: int = 0, k: int = 10, by: Score = "similarity") -> pd.DataFrame:
        """Likewise those that taught against it, the worst first."""
        return self._listing(query, k, by, -1)

    def _ranked(self, query: int, count: int, by: Score, sign: int) -> Pairs:
        own = self._scores.pairs.of(slice(query, query + 1))
        ranked = own.at(own.ranked(by, sign, count))
        return Pairs(*(each[~ranked.influence.isnan()] for each in ranked))

    def _listing(self, query: int, k: int, by: Score, sign: int) -> pd.DataFrame:
        query = int(query) if isinstance(query, np.integer) else query
        check_count("query", query, 0)
        check_count("k", k, 1)
        if query >= len(self.queries):
            raise IndexError(f"There is no query {query}. They are numbered from 0 to {len(self.queries) - 1}.")
        if by not in get_args(Score):
            raise ValueError(f"by must be 'similarity' or 'influence', not {by!r}.")
        if self.kept is not None and k > self.kept:
            raise ValueError(f"Only {self.kept} samples were kept at each end. Explain again with a larger max_bytes.")
        own = self._scores.pairs.of(slice(query, query + 1))
        if not own.similarity.nan_to_num().any():
            raise ValueError(f"Query {query} has no gradient, as when its loss is 0, so no sample ranks above another.")
        columns, influence, similarity = self._ranked(query, k, by, sign)
        table = self._rows(columns.tolist(), influence, similarity)
        previews = map(self._exhibits.preview, columns.tolist())
        return table.assign(preview=[None if preview is None else as_cell(preview) for preview in previews])

    def _rows(self, columns: Any, influence: Tensor, similarity: Tensor) -> pd.DataFrame:
        table = self._facts.iloc[columns].reset_index(drop=True)
        table.insert(1, "similarity", similarity.numpy())
        table.insert(2, "influence", influence.numpy())
        return table

    def samples(self) -> pd.DataFrame:
        """Each sample's `influence` summed over the queries, and its mean `similarity`. The most helpful come first."""
        return _most_helpful_first(self._totals())

    def _totals(self) -> pd.DataFrame:
        influence, similarity = self._scores.totals
        return self._rows(slice(None), influence, similarity / len(self.queries))

    def groups(self, group: Sequence[Any] | Mapping[SampleId, Any] | None = None) -> pd.DataFrame:
        """For each group: its number of `samples`, the sum of their `influence` and their mean `similarity`.

        Args:
            group: Each sample's group, by its id. By default the groups that `explain` knew of, or else the labels.
        """
        table = self._totals()
        if group is not None:
            table["group"] = self._looked_up(group)
        elif "group" not in table:
            if table["label"].isna().all():
                raise ValueError("The samples have neither groups nor classes. Pass group=, here or to explain.")
            table["group"] = table["label"]
        sums = table.groupby("group", dropna=False, sort=False).agg(
            samples=("sample", "size"), influence=("influence", "sum"), similarity=("similarity", "mean")
        )
        return _most_helpful_first(sums.reset_index())

    def _looked_up(self, group: Any) -> list[Any]:
        entries = group if isinstance(group, Mapping) else dict(enumerate(getattr(group, "tolist", lambda: group)()))
        for sample in self.sample_ids:
            if sample not in entries:
                raise ValueError(f"group must have an entry for each sample's id, and has none for {sample!r}.")
        return [entries[sample] for sample in self.sample_ids]

    def describe(self, query: int) -> list[str]:
        """Some sentences on one query."""
        (row,), context = _records(self.queries[query : query + 1]), self._exhibits.context
        facts = [f"{key} {context.describe(row[key])}" for key in ("label", "predicted") if row[key] is not None]
        facts += [] if row["loss"] is None else [f"loss {row['loss']:.3g}"]
        lines = [f"Query {query} is its loader's sample {row['sample']!r}{': ' * bool(facts)}{', '.join(facts)}."]
        for verb, sign in (("Taught", 1), ("Hurt", -1)):
            if named := [repr(self.sample_ids[at]) for at in self._end(query, "similarity", sign).columns[:_NAMED]]:
                lines.append(f"{verb} most by the training samples {', '.join(named)}.")
        return lines

    def _end(self, query: int, by: Score, sign: int) -> Pairs:
        """The leaders whose score has that sign."""
        ranked = self._ranked(query, SHOWN, by, sign)
        return Pairs(*(each[sign * getattr(ranked, by) > 0] for each in ranked))

    def stored(self) -> tuple[Json, Json]:
        """What the tab shows, as plain data: the scores, and apart from them the previews, which are training data."""
        queries, previews, words = _records(self.queries[:SHOWN_QUERIES]), {}, {}
        for row, query in enumerate(queries):
            query["ends"] = {}
            for by, sign in ENDS:
                columns, influence, similarity = self._end(row, by, sign)
                name = "top" if sign > 0 else "bottom"
                query["ends"][f"{name} {by}"] = _records(self._rows(columns.tolist(), influence, similarity))
                for column in columns.tolist():
                    sample = self.sample_ids[column]
                    if str(sample) not in previews:
                        previews[str(sample)] = self._exhibits.preview(column)
                    if (shades := self._shades.get((row, column))) is not None:
                        words[f"{row} {sample}"] = self._exhibits.words(column, shades * sign)
        scores = {"queries": queries, "count": len(self.queries), "samples": len(self.sample_ids)}
        scores |= {"uncovered": self.uncovered, "class_names": self._exhibits.context.class_names}
        shown = [self._query_exhibits.preview(row) for row in range(len(queries))]
        return scores, {"queries": shown, "samples": previews, "words": words}


def _records(table: pd.DataFrame) -> list[Json]:
    """With `None` for what is missing."""
    records: list[Json] = table.astype(object).where(table.notna(), None).to_dict("records")
    return records


def _most_helpful_first(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("influence", ascending=False, kind="stable", ignore_index=True)
