"""How an id is spelled in a CSV file, so that it comes back as it was given, also from a spreadsheet.

| id | cell |
| --- | --- |
| an integer | `17`, and for a spreadsheet `int:1152921504606847476` if that would round it |
| text | `doc-7`, or `'007` if it could pass for a number, a date or a formula |
| text that a file cannot hold, as a file name in another encoding | `~` and the text as JSON |
"""

import json
import re
from typing import Any

from lightning_pergrad.base.aliases import SampleId
from lightning_pergrad.output.formats import to_cell

INTEGER = r"-?[0-9]+"
#: A spreadsheet shows longer integers with an exponent, and saves them so.
_DIGITS = 11
_NUMBER = re.compile(rf"(?:int:)?({INTEGER})")
_UNWRITABLE = re.compile("[\0\r\ud800-\udfff]")


def text_cell(value: Any) -> Any:
    """The cell of any value. Only text is changed."""
    if isinstance(value, str) and _UNWRITABLE.search(value):
        return f"~{json.dumps(value)}"
    return to_cell(value)


def id_cell(sample: SampleId) -> str:
    """The cell of an id in a file that a spreadsheet may open and save."""
    if isinstance(sample, str):
        return str(text_cell(sample))
    return f"int:{sample}" if abs(sample) >= 10**_DIGITS else str(sample)


def read_id(cell: str) -> SampleId | None:
    """The id that a cell spells, or `None` for a blank."""
    if number := _NUMBER.fullmatch(cell):
        return int(number[1])
    if cell.startswith('~"'):
        return str(json.loads(cell[1:]))
    return cell.removeprefix("'") or None
