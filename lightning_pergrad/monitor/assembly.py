"""Joining the ranks' tables into the statistics of one optimizer step."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_pergrad.backward.options import Reduction
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.engine.parameters import layer_of
from lightning_pergrad.monitor import scatter
from lightning_pergrad.monitor.losses import loss_statistics
from lightning_pergrad.monitor.parameters import ParameterIndex
from lightning_pergrad.monitor.rank_step import RankStep
from lightning_pergrad.monitor.ranks import Ranks
from lightning_pergrad.monitor.tables import ByExample, ByLayer, RankTables, count_elements, over_all_ranks, tabulate
from lightning_pergrad.stats import moments
from lightning_pergrad.tracking.host_stats import Array, Coverage, HostStats, NoiseSample

#: An optimizer, and which of its steps in one batch this is.
Key = tuple[int, int]
_MOST_STEPS = 256


@dataclass(frozen=True)
class Commit:
    """What one rank's optimizers did at one step."""

    #: Counts the commits of the run.
    number: int
    step: int
    steps: Mapping[Key, RankStep]
    index: ParameterIndex
    no_variance: Reason | None

    def serial(self, key: Key) -> int:
        return (self.number * _MOST_STEPS + key[0]) * _MOST_STEPS + key[1] % _MOST_STEPS


class Assembler:
    """Its work is on the host. With several ranks it must run as a job of `ranks`."""

    def __init__(self, ranks: Ranks, reduction: Reduction) -> None:
        self.ranks, self.reduction = ranks, reduction
        self._averaged = True

    @np.errstate(all="ignore")
    def assemble(self, commit: Commit) -> list[HostStats]:
        """The statistics of each optimizer step in which any rank had examples."""
        shares, rows, why = self._exchange(commit, {key: step.uncovered() for key, step in commit.steps.items()})
        # What one rank could not measure, all must leave out.
        dropped = {key: {n: r for t in row.values() for n, r in t.uncovered.items()} for key, row in rows.items()}
        if any(tables.uncovered.keys() != dropped[key].keys() for key, row in rows.items() for tables in row.values()):
            shares, rows, why = self._exchange(commit, dropped)
        found = []
        for key, row in rows.items():
            if any(tables.examples.size for tables in row.values()):
                start = sum(tables.examples.shape[1] for rank, tables in row.items() if rank < self.ranks.rank)
                parts = commit.steps[key].parts if key in shares else ()
                own = (start, shares[key], parts[0].result.names) if parts else None
                ranks, doubt = over_all_ranks(list(row.values())), self._doubt(why, row, commit.index)
                reduction = (parts[0].reduction if parts else None) or self.reduction
                found.append(_statistics(commit, key, ranks, doubt, own, reduction))
        return found

    def _exchange(
        self, commit: Commit, uncovered: Mapping[Key, Mapping[str, Reason]]
    ) -> tuple[dict[Key, Array], dict[Key, dict[int, RankTables]], Reason | None]:
        """This rank's shares by layer, each step's tables by rank, and any rank's reason against a variance."""
        own = {key: tabulate(step, commit.index, self.reduction, uncovered[key]) for key, step in commit.steps.items()}
        message = {key: tables for key, (tables, _) in own.items()}, commit.no_variance
        told = self.ranks.all_gather_object(f"step {commit.step}", message)
        keys = dict.fromkeys(key for theirs, _ in told.values() for key in theirs)
        rows = {key: {rank: theirs[key] for rank, (theirs, _) in told.items() if key in theirs} for key in keys}
        why = next((why for _, why in told.values() if why), None)
        return {key: shares for key, (_, shares) in own.items()}, rows, why

    def _doubt(self, why: Reason | None, row: Mapping[int, RankTables], index: ParameterIndex) -> Reason | None:
        """Why `.grad` may not be the mean of these examples' gradients."""
        if self.ranks.parted is not None:
            return Reason(Cause.PARTED, self.ranks.parted)
        self._averaged &= self.ranks.count == 1 or _is_averaged(list(row.values()), index)
        why = why or next((tables.no_variance for tables in row.values() if tables.no_variance), None)
        if why is None and len(row) < self.ranks.count:
            return Reason(Cause.RANKS_DIFFER)
        return why or (None if self._averaged else Reason(Cause.NOT_AVERAGED))


def _is_averaged(ranks: Sequence[RankTables], index: ParameterIndex) -> bool:
    """Whether `.grad` is the mean of the ranks' gradients, as far as the probes tell. It could also be their sum."""
    want, got = 0.0, 0.0
    for name in set(ranks[0].probes).intersection(*(tables.probes for tables in ranks)):
        gradients, counts = zip(*(tables.probes[name] for tables in ranks), strict=True)
        want += float(np.square(np.mean(gradients, 0)).sum())
        got += sum(counts) if name in index.sharded else counts[0]
    return not abs(got - want) > 0.25 * want


def local_coverage(step: RankStep, index: ParameterIndex) -> Coverage:
    """That of one rank, which needs no value from the device but those of its checks."""
    uncovered = step.uncovered()
    return _coverage(
        index, count_elements(index, step.names().union(uncovered)), uncovered, step.slow(), step.coupled()
    )


def _coverage(
    index: ParameterIndex,
    elements: int,
    uncovered: Mapping[str, Reason],
    slow: Mapping[str, str],
    coupled: frozenset[Reason],
) -> Coverage:
    """`elements` counts the parameters that have a gradient, whether or not they are `uncovered`."""
    in_order = (name for name in index.tensors if name in uncovered) if uncovered else ()
    left_out = {name: (uncovered[name], index.tensors[name].numel()) for name in in_order}
    slow = {name: operations for name, operations in slow.items() if name not in uncovered}
    return Coverage(max(0, elements - sum(count for _, count in left_out.values())), left_out, slow, coupled)


def _is_mean_over_targets(losses: Mapping[str, Any]) -> bool:
    """Whether a step's loss was divided by its targets, of which its examples have unequal numbers."""
    targets = losses["targets"]
    is_unequal = len(targets) > 1 and np.ptp(targets) > 0
    return bool(is_unequal and np.isclose(losses["terms"].mean(), losses["losses"] @ targets / targets.sum(), 1e-2, 0))


def _statistics(
    commit: Commit,
    key: Key,
    ranks: Sequence[RankTables],
    why: Reason | None,
    own: tuple[int, Array, Sequence[str]] | None,
    reduction: Reduction,
) -> HostStats:
    coverage = _coverage(
        commit.index,
        max(tables.elements for tables in ranks),
        {name: reason for tables in ranks for name, reason in tables.uncovered.items()},
        {name: operations for tables in ranks for name, operations in tables.slow.items()},
        frozenset().union(*(tables.coupled for tables in ranks)),
    )
    examples, layers = np.concatenate([t.examples for t in ranks], 1), np.stack([t.layers for t in ranks])
    pieces: list[Any] = [tables.ids for tables in ranks if tables.examples.size]
    ids = np.concatenate(pieces) if all(x is not None and x.dtype == pieces[0].dtype for x in pieces) else None
    size, positions = examples.shape[1], np.flatnonzero(examples[ByExample.WEIGHT])
    scatters, all_scales = [tables.scatter for tables in ranks], examples[ByExample.WEIGHT]
    all_ids, ids, examples = ids, None if ids is None else ids[positions], examples[:, positions]

    scales = examples[ByExample.WEIGHT]
    norms, weights = np.sqrt(examples[ByExample.SQ_SHARE]) / scales, scales / scales.sum()
    (moment, _, shard, stray), wholes = layers.sum(0), layers[:, ByLayer.WHOLE]
    # `.grad` is the mean over ranks of their sums of shares.
    mean_sq_norms, of_mean = moment / scales.sum(), (wholes[0] + shard) * (len(layers) / scales.sum()) ** 2
    coarsest = max((tables.dtype for tables in ranks), key=lambda dtype: torch.finfo(dtype).eps)
    spread = moments.spread(mean_sq_norms, of_mean, float(weights @ weights), coarsest)

    finite = np.isfinite(spread.variance).all()
    if why is None and stray.any():
        why = Reason(Cause.STRAY)
    elif why is None and finite and np.ptp(wholes.sum(1)) > 1e-3 * wholes[0].sum():
        why = Reason(Cause.RANKS_DIFFER)
    defined = why is None and len(norms) > 1 and finite and coverage.measured > 0
    resolved = defined and spread.variance.sum() >= spread.error.sum()
    if defined and not resolved:
        why = Reason(Cause.UNRESOLVED)
    if coverage.uncovered:
        lacking = np.isin(commit.index.layers, [layer_of(name) for name in coverage.uncovered])
        mean_sq_norms = np.where(lacking & (mean_sq_norms == 0), np.nan, mean_sq_norms)
    known = defined & (spread.variance >= spread.error) & ~np.isnan(mean_sq_norms)
    spoiled = not (np.isfinite(norms).all() and np.isfinite(of_mean).all())
    variances = np.append(spread.variance.sum() if resolved else np.nan, np.where(known, spread.variance, np.nan))
    signals = np.append(spread.signal.sum() if resolved else np.nan, np.where(known, spread.signal, np.nan))
    losses = loss_statistics([table for tables in ranks for table in tables.losses], positions, scales)
    noise: NoiseSample | Reason | None = why or (Reason(Cause.ONE_EXAMPLE) if len(norms) == 1 else None)
    if resolved:
        independent, synced = NoiseSample(variances, signals, len(norms)), commit.index.syncs_batch_norm
        targets = np.bincount(positions, losses["targets"], size) if all(t.step_mean for t in ranks) else None
        noise = scatter.noise_sample(scatters, all_scales, targets, independent, coverage.coupled, synced)
    if all(tables.step_mean for tables in ranks) and _is_mean_over_targets(losses):
        coverage = dataclasses.replace(coverage, coupled=coverage.coupled | {Reason(Cause.TOKEN_MEAN)})
    is_whole = why is None or why.cause in (Cause.UNRESOLVED, Cause.COMMUNICATION_HOOK)
    return HostStats(
        serial=commit.serial(key),
        step=commit.step,
        optimizer=key[0],
        coverage=coverage,
        overflow=spoiled and bool(examples[ByExample.MAY_OVERFLOW].all()),
        size=size,
        all_ids=all_ids,
        positions=positions,
        ids=ids,
        norms=norms,
        weights=weights,
        **losses,
        levels=examples[ByExample.LEVEL],
        roughness=examples[ByExample.ROUGHNESS],
        layers=commit.index.layers,
        layer_labels=commit.index.labels,
        layer_sq_norms=mean_sq_norms,
        layer_variances=variances[1:],
        layer_signals=signals[1:],
        variance=float(variances[0]),
        signal=float(signals[0]),
        no_variance=why,
        own=own,
        sketches=np.concatenate([tables.sketches for tables in ranks])[positions],
        noise=noise,
        grad_norm=scatter.grad_norm(scatters, all_scales, reduction == "sum") if is_whole else np.nan,
        accumulation=max(len(rank.sizes) for rank in scatters),
        trained=np.any([rank.trained for rank in scatters], 0),
    )
