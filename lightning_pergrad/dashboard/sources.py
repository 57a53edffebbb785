"""What the Sources view is sent. A name goes as text, with a `key` that tells the number 7 from the text "7"."""

import numpy as np

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.dashboard.question import Question, Refusal
from lightning_pergrad.dashboard.responses import within
from lightning_pergrad.output import formats
from lightning_pergrad.output.cells import id_cell
from lightning_pergrad.output.group_frames import CURVES, curves_of, in_order
from lightning_pergrad.output.stored import read_group_reports

#: The most sources that the picture of cosines shows, and the charts, and the most points of a curve.
_IN_PICTURE, _ON_CHARTS, _POINTS = 40, 6, 600


def sources(question: Question) -> Json:
    """The table and the cosines, and the curves of the sources that are `drawn`, or else of those that matter most."""
    history, _, optimizer = question.subject
    try:
        report = read_group_reports(question.folder).get(optimizer)
    except ValueError as why:
        raise Refusal(str(why)) from None
    if report is None:
        raise Refusal("This optimizer's examples are in no group.")
    names, figures = report["names"], report["figures"]
    keys, order = list(map(id_cell, names)), in_order(names)
    by_weight = sorted(order, key=lambda code: (code != report["standout"], -figures["examples"][code]))
    drawn = [keys[code] for code in order if code in by_weight[:_ON_CHARTS]]
    if question.text("drawn", ""):
        drawn = [key if key in keys else "" for key in question.strings("drawn")[:_ON_CHARTS]]
    pictured = [code for code in order if code in by_weight[:_IN_PICTURE]]
    cosines = formats.unpack(report["cosines"]).reshape(len(names), -1)

    lines = within([line for line in history.lines[optimizer] if "groups" in line], question.zoom)
    steps, values = curves_of(lines[:: -max(1, -(-len(lines) // _POINTS))][::-1], len(names))
    return {
        "sentence": report["sentence"],
        "rows": [
            {"key": keys[code], "name": str(names[code]), "stands_out": code == report["standout"]}
            | {figure: column[code] for figure, column in figures.items()}
            for code in order
        ],
        "pictured": [str(names[code]) for code in pictured],
        "cosines": cosines[np.ix_(pictured, pictured)].tolist(),
        "drawn": drawn,
        "steps": steps,
        "curves": [key and dict(zip(CURVES, values[..., keys.index(key)].T.tolist(), strict=True)) for key in drawn],
    }
