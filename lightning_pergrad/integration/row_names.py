"""Naming a Trainer's samples as the user knows them: by their rows in the dataset that was passed, or by a column."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_pergrad.base.aliases import Array, SampleId
from lightning_pergrad.batch.description import BatchFormat
from lightning_pergrad.batch.origin import Origin
from lightning_pergrad.integration.libraries import has_packed_rows, keeps_order
from lightning_pergrad.integration.lineage import LENGTHS, lineage_of, places
from lightning_pergrad.output.loggers import class_names
from lightning_pergrad.samples.evidence import Reader

LOST = (
    "the Trainer's copy of the dataset could not be followed back to yours, so samples are named by their places in "
    "the copy, as in 'train_dataset[12]'. That happens under packing_strategy='wrapped', when trainer.train_dataset is "
    "replaced, and when lightning_pergrad.huggingface is imported after the Trainer was made."
)


def is_table(dataset: Any) -> bool:
    """Whether this is a `datasets.Dataset`."""
    return any(
        (kind.__module__, kind.__name__) == ("datasets.arrow_dataset", "Dataset") for kind in type(dataset).__mro__
    )


class RowNames:
    """Turns the indices that a Trainer's `loader` draws into the user's ids."""

    def __init__(self, trainer: Any, loader: Any, format: BatchFormat) -> None:
        dataset, by_document = getattr(loader, "dataset", None), format.packed
        #: The loader's dataset, and the one that integer ids are the indices of.
        self._dataset: Any = dataset
        self.indexed = dataset
        #: Each example's id, through the whole dataset, and its values in the columns.
        self._ids: Array | None = None
        self.columns: dict[str, Array] = {}
        #: Where each item's documents begin among the examples, if it has several.
        self._starts: Array | None = None
        self.is_lost = False
        self._is_packed_stream = by_document and not is_table(dataset) and has_packed_rows(trainer)
        if is_table(dataset):
            self._read_table(trainer, by_document, format.carried)
        elif isinstance(parts := trainer.train_dataset, Mapping) and "ConcatDataset" in class_names(dataset):
            self._ids = np.array([f"{name}:{row}" for name, part in parts.items() for row in range(len(part))], object)
        in_order = keeps_order(getattr(loader, "collate_fn", None), format.examples)
        needs_indices = format.needs_indices or bool(self.columns)
        #: How the loader is to be followed.
        self.format = dataclasses.replace(format, needs_indices=needs_indices, in_order=in_order)

    def _read_table(self, trainer: Any, by_document: bool, columns: Sequence[str]) -> None:
        dataset, lineage = self._dataset, lineage_of(self._dataset, trainer)
        is_packed = LENGTHS in dataset.column_names
        if lineage is None or (lineage.documents is not None and not by_document):
            self.is_lost, given = lineage is None, trainer.train_dataset
            rows = np.arange(len(dataset))
            self._ids = np.array([f"train_dataset[{row}]" for row in rows], object)
            columns = columns if is_table(given) and given.data is dataset.data else ()
        else:
            given, rows = lineage.given, lineage.of_rows(dataset)
            if dataset is given or _have_equal_places(dataset, given, rows):
                rows = np.arange(len(dataset))
            self._ids, self.indexed = rows, given
        within = None
        if is_packed and by_document:
            counts = dataset.data.column(LENGTHS).combine_chunks().value_lengths().to_numpy()[places(dataset)]
            self._starts = np.concatenate([[0], counts.cumsum()])
            within = np.arange(counts.sum()) - self._starts[:-1].repeat(counts)
            rows, self._ids = rows.repeat(counts), self._ids.repeat(counts)
            if lineage is not None and lineage.documents is not None and lineage.starts is not None:
                self._ids = rows = lineage.documents[lineage.starts[rows] + within]
                within = None
        for name in columns:
            if name in given.column_names:
                self.columns[name] = _column(given, name)[rows]
        if within is not None:  # The rows came packed, so a document is named by its row and its place in that.
            self._ids = np.array([f"{row}/{at}" for row, at in zip(self._ids, within, strict=True)], object)

    def named(self, origin: Origin, batch: Any) -> Origin:
        """`origin`, whose ids are the loader's indices, with the user's ids and the columns that `batch` lacks."""
        lacking = [name for name in self.columns if not (isinstance(batch, Mapping) and name in batch)]
        if origin.ids is not None and self._is_packed_stream:
            return dataclasses.replace(origin, by_row=True)
        if origin.ids is None or self._ids is None:
            return dataclasses.replace(origin, columns={**origin.columns, **dict.fromkeys(lacking)})
        examples, by_row = np.array(origin.ids, int), origin.by_row
        counts = np.ones(len(examples), int)
        if self._starts is not None:
            counts = self._starts[examples + 1] - self._starts[examples]
            examples = np.concatenate(list(map(np.arange, self._starts[examples], self._starts[examples + 1])))
            by_row = False
        return dataclasses.replace(
            origin,
            ids=self._ids[examples].tolist(),
            by_row=by_row,
            columns={**origin.columns, **{name: self.columns[name][examples].tolist() for name in lacking}},
            documents=None if by_row else counts.tolist(),
        )

    def reader(self, read: Reader | None, column: Any) -> Reader | None:
        """What reads samples by the user's ids, from one that takes indices. `column` is the setting `sample_id`."""
        ids = self._ids if column is None else self.columns.get(column)
        if read is None or ids is None:
            return read if column is None else None
        return functools.partial(self._read, read, ids)

    def _read(self, read: Reader, ids: Array, samples: Sequence[SampleId]) -> Iterator[tuple[SampleId, Any]]:
        wanted = set(samples)
        examples = {sample: example for example, sample in reversed(list(enumerate(ids.tolist()))) if sample in wanted}
        starts = np.arange(len(ids)) if self._starts is None else self._starts
        indices = {key: int(starts.searchsorted(examples[key], "right")) - 1 for key in samples if key in examples}
        items = dict(read(list(indices.values())))
        for sample, index in indices.items():
            if index in items:
                item = items[index]
                yield sample, item if self._starts is None else _document(item, examples[sample] - starts[index])


def _have_equal_places(dataset: Any, given: Any, rows: Array) -> bool:
    """Whether `dataset` has the rows of `given` in order, of which some may be repeats of one row of its table."""
    return len(dataset) == len(given) and np.array_equal(places(given)[rows], places(given))


def _column(dataset: Any, name: str) -> Array:
    """Read from the table, so no transform of the user's runs."""
    values: Array = dataset.data.column(name).to_numpy()[places(dataset)]
    return values


def _document(item: Mapping[str, Any], place: int) -> dict[str, Any]:
    ends = np.cumsum([0, *item[LENGTHS]])
    return {
        name: np.array(item[name])[ends[place] : ends[place + 1]] for name in ("input_ids", "labels") if name in item
    }
