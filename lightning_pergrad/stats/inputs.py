"""A few numbers that describe each example's input, and that a corrupt one seldom shares with the rest."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pergrad.backward.sketches import INPUTS, count_pairs, project
from lightning_pergrad.batch.description import Batch, Field
from lightning_pergrad.factors.factor import add_up, row_sq_norms, widen
from lightning_pergrad.rules.rows import sort_rows


class Inputs(NamedTuple):
    """Each is `[B]` but the sketch, or `None` where it does not apply."""

    #: Of the largest tensor, if it holds measurements: the root mean square, which is infinite if they are not finite.
    level: Tensor | None = None
    #: Its roughness along its last axis, and across it.
    roughness: Tensor | None = None
    cross_roughness: Tensor | None = None
    #: If it holds tokens, the number of different pairs of neighbours.
    pairs: Tensor | None = None
    #: Of all tensors with more than a label's one element, `[B, INPUTS]`.
    sketch: Tensor | None = None


def _describe(inputs: Tensor, across: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """For `[B, ...]` inputs, each one's root mean square, and its roughness along the last axis and `across` it.

    Roughness is the mean squared step between neighbouring values over their variance (von Neumann 1941): 2 for white
    noise, and far less for an image or a sound.
    """
    inputs = widen(inputs)
    rows = inputs.flatten(1) if inputs.ndim > 1 else inputs[:, None]
    count, squares = rows.shape[1], row_sq_norms(rows)
    spread = squares - rows.sum(1).square_().div_(count)
    level = (squares / count).sqrt_().nan_to_num_(torch.inf, torch.inf)
    cross = None
    if across and inputs.ndim > 2 and inputs.shape[-2] > 1:
        cross = row_sq_norms(torch.diff(inputs, dim=-2).flatten(1)).div_(spread)
    return level, row_sq_norms(torch.diff(rows)).div_(spread), cross


def summarise(batch: Batch, identified: bool) -> Inputs:
    """Unless its samples are `identified`, no table will read more than the level and the roughness."""
    tensors = [tensor for field in batch.fields if (tensor := _by_example(field, batch.size)) is not None]
    if not tensors:
        return Inputs()
    largest = max(tensors, key=Tensor.numel)
    found = Inputs(*_describe(largest, identified)) if _is_measured(largest) else Inputs()
    if not (batch.is_stacked or batch.rows is not None):
        # These tensors are only a part of a graph or a list's item, and are padded to the batch's largest.
        return Inputs(None if found.level is None else found.level.where(found.level.isinf(), torch.nan))
    if not identified:
        return found
    sketches, pairs = [], None
    tokens: dict[Any, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.numel() == batch.size or tensor.device != largest.device:
            continue
        rows = tensor if tensor.ndim == 2 else tensor.flatten(1, -2)
        if _is_measured(tensor):
            sketches.append(project(rows, INPUTS))
        else:
            tokens[rows.shape[-1]].append(rows[:, None] if rows.ndim == 2 else rows)
    if tokens:
        counts = add_up(count_pairs(torch.cat(alike, 1)) for alike in tokens.values())
        sketches.append(project(counts, INPUTS))
        pairs = counts.count_nonzero(1) if found.level is None else None
    return found._replace(pairs=pairs, sketch=add_up(sketches) if sketches else None)


def _is_measured(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.dtype == torch.uint8


def _by_example(field: Field, size: int) -> Tensor | None:
    """`[B, ...]`, if it is a plain tensor of real numbers in which every example has rows."""
    tensor, rows = field.tensor, field.rows
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_complex() or not tensor.numel():
        return None
    tensor = (tensor.movedim(field.dim, 0) if field.dim else tensor).detach()
    if tensor.shape[0] == size and size in (1, rows.in_order):
        return tensor
    is_whole = len(set(rows.ids[rows.ids >= 0].tolist())) == size
    return sort_rows(rows, (tensor.shape[0],), size).arrange(tensor, 1) if is_whole else None
