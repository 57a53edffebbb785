"""The previews, layers and histories that are kept for the most extreme examples and the most suspect samples."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_pergrad.tracking.host_stats import Array, HostStats, SampleId
from lightning_pergrad.tracking.outliers import Outlier, extremity

KEPT = 100
#: More are watched than are shown, since scores shift.
_LEADERS = 150
_RANKED, _VISITS = 128, 64

Json = dict[str, Any]
Scores = Callable[[list[SampleId]], Array]
#: A measurement's serial number, and a position in it.
Place = tuple[int, int]


@dataclass(frozen=True)
class Evidence:
    """What the rank that saw an example knows of it."""

    layers: dict[str, float]
    first_layer: str | None
    #: Its preview as an image or text, and as plain data.
    preview: Tensor | str | None
    stored: Json | None


class SampleDetails:
    """Everything here is plain data, ready for a checkpoint and for the dashboard."""

    def __init__(self) -> None:
        #: The most extreme outliers, in that order. Each has its step's largest norms too.
        self.outliers: list[Json] = []
        #: For each sample that is watched: its `history`, and once it has been seen its `preview` and `layers`.
        self.samples: dict[SampleId, Json] = {}
        self.class_names: list[str] | None = None

    def file_outliers(
        self, steps: Sequence[tuple[HostStats, list[Outlier]]], evidence: Mapping[Place, Evidence]
    ) -> tuple[list[Outlier], list[Outlier]]:
        """The steps' outliers with their evidence, and those among them that are kept, most extreme first."""
        outliers, kept = [], []
        for stats, flagged in steps:
            for outlier in flagged:
                if (found := evidence.get((stats.serial, outlier.position))) is not None:
                    known = {"layers": found.layers, "first_layer": found.first_layer, "preview": found.preview}
                    outlier = dataclasses.replace(outlier, **known)  # type: ignore[arg-type]
                outliers.append(outlier)
                if self._admits(outlier):
                    self._add(outlier, stats, found.stored if found else None)
                    kept.append(outlier)
                    if outlier.sample_id is not None:
                        self.samples.setdefault(outlier.sample_id, {"history": []})
                        if found is not None and found.stored is not None:
                            self.show(outlier.sample_id, found)
        return outliers, sorted(kept, key=lambda outlier: -extremity(outlier.norm, outlier.threshold))

    def _admits(self, outlier: Outlier) -> bool:
        """Whether it is extreme enough to be kept."""
        return len(self.outliers) < KEPT or extremity(outlier.norm, outlier.threshold) > _extremity(self.outliers[-1])

    def _add(self, outlier: Outlier, stats: HostStats, preview: Json | None) -> None:
        """Keep an outlier, and drop the mildest one if there are too many."""
        top = stats.positions[np.argsort(-np.nan_to_num(stats.norms, nan=np.inf), kind="stable")[:_RANKED]].tolist()
        self.outliers.append(
            {
                "step": outlier.step,
                "optimizer": outlier.optimizer,
                "position": outlier.position,
                "sample": outlier.sample_id,
                "norm": outlier.norm,
                "threshold": outlier.threshold,
                "layers": list(outlier.layers.items()),
                "first_layer": outlier.first_layer,
                "preview": preview,
                "size": len(stats.norms),
                "ranked": [[at, stats.sample(at), float(f"{stats.norms[stats.index(at)]:.5g}")] for at in top],
            }
        )
        self.outliers.sort(key=_extremity, reverse=True)
        del self.outliers[KEPT:]

    def watch(self, suspects: Sequence[SampleId], steps: Sequence[HostStats], scores: Scores) -> None:
        """Keep details of these samples, of the outliers' and of those with the highest scores, and of no others.

        A stream shows each sample once, so those of the latest `steps` must compete now, and not at the next ranking.
        """
        recent = (key for stats in steps if stats.ids is not None for key in stats.ids.tolist())
        pool = list(dict.fromkeys((*suspects, *self.samples, *recent)))
        order = np.argsort(-scores(pool), kind="stable")[:_LEADERS].tolist() if pool else []
        flagged = (outlier["sample"] for outlier in self.outliers if outlier["sample"] is not None)
        kept = (*(pool[at] for at in order), *suspects, *flagged)
        self.samples = {key: self.samples.get(key) or {"history": []} for key in kept}

    def wanted(self, step: float) -> list[SampleId]:
        """The watched samples that have no preview, and then those whose tokens' losses are from long before `step`."""
        ages = (
            (key, (entry.get("preview") or {}).get("tokens", {}).get("step")) for key, entry in self.samples.items()
        )
        stale = [key for key, then in ages if then is not None and 2 * then < step]
        return [key for key, entry in self.samples.items() if "preview" not in entry] + stale

    def lacking(self) -> list[SampleId]:
        return [key for key, entry in self.samples.items() if entry.get("preview") is None]

    def show(self, sample: SampleId, found: Evidence) -> None:
        """Keep a sample's evidence. Its outliers that have no preview take this one."""
        entry = self.samples.setdefault(sample, {"history": []})
        entry |= {"layers": list(found.layers.items())} if found.layers else {}
        entry["preview"] = found.stored or entry.get("preview")
        for outlier in self.outliers:
            if outlier["preview"] is None and outlier["sample"] == sample and found.stored:
                caption = ", ".join(filter(None, [found.stored["caption"], "from another reading of the sample"]))
                outlier["preview"] = {key: x for key, x in found.stored.items() if key != "tokens"} | {
                    "caption": caption
                }

    def follow(self, steps: Sequence[HostStats]) -> None:
        """Add these steps to the histories of the watched samples."""
        for stats in steps:
            ids = [] if stats.ids is None else stats.ids.tolist()
            for key in self.samples.keys() & ids:
                history = self.samples[key]["history"]
                history.append([stats.step, float(f"{stats.norms[ids.index(key)]:.5g}")])
                if len(history) > _VISITS:
                    # Of each pair of visits, the larger stays.
                    pairs = zip(history[:-1:2], history[1::2], strict=True)
                    history[:-1] = [max(pair, key=lambda visit: extremity(visit[1], 1)) for pair in pairs]

    def stored(self) -> Json:
        return {"outliers": self.outliers, "samples": list(self.samples.items()), "class_names": self.class_names}

    @classmethod
    def restore(cls, stored: Json) -> "SampleDetails":
        details = cls()
        details.outliers, details.samples = stored["outliers"], dict(stored["samples"])
        details.class_names = stored.get("class_names")
        return details


def _extremity(outlier: Json) -> float:
    return extremity(outlier["norm"], outlier["threshold"])
