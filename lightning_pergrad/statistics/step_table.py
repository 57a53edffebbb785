"""The table of steps: the statistics of some steps of one optimizer, over all their micro-batches and ranks.

Everything that is tracked, logged or shown is read from this table. It is built for many steps at once, so a statistic
costs a few NumPy calls for each logging interval, and none for each step.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_pergrad.base.aliases import Array, SampleId
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.engine.parameters import layer_of
from lightning_pergrad.statistics import moments, scatter
from lightning_pergrad.statistics.coverage import Coverage, Layers
from lightning_pergrad.statistics.entries import StepEntry
from lightning_pergrad.statistics.example_losses import losses_of, predictions_of, tolerance
from lightning_pergrad.statistics.example_texts import Text
from lightning_pergrad.statistics.group_names import GroupName
from lightning_pergrad.statistics.group_rows import GroupRow
from lightning_pergrad.statistics.lags import joined_trail
from lightning_pergrad.statistics.segments import Segments
from lightning_pergrad.statistics.step_rows import VECTORS, LayerSums, RawColumns, StepRow, coarsest, joined_ids

_WRONG_SUM = Reason(Cause.LOSS_UNREAD, "the examples' terms do not add up to it")
_DESCRIPTIONS = ("is_described", "levels", "roughness", "cross_roughness", "input_keys", "given")


class JoinedStep(NamedTuple):
    """The rows that the ranks have for one optimizer step."""

    step: int
    optimizer: int
    layers: Layers
    rows: list[StepRow]
    #: Why `.grad` may not be the mean of these examples' gradients.
    doubt: Reason | None
    #: This rank's entry if it has one, and the place of its first example.
    own: StepEntry | None
    start: int
    #: The rank of each row.
    ranks: tuple[int, ...] = (0,)

    def ids(self) -> Array | None:
        return joined_ids([row.ids for row in self.rows if row.size])

    def coverage(self) -> Coverage:
        uncovered = {name: why for row in self.rows for name, why in row.uncovered.items()}
        slow = {name: operations for row in self.rows for name, operations in row.slow.items()}
        coupled = frozenset().union(*[row.coupled for row in self.rows])
        return self.layers.coverage(max([row.elements for row in self.rows]), uncovered, slow, coupled)

    def mixing(self, coverage: Coverage) -> Reason | None:
        shares_items = any(row.shares_items for row in self.rows)
        return scatter.mixing(coverage.coupled, shares_items, self.layers.are_synced, len(self.rows))


class StepFacts(NamedTuple):
    """What is no number about a step."""

    step: int
    coverage: Coverage
    #: Why the variance and the losses are NaN, where that is something for the user to know.
    no_variance: Reason | None = None
    no_losses: Reason | None = None
    has_ids: bool = True
    #: If the targets are tokens, the number of classes that they are among.
    classes: int = 0
    #: Whether the targets come from a part of the batch that the model does not read.
    is_supervised: bool = False
    #: The number of micro-batches on one rank.
    accumulation: int = 1
    #: One for each rank.
    groups: tuple[GroupRow, ...] = ()
    #: Whether several examples came from one item of the loader.
    shares_items: bool = False
    own: StepEntry | None = None
    start: int = 0


@dataclass(frozen=True)
class ExampleColumns:
    """The examples to which training gave a weight, step by step. What is unknown is NaN."""

    #: Its place in its step, and its sample if the step `has_ids`.
    positions: Array
    ids: Array
    #: The rank that had it, and the fingerprint of the loader's item.
    ranks: Array
    prints: Array
    #: Its place among the table's `group_names`, or -1.
    groups: Array
    norms: Array
    weights: Array
    #: Its loss in the units of its norm, the same for each counted target, and their number.
    terms: Array
    losses: Array
    targets: Array
    #: See `Predictions`.
    labels: Array
    label_probs: Array
    rivals: Array
    rival_probs: Array
    #: Under a preference loss, the log of the odds that the model gives to the chosen side.
    preferences: Array
    #: See `samples.inputs`.
    is_described: Array
    levels: Array
    roughness: Array
    cross_roughness: Array
    input_keys: Array
    given: Array
    input_sketches: Array
    view_sketches: Array
    #: A `Text`, or `None`.
    texts: Array
    #: A sketch of the last layer's input.
    features: Array


@dataclass(frozen=True)
class StepTable:
    """Arrays have a row for each step. Unknown values are NaN."""

    optimizer: int
    layers: Layers
    facts: list[StepFacts]
    #: Which of the `examples` each step has.
    steps: Segments
    examples: ExampleColumns
    #: Whether any parameter was measured, and whether a loss scale overflowed, which is no example's fault.
    is_measured: Array
    overflows: Array
    #: The norm of the loss's gradient.
    grad_norms: Array
    #: For the whole model, and then for each layer.
    variances: Array
    #: For each layer: the examples' mean squared norm, and whether it got a gradient.
    sq_norms: Array
    trained: Array
    noise: scatter.NoiseSamples
    #: All that the run has had, once its `GroupBook` has seen the table.
    group_names: tuple[GroupName, ...] = ()

    def facts_of(self, example: int) -> StepFacts:
        return self.facts[self.steps.containing(example)]

    def sample_of(self, example: int) -> SampleId | None:
        return self.examples.ids.item(example) if self.facts_of(example).has_ids else None

    def is_identified(self) -> Array:
        """For each example, whether its sample is known."""
        return self.steps.spread([facts.has_ids for facts in self.facts])


@np.errstate(all="ignore")
def build_table(joined: Sequence[JoinedStep]) -> StepTable:
    """The steps are of one optimizer and the same layers, and each has examples of some weight."""
    layers, rows = joined[0].layers, [row for step in joined for row in step.rows]
    ranks = Segments([len(step.rows) for step in joined])
    of_batches = Segments([size for row in rows for size in row.sizes])
    batches = Segments(ranks.sum(np.array([len(row.sizes) for row in rows])))
    steps = Segments(batches.sum(of_batches.sizes))
    raw, sums = _stacked(rows, ranks)
    dtypes = [coarsest({row.dtype for row in step.rows}) for step in joined]

    scales = steps.sum(raw.scale)
    norms, weights = np.sqrt(raw.sq_share) / raw.scale, raw.scale / steps.spread(scales)
    losses = losses_of(raw, of_batches, steps.spread([tolerance(dtype) for dtype in dtypes]))
    no_losses = [
        next((row.no_losses for row in step.rows if row.no_losses), None if adds_up else _WRONG_SUM)
        for step, adds_up in zip(joined, steps.all(losses.adds_up), strict=True)
    ]
    has_losses = steps.spread([why is None for why in no_losses])
    terms, per_target = np.where(has_losses, [losses.terms, losses.per_target], np.nan)
    is_step_mean = ranks.all(np.array([row.reductions <= {"step_mean"} for row in rows]))
    coverages = _coverages(joined, is_step_mean & _is_mean_over_targets(steps, terms, per_target, raw.targets))
    is_measured = np.array([coverage.measured > 0 for coverage in coverages])

    # `.grad` is the mean over ranks of their sums of shares.
    of_mean = (sums.whole[ranks.starts] + ranks.sum(sums.shard)) * (ranks.sizes / scales)[:, None] ** 2
    sq_norms = ranks.sum(sums.moment)[:, :-1] / scales[:, None]
    resolutions = np.array([moments.resolution(dtype) for dtype in dtypes])
    spread = moments.spread(sq_norms, of_mean[:, :-1], steps.sum(weights**2)[:, None], resolutions[:, None])
    variances, signals, errors = (np.column_stack([each.sum(1), each]) for each in spread)
    is_defined = np.isfinite(variances[:, 0]) & (steps.sizes > 1) & is_measured
    no_variance = _why_no_variance(joined, ranks, sums, is_defined & (variances[:, 0] < errors[:, 0]))
    _blank_uncovered(sq_norms, coverages, layers)
    is_known = (variances >= errors) & (is_defined & np.array([why is None for why in no_variance]))[:, None]
    is_known[:, 1:] &= ~np.isnan(sq_norms)
    variances, signals = np.where(is_known, [variances, signals], np.nan)

    own_sq_norms = ranks.sum(sums.of_batches)[:, :-1] / scales[:, None] ** 2
    pieces = scatter.Pieces(
        examples=of_batches,
        batches=batches,
        weights=weights,
        targets=np.where(steps.spread(is_step_mean), raw.targets, np.nan),
        imbalances=np.array([imbalance for row in rows for imbalance in row.imbalances]),
        sq_norms=np.column_stack([own_sq_norms.sum(1), own_sq_norms]),
    )
    is_coupled = ranks.any(np.array([bool(row.coupled) or row.shares_items for row in rows]))
    mixed = [step.mixing(coverage) for step, coverage in zip(joined, coverages, strict=True)]
    noise = scatter.noise_samples(pieces, variances, signals, is_coupled, mixed, no_variance)
    trails = [joined_trail([row.trail for row in step.rows]) for step in joined]

    ids = [step.ids() for step in joined]
    examples = ExampleColumns(
        positions=raw.position.astype(int),
        ids=_counted_ids(joined, ids, steps, raw.position),
        ranks=np.repeat([rank for step in joined for rank in step.ranks], [sum(row.sizes) for row in rows]),
        groups=np.full(len(norms), -1),
        norms=norms,
        weights=weights,
        terms=terms,
        losses=per_target,
        targets=raw.targets,
        **predictions_of(raw)._asdict(),
        preferences=np.where((raw.is_preference > 0) & (raw.targets == 1), -np.log(np.expm1(per_target)), np.nan),
        texts=_texts([each for row in rows for each in row.texts], of_batches),
        **{name: getattr(raw, name) for name in _DESCRIPTIONS},
        **{name: _vectors(name, [each for row in rows for each in row.vectors], of_batches) for name in VECTORS},
    )
    is_spoiled = ~(steps.all(np.isfinite(norms)) & np.isfinite(of_mean[:, :-1]).all(1))
    return StepTable(
        optimizer=joined[0].optimizer,
        layers=layers,
        facts=list(map(_facts, joined, coverages, no_variance, no_losses, ids)),
        steps=steps,
        examples=examples,
        is_measured=is_measured,
        overflows=is_spoiled & steps.all(raw.may_overflow > 0),
        grad_norms=_grad_norms(joined, np.sqrt(of_mean.sum(1)), steps.sizes / batches.sizes, no_variance),
        variances=variances,
        sq_norms=sq_norms,
        trained=ranks.any(sums.trained > 0)[:, :-1],
        noise=scatter.with_trails(noise, trails, of_mean.sum(1), steps.sum(weights**2)),
    )


def _stacked(rows: Sequence[StepRow], ranks: Segments) -> tuple[RawColumns, LayerSums]:
    """The columns of all examples, with positions that count through a step's ranks, and the sums of all rows."""
    raw = RawColumns(*np.concatenate([row.examples for row in rows], 1))
    sums = LayerSums(*np.stack([row.layers for row in rows], 1))
    sizes, counted = np.array([row.size for row in rows]), [row.examples.shape[1] for row in rows]
    starts = sizes.cumsum() - sizes
    raw.position[:] += np.repeat(starts - ranks.spread(starts[ranks.starts]), counted)
    # Under a mean over the whole step, each example weighs the same, however many its own rank has.
    is_step_mean = [row.reductions == {"step_mean"} for row in rows]
    factors = np.where(is_step_mean, sizes / ranks.spread(ranks.sum(sizes) / ranks.sizes), 1)
    raw.scale[:] *= np.repeat(factors, counted)
    sums.moment[:] /= factors[:, None]
    return raw, sums


def _is_mean_over_targets(steps: Segments, terms: Array, per_target: Array, targets: Array) -> Array:
    """Whether a step's loss was divided by its targets, of which its examples have unequal numbers."""
    over_targets = steps.sum(per_target * targets) / steps.sum(targets)
    return np.asarray((steps.range(targets) > 0) & np.isclose(steps.sum(terms) / steps.sizes, over_targets, 1e-2, 0))


def _coverages(joined: Sequence[JoinedStep], is_token_mean: Array) -> list[Coverage]:
    coverages = [step.coverage() for step in joined]
    for step in np.flatnonzero(is_token_mean):
        coupled = coverages[step].coupled | {Reason(Cause.TOKEN_MEAN)}
        coverages[step] = dataclasses.replace(coverages[step], coupled=coupled)
    return coverages


def _why_no_variance(
    joined: Sequence[JoinedStep], ranks: Segments, sums: LayerSums, is_unresolved: Array
) -> list[Reason | None]:
    wholes = sums.whole[:, :-1].sum(1)
    found = {
        Cause.STRAY: ranks.any(sums.stray[:, :-1].sum(1) != 0),
        Cause.RANKS_DIFFER: ranks.range(wholes) > 1e-3 * wholes[ranks.starts],
        Cause.UNRESOLVED: is_unresolved,
    }
    reasons = [step.doubt for step in joined]
    for cause, holds in found.items():
        for step in np.flatnonzero(holds):
            reasons[step] = reasons[step] or Reason(cause)
    return reasons


def _blank_uncovered(sq_norms: Array, coverages: Sequence[Coverage], layers: Layers) -> None:
    """A layer of which nothing was measured has no norm, rather than one of zero."""
    for own, coverage in zip(sq_norms, coverages, strict=True):
        if coverage.uncovered:
            own[np.isin(layers.names, list(map(layer_of, coverage.uncovered))) & (own == 0)] = np.nan


def _grad_norms(
    joined: Sequence[JoinedStep], of_mean: Array, batch_sizes: Array, no_variance: Sequence[Reason | None]
) -> Array:
    """The norm of the loss's gradient, as a mean over micro-batches and ranks."""
    is_summed = [any("sum" in row.reductions for row in step.rows) for step in joined]
    is_whole = [why is None or why.cause in (Cause.UNRESOLVED, Cause.COMMUNICATION_HOOK) for why in no_variance]
    return np.where(is_whole, of_mean * np.where(is_summed, batch_sizes, 1), np.nan)


def _counted_ids(joined: Sequence[JoinedStep], ids: Sequence[Array | None], steps: Segments, positions: Array) -> Array:
    sizes = np.array([sum([row.size for row in step.rows]) for step in joined])
    pieces = [np.zeros(size, int) if known is None else known for size, known in zip(sizes, ids, strict=True)]
    return np.asarray(np.concatenate(pieces)[steps.spread(sizes.cumsum() - sizes) + positions.astype(int)])


def _vectors(name: str, pieces: Sequence[dict[str, Array]], batches: Segments) -> Array:
    unknown = np.broadcast_to(np.float32(np.nan), (batches.sizes.sum(), VECTORS[name]))
    known = [(rows, piece[name]) for rows, piece in zip(batches.slices, pieces, strict=True) if name in piece]
    vectors = unknown.copy() if known else unknown
    for rows, values in known:
        vectors[rows] = values
    return vectors


def _texts(pieces: Sequence[list[Text] | None], batches: Segments) -> Array:
    texts = np.full(batches.sizes.sum(), None, object)
    for rows, piece in zip(batches.slices, pieces, strict=True):
        if piece is not None:
            texts[rows] = np.fromiter(piece, object)
    return texts


def _facts(
    step: JoinedStep, coverage: Coverage, no_variance: Reason | None, no_losses: Reason | None, ids: Array | None
) -> StepFacts:
    return StepFacts(
        step=step.step,
        coverage=coverage,
        no_variance=no_variance,
        no_losses=no_losses,
        has_ids=ids is not None,
        classes=max([row.classes for row in step.rows]),
        is_supervised=any(row.is_supervised for row in step.rows),
        accumulation=max([len(row.sizes) for row in step.rows]),
        groups=tuple([row.groups for row in step.rows]),
        shares_items=any(row.shares_items for row in step.rows),
        own=step.own,
        start=step.start,
    )
