"""Working out, on the rank that saw an example, its layers and its preview."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from lightning_pergrad.monitor.guard import Guard
from lightning_pergrad.monitor.settings import Settings
from lightning_pergrad.reporting.previews import Preview
from lightning_pergrad.tracking.candidates import Candidate, Candidates
from lightning_pergrad.tracking.memory import Memory
from lightning_pergrad.tracking.reading import Array, Reading, SampleId

#: A measurement's serial number, and a position in it.
Place = tuple[int, int]
_LAYERS, _REQUESTS = 8, 32


@dataclass(frozen=True)
class Evidence:
    layers: dict[str, float]
    first_layer: str | None
    preview: Preview | None


def examine(
    candidates: Candidates, memory: Memory, wanted: Collection[SampleId], settings: Settings, guard: Guard
) -> dict[Place, Evidence]:
    """Drain the candidates, for the evidence on the backlog's outliers and on some of the `wanted` samples."""
    readings = {reading.serial: reading for reading, _ in memory.backlog}
    limits = {(reading.serial, o.position): o.threshold for reading, outliers in memory.backlog for o in outliers}
    places, missing = set(limits), set(wanted)
    for reading in readings.values() if missing else ():
        ids = [] if reading.ids is None else reading.ids.tolist()
        places |= {(reading.serial, ids.index(key)) for key in missing.intersection(ids)}

    found: dict[Place, Evidence] = {}
    requests = 0
    for candidate in candidates.drain(places):
        place, reading = (candidate.serial, candidate.position), readings[candidate.serial]
        sample = reading.sample(candidate.position)
        if place in found or (place not in limits and (sample not in missing or requests >= _REQUESTS)):
            continue
        missing.discard(sample)
        requests += place not in limits
        preview = None
        if candidate.example is not None:
            with guard("make a preview"):
                shown = guard.theirs(settings.preview, candidate.example) if settings.preview else None
                preview = Preview.of(candidate.example, shown)
        usual = memory.trackers[reading.optimizer].usual
        first = _first_layer(candidate, reading, usual, limits[place]) if place in limits else None
        found[place] = Evidence(_shares(candidate.layers, reading), first, preview)
    return found


def _shares(sq_norms: Array, reading: Reading) -> dict[str, float]:
    """Layers that are not finite share everything among them."""
    spoiled = ~np.isfinite(sq_norms)
    parts = spoiled.astype(float) if spoiled.any() else sq_norms
    top = np.argsort(-parts, kind="stable")[:_LAYERS].tolist()
    return {reading.layers[index]: float(parts[index] / parts.sum()) for index in top if parts[index] > 0}


def _first_layer(candidate: Candidate, reading: Reading, usual: Array, threshold: float) -> str | None:
    """Each layer may take the part of the squared threshold that it usually has of the squared norm."""
    extreme = ~np.isfinite(candidate.layers)
    if not extreme.any() and len(usual) == len(extreme) and usual.sum() > 0:
        ratio = reading.norms[candidate.position] / threshold
        extreme = candidate.layers / candidate.layers.sum() * ratio**2 > usual / usual.sum()
    return next((reading.layers[index] for index in candidate.order if extreme[index]), None)
