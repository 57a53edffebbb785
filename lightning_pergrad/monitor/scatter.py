"""One step's estimate of how its gradient scatters, from whichever parts of it are independent of each other."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.monitor.parameters import ParameterIndex
from lightning_pergrad.monitor.rank_step import RankStep
from lightning_pergrad.tracking.host_stats import Array, NoiseSample

#: A micro-batch's own gradient norm costs a hook on every parameter. After this many steps, one in five pays for it.
_EVERY_STEP_UNTIL, _THEN_EVERY = 1024, 5


@dataclass(frozen=True)
class RankScatter:
    """One rank's micro-batches, each taken as a whole."""

    #: For each: its examples, and the variance over the squared mean of their numbers of targets.
    sizes: Array
    imbalances: Array
    #: By layer, the sum of the squared norms of their gradients, if those were taken.
    sq_norms: Array | None
    #: Whether each layer got a gradient.
    trained: Array
    #: The squared norm of `.grad` with the parameters that are not covered: of those held whole, and of the shards.
    whole: float
    shard: float

    @classmethod
    def of(
        cls,
        step: RankStep,
        index: ParameterIndex,
        by_layer: Callable[[Sequence[str], Array], Array],
        totals: Array,
        sharded: Array | bool,
    ) -> "RankScatter":
        """`totals` has the squared norm of each `.grad`, of which some are `sharded`. This waits for the device."""
        results = [part.result for part in step.parts]
        sizes = np.array([result.size for result in results], int)
        imbalances = np.array([result.coupling.imbalance() for result in results])
        own = [by_layer(r.names, r.sq_totals.numpy(force=True)) for r in results if r.sq_totals is not None]
        sq_norms = sum(own, np.zeros(len(index.layers))) if len(own) == len(results) else None
        trained = _layers_among(index, (step.totals.names, tuple(step.missed), *(r.names for r in results)))
        whole, shard = np.where(sharded, 0, totals).sum(), np.where(sharded, totals, 0).sum()
        return cls(sizes, imbalances, sq_norms, trained, whole, shard)


@functools.lru_cache(maxsize=8)
def _layers_among(index: ParameterIndex, names: tuple[tuple[str, ...], ...]) -> Array:
    return np.isin(np.arange(len(index.layers)), [index.layer_numbers[name] for some in names for name in some])


def compares_batches(step: RankStep, ranks: int, may_wait: bool) -> bool:
    """Whether such a step's noise must come from whole micro-batches. Unequal counts show only if it `may_wait`."""
    if ranks == 1 and len(step.parts) < 2:
        return False
    return bool(step.coupled()) if may_wait else any(part.result.coupling.certain for part in step.parts)


def takes_totals(number: int) -> bool:
    """Whether the run's step of this number, if it has several coupled micro-batches, takes each one's norm."""
    return number < _EVERY_STEP_UNTIL or number % _THEN_EVERY == 0


def grad_norm(ranks: Sequence[RankScatter], scales: Array, summed: bool) -> float:
    """The norm of the loss's gradient, as a mean over micro-batches and ranks. `scales` are shares over gradients."""
    of_mean = np.sqrt(ranks[0].whole + sum(rank.shard for rank in ranks)) * len(ranks) / scales.sum()
    return float(of_mean * np.concatenate([rank.sizes for rank in ranks]).mean() if summed else of_mean)


def noise_sample(
    ranks: Sequence[RankScatter],
    scales: Array,
    step_targets: Array | None,
    independent: NoiseSample,
    coupled: frozenset[Reason],
    synced: bool,
) -> NoiseSample | Reason | None:
    """What a step gives toward the noise scale, or why it gives nothing. `None` if it is passed over.

    The gradient is a sum of pieces `xₖ` with means `pₖG`. If they are independent, the products of different pieces
    add up to `‖ḡ‖² − Σ‖xₖ‖²`, whose mean is `(1 − Σpₖ²)‖G‖²`. What is left of `‖ḡ‖²` is noise. The pieces are
    micro-batches or examples, and under a mean over targets `pₖ` is a piece's part of those.

    Args:
        scales: Each example's share over its gradient.
        step_targets: Each example's number of targets, if the loss is a mean over those of the whole step.
        independent: The result if the examples are independent.
        synced: The model has batch norm over all ranks.
    """
    step_targets = step_targets if step_targets is not None and np.ptp(step_targets) > 0 else None
    if not coupled and step_targets is None:
        return independent
    sizes, imbalances = np.concatenate([(rank.sizes, rank.imbalances) for rank in ranks], 1)
    weights, first = scales / scales.sum(), int(sizes[0])
    of_examples = weights if step_targets is None else step_targets / step_targets.sum()
    of_batches = np.add.reduceat(of_examples, (np.cumsum(sizes) - sizes).astype(int))
    sq_weights, sq_examples = float(weights @ weights), float(of_examples @ of_examples)

    def from_pieces(sq_norms: Array, sq_parts: float, whole_batches: bool) -> NoiseSample | Reason:
        if sq_parts > 1 - 1e-5:
            return Reason(Cause.ONE_EXAMPLE)
        of_mean = independent.signals + independent.variances * sq_weights
        signals = (of_mean - sq_norms) / (1 - sq_parts)
        return NoiseSample(
            (of_mean - signals) / sq_weights, signals, first, whole_batches, sq_examples / sq_weights - 1
        )

    mixing = sorted((why for why in coupled if why.cause is not Cause.TOKEN_MEAN), key=str)
    # Every exchange between ranks is among the operations that the tracer cannot follow.
    if mixing and len(ranks) > 1 and (synced or any(why.cause is Cause.MAY_INTERACT for why in mixing)):
        return Reason(Cause.RANKS_COUPLED, str(mixing[0]))
    if np.count_nonzero(of_batches) > 1 and (mixing or step_targets is None):
        taken = [rank.sq_norms for rank in ranks if rank.sq_norms is not None]
        if len(taken) < len(ranks):
            return None
        by_layer = np.sum(taken, 0) / scales.sum() ** 2
        return from_pieces(np.append(by_layer.sum(), by_layer), float(of_batches @ of_batches), whole_batches=True)
    if mixing:
        return Reason(Cause.COUPLED, str(mixing[0]))
    if step_targets is None:
        sq_examples = float(np.sum(of_batches**2 / sizes * (1 + imbalances)))
    return from_pieces((independent.signals + independent.variances) * sq_weights, sq_examples, whole_batches=False)
