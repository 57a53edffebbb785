"""The files in a run's `pergrad` folder. The dashboard reads them through this module, which does not import torch."""

import base64
import csv
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec
import numpy as np
from numpy.typing import NDArray

#: Of the tables, details and histories, and of saved batches.
VERSION, BATCH_VERSION = 2, 1
FOLDER = "pergrad"
#: A local file or folder, or the URL of a remote one.
Location = Path | str
SAMPLES, DETAILS, HISTORY = "samples.csv", "details.json", "history-*.jsonl"
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
#: The rows of a history line's `layers`. The last four are smoothed, and their margins are at 95%.
LAYER_ROWS = ("sq_norm", "variance", "mean_variance", "variance_margin", "mean_signal", "signal_margin")

# What a spreadsheet would read as a formula, a number, a date or a truth value.
_NOT_PLAIN = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d", re.IGNORECASE
)


def label(name: str | None) -> str:
    """The folder of the callback with this `name`, which is also the first part of its tags."""
    return FOLDER if name is None else f"{FOLDER}_{name}"


def is_label(text: str) -> bool:
    """Whether a folder of this name is a callback's, and not an earlier run's that was set aside."""
    return re.fullmatch(rf"{FOLDER}(_\w+)?", text) is not None


def locate(base: str | os.PathLike[str], *names: str) -> Location:
    """`base` and the `names` below it: a `Path`, or the URL if `base` is remote."""
    base = os.fspath(base).removeprefix("file://")
    return "/".join([base.removesuffix("/"), *names]) if "://" in base else Path(base, *names)


def pack(values: NDArray[Any]) -> str:
    """An array as text: little-endian single precision in base 64."""
    with np.errstate(over="ignore"):
        return base64.b64encode(values.astype("<f4").tobytes()).decode()


def unpack(text: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), "<f4")


def to_cell(sample: int | str) -> int | str:
    """An id for the sample table. A leading apostrophe keeps text as text in a spreadsheet."""
    return f"'{sample}" if isinstance(sample, str) and _NOT_PLAIN.match(sample) else sample


def read_samples(path: Location) -> Iterator[dict[str, str]]:
    """The rows of a sample table, with ids as they were."""
    with open_file(path, encoding="utf-8-sig") as file:
        rows = csv.DictReader(file)
        if (rows.fieldnames or [])[:2] != ["sample", "score"]:
            raise ValueError(f"{path} is not a sample table: its first columns are not sample and score.")
        for row in rows:
            yield row | {"sample": row["sample"].removeprefix("'")}


@contextmanager
def open_file(path: Location, mode: str = "r", encoding: str = "utf-8") -> Iterator[IO[Any]]:
    """Unlike `fsspec.open`, this does not take a `*` or a `[` in the path for a pattern."""
    system, inner = file_system(path)
    with system.open(inner, mode, **({} if "b" in mode else {"encoding": encoding, "newline": ""})) as file:
        yield file


def file_system(path: Location) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system that has `path`, and the path within it."""
    if isinstance(path, Path):
        return fsspec.filesystem("file"), path.absolute().as_posix()
    system, inner = fsspec.url_to_fs(path)
    return system, inner


@contextmanager
def atomically(path: Location, mode: str = "w") -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is whole."""
    system, inner = file_system(path)
    parent, _, name = inner.rpartition("/")
    system.makedirs(parent, exist_ok=True)
    if isinstance(path, str):  # An object store shows an upload only once it is complete.
        content = io.BytesIO() if "b" in mode else io.StringIO(newline="")
        yield content
        data = content.getvalue()
        system.pipe_file(inner, data.encode() if isinstance(data, str) else data)
        return
    draft = path.with_name(f".{name}.{os.getpid()}")
    try:
        with open_file(draft, mode) as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
