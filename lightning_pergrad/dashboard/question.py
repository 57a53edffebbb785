"""A request about one run, with its parameters checked."""

import contextlib
import functools
import json
import re
from collections.abc import Collection, Mapping

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.output.formats import Location
from lightning_pergrad.output.stored import History, read_details, read_history

ALL_STEPS = range(10**18)


class Refusal(Exception):
    """The tab shows its message in place of the answer."""


class Question:
    """`upload` is the file that came with it."""

    def __init__(self, folder: Location, parameters: Mapping[str, str], upload: bytes | None = None) -> None:
        self.folder, self._parameters, self.upload = folder, parameters, upload

    @functools.cached_property
    def history(self) -> History:
        return read_history(self.folder)

    @functools.cached_property
    def details(self) -> Json:
        return read_details(self.folder)

    @property
    def subject(self) -> tuple[History, Json, int]:
        """The run's history and details, and the optimizer that is asked about."""
        optimizer = self.integer("optimizer", min(self.history.lines, default=0))
        if optimizer not in self.history.lines:
            raise Refusal("This run has no steps for that optimizer.")
        return self.history, self.details, optimizer

    @property
    def zoom(self) -> range:
        first, last = sorted([self.integer("from", 0), self.integer("to", ALL_STEPS[-1])])
        return range(first, last + 1)

    def text(self, name: str, otherwise: str | None = None) -> str:
        text = self._parameters.get(name, otherwise)
        if text is None:
            raise Refusal(f"{name} is missing.")
        return text

    def strings(self, name: str) -> list[str]:
        with contextlib.suppress(ValueError):
            if isinstance(values := json.loads(self.text(name)), list):
                return list(map(str, values))
        raise Refusal(f"{name} must be a list in JSON.")

    def choice(self, name: str, options: Collection[str], otherwise: str) -> str:
        text = self.text(name, otherwise)
        if text not in (otherwise, *options):
            raise Refusal(f"{name} must be one of {', '.join(options)}.")
        return text

    def integer(self, name: str, otherwise: int | None = None) -> int:
        text = self.text(name, "" if otherwise is None else str(otherwise))
        if not re.fullmatch(r"[0-9]{1,18}", text):
            raise Refusal(f"{name} must be a whole number.")
        return int(text)
