"""What the Layers view is sent: a row for every layer and for every module above one, and a column for some steps."""

import base64
import enum
import itertools
from collections import defaultdict
from typing import Any

import numpy as np

from lightning_pergrad.base.aliases import Array, Json
from lightning_pergrad.dashboard import responses
from lightning_pergrad.dashboard.question import ALL_STEPS
from lightning_pergrad.output import formats, layer_groups
from lightning_pergrad.output.stored import History, status_of

METRICS = ("norm", "variance", "noise")
_COLUMNS = 300


class CellKind(enum.IntEnum):
    """What a cell holds. `static/layers.js` lists these in the same order."""

    VALUE = 0
    AT_LEAST = 1
    UNKNOWN = 2
    FROZEN = 3
    ZERO = 4
    #: Version 1 wrote a zero for a layer that was frozen after it had been trained.
    FROZEN_OR_ZERO = 5
    NOT_FINITE = 6
    #: The layer has a variance, but its signal cannot be told from zero yet.
    EARLY = 7


def heat_map(history: History, details: Json, optimizer: int, metric: str, zoom: range = ALL_STEPS) -> Json:
    """Among the `values`, a noise scale's lower bound goes as its negative."""
    lines = responses.within(
        [line for line in history.lines[optimizer] if "layers" in line and line["layer_names"]], zoom
    )
    if not lines:
        return {"metric": metric, "steps": [], "rows": [], "values": "", "kinds": ""}
    names = {name: index for index, name in enumerate(lines[-1]["layer_names"])}
    steps = np.array([line["step"] for line in lines])
    columns = (steps - steps[0]) * (_COLUMNS - 1) // max(1, steps[-1] - steps[0])
    starts = np.flatnonzero(np.diff(columns, prepend=-1))
    last = [lines[end - 1] for end in (*starts[1:], len(lines))]

    label = responses.labeller(history, details)
    numbers = {label(name): index for name, index in names.items()}
    rows = _tree(list(numbers))
    members = [[numbers[name] for name in inside] for *_, inside in rows]
    said = responses.verdict_of(history, details, optimizer)
    if metric == "noise":
        smoothed = layer_groups.fold(_aligned(last, slice(2, None), names), members)
        scale, lower, _ = layer_groups.noise_scales(*smoothed.swapaxes(0, 1))
        cells = np.where(np.isnan(scale), -lower, scale) * (np.nan if said["kind"] == "withheld" else 1)
    else:
        row = METRICS.index(metric)
        folded = layer_groups.fold(_aligned(lines, slice(row, row + 1), names)[:, 0], members)
        cells = np.fmax.reduceat(np.sqrt(folded) if metric == "norm" else folded, starts)

    uncovered = (status_of(details, optimizer) or {}).get("uncovered", {})
    lacking = {name.partition(".parametrizations.")[0] for name in uncovered} | {
        n.rpartition(".")[0] for n in uncovered
    }
    trained = np.array([~np.isin(list(names), _frozen(line, lacking)) for line in last], float)
    kinds = _kinds(cells, layer_groups.fold(trained, members) == 0, last, said["step"], stale=metric == "noise")
    if metric == "noise" and said["kind"] != "withheld":
        has_variance = np.isfinite(layer_groups.fold(_aligned(last, slice(1, 2), names)[:, 0], members))
        has_variance &= np.array([[line.keys().isdisjoint(["withheld", "lagged"])] for line in last])
        kinds[(kinds == CellKind.UNKNOWN) & has_variance] = CellKind.EARLY
    return {
        "metric": metric,
        "steps": [line["step"] for line in last],
        "rows": [{"path": path, "parent": parent, "layers": len(inside)} for path, parent, inside in rows],
        "values": formats.pack(
            np.where(np.isin(kinds, (CellKind.UNKNOWN, CellKind.NOT_FINITE, CellKind.EARLY)), np.nan, cells).T
        ),
        "kinds": base64.b64encode(kinds.T.astype(np.uint8).tobytes()).decode(),
    }


def _is_version_1(line: Json) -> bool:
    return "usual_batch" not in line


def _frozen(line: Json, lacking: set[str]) -> list[str]:
    """The layers that got no gradient. In version 1 they are those with no value that were not `lacking` coverage."""
    names = line["layer_names"]
    if not _is_version_1(line):
        return [names[index] for index in line.get("frozen", ())]
    if np.isnan(line["quantiles"][0]) or (line["coverage"] < 1 and not lacking):
        return []
    blank = itertools.compress(names, np.isnan(responses.layer_rows(line)[0]))
    return [name for name in blank if line["coverage"] == 1 or name not in lacking]


def _kinds(cells: Array, frozen: Array, lines: list[Json], broken: int | None, stale: bool) -> Array:
    """`broken` is the step from which nothing is finite. Running means are `stale` from there on."""
    old = np.array([[_is_version_1(line)] for line in lines])
    after = np.array([[broken is not None and line["step"] >= broken] for line in lines])
    if after.any() and not after.all():
        frozen = np.where(after & old, frozen[after.argmax() - 1], frozen)
    cases = {
        CellKind.FROZEN: frozen & ~(cells > 0),
        CellKind.NOT_FINITE: np.isinf(cells) | (after & (np.isnan(cells) | stale)),
        CellKind.UNKNOWN: np.isnan(cells) | ((cells == 0) & np.signbit(cells)),
        CellKind.AT_LEAST: cells < 0,
        CellKind.FROZEN_OR_ZERO: (cells == 0) & old,
        CellKind.ZERO: cells == 0,
    }
    return np.select(list(cases.values()), list(cases), CellKind.VALUE)


def _aligned(lines: list[Json], wanted: slice, names: dict[str, int]) -> Array:
    """The `wanted` rows of each line's layers, rearranged to the model as it was last."""
    pieces = []
    for _, group in itertools.groupby(lines, lambda line: id(line["layer_names"])):
        alike = list(group)
        own = {name: index for index, name in enumerate(alike[0]["layer_names"])}
        values = np.stack([responses.layer_rows(line)[wanted] for line in alike])
        padded = np.pad(values, ((0, 0), (0, 0), (0, 1)), constant_values=np.nan)
        pieces.append(padded[..., [own.get(name, -1) for name in names]])
    return np.concatenate(pieces)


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
