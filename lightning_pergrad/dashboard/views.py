"""What each view of the tab is sent. Ids go as text, which JavaScript cannot round."""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np

from lightning_pergrad.dashboard.runs import History, Json
from lightning_pergrad.reporting import formats, layers
from lightning_pergrad.reporting.layers import Array

METRICS = ("norm", "variance", "noise")
#: No chart is wider than about this many points, and no heat map than this many columns.
_POINTS, _COLUMNS = 1500, 300


def _text(sample: int | str | None) -> str | None:
    return None if sample is None else str(sample)


def overview(history: History, details: Json, optimizer: int) -> Json:
    """A long run's lines are thinned, keeping the largest norm of those between. Flags never are."""
    lines = history.lines[optimizer]
    starts = np.arange(0, len(lines), -(-len(lines) // _POINTS))
    shown = [lines[end - 1] for end in (*starts[1:], len(lines))]
    quantiles = np.array([line["quantiles"] for line in shown]).T
    quantiles[-1] = np.fmax.reduceat([line["quantiles"][-1] for line in lines], starts)
    flags = [flag for flag in history.flags if flag.optimizer == optimizer]
    dossiers = dict(details["samples"])
    return {
        "steps": [line["step"] for line in shown],
        "quantiles": quantiles.tolist(),
        "noise": np.array([line["noise"] for line in shown]).T.tolist(),
        "batch_size": [line["batch_size"] for line in shown],
        "usual_batch_size": float(np.median([line["batch_size"] for line in lines[-20:]])),
        "coverage": lines[-1]["coverage"],
        "flags": [[flag.step, _text(flag.sample), flag.position, flag.norm] for flag in flags],
        "status": next((status for status in details["status"] if status["optimizer"] == optimizer), None),
        "noisiest": _noisiest(lines),
        "suspects": [
            {"sample": str(sample), "preview": dossiers.get(sample, {}).get("preview")}
            for sample in details["suspects"].get("sample", [])[:6]
        ],
    }


def _rows(line: Json) -> Array:
    return formats.unpack(line["layers"]).reshape(len(formats.LAYER_ROWS), -1)


def _noisiest(lines: list[Json]) -> list[tuple[str, float]]:
    """The groups of layers with the largest shares of the variance."""
    if (line := next((line for line in reversed(lines) if "layers" in line and line["layer_names"]), None)) is None:
        return []
    names, members = zip(*layers.groups(tuple(line["layer_names"])), strict=True)
    rows = dict(zip(formats.LAYER_ROWS, np.nan_to_num(layers.fold(_rows(line), list(members))), strict=True))
    variances = rows["mean_variance"] if rows["mean_variance"].any() else rows["variance"]
    top = np.argsort(-variances)[:3]
    return [(names[index], float(variances[index] / variances.sum())) for index in top if variances[index] > 0]


def heat_map(history: History, optimizer: int, metric: str) -> Json:
    """A row for every layer and for every module above one. A noise scale's lower bound goes as its negative."""
    lines = [line for line in history.lines[optimizer] if "layers" in line and line["layer_names"]]
    if not lines:
        return {"steps": [], "rows": [], "values": ""}
    names = {name: index for index, name in enumerate(lines[-1]["layer_names"])}
    steps = np.array([line["step"] for line in lines])
    columns = (steps - steps[0]) * (_COLUMNS - 1) // max(1, steps[-1] - steps[0])
    starts = np.flatnonzero(np.diff(columns, prepend=-1))
    ends = np.append(starts[1:], len(lines)) - 1
    chosen = [lines[end] for end in ends] if metric == "noise" else lines
    wanted = slice(2, None) if metric == "noise" else slice(METRICS.index(metric), METRICS.index(metric) + 1)
    values = np.concatenate([_aligned(list(same), wanted, names) for _, same in itertools.groupby(chosen, _naming)])

    rows = _tree([name for name, index in names.items() if not np.isnan(values[..., index]).all()])
    if not rows:
        return {"steps": [], "rows": [], "values": ""}
    folded = layers.fold(values, [[names[name] for name in members] for *_, members in rows])
    if metric == "noise":
        scale, lower, _ = layers.noise_scales(*folded.swapaxes(0, 1))
        cells = np.where(np.isnan(scale), -lower, scale)
    else:
        cells = np.fmax.reduceat(np.sqrt(folded[:, 0]) if metric == "norm" else folded[:, 0], starts)
    described = [{"path": path, "parent": parent, "layers": len(members)} for path, parent, members in rows]
    return {"steps": steps[ends].tolist(), "rows": described, "values": formats.pack(cells.T)}


def _naming(line: Json) -> int:
    return id(line["layer_names"])


def _aligned(lines: list[Json], wanted: slice, names: dict[str, int]) -> Array:
    """Lines that name their layers alike, rearranged to the model as it was last."""
    own = {name: index for index, name in enumerate(lines[0]["layer_names"])}
    values = np.pad(np.stack([_rows(line)[wanted] for line in lines]), ((0, 0), (0, 0), (0, 1)), constant_values=np.nan)
    return values[..., [own.get(name, -1) for name in names]]


def _tree(names: list[str], depth: int = 1, parent: int = -1, rows: Any = None) -> list[tuple[str, int, list[str]]]:
    """Each row's path, the row above it in the tree, and its layers. A module with one child is skipped."""
    rows = [] if rows is None else rows
    children = defaultdict(list)
    for name in names:
        children[".".join(name.split(".")[:depth])].append(name)
    for path, members in children.items():
        if len(members) == 1:
            rows.append((members[0], parent, members))
        elif len(children) == 1:
            _tree(members, depth + 1, parent, rows)
        else:
            rows.append((path, parent, members))
            _tree(members, depth + 1, len(rows) - 1, rows)
    return list(rows)


def samples(details: Json) -> Json:
    """The top of the sample table, with previews."""
    columns, dossiers = details["suspects"], dict(details["samples"])
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return {
        "rows": [
            row | {"sample": str(row["sample"]), "preview": dossiers.get(row["sample"], {}).get("preview")}
            for row in rows
        ]
    }


def sample(history: History, details: Json, key: str) -> Json:
    """One sample's dossier, if it has one, and all its flags."""
    dossier: Json = next((dossier for known, dossier in details["samples"] if str(known) == key), {})
    outlier: Json = next((outlier for outlier in details["outliers"] if _text(outlier["sample"]) == key), {})
    return {
        "history": dossier.get("history", []),
        "layers": dossier.get("layers") or outlier.get("layers", []),
        "preview": dossier.get("preview") or outlier.get("preview"),
        "flags": [[flag.step, flag.optimizer, flag.norm] for flag in history.flags if _text(flag.sample) == key],
    }


def step(history: History, details: Json, optimizer: int, number: int) -> Json:
    """A step's examples, ranked. Where its details were not kept, those are its flags alone."""
    flags = {flag.position: flag for flag in history.flags if flag[:2] == (number, optimizer)}
    kept = [
        o for o in details["outliers"] if (o["step"], o["optimizer"]) == (number, optimizer) and o["position"] in flags
    ]
    ranked = {position: (key, norm) for position, key, norm in (kept[0]["ranked"] if kept else [])}
    ranked |= {position: (flag.sample, flag.norm) for position, flag in flags.items()}
    order = sorted(
        ranked, key=lambda position: (position not in flags, -np.nan_to_num(ranked[position][1], nan=np.inf))
    )
    return {
        "size": kept[0]["size"] if kept else None,
        "examples": [
            {"position": at, "sample": _text(ranked[at][0]), "norm": ranked[at][1], "flagged": at in flags}
            for at in order
        ],
        "outliers": [outlier | {"sample": _text(outlier["sample"]), "ranked": None} for outlier in kept],
    }
