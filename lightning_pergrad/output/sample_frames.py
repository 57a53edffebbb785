"""The sample table as a DataFrame, and as samples.csv. This module does not import torch."""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lightning_pergrad.base.aliases import Json, SampleId
from lightning_pergrad.output import formats
from lightning_pergrad.output.cells import id_cell, read_id, text_cell
from lightning_pergrad.samples.causes import with_ordinary_blank
from lightning_pergrad.samples.preview_data import Album, as_cell

#: The type of each column, in order. `base_index` is there only under a `Subset`, and `group` with groups.
COLUMNS: dict[str, Any] = {
    "sample": SampleId,
    "score": float,
    "cause": str,
    "group": SampleId,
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
IDS = ("sample", "duplicate_of")
#: The columns that hold integers or text, as they were given.
NAMES = (*IDS, "group")


def frame(columns: Mapping[str, Any]) -> pd.DataFrame:
    """These columns in their types, and blank ones for those that are missing. A negative integer is unknown."""
    size, typed = len(columns["sample"]), {}
    are_numbers = not any(str in set(map(type, columns.get(name, ()))) for name in IDS)
    for name, kind in COLUMNS.items():
        values = columns.get(name, [None] * size)
        if name == "group":
            if name in columns:
                typed[name] = pd.Series(values, dtype=object).astype(
                    object if str in set(map(type, values)) else "Int64"
                )
        elif kind is SampleId:
            typed[name] = pd.Series(values, dtype=object).astype("Int64" if are_numbers else object)
        elif kind is str:
            typed[name] = pd.Series(values, dtype=object).fillna("")
        elif kind is float:
            typed[name] = pd.Series(values, dtype=float)
        elif name in columns or name != "base_index":
            typed[name] = pd.Series(values, dtype=float).mask(lambda column: column < 0).astype("Int64")
    table = pd.DataFrame(typed)
    whole = [name for name in ("sample", "visits", "flags") if table[name].dtype == "Int64" and not table[name].hasnans]
    return table.astype(dict.fromkeys(whole, "int64"))


def with_preview_column(table: pd.DataFrame, details: Json, album: Album, brief: bool = False) -> pd.DataFrame:
    """Each sample's preview is text, or a picture as a `data:` URL."""
    entries = [(outlier["sample"], outlier) for outlier in reversed(details["outliers"])] + list(details["samples"])
    previews = {sample: json.loads(album[sample]) for sample in album.keys() & table["sample"].tolist()}
    previews |= {sample: entry["preview"] for sample, entry in entries if entry.get("preview")}
    texts = {key: as_cell(preview) for key, preview in previews.items()}
    if brief:
        texts |= {key: preview["brief"] for key, preview in previews.items() if preview.get("brief")}
    return table.assign(preview=pd.Series(map(texts.get, table["sample"].tolist()), table.index, object))


def as_rows(table: pd.DataFrame) -> list[list[Any]]:
    """As plain values, with `None` for a blank."""
    cells = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    return [[None if cell == "" else cell for cell in row] for row in cells]


def as_csv(table: pd.DataFrame, keeps_digits: bool = True) -> str:
    """Text stays text in a spreadsheet. With `keeps_digits`, long integer ids stay whole too."""
    cells = {}
    for name in table:
        if name in NAMES and keeps_digits:
            cells[name] = [None if pd.isna(key) or key == "" else id_cell(key) for key in table[name].tolist()]
        elif not pd.api.types.is_numeric_dtype(table[name]):
            cells[name] = list(map(text_cell, table[name].tolist()))
    columns = {name: pd.Series(values, table.index, object) for name, values in cells.items()}
    return str(table.assign(**columns).to_csv(index=False, float_format="%.6g", lineterminator="\r\n"))


def for_spreadsheet(table: pd.DataFrame) -> bytes:
    """A byte order mark keeps accents."""
    return as_csv(table).encode("utf-8-sig")


def write_table(path: formats.Location, table: pd.DataFrame) -> None:
    formats.write(path, as_csv(table.assign(format=formats.VERSION), keeps_digits=False).encode())


def _read_cells(path: formats.Location) -> pd.DataFrame:
    """A CSV file's cells as text, by the numbers of their lines. Blank lines are left out."""
    try:
        text = formats.read(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    body = text.lstrip()
    if "\0" in body:
        raise ValueError(f"{path} is damaged: it has zero bytes.")
    try:
        cells = pd.read_csv(io.StringIO(body), dtype=object, index_col=False, na_filter=False, skip_blank_lines=False)
    except pd.errors.EmptyDataError:
        return pd.DataFrame()
    except pd.errors.ParserError as error:
        raise ValueError(f"{path} is damaged: {str(error).strip()}.") from None
    cells.index += 2 + text[: len(text) - len(body)].count("\n")
    maybe_blank = cells[cells.iloc[:, 0].str.strip() == ""]
    return cells.drop([line for line, row in maybe_blank.iterrows() if not "".join(row).strip()])


def read_table(path: formats.Location, whole: bool = True) -> pd.DataFrame:
    """A sample table of any format. Unless it has to be `whole`, its damaged rows are left out."""
    cells = _read_cells(path)
    if list(cells.columns[:2]) != ["sample", "score"]:
        raise ValueError(f"{path} is not a sample table: its first line does not begin with sample,score.")
    columns = {name: cells[name] for name in cells}
    for name in columns.keys() & NAMES:
        columns[name] = pd.Series(map(read_id, cells[name].tolist()), cells.index, object)
    is_damaged = cells.iloc[:, -1] == ""  # Every format ends its rows with a number.
    for name in (name for name in cells if COLUMNS.get(name) in (int, float) or name == "format"):
        columns[name] = pd.to_numeric(cells[name], errors="coerce")
        is_damaged |= columns[name].isna() & ~cells[name].isin(["", "nan"])
    if whole and is_damaged.any():
        line = is_damaged.idxmax()
        raise ValueError(f"{path} is damaged at line {line}: {','.join(cells.loc[line]):.100}.")
    formats.check_version(int(np.max(columns["format"][~is_damaged].to_numpy(), initial=1)) if "format" in cells else 1)
    arrays = {name: column[~is_damaged].to_numpy() for name, column in columns.items()}
    if "basis" in arrays or not arrays.keys() >= {"cause", "relative_loss", "input_oddness"}:
        return frame(arrays)
    causes = with_ordinary_blank(arrays["cause"], arrays["relative_loss"], arrays["input_oddness"])
    return frame(arrays | {"cause": causes}).assign(cause_as_written=arrays["cause"])
