"""A few numbers that describe each example's input, and that a corrupt one seldom shares with the rest.

Each becomes a column of the table of steps:

- `levels`: the root mean square of the largest tensor if that holds measurements, and infinite if they are not finite.
- `roughness`, `cross_roughness`: its mean squared step between neighbouring values over their variance (von Neumann
  1941), along its last axis and across it. That is 2 for white noise, and far less for an image or a sound.
- `pairs`: if it holds tokens, the number of different pairs of neighbours.
- `input_sketch`: a projection of all tensors with more than a label's one element.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward.sketches import INPUTS, count_distinct, pair_buckets, project, project_buckets
from lightning_pergrad.base.aliases import Array
from lightning_pergrad.batch.description import Batch, Field
from lightning_pergrad.factors.factor import add_up, row_sq_norms, widen
from lightning_pergrad.rules.rows import sort_rows
from lightning_pergrad.samples.index import SampleIndex
from lightning_pergrad.samples.neighbours import LIMIT
from lightning_pergrad.statistics.step_table import StepTable

#: The test of random draws needs whole batches described: this many at first, and then one in this many.
_FIRST, _THEN_EVERY = 64, 8


class InputDescriber:
    """A sample's input is described in full once. Later visits have only its level, which shows if it is finite."""

    def __init__(self) -> None:
        self._described, self._batches = SampleIndex(), 0

    def remember(self, table: StepTable) -> None:
        """Note the samples that have been described, on any rank."""
        examples = table.examples
        is_described = ~np.isnan(examples.input_sketches[:, 0]) & table.is_identified()
        if len(self._described) < LIMIT:
            self._described.take(examples.ids[is_described & ~table.steps.spread(table.overflows)])

    def describe(self, batch: Batch, ids: Tensor | list[str] | None) -> dict[str, Tensor]:
        self._batches += 1
        tensors = [
            tensor for field in batch.flattened().fields if (tensor := _by_example(field, batch.size)) is not None
        ]
        if not tensors:
            return {}
        largest = max(tensors, key=Tensor.numel)
        if not (batch.is_stacked or batch.rows is not None):
            # These tensors are only a part of a graph or a list's item, and are padded to the batch's largest.
            return {name: x.where(x.isinf(), torch.nan) for name, x in _measure(largest, in_full=False).items()}
        if self._batches > _FIRST and self._batches % _THEN_EVERY and not self._may_be_new(ids):
            return _measure(largest, in_full=False)
        tensors = [tensor for tensor in tensors if tensor.numel() > batch.size and tensor.device == largest.device]
        return _measure(largest, in_full=True) | _sketch(tensors, counts_pairs=not _is_measured(largest))

    def _may_be_new(self, ids: Tensor | list[str] | None) -> bool:
        if ids is None:
            return False
        if isinstance(ids, Tensor) and not ids.is_cpu:
            return True
        known: Array = ids.numpy() if isinstance(ids, Tensor) else np.array(ids, object)
        return bool(self._described.find(known).min() < 0)


def _measure(inputs: Tensor, in_full: bool) -> dict[str, Tensor]:
    if not _is_measured(inputs):
        return {}
    inputs = widen(inputs)
    rows = inputs.flatten(1) if inputs.ndim > 1 else inputs[:, None]
    count, squares = rows.shape[1], row_sq_norms(rows)
    found = {"levels": (squares / count).sqrt_().nan_to_num_(torch.inf, torch.inf)}
    if in_full:
        spread = squares.sub_(rows.sum(1).square_(), alpha=1 / count)
        found["roughness"] = row_sq_norms(torch.diff(rows)).div_(spread)
        if inputs.ndim > 2 and inputs.shape[-2] > 1:
            found["cross_roughness"] = row_sq_norms(torch.diff(inputs, dim=-2).flatten(1)).div_(spread)
    return found


def _sketch(tensors: list[Tensor], counts_pairs: bool) -> dict[str, Tensor]:
    found, sketches = {}, []
    tokens: dict[int, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        rows = tensor if tensor.ndim == 2 else tensor.flatten(1, -2)
        if _is_measured(tensor):
            sketches.append(project(rows, INPUTS))
        else:
            tokens[rows.shape[-1]].append(rows[:, None] if rows.ndim == 2 else rows)
    if tokens:
        buckets = [pair_buckets(torch.cat(alike, 1)) for alike in tokens.values()]
        joined = buckets[0] if len(buckets) == 1 else torch.cat(buckets, 1)
        sketches.append(project_buckets(joined))
        if counts_pairs:
            found["pairs"] = count_distinct(joined)
    if sketches:
        found["input_sketch"] = add_up(sketches)
    return found


def _is_measured(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.dtype == torch.uint8


def _by_example(field: Field, size: int) -> Tensor | None:
    """`[B, ...]`, if it is a plain tensor of real numbers in which every example has rows."""
    tensor, rows = field.tensor, field.rows
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_complex() or not tensor.numel():
        return None
    tensor = tensor.movedim(field.dim, 0) if field.dim else tensor
    if tensor.shape[0] == size and size in (1, rows.in_order):
        return tensor
    is_whole = len(set(rows.ids[rows.ids >= 0].tolist())) == size
    return sort_rows(rows, (tensor.shape[0],), size).arrange(tensor, 1) if is_whole else None
