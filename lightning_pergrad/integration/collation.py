"""Establishing, from the one time that a `collate_fn` ran, that it left each item in its own place.

Mostly the items can be found in their examples. If they have been changed, the batch gives clues for `order_evidence`.
"""

import dataclasses
import hashlib
import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.containers import is_plain_list, nodes_in
from lightning_pergrad.batch.description import Batch, BatchFormat, Form
from lightning_pergrad.batch.origin import Origin, UnknownIds
from lightning_pergrad.batch.reading import read_batch
from lightning_pergrad.batch.sequences import IGNORED
from lightning_pergrad.integration.order_evidence import Clues

Collate = Callable[[Any], Any]
#: One value from each item or example: an array, text, or an object of any other kind.
Column = Sequence[Any]
#: Rows are compared by about this many of their values first.
_GLANCE = 256
#: Clues are taken from this many of a batch's items, and from this many values of each.
_BETTORS, _CONTENT = 64, 1024
MOVED = "the collate_fn reorders its items, mixes them or changes them at random"


def check_order(items: Sequence[Any], batch: Any, format: BatchFormat) -> tuple[Origin, Clues | None]:
    """The form in which `batch` has `items`, without ids. If there are clues, their order is still in doubt.

    No batch vouches for another here: a function that sorts by length leaves some batches as they were.
    """
    readings = list(_readings(batch, format, len(items)))
    if not readings:
        raise UnknownIds("the collate_fn gives another number of examples than it gets items")
    if len(items) == 1 or (not format.identifies and len({reading.form for reading, _ in readings}) == 1):
        return readings[0][1], None
    fields, outputs = _columns(items), []
    for reading, origin in readings:
        outputs.append(_columns([reading.example(k) for k in range(len(items))]))
        if _in_order(items, fields, outputs[-1]):
            return origin, None
    if not (format.identifies and fields and outputs[0]) or _is_moved_or_mixed(fields, outputs[0]):
        raise UnknownIds(MOVED)
    return readings[0][1], _clues(fields, outputs[0])


def _readings(batch: Any, format: BatchFormat, count: int) -> Iterator[tuple[Batch, Origin]]:
    """The ways to read `count` examples in a batch. A batch hook may yet move them from rows to `format.dim`."""
    formats = [format] if format.packed or format.examples else []
    formats += [BatchFormat(dim) for dim in dict.fromkeys((format.dim, 0)) if format.examples is None]
    for each in formats:
        for form in Form.STACKED, Form.COLUMNS, Form.ITEMS:
            origin = Origin(count=count, form=form, by_row=format.packed and not each.packed, dim=each.dim)
            try:
                reading = read_batch(batch, each, None, origin)
            except ValueError:
                if each.packed or each.examples:
                    break
                reading = read_batch(batch, each, count, origin)
            if reading.size == count and reading.form in (form, Form.RAGGED):
                if not (each.packed and count > 1 and reading.rows is not None and reading.rows[-1] + 1 == count):
                    yield reading, dataclasses.replace(origin, form=reading.form)
                if reading.form is Form.RAGGED:
                    break


def content_id(item: Any) -> str:
    """Sixteen hexadecimal digits that depend on all that the item holds, and on nothing else."""
    digest = hashlib.sha256()
    for value in _values(item).values():
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).data.cast("B") if value.size else b"")
        else:
            digest.update(repr(value).encode() if isinstance(value, str | tuple | bytes) else pickle.dumps(value, 4))
    return f"#{digest.hexdigest()[:16]}"


def _values(item: Any) -> dict[Any, Any]:
    """The leaves of an item by their paths, with numbers as arrays."""
    values: dict[Any, Any] = {}
    nested: set[Any] = set()
    for path, node in nodes_in(item):
        nested.add(path[:-1] if path else None)
        if isinstance(node, PackedSequence):
            node = node.data
        if isinstance(node, Tensor):
            dense = node if node.layout is torch.strided else node.to_dense()
            values[path] = (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy(force=True)
        elif is_plain_list(node) and not any(issubclass(kind, str) for kind in set(map(type, node))):
            values[path] = np.array(node)
        elif is_plain_list(node) and not all(isinstance(each, str) for each in node):
            values |= {(*path, k): each if isinstance(each, str) else np.array(each) for k, each in enumerate(node)}
        elif node is not None:
            is_number = isinstance(node, int | float | np.number | np.bool_)
            values[path] = np.array(node) if is_number else tuple(node) if is_plain_list(node) else node
    return {path: value for path, value in values.items() if path not in nested}


def _columns(items: Sequence[Any]) -> list[Column]:
    values = [_values(item) for item in items]
    return [[each[path] for each in values] for path in values[0] if all(path in each for each in values)]


def _with_masks_undone(columns: list[Column]) -> Iterator[Column]:
    """A masked language model's input also comes with its labels put back."""
    yield from columns
    integers = [column for column in columns if _are_arrays(column) and column[0].dtype.kind == "i" and column[0].ndim]
    for tokens, labels in itertools.permutations(integers, 2):
        if all(a.shape == b.shape for a, b in zip(tokens, labels, strict=True)) and any(IGNORED in b for b in labels):
            yield [np.where(b == IGNORED, a, b) for a, b in zip(tokens, labels, strict=True)]


def _in_order(items: Sequence[Any], fields: list[Column], outputs: list[Column]) -> bool:
    """The bulk of the examples must be the bulk of the items, and what is found must tell different items apart.

    Labels, ids or raw text that are in order prove nothing about the tokens beside them.
    """
    is_mask = [_are_arrays(rows) and rows[0].dtype == bool and rows[0].ndim > 1 for rows in outputs]
    outputs = [rows for rows, masks in zip(outputs, is_mask, strict=True) if not masks] or outputs
    heaviest, largest = (max(map(_weight, columns), default=0) for columns in (fields, outputs))
    bulk = [field for field in fields if _weight(field) == heaviest]
    rest = [field for field in fields if _weight(field) < heaviest]
    alike, missing, has_bulk = [list(range(len(items)))], [], False
    for field in _with_masks_undone(bulk):
        if (keys := _search([rows for rows in outputs if _weight(rows) == largest], field)) is None:
            missing.append(field)
            continue
        has_bulk, alike = True, [part for group in alike for part in _equal(keys, group)]
        if not alike and heaviest > len(items):
            return True
    # Where items have no more than a number or a text in any field, none of those is their bulk.
    if not has_bulk or (missing and heaviest <= len(items)):
        return False
    if any(_equal(field, group) != [group] for field in missing for group in alike):
        return False
    for field in rest if alike else ():
        if (keys := _search(outputs, field)) is not None:
            alike = [part for group in alike for part in _equal(keys, group)]
    # Items that are the same in everything have the same gradient, whichever place each is in.
    return all(len({content_id(items[k]) for k in group}) == 1 for group in alike)


def _weight(column: Column) -> int:
    """The number of values. A text or an object counts as one."""
    return sum([value.size for value in column]) if _are_arrays(column) else len(column)


def _search(outputs: list[Column], field: Column) -> Column | None:
    return next((keys for rows in _with_masks_undone(outputs) if (keys := _found(rows, field)) is not None), None)


def _are_arrays(column: Column) -> bool:
    return all(isinstance(value, np.ndarray) and value.dtype.kind in "biuf" for value in column)


def _found(rows: Column, field: Column) -> Column | None:
    """If each row holds its item's value, the part of it that shows so."""
    if not (_are_arrays(rows) and _are_arrays(field)):
        same = (a is b or (isinstance(a, str | tuple) and type(a) is type(b) and a == b) for a, b in zip(rows, field))  # noqa: B905
        return rows if all(same) else None
    longest = max(row.size for row in rows)
    if all(_holds(row, value, row.size == longest) for row, value in zip(rows, field, strict=True)):
        return rows
    return _rescaled(rows, field)


def _holds(row: Any, item: Any, may_be_cut: bool) -> bool:
    """Whether the row is the item, allowing for a cast, and for padding or truncation at either end."""
    item = item.reshape(row.shape) if item.size == row.size else item
    if item.ndim != row.ndim or (item.dtype.kind == "f" and row.dtype.kind != "f"):
        return False
    if row.shape == item.shape:
        return _same(row, item)
    shared = [min(a, b) for a, b in zip(row.shape, item.shape, strict=True)]
    starts, ends = tuple(slice(n) for n in shared), tuple(slice(-n or None, None if n else 0) for n in shared)
    for corner in (starts, ends) if may_be_cut or item.shape == tuple(shared) else ():
        if _same(row[corner], item[corner]):
            is_padding = np.ones(row.shape, bool)
            is_padding[corner] = False
            if _same(padding := row[is_padding], padding[:1]):
                return True
    return False


def _same(row: Any, item: Any) -> bool:
    equal = row == (item := item.astype(row.dtype, copy=False))
    return bool(equal.all() or (row.dtype.kind == "f" and (equal | (np.isnan(row) & np.isnan(item))).all()))


def _rescaled(rows: Column, field: Column) -> Column | None:
    """Normalising keeps the order of the items in each feature, or that of the features in each item."""
    shape, step = field[0].shape, 1 + field[0].size // _GLANCE | 1
    if field[0].size < 4 or rows[0].dtype.kind != "f" or any(each.shape != shape for each in field):
        return None
    if len(shape) == 3 and rows[0].shape != shape:  # The channels may have been put first.
        rows = [np.moveaxis(row, 0, -1) for row in rows if row.ndim == 3]
    if len(rows) < len(field) or any(each.shape != shape for each in rows):
        return None
    after, before = (np.stack([each.reshape(-1)[::step] for each in column]).astype(float) for column in (rows, field))
    for axis in (0, 1) if before.shape[1] >= 16 else (0,):
        order = before.argsort(axis)
        rises, rose = (np.sign(np.diff(np.take_along_axis(each, order, axis), axis=axis)) for each in (after, before))
        # Rounding may make two values equal, but never turns them round.
        if ((rises == rose) | (rises == 0)).all() and rises.sum() > 0.9 * rose.sum():
            return list(after)
    return None


def _equal(keys: Column, group: list[int]) -> list[list[int]]:
    """The sets of two or more of `group` whose keys are equal."""
    if not _are_arrays(keys):
        return _sets(group, lambda k: keys[k] if isinstance(keys[k], str | tuple) else id(keys[k]))
    rough = _sets(group, lambda k: keys[k].reshape(-1)[:: 1 + keys[k].size // _GLANCE].tobytes())
    return [same for alike in rough for same in _sets(alike, lambda k: keys[k].tobytes())]


def _sets(group: list[int], key: Callable[[int], Any]) -> list[list[int]]:
    sets = defaultdict(list)
    for member in group:
        sets[key(member)].append(member)
    return [same for same in sets.values() if len(same) > 1]


def _is_moved_or_mixed(fields: list[Column], outputs: list[Column]) -> bool:
    """Whether the bulk of an item is in another's example, or its numbers have changed while their shape has not."""
    field, rows = max(fields, key=_weight), max(outputs, key=_weight)
    if not (_are_arrays(field) and _are_arrays(rows)) or _weight(field) <= len(field):
        return False
    if rows[0].dtype.kind == "f" and all(row.shape == value.shape for row, value in zip(rows, field, strict=True)):
        return True
    lost = next((value for row, value in zip(rows, field, strict=True) if not _holds(row, value, True)), None)
    return lost is None or any(_holds(row, lost, False) for row in rows)


def _clues(fields: list[Column], outputs: list[Column]) -> Clues:
    count, texts = min(len(fields[0]), _BETTORS), [column for column in fields if isinstance(column[0], str | tuple)]
    bulk = max(fields, key=_weight)
    if texts and not (_are_arrays(bulk) and bulk[0].ndim):
        words = [" ".join(_text(column[k]) for column in texts) for k in range(count)]
        contents = [np.frombuffer(f" {text} ".encode(errors="replace"), np.uint8) for text in words]
        lengths = [list(map(len, words)), [len(text.split()) for text in words]]
    else:
        texts, contents = [], [_tokens(value) for value in bulk[:count]]
        lengths = [[value.size if isinstance(value, np.ndarray) else 0 for value in bulk[:count]]] * 2
    sequences = [column[:count] for column in outputs if _are_arrays(column) and column[0].ndim]
    tokens = [column for column in sequences if column[0].dtype.kind in "iu" and _are_tokens(column)]
    # Columns whose lengths go together, as an input's and its shifted labels', count once.
    unpadded = map(_unpadded_lengths, tokens or sorted(sequences, key=_weight)[-1:])
    example_lengths = sum({(each - each[0]).tobytes(): each for each in unpadded}.values(), np.zeros(count, int))
    example_contents = [np.concatenate([_tokens(None), *(_tokens(each[k]) for each in tokens)]) for k in range(count)]
    survivors, labels = _survivors(fields, outputs, counts_ids=not texts)
    contents = [content[:_CONTENT] for content in contents]
    return Clues(np.array(lengths), example_lengths, contents, example_contents, survivors, labels[:count])


def _survivors(
    fields: list[Column], outputs: list[Column], counts_ids: bool
) -> tuple[dict[tuple[int, int], bool], Array]:
    """See `Clues`. Beside text, ids in order say nothing about the tokens, while labels have to go with them."""
    survivors: dict[tuple[int, int], bool] = {}
    labels = [np.zeros(len(fields[0]))]
    for (first, field), (second, output) in itertools.product(_scalars(fields), _scalars(outputs)):
        if np.array_equal(np.sort(field), np.sort(output)):
            is_kept = survivors[first, second] = bool((field == output).all())
            is_id = len(set(field.tolist())) == len(field) and (field == field.round()).all()
            if is_kept and (counts_ids or not is_id):
                labels.append(field)
    # Of two fields with the same values, each is the other out of order.
    placed = {part for pair, is_kept in survivors.items() if is_kept for part in enumerate(pair)}
    survivors = {pair: x for pair, x in survivors.items() if x or placed.isdisjoint(enumerate(pair))}
    return survivors, np.unique(labels, axis=1, return_inverse=True)[1].ravel()


def _scalars(columns: list[Column]) -> list[tuple[int, Array]]:
    """The columns that have one number for each item, by their places."""
    single = (
        (at, column) for at, column in enumerate(columns) if _are_arrays(column) and _weight(column) == len(column)
    )
    return [
        (at, np.array([value.item() for value in column], np.float32)) for at, column in single if column[0].size == 1
    ]


def _text(value: Any) -> str:
    return " ".join(value) if isinstance(value, tuple) else str(value)


def _tokens(value: Any) -> Array:
    is_tokens = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
    return value.ravel()[:_CONTENT].astype(int) if is_tokens else np.empty(0, int)


def _are_tokens(column: Column) -> bool:
    """Not a mask, and not labels of which some are ignored."""
    values = np.concatenate([row.ravel() for row in column])
    return bool(values.size and values.min() >= 0 and values.max() > 1)


def _unpadded_lengths(column: Column) -> Array:
    """Padding is the longest run of one value at either end of a row."""
    sizes = np.array([row.size for row in column])
    if np.ptp(sizes) or not sizes[0]:
        return sizes
    rows = np.stack([row.ravel() for row in column])
    ends = np.stack([rows[:, ::-1], rows])
    runs = np.logical_and.accumulate(ends == ends[..., :1], 2).sum(2)
    if runs.max() < 2:
        return sizes
    side = runs.max(1).argmax()
    padding = ends[side, runs[side] == runs.max(), 0].min()
    return np.asarray(sizes - np.where(ends[side, :, 0] == padding, runs[side], 0))
