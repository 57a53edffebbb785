"""Working out, on the rank that saw an example, its layers and its preview."""

from collections.abc import Collection

import numpy as np

from lightning_pergrad.execute.parameters import layer_of
from lightning_pergrad.monitor.guard import Guard
from lightning_pergrad.monitor.settings import Settings
from lightning_pergrad.reporting.previews import Preview
from lightning_pergrad.tracking.candidates import Candidates
from lightning_pergrad.tracking.details import Evidence, Place
from lightning_pergrad.tracking.host_stats import Array, HostStats, SampleId
from lightning_pergrad.tracking.state import RunState

_LAYERS, _REQUESTS = 8, 32


def examine(
    candidates: Candidates, state: RunState, wanted: Collection[SampleId], settings: Settings, guard: Guard
) -> dict[Place, Evidence]:
    """Drain the candidates, for the evidence on the backlog's outliers and on some of the `wanted` samples."""
    steps = {stats.serial: (stats, stats.own) for stats, _ in state.backlog if stats.own is not None}
    limits = {(stats.serial, o.position): o.threshold for stats, outliers in state.backlog for o in outliers}
    places, missing = set(limits), set(wanted)
    for stats, _ in steps.values() if missing else ():
        ids = [] if stats.ids is None else stats.ids.tolist()
        places |= {(stats.serial, int(stats.positions[ids.index(key)])) for key in missing.intersection(ids)}

    found: dict[Place, Evidence] = {}
    requests = 0
    for candidate in candidates.drain({(serial, at - steps[serial][1][0]) for serial, at in places if serial in steps}):
        stats, (start, shares, order) = steps[candidate.serial]
        place = candidate.serial, start + candidate.position
        sample, layers = stats.sample(place[1]), shares[:, candidate.position]
        if place in found or (place not in limits and (sample not in missing or requests >= _REQUESTS)):
            continue
        missing.discard(sample)
        requests += place not in limits
        content, stored, first = None, None, None
        if candidate.example is not None:
            with guard("make a preview"):
                shown = guard.call_user(settings.preview, candidate.example) if settings.preview else None
                preview = Preview.of(candidate.example, shown)
                content, stored = preview.content, preview.stored()
        if place in limits:
            ratio = stats.norms[stats.index(place[1])] / limits[place]
            extreme = _extreme_layers(layers, state.trackers[stats.optimizer].usual, ratio)
            first = next((layer for layer in map(layer_of, order) if extreme[stats.layers.index(layer)]), None)
        found[place] = Evidence(_shares(layers, stats), first, content, stored)
    return found


def _shares(sq_norms: Array, stats: HostStats) -> dict[str, float]:
    """Layers that are not finite share everything among them."""
    spoiled = ~np.isfinite(sq_norms)
    parts = spoiled.astype(float) if spoiled.any() else sq_norms
    top = np.argsort(-parts, kind="stable")[:_LAYERS].tolist()
    return {stats.layers[index]: float(parts[index] / parts.sum()) for index in top if parts[index] > 0}


def _extreme_layers(sq_norms: Array, usual: Array, ratio: float) -> Array:
    """Each layer may take the part of the squared threshold that it usually has of the squared norm."""
    spoiled = ~np.isfinite(sq_norms)
    if spoiled.any() or len(usual) != len(spoiled) or not usual.sum() > 0:
        return spoiled
    return np.asarray(sq_norms / sq_norms.sum() * ratio**2 > usual / usual.sum())
