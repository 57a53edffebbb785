"""Each step's estimate of how its gradient scatters, from whichever parts of it are independent of each other.

The gradient is a sum of pieces `xₖ` with means `pₖG`. If they are independent, the products of different pieces add up
to `‖ḡ‖² − Σ‖xₖ‖²`, whose mean is `(1 − Σpₖ²)‖G‖²`. What is left of `‖ḡ‖²` is noise. The pieces are examples, or where
those are coupled whole micro-batches. Under a mean over targets, `pₖ` is a piece's part of those. A step that is all
one piece is left to `lags`.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.statistics.lags import Trail
from lightning_pergrad.statistics.segments import Segments


class Pieces(NamedTuple):
    """How some steps divide into micro-batches, and those into examples."""

    examples: Segments
    batches: Segments
    #: For each example: its weight, and its number of targets if the loss is a mean over those of the whole step.
    weights: Array
    targets: Array
    #: For each micro-batch, the variance over the squared mean of its examples' numbers of targets.
    imbalances: Array
    #: For each step, `Σ‖xₖ‖²` over its micro-batches, or NaN if that was not taken. A column for each output.
    sq_norms: Array


class NoiseSamples(NamedTuple):
    """What each step gives toward the noise scale. The outputs are the whole model, and then each layer."""

    #: Unbiased estimates, `[steps, outputs]`.
    variances: Array
    signals: Array
    #: Whether there are any. A step without them and without a `lack` says nothing either way.
    is_given: Array
    lacks: list[Reason | None]
    #: Whether they come from comparing whole micro-batches.
    compares_batches: Array
    #: The number of examples, from the first on, among which no micro-batch has left a mark on the norms.
    together: Array
    #: If examples were weighed by their targets, the variance over the squared mean of the numbers of those.
    imbalances: Array
    #: For the steps whose estimates are still to come from `lags`: the trail, `‖ḡ‖²` and `Σ wᵢ²`.
    trails: Mapping[int, tuple[Trail, float, float]] = MappingProxyType({})


def mixing(coupled: frozenset[Reason], shares_items: bool, are_ranks_coupled: bool, ranks: int) -> Reason | None:
    """Why a step's examples are no independent pieces, if they are not."""
    reasons = sorted(str(why) for why in coupled if why.cause is not Cause.TOKEN_MEAN)
    if not reasons:
        return Reason(Cause.COUPLED, "several examples come from one item of the dataset") if shares_items else None
    # Every exchange between ranks is among the operations that the tracer cannot follow.
    if ranks > 1 and (are_ranks_coupled or any(why.cause is Cause.MAY_INTERACT for why in coupled)):
        return Reason(Cause.RANKS_COUPLED, reasons[0])
    return Reason(Cause.COUPLED, reasons[0])


def noise_samples(
    pieces: Pieces,
    variances: Array,
    signals: Array,
    is_coupled: Array,
    mixed: Sequence[Reason | None],
    no_variance: Sequence[Reason | None],
) -> NoiseSamples:
    """From the `variances` and `signals` that the steps would have if their examples were independent."""
    batches, steps = pieces.batches, Segments(pieces.batches.sum(pieces.examples.sizes))
    by_targets = steps.range(pieces.targets) > 0
    target_parts = pieces.targets / steps.spread(steps.sum(pieces.targets))
    of_examples = np.where(steps.spread(by_targets), target_parts, pieces.weights)
    of_batches = pieces.examples.sum(of_examples)
    is_mixed = np.array([why is not None for why in mixed])
    compares = is_coupled & (is_mixed | ~by_targets) & (batches.sum(of_batches != 0) > 1)

    sq_weights = steps.sum(pieces.weights**2)
    by_imbalance = batches.sum(of_batches**2 / pieces.examples.sizes * (1 + pieces.imbalances))
    sq_examples = np.where(by_targets | compares, steps.sum(of_examples**2), by_imbalance)
    sq_parts = np.where(compares, batches.sum(of_batches**2), sq_examples)
    of_mean = signals + variances * sq_weights[:, None]
    sq_norms = np.where(compares[:, None], pieces.sq_norms, (signals + variances) * sq_weights[:, None])
    piece_signals = (of_mean - sq_norms) / (1 - sq_parts[:, None])

    lacks = list(no_variance)
    for step, why in enumerate(mixed):
        if why is not None and (why.cause is Cause.RANKS_COUPLED or not compares[step]):
            lacks[step] = lacks[step] or why
    for step in np.flatnonzero(sq_parts > 1 - 1e-5).tolist():
        lacks[step] = lacks[step] or Reason(Cause.ONE_EXAMPLE)
    return NoiseSamples(
        variances=(of_mean - piece_signals) / sq_weights[:, None],
        signals=piece_signals,
        is_given=np.isfinite(piece_signals[:, 0]) & np.array([why is None for why in lacks]),
        lacks=lacks,
        compares_batches=compares,
        together=np.where(is_coupled | by_targets, pieces.examples.sizes[batches.starts], steps.sizes),
        imbalances=np.round(sq_examples / sq_weights - 1, 9),
    )


def with_trails(
    noise: NoiseSamples, trails: Sequence[Trail | Reason | None], sq_norms: Array, sq_weights: Array
) -> NoiseSamples:
    """Steps that lack an estimate for want of independent pieces get their `trails`, or the reasons against those."""
    lacks, is_given, found = list(noise.lacks), noise.is_given.copy(), {}
    for step, (why, trail) in enumerate(zip(noise.lacks, trails, strict=True)):
        if why is None or why.cause not in (Cause.COUPLED, Cause.RANKS_COUPLED):
            continue
        if isinstance(trail, Trail):
            lacks[step], is_given[step], found[step] = None, True, (trail, sq_norms[step], sq_weights[step])
            noise.variances[step] = noise.signals[step] = np.nan
        else:  # Trails begin once a step has shown the need for them.
            lacks[step] = trail
    return noise._replace(lacks=lacks, is_given=is_given, trails=found)
