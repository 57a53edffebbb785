"""The groups' figures as DataFrames, as tags and as groups.json. This module does not import torch."""

import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_pergrad.base.aliases import Array, Json
from lightning_pergrad.output import formats

_NOISE = ("noise_share", "signal_share", "noise_scale", "noise_scale_low", "noise_scale_high")
#: The columns of the table, and the rows of a history line's `groups`, whose loss and norm are since the line before.
FIGURES = ("examples", "tokens", "loss", "recent_loss", "norm", *_NOISE, "suspects")
CURVES = ("examples", "tokens", "loss", "norm", *_NOISE, "suspects")
#: What a run without groups has.
NO_GROUPS: Json = {"names": [], "figures": {name: [] for name in FIGURES}, "cosines": "", "sentence": None}
_COUNTS = ("examples", "tokens", "suspects")


def group_frame(names: Sequence[Any], figures: Mapping[str, Any]) -> pd.DataFrame:
    """A row for each group, with these of its figures."""
    columns = {name: pd.Series(values, dtype=float) for name, values in figures.items()}
    counts = {name: columns[name].round().astype("Int64") for name in _COUNTS}
    counts["examples"] = counts["examples"].astype("int64")
    return pd.DataFrame({"group": _as_index(names)} | columns | counts)


def in_order(names: Sequence[Any]) -> list[int]:
    """The groups' codes by their names, numbers first."""
    return sorted(range(len(names)), key=lambda code: (isinstance(names[code], str), names[code]))


def table_of_groups(stored: Json) -> pd.DataFrame:
    """From the contents of groups.json for one optimizer."""
    table = group_frame(stored["names"], {name: stored["figures"][name] for name in FIGURES})
    return table.iloc[in_order(stored["names"])].reset_index(drop=True)


def cosine_frame(stored: Json) -> pd.DataFrame:
    names, order = stored["names"], in_order(stored["names"])
    cosines = formats.unpack(stored["cosines"]).reshape(len(names), len(names)).astype(float)
    index = _as_index([names[code] for code in order]).rename("group")
    return pd.DataFrame(cosines[np.ix_(order, order)], index, index)


def curves_of(lines: Sequence[Json], count: int) -> tuple[list[int], Array]:
    """The steps of the lines that have groups, and `[steps, CURVES, count]`. A group that came later is NaN before."""
    lines = [line for line in lines if "groups" in line]
    values = np.full((len(lines), len(CURVES), count), np.nan)
    for own, line in zip(values, lines, strict=True):
        known = formats.unpack(line["groups"]).reshape(len(CURVES), -1)[:, :count]
        own[:, : known.shape[1]] = known
    return [line["step"] for line in lines], values


def history_of_groups(names: Sequence[Any], lines: Sequence[Json]) -> pd.DataFrame:
    """A row for each group at each step since it was first seen."""
    steps, values = curves_of(lines, len(names))
    rows, codes = np.nonzero(values[:, 0] > 0)
    table = group_frame(
        [names[code] for code in codes.tolist()], dict(zip(CURVES, values[rows, :, codes].T, strict=True))
    )
    table.insert(0, "step", np.array(steps, int)[rows])
    return table


def _as_index(names: Sequence[Any]) -> pd.Index:
    return pd.Index(names, dtype=object if str in set(map(type, names)) or not names else None)


@functools.lru_cache(maxsize=8)
def tag_names(names: tuple[Any, ...]) -> list[str]:
    """What each group is called in tags. Every logger takes these as they are, and no two differ only in case.

    A name that had to be changed, or that could pass for another, ends with a hash of itself.
    """
    tags: dict[str, str] = {}
    for name in names:
        tag = re.sub(r"[^\w-]+", "_", str(name), flags=re.ASCII)[:48]
        if not tag or tag != str(name) or tag.casefold() in tags:
            tag = f"{tag or '_'}.{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
        tags[tag.casefold()] = tag
    return list(tags.values())
