"""A view of a `DataLoader` that tells which indices each of its batches was made from."""

import copy
import functools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_pergrad.integration.collation import CheckedCollate, Collated


@dataclass(frozen=True)
class Delivery:
    batch: Any
    indices: list[Any]
    #: The dimension along which the batch has those items in order, or `None` if that is not established.
    dim: int | None


class _Sampler:
    """Passes on a batch sampler's batches, at the very moments at which the loader would have drawn them."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self.drawn: deque[Any] = deque()

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        drawn = self.drawn = deque()

        def note(indices: Any) -> Any:
            drawn.append(list(indices) if hasattr(indices, "__len__") else [])
            return indices

        return map(note, self.loader.batch_sampler or ())


class _Batches:
    def __init__(self, inner: Any, drawn: deque[Any], deliveries: deque[Delivery]) -> None:
        self._inner, self._drawn, self._deliveries = inner, drawn, deliveries

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return len(self._inner)

    def __next__(self) -> Any:
        try:
            result = next(self._inner)
        finally:
            indices = self._drawn.popleft() if self._drawn else []
        batch, dim = result if isinstance(result, Collated) else (result, 0)
        self._deliveries.append(Delivery(batch, indices, dim))
        return batch


class Tapped:
    """Shares its attributes with the `original`, which is never changed and can still be iterated by itself."""

    __slots__ = ("_iterator", "_tap", "batch_dim", "deliveries", "original")
    original: DataLoader[Any]
    batch_dim: int
    #: The latest batches. The Trainer may fetch one ahead.
    deliveries: deque[Delivery]
    _tap: _Sampler
    _iterator: Any

    def __iter__(self) -> _Batches:
        collate = self.original.collate_fn
        checked = collate if collate is default_collate else CheckedCollate(collate, self.batch_dim)
        stand_in = copy.copy(self.original)
        vars(stand_in).update(batch_sampler=self._tap, collate_fn=checked, _iterator=self._iterator)
        inner = iter(stand_in)
        self._iterator = stand_in._iterator
        return _Batches(inner, self._tap.drawn, self.deliveries)

    def __reduce_ex__(self, _: Any) -> Any:
        return copy.copy, (self.original,)


def tap(loader: Any, batch_dim: int) -> Any:
    """A `Tapped` loader of the same class, or `loader` itself if its batches cannot be matched to its sampler's."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return loader
    kind: Any = type(loader)
    stock = all(getattr(kind, name) is getattr(DataLoader, name) for name in _ITERATION)
    if not stock or loader.batch_sampler is None or not loader.in_order or loader._iterator is not None:
        return loader
    tapped: Any = object.__new__(_tapped_class(kind))
    tapped.__dict__ = loader.__dict__
    tapped.original, tapped.batch_dim, tapped.deliveries = loader, batch_dim, deque(maxlen=2)
    tapped._tap, tapped._iterator = _Sampler(loader), None
    return tapped


_ITERATION = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")


@functools.cache
def _tapped_class(kind: Any) -> type:
    return type(kind.__name__, (Tapped, kind), {})
