"""What the Explain view is sent: the queries, and for one of them the samples that taught it and hurt it."""

import functools

import pandas as pd

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.dashboard.question import Question, Refusal
from lightning_pergrad.dashboard.review import Review
from lightning_pergrad.output import explanations, formats
from lightning_pergrad.output.cells import id_cell
from lightning_pergrad.output.formats import Location
from lightning_pergrad.output.stored import Stamp, stamp


def queries(question: Question) -> Json:
    scores, previews = _of(question)
    rows = [
        {name: query[name] for name in ("label", "predicted", "loss")}
        | {"sample": str(query["sample"]), "preview": shown}
        for query, shown in zip(scores["queries"], previews["queries"], strict=False)
    ]
    about = {name: scores[name] for name in ("count", "samples", "step", "uncovered")}
    summary = Review(question.folder).causes()
    names = scores["class_names"] or summary["class_names"]
    return about | {"queries": rows, "class_names": names, "classes": len(names or ()) or summary["classes"]}


def samples(question: Question) -> Json:
    """They are `foreign` if the run's table has other samples under their ids, so that a mark would hit those."""
    (scores, previews), number = _of(question), question.integer("query", 0)
    if number >= len(scores["queries"]):
        raise Refusal(f"There is no query {number}.")
    by, review = question.choice("by", ("similarity", "influence"), "similarity"), Review(question.folder)
    answer: Json = {"query": number, "by": by, "foreign": False}
    for end in ("top", "bottom"):
        rows, answer[end] = scores["queries"][number]["ends"][f"{end} {by}"], []
        for row, audited in zip(rows, review.tiles(str(row["sample"]) for row in rows), strict=True):
            preview = previews["samples"].get(audited["sample"])
            if words := previews["words"].get(f"{number} {audited['sample']}"):
                preview = (preview or {}) | {"tokens": words}
            known = {name: audited.get(name) for name in ("sample", "cause", "suggested_label")}
            answer[end].append(row | known | {"cell": id_cell(row["sample"]), "preview": preview})
            answer["foreign"] |= "cell" in audited and _differ(row, audited)
    return answer


def _differ(row: Json, audited: Json) -> bool:
    labels, places = ([each.get(name) for each in (row, audited)] for name in ("label", "base_index"))
    places = [None if pd.isna(place) else place for place in places]
    return places[0] != places[1] or (not pd.isna(labels).any() and labels[0] != labels[1])


def _of(question: Question) -> tuple[Json, Json]:
    if (found := _read(question.folder, stamp(question.folder, formats.EXPLANATIONS))) is None:
        raise Refusal("This run has no explanations that can be read.")
    return found


@functools.lru_cache(maxsize=2)
def _read(folder: Location, _: Stamp) -> tuple[Json, Json] | None:
    return explanations.read(folder)
