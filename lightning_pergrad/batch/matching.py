"""Finding items in the examples that were made of them, by their values.

Both sides are taken apart into columns. An item is found if its example holds it but for a cast, padding, masking or
normalising. Where the values are new, as after tokenising, `clues` takes over.
"""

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

from lightning_pergrad.base.containers import is_plain_list, nodes_in
from lightning_pergrad.batch.sequences import IGNORED

#: One value from each item or example: an array, text, or an object of any other kind.
Column = Sequence[Any]
#: Rows are compared by about this many of their values first.
_GLANCE = 256


def content_id(item: Any) -> str:
    """Sixteen hexadecimal digits that depend on all that the item holds, and on nothing else."""
    digest = hashlib.sha256()
    for value in values_of(item).values():
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).data.cast("B") if value.size else b"")
        else:
            digest.update(repr(value).encode() if isinstance(value, str | tuple | bytes) else pickle.dumps(value, 4))
    return f"#{digest.hexdigest()[:16]}"


def values_of(item: Any) -> dict[Any, Any]:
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


def columns_of(items: Sequence[Any]) -> list[Column]:
    values = [values_of(item) for item in items]
    return [[each[path] for each in values] for path in values[0] if all(path in each for each in values)]


def _with_masks_undone(columns: list[Column]) -> Iterator[Column]:
    """A masked language model's input also comes with its labels put back."""
    yield from columns
    integers = [column for column in columns if are_arrays(column) and column[0].dtype.kind == "i" and column[0].ndim]
    for tokens, labels in itertools.permutations(integers, 2):
        if all(a.shape == b.shape for a, b in zip(tokens, labels, strict=True)) and any(IGNORED in b for b in labels):
            yield [np.where(b == IGNORED, a, b) for a, b in zip(tokens, labels, strict=True)]


def are_in_order(items: Sequence[Any], fields: list[Column], outputs: list[Column]) -> bool:
    """The bulk of the examples must be the bulk of the items, and what is found must tell different items apart.

    Labels, ids or raw text that are in order prove nothing about the tokens beside them.
    """
    is_mask = [are_arrays(rows) and rows[0].dtype == bool and rows[0].ndim > 1 for rows in outputs]
    outputs = [rows for rows, masks in zip(outputs, is_mask, strict=True) if not masks] or outputs
    heaviest, largest = (max(map(weight, columns), default=0) for columns in (fields, outputs))
    bulk = [field for field in fields if weight(field) == heaviest]
    rest = [field for field in fields if weight(field) < heaviest]
    alike, missing, has_bulk = [list(range(len(items)))], [], False
    for field in _with_masks_undone(bulk):
        if (keys := _search([rows for rows in outputs if weight(rows) == largest], field)) is None:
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


def weight(column: Column) -> int:
    """The number of values. A text or an object counts as one."""
    return sum([value.size for value in column]) if are_arrays(column) else len(column)


def _search(outputs: list[Column], field: Column) -> Column | None:
    return next((keys for rows in _with_masks_undone(outputs) if (keys := _found(rows, field)) is not None), None)


def are_arrays(column: Column) -> bool:
    return all(isinstance(value, np.ndarray) and value.dtype.kind in "biuf" for value in column)


def _found(rows: Column, field: Column) -> Column | None:
    """If each row holds its item's value, the part of it that shows so."""
    if not (are_arrays(rows) and are_arrays(field)):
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
        return is_same(row, item)
    shared = [min(a, b) for a, b in zip(row.shape, item.shape, strict=True)]
    starts, ends = tuple(slice(n) for n in shared), tuple(slice(-n or None, None if n else 0) for n in shared)
    for corner in (starts, ends) if may_be_cut or item.shape == tuple(shared) else ():
        if is_same(row[corner], item[corner]):
            is_padding = np.ones(row.shape, bool)
            is_padding[corner] = False
            if is_same(padding := row[is_padding], padding[:1]):
                return True
    return False


def is_same(row: Any, item: Any) -> bool:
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
    if not are_arrays(keys):
        return _sets(group, lambda k: keys[k] if isinstance(keys[k], str | tuple) else id(keys[k]))
    rough = _sets(group, lambda k: keys[k].reshape(-1)[:: 1 + keys[k].size // _GLANCE].tobytes())
    return [same for alike in rough for same in _sets(alike, lambda k: keys[k].tobytes())]


def _sets(group: list[int], key: Callable[[int], Any]) -> list[list[int]]:
    sets = defaultdict(list)
    for member in group:
        sets[key(member)].append(member)
    return [same for same in sets.values() if len(same) > 1]


def is_moved_or_mixed(fields: list[Column], outputs: list[Column]) -> bool:
    """Whether the bulk of an item is in another's example, or its numbers have changed while their shape has not."""
    field, rows = max(fields, key=weight), max(outputs, key=weight)
    if not (are_arrays(field) and are_arrays(rows)) or weight(field) <= len(field):
        return False
    if rows[0].dtype.kind == "f" and all(row.shape == value.shape for row, value in zip(rows, field, strict=True)):
        return True
    lost = next((value for row, value in zip(rows, field, strict=True) if not _holds(row, value, True)), None)
    return lost is None or any(_holds(row, lost, False) for row in rows)
