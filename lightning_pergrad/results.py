"""Reading what a run has left in its folder, as DataFrames. Nothing here imports torch."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.output import explanations, formats, group_frames, layer_groups, sample_frames, stored
from lightning_pergrad.output.marks import marks_csv, parse_marks

Where = str | os.PathLike[str]
_NORMS = (*(f"norm_p{round(100 * share):02}".replace("p50", "median") for share in formats.QUANTILES), "norm_max")
_NOISE = ("noise_scale", "noise_scale_low", "noise_scale_high")
_WHEN_WRITTEN = {
    formats.SAMPLES: "A run writes its samples when they are known, with a map-style dataset or with sample_id=.",
    formats.HISTORY: "A run writes its history when it has a folder to log to.",
    formats.EXPLANATIONS: "They are written by explain= on a callback, and by explain with log_dir=.",
    formats.GROUPS: "A run has groups with group=, with several loaders or with a ConcatDataset.",
}


class HistoryTables(NamedTuple):
    """A row for each logging step, and a row for each layer at those steps."""

    steps: pd.DataFrame
    layers: pd.DataFrame


def find(log_dir: Where, name: str | None, pattern: str) -> formats.Location:
    """The callback's folder at or under `log_dir` in which a file that matches `pattern` was written last."""
    system, inner = formats.file_system(base := formats.locate(log_dir))
    if not system.exists(inner):
        raise FileNotFoundError(f"{base} does not exist.")
    written: dict[Path, Any] = {}
    for file in system.find(inner):
        path = Path(file).relative_to(inner)
        label = formats.label_of(path.parent.name)
        is_wanted = not path.parent.name or (label is not None and (name is None or label == formats.label(name)))
        if path.name and path.match(pattern) and is_wanted:
            written[path.parent] = system.modified(file)
    if not written:
        raise FileNotFoundError(f"There is no {formats.label(name)}/{pattern} under {base}. {_WHEN_WRITTEN[pattern]}")
    in_order = sorted(written, key=written.__getitem__)
    latest = {
        formats.label_of(folder.name) or "": folder for folder in in_order if folder.parent == in_order[-1].parent
    }
    if len(latest) > 1 and formats.FOLDER not in latest:
        names = ", ".join(sorted(label.removeprefix(f"{formats.FOLDER}_") for label in latest))
        raise ValueError(f"The run under {base} has several callbacks. Give the name of one: {names}.")
    return formats.locate(base, *latest[min(latest)].parts)


def folder_for(log_dir: Where, name: str | None) -> formats.Location:
    """Where more results go: into the folder of the latest run at or under `log_dir`, or else into a new one."""
    try:
        return find(log_dir, name, formats.HISTORY)
    except FileNotFoundError:
        return formats.locate(log_dir, formats.label(name))


def read_explanations(log_dir: Where, name: str | None = None) -> pd.DataFrame:
    """A row for each explained query and each sample that the tab shows for it. The arguments are `read_samples`'.

    ```python
    pairs = read_explanations("lightning_logs")
    pairs[pairs["query"] == 0].nsmallest(5, "similarity")
    ```
    """
    folder = find(log_dir, name, formats.EXPLANATIONS)
    if (found := explanations.read(folder)) is None:
        raise ValueError(f"{formats.locate(folder, formats.EXPLANATIONS)} is damaged. Explain the run again.")
    rows = []
    for number, query in enumerate(found[0]["queries"]):
        about = {"query": number, "query_sample": query["sample"]}
        rows += [about | row for end in query["ends"].values() for row in end]
    columns = None if rows else ["query", "query_sample", "sample", "similarity", "influence", "label"]
    table = pd.DataFrame(rows, columns=columns)
    table = table.astype({"label": "Int64"}).drop_duplicates()
    return table.sort_values(["query", "similarity"], ascending=[True, False], ignore_index=True)


def read_samples(log_dir: Where, name: str | None = None, *, brief: bool = False) -> pd.DataFrame:
    """A run's sample table, most suspect first. `attrs["path"]` is the file that it came from.

    ```python
    samples = read_samples("lightning_logs")
    wrong = samples[samples.cause == "label"]
    ```

    Args:
        log_dir: A run's folder, one above it for the latest run, or a table's own file.
        name: That of the callback, if the run has several.
        brief: Whether a conversation's preview is one line, with the question and the start of the answer.
    """
    system, inner = formats.file_system(path := formats.locate(log_dir))
    if not system.isfile(inner):
        path = formats.locate(find(log_dir, name, formats.SAMPLES), formats.SAMPLES)
    folder, file = formats.split(path)
    # The previews beside a table that was set aside are of other samples.
    details = stored.read_details(folder) if file == formats.SAMPLES else {"outliers": [], "samples": []}
    album = stored.read_album(folder) if file == formats.SAMPLES else {}
    samples = sample_frames.with_preview_column(sample_frames.read_table(path), details, album, brief)
    samples.attrs |= {"path": str(path), "class_names": details.get("class_names")}
    return samples


def read_groups(log_dir: Where, name: str | None = None, *, optimizer: int = 0, by_step: bool = False) -> pd.DataFrame:
    """A run's figures by source, as `callback.groups()` gives them. The first two arguments are `read_samples`'.

    ```python
    read_groups("lightning_logs", by_step=True).pivot(index="step", columns="group", values="loss").plot()
    ```

    Args:
        by_step: Give the curves, as a row for each group at each logging step.
    """
    folder, report = _find_groups(log_dir, name, optimizer)
    if by_step:
        return group_frames.history_of_groups(report["names"], stored.read_history(folder).lines.get(optimizer, []))
    return group_frames.table_of_groups(report)


def read_group_cosines(log_dir: Where, name: str | None = None, *, optimizer: int = 0) -> pd.DataFrame:
    """The cosines between a run's sources, as `callback.group_cosines()` gives them.

    ```python
    read_group_cosines("lightning_logs").loc["web", "code"]
    ```
    """
    return group_frames.cosine_frame(_find_groups(log_dir, name, optimizer)[1])


def _find_groups(log_dir: Where, name: str | None, optimizer: int) -> tuple[formats.Location, Json]:
    folder = find(log_dir, name, formats.GROUPS)
    if (report := stored.read_group_reports(folder).get(optimizer)) is None:
        raise ValueError(f"{formats.locate(folder, formats.GROUPS)} is damaged, or has no optimizer {optimizer}.")
    return folder, report


def read_marks(path: Where, *, base_index: bool = False) -> pd.DataFrame:
    """The marks that the dashboard downloads: a `sample`, an `action` (keep, drop or relabel) and a new `label`.

    With `base_index`, also each sample's index in the dataset beneath a `Subset`.

    ```python
    marks = read_marks("marks.csv")
    dropped = set(marks[marks.action == "drop"]["sample"])
    ```
    """
    marks = parse_marks(formats.read(formats.locate(path)), str(path))
    if base_index and "base_index" not in marks:
        raise ValueError(f"{path} has no base_index. Marks have one only if their run trained on a Subset.")
    return marks if base_index else marks.drop(columns="base_index", errors="ignore")


def write_marks(marks: pd.DataFrame, path: Where) -> None:
    """Save marks so that their ids come back as they are, also from a spreadsheet, which `to_csv` does not ensure.

    ```python
    write_marks(samples[samples.cause == "input"].assign(action="drop"), "marks.csv")
    ```
    """
    formats.write(formats.locate(path), marks_csv(marks))


def read_history(log_dir: Where, name: str | None = None) -> HistoryTables:
    """A run's statistics at its logging steps, for the model and for each layer. The arguments are `read_samples`'.

    ```python
    steps, layers = read_history("lightning_logs")
    layers.pivot(index="step", columns="layer", values="variance")
    ```
    """
    history = stored.read_history(find(log_dir, name, formats.HISTORY))
    steps, by_layer = [], []
    for optimizer, lines in history.lines.items():
        flagged = np.sort([flag.step for flag in history.flags if flag.optimizer == optimizer])
        outliers = np.diff(np.searchsorted(flagged, [line["step"] for line in lines], "right"), prepend=0)
        for line, count in zip(lines, outliers.tolist(), strict=True):
            place = {"step": line["step"], "optimizer": optimizer}
            plain = {key: line.get(key, np.nan) for key in ("grad_norm", "variance", "batch_size", "coverage")}
            spread = dict(zip((*_NORMS, *_NOISE), (*line["quantiles"], *line["noise"]), strict=True))
            steps.append(place | spread | plain | {"outliers": count})
            if "layers" in line and line["layer_names"]:
                sq_norms, variances, *smoothed = formats.unpack(line["layers"]).reshape(len(formats.LAYER_ROWS), -1)
                own = {"layer": line["layer_names"], "norm_rms": np.sqrt(sq_norms), "variance": variances}
                by_layer.append(
                    pd.DataFrame(place | own | dict(zip(_NOISE, layer_groups.noise_scales(*smoothed), strict=True)))
                )
    return HistoryTables(pd.DataFrame(steps), pd.concat(by_layer, ignore_index=True) if by_layer else pd.DataFrame())
