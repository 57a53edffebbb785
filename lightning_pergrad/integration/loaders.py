"""A view of a `DataLoader` that tells which samples each of its batches was made from."""

import copy
import dataclasses
import functools
import inspect
import operator
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from lightning_pergrad.base import library_internals
from lightning_pergrad.base.containers import field_of, nodes_in, snapshot
from lightning_pergrad.base.containment import contain, surround
from lightning_pergrad.base.reasons import first_line
from lightning_pergrad.batch import fingerprints
from lightning_pergrad.batch.description import BatchFormat, Form, describe
from lightning_pergrad.batch.matching import columns_of, content_id
from lightning_pergrad.batch.mixtures import concatenation_in
from lightning_pergrad.batch.order_evidence import Clues, OrderEvidence
from lightning_pergrad.batch.origin import Origin, UnknownIds
from lightning_pergrad.batch.reading import read_batch
from lightning_pergrad.integration.collation import MOVED, Collate, check_order
from lightning_pergrad.integration.dataset_reader import read_samples_anew, search_samples
from lightning_pergrad.samples.evidence import Reader

RUNNING = "the loader was already running, or its batch could not be followed"
_STOCK = ("torch.", "torchdata.")
_STOCK_COLLATES = (default_collate, default_convert)
_WHOLE_BATCHES = "the loader has batch_size=None, so each of its items is a whole batch"


class Delivery(NamedTuple):
    batch: Any
    origins: Mapping[BatchFormat, Origin]

    def origin(self, format: BatchFormat) -> Origin:
        return self.origins.get(format) or Origin(why=RUNNING)


@dataclasses.dataclass(frozen=True)
class _Checked:
    origin: Origin
    clues: Clues | None = None


class _Labelled(NamedTuple):
    """A tuple, so that the loader pins the batch in it."""

    batch: Any
    origins: list[_Checked]


class _LabellingCollate:
    """Runs in the loader's workers in place of `collate`, so that what is known of a batch travels with it."""

    def __init__(self, collate: Collate, formats: Sequence[BatchFormat], is_stream: bool, is_batched: bool) -> None:
        self._collate, self._formats, self._is_stream, self._is_batched = collate, list(formats), is_stream, is_batched

    def __reduce__(self) -> Any:
        formats = list(map(_for_another_process, self._formats))
        return type(self), (self._collate, formats, self._is_stream, self._is_batched)

    def __call__(self, items: Any) -> Any:
        # Reading the indices from the caller leaves the sampler and the dataset as they are.
        caller = getattr(inspect.currentframe(), "f_back", None)
        return surround(_pass_over, self._collate, lambda collate, items: self._label(collate, items, caller), items)

    def _label(self, collate: Collate, items: Any, caller: Any) -> _Labelled:
        indices = library_internals.indices_in(caller)
        kept = items
        if self._is_batched and isinstance(items, Iterator):
            items = _noting(items, kept := [])
        elif self._collate not in _STOCK_COLLATES:
            kept = list(map(snapshot, items)) if isinstance(items, list) else snapshot(items)
        batch = collate(items)
        return _Labelled(batch, [self._check(format, indices, kept, batch) for format in self._formats])

    def _check(self, format: BatchFormat, indices: Any, fetched: Any, batch: Any) -> _Checked:
        # The items are the user's, and whatever is odd about them only means that their ids are not established.
        count = len(fetched) if self._is_batched and isinstance(fetched, list) else None
        try:
            if self._is_batched or not self._is_stream:
                return self._match(format, indices, fetched, batch)
            if not format.identifies:
                raise UnknownIds(_WHOLE_BATCHES)
            described = read_batch(batch, format)
            return _Checked(Origin([content_id(described.example(k)) for k in range(described.size)], dim=format.dim))
        except UnknownIds as error:
            return _Checked(Origin(why=str(error), count=count or None))
        except Exception as error:
            why = f"the batch could not be matched to its items ({first_line(error)})"
            return _Checked(Origin(why=why, count=count or None))

    def _match(self, format: BatchFormat, indices: Any, fetched: Any, batch: Any) -> _Checked:
        """The origin of a batch that was made of what the dataset gave for these `indices`."""
        if not (self._is_batched or _is_list_of_indices(indices)):
            raise UnknownIds(_WHOLE_BATCHES)
        count = len(fetched if self._is_stream else indices)
        lacking = [key for key in format.carried if field_of(batch, key) is None]
        identifies = format.identifies or format.needs_indices or bool(lacking)
        ids = None
        if identifies:
            ids = list(map(content_id, fetched)) if self._is_stream else _ids(indices)
        has_prints = format.identifies and not self._is_stream and not format.in_order
        if self._collate is default_convert:
            prints = fingerprints.of_batch(batch, count) if has_prints and not format.dim else None
            return _Checked(Origin(ids, count=count, dim=format.dim, by_row=format.packed, prints=prints))
        items = _items_in(fetched, count, self._is_batched)
        carried = {key: [field_of(item, key) for item in items] for key in lacking}
        columns = {key: values for key, values in carried.items() if any(value is not None for value in values)}
        if format.in_order:
            form = Form.RAGGED if format.packed or format.examples else Form.STACKED
            return _Checked(Origin(ids, form=form, columns=columns))
        if self._collate is default_collate:
            form = Form.RAGGED if format.examples else Form.STACKED
            prints = fingerprints.of_batch(batch, count) if has_prints else None
            return _Checked(Origin(ids, count=count, form=form, by_row=format.packed, prints=prints))
        fields = columns_of(items)
        origin, rows, clues = check_order(items, fields, batch, dataclasses.replace(format, identifies=identifies))
        if rows is None:
            return _Checked(dataclasses.replace(origin, columns=dict.fromkeys(columns)))
        prints = fingerprints.of_items(fields, count) if has_prints else None
        return _Checked(dataclasses.replace(origin, ids=ids, columns=columns, prints=prints).taken(rows), clues)


def _is_list_of_indices(index: Any) -> bool:
    """Whether a sampler has asked the dataset for a whole batch. A tuple may be one key."""
    if isinstance(index, Tensor | np.ndarray):
        index = index.tolist()
    return isinstance(index, list | range) and all(
        hasattr(each, "__index__") and type(each) is not bool for each in index
    )


def _items_in(fetched: Any, count: int, is_batched: bool) -> Sequence[Any]:
    """A dataset that is asked for `count` indices at once gives a list of items, or has stacked them already."""
    is_list = isinstance(fetched, list) and len(fetched) == count
    if is_list and is_batched:
        return list(fetched)
    arrays = (node for _, node in nodes_in(fetched) if isinstance(node, Tensor | np.ndarray))
    if {array.shape[:1] for array in arrays} == {(count,)}:
        stacked = describe(fetched, count, 0)
        return [stacked.example(k) for k in range(count)]
    if is_list:
        return list(fetched)
    raise UnknownIds("the dataset does not give an item, or a row, for each index")


def _pass_over(error: Exception) -> None:
    """The batch goes on without its origin, which the step then says."""


def _noting(items: Iterator[Any], kept: list[Any]) -> Iterator[Any]:
    for item in items:
        contain(_pass_over, lambda item: kept.append(snapshot(item)), item)
        yield item


def _ids(indices: Any) -> list[int | str]:
    indices = indices.tolist() if isinstance(indices, Tensor | np.ndarray) else indices
    return list(indices) if set(map(type, indices)) == {int} else list(map(_plain, indices))


def _plain(index: Any) -> int | str:
    try:
        return operator.index(index)
    except TypeError:
        return str(index)


def _for_another_process(format: BatchFormat) -> BatchFormat:
    """A worker that is spawned cannot be sent a lambda."""
    try:
        pickle.dumps(format)
    except Exception:
        return dataclasses.replace(format, examples=_cannot_be_sent)
    return format


def _cannot_be_sent(batch: Any) -> Any:
    raise UnknownIds("examples= cannot be pickled for the loader's workers")


class _Unlabelling:
    """Mixed into the loader's own iterator, which may outlast the fit."""

    pergrad_tap: "weakref.ref[Tapped]"
    pergrad_formats: list[BatchFormat]

    def __next__(self) -> Any:
        result = super().__next__()  # type: ignore[misc]
        if not isinstance(result, _Labelled):
            return result
        contain(_pass_over, self._deliver, *result)
        return result.batch

    def _deliver(self, batch: Any, checked: list[_Checked]) -> None:
        if (tapped := self.pergrad_tap()) is not None:
            tapped.deliver(batch, dict(zip(self.pergrad_formats, checked, strict=True)))


class Tapped:
    """Shares its attributes with the `original`, which can still be iterated by itself."""

    __slots__ = ("deliveries", "formats", "original")
    original: DataLoader[Any]
    #: The ways in which its batches are read, each with the record of the `collate_fn`.
    formats: dict[BatchFormat, OrderEvidence]
    #: The latest batches. The Trainer may fetch one ahead.
    deliveries: deque[Delivery]

    def _get_iterator(self) -> Any:
        return surround(
            _pass_over, functools.partial(library_internals.new_iterator, self.original), self._labelled_iterator
        )

    def _labelled_iterator(self, get_iterator: Callable[[], Any]) -> Any:
        loader, collate = self.original, self.original.collate_fn
        is_stream, is_batched = isinstance(loader.dataset, IterableDataset), library_internals.is_batching(loader)
        formats = list(self.formats)
        if concatenation_in(loader.dataset) is not None:  # Its parts are the groups.
            formats = [dataclasses.replace(format, needs_indices=True) for format in formats]
        vars(loader)["collate_fn"] = _LabellingCollate(collate, formats, is_stream, is_batched)
        try:
            iterator = get_iterator()
        finally:
            vars(loader)["collate_fn"] = collate
        iterator.__class__ = type(type(iterator).__name__, (_Unlabelling, type(iterator)), {})
        iterator.pergrad_tap, iterator.pergrad_formats = weakref.ref(self), list(self.formats)
        return iterator

    def deliver(self, batch: Any, checked: Mapping[BatchFormat, _Checked]) -> None:
        origins = {}
        for format, each in checked.items():
            origin = each.origin
            if each.clues is not None:
                evidence = self.formats.setdefault(format, OrderEvidence())
                origin = dataclasses.replace(origin, is_confirmed=evidence.is_confirmed)
                if not evidence.add(each.clues, origin.ids or ()):
                    columns = dict.fromkeys(origin.columns)
                    origin = dataclasses.replace(origin, ids=None, columns=columns, why=MOVED, is_confirmed=None)
            # Moving a batch to the device may replace the tensors in its containers.
            origins[format] = origin if origin.is_plain else dataclasses.replace(origin, host=snapshot(batch))
        self.deliveries.append(Delivery(batch, origins))

    def delivery_of(self, batch: Any) -> Delivery | None:
        for delivery in list(self.deliveries)[::-1]:
            if delivery.batch is batch:
                return delivery
        return None

    def reader(self, format: BatchFormat, sample_id: Any, needs_examples: bool) -> Reader | None:
        """What reads samples anew, by index or by the key `sample_id`. With `needs_examples`, raw items will not do."""
        loader, origins = self.original, [delivery.origin(format) for delivery in self.deliveries]
        is_stock = loader.collate_fn is default_collate
        if isinstance(loader.dataset, IterableDataset) or not library_internals.is_batching(loader):
            return None
        if (needs_examples and not is_stock) or callable(sample_id):
            return None
        if sample_id is None:
            are_indices = any(origin.ids is not None and origin.dim == format.dim for origin in origins)
            return functools.partial(read_samples_anew, loader, format) if are_indices else None
        # Another collate_fn may put other ids in the batch than the items have.
        items_have_ids = is_stock or any(origin.columns.get(sample_id) is not None for origin in origins)
        items_are_examples = not (format.packed or format.examples or format.dim)
        return functools.partial(search_samples, loader, sample_id) if items_have_ids and items_are_examples else None

    def __reduce_ex__(self, _: Any) -> Any:
        return copy.copy, (self.original,)


def why_untapped(loader: Any) -> str | None:
    kind = type(loader)
    if not issubclass(kind, DataLoader):
        return f"the batches come from a {kind.__name__}, not a DataLoader"
    is_stock = all(getattr(kind, name).__module__.startswith(_STOCK) for name in library_internals.ITERATION_METHODS)
    return None if is_stock else f"{kind.__name__} has its own way of iterating"


def tap(loader: Any, format: BatchFormat) -> Any:
    """A `Tapped` loader of the same class, or `loader` itself if there is a reason `why_untapped`."""
    tapped: Any = loader
    if not isinstance(loader, Tapped):
        if why_untapped(loader) is not None:
            return loader
        tapped = object.__new__(_tapped_class(loader.__class__))
        tapped.__dict__ = loader.__dict__
        tapped.original, tapped.formats, tapped.deliveries = loader, {}, deque(maxlen=2)
        if isinstance(iterator := library_internals.persistent_iterator(loader), _Unlabelling):  # From an earlier fit.
            iterator.pergrad_tap = weakref.ref(tapped)
    tapped.formats.setdefault(format, OrderEvidence())
    return tapped


@functools.cache
def _tapped_class(kind: Any) -> type:
    return type(kind.__name__, (Tapped, kind), {})
