"""The previews, layers and histories that are kept for the most extreme examples and the most suspect samples."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lightning_pergrad.tracking.outliers import Outlier, extremity
from lightning_pergrad.tracking.reading import Reading, SampleId

KEPT = 100
_RANKED, _VISITS = 128, 64

Json = dict[str, Any]


class Dossiers:
    """Everything here is plain data, ready for a checkpoint and for the dashboard."""

    def __init__(self) -> None:
        #: The most extreme outliers, in that order. Each has its step's largest norms too.
        self.outliers: list[Json] = []
        #: For each sample that is watched: its `history`, and once it has been seen again its `preview` and `layers`.
        self.samples: dict[SampleId, Json] = {}

    def admits(self, outlier: Outlier) -> bool:
        """Whether it is extreme enough to be kept."""
        return len(self.outliers) < KEPT or extremity(outlier.norm, outlier.threshold) > _extremity(self.outliers[-1])

    def add(self, outlier: Outlier, reading: Reading, preview: Json | None) -> None:
        """Keep an outlier, and drop the mildest one if there are too many."""
        top = np.argsort(-np.nan_to_num(reading.norms, nan=np.inf), kind="stable")[:_RANKED].tolist()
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
                "size": len(reading.norms),
                "ranked": [[i, reading.sample(i), float(f"{reading.norms[i]:.5g}")] for i in top],
            }
        )
        self.outliers.sort(key=_extremity, reverse=True)
        del self.outliers[KEPT:]

    def watch(self, suspects: Iterable[SampleId]) -> None:
        """Keep dossiers on these samples and on those of the outliers, and on no others."""
        flagged = (outlier["sample"] for outlier in self.outliers if outlier["sample"] is not None)
        self.samples = {key: self.samples.get(key, {"history": []}) for key in (*suspects, *flagged)}

    def wanted(self) -> frozenset[SampleId]:
        """The watched samples that have no preview yet."""
        return frozenset(key for key, dossier in self.samples.items() if "layers" not in dossier)

    def follow(self, readings: Sequence[Reading]) -> None:
        """Add these steps to the histories of the watched samples."""
        for reading in readings:
            ids = [] if reading.ids is None else reading.ids.tolist()
            for key in self.samples.keys() & ids:
                history = self.samples[key]["history"]
                history.append([reading.step, float(f"{reading.norms[ids.index(key)]:.5g}")])
                if len(history) > _VISITS:
                    # Of each pair of visits, the larger stays.
                    pairs = zip(history[:-1:2], history[1::2], strict=True)
                    history[:-1] = [max(pair, key=lambda visit: extremity(visit[1], 1)) for pair in pairs]

    def stored(self) -> Json:
        return {"outliers": self.outliers, "samples": list(self.samples.items())}

    @classmethod
    def restore(cls, stored: Json) -> "Dossiers":
        dossiers = cls()
        dossiers.outliers, dossiers.samples = stored["outliers"], dict(stored["samples"])
        return dossiers


def _extremity(outlier: Json) -> float:
    return extremity(outlier["norm"], outlier["threshold"])
