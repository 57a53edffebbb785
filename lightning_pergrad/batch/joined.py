"""Batches that join their items' rows end to end, as a molecule's atoms and bonds are. Each item is one example."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.containers import is_graph, nodes_in
from lightning_pergrad.batch.description import Batch, Claims, has_rows
from lightning_pergrad.batch.matching import Column, are_arrays, is_same, values_of
from lightning_pergrad.batch.origin import JoinedRows


def find_rows(fields: list[Column], batch: Any, count: int, needs_owners: bool) -> JoinedRows | None:
    """Whose rows the tensors have, if the batch joins those of `count` items, whose columns are the `fields`.

    The evidence is a tensor that equals a field of all items end to end, or a vector that gives each row's owner.
    Without that vector, a batch whose tensors are all equally long has an example in each row.
    """
    nodes = list(nodes_in(batch))
    tensors = {path: node for path, node in nodes if isinstance(node, Tensor) and node.ndim}
    sizes = set(map(len, tensors.values()))
    if sizes <= {count} or any(is_graph(node) or isinstance(node, PackedSequence) for _, node in nodes):
        return None
    if any(tensor.layout is not torch.strided for tensor in tensors.values()):
        return None
    values = {path: values_of(tensor)[()] for path, tensor in tensors.items()}
    fields = [field for field in fields if are_arrays(field)]
    rows: JoinedRows = {}
    owners: dict[int, Array] = {}
    for path, value in values.items():
        fitting = list(_fitting(fields, value.shape))
        found = next(((field, dim) for field, dim in fitting if is_same(value, np.concatenate(field, dim))), None)
        if found is not None:
            rows[path] = found[1], np.array([each.shape[found[1]] for each in found[0]])
        elif _lists_owners(value, count, fields):
            rows[path], owners[len(value)] = None, np.bincount(value)
        elif fitting and value.dtype.kind in "iu" and value.shape != (count,):
            rows[path] = None  # An index to which each item's offset was added only says which rows meet.
    is_ragged = any(own is not None and (own[1] != 1).any() for own in rows.values())
    if not owners and (needs_owners or len(sizes) == 1 or not is_ragged):
        return None
    for path, value in values.items():
        if path not in rows and len(value) in owners:
            rows[path] = 0, owners[len(value)]
    return rows


def _fitting(fields: list[Column], shape: tuple[int, ...]) -> Iterator[tuple[Column, int]]:
    """The fields, each with a dimension, whose values would have this shape if they were joined along that."""
    for field in fields:
        if all(value.ndim == len(shape) for value in field):
            shapes = np.array([value.shape for value in field])
            is_kept = (shapes == shape).all(0)
            for dim in np.flatnonzero(shapes.sum(0) == shape).tolist():
                if np.delete(is_kept, dim).all():
                    yield field, dim


def _lists_owners(value: Array, count: int, fields: list[Column]) -> bool:
    """Whether the vector counts through the items, and is no label that was repeated for each item's rows."""
    if value.ndim != 1 or value.dtype.kind != "i" or len(value) <= count or (np.diff(value) < 0).any():
        return False
    places = np.arange(count)
    are_labels = any(
        all(each.size == 1 for each in field) and np.array_equal(np.ravel(field), places) for field in fields
    )
    return not are_labels and np.array_equal(np.unique(value), places)


def read_joined(data: Any, dim: int, count: int, rows: JoinedRows) -> Batch | None:
    """`None` if the batch no longer has these rows, as after a hook."""
    claims, tensors = Claims(data, dim), {path: node for path, node in nodes_in(data) if isinstance(node, Tensor)}
    for path, own in rows.items():
        if path not in tensors or (own is not None and not has_rows(tensors[path], own[0], int(own[1].sum()))):
            return None
        if own is None:
            claims.share(tensors[path])
        else:
            claims.add(tensors[path], own[0], np.repeat(np.arange(count), own[1]))
    return claims.batch(count)
