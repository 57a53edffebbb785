"""Sequences of unequal lengths in one tensor: packed documents, and `PackedSequence`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_pergrad.base.containers import nodes_in
from lightning_pergrad.batch.description import Batch, Claims, Field, has_rows, rows_of
from lightning_pergrad.batch.origin import HostValues
from lightning_pergrad.tracing.owners import NOBODY, Ids, Owners

IGNORED = -100
_POSITIONS = "position_ids"
_ENDS = ("cu_seqlens", "cu_seqlens_q", "cu_seq_lens_q", "cu_seqlens_k", "cu_seq_lens_k")
#: These only say where documents lie. Anchored, a running sum along them would count as a mix of documents.
_STRUCTURE = (_POSITIONS, "attention_mask", "seq_idx")


def read_documents(data: Any, dim: int, values: HostValues, counts: Sequence[int] | None = None) -> Batch:
    """The documents of packed rows, in the order of the rows. Padding goes with the document beside it.

    Args:
        counts: The number of documents in each of the loader's items, if that is known.
    """
    named = _named(data)
    if (starts := _starts(named, values, counts)) is None:
        raise ValueError(
            f"With packed=True the batch must hold position_ids or cu_seqlens, but it has {list(named) or 'no keys'}"
        )
    claims, ids = Claims(data, dim), starts.cumsum().reshape(starts.shape) - 1
    for path, tensor in nodes_in(data):
        if not isinstance(tensor, Tensor):
            continue
        key, is_flat = path[-1], len(ids) == 1 and tensor.shape[:1] == (ids.size,) != (1,)
        if key in _ENDS or not (is_flat or tensor.shape[:2] == ids.shape):
            if key in _ENDS or key in _STRUCTURE or has_rows(tensor, dim, len(ids)):
                claims.share(tensor)
            continue
        own = ids.ravel() if is_flat else ids
        claims.cuts[id(tensor)] = functools.partial(rows_of, tensor, 0, own)
        if key == "labels" and tensor.ndim == own.ndim and not tensor.is_floating_point():
            # Shifted, a document's first label meets the last token of the one before. If ignored, it is nobody's.
            own = np.where(starts.reshape(own.shape) & (values(tensor) == IGNORED), NOBODY, own)
        if key not in _STRUCTURE:
            claims.fields.append(Field(tensor, 0, Owners(own)))
    return dataclasses.replace(claims.batch(int(starts.sum())), rows=starts.nonzero()[0], documents=ids)


def looks_packed(data: Any, values: HostValues) -> bool:
    """Whether some row has more than one document."""
    starts = _starts(_named(data), values)
    return starts is not None and int(starts.sum()) > len(starts)


def has_documents(data: Any) -> bool:
    """Whether a batch says where its documents begin."""
    return not _named(data).keys().isdisjoint([_POSITIONS, *_ENDS])


def _named(data: Any) -> dict[str, Tensor]:
    return {p[-1]: node for p, node in nodes_in(data) if p and isinstance(p[-1], str) and isinstance(node, Tensor)}


def _starts(named: dict[str, Tensor], values: HostValues, counts: Sequence[int] | None = None) -> Ids | None:
    """`[rows, tokens]`: whether a document starts there."""
    ends = next((named[key] for key in _ENDS if key in named), None)
    positions = named.get(_POSITIONS)
    if ends is not None and (ends.ndim == 1 or positions is None):
        starts = _starts_from_ends(np.atleast_2d(values(ends)), named)
    elif positions is not None and positions.ndim in (1, 2):
        steps = np.atleast_2d(values(positions))
        starts = np.diff(steps, prepend=steps[:, :1]) <= 0
    else:
        return None
    mask, tokens = (named.get(key) for key in ("attention_mask", "input_ids"))
    by_row = np.array([sum(counts or ())] if len(starts) == 1 else counts or ())
    if counts and len(by_row) == len(starts) and np.isin(starts.sum(1) - by_row, (0, 1)).all():
        starts &= starts.cumsum(1) <= by_row[:, None]  # One more is the padding, which has positions of its own.
    elif mask is not None and mask.shape == starts.shape and (real := values(mask) != 0).size and not real.all():
        starts &= real & (real.cumsum(1) > 1)
    elif tokens is not None and tokens.shape == starts.shape:
        # Without a mask, padding is a run of one token to the end of the row.
        tail = (values(tokens) == values(tokens)[:, -1:])[:, ::-1].cumprod(1)[:, ::-1] > 0
        starts &= ~(tail & tail[:, -2:].all(1, keepdims=True))
        if len(starts) > 1 and (labels := named.get("labels")) is not None and labels.shape == starts.shape:
            starts[:, -1] &= values(labels)[:, -1] != IGNORED  # A run of one.
    starts[:, :1] = True
    return starts


def _starts_from_ends(ends: Ids, named: dict[str, Tensor]) -> Ids:
    """`ends` has a row for each of the batch's, or one that counts through them all."""
    total, shapes = int(ends.max()), [tuple(t.shape) for key, t in named.items() if key not in _ENDS and t.ndim]
    grids = [shape[:2] for shape in shapes if len(shape) > 1]
    fitting = [grid for grid in grids if grid[0] * grid[1] == total * len(ends)]
    fitting += [(1, total) for shape in shapes if shape[0] == total and len(ends) == 1]
    fitting += [grid for grid in grids if grid[0] == len(ends) and grid[1] >= total]
    if not fitting:
        raise ValueError(f"cu_seqlens ends at {total}, but no tensor of the batch has that many tokens")
    starts = np.zeros(fitting[0], bool)
    for row, own in zip(starts.reshape(len(ends), -1), ends, strict=True):
        row[own[(own >= 0) & (own < own.max())]] = True
    return starts


def count_sequences(packed: PackedSequence) -> int:
    return int(packed.batch_sizes[0])


def claim_sequences(claims: Claims, packed: PackedSequence, values: HostValues) -> None:
    """Each time step has a row for each sequence that is still going, longest first."""
    ranks = np.nonzero(np.arange(count_sequences(packed)) < values(packed.batch_sizes)[:, None])[1]
    claims.add(packed.data, 0, ranks if packed.sorted_indices is None else values(packed.sorted_indices)[ranks])
    claims.cuts[id(packed)] = claims.cuts[id(packed.data)]
