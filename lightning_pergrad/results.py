"""Reading what a run has left in its folder, as DataFrames. Nothing here imports torch."""

import csv
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_pergrad.dashboard import runs
from lightning_pergrad.reporting import formats, layers, sample_table
from lightning_pergrad.tracking.host_stats import SampleId

Where = str | os.PathLike[str]
_INTEGER = re.compile(r"-?[0-9]+")
_ACTIONS = ("keep", "drop", "relabel")
_NORMS = (*(f"norm_p{round(100 * share):02}".replace("p50", "median") for share in formats.QUANTILES), "norm_max")
_NOISE = ("noise_scale", "noise_scale_low", "noise_scale_high")


class History(NamedTuple):
    """A row for each logging step, and a row for each layer at those steps."""

    steps: pd.DataFrame
    layers: pd.DataFrame


def find(log_dir: Where, name: str | None, pattern: str) -> formats.Location:
    """The callback's folder at or under `log_dir` in which a file that matches `pattern` was written last."""
    system, inner = formats.file_system(base := formats.locate(log_dir))
    system.invalidate_cache(inner)
    if not system.exists(inner):
        raise FileNotFoundError(f"{base} does not exist.")
    written: dict[Path, Any] = {}
    for file in system.find(inner):
        if (path := Path(file).relative_to(inner)).name and path.match(pattern):
            folder = path.parent
            is_wanted = formats.is_label(folder.name) if name is None else folder.name == formats.label(name)
            written |= {folder: system.modified(file)} if is_wanted or not folder.name else {}
    if not written:
        raise FileNotFoundError(
            f"There is no {formats.label(name)}/{pattern} under {base}. A run writes its samples when they are known, "
            "with a map-style dataset or with sample_id=, and its history when it has a folder to log to."
        )
    run = max(written, key=written.__getitem__).parent
    labels = sorted(folder.name for folder in written if folder.parent == run)
    if len(labels) > 1 and formats.FOLDER not in labels:
        names = ", ".join(label.removeprefix(f"{formats.FOLDER}_") for label in labels)
        raise ValueError(f"The run under {base} has several callbacks. Give the name of one: {names}.")
    return formats.locate(base, *(run / labels[0]).parts)


def read_samples(log_dir: Where, name: str | None = None) -> pd.DataFrame:
    """A run's sample table, most suspect first. `attrs["path"]` is the file that it came from.

    ```python
    samples = read_samples("lightning_logs")
    wrong = samples[samples.cause == "label"]
    ```

    Args:
        log_dir: A run's folder, one above it for the latest run, or a table's own file.
        name: That of the callback, if the run has several.
    """
    system, inner = formats.file_system(path := formats.locate(log_dir))
    if not system.isfile(inner):
        path = formats.locate(find(log_dir, name, formats.SAMPLES), formats.SAMPLES)
    folder, file = (path.parent, path.name) if isinstance(path, Path) else path.rsplit("/", 1)
    # The previews beside a table that was set aside are of other samples.
    details = runs.read_details(folder) if file == formats.SAMPLES else {"outliers": [], "samples": []}
    samples = sample_table.frame(_read_columns(path), details)
    samples.attrs |= {"path": str(path), "class_names": details.get("class_names")}
    return samples


def _read_columns(path: formats.Location) -> dict[str, list[Any]]:
    parsers: dict[Any, Any] = {
        SampleId: _id,
        str: str,
        int: lambda cell: int(cell or -1),
        float: lambda cell: float(cell or "nan"),
    }
    rows = _rows(path)
    if (header := next(rows, (0, []))[1])[:2] != ["sample", "score"]:
        raise ValueError(
            f"{path} is not a sample table as a run writes it: its first line does not begin with sample,score."
        )
    read = [parsers[sample_table.COLUMNS.get(name, int if name == "format" else str)] for name in header]
    columns: list[list[Any]] = [[] for _ in header]
    for line, row in rows:
        try:
            if len(row) != len(header) or not row[0] + row[1]:
                raise ValueError(f"it has {sum(map(bool, row))} cells under {len(header)} columns")
            for column, parse, cell in zip(columns, read, row, strict=True):
                column.append(parse(cell))
        except ValueError as error:
            raise ValueError(f"{path} is damaged at line {line}: {error!s:.100}.") from None
    found = dict(zip(header, columns, strict=True))
    if (version := max(found.get("format") or [1])) > formats.VERSION:
        raise ValueError(f"{path} has format {version}. Upgrade lightning-pergrad to read it.")
    return found


def _rows(path: formats.Location, delimiters: str = ",") -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with the number of its line."""
    with formats.open_file(path, encoding="utf-8-sig") as file:
        try:
            delimiter = max(delimiters, key=file.read(4096).lstrip().partition("\n")[0].count)
            file.seek(0)
            reader = csv.reader(file, delimiter=delimiter)
            yield from ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
        except csv.Error as error:
            raise ValueError(f"{path} is damaged: {error}.") from None


def _id(cell: str) -> SampleId | None:
    """Text that looks like a number was written with an apostrophe."""
    return int(cell) if _INTEGER.fullmatch(cell) else cell.removeprefix("'") if cell else None


def read_marks(path: Where) -> pd.DataFrame:
    """The marks that the dashboard downloads: a `sample`, an `action` (keep, drop or relabel) and a new `label`.

    ```python
    marks = read_marks("marks.csv")
    dropped = set(marks[marks.action == "drop"]["sample"])
    ```
    """
    rows = _rows(formats.locate(path), ",;\t")
    marks: dict[SampleId | None, tuple[str, int | None]] = {}
    header = [name.strip().lower() for name in next(rows, (0, []))[1]]
    if not {"sample", "action"} <= set(header):
        raise ValueError(f"{path} has no marks: its first line must name the columns sample, action and label.")
    for line, row in rows:
        cells = dict(zip(header, row, strict=False))
        key, action, label = (cells.get(name, "").strip() for name in ("sample", "action", "label"))
        action, label, problem = action.lower(), label.removesuffix(".0"), None
        if action not in _ACTIONS:
            problem = f"the action is {action!r}, and not one of {', '.join(_ACTIONS)}"
        elif action == "relabel" and not label.isdecimal():
            problem = f"the new label is {label!r}, and not the number of a class"
        elif not key or (key[0].isdecimal() and not _INTEGER.fullmatch(key)):
            problem = f"the sample is {key!r}. Write a number in full and in digits alone, and other ids after a '"
        else:
            mark = action, int(label) if action == "relabel" else None
            if marks.setdefault(_id(key if _INTEGER.fullmatch(key) else cells["sample"]), mark) != mark:
                problem = f"sample {key} has another mark further up"
            elif type(first := next(iter(marks))) is not type(last := next(reversed(marks))):
                problem = f"the samples {first!r} and {last!r} are not both numbers or both text"
        if problem:
            raise ValueError(f"{path}, line {line}: {problem}.")
    actions, labels = ([mark[index] for mark in marks.values()] for index in (0, 1))
    ids = pd.Series(list(marks), dtype="int64" if all(isinstance(key, int) for key in marks) else object)
    return pd.DataFrame({"sample": ids, "action": pd.Series(actions, dtype=object), "label": pd.array(labels, "Int64")})


def read_history(log_dir: Where, name: str | None = None) -> History:
    """A run's statistics at its logging steps, for the model and for each layer. The arguments are `read_samples`'.

    ```python
    steps, layers = read_history("lightning_logs")
    layers.pivot(index="step", columns="layer", values="variance")
    ```
    """
    history = runs.read_history(find(log_dir, name, formats.HISTORY))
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
                    pd.DataFrame(place | own | dict(zip(_NOISE, layers.noise_scales(*smoothed), strict=True)))
                )
    return History(pd.DataFrame(steps), pd.concat(by_layer, ignore_index=True) if by_layer else pd.DataFrame())
