"""Whether an index still has the sample that it had, from the fingerprints of its visits.

A fingerprint that comes back exactly needs no thought. One that differs is of an augmented sample or of another one,
and it takes some dozens of visits to tell which. Each of its numbers is scored by the share of other samples that are
farther from it than the index's own first visit is, less a half. That averages 0 for another sample and up to 0.5 for
the same, so a label that stays is enough, and so is an input that stays somewhat like itself.
"""

import enum
from typing import Any

import numpy as np
import torch

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.batch.fingerprints import PRINT_WIDTH
from lightning_pergrad.samples.index import SampleIndex, as_array, grown
from lightning_pergrad.statistics.step_table import StepTable

#: The samples that are remembered, and those that a visit is compared with.
_LIMIT, _OTHERS = 1 << 20, 64
#: The differing visits that are waited for, and the fewest that are judged.
_BLOCK, _FEWEST = 512, 8
#: After this many exact visits and no other, the data are taken not to be augmented.
_EXACT = 64
#: A score's standard deviation by chance, and the standard errors from chance that are evidence, and that are proof.
_DEVIATION, _EVIDENCE, _PROOF = 12**-0.5, 3.0, 6.0
#: A mean score that shows sameness however few the visits.
_CLEAR = 0.18


class Conclusion(enum.Enum):
    SAME = enum.auto()
    #: More visits are needed.
    OPEN = enum.auto()
    CHANGED = enum.auto()
    #: Each rank has samples of its own under the same indices.
    BY_RANK = enum.auto()


class Revisits:
    """Each sample's first fingerprint and the rank that saw it, and the differing visits still to be judged."""

    def __init__(self) -> None:
        self._index = SampleIndex()
        self._prints, self._ranks = np.empty(0, np.float32), np.empty(0, np.int32)
        self._optimizer: int | None = None
        #: The exact visits before any differed, and the usual score of those that differ, once some were the same.
        self._exact = 0
        self._usual: float | None = None
        #: Whether the dataset has been made anew or written to since visits last showed that it is the same.
        self._is_touched = False
        #: Whether every sample that is known was first seen in this epoch, and this epoch's exact visits.
        self._is_first_epoch, self._exact_in_epoch = True, 0
        #: The fingerprints that are still to be judged, and their scores.
        self._differing: Array = np.empty((0, PRINT_WIDTH), np.float32)
        self._scores: Array = np.empty((0, PRINT_WIDTH))
        #: Whether each came to another rank than the first visit.
        self._crosses: Array = np.empty(0, bool)

    @property
    def is_blind(self) -> bool:
        """Whether augmentation leaves nothing by which to know a sample again."""
        return self._usual == 0

    def begin_epoch(self, is_touched: bool) -> None:
        self._is_first_epoch, self._exact_in_epoch = not len(self._index), 0
        self._is_touched = is_touched and not self._is_first_epoch
        self._forget_differing()

    def first_ranks(self, ids: Array) -> Array:
        """The rank that saw each of these samples first, or 0."""
        slots, ranks = self._index.find(ids), np.zeros(len(ids), int)
        ranks[slots >= 0] = self._ranks[slots[slots >= 0]]
        return ranks

    def add(self, table: StepTable) -> None:
        examples = table.examples
        rows = np.flatnonzero(~np.isnan(examples.prints[:, 0]) & table.is_identified())
        if not len(rows) or self._optimizer not in (None, table.optimizer):  # Another would see the same visits.
            return
        self._optimizer = table.optimizer
        ids, ranks = examples.ids[rows], examples.ranks[rows]
        prints = _normalised(examples.prints[rows], ids)
        slots, is_again = self._remember(ids, prints, ranks)
        prints, ranks, slots = prints[is_again], ranks[is_again], slots[is_again]
        firsts = self._first_prints[slots]
        differing = np.flatnonzero(~np.isclose(prints, firsts, rtol=1e-4, atol=1e-6).all(1))
        self._exact_in_epoch += len(slots) - len(differing)
        if not len(differing):
            self._exact += 0 if len(self._scores) else len(slots)
            return
        differing = differing[:: 1 + len(differing) // (2 * _BLOCK)]
        others = self._first_prints[np.linspace(0, len(self._index) - 1, _OTHERS).astype(int)]
        self._differing = np.concatenate([self._differing, prints[differing]])
        self._scores = np.concatenate([self._scores, _scores(prints[differing], firsts[differing], others)])
        self._crosses = np.concatenate([self._crosses, ranks[differing] != self._ranks[slots[differing]]])

    def conclude(self, now: bool) -> Conclusion:
        """What the visits since the last conclusion show. With `now`, no more are waited for."""
        scores = self._scores
        if not len(scores):
            return Conclusion.SAME
        across, within = scores[self._crosses], scores[~self._crosses]
        if all(_standard_errors(group) > _PROOF for group in (across, within) if len(group)):
            return self._accept()
        if len(scores) < _BLOCK and not now:
            return Conclusion.OPEN
        holds_within = not _is_chance(within) if len(within) else self._exact_in_epoch >= _FEWEST
        if _is_chance(across) and (self._is_first_epoch or (holds_within and not self._is_touched)):
            return Conclusion.BY_RANK
        was_exact = self._usual is None and self._exact >= _EXACT
        if was_exact and self._is_touched and _standard_errors(scores) < _EVIDENCE:
            return Conclusion.CHANGED
        if len(scores) < _FEWEST:
            return Conclusion.SAME
        # Strong augmentation can leave as little of a sample as a change does, so a change needs a second sign.
        usual = 0.5 if was_exact else self._usual or 0
        has_fallen = usual > _CLEAR and usual * np.sqrt(len(scores)) / _DEVIATION > _PROOF
        if _is_chance(scores) and (has_fallen or (self._is_touched and not self.is_blind) or self._have_moved()):
            return Conclusion.CHANGED
        return self._accept()

    def _accept(self) -> Conclusion:
        score = 0.0 if _is_chance(self._scores) else float(self._scores.mean(0).max())
        self._usual = score if self._usual is None else 0.8 * self._usual + 0.2 * score
        self._is_touched = False
        self._forget_differing()
        return Conclusion.SAME

    def _have_moved(self) -> bool:
        """Whether most of the differing fingerprints are exactly those of other indices."""
        whole = np.dtype((np.void, self._differing.itemsize * PRINT_WIDTH))
        return bool(np.isin(self._differing.view(whole), self._first_prints.view(whole)).mean() > 0.5)

    def _forget_differing(self) -> None:
        self._differing, self._scores, self._crosses = self._differing[:0], self._scores[:0], self._crosses[:0]

    @property
    def _first_prints(self) -> Array:
        return self._prints[: len(self._index) * PRINT_WIDTH].reshape(-1, PRINT_WIDTH)

    def _remember(self, ids: Array, prints: Array, ranks: Array) -> tuple[Array, Array]:
        """Keep the first visits among these. Returns their slots, and whether each visit had an earlier one."""
        known = len(self._index)
        slots = self._index.take(ids) if known < _LIMIT else self._index.find(ids)
        is_again = slots >= 0
        if len(self._index) > known:
            unique, places = np.unique(slots, return_index=True)
            firsts = places[unique >= known]
            self._prints = grown(self._prints, len(self._index) * PRINT_WIDTH, 0)
            self._ranks = grown(self._ranks, len(self._index), 0)
            self._first_prints[slots[firsts]], self._ranks[slots[firsts]] = prints[firsts], ranks[firsts]
            is_again[firsts] = False
        return slots, is_again

    def state(self) -> dict[str, Any]:
        ids = self._index.ids
        return {
            "ids": ids.tolist() if self._index.has_text else torch.tensor(ids),
            "prints": torch.tensor(self._first_prints),
            "ranks": torch.tensor(self._ranks[: len(ids)]),
            "exact": self._exact,
            "usual": self._usual,
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Revisits":
        revisits, ids = cls(), state["ids"]
        ids = as_array(ids) if isinstance(ids, list) else ids.numpy(force=True)
        revisits._remember(ids, state["prints"].numpy(force=True), state["ranks"].numpy(force=True))
        revisits._exact, revisits._usual = state["exact"], state["usual"]
        return revisits


def _normalised(prints: Array, ids: Array) -> Array:
    """A field with one value is hashed, so that no checkpoint has it. One that holds the index itself says nothing."""
    prints = np.nan_to_num(prints, posinf=0, neginf=0)
    means, is_single = prints[:, 0::2], prints[:, 1::2] == 0
    hashes = (means.astype(np.float32).view(np.uint32) * np.uint32(2654435761)) >> 20
    if ids.dtype != object:
        hashes[means == ids[:, None]] = 0
    prints[:, 0::2] = np.where(is_single, hashes, means)
    return prints


@np.errstate(over="ignore")
def _scores(prints: Array, firsts: Array, others: Array) -> Array:
    own = np.abs(prints - firsts)[:, None]
    return np.asarray(np.sign(np.abs(prints[:, None] - others) - own).mean(1) / 2)


def _standard_errors(scores: Array) -> float:
    """How far the number that agrees best is above chance."""
    return float(scores.mean(0).max() * np.sqrt(len(scores)) / _DEVIATION)


def _is_chance(scores: Array) -> bool:
    return len(scores) >= _FEWEST and _standard_errors(scores) < _EVIDENCE and scores.mean(0).max() < _CLEAR
