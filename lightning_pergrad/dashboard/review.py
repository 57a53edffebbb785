"""What the Samples view is sent: the summary by cause, a part of the sample table, and one sample's neighbours."""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.dashboard import responses
from lightning_pergrad.dashboard.question import Question, Refusal
from lightning_pergrad.output import formats
from lightning_pergrad.output.cells import INTEGER, id_cell
from lightning_pergrad.output.formats import Location
from lightning_pergrad.output.marks import parse_marks
from lightning_pergrad.output.sample_frames import NAMES, for_spreadsheet, read_table
from lightning_pergrad.output.stored import Stamp, read_album, read_details, stamp
from lightning_pergrad.samples.causes import BASES, MEANINGS

#: Those by which the table can be sorted.
COLUMNS = "sample base_index score cause group label target prediction".split()
COLUMNS += "relative_loss input_oddness rarity mean_norm flags".split()
TOP, _GALLERY = 1000, 24


def causes(question: Question) -> Json:
    return Review(question.folder).causes()


def listing(question: Question) -> Json:
    sort = question.choice("sort", [sign + name for name in COLUMNS for sign in ("", "-")], "")
    count, search, cause = question.integer("rows", TOP), question.text("search", ""), question.text("cause", "")
    return Review(question.folder).listing(count, search, cause, sort, question.text("group", ""))


def sample(question: Question) -> Json:
    key = question.text("id")
    return responses.sample(question.history, question.details, key) | Review(question.folder).about(key)


def tiles(question: Question) -> list[Json]:
    return Review(question.folder).tiles(question.strings("ids"))


def marks(question: Question) -> Json:
    """Those in the file that was sent, or else in the run's folder."""
    name, data = question.text("name", "The file"), question.upload
    if data is None:
        if not stamp(question.folder, formats.MARKS):
            raise Refusal(f"This run's folder has no {formats.MARKS}.")
        data = formats.read(formats.locate(question.folder, formats.MARKS))
    try:
        return Review(question.folder).checked(parse_marks(data, name))
    except ValueError as error:
        raise Refusal(str(error)) from None


def download(question: Question) -> tuple[bytes, str]:
    """The sample table. It is written anew if a spreadsheet would garble an accent or round a number in it."""
    if not stamp(question.folder, formats.SAMPLES):
        raise Refusal("This run has no sample table.")
    path = formats.locate(question.folder, formats.SAMPLES)
    data = formats.read(path)
    if not data.isascii() or re.search(rb"[0-9]{12}", data):
        data = for_spreadsheet(read_table(path, whole=False).assign(format=formats.VERSION))
    return data, "text/csv"


class Review:
    """The details hold the table's most telling rows. The whole table is read only for what they cannot answer."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._details = folder, read_details(folder)
        self._audit: Json = self._details.get("audit", {})
        outliers = {str(o["sample"]): o["preview"] for o in self._details["outliers"][::-1] if o["sample"] is not None}
        kept = {str(key): entry["preview"] for key, entry in self._details["samples"] if entry.get("preview")}
        self._previews = outliers | kept
        columns = self._details["suspects"] or {"sample": [], "cause": []}
        names = {name: pd.Series(columns[name], dtype=object) for name in NAMES if name in columns}
        self._top = _indexed(pd.DataFrame(columns | names))

    @functools.cached_property
    def _whole(self) -> pd.DataFrame:
        files = stamp(self._folder, formats.SAMPLES)
        return _read_table(formats.locate(self._folder, formats.SAMPLES), files) if files else self._top

    @functools.cached_property
    def _album(self) -> dict[str, str]:
        return {str(key): text for key, text in read_album(self._folder).items()}

    def _preview(self, key: str) -> Json | None:
        preview: Json | None = self._previews.get(key) or json.loads(self._album.get(key, "null"))
        return preview

    @property
    def _classes(self) -> int:
        """How many there are, or 0 if that is not known."""
        labels = self._top.reindex(columns=["label", "suggested_label"]).astype(float).fillna(-1).to_numpy()
        seen = self._audit.get("classes") or 1 + int(labels.max(initial=-1))
        return len(self._details.get("class_names") or ()) or seen

    def causes(self) -> Json:
        """Version 1 gave every sample a cause, so it has no summary."""
        counts, audit = self._audit.get("causes", {}), self._audit
        return {
            "causes": [
                {"cause": cause, "meaning": meaning, "count": counts[cause]}
                | {"rows": self._rows(self._of_cause(self._top, cause)[:_GALLERY])}
                for cause, meaning in MEANINGS.items()
                if cause in counts
            ],
            "top": self._rows(self._top[:_GALLERY]),
            "class_names": self._details.get("class_names"),
            "classes": self._classes,
            "usual_targets": audit.get("usual_targets"),
            "caveat": BASES[audit["basis"]] if audit.get("basis", "loss") != "loss" else None,
            "samples": audit.get("samples"),
            "compared": audit.get("compared"),
        }

    def listing(self, count: int, search: str = "", cause: str = "", sort: str = "", group: str = "") -> Json:
        """The first `count` rows that match. It counts the matches, all rows, and those with `texts` to search."""
        table = self._whole
        found = self._of_cause(table, cause) if cause else table
        if group and "group_key" in table:
            found = found[found["group_key"] == group]
        if (column := sort.removeprefix("-")) in table:
            found = found.sort_values(column, ascending=column == sort, kind="stable", key=_sortable)
        texts = self._texts() if search.strip() else {}
        if search.strip():
            found = self._matching(found, search.strip(), texts)
        counts = {"found": len(found), "total": len(table), "texts": int(table.index.isin(list(texts)).sum())}
        return {"rows": self._rows(found[:count]), "search": search, **counts}

    def _texts(self) -> dict[str, str]:
        """The text of each preview that is no picture."""
        texts = {key: _text_of(stored) for key, stored in self._album.items() if not stored.startswith('{"png"')}
        texts |= {key: (shown or {}).get("text") or "" for key, shown in self._previews.items() if shown}
        return {key: text.casefold() for key, text in texts.items() if text}

    def checked(self, marks: pd.DataFrame) -> Json:
        """Marks as the tab holds them. Those that were made on other data are refused."""
        keys, classes = [str(key) for key in marks["sample"].tolist()], self._classes
        rows = self._whole.reindex(index=keys, columns=["cell", "base_index"])
        if keys and len(self._whole) >= self._audit.get("samples", 0) and rows["cell"].isna().all():
            raise ValueError(f"This run has none of the file's samples, such as {keys[0]}.")
        checked, given = [], marks.reindex(columns=["sample", "action", "label", "base_index"]).astype(object)
        for (key, action, label, theirs), own in zip(given.to_numpy(), rows["base_index"], strict=True):
            if pd.notna(label) and 0 < classes <= label:
                raise ValueError(f"Sample {key} is relabelled {label}, but the classes end at {classes - 1}.")
            if pd.notna(theirs) and pd.notna(own) and theirs != own:
                raise ValueError(
                    f"Sample {key} has the base index {theirs} in the file and {own:.0f} in this run, "
                    "so the marks were made on another Subset."
                )
            numbers = {"label": label, "base_index": theirs if pd.isna(own) else own}
            numbers = {name: None if pd.isna(number) else int(number) for name, number in numbers.items()}
            checked.append({"sample": str(key), "cell": id_cell(key), "action": action, **numbers})
        return {"marks": checked, "unlisted": int(rows["cell"].isna().sum())}

    def about(self, key: str) -> Json:
        """A sample's row, if it has one, and those of the samples most like it."""
        similar: list[Any] = next((near for known, near in self._audit.get("similar", []) if str(known) == key), [])
        table = self._top if key in self._top.index else self._whole
        return {
            "row": next(iter(self._rows(table.loc[[key]])), None) if key in table.index else None,
            "similar": self.tiles(str(other) for other, _ in similar),
            "preview": self._preview(key),
        }

    def _of_cause(self, table: pd.DataFrame, cause: str) -> pd.DataFrame:
        """The most telling first, and the rest by score."""
        places = {str(key): place for place, key in enumerate(self._audit.get("by_cause", {}).get(cause, []))}
        found = table[table["cause"] == cause]
        return found.iloc[np.argsort([places.get(key, len(places)) for key in found.index], kind="stable")]

    def _matching(self, table: pd.DataFrame, search: str, texts: dict[str, str]) -> pd.DataFrame:
        """The sample of that very id, then ids that contain it, then previews, classes and causes that do."""
        words, ids = search.casefold(), table.index
        others = ids.isin([key for key, text in texts.items() if words in text]) | (table["cause"] == words)
        if re.fullmatch(r"#[0-9]+", search) and search not in ids:  # As a tile shows it.
            return table[(ids == search[1:]) | others].sort_index(key=lambda keys: keys != search[1:], kind="stable")
        classes = [
            at for at, name in enumerate(self._details.get("class_names") or ()) if words in str(name).casefold()
        ]
        others |= table["label"].isin(classes) if "label" in table else False
        others |= table["base_index"] == float(words) if "base_index" in table and words.isdecimal() else False
        ranks = np.select([ids == search, ids.str.casefold().str.contains(words, regex=False), others], [0, 1, 2], 3)
        return table.iloc[np.argsort(ranks, kind="stable")[: (ranks < 3).sum()]]

    def tiles(self, keys: Iterable[str]) -> list[Json]:
        """These samples' rows with their previews, in that order and without their duplicates."""
        keys = list(keys)
        table = self._top if all(key in self._top.index for key in keys) else self._whole
        known = {row["sample"]: row for row in self._records(table[table.index.isin(keys)])}
        return [known.get(key) or {"sample": key, "preview": self._preview(key)} for key in keys]

    def _rows(self, table: pd.DataFrame) -> list[Json]:
        """Each has the row of its duplicate as `twin`."""
        rows = self._records(table)
        paired = [row for row in rows if row.get("duplicate_of")]
        for row, twin in zip(paired, self.tiles(row["duplicate_of"] for row in paired), strict=True):
            row["twin"] = twin
        return rows

    def _records(self, table: pd.DataFrame) -> list[Json]:
        return [row | {"preview": self._preview(row["sample"])} for row in table.to_dict("records")]


@functools.lru_cache(maxsize=1 << 16)
def _text_of(stored: str) -> str:
    """A search asks again at each letter that is typed."""
    return str(json.loads(stored).get("text") or "")


@functools.lru_cache(maxsize=2)
def _read_table(path: Location, _: Stamp) -> pd.DataFrame:
    table = read_table(path, whole=False)
    return _indexed(table.astype({name: float for name in table if table[name].dtype == "Int64" and name not in NAMES}))


def _indexed(table: pd.DataFrame) -> pd.DataFrame:
    """By id, with ids as text. `cell` keeps each as a CSV file must have it."""
    ids = {name: table[name].astype(object).fillna("").map(str).astype(object) for name in NAMES if name in table}
    if "group" in table:
        ids["group_key"] = table["group"].astype(object).map(id_cell, na_action="ignore").fillna("")
    cells = table["sample"].map(id_cell)
    return table.assign(cell=cells, **ids).set_axis(pd.Index(ids["sample"].to_numpy(), dtype=object))


def _sortable(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Ids that are all numbers go by their value."""
    is_numbers = column.name in NAMES and column.str.fullmatch(INTEGER).all()
    return column.map(int) if is_numbers else column
