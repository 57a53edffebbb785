"""From what a sample's visits showed to its score and its cause. The dashboard imports this: no torch here."""

from dataclasses import dataclass

import numpy as np

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.samples.disputes import Disputes
from lightning_pergrad.samples.text_faults import TextJudge, quantile

MEANINGS = {
    "label": "The model keeps predicting something other than its label or target.",
    "input": "Its input is not finite, or its level or texture is far from the others'.",
    "rare": "The model sees it as unlike the rest, yet fits it: a small subgroup, a shortcut or a backdoor.",
    "duplicate": "Another sample's input is nearly the same.",
    "empty": "It has no targets, or its answer is empty.",
    "cut_off": "Its answer stops at the limit on length, or where the model expects it to go on.",
    "repetition": "Its text says the same words over and over.",
    "unlike": "Its words are rare in the other rows, as those of another language or of gibberish are.",
    "swapped": "The model agrees with most pairs, but firmly prefers this one's rejected side.",
    "hard": "Its loss or gradient is far above that of others like it, and nothing else is known against it.",
}
BASES = {
    "loss": "The score is based on each sample's loss.",
    "gradient_norm": "The samples' losses could not be read, so the score is based on their gradients' norms.",
    "mixed": "Some samples' losses could not be read, and their scores are based on their gradients' norms.",
}
#: A cause's code is its place here.
CAUSES = ("", *MEANINGS)
_OF_TEXTS = [CAUSES.index(cause) for cause in ("cut_off", "repetition", "unlike")]
#: What a gradient that is not finite counts as, in multiples of the usual error, and the greatest oddness.
SPOILED = 1000.0

#: A class with fewer members is compared with all samples.
_FEW = 30
#: An input is a cause at this oddness, and at this if its loss brings the evidence against it up to this.
_ODD, _SUSPECT, _ENOUGH = 6.0, 4.0, 7.0
#: Where more than this share of the inputs are not finite and spoil no gradient, those are values that may be missing.
_GAPS = 0.02
#: Lifting a share of the samples past the others can cost any kind of fault at most that share in AUROC.
_LIFTED = 0.004
#: They join the top percent of the losses, and from this much evidence on they go beyond it.
_GROSS = 12.0
#: A rare sample has at least this rarity. In logarithms it is this many times as far above the median as the 90th
#: percentile is, so a set whose rarities have a long tail by nature is held to that.
_RARE, _RARE_REACH = 3.0, 2.4
#: The share of the samples that a smooth tail of losses may put past the fence for a wrong target.
_BY_CHANCE = 0.002
#: The samples of a cause rank within this multiple of their share, from the top tenth down to the top 40%.
_ROOM, _HIGHEST_FLOOR, _LOWEST_FLOOR = 5, 0.9, 0.6


@dataclass(frozen=True)
class Means:
    """Some samples, averaged over their visits. What is unknown is NaN, or -1 for a class."""

    #: The loss, or in its place the gradient's norm, as a multiple of the usual one at the time.
    errors: Array
    is_empty: Array
    flags: Array
    #: The input's level, roughness and cross roughness, `[n, 3]`, and its `TextTraits`, `[n, 4]`.
    inputs: Array
    texts: Array
    #: How much the model prefers a pair's chosen side, over the usual size of that at the time.
    preferences: Array
    rarity: Array
    labels: Array
    label_probs: Array
    #: The other class that the model has favoured most.
    rivals: Array
    rival_probs: Array


@dataclass(frozen=True)
class Verdicts:
    scores: Array
    #: Places in `CAUSES`.
    codes: Array
    oddness: Array


class _Classes:
    """Statistics of the reference samples in groups: one for each class that is large enough, and a last of all."""

    def __init__(self, labels: Array, least: int) -> None:
        classes, counts = np.unique(labels[labels >= 0], return_counts=True)
        self._classes = np.append(classes[counts >= least], np.iinfo(np.int32).max)
        self.count = len(self._classes)
        own = self.of(labels)
        members = np.flatnonzero(own < self.count - 1)
        #: Each membership of a sample in a group.
        self.rows = np.append(members, np.arange(len(labels)))
        self.groups = np.append(own[members], np.full(len(labels), self.count - 1))

    def of(self, labels: Array) -> Array:
        places = np.searchsorted(self._classes, labels)
        return np.where(self._classes[places] == labels, places, self.count - 1)

    def quantiles(self, values: Array, *shares: float) -> Array:
        """`[len(shares), groups]`, of the finite values."""
        order = np.argsort(values := values[self.rows])
        order = order[np.isfinite(values[order])]
        values = np.append(values[order[np.argsort(self.groups[order].astype(np.uint16), kind="stable")]], np.nan)
        counts = np.bincount(self.groups[order], minlength=self.count)
        places = counts.cumsum() - counts + np.outer(shares, counts - 1).round().astype(int)
        return np.asarray(values[np.where(counts, places, -1)])

    def means(self, values: Array, counted: Array) -> Array:
        """`values` and `counted` have an entry for each membership."""
        groups = self.groups[counted]
        return np.asarray(np.bincount(groups, values[counted], self.count) / np.bincount(groups, None, self.count))


class _UsualInputs:
    def __init__(self, inputs: Array, classes: _Classes) -> None:
        self._spread = np.array([quantile(column, [0.1, 0.5, 0.9]) for column in inputs[:, :2].T]).T
        self._columns = np.isfinite(inputs).any(0)
        logs, groups = self._logs(inputs), classes.groups
        width = logs.shape[1]
        low, self._centres, high = np.reshape(
            [classes.quantiles(column, 0.1, 0.5, 0.9) for column in logs.T], (width, 3, classes.count)
        ).transpose(1, 2, 0)
        logs = np.nan_to_num(logs[classes.rows] - self._centres[groups])
        # Differences of a few percent mean nothing, however alike the others are.
        floor = 0.05**2
        inside = np.square(logs / np.sqrt(np.nan_to_num((high - low) / 2.56) ** 2 + floor)[groups]).sum(1) < 16
        products = [classes.means(logs[:, i] * logs[:, j], inside) for i in range(width) for j in range(width)]
        covariances = np.nan_to_num(np.reshape(products, (width, width, classes.count)).T)
        self._precisions = np.linalg.inv(covariances + floor * np.eye(width))

    def _logs(self, inputs: Array) -> Array:
        return np.asarray(np.log(inputs[:, self._columns].clip(1e-12, 1e12)))

    def alone(self, inputs: Array) -> Array:
        """Robust z-scores of the level and the roughness. Each side has its own deviation, as inputs are skewed."""
        (low, median, high), values = self._spread, inputs[:, :2]
        deviations = np.maximum(np.where(values > median, high - median, median - low) / 1.28, 0.01 * np.abs(median))
        return np.asarray(np.fmax(np.abs(values - median) / deviations, 0))

    def together(self, inputs: Array, groups: Array) -> Array:
        """The Mahalanobis distance of all descriptions, as logarithms, from those of a group."""
        logs = np.nan_to_num(self._logs(inputs) - self._centres[groups])
        return np.asarray(np.sqrt(np.einsum("ni,nij,nj->n", logs, self._precisions[groups], logs)))


class Judge:
    """Takes its cut-offs from a `reference` of samples, and applies them to any.

    Args:
        supervised: Whether the loss compares with a target that could be wrong while the input is right.
    """

    @np.errstate(all="ignore")
    def __init__(self, reference: Means, supervised: bool) -> None:
        self._supervised = supervised and np.isnan(reference.preferences).all()  # A pair has no label.
        self._classes = _Classes(reference.labels, _FEW)
        self._inputs = _UsualInputs(reference.inputs, self._classes)
        self._has_gaps = np.isinf(reference.inputs[:, 0]).sum() > max(_FEW / 3, _GAPS * len(reference.inputs))
        self._texts = TextJudge(reference.texts, reference.preferences)
        errors = np.where(reference.is_empty, np.nan, reference.errors)
        self._sorted = np.sort(errors[~reference.is_empty])
        # On the scale of their square roots, most losses have a tail like a normal one's.
        low, high = self._classes.quantiles(np.sqrt(errors.clip(0)), 0.25, 0.75)
        ranges, groups = np.maximum(high - low, 0.05 * high), self._classes.of(reference.labels)
        reach = _reach_of_tail((np.sqrt(errors.clip(0)) - high[groups]) / ranges[groups])
        self._fences = np.square(high + np.outer([2, 3, reach, 1], ranges))
        median, upper = quantile(reference.rarity, [0.5, 0.9])
        rare = np.fmax(_RARE, median * (upper / median) ** _RARE_REACH)
        # A small class is rare as a whole, which is nothing against its members.
        self._rare = np.fmax(rare, 2 * self._classes.quantiles(reference.rarity, 0.5)[0])
        self._all_classes = every = _Classes(reference.labels, 1)
        self._sureness = every.means(probs := reference.label_probs[every.rows], np.isfinite(probs))
        self._least_sureness = every.quantiles(reference.label_probs, 0.15)[0]
        columns = reference.labels, reference.label_probs, reference.rival_probs, self._odds_against_label(reference)
        self._least_odds = Disputes(*(column[np.isfinite(reference.label_probs)] for column in columns)).least_odds()

        # Outliers are flagged against the whole run. In a group that has many, a flag says nothing of a sample.
        self._counts_flags = np.count_nonzero(reference.flags) <= max(_FEW / 3, 0.1 * len(errors))
        self._lift = np.fmax(quantile(errors, 0.99), 1)
        oddness, is_noisy = self._oddness(reference)
        ranks = self._ranks(reference)
        # Classifiers memorise noise, so less is asked of their losses.
        least = 0.5 if (reference.labels >= 0).any() else 0.7
        self._noise_is_hard = bool(is_noisy.sum() >= 4 and np.quantile(ranks[is_noisy], 0.25) > least)
        evidence, is_noise = self._evidence(reference, oddness), is_noisy & self._noise_is_hard
        others = evidence[~is_noise]
        self._enough = np.append(-np.sort(-others), 0)[min(int(_LIFTED * len(errors)), len(others))]
        codes = self._codes(reference, oddness, evidence, is_noise, np.zeros(len(errors), bool))
        shares = np.bincount(codes, minlength=len(CAUSES)) / max(len(codes), 1)
        shares[CAUSES.index("duplicate")] = 0.05  # Copies are sought later, and say nothing of either sample.
        self._floors = quantile(errors, np.clip(1 - _ROOM * shares, _LOWEST_FLOOR, _HIGHEST_FLOOR).tolist())

    @np.errstate(all="ignore")
    def __call__(self, samples: Means, has_copy: Array) -> Verdicts:
        errors, (oddness, is_noisy) = samples.errors, self._oddness(samples)
        evidence, is_noise = self._evidence(samples, oddness), is_noisy & self._noise_is_hard
        codes = self._codes(samples, oddness, evidence, is_noise, has_copy)
        is_lifted = [is_noise | np.isin(codes, _OF_TEXTS), evidence > self._enough]
        lifts = np.select(is_lifted, [1, np.maximum(1, evidence / _GROSS)]) * self._lift
        scores = np.where(lifts, np.hypot(errors.clip(0), lifts), errors)
        # Those that are raised to a floor keep their order.
        floors = self._floors[codes] + 1e-3 * (1 + self._ranks(samples))
        return Verdicts(np.where(codes > 0, np.fmax(scores, floors), scores), codes, oddness)

    def _codes(self, samples: Means, oddness: Array, evidence: Array, is_noise: Array, has_copy: Array) -> Array:
        groups = self._classes.of(samples.labels)
        is_high, _, is_far, is_raised = samples.errors > self._fences[:, groups]
        is_voted, is_outvoted = np.isfinite(samples.label_probs), samples.rival_probs > samples.label_probs
        is_mislabelled = self._odds_against_label(samples) > self._least_odds
        of_texts = self._texts(samples.texts, samples.preferences, is_raised)
        found = {
            **of_texts,
            "empty": samples.is_empty | of_texts["empty"],
            "input": (oddness > _ODD) | (oddness > _SUSPECT) & (evidence > _ENOUGH) | is_noise,
            "label": np.where(is_voted, is_mislabelled, is_far & self._supervised),
            "duplicate": has_copy,
            "hard": is_high & (is_outvoted | ~is_voted) | (samples.flags > 0) & (evidence > 0),
            "rare": samples.rarity > self._rare[groups],
        }
        return np.select(list(found.values()), list(map(CAUSES.index, found))).astype(np.int8)

    def _odds_against_label(self, samples: Means) -> Array:
        """The rival's probability over the label's, or zero if the model does not dispute the label.

        Each probability is held against those of its class's own members, as a small class's are all low.
        """
        own, rival = samples.label_probs, samples.rival_probs
        own_class, rival_class = self._all_classes.of(samples.labels), self._all_classes.of(samples.rivals)
        as_own, as_rival = own / self._sureness[own_class], rival / self._sureness[rival_class]
        passes_for_rival = (rival >= self._least_sureness[rival_class]) & (as_own < 0.6)
        is_clear = (rival > 4.5 * own) & (passes_for_rival | (as_rival > 7 * as_own))
        is_far = samples.errors > self._fences[1, self._classes.of(samples.labels)]
        is_disputed = (as_rival > 0.5) & (is_clear | (is_far & (rival > 2 * own)))
        return np.where(is_disputed, rival / np.maximum(own, 1e-9), 0)

    def _oddness(self, samples: Means) -> tuple[Array, Array]:
        """How odd each input is, and whether it is so for being far rougher than the rest."""
        inputs, classes = samples.inputs, self._classes
        # An input under a wrong label is odd for that class, but not for the one that the model favours.
        favoured = np.where(samples.rival_probs > samples.label_probs, samples.rivals, samples.labels)
        together = np.minimum(*(self._inputs.together(inputs, classes.of(x)) for x in (samples.labels, favoured)))
        alone = self._inputs.alone(inputs)
        oddness = np.where(np.isinf(inputs[:, 0]), SPOILED, np.maximum(alone.max(1), together))
        oddness[np.isinf(inputs[:, 0]) & (samples.flags == 0) & self._has_gaps] = 0
        return np.minimum(oddness, SPOILED), (alone[:, 1] > _SUSPECT) & (inputs[:, 1] > 1.5) & ~samples.is_empty

    def _ranks(self, samples: Means) -> Array:
        return np.asarray(np.searchsorted(self._sorted, samples.errors) / (len(self._sorted) + 1))

    def _evidence(self, samples: Means, oddness: Array) -> Array:
        """What speaks against a sample whose input or gradient stands out, with its loss. Zero for any other."""
        evidence = oddness + _SUSPECT * (samples.flags > 0) * self._counts_flags
        total = evidence - np.log1p(-self._ranks(samples))
        return np.where((evidence >= _SUSPECT) & (total > _ODD) & ~samples.is_empty, total, 0)


def with_ordinary_blank(causes: Array, errors: Array, oddness: Array) -> Array:
    """Format 1 gave every sample a cause. It is kept only where today's cut-offs bear it out."""
    low, high = quantile(np.sqrt(errors.clip(0)), [0.25, 0.75])
    holds = np.where(causes == "input", oddness > _ODD, errors > max(1, (high + 3 * (high - low)) ** 2))
    return np.where(holds, causes, "")


def _reach_of_tail(excesses: Array) -> float:
    """How many interquartile ranges past the upper quartile an ordinary loss may be: three, or more in a long tail.

    The tail is taken to thin out as it does from the second range to the third. Wrong targets lie further out.
    """
    second, third = np.histogram(excesses[np.isfinite(excesses)], [1, 2, 3])[0]
    if third < 5:
        return 3.0
    decay = min(third / (second + 1), 0.6)
    beyond = third / len(excesses) * decay / (1 - decay)
    return float(3 + max(0, np.log(_BY_CHANCE / beyond) / np.log(decay)))
