"""The files in a run's `pergrad` folder. The dashboard reads them through this module, which does not import torch."""

import base64
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

from lightning_pergrad.base.aliases import Array, Json

#: Of the files and of a checkpoint's state, and of saved batches.
VERSION, BATCH_VERSION = 3, 1
FOLDER = "pergrad"
#: A local file or folder, or the URL of a remote one.
Location = Path | str
SAMPLES, DETAILS, HISTORY = "samples.csv", "details.json", "history-*.jsonl"
PREVIEWS, ALBUM, OWNER = "previews-*.json", "previews-*.jsonl", "run.json"
GROUPS = "groups.json"
EXPLANATIONS = "explanations.json"
#: The user may put this file in the folder.
MARKS = "marks.csv"

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
#: The rows of a history line's `layers`. The last four are smoothed, and their margins are at 95%.
LAYER_ROWS = ("sq_norm", "variance", "mean_variance", "variance_margin", "mean_signal", "signal_margin")

# What a spreadsheet would read as a formula, a number, a date or a truth value.
_NOT_PLAIN = re.compile(
    r"[\W\d]|int:|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d", re.IGNORECASE
)


class LaterFormat(ValueError):
    """A file was written by a later release."""


def check_version(version: int) -> None:
    if version > VERSION:
        raise LaterFormat(f"This run was written in format {version}. Upgrade lightning-pergrad to read it.")


def label(name: str | None) -> str:
    """The folder of the callback with this `name`, which is also the first part of its tags."""
    return FOLDER if name is None else f"{FOLDER}_{name}"


def label_of(folder: str) -> str | None:
    """The label in a folder's name, if it is a callback's, and not an earlier run's that was set aside."""
    match = re.fullmatch(rf"({FOLDER}(_\w+)?)(-\d+)?", folder)
    return match and match[1]


def pack(values: Array) -> str:
    """An array as text: little-endian single precision in base 64."""
    with np.errstate(over="ignore"):
        return base64.b64encode(values.astype("<f4").tobytes()).decode()


def unpack(text: str) -> Array:
    return np.frombuffer(base64.b64decode(text), "<f4")


def to_cell(value: Any) -> Any:
    """A leading apostrophe keeps text as text in a spreadsheet."""
    return f"'{value}" if isinstance(value, str) and _NOT_PLAIN.match(value) else value


def as_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def locate(base: str | os.PathLike[str], *names: str) -> Location:
    """`base` and the `names` below it: a `Path`, or the URL if `base` is remote."""
    base = os.fspath(base).removeprefix("file://")
    return "/".join([base.removesuffix("/"), *names]) if "://" in base else Path(base, *names)


def absolute(path: Location) -> str:
    return path.resolve().as_posix() if isinstance(path, Path) else path


def split(path: Location) -> tuple[Location, str]:
    """Its folder and its name."""
    folder, name = os.path.split(path)
    return locate(folder), name


def file_system(path: Location) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system that has `path`, and the path within it. A local one may have `*` or `::` in its name."""
    if isinstance(path, Path):
        return fsspec.filesystem("file"), path.absolute().as_posix()
    system, inner = fsspec.url_to_fs(path)
    system.invalidate_cache(inner)
    return system, inner


def entries(folder: Location) -> dict[str, Json]:
    """What the file system says of each thing in a folder, by name and in order."""
    system, inner = file_system(folder)
    found = system.ls(inner, detail=True) if system.isdir(inner) else []
    return dict(sorted((entry["name"].rstrip("/").rpartition("/")[2], entry) for entry in found))


def read(path: Location) -> bytes:
    system, inner = file_system(path)
    return bytes(system.cat_file(inner))


def write(path: Location, data: bytes) -> None:
    """The file takes the place of `path` only once it is whole."""
    if isinstance(path, str):  # An object store shows an upload only once it is complete.
        system, inner = file_system(path)
        system.makedirs(inner.rpartition("/")[0], exist_ok=True)
        system.pipe_file(inner, data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: Location) -> Json | None:
    """`None` if the file is missing, or was cut short."""
    try:
        stored: Json = json.loads(read(path))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    check_version(stored["version"])
    return stored


def write_json(path: Location, value: Json) -> None:
    write(path, as_json(value).encode())
