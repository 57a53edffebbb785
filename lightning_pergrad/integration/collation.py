"""Establishing, for each batch, that a `collate_fn` left each item in its own place."""

import contextlib
import copy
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

from lightning_pergrad.base.containers import is_plain_list, map_batch, nodes_in
from lightning_pergrad.batch.description import Batch, BatchFormat, Form
from lightning_pergrad.batch.origin import Origin, UnknownIds
from lightning_pergrad.batch.reading import read_batch
from lightning_pergrad.batch.sequences import IGNORED
from lightning_pergrad.integration.rewinding import rewound

Collate = Callable[[Any], Any]
#: One value from each item or example: an array, text, or an object of any other kind.
Column = Sequence[Any]
#: Rows are compared by about this many of their values first.
_GLANCE = 256
#: After this many failures in a row, items are no longer collated alone.
_ATTEMPTS = 8
_MOVED = "the collate_fn reorders its items, mixes them or changes them at random"


class OrderCheck:
    """Looks for each item in its example. If the collation has changed them, it collates each alone and looks for that.

    No batch vouches for another: a function that sorts by length leaves some batches as they were.
    """

    def __init__(self, collate: Collate, format: BatchFormat) -> None:
        self._collate, self._format, self._failures = collate, format, 0

    def origin(self, items: Sequence[Any], batch: Any) -> Origin:
        """The form in which `batch` has `items` in their order. It has no ids yet."""
        readings = list(_readings(batch, self._format, len(items)))
        if not self._format.identifies and len({reading.form for reading, _ in readings}) == 1:
            return readings[0][1]
        if not readings:
            raise UnknownIds("the collate_fn gives another number of examples than it gets items")
        examples = [[reading.example(k) for k in range(len(items))] for reading, _ in readings]
        for (_, origin), own in zip(readings, examples, strict=True):
            if _in_order(items, own):
                return origin
        if self._failures < _ATTEMPTS and self._format.identifies:
            self._failures += 1
            alone = collated_alone(self._collate, items)
            for (_, origin), own in zip(readings, examples, strict=True):
                with contextlib.suppress(ValueError):
                    if _in_order([only_example(each, self._format, origin) for each in alone], own):
                        self._failures = 0
                        return origin
        raise UnknownIds(_MOVED)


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


def collated_alone(collate: Collate, items: Sequence[Any]) -> list[Any]:
    """A batch of each item by itself. The items, the random streams and the function's state are left as they were."""
    with rewound(collate):
        try:
            return [collate([map_batch(_copied, item)]) for item in items]
        except Exception as error:
            raise UnknownIds(f"the collate_fn raises {type(error).__name__} for a single item") from error


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    return copy.copy(value) if is_plain_list(value) else copy.deepcopy(value)


def only_example(batch: Any, format: BatchFormat, origin: Origin) -> Any:
    """The example of a batch of one item, which has the form of `origin`."""
    format = BatchFormat(origin.dim, format.packed and not origin.by_row, format.examples)
    return read_batch(batch, format, 1, Origin(count=1, form=origin.form)).example(0)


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


def _in_order(items: Sequence[Any], examples: Sequence[Any]) -> bool:
    """The bulk of the examples must be the bulk of the items, and what is found must tell different items apart.

    Labels, ids or raw text that are in order prove nothing about the tokens beside them.
    """
    fields, outputs = _columns(items), _columns(examples)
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
    """Normalising keeps the order of the items in each feature, even where it goes by the batch's own statistics."""
    shape, step = field[0].shape, 1 + field[0].size // _GLANCE | 1
    if len(rows) < 2 or field[0].size < 4 or rows[0].dtype.kind != "f":
        return None
    if any(each.shape != shape for each in (*rows, *field)):
        return None
    after, before = (np.stack([each.reshape(-1)[::step] for each in column]).astype(float) for column in (rows, field))
    order = before.argsort(0)
    rises, rose = (np.sign(np.diff(np.take_along_axis(each, order, 0), axis=0)) for each in (after, before))
    # Rounding may make two values equal, but never turns them round.
    return list(after) if ((rises == rose) | (rises == 0)).all() and rises.sum() > 0.9 * rose.sum() else None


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
