"""Whether a `collate_fn` that changes its items, as by tokenising them, keeps their order.

It is never called again to find out. Instead, each item bets on the example that it became: by its length, by its
label, and by whether the two resemble the same earlier pairs. If the order were unrelated to the items', the chance
that a bettor's winnings ever reach `k` times the stake would be `1 / k` (Ville's inequality). One small batch seldom
wins that much, so the evidence adds up over batches.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse, special

from lightning_pergrad.base.aliases import Array

#: The logarithm of the winnings that confirm the order. Less will do if the lengths have survived exactly.
_ENOUGH, _ENOUGH_IF_EXACT = 6.0, 2.0
#: The loss, by every bettor that had won, at which a batch is taken to be out of order.
_SURPRISE = 3.0
#: A bettor spreads this share evenly, so that one odd example does not ruin it.
_HEDGE = 0.1
#: By how much a length may be off, as a share. There is a bettor for each.
_TOLERANCES = np.array([0.03, 0.15, 0.4])
#: The earlier pairs that contents are compared with, and the batches after which that is given up.
_REMEMBERED, _PATIENCE = 256, 256
_BUCKETS = 1 << 16


@dataclass(frozen=True)
class Clues:
    """What one batch shows. Arrays and lists have an entry for each item, or for each example."""

    #: Two measures of each item's length, such as its bytes and its words, and the examples' lengths without padding.
    item_lengths: Array
    example_lengths: Array
    #: The bytes of their text, or their tokens.
    item_contents: Sequence[Array]
    example_contents: Sequence[Array]
    #: For each field of the items and of the examples that have the same values: whether those are in the same order.
    survivors: dict[tuple[int, int], bool]
    #: Equal for the items that the labels among those do not tell apart.
    labels: Array


class OrderEvidence:
    """The record of one `collate_fn`."""

    def __init__(self) -> None:
        self._by_length, self._by_content, self._by_label = np.zeros(2 * len(_TOLERANCES)), 0.0, 0.0
        #: The fields that have survived in every batch, each with whether it has always kept its order.
        self._survivors: dict[Hashable, bool] | None = None
        #: How often an example has been shorter than the one before it, and how often longer.
        self._falls = self._rises = 0
        self._pairs: deque[tuple[Array, Array]] = deque(maxlen=_REMEMBERED)
        self._batches: set[int] = set()
        self._is_confirmed = False

    def is_confirmed(self) -> bool:
        return self._is_confirmed

    def add(self, clues: Clues, ids: Sequence[Hashable]) -> bool:
        """Take in a batch of the items that have these `ids`. Returns whether it may be in order."""
        survivors: dict[Any, bool] = {**_surviving_lengths(clues), **clues.survivors}
        before = survivors if self._survivors is None else self._survivors
        self._survivors = {key: kept and survivors[key] for key, kept in before.items() if key in survivors}
        self._falls += int((np.diff(clues.example_lengths) < 0).sum())
        self._rises += int((np.diff(clues.example_lengths) > 0).sum())
        by_length, has_won = _winnings(_length_logits(clues)), self._by_length > _ENOUGH
        if has_won.any() and by_length[has_won].max() < -_SURPRISE:  # The function may have changed its ways.
            self._by_length, self._by_content, self._by_label, self._is_confirmed = 0 * by_length, 0.0, 0.0, False
            return False
        # A batch that comes again, as from a loader that does not shuffle, is no new evidence.
        batch = hash(b"".join(content.tobytes() for content in clues.item_contents) or tuple(ids))
        if batch not in self._batches:
            self._by_length = np.minimum(self._by_length + by_length, 4 * _ENOUGH)
            self._by_label += round(_winnings(np.where(clues.labels[:, None] == clues.labels, 0, -np.inf)), 9)
            if len(self._batches) < _PATIENCE:
                self._batches.add(batch)
                self._by_content += 0 if self._is_confirmed else self._bet_on_contents(clues)
        is_intact = all(self._survivors.values())
        self._is_confirmed = is_intact and self._evidence() >= (0 if self._is_confirmed else _ENOUGH)
        return is_intact

    def _evidence(self) -> float:
        by_length, is_exact = self._by_length.max(), any(isinstance(key, int) for key in self._survivors or ())
        if by_length > 0.1 and is_exact:
            by_length += _ENOUGH - _ENOUGH_IF_EXACT
        elif self._falls * self._rises == 0 and self._falls + self._rises > 1:
            # Every batch is sorted by length, and sorting one that was nearly so leaves much of its order.
            return self._by_label or -np.inf
        # Unshuffled data can repeat itself so that contents match in any order. Lengths would then speak against it.
        return float(max(by_length, self._by_label or -np.inf, self._by_content if by_length > -_ENOUGH else -np.inf))

    def _bet_on_contents(self, clues: Clues) -> float:
        pairs = list(zip(map(_grams, clues.item_contents), map(_grams, clues.example_contents), strict=True))
        earlier = list(self._pairs)
        self._pairs.extend(pairs)
        if not earlier:
            return 0.0
        of_items, of_examples = (_resemblances([p[side] for p in pairs], [p[side] for p in earlier]) for side in (0, 1))
        # By chance this is about a standard normal, so only what is well past that is bet on.
        agreement = of_items @ of_examples.T * np.sqrt(len(earlier))
        return float(_winnings(1.5 * np.maximum(agreement - 2, 0)))


def _winnings(logits: Array) -> Any:
    """The logarithm of what is won if item `k` is in example `k`. Each bets by its `logits` on those left."""
    count = logits.shape[-1]
    bets = special.softmax(np.where(np.tri(count, k=-1, dtype=bool), -np.inf, logits), -1).diagonal(0, -2, -1)
    return np.log((1 - _HEDGE) * bets * np.arange(count, 0, -1) + _HEDGE).sum(-1)


def _surviving_lengths(clues: Clues) -> dict[Any, bool]:
    """The measures by which the examples are as long as the items, but for a constant such as special tokens."""
    lengths = clues.example_lengths
    return {
        measure: not np.ptp(lengths - own)
        for measure, own in enumerate(clues.item_lengths)
        if not np.ptp(np.sort(lengths) - np.sort(own))
    }


def _length_logits(clues: Clues) -> Array:
    """The shortest item expects the shortest example, and so on."""
    logs, expected = np.log1p(clues.example_lengths), []
    for own in clues.item_lengths:
        ranks = ((own[:, None] > own).sum(1) + (own[:, None] >= own).sum(1) - 1) / 2
        expected.append(np.interp(ranks, np.arange(len(own)), np.sort(logs)))
    gaps = (np.array(expected)[:, None, :, None] - logs) * (np.ptp(clues.item_lengths, 1) > 0)[:, None, None, None]
    return np.asarray(-0.5 * (gaps / _TOLERANCES[:, None, None]) ** 2).reshape(-1, len(logs), len(logs))


def _grams(content: Array) -> Array:
    """The buckets of its short runs: of three and four bytes, or of one and two tokens."""
    lengths, hashes, found = (3, 4) if content.dtype == np.uint8 else (1, 2), np.zeros(len(content) + 1, int), []
    for length in range(1, lengths[1] + 1):
        hashes = (hashes[:-1] * 1_000_003 + content[length - 1 :] + 1) % 2_147_483_647
        if length in lengths:
            found.append(hashes % _BUCKETS)
    return np.unique(np.concatenate(found))


def _resemblances(own: list[Array], earlier: list[Array]) -> Array:
    """How much more each of `own` is like each of the `earlier` than the others are, as rows of length 1."""
    buckets, starts = np.concatenate(own + earlier), np.cumsum([0, *map(len, own + earlier)])
    rarities = np.log((len(starts) - 1) / np.bincount(buckets)[buckets])
    bags = sparse.csr_array((rarities, buckets, starts), (len(starts) - 1, _BUCKETS))
    norms = np.sqrt(bags.power(2).sum(1)) + 1e-9
    cosines = (bags[: len(own)] @ bags[len(own) :].T).toarray() / np.outer(norms[: len(own)], norms[len(own) :])
    cosines -= np.median(cosines, 0)
    cosines -= cosines.mean(1, keepdims=True)
    return np.asarray(cosines / (np.linalg.norm(cosines, axis=1, keepdims=True) + 1e-9))
