"""Whether batches look like random draws from the data, as the noise scale assumes."""

from typing import Any

import numpy as np

from lightning_pergrad.backward.sketches import INPUTS
from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.statistics.segments import Segments
from lightning_pergrad.statistics.step_table import StepTable

#: What is compared, and the correlation within batches that may be harmless. Padding makes levels a little alike.
#: The last is a sketch of the input, whose columns are pooled.
_TRAITS = (("labels", 0.0), ("lengths", 0.0), ("inputs", 0.25), ("inputs", 0.25), ("inputs", 0.0))
_COLUMNS = len(_TRAITS) - 1 + INPUTS
_NEIGHBOURS = 0.1
#: The least and the most that batch means may scatter, as a multiple of what chance gives.
_LEAST, _MOST = 0.25, 2.0
#: A finding must be this many standard errors from chance, since it is looked for at every step.
_SURE = 5.0
#: The steps that are remembered. To save time, the order is looked at in only one in five once there have been enough.
_MEMORY, _ENOUGH, _THEN_EVERY = 1024, 512, 5


class DrawTest:
    """Looks for batches that are too alike inside or too alike to each other, and for examples that come in order.

    Gradients change as training goes on, so batches are compared by traits that do not depend on the weights.
    """

    def __init__(self) -> None:
        self._steps = 0
        #: For each column, decaying sums over steps of 1, n, n·mean, n·mean² and the variance.
        self._traits: Array = np.zeros((5, _COLUMNS))
        #: Decaying sums of the number of neighbours, of their products, and of those with the step before.
        self._order: Array = np.zeros(3)
        self._last: Array = np.empty(0)

    def add(self, table: StepTable, chosen: Array) -> None:
        """Take in the `chosen` steps of the table."""
        chosen = np.flatnonzero(chosen)
        is_first = _firsts_of_items(table)
        if len(chosen):
            self._add_traits(table, chosen, is_first)
        for step in chosen.tolist():
            self._steps += 1
            stride = _THEN_EVERY if self._steps > _ENOUGH else 1
            if self._steps % stride == 0:
                rows = slice(table.steps.starts[step], table.steps.starts[step] + table.noise.together[step])
                self._add_order(table.examples.norms[rows][is_first[rows]], stride)

    def _add_traits(self, table: StepTable, chosen: Array, is_first: Array) -> None:
        examples, steps = table.examples, table.steps
        are_tokens = steps.spread([facts.classes > 0 for facts in table.facts])
        lengths = np.where(are_tokens, examples.targets, np.nan)
        scalars = np.column_stack([examples.labels, lengths, np.log(examples.levels), examples.roughness])
        sketches = examples.input_sketches
        if not is_first.all():
            scalars, sketches, steps = scalars[is_first], sketches[is_first], Segments(steps.sum(is_first.astype(int)))
        moments = zip(_moments(scalars, steps), _moments(sketches, steps), strict=True)
        means, variances = (np.hstack(each)[chosen] for each in moments)
        sizes = np.broadcast_to(steps.sizes[chosen, None], means.shape)
        sums = np.stack([np.ones_like(means), sizes, sizes * means, sizes * means**2, variances])
        # Not every step has every trait, and a trait's past fades only as it is seen again.
        is_known, decay = np.isfinite(variances), 1 - 1 / _MEMORY
        later = is_known.sum(0) - is_known.cumsum(0)
        self._traits = self._traits * decay ** is_known.sum(0) + np.where(is_known, sums * decay**later, 0).sum(1)

    def _add_order(self, norms: Array, stride: int) -> None:
        scores = np.sqrt(norms)
        scores -= scores.sum() / len(scores)
        scores /= np.sqrt(scores @ scores / len(scores))
        if len(scores) >= 4 and np.isfinite(scores[0]):
            echo = scores @ self._last if len(self._last) == len(scores) else 0
            # Centring makes the products of neighbours add up to −1 by chance.
            news = np.array([len(scores) - 1, scores[1:] @ scores[:-1] + 1, echo])
            self._order, self._last = (1 - stride / _MEMORY) * self._order + news, scores

    @np.errstate(all="ignore")
    def finding(self, coupled: bool) -> Reason | None:
        """If whole micro-batches are compared, as for `coupled` examples, it does no harm that each is balanced."""
        steps, examples, totals, squares, variances = self._traits
        # One-way analysis of variance, with Paulson's normal approximation to its F. The floor is for rounding errors.
        columns = np.maximum(squares - totals**2 / examples, 0) / (steps - 1), variances / steps, squares / examples
        between, within, magnitude = np.add.reduceat(columns, np.arange(len(_TRAITS)), 1)
        steps, examples, floor = steps[: len(_TRAITS)], examples[: len(_TRAITS)], 1e-10 * (1 + magnitude)
        ratio, size = (between + floor) / (within + floor), examples / steps
        above, below, root = 2 / 9 / (steps - 1), 2 / 9 / (examples - steps), np.cbrt(ratio)
        score = np.where(steps > 2.5, ((1 - below) * root - (1 - above)) / np.sqrt(above + below * root**2), 0)
        correlation = (ratio - 1) / (ratio - 1 + size)
        for index, (name, harmless) in enumerate(_TRAITS):
            # A loss that counts padding gives all the examples of a batch one length, however they were drawn.
            is_alike = ratio[index] > _MOST and correlation[index] > harmless and (name != "lengths" or within[index])
            if score[index] > _SURE and is_alike:
                return Reason(Cause.NOT_RANDOM, f"the examples of a batch have similar {name}")
            if score[index] < -_SURE and ratio[index] < _LEAST and not coupled:
                return Reason(Cause.NOT_RANDOM, f"every batch has the same mix of {name}")
        # A batch that was drawn at random and then sorted has similar neighbours too, but it echoes the one before.
        pairs, products, echoes = self._order
        if products - 2 * max(echoes, 0) > max(_NEIGHBOURS * pairs, _SURE * np.sqrt(pairs)):
            return Reason(Cause.NOT_RANDOM, "examples that follow each other have similar gradient norms")
        return None

    def state(self) -> list[Any]:
        return [self._steps, self._traits.tolist(), self._order.tolist(), self._last.tolist()]

    def load(self, state: list[Any]) -> None:
        self._steps, (self._traits, self._order, self._last) = state[0], map(np.array, state[1:])


def _firsts_of_items(table: StepTable) -> Array:
    """For each example, whether it stands for its item. The crops of one scan are alike however scans are drawn."""
    steps, ids = table.steps, table.examples.ids
    is_first = steps.spread([not (facts.shares_items and facts.has_ids) for facts in table.facts])
    for rows in steps.slices if not is_first.all() else ():
        is_first[rows.start + np.unique(ids[rows], return_index=True)[1]] = True
    return is_first


def _moments(values: Array, steps: Segments) -> tuple[Array, Array]:
    """Each step's mean and variance of each column."""
    means = steps.sum(values) / steps.sizes[:, None]
    deviations = values - steps.spread(means.astype(values.dtype))
    return means, steps.sum(np.square(deviations, out=deviations)) / (steps.sizes[:, None] - 1)
