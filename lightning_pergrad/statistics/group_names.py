"""What a group may be called, and how many there may be."""

import enum
import operator
import os
from collections.abc import Iterable
from typing import Any

import pandas as pd

GroupName = int | str
#: Each example's group, or `None` for one that is in no group.
Members = list[GroupName | None]
MOST_GROUPS = 256
TOO_MANY = (
    f"group has more than {MOST_GROUPS} different values, which is the limit. "
    "It should say which source, task, language or class an example is of, and not which sample"
)
_LONGEST = 1000


def as_names(values: Iterable[Any]) -> Members:
    """Each value as an integer or a string. One that is missing is `None`, and its example is in no group."""
    names = list(values.tolist() if hasattr(values, "tolist") else values)
    return names if set(map(type, names)) <= {int} else list(map(_as_name, names))


def _as_name(value: Any) -> GroupName | None:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str | os.PathLike):
        text = str(os.fspath(value))
        if len(text) > _LONGEST:
            raise ValueError(f"group gave a text of {len(text):,} characters, and a name may have {_LONGEST:,}")
        return text or None
    if getattr(value, "shape", None) == ():
        value = value.item()
    if pd.isna(value) is True:
        return None
    if isinstance(value, float) and value.is_integer():  # As in a column of integers that has gaps.
        return int(value)
    if not isinstance(value, int):
        raise ValueError(f"group must give an integer or a string for each example, not {value!r:.80}")
    return operator.index(+value)
