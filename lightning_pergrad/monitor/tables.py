"""From a rank's side of a step to plain arrays, which can travel to the other ranks."""

import dataclasses
import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward.options import Reduction
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.engine.grad_hooks import GradHooks
from lightning_pergrad.monitor.losses import LossTable, tabulate_losses
from lightning_pergrad.monitor.parameters import ParameterIndex
from lightning_pergrad.monitor.rank_step import NamedValues, Part, RankStep
from lightning_pergrad.monitor.scatter import RankScatter
from lightning_pergrad.tracking.host_stats import SKETCHES, Array

_PROBES = 4


class ByExample(enum.IntEnum):
    """The rows of the table with a column for each example."""

    #: The squared norm of the example's share, in the units of `.grad`.
    SQ_SHARE = 0
    #: The share over the example's gradient.
    WEIGHT = 1
    LEVEL = 2
    ROUGHNESS = 3
    #: 1 if a finite loss was scaled up in half precision, where an overflow is routine.
    MAY_OVERFLOW = 4


class ByLayer(enum.IntEnum):
    """The rows of the table with a column for each layer."""

    #: `Σ weight · ‖g‖²`.
    MOMENT = 0
    #: The squared norm of `.grad`, for the parameters that every rank holds whole, and for its shards of the others.
    WHOLE = 1
    SHARD = 2
    STRAY = 3


@dataclass(frozen=True)
class RankTables:
    """All that the other ranks need to know of one."""

    examples: Array
    layers: Array
    losses: Sequence[LossTable]
    scatter: RankScatter
    #: Integers, or strings as objects.
    ids: Array | None
    uncovered: Mapping[str, Reason]
    slow: Mapping[str, str]
    coupled: frozenset[Reason]
    dtype: torch.dtype
    #: The number of elements in the parameters that have a gradient.
    elements: int
    #: On the first steps, for a few small parameters: this rank's own gradient, and its count of `‖.grad‖²`.
    probes: Mapping[str, tuple[Array, float]]
    no_variance: Reason | None
    #: Whether the loss was divided by a count over the whole step, of which the weights know only this rank's part.
    step_mean: bool
    #: A record of type `SKETCHES` for each example.
    sketches: Array


def over_all_ranks(ranks: Sequence[RankTables]) -> list[RankTables]:
    """Under a mean over the whole step, each example weighs the same, however many its own rank has."""
    usual, found = np.mean([tables.examples.shape[1] for tables in ranks]), []
    for tables in ranks:
        if tables.step_mean and 0 < (size := tables.examples.shape[1]) != usual:
            tables = dataclasses.replace(tables, examples=tables.examples.copy(), layers=tables.layers.copy())
            tables.examples[ByExample.WEIGHT] *= size / usual
            tables.layers[ByLayer.MOMENT] /= size / usual
        found.append(tables)
    return found


def host(values: Tensor | float | None) -> Array:
    """As doubles. This waits for the device."""
    if isinstance(values, Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)  # type: ignore[assignment]
    return np.asarray(np.nan if values is None else values, float)


def tabulate(
    step: RankStep, index: ParameterIndex, reduction: Reduction, uncovered: Mapping[str, Reason]
) -> tuple[RankTables, Array]:
    """The tables without the `uncovered` parameters, and each example's squared share of each layer."""

    def by_layer(names: Sequence[str], values: Array) -> Array:
        rows = _rows(index, tuple(names), tuple(uncovered))
        table = np.zeros((len(index.layers) + 1) * (width := values[:1].size or 1))
        np.add.at(table, (rows[:, None] * width + np.arange(width)).ravel(), values.ravel())
        return table.reshape(-1, *values.shape[1:])[:-1]

    layers, columns, shares = np.zeros((len(ByLayer), len(index.layers))), [], [np.zeros((len(index.layers), 0))]
    losses = []
    for part in step.parts:
        result, weight = part.result, host(step.example_weight(part, reduction))
        shares.append(by_layer(result.names, host(result.sq_norms)) if result.names else _blank(index, result.size))
        layers[ByLayer.MOMENT] += shares[-1].sum(1) / weight if weight else 0
        is_measured = any(name not in uncovered for name in result.names)
        columns.append(_by_example(part, shares[-1].sum(0) if is_measured else np.nan, weight))
        losses.append(tabulate_losses(result, part.supervised, host))

    totals, no_variance = _totals(step)
    values = host(totals.values) / (step.copies or 1)
    sharded = np.array([name in index.sharded for name in totals.names], bool) if index.sharded else False
    layers[ByLayer.WHOLE] = by_layer(totals.names, np.where(sharded, 0, values))
    layers[ByLayer.SHARD] = by_layer(totals.names, np.where(sharded, values, 0)) if index.sharded else 0
    layers[ByLayer.STRAY] = sum(by_layer(stray.names, host(stray.values)) for stray in step.strays)
    results = [part.result for part in step.parts]
    tables = RankTables(
        examples=np.concatenate([np.empty((len(ByExample), 0)), *columns], 1),
        layers=layers,
        losses=losses,
        scatter=RankScatter.of(step, index, by_layer, values, sharded),
        ids=_ids(step.parts),
        uncovered=uncovered,
        slow=step.slow(),
        coupled=step.coupled(),
        dtype=max((result.dtype for result in results), key=lambda d: torch.finfo(d).eps, default=torch.float64),
        elements=count_elements(index, step.names().union(uncovered)),
        probes=_probes(step, dict(zip(totals.names, values.tolist(), strict=True)), uncovered),
        no_variance=no_variance,
        step_mean=all((part.reduction or reduction) == "step_mean" for part in step.parts),
        sketches=_sketches(step.parts),
    )
    return tables, np.concatenate(shares, 1)


def _blank(index: ParameterIndex, size: int) -> Array:
    return np.zeros((len(index.layers), size))


@functools.lru_cache(maxsize=8)
def _rows(index: ParameterIndex, names: tuple[str, ...], dropped: tuple[str, ...]) -> Array:
    """Each parameter's layer. Those that are left out go past the last."""
    numbers = {name: number for name, number in index.layer_numbers.items() if name not in dropped}
    return np.array([numbers.get(name, len(index.layers)) for name in names], int)


@functools.lru_cache(maxsize=8)
def count_elements(index: ParameterIndex, names: frozenset[str]) -> int:
    return sum(index.tensors[name].numel() for name in names)


def _totals(step: RankStep) -> tuple[NamedValues, Reason | None]:
    """Where a hook may have changed `.grad`, the gradient's norms were taken as it arrived, one pass at a time."""
    if not step.parts:
        return step.totals, None
    result = step.parts[-1].result
    if result.grad_hooks and result.sq_totals is not None and len(step.parts) == 1 and not step.copies:
        return NamedValues(result.names, result.sq_totals), None
    changed = step.hooked or result.grad_hooks is GradHooks.ON_GRAD or not set(result.names) <= set(step.totals.names)
    return step.totals, Reason(Cause.CHANGED_IN_BACKWARD) if changed else None


def _by_example(part: Part, sq_shares: Array | float, weight: Array) -> Array:
    table = np.empty((len(ByExample), part.result.size))
    level, roughness = part.inputs[:2]
    scaled_up = part.result.dtype == torch.float16 and host(part.unit) > 1 and np.isfinite(host(part.loss)).all()
    table[ByExample.SQ_SHARE], table[ByExample.WEIGHT], table[ByExample.MAY_OVERFLOW] = sq_shares, weight, scaled_up
    table[ByExample.LEVEL], table[ByExample.ROUGHNESS] = host(level), host(roughness)
    return table


def _sketches(parts: Sequence[Part]) -> Array:
    records, start = np.full(sum(part.result.size for part in parts), np.nan, SKETCHES), 0
    for part in parts:
        own, inputs, start = records[start : start + part.result.size], part.inputs, start + part.result.size
        found = inputs.sketch, part.result.features, inputs.cross_roughness, inputs.pairs
        for name, values in zip(SKETCHES.names or (), found, strict=True):
            if values is not None:
                own[name] = values.numpy(force=True)
    return records


def _ids(parts: Sequence[Part]) -> Array | None:
    pieces: list[Any] = [part.ids for part in parts]
    if all(isinstance(ids, Tensor) for ids in pieces):
        return np.concatenate([np.empty(0, np.int64), *(ids.numpy(force=True) for ids in pieces)])
    return np.array([x for ids in pieces for x in ids], object) if all(isinstance(x, list) for x in pieces) else None


def _probes(
    step: RankStep, totals: Mapping[str, float], dropped: Mapping[str, Reason]
) -> dict[str, tuple[Array, float]]:
    sums = [part.result.sums for part in step.parts]
    names = sorted(name for name in (sums[0] if sums else ()) if name in totals and name not in dropped)
    whole = [name for name in names if all(name in each for each in sums)][:_PROBES]
    return {name: (np.sum([host(each[name]) for each in sums], 0), totals[name]) for name in whole}
