"""Working out, on the rank that saw an example, its layers and its preview."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base.containers import nodes_in
from lightning_pergrad.engine.parameters import layer_of
from lightning_pergrad.monitor import vocabulary
from lightning_pergrad.monitor.guard import Guard
from lightning_pergrad.monitor.settings import Settings
from lightning_pergrad.reporting.columns import Columns
from lightning_pergrad.reporting.passages import ByPosition, Decoder
from lightning_pergrad.reporting.previews import Context, Preview, Seen
from lightning_pergrad.tracking.candidates import Candidate, Candidates
from lightning_pergrad.tracking.details import KEPT, Evidence, Place
from lightning_pergrad.tracking.host_stats import Array, HostStats, SampleId
from lightning_pergrad.tracking.outliers import extremity
from lightning_pergrad.tracking.state import RunState

#: Gives a sample as a batch would have it, or `None`.
Fetch = Callable[[SampleId], Any]
#: A rank's evidence on outliers and on suspects.
Findings = tuple[dict[Place, Evidence], dict[SampleId, Evidence]]
_LAYERS, _WIDEST = 8, 4096
#: A report draws this many suspects. The others wait, in this many bytes, and many stop being suspects meanwhile.
_DRAWN, _WAITING_BYTES = 16, 64 << 20
#: The suspects' neighbours are read from the dataset up to this many, and for this many seconds.
_NEIGHBOURS, _SECONDS = 300, 10.0
_DRAW = "make a preview"


class _Sighting(NamedTuple):
    candidate: Candidate
    seen: Seen
    layers: dict[str, float]


class Examiner:
    """Turns one rank's candidates into evidence."""

    def __init__(self, settings: Settings, guard: Guard) -> None:
        self._settings, self._guard, self.candidates = settings, guard, Candidates()
        key = None if callable(settings.sample_id) else settings.sample_id
        self.context = Context(Decoder(settings.tokenizer), settings.class_names, id_key=key)
        #: The samples to cut out of any batch that has them.
        self.wanted: frozenset[SampleId] = frozenset()
        #: Set when the run ends, if its samples can be read by their ids.
        self.fetch: Fetch | None = None
        #: Whether a batch has been followed, for its fields' roles.
        self.has_followed = False
        self._waiting: dict[SampleId, _Sighting] = {}

    def look_in(self, *holders: Any) -> None:
        """Find a tokenizer and the classes' names in these models, loaders and modules, unless they are known."""
        with self._guard("look for a tokenizer"):
            if self.context.decoder.tokenizer is None:
                self.context.decoder = Decoder(vocabulary.tokenizer_in(holders))
            self.context.class_names = self.context.class_names or vocabulary.class_names_in(holders)

    def forget(self) -> None:
        self.candidates, self.wanted, self._waiting = Candidates(), frozenset(), {}

    def examine(self, state: RunState, wanted: Sequence[SampleId], final: bool) -> Findings:
        """Drain the candidates, for the evidence on the backlog's outliers and on the first `wanted` samples."""
        steps = {stats.serial: stats for stats, _ in state.backlog if stats.own is not None}
        flagged = [(stats, o) for stats, outliers in state.backlog for o in outliers if _own(stats, o.position)]
        flagged = sorted(flagged, key=lambda pair: -extremity(pair[1].norm, pair[1].threshold))[:KEPT]
        visits = list(_visits(steps.values(), set(wanted)))
        self._learn_columns()
        keys = {_own(stats, at) for stats, at in (*visits, *((stats, o.position) for stats, o in flagged))}
        found = self.candidates.drain(keys)  # type: ignore[arg-type]

        outliers = {}
        for stats, outlier in flagged:
            at, candidate = outlier.position, found.get(_own(stats, outlier.position))  # type: ignore[arg-type]
            drawn = (None, None) if candidate is None else self._draw(candidate.example, _seen(stats, at, candidate))
            first = _first_layer(stats, at, state.trackers[stats.optimizer].usual, outlier.norm / outlier.threshold)
            outliers[stats.serial, at] = Evidence(_shares(stats, at), first, *drawn)
        latest = {
            stats.sample(at): (stats, at, found[key]) for stats, at in visits if (key := _own(stats, at)) in found
        }
        for sample, (stats, at, candidate) in latest.items():
            self._waiting[sample] = _Sighting(candidate, _seen(stats, at, candidate), _shares(stats, at))  # type: ignore[index]
        self._waiting = {sample: self._waiting[sample] for sample in wanted if sample in self._waiting}
        suspects = dict(self._draw_waiting(len(wanted) if final else _DRAWN))
        self.wanted = frozenset(wanted).difference(suspects, self._waiting)
        return outliers, suspects

    def _draw_waiting(self, count: int) -> Iterable[tuple[SampleId, Evidence]]:
        nbytes = sum(sighting.candidate.nbytes for sighting in self._waiting.values())
        for number, sample in enumerate(list(self._waiting)):
            if number >= count and nbytes <= _WAITING_BYTES:
                break
            candidate, seen, layers = self._waiting.pop(sample)
            nbytes -= candidate.nbytes
            yield sample, Evidence(layers, None, *self._draw(candidate.example, seen))

    def complete(self, state: RunState) -> None:
        """Read from the dataset the watched samples that have no preview, and then their neighbours."""
        details = state.details
        if (fetch := self.fetch) is None:
            return
        with self._guard("read samples for their previews"):
            for sample in details.lacking():
                if not self._fetch(fetch, sample, state):
                    return
            nearest = (other for each in state.samples.similar(list(details.samples), 6) for other, _ in each)
            others, end = (other for other in nearest if other not in details.samples), time.monotonic() + _SECONDS
            for sample in itertools.islice(others, _NEIGHBOURS):
                if time.monotonic() > end or not self._fetch(fetch, sample, state):
                    return

    def _fetch(self, fetch: Fetch, sample: SampleId, state: RunState) -> bool:
        if (example := fetch(sample)) is not None:
            # The user's function may fail on what the step never saw, which must not end the fit.
            shown = self._settings.preview and self._settings.preview(example)
            state.details.show(
                sample, Evidence({}, None, None, Preview.of(example, shown, self.context, Seen(sample)).stored())
            )
        return example is not None

    def _draw(self, example: Any, seen: Seen) -> tuple[Tensor | str | None, dict[str, Any] | None]:
        with self._guard(_DRAW):
            shown = self._guard.call_user(self._settings.preview, example) if self._settings.preview else None
            preview = Preview.of(example, shown, self.context, seen)
            return preview.content, preview.stored()
        return None, None

    def _learn_columns(self) -> None:
        """A row's values are extreme only beside those of other rows."""
        usual = self.context.usual
        for batch in self.candidates.batches():
            vectors = [
                (usual.setdefault(path, Columns()), node)
                for path, node in nodes_in(batch.data)
                if isinstance(node, Tensor) and node.is_floating_point() and node.layout is torch.strided
                if node.shape[:1] == (batch.size,)
                and node.ndim < 3
                and 0 < node[0].numel() <= _WIDEST
                and not batch.dim
            ]
            if all(columns.is_full for columns, _ in vectors):
                return
            for columns, node in vectors:
                columns.add(node)


def _own(stats: HostStats, position: int) -> tuple[int, int] | None:
    """An example's key among this rank's candidates, if this rank saw it."""
    if stats.own is None or not 0 <= position - stats.own[0] < stats.own[1].shape[1]:
        return None
    return stats.serial, position - stats.own[0]


def _visits(steps: Iterable[HostStats], samples: set[SampleId]) -> Iterable[tuple[HostStats, int]]:
    """Where this rank has seen these samples, in order."""
    for stats in steps if samples else ():
        ids = [] if stats.ids is None else stats.ids.tolist()
        places = (int(stats.positions[ids.index(sample)]) for sample in samples.intersection(ids))
        yield from ((stats, at) for at in places if _own(stats, at))


def _seen(stats: HostStats, position: int, candidate: Candidate) -> Seen:
    labels, losses, norms = (None if note is None else note.tolist() for note in candidate.notes)
    label, positions = stats.labels[stats.index(position)], ByPosition(labels, losses, norms, stats.classes)
    return Seen(stats.sample(position), stats.step, None if np.isnan(label) else int(label), positions)


def _by_layer(stats: HostStats, position: int) -> Array:
    assert stats.own is not None
    return stats.own[1][:, position - stats.own[0]]


def _shares(stats: HostStats, position: int) -> dict[str, float]:
    """Layers that are not finite share everything among them."""
    spoiled = ~np.isfinite(sq_norms := _by_layer(stats, position))
    parts = spoiled.astype(float) if spoiled.any() else sq_norms
    top, total = np.argsort(-parts, kind="stable")[:_LAYERS].tolist(), parts.sum()
    return {stats.layers[index]: float(parts[index] / total) for index in top if parts[index] > 0}


def _first_layer(stats: HostStats, position: int, usual: Array, ratio: float) -> str | None:
    """Each layer may take the part of the squared threshold that it usually has of the squared norm."""
    extreme = ~np.isfinite(sq_norms := _by_layer(stats, position))
    if not extreme.any() and len(usual) == len(extreme) and usual.sum() > 0:
        extreme = sq_norms / sq_norms.sum() * ratio**2 > usual / usual.sum()
    order = stats.own[2] if stats.own else ()
    return next((layer for layer in map(layer_of, order) if extreme[stats.layers.index(layer)]), None)
