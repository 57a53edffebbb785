"""What the Overview and the Step view are sent. Ids go as text, which JavaScript cannot round."""

import bisect
import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from lightning_pergrad.base.aliases import Array, Json
from lightning_pergrad.dashboard.question import ALL_STEPS
from lightning_pergrad.output import formats, layer_groups
from lightning_pergrad.output.link import whereabouts
from lightning_pergrad.output.stored import Flag, History, status_of
from lightning_pergrad.output.verdict import onset, verdict

#: No chart is wider than about this many points.
_POINTS = 1500
_SUSPECTS, _KEPT_OUTLIERS = 6, 100


def _text(sample: int | str | None) -> str | None:
    return None if sample is None else str(sample)


def verdict_of(history: History, details: Json, optimizer: int) -> Json:
    flags = [(flag.step, flag.norm) for flag in history.flags_of(optimizer)]
    return verdict(history.lines[optimizer], flags, status_of(details, optimizer)).stored()


def within(lines: list[Json], steps: range) -> list[Json]:
    """With one more on each side, so that a curve runs to the edges of its chart."""
    first, last = (bisect.bisect_left(lines, step, key=lambda line: line["step"]) for step in (steps.start, steps.stop))
    return lines[max(0, first - 1) : last + 1]


def layer_rows(line: Json) -> Array:
    return formats.unpack(line["layers"]).reshape(len(formats.LAYER_ROWS), -1)


def labeller(history: History, details: Json) -> Callable[[str], str]:
    """A layer is named after its module. Where other layers lie inside that module, its label says which part it is."""
    names = {name for lines in history.lines.values() for name in lines[-1].get("layer_names") or ()}
    parents = {name[:at] for name in names for at, letter in enumerate(name) if letter == "."}
    labels = {name: f"{name}.(own parameters)" for name in names & parents}
    for status in details["status"]:
        labels |= status.get("layer_labels", {})
    return lambda name: labels.get(name, name)


def overview(history: History, details: Json, optimizer: int, zoom: range = ALL_STEPS) -> Json:
    """A long run's lines are thinned, keeping the largest norm of those between. Flags never are."""
    said, label = verdict_of(history, details, optimizer), labeller(history, details)
    everything, flags = history.lines[optimizer], history.flags_of(optimizer)
    lines = within(_ended(_without_flags(everything, flags), said["step"]), zoom)
    starts = np.arange(0, len(lines), -(-len(lines) // _POINTS))
    shown = [lines[end - 1] for end in (*starts[1:], len(lines))]
    quantiles = np.array([line["quantiles"] for line in shown]).T
    quantiles[-1] = np.fmax.reduceat([line["quantiles"][-1] for line in lines], starts)
    noise = np.array([line["noise"] for line in shown]).T
    sound = [line for line in everything if said["step"] is None or line["step"] < said["step"]]
    kept, began = [o for o in details["outliers"] if o["optimizer"] == optimizer], _blow_up(everything[-1])
    spoiled = [o for o in kept if o["step"] == said["step"]]
    first_layer = said["layer"] or next((o["first_layer"] for o in spoiled if o["first_layer"]), None)
    culprits = spoiled
    if began is not None:
        culprits = [o for o in kept if (o["step"], o["position"]) == (began["step"], began["position"])]
    others = {other: verdict_of(history, details, other)["step"] for other in history.lines if other != optimizer}
    if first_layer:
        shown_as = label(first_layer)
        said |= {"layer": shown_as, "detail": said["detail"].replace(f" {first_layer}.", f" {shown_as}.")}
    return {
        "optimizer": optimizer,
        "optimizers": sorted(history.lines),
        "verdict": said,
        "steps": [line["step"] for line in shown],
        "quantiles": quantiles.tolist(),
        "noise": (noise * np.nan if said["kind"] == "withheld" else noise).tolist(),
        "grad_norm": [line.get("grad_norm") for line in shown],
        "batch_size": [line["batch_size"] for line in shown],
        "usual_batch_size": float(np.median([line["batch_size"] for line in everything[-20:]])),
        "coverage": everything[-1]["coverage"],
        "flags": [[flag.step, _text(flag.sample), flag.position, flag.norm] for flag in flags],
        "flags_elsewhere": sorted(Counter(f.optimizer for f in history.flags if f.optimizer != optimizer).items()),
        "status": status_of(details, optimizer),
        "noisiest": _noisiest(sound, label),
        "suspects": _suspects(details),
        "causes": details.get("audit", {}).get("causes"),
        "spoiled": [
            {"position": o["position"], "preview": o["preview"], "layers": _relabelled(o["layers"][:3], label)}
            for o in culprits[:_SUSPECTS]
        ],
        "blow_up": began,
        "broken_elsewhere": sorted((other, step) for other, step in others.items() if step is not None),
        "resumed": _resumed(history),
    }


def _blow_up(line: Json) -> Json | None:
    found: Json | None = line.get("blow_up")
    return found and found | {"sample": _text(found["sample"]), "words": onset(found)}


def _resumed(history: History) -> Json | None:
    """With the earlier folder as the list of runs names it."""
    resumed = history.resumed
    return resumed and resumed | {"from": resumed["from"] and whereabouts(resumed["from"])}


def _without_flags(lines: list[Json], flags: list[Flag]) -> list[Json]:
    """A flag is drawn at its own step. Among the norms of its line, it would show again at the logging step."""
    steps = [line["step"] for line in lines]
    shown = list(lines)
    for flag in flags:
        if (at := bisect.bisect_left(steps, flag.step)) < len(lines):
            *quantiles, largest = lines[at]["quantiles"]
            if "unflagged" in lines[at]:
                shown[at] = lines[at] | {"quantiles": lines[at]["unflagged"]}
            elif math.isclose(largest, flag.norm, rel_tol=1e-4):  # Before format 3.
                shown[at] = lines[at] | {"quantiles": [*quantiles, np.nan]}
    return shown


def _ended(lines: list[Json], step: int | None) -> list[Json]:
    """Curves stop before the `step` from which nothing is finite. The line that spans it has the norms before it."""
    if step is None:
        return lines
    sound = [line for line in lines if line["step"] < step]
    after: list[Json] = [line | {"noise": [np.nan] * 3, "grad_norm": None} for line in lines[len(sound) :]]
    if after and step - 1 > (sound[-1]["step"] if sound else -1):
        sound.append(after[0] | {"step": step - 1})
    return sound + [line | {"quantiles": [np.nan] * len(line["quantiles"])} for line in after]


def _noisiest(lines: list[Json], label: Callable[[str], str]) -> list[tuple[str, float]]:
    """The groups of layers with the largest shares of the variance."""
    if (line := next((line for line in reversed(lines) if "layers" in line and line["layer_names"]), None)) is None:
        return []
    names, members = zip(*layer_groups.groups(tuple(map(label, line["layer_names"]))), strict=True)
    folded = np.nan_to_num(layer_groups.fold(layer_rows(line).astype(float), list(members)), posinf=0)
    rows = dict(zip(formats.LAYER_ROWS, folded, strict=True))
    variances = rows["mean_variance"] if rows["mean_variance"].any() else rows["variance"]
    top = np.argsort(-variances)[:3]
    return [(names[index], float(variances[index] / variances.sum())) for index in top if variances[index] > 0]


def _suspects(details: Json) -> list[Json]:
    """The highest scores. Where the table tells ordinary samples from the others, only the others."""
    columns, kept = details["suspects"], dict(details["samples"])
    pairs = zip(columns.get("sample", []), columns.get("cause", []), strict=True)
    top = [sample for sample, cause in pairs if cause][:_SUSPECTS]
    return [{"sample": str(sample), "preview": kept.get(sample, {}).get("preview")} for sample in top]


def _relabelled(pairs: list[tuple[str, float]], label: Callable[[str], str]) -> list[tuple[str, float]]:
    return [(label(name), share) for name, share in pairs]


def sample(history: History, details: Json, key: str) -> Json:
    """What is kept of one sample, and all its flags."""
    kept: Json = next((kept for known, kept in details["samples"] if str(known) == key), {})
    outlier: Json = next((outlier for outlier in details["outliers"] if _text(outlier["sample"]) == key), {})
    return {
        "sample": key,
        "history": kept.get("history", []),
        "layers": _relabelled(kept.get("layers") or outlier.get("layers", []), labeller(history, details)),
        "preview": kept.get("preview") or outlier.get("preview"),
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
    label = labeller(history, details)
    return {
        "step": number,
        "size": kept[0]["size"] if kept else None,
        "examples": [
            {"position": at, "sample": _text(ranked[at][0]), "norm": ranked[at][1], "flagged": at in flags}
            for at in order
        ],
        "outliers": [
            o
            | {"sample": _text(o["sample"]), "ranked": None, "layers": _relabelled(o["layers"], label)}
            | {"first_layer": o["first_layer"] and label(o["first_layer"])}
            for o in kept
        ],
        "lacking": _why_lacking(details, optimizer, number),
        "skipped": any(number in line.get("skipped", ()) for line in history.lines[optimizer]),
    }


def _why_lacking(details: Json, optimizer: int, step: int) -> str:
    """Why a flag of this step would have no details. Version 1 does not say which step its details reach."""
    status, full = status_of(details, optimizer), len(details["outliers"]) >= _KEPT_OUTLIERS
    if status is None or status.get("step", step) < step:
        return "pending"
    if "step" not in status:
        return "unknown" if full else "pending"
    return "crowded" if full else "lost"
