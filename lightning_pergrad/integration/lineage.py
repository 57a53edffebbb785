"""Following the rows of a `datasets.Dataset` into the copy that a Trainer makes of it.

TRL's trainers filter, shuffle and pack their dataset while they are being constructed, before any callback hears of
them, and keep neither the original nor a record of what they did. So `watch_datasets` wraps the methods that they use.
A wrapper passes its arguments and its result on untouched, and takes notes only of the dataset that a Trainer was given
and of what is made from that.
"""

import contextlib
import contextvars
import dataclasses
import functools
import gc
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_pergrad.base import library_internals
from lightning_pergrad.base.aliases import Array

#: These give another view of the same table.
_VIEWS = ("filter", "shuffle", "with_format", "select_columns", "remove_columns", "rename_column")
#: The column in which TRL lists the lengths of a packed row's documents.
LENGTHS = "seq_lengths"
#: This many rows are compared to see whether a batched `map` has kept their order.
_COMPARED = 256


@dataclass(frozen=True)
class Lineage:
    """Where the rows of a dataset's table come from."""

    trainer: "weakref.ref[Any]"
    #: The dataset that the Trainer was given.
    given: Any
    #: For each row of the table, its row in `given`. Once they are packed, its number among the packed rows.
    origins: Array
    #: The row in `given` of each packed document, and where each packed row's documents begin among those.
    documents: Array | None = None
    starts: Array | None = None

    def of_rows(self, dataset: Any) -> Array:
        """The `origins` of a dataset's rows, in its own order."""
        return self.origins[places(dataset)]


_LINEAGES: "weakref.WeakKeyDictionary[Any, Lineage]" = weakref.WeakKeyDictionary()
#: The Trainers that have, or may have, made a copy, each with what gives the dataset that it was given.
_GIVEN: "weakref.WeakKeyDictionary[Any, Callable[[], Any]]" = weakref.WeakKeyDictionary()
_IS_INSIDE = contextvars.ContextVar("is_inside", default=False)


def places(dataset: Any) -> Array:
    """Where a dataset's rows are in its table."""
    rows: Array | None = library_internals.table_rows(dataset)
    return np.arange(len(dataset)) if rows is None else rows


def given_to(trainer: Any) -> Any:
    """The dataset that a Trainer was given before it made its copy, or `None`."""
    return _GIVEN[trainer]() if trainer in _GIVEN else None


def lineage_of(dataset: Any, trainer: Any) -> Lineage | None:
    """That of a dataset that `trainer` reads. `None` if the way from the one that it was given is not known."""
    lineage = _LINEAGES.get(dataset)
    if lineage is not None and lineage.trainer() is trainer:
        return lineage
    is_given = trainer not in _GIVEN or _GIVEN[trainer]() is dataset
    return _beginning(dataset, trainer) if is_given else None


@functools.cache
def watch_datasets(trainers: type) -> None:
    """From now on, follow the datasets that are given to instances of this class."""
    import datasets.combine

    earlier = (each for each in gc.get_objects() if issubclass(type(each), trainers))
    _GIVEN.update(dict.fromkeys(filter(library_internals.prepares_its_dataset, earlier), lambda: None))
    watched: list[tuple[Any, str, Callable[..., Lineage | None]]] = [(datasets.Dataset, "map", _mapped)]
    watched += [(datasets.Dataset, name, _viewed) for name in _VIEWS]
    watched += [(datasets.combine, library_internals.CONCATENATE, _widened)]
    for owner, name, derive in watched:
        if hasattr(owner, name):
            setattr(owner, name, _watching(getattr(owner, name), derive, trainers))


def _watching(method: Callable[..., Any], derive: Callable[..., Lineage | None], trainers: type) -> Callable[..., Any]:
    @functools.wraps(method)
    def watch(*args: Any, **kwargs: Any) -> Any:
        if _IS_INSIDE.get():  # The methods call each other.
            return method(*args, **kwargs)
        token = _IS_INSIDE.set(True)
        try:
            result = method(*args, **kwargs)
            with contextlib.suppress(Exception):  # The result then has no lineage, which training says.
                source = args[0][0] if isinstance(args[0], list) else args[0]
                if (lineage := _lineage_before(source, trainers)) is not None:
                    arguments = inspect.signature(method).bind(*args, **kwargs).arguments
                    if (lineage := derive(lineage, source, result, arguments)) is not None:
                        _LINEAGES[result] = lineage
            return result
        finally:
            _IS_INSIDE.reset(token)

    return watch


def _lineage_before(dataset: Any, trainers: type) -> Lineage | None:
    """That of a dataset which is being worked on. It begins if a Trainer further up the stack was given this one."""
    frame = inspect.currentframe()
    while frame is not None:
        name = frame.f_code.co_name
        if name in ("__init__", "get_train_dataloader") and isinstance(trainer := frame.f_locals.get("self"), trainers):
            if name == "__init__" and frame.f_locals.get("train_dataset") is dataset:
                _GIVEN.setdefault(trainer, weakref.ref(dataset))
                return lineage_of(dataset, trainer)
            if vars(trainer).get("train_dataset") is dataset:
                return lineage_of(dataset, trainer)
        frame = frame.f_back
    return _LINEAGES.get(dataset)


def _beginning(dataset: Any, trainer: Any) -> Lineage:
    origins = np.full(len(dataset.data), -1)
    origins[places(dataset)] = np.arange(len(dataset))
    return Lineage(weakref.ref(trainer), dataset, origins)


def _viewed(lineage: Lineage, *_: Any) -> Lineage:
    return lineage


def _in_order(lineage: Lineage, source: Any) -> Lineage:
    """That of a new table with the rows of `source`. Those of the given dataset may share places in its own table."""
    origins = np.arange(len(source)) if source is lineage.given else lineage.of_rows(source)
    return dataclasses.replace(lineage, origins=origins)


def _widened(lineage: Lineage, source: Any, result: Any, arguments: dict[str, Any]) -> Lineage | None:
    is_flat = library_internals.table_rows(result) is None
    return _in_order(lineage, source) if arguments.get("axis") == 1 and is_flat else None


def _mapped(lineage: Lineage, source: Any, result: Any, arguments: dict[str, Any]) -> Lineage | None:
    """A batched function may give any rows, so its results are looked for by their content."""
    if library_internals.table_rows(result) is not None:  # The function gave nothing, so there is no new table.
        return lineage
    lineage, new = _in_order(lineage, source), set(result.column_names) - set(source.column_names)
    if not arguments.get("batched"):
        return lineage
    if LENGTHS in new:
        return _packed(lineage, source, result)
    if {"completion", "label"} <= new:
        halves = [_keys(source, ["prompt", answer]) for answer in ("chosen", "rejected")]
        found = _matched(np.concatenate(halves), _keys(result, ["prompt", "completion"]))
        return None if found is None else dataclasses.replace(lineage, origins=np.tile(lineage.origins, 2)[found])
    return lineage if len(source) == len(result) and _share_a_column(source, result) else None


def _share_a_column(source: Any, result: Any) -> bool:
    """Whether some column that tells the rows apart is as it was."""
    rows = np.unique(np.linspace(0, len(source) - 1, _COMPARED).astype(int)).tolist()
    before, after = (dataset.with_format("arrow")[rows].to_pydict() for dataset in (source, result))
    return any(
        values == after.get(name) and 2 * len(set(map(repr, values))) > len(rows) for name, values in before.items()
    )


def _packed(lineage: Lineage, source: Any, result: Any) -> Lineage | None:
    """A row that is longer than a packed one has been cut short, or split into several documents."""
    names, lengths = source.column_names, result.with_format("arrow")[LENGTHS][:].combine_chunks()
    sizes, starts = lengths.flatten().to_numpy(), lengths.offsets.to_numpy()
    after = []
    for row, own in zip(_sequences(result, names), np.split(sizes, starts[1:-1]), strict=True):
        after += [hash(document.tobytes()) for document in np.split(row, own.cumsum()[:-1])]
    longest, before, rows, is_first = int(sizes.max()), [], [], []
    for number, row in enumerate(_sequences(source, names)):
        for start in range(0, len(row), longest):
            before.append(hash(row[start : start + longest].tobytes()))
            rows.append(number)
            is_first.append(not start)
    kept = np.array(is_first) | (len(before) == len(after))
    if (found := _matched(np.array(before)[kept], np.array(after))) is None:
        return None
    documents = lineage.origins[np.array(rows)[kept][found]]
    return dataclasses.replace(lineage, origins=np.arange(len(result)), documents=documents, starts=starts)


def _tables(dataset: Any, names: Sequence[str]) -> Iterator[Any]:
    yield from dataset.with_format("arrow", columns=list(names)).iter(1000)


def _sequences(dataset: Any, names: Sequence[str]) -> Iterator[Array]:
    """Each row's `[tokens, columns]`."""
    for table in _tables(dataset, names):
        columns = [table[name].combine_chunks() for name in names]
        values = np.stack([column.flatten().to_numpy() for column in columns], 1)
        yield from np.split(values, columns[0].value_lengths().to_numpy().cumsum()[:-1])


def _keys(dataset: Any, names: Sequence[str]) -> Array:
    tables = (zip(*(table[name].to_pylist() for name in names), strict=True) for table in _tables(dataset, names))
    return np.array([hash(repr(row)) for rows in tables for row in rows])


def _matched(before: Array, after: Array) -> Array | None:
    """The place in `before` of each key in `after`, if they are the same keys. Equal ones are paired in order."""
    sources, targets = before.argsort(kind="stable"), after.argsort(kind="stable")
    return sources[targets.argsort()] if np.array_equal(before[sources], after[targets]) else None
