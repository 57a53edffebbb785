"""The files in a run's `pergrad` folder. The dashboard reads them through this module, which does not import torch."""

import base64
import csv
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

VERSION = 1
FOLDER = "pergrad"
SAMPLES, DETAILS, HISTORY = "samples.csv", "details.json", "history-*.jsonl"
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
#: The rows of a history line's `layers`. The last four are smoothed, and their margins are at 95%.
LAYER_ROWS = ("sq_norm", "variance", "mean_variance", "variance_margin", "mean_signal", "signal_margin")

# What a spreadsheet would read as a formula, a number, a date or a truth value.
_NOT_PLAIN = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d", re.IGNORECASE
)


def pack(values: NDArray[Any]) -> str:
    """An array as text: little-endian single precision in base 64."""
    with np.errstate(over="ignore"):
        return base64.b64encode(values.astype("<f4").tobytes()).decode()


def unpack(text: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), "<f4")


def to_cell(sample: int | str) -> int | str:
    """An id for the sample table. A leading apostrophe keeps text as text in a spreadsheet."""
    return f"'{sample}" if isinstance(sample, str) and _NOT_PLAIN.match(sample) else sample


def read_samples(path: Path) -> Iterator[dict[str, str]]:
    """The rows of a sample table, with ids as they were."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        if (rows.fieldnames or [])[:2] != ["sample", "score"]:
            raise ValueError(f"{path} is not a sample table: its first columns are not sample and score.")
        for row in rows:
            yield row | {"sample": row["sample"].removeprefix("'")}


@contextmanager
def atomically(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open(mode) if "b" in mode else draft.open(mode, encoding="utf-8", newline="") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
