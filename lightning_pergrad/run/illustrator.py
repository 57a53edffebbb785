"""Filling a run's album, so that the samples which the tab lists have previews."""

import itertools
import json
import time
from collections.abc import Iterable, Sequence

from lightning_pergrad.base.aliases import Json, SampleId
from lightning_pergrad.base.containment import PREVIEW, Safeguard
from lightning_pergrad.output import formats
from lightning_pergrad.run.state import RunState
from lightning_pergrad.samples import listed
from lightning_pergrad.samples.details import Evidence, SampleDetails
from lightning_pergrad.samples.evidence import Examiner, Reader
from lightning_pergrad.samples.preview_data import Album
from lightning_pergrad.samples.ranking import Ranking
from lightning_pergrad.statistics.ranks import Ranks

_MAX_BYTES = 512 << 20
#: While the fit runs, this many suspects are drawn whenever the table is written.
_AT_A_TIME = 200
#: A run of up to this many samples has all of them drawn when it ends.
_SMALL_RUN = 25_000
#: The seconds that each source may take over the listed samples, and over all others.
_SECONDS = 60.0, 10.0


class Illustrator:
    def __init__(self, examiner: Examiner, ranks: Ranks, safeguard: Safeguard) -> None:
        self._examiner, self._ranks, self._safeguard = examiner, ranks, safeguard

    def keep_up(self, album: Album, ranking: Ranking) -> None:
        """Draw some of the suspects that are new, before the shelf has to drop them."""
        with self._safeguard(PREVIEW):
            lacking = [sample for sample in listed.suspects(ranking) if sample not in album]
            _fill(album, itertools.islice(self._examiner.draw(lacking), _AT_A_TIME), min(_SECONDS))

    def finish(self, state: RunState, audit: listed.Audit | None, alone: bool, reader: Reader | None) -> None:
        """Draw from rank 0's shelf, then from the other ranks', then from the dataset. Collective, unless `alone`."""
        if self._examiner.store is None:
            return
        album, rounds = state.album, (list[SampleId](), list[SampleId]())
        with self._safeguard(PREVIEW):
            rounds = _wanted(state.details, audit) if audit else rounds
        if alone:  # The user is waiting for the fit to stop.
            with self._safeguard(PREVIEW):
                _fill(album, self._examiner.draw(rounds[0]), min(_SECONDS))
        for samples, seconds in () if alone else zip(rounds, _SECONDS, strict=True):
            with self._safeguard(PREVIEW):
                _fill(album, self._examiner.draw(samples), seconds)
            if self._ranks.count > 1:
                self._ask_ranks(album, [sample for sample in samples if sample not in album], seconds)
            lacking = [sample for sample in samples if sample not in album]
            if lacking and reader is not None:
                with self._safeguard("read samples for their previews"):
                    _fill(album, self._examiner.read(reader, lacking), seconds)
        for sample in state.details.lacking():
            if sample in album:
                state.details.show(sample, Evidence({}, stored=json.loads(album[sample])))

    def _ask_ranks(self, album: Album, lacking: Sequence[SampleId], seconds: float) -> None:
        lacking, own = self._ranks.exchange("lacking", lacking).get(0, []), Album()
        with self._safeguard(PREVIEW):
            _fill(own, self._examiner.draw(lacking), seconds, share=1 / self._ranks.count)
        for theirs in self._ranks.exchange("album", own).values():
            if self._ranks.rank == 0:
                _fill(album, ((sample, json.loads(text)) for sample, text in theirs.items()), seconds)


def _wanted(details: SampleDetails, audit: listed.Audit) -> tuple[list[SampleId], list[SampleId]]:
    """The listed samples with their neighbours, and the others of a small run."""
    ranking = audit.ranking
    if not ranking.total:
        return [], []
    nearest = [other for each in audit.similar.values() for other, _ in each]
    first = dict.fromkeys([*details.samples, *listed.listed(ranking), *nearest])
    others = ranking.ids if ranking.total <= _SMALL_RUN else []
    return list(first), [sample for sample in others if sample not in first]


def _fill(album: Album, previews: Iterable[tuple[SampleId, Json]], seconds: float, share: float = 1.0) -> None:
    """Add previews until the album has its `share` of the bytes, or until `seconds` have passed since the first."""
    room, deadline = share * _MAX_BYTES - sum(map(len, album.values())), None
    for sample, preview in previews:
        deadline = deadline or time.monotonic() + seconds
        text = formats.as_json(preview)
        room -= len(text) - len(album.get(sample, ""))
        if room < 0 or time.monotonic() > deadline:
            return
        album[sample] = text
