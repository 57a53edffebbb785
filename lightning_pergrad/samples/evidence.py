"""Working out, on the rank that saw an example, its layers and its preview."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.aliases import Array, Json, SampleId
from lightning_pergrad.base.containment import PREVIEW, Safeguard
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.engine.parameters import layer_of
from lightning_pergrad.engine.result import BatchResult
from lightning_pergrad.samples import vocabulary
from lightning_pergrad.samples.columns import Columns
from lightning_pergrad.samples.details import KEPT, Backlog, Evidence, rows_of
from lightning_pergrad.samples.excerpts import ExcerptStore, KeptExample
from lightning_pergrad.samples.passages import ByPosition, Decoder
from lightning_pergrad.samples.preview_data import key_of
from lightning_pergrad.samples.previews import Preview, PreviewContext, Seen, opening_of
from lightning_pergrad.samples.shelf import Shelf
from lightning_pergrad.statistics.outliers import extremity
from lightning_pergrad.statistics.step_rows import by_layer
from lightning_pergrad.statistics.step_table import StepTable

#: Reads samples anew, and gives those that it can with their ids.
Reader = Callable[[Sequence[SampleId]], Iterator[tuple[SampleId, Any]]]

_LAYERS, _WIDEST = 8, 4096
#: A report draws this many suspects. The others wait, in this many bytes, and many stop being suspects meanwhile.
_DRAWN, _WAITING_BYTES = 16, 64 << 20


class RankEvidence(NamedTuple):
    """What one rank knows of the outliers, by `key_of`, and of the suspects."""

    outliers: dict[str, Evidence]
    suspects: dict[SampleId, Evidence]


class _Sighting(NamedTuple):
    """One of this rank's examples."""

    #: `None` if it was not kept.
    example: KeptExample | None
    nbytes: int
    seen: Seen
    #: The squared norm of its share of each layer, and the parameters as the backward pass finished with them.
    layers: Sequence[str]
    sq_norms: Array
    order: Sequence[str]


class Examiner:
    """Turns one rank's excerpts into evidence.

    Args:
        preview: The user's function, `None` for our own previews, or `False` for none.
    """

    def __init__(
        self, context: PreviewContext, preview: Callable[[Any], Any] | bool | None, safeguard: Safeguard
    ) -> None:
        self.context, self._safeguard = context, safeguard
        self._are_dataset_names = False
        self._custom = preview if callable(preview) else None
        self.store = None if preview is False else ExcerptStore()
        #: The samples that lack a preview, and are to be kept from any batch that has them.
        self._wanted: frozenset[SampleId] = frozenset()
        self._waiting: dict[SampleId, _Sighting] = {}
        self._shelf = Shelf()

    def look_in(self, *holders: Any) -> None:
        """Find a tokenizer and the classes' names in these models, loaders and modules, unless they are known."""
        with self._safeguard("look for a tokenizer"):
            if self.context.decoder.tokenizer is None:
                self.context.decoder = Decoder(vocabulary.tokenizer_in(holders))
            if self.context.class_names is None:
                self.context.class_names, self._are_dataset_names = vocabulary.class_names_in(holders)

    def drop_dataset_names(self) -> None:
        """The loss's classes are not numbered as the dataset's are."""
        if self._are_dataset_names:
            self.context.class_names = None

    def keep(
        self, batch: Batch, result: BatchResult, columns: dict[str, Tensor], ids: Tensor | list[str] | None
    ) -> Any:
        """An `Excerpt` of a batch that has had its backward pass, unless no previews are made."""

        def wanted() -> list[int]:
            if not self._wanted or ids is None or (isinstance(ids, Tensor) and not ids.is_cpu):
                return []
            keys = ids.tolist() if isinstance(ids, Tensor) else ids
            return list(itertools.compress(itertools.count(), map(self._wanted.__contains__, keys)))

        if self.store is not None:
            with self._safeguard(PREVIEW), torch_internals.measuring(), torch_internals.without_function_modes():
                self.store.keeps_large = ids is not None and self._shelf.is_filling
                return self.store.keep(batch, result, columns, wanted)
        return None

    def forget(self) -> None:
        self._wanted, self._waiting, self._shelf = frozenset(), {}, Shelf()

    def examine(
        self, backlog: Backlog, usual: Mapping[int, Array], wanted: Sequence[SampleId], final: bool
    ) -> RankEvidence:
        """The evidence on the backlog's outliers and on the first `wanted` samples. The excerpts are then dropped.

        Args:
            usual: For each optimizer, each layer's usual squared norm.
        """
        try:
            self._learn_columns()
            self._learn_opening(backlog)
            if self.store is not None and backlog:
                self._shelf.add(table for table, _ in backlog)
            return RankEvidence(dict(self._of_outliers(backlog, usual)), self._of_suspects(backlog, wanted, final))
        finally:
            if self.store is not None:
                self.store.clear()

    def draw(self, samples: Sequence[SampleId]) -> Iterator[tuple[SampleId, Json]]:
        """The previews of those samples that are on the shelf."""
        for example, seen in self._shelf.find(samples):
            assert seen.sample is not None
            yield seen.sample, self._preview(example, seen).stored()

    def read(self, reader: Reader, samples: Sequence[SampleId]) -> Iterator[tuple[SampleId, Json]]:
        """The previews of samples that were not kept from training."""
        for sample, example in reader(samples):
            # The user's function may fail on what the step never saw, which must not end the fit.
            shown = self._custom and self._custom(example)
            yield sample, Preview.of(example, shown, self.context, Seen(sample)).stored()

    def _of_outliers(self, backlog: Backlog, usual: Mapping[int, Array]) -> Iterator[tuple[str, Evidence]]:
        flagged = [(table, row, outlier) for table, outliers in backlog for row, outlier in outliers.items()]
        flagged.sort(key=lambda each: -extremity(each[2].norm, each[2].threshold))
        sightings = ((outlier, _sight(table, row, needs_example=False)) for table, row, outlier in flagged)
        for outlier, sighting in itertools.islice(((o, s) for o, s in sightings if s is not None), KEPT):
            first_layer = _first_layer(sighting, usual[outlier.optimizer], outlier.norm / outlier.threshold)
            yield key_of(vars(outlier)), self._evidence(sighting, first_layer)

    def _of_suspects(self, backlog: Backlog, wanted: Sequence[SampleId], final: bool) -> dict[SampleId, Evidence]:
        unseen = set(wanted)
        for table, _ in reversed(backlog):
            for row in reversed(rows_of(table, unseen)):
                sample = table.examples.ids.item(row)
                if sample in unseen and (sighting := _sight(table, row, needs_example=self.store is not None)):
                    self._waiting[sample] = sighting
                    unseen.remove(sample)
        self._waiting = {sample: self._waiting[sample] for sample in wanted if sample in self._waiting}
        self._wanted = frozenset(wanted).difference(self._waiting)
        drawn: dict[SampleId, Evidence] = {}
        nbytes = sum(sighting.nbytes for sighting in self._waiting.values())
        for sample in list(self._waiting):
            if final or len(drawn) < _DRAWN or nbytes > _WAITING_BYTES:
                nbytes -= self._waiting[sample].nbytes
                drawn[sample] = self._evidence(self._waiting.pop(sample))
        return drawn

    def _evidence(self, sighting: _Sighting, first_layer: str | None = None) -> Evidence:
        if (example := sighting.example) is not None:
            with self._safeguard(PREVIEW):
                preview = self._preview(example, sighting.seen)
                return Evidence(_shares(sighting), first_layer, preview.content, preview.stored())
        return Evidence(_shares(sighting), first_layer)

    def _preview(self, example: KeptExample, seen: Seen) -> Preview:
        shown = self._custom and self._safeguard.call_user(self._custom, example.data)
        positions = example.by_position(seen.positions.classes)
        return Preview.of(example.data, shown, self.context, seen._replace(positions=positions))

    def _learn_opening(self, backlog: Backlog) -> None:
        """A text is shown without the tokens that others begin with too."""
        decoder = self.context.decoder
        if decoder.tokenizer is None or self.store is None:
            return
        rows = ((table, row) for table, _ in backlog for row in range(len(table.examples.positions)))
        for table, row in rows:
            if decoder.opening.is_known:
                return
            if (sighting := _sight(table, row, needs_example=True)) is not None and sighting.example is not None:
                decoder.opening.add(opening_of(sighting.example.data, self.context))

    def _learn_columns(self) -> None:
        """A row's values are extreme only beside those of other rows."""
        for excerpt in self.store or ():
            vectors = [
                (self.context.usual.setdefault(path, Columns()), span)
                for path, span in excerpt.whole_fields()
                if span.page.values.is_floating_point() and len(span.shape) < 3 and 0 < span.shape[-1] <= _WIDEST
            ]
            if all(columns.is_full for columns, _ in vectors):
                return
            for columns, span in vectors:
                columns.add(span.on_host())


def _sight(table: StepTable, row: int, needs_example: bool) -> _Sighting | None:
    """`None` if the example was another rank's."""
    facts = table.facts_of(row)
    position = table.examples.positions.item(row) - facts.start
    if facts.own is None or not 0 <= position < facts.own.size:
        return None
    batch, place = facts.own.locate(position)
    example = None if batch.notes.excerpt is None else batch.notes.excerpt.example(place)
    if example is None and needs_example:
        return None
    label = table.examples.labels[row]
    seen = Seen(
        table.sample_of(row), facts.step, None if np.isnan(label) else int(label), ByPosition(classes=facts.classes)
    )
    sq_norms = by_layer(facts.own, position, tuple(facts.coverage.uncovered))
    return _Sighting(example, example.nbytes if example else 0, seen, table.layers.names, sq_norms, batch.names)


def _shares(sighting: _Sighting) -> dict[str, float]:
    """Layers that are not finite share everything among them."""
    is_spoiled = ~np.isfinite(sighting.sq_norms)
    parts = is_spoiled.astype(float) if is_spoiled.any() else sighting.sq_norms
    top, total = np.argsort(-parts, kind="stable")[:_LAYERS].tolist(), parts.sum()
    return {sighting.layers[index]: float(parts[index] / total) for index in top if parts[index] > 0}


def _first_layer(sighting: _Sighting, usual: Array, ratio: float) -> str | None:
    """Each layer may take the part of the squared threshold that it usually has of the squared norm."""
    sq_norms = sighting.sq_norms
    is_extreme = ~np.isfinite(sq_norms)
    if not is_extreme.any() and len(usual) == len(is_extreme) and usual.sum() > 0:
        is_extreme = sq_norms / sq_norms.sum() * ratio**2 > usual / usual.sum()
    extreme = set(itertools.compress(sighting.layers, is_extreme))
    return next((layer for layer in map(layer_of, sighting.order) if layer in extreme), None)
