"""The forms of the sample table: samples.csv, its part of details.json, and a DataFrame."""

import csv
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_pergrad.reporting import formats
from lightning_pergrad.tracking.host_stats import Array, SampleId
from lightning_pergrad.tracking.ranking import OF_EACH_CAUSE, Ranking

if TYPE_CHECKING:
    from pandas import DataFrame

    from lightning_pergrad.tracking.samples import SampleTable

#: The type of each column, in order. `base_index` is there only under a `Subset`.
COLUMNS: dict[str, Any] = {
    "sample": SampleId,
    "score": float,
    "cause": str,
    "relative_loss": float,
    "input_oddness": float,
    "mean_norm": float,
    "visits": int,
    "flags": int,
    "base_index": int,
    "rarity": float,
    "duplicate_of": SampleId,
    "label": int,
    "suggested_label": int,
    "confidence": float,
    "basis": str,
}
#: Readers of version 1 take every cell of these for a number, so there what is unknown is `nan` and not blank.
_NEVER_BLANK = ("relative_loss", "mean_norm")
#: The number of samples in the dashboard, and of the similar ones that it shows beside each.
_SHOWN, SIMILAR = 1000, 6
_ROWS_AT_ONCE = 1 << 14


def _arrays(ranking: Ranking, base_indices: Array | None) -> dict[str, Array]:
    found = dict(ranking.columns)
    if base_indices is not None:
        size = len(base_indices)
        places = (key if isinstance(key, int) and 0 <= key < size else size for key in ranking.ids)
        found["base_index"] = np.append(base_indices, -1)[np.fromiter(places, int)]
    return {name: found[name] for name in COLUMNS if name in found}


def _plain(name: str, values: Array) -> list[Any]:
    if COLUMNS[name] is float:
        return [None if math.isnan(x) else float(f"{x:.6g}") for x in values.tolist()]
    return [None if x < 0 else x for x in values.tolist()] if COLUMNS[name] is int else list(values.tolist())


def columns(ranking: Ranking, base_indices: Array | None) -> dict[str, list[Any]]:
    """As plain values, with `None` for what is unknown."""
    return {name: _plain(name, values) for name, values in _arrays(ranking, base_indices).items()}


def write(path: formats.Location, ranking: Ranking, base_indices: Array | None) -> None:
    def cells(name: str, values: Array) -> Iterable[Any]:
        plain = _plain(name, values)
        if name in _NEVER_BLANK:
            return [math.nan if value is None else value for value in plain]
        return map(formats.to_cell, plain) if COLUMNS[name] is SampleId else plain

    arrays = _arrays(ranking, base_indices)
    with formats.atomically(path) as file:
        writer = csv.writer(file)
        writer.writerow([*arrays, "format"])
        for start in range(0, len(ranking.scores), _ROWS_AT_ONCE):
            part = (cells(name, values[start : start + _ROWS_AT_ONCE]) for name, values in arrays.items())
            writer.writerows((*row, formats.VERSION) for row in zip(*part, strict=True))


def summary(table: "SampleTable", ranking: Ranking, base_indices: Array | None, final: bool) -> dict[str, Any]:
    """What details.json says of the samples. Similar ones are sought only for the `final` one."""
    watched = ranking.watched() if final else []
    nearest = ([(key, round(distance, 4)) for key, distance in each] for each in table.similar(watched, SIMILAR))
    audit = {
        "samples": ranking.total,
        "basis": ranking.basis,
        "causes": ranking.counts,
        "by_cause": ranking.by_cause(),
        "similar": list(zip(watched, nearest, strict=True)),
        "compared": ranking.compared,
    }
    return {"suspects": columns(ranking.top(_SHOWN, OF_EACH_CAUSE), base_indices), "audit": audit}


def frame(values: Mapping[str, Any], details: Mapping[str, Any]) -> "DataFrame":
    """These columns in their types, blank ones for those that are missing, and the previews among `details`."""
    import pandas as pd

    ids = list(values["sample"])
    are_numbers, typed = all(isinstance(key, int) for key in ids), {}
    for name, kind in COLUMNS.items():
        if name == "base_index" and name not in values:
            continue
        column = pd.Series(values.get(name, [None] * len(ids)), dtype=object if kind in (SampleId, str) else float)
        if kind is SampleId and all(not isinstance(key, str) for key in column) and are_numbers:
            column = pd.Series(pd.array(column.tolist(), "Int64")).astype("int64" if name == "sample" else "Int64")
        elif kind is int:
            column = column.where(column >= 0).astype("int64" if name in ("visits", "flags") else "Int64")
        typed[name] = column.fillna("") if kind is str else column
    shown = [(entry["sample"], entry) for entry in reversed(details["outliers"])] + list(details["samples"])
    previews = {key: _as_text(entry["preview"]) for key, entry in shown if entry.get("preview")}
    return pd.DataFrame(typed | {"preview": pd.Series([previews.get(key) for key in ids], dtype=object)})


def frame_of(ranking: Ranking, base_indices: Array | None, details: Mapping[str, Any]) -> "DataFrame":
    return frame(_arrays(ranking, base_indices), details)


def _as_text(preview: Mapping[str, str]) -> str:
    return f"data:image/png;base64,{preview['png']}" if "png" in preview else preview["text"]
