"""A view of a `DataLoader` that tells which samples each of its batches was made from."""

import copy
import dataclasses
import functools
import operator
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_pergrad.backward.sandbox import streams_rewound
from lightning_pergrad.base.containers import snapshot
from lightning_pergrad.base.containment import contain, surround
from lightning_pergrad.base.reasons import first_line
from lightning_pergrad.batch.description import BatchFormat, Form
from lightning_pergrad.batch.origin import Origin, UnknownIds
from lightning_pergrad.batch.reading import read_batch
from lightning_pergrad.integration.collation import Collate, OrderCheck, collated_alone, content_id, only_example

RUNNING = "the loader was already running, or its batch could not be followed"
_STOCK = ("torch.", "torchdata.")


class Delivery(NamedTuple):
    batch: Any
    origins: Mapping[BatchFormat, Origin]

    def origin(self, format: BatchFormat) -> Origin:
        return self.origins.get(format) or Origin(why=RUNNING)


class _Labelled(NamedTuple):
    """A tuple, so that the loader pins the batch in it."""

    batch: Any
    origins: list[Origin]


class _LabellingCollate:
    """Runs in the loader's workers in place of `collate`, so that what is known of a batch travels with it."""

    def __init__(self, collate: Collate, formats: Sequence[BatchFormat], is_stream: bool, is_batched: bool) -> None:
        self._collate, self._is_stream, self._is_batched = collate, is_stream, is_batched
        self._checks = [(format, OrderCheck(collate, format)) for format in formats]

    def __reduce__(self) -> Any:
        formats = [_for_another_process(format) for format, _ in self._checks]
        return type(self), (self._collate, formats, self._is_stream, self._is_batched)

    def __call__(self, items: Any) -> Any:
        # The caller is the loader's fetcher. Reading the indices there leaves the sampler and the dataset as they are.
        indices = sys._getframe(1).f_locals.get("possibly_batched_index")
        return surround(_pass_over, self._collate, lambda collate, items: self._label(collate, items, indices), items)

    def _label(self, collate: Collate, items: Any, indices: Any) -> _Labelled:
        kept: list[Any] | None = None
        if self._is_batched and isinstance(items, Iterator):
            items = _noting(items, kept := [])
        elif self._is_batched and isinstance(items, list):
            kept = items if self._collate is default_collate else list(map(snapshot, items))
        batch = collate(items)
        return _Labelled(batch, [self._origin(format, check, indices, kept, batch) for format, check in self._checks])

    def _origin(self, format: BatchFormat, check: OrderCheck, indices: Any, items: Any, batch: Any) -> Origin:
        # The items are the user's, and whatever is odd about them only means that their ids are not established.
        count = len(items) if items else None
        try:
            if not self._is_batched and self._is_stream and format.identifies:
                described = read_batch(batch, format)
                return Origin([content_id(described.example(k)) for k in range(described.size)], dim=format.dim)
            if not self._is_batched:
                raise UnknownIds("the loader has batch_size=None, so each of its items is a whole batch")
            if not items or not (self._is_stream or (hasattr(indices, "__len__") and len(indices) == len(items))):
                raise UnknownIds("the dataset's __getitems__ does not give a list with an item for each index")
            ids = None if not format.identifies else list(map(content_id, items)) if self._is_stream else _ids(indices)
            if self._collate is not default_collate:
                return dataclasses.replace(check.origin(items, batch), ids=ids)
            return Origin(ids, count=count, form=Form.RAGGED if format.examples else Form.STACKED, by_row=format.packed)
        except UnknownIds as error:
            return Origin(why=str(error), count=count)
        except Exception as error:
            return Origin(why=f"the batch could not be matched to its items ({first_line(error)})", count=count)


def _pass_over(error: Exception) -> None:
    """The batch goes on without its origin, which the step then says."""


def _noting(items: Iterator[Any], kept: list[Any]) -> Iterator[Any]:
    for item in items:
        contain(_pass_over, lambda item: kept.append(snapshot(item)), item)
        yield item


def _ids(indices: Any) -> list[int | str]:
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

    def _deliver(self, batch: Any, origins: list[Origin]) -> None:
        if (tapped := self.pergrad_tap()) is not None:
            # Moving a batch to the device may replace the tensors in its containers.
            if not all(origin.is_plain for origin in origins):
                host = snapshot(batch)
                origins = [dataclasses.replace(origin, host=host) for origin in origins]
            tapped.deliveries.append(Delivery(batch, dict(zip(self.pergrad_formats, origins, strict=True))))


class Tapped:
    """Shares its attributes with the `original`, which can still be iterated by itself."""

    __slots__ = ("deliveries", "formats", "original")
    original: DataLoader[Any]
    formats: list[BatchFormat]
    #: The latest batches. The Trainer may fetch one ahead.
    deliveries: deque[Delivery]

    def _get_iterator(self) -> Any:
        return surround(_pass_over, self.original._get_iterator, self._labelled_iterator)

    def _labelled_iterator(self, get_iterator: Callable[[], Any]) -> Any:
        loader, collate = self.original, self.original.collate_fn
        is_stream = isinstance(loader.dataset, IterableDataset)
        vars(loader)["collate_fn"] = _LabellingCollate(collate, self.formats, is_stream, loader._auto_collation)
        try:
            iterator = get_iterator()
        finally:
            vars(loader)["collate_fn"] = collate
        iterator.__class__ = type(type(iterator).__name__, (_Unlabelling, type(iterator)), {})
        iterator.pergrad_tap, iterator.pergrad_formats = weakref.ref(self), list(self.formats)
        return iterator

    def delivery_of(self, batch: Any) -> Delivery | None:
        for delivery in list(self.deliveries)[::-1]:
            if delivery.batch is batch:
                return delivery
        return None

    def example(self, index: Any, format: BatchFormat) -> Any:
        """A sample of the dataset as it would be in a batch, or `None` if ids are not its indices."""
        origins = (delivery.origin(format) for delivery in self.deliveries)
        loader, origin = self.original, next((origin for origin in origins if origin.ids is not None), None)
        if origin is None or isinstance(loader.dataset, IterableDataset) or origin.dim != format.dim:
            return None
        row, _, place = str(index).partition("/")
        if not row.isdecimal():
            return None
        with streams_rewound(()):
            fetch = getattr(loader.dataset, "__getitems__", None)
            (item,) = fetch([int(row)]) if fetch else [loader.dataset[int(row)]]
        (batch,) = collated_alone(loader.collate_fn, [item])
        return read_batch(batch, format).example(int(place)) if place else only_example(batch, format, origin)

    def __reduce_ex__(self, _: Any) -> Any:
        return copy.copy, (self.original,)


def why_untapped(loader: Any) -> str | None:
    kind = type(loader)
    if not issubclass(kind, DataLoader):
        return f"the batches come from a {kind.__name__}, not a DataLoader"
    is_stock = all(getattr(kind, name).__module__.startswith(_STOCK) for name in ("__iter__", "_get_iterator"))
    return None if is_stock else f"{kind.__name__} has its own way of iterating"


def tap(loader: Any, format: BatchFormat) -> Any:
    """A `Tapped` loader of the same class, or `loader` itself if there is a reason `why_untapped`."""
    tapped: Any = loader
    if not isinstance(loader, Tapped):
        if why_untapped(loader) is not None:
            return loader
        tapped = object.__new__(_tapped_class(loader.__class__))
        tapped.__dict__ = loader.__dict__
        tapped.original, tapped.formats, tapped.deliveries = loader, [], deque(maxlen=2)
        if isinstance(loader._iterator, _Unlabelling):  # Persistent workers from an earlier fit.
            loader._iterator.pergrad_tap = weakref.ref(tapped)
    if format not in tapped.formats:
        tapped.formats.append(format)
    return tapped


@functools.cache
def _tapped_class(kind: Any) -> type:
    return type(kind.__name__, (Tapped, kind), {})
