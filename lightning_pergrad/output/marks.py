"""Files of marks, which say which samples to keep, drop or relabel. People edit them in spreadsheets."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from lightning_pergrad.base.aliases import SampleId
from lightning_pergrad.output.cells import read_id
from lightning_pergrad.output.sample_frames import for_spreadsheet

_ACTIONS = ("keep", "drop", "relabel")
_COLUMNS = ("sample", "action", "label", "base_index")
#: The header is looked for in this many lines, since a title or a `sep=` line may be above it.
_HEADER_LINES = 50
#: An integer, which may have been saved as a decimal.
_WHOLE = re.compile(r"(0|-?[1-9][0-9]*)(?:[.,]0{1,2})?")
#: What a spreadsheet makes of a number, or of text that it took for a date, a truth value or a formula.
_ALTERED = re.compile(
    r"[-+(]?\d[\d\s.,'’/:%)-]*(E[-+]\d+)?|\d+-[A-Z]{3}(-\d+)?|TRUE|FALSE|#[A-Z/0]+[!?]", re.IGNORECASE
)
#: A spreadsheet keeps this many digits of a number, and makes zeros of the rest.
_PRECISION = 15
_ADVICE = "Write a number in full and in digits alone, and text after a '. write_marks and the tab do so"


class Decision(NamedTuple):
    action: str
    label: int | None
    base_index: int | None


def marks_csv(marks: pd.DataFrame) -> bytes:
    """The file of these marks. It is checked by reading it."""
    data = for_spreadsheet(marks[[name for name in _COLUMNS if name in marks]])
    parse_marks(data, "The table")
    return data


def parse_marks(data: bytes, name: str) -> pd.DataFrame:
    """The marks in a file. An error gives the file's `name` and the line."""
    marks: dict[SampleId, Decision] = {}
    rows = list(_rows(data, name))
    long_numbers = {line: row["sample"] for line, row in rows if _is_long(row["sample"])}
    for line, row in rows:
        try:
            sample, mark = _sample(row["sample"]), _mark(row)
            if marks.setdefault(sample, mark) != mark:
                raise ValueError(f"sample {sample} has another mark further up")
            if type(first := next(iter(marks))) is not type(sample):
                raise ValueError(f"the samples {first!r} and {sample!r} are not both numbers or both text. {_ADVICE}")
        except ValueError as problem:
            raise ValueError(f"{name}, line {line}: {problem}.") from None
    if long_numbers and not any(int(cell.strip(" -")[_PRECISION:]) for cell in long_numbers.values()):
        line, cell = next(iter(long_numbers.items()))
        raise ValueError(
            f"{name}, line {line}: a spreadsheet seems to have rounded the sample {cell} to {_PRECISION} digits. "
            f"Start again from the tab's marks or an export, which keep them all. If it is right, write int:{cell}."
        )
    columns = {
        "sample": pd.Series(list(marks), dtype="int64" if all(isinstance(key, int) for key in marks) else object),
        "action": pd.Series([mark.action for mark in marks.values()], dtype=object),
        "label": pd.array([mark.label for mark in marks.values()], "Int64"),
    }
    if any(mark.base_index is not None for mark in marks.values()):
        columns["base_index"] = pd.array([mark.base_index for mark in marks.values()], "Int64")
    return pd.DataFrame(columns)


def _rows(data: bytes, name: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The line and the cells of each row that has an action."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    lines = io.StringIO(text, newline="").readlines()
    start, delimiter, header = _header(lines, name)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            row = dict.fromkeys(_COLUMNS, "") | dict(zip(header, cells, strict=False))
            if row["action"].strip():
                yield start + reader.line_num, row
    except csv.Error as error:
        raise ValueError(f"{name} is damaged at line {start + reader.line_num}: {error}.") from None


def _header(lines: list[str], name: str) -> tuple[int, str, list[str]]:
    """The number of the line that names the columns, its delimiter, and those names."""
    for (number, line), delimiter in itertools.product(enumerate(lines[:_HEADER_LINES], 1), ",;\t|"):
        header = [cell.strip().strip('"').strip().lower() for cell in line.split(delimiter)]
        if "sample" in header and "action" in header:
            if repeated := [column for column in _COLUMNS if header.count(column) > 1]:
                raise ValueError(f"{name}, line {number}: two columns are called {repeated[0]}. Remove one.")
            return number, delimiter, header
    raise ValueError(f"{name} has no marks: it must be a CSV file with the columns sample, action and label.")


def _is_long(cell: str) -> bool:
    return cell.strip(" -").isdecimal() and len(cell.strip(" -")) > _PRECISION


def _sample(cell: str) -> SampleId:
    plain = cell.strip()
    whole = _WHOLE.fullmatch(plain)
    if whole and (whole[1] == plain or len(whole[1]) <= _PRECISION):
        sample: SampleId | None = int(whole[1])
    elif _ALTERED.fullmatch(plain):
        sample = None
    else:
        sample = read_id(plain if plain.startswith("int:") else cell)
    if sample is None or not plain or (isinstance(sample, int) and not -(2**63) <= sample < 2**63):
        raise ValueError(f"the sample is {plain!r}, which may not be the id as it was given. {_ADVICE}")
    return sample


def _mark(row: dict[str, str]) -> Decision:
    action, label, base_index = row["action"].strip().lower(), _count(row["label"]), _count(row["base_index"])
    if action not in _ACTIONS:
        raise ValueError(f"the action is {action!r}, and not one of {', '.join(_ACTIONS)}")
    if action == "relabel" and label is None:
        raise ValueError(f"the new label is {row['label']!r}, and not the number of a class")
    if base_index is None and row["base_index"].strip():
        raise ValueError(f"the base_index is {row['base_index']!r}, and not a whole number")
    return Decision(action, label if action == "relabel" else None, base_index)


def _count(cell: str) -> int | None:
    whole = _WHOLE.fullmatch(cell.strip())
    return int(whole[1]) if whole and 0 <= int(whole[1]) < 2**63 else None
