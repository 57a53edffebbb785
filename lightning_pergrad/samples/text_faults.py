"""The causes that only texts and preferences can have. Like `causes`, this does not import torch."""

import numpy as np

from lightning_pergrad.base.aliases import Array

#: An answer is cut off if its closing's loss is this many times what nine in ten stay under, within these limits.
_ABRUPT, _ABRUPT_LIMITS = 4.0, (7.0, 10.0)
#: A text repeats itself from this share of its pairs of tokens on, if that is this far above nine in ten others.
_REPEATS, _MORE_REPEATS = 0.45, 0.25
#: A text is unlike the rest if it is this many deviations above the median, and half way to having only rare words.
#: If a language model also finds it hard, this part of that is enough.
_STRANGE, _IF_HARD = 2.3, 0.8
#: A word counts as no rarer than in one row of this many.
RAREST = 200
#: No pair is called swapped if the model firmly disputes more than this share. Weaker preferences count for as long as
#: it disputes at most this many times the share of the firm ones.
_MOST_SWAPPED, _EXCESS = 0.15, 1.5


class TextJudge:
    """Takes its cut-offs from the reference samples' `TextTraits`, `[n, 4]`, and their relative `preferences`."""

    def __init__(self, traits: Array, preferences: Array) -> None:
        lengths, surprises, repeats, strangeness = traits.T
        # Answers of a word or two, as in a choice among classes, may be all closing.
        self._has_answers = bool(quantile(lengths, 0.5) >= 4)
        self._abrupt = np.clip(_ABRUPT * quantile(surprises, 0.9), *_ABRUPT_LIMITS)
        self._repeats = np.maximum(_REPEATS, quantile(repeats, 0.9) + _MORE_REPEATS)
        low, median, high = quantile(strangeness, [0.25, 0.5, 0.75])
        self._usual = median
        self._strange = np.max([_STRANGE * (high - low) / 1.35, (np.log(RAREST) - median) / 2, 0.3])
        self._swapped = _swapped_below(preferences[np.isfinite(preferences)])

    def __call__(self, traits: Array, preferences: Array, has_high_loss: Array) -> dict[str, Array]:
        """Which samples have each cause, in the order in which those are tried."""
        lengths, surprises, repeats, strangeness = traits.T
        return {
            "empty": (lengths == 0) & self._has_answers,
            "repetition": repeats > self._repeats,
            "unlike": strangeness - self._usual > self._strange * np.where(has_high_loss & (lengths > 0), _IF_HARD, 1),
            "cut_off": (surprises > self._abrupt) & self._has_answers,
            "swapped": preferences <= self._swapped,
        }


def _swapped_below(preferences: Array) -> float:
    """Swapped pairs are a mirror image of the others, so the firmest preferences tell how many to expect anywhere."""
    sizes = np.abs(preferences)
    firm = preferences[sizes >= np.quantile(sizes, 0.6)] if len(sizes) >= 32 else np.empty(0)
    # Two more allow for the few that may happen not to be among the firmest.
    if not len(firm) or (share := (np.sum(firm < 0) + 2) / len(firm)) > _MOST_SWAPPED:
        return -np.inf
    ordered = preferences[np.argsort(-sizes)]
    return float(-abs(ordered[np.cumsum(_EXCESS * share - (ordered < 0)).argmax()]))


def quantile(values: Array, shares: float | list[float]) -> Array:
    """Of the finite values, or NaN."""
    values = values[np.isfinite(values)]
    return np.asarray(np.quantile(values if len(values) else [np.nan], shares))
