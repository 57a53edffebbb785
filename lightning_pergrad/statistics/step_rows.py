"""Reading a step's entry from the ledger into plain arrays, which can travel to the other ranks.

This runs for each step, so it only copies, and adds up over parameters. The arithmetic is in `step_table`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_pergrad.backward.sketches import FEATURES, INPUTS
from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.reasons import Reason
from lightning_pergrad.batch.fingerprints import PRINT_WIDTH
from lightning_pergrad.statistics.coverage import Layers, Names
from lightning_pergrad.statistics.entries import BatchEntry, StepEntry, TrailEntry
from lightning_pergrad.statistics.example_texts import Text, texts_of
from lightning_pergrad.statistics.group_rows import GroupRow, read_group_row
from lightning_pergrad.statistics.lags import Trail


class RawColumns(NamedTuple):
    """A value for each example, or NaN. A tensor that is entered in the ledger under one of these names fills it."""

    #: Its place among this rank's examples.
    position: Array
    #: The squared norm of its share of `.grad`, and that share over its gradient.
    sq_share: Array
    scale: Array
    #: 1 if a finite loss was scaled up in half precision, where an overflow is routine.
    may_overflow: Array
    #: As in `ExampleLosses`, with the micro-batch's `total` and `remainder` repeated for each of its examples.
    total: Array
    remainder: Array
    terms: Array
    target_weights: Array
    targets: Array
    recorded: Array
    labels: Array
    label_losses: Array
    first_class: Array
    second_class: Array
    first_log_prob: Array
    second_log_prob: Array
    #: 1 or 0: whether the user `recorded` its loss, and whether its label is a binary loss's.
    is_recorded: Array
    is_binary: Array
    #: 1 or 0: whether its loss is that of a preference, and whether it was described in full.
    is_preference: Array
    is_described: Array
    #: See `samples.inputs`.
    levels: Array
    roughness: Array
    cross_roughness: Array
    input_keys: Array
    given: Array


_COLUMNS = {name: number for number, name in enumerate(RawColumns._fields)}
#: The columns that have a vector for each example, with its length.
VECTORS = {"input_sketches": INPUTS, "view_sketches": INPUTS, "features": FEATURES, "prints": PRINT_WIDTH}


class LayerSums(NamedTuple):
    """A value for each layer, and a last one for the parameters that are not covered."""

    #: `Σ scale · ‖g‖²`.
    moment: Array
    #: The squared norm of `.grad`, for the parameters that every rank holds whole, and for its shards of the others.
    whole: Array
    shard: Array
    stray: Array
    #: The sum of the squared norms of the micro-batches' own gradients, or NaN if those were not taken.
    of_batches: Array
    #: 1 if it got a gradient.
    trained: Array


class StepRow(NamedTuple):
    """One rank's side of a step. Micro-batches to which training gave no weight count only in `size` and `ids`."""

    size: int
    #: Integers, or strings as objects.
    ids: Array | None
    #: `RawColumns` and `LayerSums`, each as one matrix.
    examples: Array
    layers: Array
    #: For each micro-batch: its examples, the imbalance of their targets, the `VECTORS` that it has, and its texts.
    sizes: list[int]
    imbalances: list[float]
    vectors: list[dict[str, Array]]
    texts: list[list[Text] | None]
    #: The number of elements in the parameters that have a gradient.
    elements: int
    uncovered: Mapping[str, Reason]
    slow: Mapping[str, str]
    coupled: frozenset[Reason]
    #: The coarsest precision on the way.
    dtype: torch.dtype
    reductions: frozenset[str | None]
    no_variance: Reason | None
    no_losses: Reason | None
    classes: int
    is_supervised: bool
    #: Whether several examples came from one item of the loader.
    shares_items: bool
    trail: Trail | Reason | None
    groups: GroupRow
    #: On the first step, for a few small parameters: this rank's own gradient, and its count of `‖.grad‖²`.
    probes: Mapping[str, tuple[Array, float]]


def coarsest(dtypes: set[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def read_row(entry: StepEntry, uncovered: Mapping[str, Reason]) -> StepRow:
    """The row of a step, without the `uncovered` parameters. This waits for the ledger's pages."""
    layers, left_out = entry.layers, tuple(uncovered)
    by_layer = np.zeros((len(LayerSums._fields), len(layers.names) + 1))
    sums, matrices, counted, start = LayerSums(*by_layer), [np.empty((len(_COLUMNS), 0))], [], 0
    scales = []
    for batch in entry.batches:
        loss_scale = abs(batch.spans["loss_scale"].array().item()) if "loss_scale" in batch.spans else 1.0
        if scale := entry.example_weight(batch) * loss_scale:
            sq_norms = _sq_norms(batch, left_out)
            sums.moment[:] += layers.add_up(batch.names, sq_norms.sum(1, float), left_out) / scale
            matrices.append(_columns(batch, start, scale, loss_scale))
            if not uncovered.keys() >= set(batch.names) if uncovered else batch.names:
                matrices[-1][_COLUMNS["sq_share"]] = sq_norms.sum(0, float)
            sums.of_batches[:] += _own_totals(batch, layers, left_out)
            counted.append(batch)
            scales.append(scale)
        start += batch.size

    names, totals = entry.totals.names, entry.totals.span.array().astype(float)
    if entry.copies:
        totals /= entry.copies
        is_sharded = np.array([name in layers.sharded for name in names], bool)
        sums.shard[:] = layers.add_up(names, np.where(is_sharded, totals, 0), left_out)
        sums.whole[:] = layers.add_up(names, np.where(is_sharded, 0, totals), left_out)
    else:
        sums.whole[:] = layers.add_up(names, totals, left_out)
    for stray in entry.strays:
        sums.stray[:] += layers.add_up(stray.names, stray.span.array(), left_out)
    elements, sums.trained[:] = entry.extent(left_out)

    return StepRow(
        size=start,
        ids=_ids(entry),
        examples=np.concatenate(matrices, 1),
        layers=by_layer,
        sizes=[batch.size for batch in counted],
        imbalances=[batch.imbalance() for batch in counted],
        vectors=[{name: batch.spans[name].array() for name in batch.spans.keys() & VECTORS} for batch in counted],
        texts=[texts_of(batch) for batch in counted],
        elements=elements,
        uncovered=uncovered,
        slow=entry.slow(),
        coupled=frozenset().union(*(batch.coupling() for batch in counted)),
        dtype=coarsest({batch.dtype for batch in entry.batches}),
        reductions=frozenset([batch.notes.reduction for batch in entry.batches]),
        no_variance=entry.why_no_variance(),
        no_losses=next((b.unread for b in counted if b.unread and "recorded" not in b.spans), None),
        classes=max([batch.classes for batch in counted], default=0),
        is_supervised=any(batch.notes.is_supervised or "labels" in batch.spans for batch in counted),
        groups=read_group_row(counted, scales, uncovered),
        shares_items=any(batch.notes.shares_items for batch in counted),
        trail=Trail(trail.span.array(), *trail[1:]) if isinstance(trail := entry.trail, TrailEntry) else trail,
        probes=_probes(entry, totals, uncovered),
    )


def by_layer(entry: StepEntry, position: int, left_out: Names) -> Array:
    """The squared norm of one example's share of each layer."""
    batch, place = entry.locate(position)
    return entry.layers.add_up(batch.names, _sq_norms(batch, ())[:, place], left_out)[:-1]


def _sq_norms(batch: BatchEntry, left_out: Names) -> Array:
    sq_norms = batch.spans["sq_norms"].array()
    if left_out:
        return np.where(np.isin(batch.names, left_out)[:, None], 0, sq_norms)
    return sq_norms


def _columns(batch: BatchEntry, start: int, scale: float, loss_scale: float) -> Array:
    matrix, spans = np.full((len(_COLUMNS), batch.size), np.nan), batch.spans
    # A loss without targets that can be told apart counts as one target.
    values: dict[str, Any] = {"terms": 0, "target_weights": loss_scale, "remainder": int(batch.remainder)}
    values |= {name: spans[name].array() for name in spans.keys() & _COLUMNS}
    values |= {"position": np.arange(start, start + batch.size), "scale": scale, "is_recorded": "recorded" in spans}
    values["is_binary"] = "labels" in values and values["labels"].dtype.kind == "f"
    values |= {"is_preference": batch.is_preference, "is_described": batch.notes.is_described}
    is_scaled_up = batch.dtype == torch.float16 and batch.notes.factor * loss_scale > 1
    values["may_overflow"] = is_scaled_up and np.isfinite(values.get("total", np.nan))
    if "top_classes" in spans:
        values["first_class"], values["second_class"] = spans["top_classes"].array().T
        values["first_log_prob"], values["second_log_prob"] = spans["top_log_probs"].array().T
    for name, column in values.items():
        matrix[_COLUMNS[name]] = column
    return matrix


def _own_totals(batch: BatchEntry, layers: Layers, left_out: Names) -> Array | float:
    sq_totals = _optional(batch, "sq_totals")
    return np.nan if sq_totals is None else layers.add_up(batch.names, sq_totals, left_out)


def _optional(batch: BatchEntry, name: str) -> Array | None:
    return batch.spans[name].array() if name in batch.spans else None


def _ids(entry: StepEntry) -> Array | None:
    if not all(batch.has_ids for batch in entry.batches):
        return None
    return joined_ids(
        [b.spans["ids"].array() if "ids" in b.spans else np.array(b.notes.ids, object) for b in entry.batches]
    )


def joined_ids(pieces: list[Array | None]) -> Array | None:
    """`None` unless all are known, and of one kind."""
    known = [piece for piece in pieces if piece is not None]
    if len(known) < len(pieces) or len({piece.dtype for piece in known}) != 1:
        return None
    return np.concatenate(known)


def _probes(entry: StepEntry, totals: Array, uncovered: Mapping[str, Reason]) -> dict[str, tuple[Array, float]]:
    probes = {}
    for key in entry.batches[0].spans if entry.batches else ():
        name = key.removeprefix("sum ")
        is_probe = name != key and name in entry.totals.names and name not in uncovered
        if is_probe and all(key in batch.spans for batch in entry.batches):
            gradient = np.sum([batch.spans[key].array() for batch in entry.batches], 0, float)
            probes[name] = gradient, totals[entry.totals.names.index(name)]
    return probes
