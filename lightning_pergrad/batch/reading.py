"""Choosing the reader for a batch."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_pergrad.base.containers import batch_size_of, children, is_graph, snapshot
from lightning_pergrad.batch import bags, graphs, joined, lists, sequences
from lightning_pergrad.batch.description import LISTED, Batch, BatchFormat, Claims, Cut, Field, Form, describe
from lightning_pergrad.batch.origin import HostValues, Origin, name_of
from lightning_pergrad.tracing.owners import NOBODY, Owners, in_order

_UNKNOWN = Origin()


def read_batch(batch: Any, format: BatchFormat, size: int | None = None, origin: Origin = _UNKNOWN) -> Batch:
    """Describe a batch of any form, or raise a `ValueError` that says what to pass.

    Args:
        size: The number of examples, if the user has given it.
    """
    data = snapshot(batch)
    if format.examples is not None:
        return _read_given(data, format.examples(batch), format.dim, size, HostValues(data, origin.host))
    return _read(data, format, size, origin)


def _read(data: Any, format: BatchFormat, size: int | None, origin: Origin) -> Batch:
    if origin.parts and (found := _read_loaders(data, format, origin, size)):
        return found
    dim = format.dim
    if format.packed:
        return sequences.read_documents(data, dim, HostValues(data, origin.host), origin.documents)
    if origin.joined is not None and origin.count and size in (None, origin.count):
        found = joined.read_joined(data, dim, origin.count, origin.joined)
        if found is not None:
            return found
    if origin.form in LISTED and (found := lists.read_lists(data, dim, size or origin.count, origin.form)):
        return found
    tensors, whole = _contents(data)
    if whole and (found := _read_whole(data, whole, bool(tensors), dim, size, HostValues(data, origin.host))):
        return found
    sizes = {tensor.shape[dim] for tensor in tensors if tensor.ndim > dim}
    if len(sizes) == 1 and (size is None or size in sizes):
        (rows,) = sizes
        if size is None and origin.form is None and (found := _read_unstacked(data, dim, rows, origin.count)):
            return found
        owners = in_order(rows)
        fields = [Field(tensor, dim, owners) for tensor in tensors if tensor.ndim > dim]
        return Batch(rows, tuple(fields), dim, data)
    # Given the size, offsets are only of use to previews, which are not worth a wait.
    may_read_bags = not dim and (size is None or origin.host is not None or all(t.is_cpu for t in tensors))
    for count in dict.fromkeys((size or origin.count, size)):
        found = bags.read_bags(data, count, HostValues(data, origin.host)) if may_read_bags else None
        if found := found or lists.read_lists(data, dim, count, None):
            return found
    if size is None and not sizes and origin.count and origin.form is not None:
        size = origin.count
    return describe(data, batch_size_of(data, dim) if size is None else size, dim)


def _contents(data: Any) -> tuple[list[Tensor], list[Any]]:
    """The tensors of a batch, and the objects in it that know their own examples."""
    tensors, whole, nodes = [], [], [data]
    for node in nodes:
        if isinstance(node, Tensor):
            tensors.append(node)
        elif isinstance(node, PackedSequence) or graphs.is_sparse_graph(node):
            whole.append(node)
        else:
            nodes += [item for _, item in children(node) or ()]
    return tensors, whole


def _read_unstacked(data: Any, dim: int, rows: int, count: int | None) -> Batch | None:
    """The tensors agree on `rows`, but the loader or their shapes may show that those are not the examples."""
    if count is None:
        return lists.read_lists(data, dim, None, None) if rows in (1, 3) and lists.holds_images(data) else None
    found = None if count == rows else lists.read_lists(data, dim, count, None)
    # An input and its targets are no list of examples, unless the loader has found its items in them.
    is_pair = rows == 1 or count == 2 or isinstance(data, tuple)
    return None if found and found.form is Form.ITEMS and is_pair else found


def _read_whole(
    data: Any, whole: list[Any], has_tensors: bool, dim: int, size: int | None, values: HostValues
) -> Batch | None:
    counts = {graphs.count_graphs(n) if is_graph(n) else sequences.count_sequences(n) for n in whole}
    if has_tensors and not (counts := counts - {None}):  # A single graph is then one that all examples share.
        return None
    if size is None and None in counts:
        if len(whole) > 1 and isinstance(data, list) and (found := lists.read_lists(data, dim, None, Form.ITEMS)):
            return found
        raise ValueError(graphs.ONE_GRAPH)
    if size is None and len(counts) > 1:
        raise ValueError(f"The parts of the batch disagree about its size: they have {sorted(counts)}. Pass examples=")  # type: ignore[type-var]
    if (size := counts.pop() if size is None else size if size in counts else None) is None:
        return None
    claims = Claims(data, dim)
    for node in whole:
        if is_graph(node) and graphs.count_graphs(node) == size:
            graphs.claim_graphs(claims, node, size, values)
        elif not is_graph(node) and sequences.count_sequences(node) == size:
            sequences.claim_sequences(claims, node, values)
    return claims.batch(size)


def _read_given(data: Any, given: Any, dim: int, size: int | None, values: HostValues) -> Batch:
    """`given` is what the user's `examples` returned."""
    if not isinstance(given, Mapping) or not all(isinstance(tensor, Tensor) for tensor in given):
        raise ValueError(
            f"examples must return a dict from tensors to the example of each of their rows, not {given!r:.80}"
        )
    claims, least = Claims(data, dim), 0
    for tensor, owners in given.items():
        if owners is None:
            claims.share(tensor)
            continue
        ids = values(owners) if isinstance(owners, Tensor) else np.asarray(owners)
        shape = tensor.shape[dim : dim + ids.ndim]
        fits = len(shape) == ids.ndim > 0 and all(n in (1, m) for n, m in zip(ids.shape, shape, strict=True))
        if not fits or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < NOBODY)):
            raise ValueError(
                f"examples must give an integer from -1 up for each row of a tensor of shape {tuple(tensor.shape)}, "
                f"not {ids.dtype} of shape {ids.shape}"
            )
        claims.add(tensor, dim, np.broadcast_to(ids, shape).astype(int))
        least = max(least, int(ids.max(initial=0)) + 1 if ids.size else 0)
    for owners in given.values():
        if isinstance(owners, Tensor) and owners not in given:
            claims.share(owners)
    if size is None:
        sizes = sorted({tensor.shape[dim] for tensor in claims.unclaimed() if tensor.ndim > dim}) or [least]
        if len(sizes) > 1:
            raise ValueError(
                f"The tensors that examples leaves out must have a row for each example, but they have {sizes} rows. "
                "Give their owners too, or None for one that all examples share"
            )
        (size,) = sizes
    if least > size:
        raise ValueError(f"examples names example {least - 1}, but the rest of the batch has {size} examples")
    return claims.batch(size)


def _read_loaders(data: Any, format: BatchFormat, origin: Origin, given: int | None) -> Batch | None:
    """Batches of one size have their examples in common, and others follow each other."""
    try:
        found = [(path, functools.reduce(operator.getitem, path, data), own) for path, own in origin.parts]
    except (LookupError, TypeError):  # A hook has rearranged the batch.
        return None
    # A given size is that of each loader's batch, unless the loader has drawn another number of samples.
    sized = ((path, node, own, given if own.count in (None, given) else None) for path, node, own in found)
    parts = [(name_of(path), _read(node, format, size, own)) for path, node, own, size in sized if node is not None]
    parts = [(name, part) for name, part in parts if part.size]
    is_joint = len({part.size for _, part in parts}) == 1 and not origin.unequal
    fields: list[Field] = []
    cuts, size = {}, 0
    for _, part in parts:
        start = 0 if is_joint else size
        size, cuts[id(part.data)] = start + part.size, _within(part, start)
        fields += [field._replace(rows=_shifted(field.rows, start)) for field in part.fields]
    if is_joint and all(part.is_stacked for _, part in parts):
        return dataclasses.replace(describe(data, size, format.dim), parts=tuple(parts))
    return Batch(size, tuple(fields), format.dim, data, Form.RAGGED, cuts, parts=tuple(parts))


def _shifted(rows: Owners, start: int) -> Owners:
    return Owners(np.where(rows.ids >= 0, rows.ids + start, rows.ids))


def _within(part: Batch, start: int) -> Cut:
    return lambda position: part.example(position - start) if 0 <= position - start < part.size else None
