"""The previews, layers and histories that are kept for the most extreme examples and the most suspect samples."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_pergrad.tracking.host_stats import HostStats, SampleId
from lightning_pergrad.tracking.outliers import Outlier, extremity

KEPT = 100
_RANKED, _VISITS = 128, 64

Json = dict[str, Any]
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
        #: For each sample that is watched: its `history`, and once it has been seen again its `preview` and `layers`.
        self.samples: dict[SampleId, Json] = {}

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

    def watch(self, suspects: Iterable[SampleId]) -> None:
        """Keep details of these samples and on those of the outliers, and on no others."""
        flagged = (outlier["sample"] for outlier in self.outliers if outlier["sample"] is not None)
        self.samples = {key: self.samples.get(key, {"history": []}) for key in (*suspects, *flagged)}

    def wanted(self) -> frozenset[SampleId]:
        """The watched samples that have no preview yet."""
        return frozenset(key for key, entry in self.samples.items() if "layers" not in entry)

    def follow(self, steps: Sequence[HostStats], evidence: Mapping[Place, Evidence]) -> None:
        """Add these steps, and what was found in them, to what is kept of the watched samples."""
        by_serial = {stats.serial: stats for stats in steps}
        for (serial, position), found in evidence.items():
            if (key := by_serial[serial].sample(position)) is not None and key in self.samples:
                self.samples[key] |= {"layers": list(found.layers.items()), "preview": found.stored}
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
        return {"outliers": self.outliers, "samples": list(self.samples.items())}

    @classmethod
    def restore(cls, stored: Json) -> "SampleDetails":
        details = cls()
        details.outliers, details.samples = stored["outliers"], dict(stored["samples"])
        return details


def _extremity(outlier: Json) -> float:
    return extremity(outlier["norm"], outlier["threshold"])
