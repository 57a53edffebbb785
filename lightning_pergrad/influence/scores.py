"""Holding the scores of pairs of a query and a sample: all of them, or each query's highest and lowest."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Score = Literal["similarity", "influence"]
#: Those of one pair in a whole table, and of one that is kept with its place.
_PAIR_BYTES, _KEPT_BYTES = 8, 48
#: Both ends of both scores.
ENDS: tuple[tuple[Score, int], ...] = (("similarity", 1), ("similarity", -1), ("influence", 1), ("influence", -1))


class Pairs(NamedTuple):
    """Some queries' scores for some samples each. All are `[queries, n]`, and on the host."""

    #: The samples' places among all.
    columns: Tensor
    influence: Tensor
    similarity: Tensor

    @classmethod
    def joined(cls, parts: list["Pairs"], dim: int) -> "Pairs":
        return cls(*(torch.cat(each, dim) for each in zip(*parts, strict=True)))

    def of(self, queries: Tensor | slice) -> "Pairs":
        return Pairs(*(each[queries] for each in self))

    def ranked(self, by: Score, sign: int, count: int) -> Tensor:
        """Where each query has its highest scores, or with a `sign` of -1 its lowest. NaN comes last."""
        scores = (sign * getattr(self, by)).nan_to_num(-torch.inf)
        places: Tensor = scores.topk(min(count, scores.shape[1])).indices
        return places

    def at(self, places: Tensor) -> "Pairs":
        return Pairs(*(each.gather(1, places) for each in self))

    def extremes(self, count: int) -> "Pairs":
        """At most `4 · count` for each query, among which are that many at both ends of both scores."""
        if self.columns.shape[1] <= len(ENDS) * count:
            return self
        is_kept = torch.zeros_like(self.influence)
        for by, sign in ENDS:
            is_kept.scatter_(1, self.ranked(by, sign, count), 1.0)
        return self.at(is_kept.topk(len(ENDS) * count).indices)


class PairStore:
    """Takes in the scores of some queries for one batch after another.

    Args:
        count: How many to keep at each end, or `None` for all.
    """

    def __init__(self, queries: int, count: int | None) -> None:
        self._count, self._waiting = count, 0
        self._parts = [Pairs(torch.empty(queries, 0, dtype=torch.int64), *torch.empty(2, queries, 0))]

    def add(self, pairs: Pairs) -> None:
        self._parts.append(pairs)
        self._waiting += pairs.columns.shape[1]
        if self._count is not None and self._waiting > len(ENDS) * self._count:
            self.pairs()

    def pairs(self) -> Pairs:
        if self._count is None:  # All queries have the same columns, which are not worth a copy for each.
            influence, similarity = (torch.cat([part[field] for part in self._parts], 1) for field in (1, 2))
            columns = torch.cat([part.columns[0] for part in self._parts]).expand_as(influence)
            self._parts = [Pairs(columns, influence, similarity)]
        elif self._waiting:
            self._parts, self._waiting = [Pairs.joined(self._parts, 1).extremes(self._count)], 0
        return self._parts[0]


def kept_at_each_end(queries: int, samples: int, max_bytes: int, least: int) -> int | None:
    """`None` if all scores fit, or are no more than the `least` that are always kept."""
    if queries * samples * _PAIR_BYTES <= max_bytes or samples <= len(ENDS) * least:
        return None
    return max(least, max_bytes // (queries * len(ENDS) * _KEPT_BYTES))
