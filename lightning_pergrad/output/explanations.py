"""The files that hold a run's explained predictions. This module does not import torch."""

import os

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.output import formats
from lightning_pergrad.output.formats import Location

_PREVIEWS = "explained-previews.json"


def write(folder: Location, scores: Json, previews: Json) -> None:
    """Replace the run's explanations. The `previews` are training data, and go where the run keeps its others."""
    details = formats.read_json(formats.locate(folder, formats.DETAILS)) or {}
    name = os.path.join(os.path.dirname(details.get("previews", "")), _PREVIEWS)
    formats.write_json(formats.locate(folder, name), {"version": formats.VERSION, **previews})
    about = {"version": formats.VERSION, "previews": name}
    formats.write_json(formats.locate(folder, formats.EXPLANATIONS), about | scores)


def read(folder: Location) -> tuple[Json, Json] | None:
    """The scores and the previews, if the run has any explanations. Its previews may have been deleted."""
    if (scores := formats.read_json(formats.locate(folder, formats.EXPLANATIONS))) is None:
        return None
    previews = formats.read_json(formats.locate(folder, scores["previews"]))
    return scores, previews or {"queries": [None] * len(scores["queries"]), "samples": {}, "words": {}}


def folder_of(run: str, log_dir: Location) -> Location | None:
    """The folder in `log_dir` that belongs to this run, even if a later run has set it aside."""
    for name in formats.entries(log_dir):
        if name.startswith(formats.FOLDER):
            owner = formats.read_json(formats.locate(log_dir, name, formats.OWNER))
            if owner is not None and owner["run"] == run:
                return formats.locate(log_dir, name)
    return None
