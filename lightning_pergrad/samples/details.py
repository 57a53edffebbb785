"""The previews, layers and histories that are kept for the most extreme examples and the most suspect samples."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_pergrad.base.aliases import Json, SampleId
from lightning_pergrad.samples.index import as_array
from lightning_pergrad.samples.preview_data import key_of
from lightning_pergrad.statistics.outliers import Flagged, Outlier, extremity
from lightning_pergrad.statistics.step_table import StepTable

KEPT = 100
_RANKED, _VISITS = 128, 64

#: Tables of steps, each with its outliers.
Backlog = Sequence[tuple[StepTable, Flagged]]


@dataclass(frozen=True)
class Evidence:
    """What the rank that saw an example knows of it."""

    layers: dict[str, float]
    first_layer: str | None = None
    #: Its preview as an image or text, and as plain data.
    preview: Tensor | str | None = None
    stored: Json | None = None


def rows_of(table: StepTable, samples: Collection[SampleId]) -> list[int]:
    """The table's examples that are of these samples."""
    ids = table.examples.ids
    if ids.dtype == object or (wanted := as_array(list(samples))).dtype == object:
        is_among = np.array([key in samples for key in ids.tolist()])
    else:
        is_among = np.isin(ids, wanted)
    return list(np.flatnonzero(is_among & table.is_identified()).tolist())


class SampleDetails:
    """Everything here is plain data, ready for the dashboard."""

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        stored = stored or {}
        #: The most extreme outliers, in that order. Each has its step's largest norms too.
        self.outliers: list[Json] = stored.get("outliers", [])
        #: For each sample that is watched: its `history`, and once it has been seen its `preview` and `layers`.
        self.samples: dict[SampleId, Json] = dict(stored.get("samples", ()))
        self.class_names: list[str] | None = stored.get("class_names")

    def stored(self) -> Json:
        return {"outliers": self.outliers, "samples": list(self.samples.items()), "class_names": self.class_names}

    def file_outliers(
        self, backlog: Backlog, evidence: Mapping[str, Evidence], culprits: Collection[tuple[int, int]] = ()
    ) -> tuple[list[Outlier], list[Outlier]]:
        """The steps' outliers with their evidence, and those among them that are kept, most extreme first.

        The `culprits` of blow-ups, by step and position, are kept however mild they are.
        """
        outliers, kept = [], []
        for table, flagged in backlog:
            for row, outlier in flagged.items():
                found = evidence.get(key_of(vars(outlier)), Evidence({}))
                outlier = dataclasses.replace(
                    outlier, layers=found.layers, first_layer=found.first_layer, preview=found.preview
                )
                outliers.append(outlier)
                has_room = len(self.outliers) < KEPT or (outlier.step, outlier.position) in culprits
                if has_room or _extremity(vars(outlier)) > _extremity(self.outliers[-1]):
                    self._add(outlier, found, table, table.steps.slices[table.steps.containing(row)])
                    others = [each for each in self.outliers if (each["step"], each["position"]) not in culprits]
                    if len(self.outliers) > KEPT:
                        self.outliers.remove(others[-1])
                    kept.append(outlier)
        outliers.sort(key=lambda outlier: outlier.step)
        return outliers, sorted(kept, key=lambda outlier: -_extremity(vars(outlier)))

    def _add(self, outlier: Outlier, found: Evidence, table: StepTable, rows: slice) -> None:
        """Keep an outlier, whose step has these `rows`."""
        positions, ids, norms = table.examples.positions[rows], table.examples.ids[rows], table.examples.norms[rows]
        top = np.argsort(-np.nan_to_num(norms, nan=np.inf), kind="stable")[:_RANKED]
        samples = [None] * len(top) if outlier.sample_id is None else ids[top].tolist()
        ranked = zip(positions[top].tolist(), samples, map(_rounded, norms[top].tolist()), strict=True)
        entry = {name: getattr(outlier, name) for name in ("step", "optimizer", "position", "norm", "threshold")}
        entry |= {"sample": outlier.sample_id, "layers": list(found.layers.items()), "first_layer": found.first_layer}
        self.outliers.append(entry | {"preview": found.stored, "size": len(norms), "ranked": list(map(list, ranked))})
        self.outliers.sort(key=_extremity, reverse=True)
        if outlier.sample_id is not None:
            self.samples.setdefault(outlier.sample_id, {"history": []})
            if found.stored is not None:
                self.show(outlier.sample_id, found)

    def rename(self, name: Callable[[SampleId, int], SampleId]) -> None:
        """Call each sample by its `name` at a step. Those that are watched count as from before any."""
        for outlier in self.outliers:
            if outlier["sample"] is not None:
                outlier["sample"] = name(outlier["sample"], outlier["step"])
                outlier["ranked"] = [[at, name(key, outlier["step"]), norm] for at, key, norm in outlier["ranked"]]
        self.samples = {name(key, -1): entry for key, entry in self.samples.items()}

    def watch(self, suspects: Sequence[SampleId]) -> None:
        """Keep details of these samples and of the outliers', and of no others."""
        flagged = (outlier["sample"] for outlier in self.outliers if outlier["sample"] is not None)
        self.samples = {key: self.samples.get(key) or {"history": []} for key in (*suspects, *flagged)}

    def wanted(self, step: float) -> list[SampleId]:
        """The watched samples that are not yet seen, then those whose tokens' losses are from long before `step`."""
        unseen, stale = [], []
        for key, entry in self.samples.items():
            then = (entry.get("preview") or {}).get("tokens", {}).get("step")
            if "preview" not in entry:
                unseen.append(key)
            elif then is not None and 2 * then < step:
                stale.append(key)
        return unseen + stale

    def lacking(self) -> list[SampleId]:
        return [key for key, entry in self.samples.items() if entry.get("preview") is None]

    def show(self, sample: SampleId, found: Evidence) -> None:
        """Keep a sample's evidence. Its outliers that have no preview take this one."""
        entry = self.samples.setdefault(sample, {"history": []})
        if found.layers:
            entry["layers"] = list(found.layers.items())
        entry["preview"] = found.stored or entry.get("preview")
        for outlier in self.outliers:
            if found.stored and outlier["preview"] is None and outlier["sample"] == sample:
                caption = ", ".join(filter(None, [found.stored["caption"], "from another reading of the sample"]))
                parts = {key: part for key, part in found.stored.items() if key != "tokens"}
                outlier["preview"] = parts | {"caption": caption}

    def follow(self, table: StepTable) -> None:
        """Add these steps to the histories of the watched samples."""
        rows, examples = rows_of(table, self.samples), table.examples
        steps = table.steps.spread([facts.step for facts in table.facts])
        for key, step, norm in zip(
            *(each[rows].tolist() for each in (examples.ids, steps, examples.norms)), strict=True
        ):
            history = self.samples[key]["history"]
            history.append([step, _rounded(norm)])
            if len(history) > _VISITS:
                # Of each pair of visits, the larger stays.
                pairs = zip(history[:-1:2], history[1::2], strict=True)
                history[:-1] = [max(pair, key=lambda visit: extremity(visit[1], 1)) for pair in pairs]


def _extremity(outlier: Mapping[str, Any]) -> float:
    return extremity(outlier["norm"], outlier["threshold"])


def _rounded(norm: float) -> float:
    return float(f"{norm:.5g}")
