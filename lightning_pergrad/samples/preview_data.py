"""Taking the previews out of a run's details, and putting them back. This module does not import torch.

Previews are training data. They go into files of their own in the run's folder, while the rest of the details also
goes into checkpoints, which people share.
"""

from collections.abc import Mapping
from typing import Any

from lightning_pergrad.base.aliases import Json, SampleId

#: The previews of many samples, each as JSON, which takes far less memory than its objects would. Those in the details
#: are fewer, and from later visits.
Album = dict[SampleId, str]


def key_of(outlier: Mapping[str, Any]) -> str:
    """Tells an outlier from all others on every rank, though an optimizer may step several times under one number."""
    return f"{outlier['step']} {outlier['optimizer']} {outlier['position']} {outlier['norm']!r}"


def previews_in(details: Json) -> Json:
    return {
        "outliers": {key_of(outlier): outlier["preview"] for outlier in details["outliers"] if outlier["preview"]},
        "samples": [(sample, entry["preview"]) for sample, entry in details["samples"] if entry.get("preview")],
    }


def without_previews(details: Json) -> Json:
    outliers = [outlier | {"preview": None} for outlier in details["outliers"]]
    samples = [(sample, {k: v for k, v in entry.items() if k != "preview"}) for sample, entry in details["samples"]]
    return details | {"outliers": outliers, "samples": samples}


def with_previews(details: Json, previews: Json) -> Json:
    """Those that the details have already stay."""
    outliers = [o | {"preview": o["preview"] or previews["outliers"].get(key_of(o))} for o in details["outliers"]]
    samples = dict(details["samples"])
    for sample, preview in previews["samples"]:
        entry = samples.get(sample, {"history": []})
        samples[sample] = entry | {"preview": entry.get("preview") or preview}
    return details | {"outliers": outliers, "samples": list(samples.items())}


def as_cell(preview: Json) -> str:
    """For a table: the text, or the picture as a `data:` URL."""
    return f"data:image/png;base64,{preview['png']}" if "png" in preview else str(preview["text"])
