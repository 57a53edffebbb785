"""Reading each example's group as `group=` says, or else from the way that the data was put together."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward.gradient_sketches import Projection
from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.containment import Safeguard
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.batch.mixtures import concatenation_in, subsets_of
from lightning_pergrad.batch.origin import Origin, UnknownIds
from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.run.batch_reader import BatchReader, Confirmation, GivenIds
from lightning_pergrad.run.settings import LOADER
from lightning_pergrad.run.sketching import SketchSchedule, checksums
from lightning_pergrad.statistics.entries import BatchNotes, GroupNotes
from lightning_pergrad.statistics.group_book import GroupBook
from lightning_pergrad.statistics.group_names import MOST_GROUPS, Members, as_names

_READ = "read group"
_JOINT = (
    "pergrad: loaders of one batch size give joint examples, which are in no group. "
    f"If each loader is a source of its own, group={LOADER!r} takes them apart."
)
_OfIndices = Callable[[Array], Members]


class GroupReader:
    """`source` is the setting `group`: a key or a function as for `sample_id`, or a tuple with each sample's group."""

    def __init__(self, source: Any, reader: BatchReader, safeguard: Safeguard, say: Callable[..., None]) -> None:
        self._source, self._reader, self._safeguard, self._say = source, reader, safeguard, say
        self._of_indices: _OfIndices | None = None
        self.set_dataset(None)

    def go_on_from(self, book: GroupBook, ranks: int) -> None:
        self.schedule = SketchSchedule(book, ranks)

    def set_dataset(self, dataset: Any) -> None:
        """The loader's indices are those of this dataset, if it is known."""
        if isinstance(self._source, tuple):
            self._of_indices = _Listed(self._source, dataset)
        elif self._source is None:
            parts = concatenation_in(dataset)
            is_mixture = parts is not None and len(parts.datasets) <= MOST_GROUPS
            self._of_indices = _Concatenated(dataset) if is_mixture else None

    def stop(self) -> None:
        self._source = False

    def note(
        self, batch: Batch, origin: Origin | None, notes: BatchNotes, parameters: Mapping[str, Any]
    ) -> Projection | None:
        """Add the batch's groups to its `notes`. Returns the projection by which to sketch it, if that is due."""
        is_plain = self._source is None and self._of_indices is None and not batch.parts
        if is_plain or self._source is False or batch.data is None:
            return None
        with self._safeguard(_READ):
            names, is_confirmed = self._read(batch, origin, notes)
            if names is not None:
                notes.groups = GroupNotes(self.schedule.window, names, self._reader.if_in_order(is_confirmed))
        if notes.groups is None:
            return None
        projection = self.schedule.projection(batch.size, parameters)
        if projection is not None and notes.ids is None and (sums := checksums(batch)) is not None:
            notes.columns["checksums"] = sums
        return projection

    def names_of(self, batch: Batch, origin: Origin, ids: GivenIds) -> Members | None:
        """Each example's group, outside of training. This may wait for the device."""
        notes = BatchNotes(ids, None, {}, None)
        names = None if self._source is False else self._read(batch, origin, notes)[0]
        return names(notes.columns["groups"].numpy(force=True)) if callable(names) else names

    def _read(
        self, batch: Batch, origin: Origin | None, notes: BatchNotes
    ) -> tuple[Members | _OfIndices | None, Confirmation]:
        """As in `GroupNotes`. Raises a `ValueError` if the setting does not fit the batch."""
        source = self._source
        if source in (None, LOADER) and origin is not None and len(origin.parts) > 1 and batch.parts:
            return self._by_loader(batch), None
        if source is not None and not isinstance(source, tuple):
            values, is_confirmed = self._reader.column("group", source, batch, origin)
            found = _by_example(values, batch)
            if not isinstance(found, Tensor):
                return found, is_confirmed
            notes.columns["groups"] = found
            return as_names, is_confirmed
        if self._of_indices is None:
            return None, None
        if origin is None and isinstance(notes.ids, Tensor) and not notes.ids.is_cpu:
            notes.columns["groups"] = notes.ids
            return functools.partial(self._look_up, self._of_indices), None
        try:
            indices, is_confirmed = _indices(batch, origin, notes.ids)
        except UnknownIds as why:
            if source is not None:
                raise ValueError(f"group has an entry for each sample, but those are unknown, because {why}") from None
            return None, None
        return self._of_indices(indices), is_confirmed

    def _by_loader(self, batch: Batch) -> Members | None:
        if sum(part.size for _, part in batch.parts) != batch.size:
            self._say(_JOINT, "joint")
            return None
        names: Members = []
        for name, part in batch.parts:
            names += [int(name) if re.fullmatch("0|[1-9][0-9]*", name) else name] * part.size
        return names

    def _look_up(self, of_indices: _OfIndices, indices: Array) -> Members:
        """Indices from the device arrive long after their batch, and must not cost the other steps their figures."""
        with self._safeguard(_READ):
            return of_indices(indices)
        return [None] * len(indices)


class _Listed:
    """Under a `Subset`, the list may be that of the dataset beneath."""

    def __init__(self, names: Sequence[Any], dataset: Any) -> None:
        self._names, self._misfit = np.array(names, object), None
        if not isinstance(dataset, Sized) or len(dataset) == len(names):
            return
        subsets = subsets_of(dataset)
        depth = next((at for at, subset in enumerate(subsets) if _has_length(subset.dataset, len(names))), None)
        if depth is None:
            self._misfit = f"the dataset has {len(dataset):,} samples"
            return
        for subset in subsets[depth::-1]:
            self._names = self._names[np.asarray(subset.indices, int)]

    def __call__(self, indices: Array) -> Members:
        misfit = self._misfit
        if misfit is None and not 0 <= indices.min() <= indices.max() < len(self._names):
            misfit = f"a batch has the samples {indices.min()} to {indices.max()}"
        if misfit is not None:
            raise ValueError(f"group has {len(self._names):,} entries, but {misfit}")
        return list(self._names[indices].tolist())


class _Concatenated:
    """A group is the number of a part of a `ConcatDataset`, which may be under `Subset`s."""

    def __init__(self, dataset: Any) -> None:
        subsets = subsets_of(dataset)
        self._subsets = [np.asarray(subset.indices, int) for subset in subsets]
        parts: Any = concatenation_in(dataset)
        self._ends = np.array(parts.cumulative_sizes)

    def __call__(self, indices: Array) -> Members:
        for subset in self._subsets:
            indices = subset[indices]
        return list(self._ends.searchsorted(indices % self._ends[-1], "right").tolist())


def _has_length(dataset: Any, length: int) -> bool:
    return isinstance(dataset, Sized) and len(dataset) == length


def _indices(batch: Batch, origin: Origin | None, ids: GivenIds) -> tuple[Array, Confirmation]:
    """The loader's index of each example. Without a loader, `sample_id` may give it."""
    if origin is not None:
        found = origin.by_example(batch)
    elif isinstance(ids, Tensor):
        return ids.numpy(), None
    elif ids is None:
        raise UnknownIds("no loader is seen from here. Give their indices as sample_id=")
    else:
        found = Origin(ids)
    keys = found.ids or ()
    if batch.rows is not None:  # A document such as "12/0" is of its row.
        keys = [int(row) if (row := str(key).partition("/")[0]).isdigit() else key for key in keys]
    if set(map(type, keys)) != {int}:
        raise UnknownIds(f"they have ids such as {keys[0]!r}, and no indices. Give a key or a function as group=")
    return np.array(keys), found.is_confirmed


def _by_example(values: Any, batch: Batch) -> Members | Tensor | None:
    """Packed rows may have a group each, or one for each token."""
    if values is None:
        return None
    if isinstance(values, str | bytes | Mapping | Set) or not hasattr(values, "__len__"):
        raise ValueError(f"group must give a value for each of the {batch.size} examples, not {values!r:.80}")
    if isinstance(values, Tensor) and (values.is_floating_point() or values.is_complex()):
        raise ValueError(f"group must give integers or strings, not {values.dtype}")
    shape, places = tuple(values.shape) if hasattr(values, "shape") else (len(values),), None
    if batch.documents is not None and shape == batch.documents.shape:
        values, places = values.reshape(-1), np.unique(batch.documents, return_index=True)[1][-batch.size :]
    elif batch.rows is not None and shape == (batch.rows[-1] + 1,):
        places = batch.rows
    elif shape != (batch.size,):
        raise ValueError(f"group must give a value for each of the {batch.size} examples, not the shape {shape}")
    if isinstance(values, Tensor) and not values.is_cpu:
        return values.to(torch.int64, copy=True) if places is None else values.long()[on_device(places, values.device)]
    names = as_names(values)
    return names if places is None else [names[place] for place in places.tolist()]
