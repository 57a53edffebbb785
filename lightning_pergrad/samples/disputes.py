"""How many of the labels that a model disputes are wrong. It also disputes right ones, wherever classes overlap."""

from typing import NamedTuple

import numpy as np

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.samples.text_faults import quantile

#: The clearest share of the labels may always be named. Below this many labels, nothing is known of the model.
_CLEAREST, _FEW = 0.008, 30
#: A good model disputes up to the first share of right labels. Until the second, a label needs these odds against it.
_DISPUTED, _CLEAR_ODDS = (0.025, 0.05), 13.0
#: The two signs of wrong labels, each from what overlap alone gives to what is beyond doubt.
_PERSISTENT, _DECIDED = (0, 0.07), (0.42, 0.48)


class Disputes(NamedTuple):
    """The samples that a classifier has voted on."""

    labels: Array
    label_probs: Array
    rival_probs: Array
    #: The odds against each label, or zero if it is not disputed.
    odds: Array

    def least_odds(self) -> float:
        """A label is named if the odds against it are above these."""
        if len(self.odds) * _CLEAREST <= 1:  # Too few for a share of them to mean much.
            return 0 if len(self.odds) < _FEW or self._has_learnt() else np.inf
        disputed = float(np.mean(self.odds > 0))
        unexplained = disputed * self._beyond_overlap() if disputed and self._has_learnt() else 0
        of_all, of_clearest = quantile(self.odds, [max(0, 1 - _CLEAREST - unexplained), 1 - _CLEAREST])
        return float(np.clip(np.interp(disputed, _DISPUTED, [_CLEAR_ODDS, 0]), of_all, of_clearest))

    def _has_learnt(self) -> bool:
        """Whether the model can judge labels: it gets most of them right, and clearly more than guessing would."""
        count = len(self.labels)
        by_guessing = count - np.square(np.unique(self.labels, return_counts=True)[1]).sum() / count
        return bool(np.count_nonzero(self.rival_probs > self.label_probs) <= min(count / 2, 0.8 * by_guessing))

    def _beyond_overlap(self) -> float:
        """From 0, if overlapping classes would give the model's errors, to 1, if they would not.

        Among its surest tenth, overlap leaves a tenth of the error rate, or more if it is in doubt even there, while
        wrong labels are as common as anywhere. A model that has begun to learn them by heart is sure of none, but they
        still show as errors that are decided, where those of overlap are mostly near misses.
        """
        is_error, sureness = self.rival_probs > self.label_probs, np.maximum(self.label_probs, self.rival_probs)
        is_surest = sureness >= quantile(sureness, 0.9)
        doubt = 1 / sureness[is_surest].mean() - 1
        persistent = is_error[is_surest].mean() / is_error.mean() - max(0.1, 1.2 * doubt)
        decided = np.mean(self.odds > 0) / is_error.mean()
        return float(max(np.interp(persistent, _PERSISTENT, [0, 1]), np.interp(decided, _DECIDED, [0, 1])))
