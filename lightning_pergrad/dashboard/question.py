"""A request about one run, with its parameters checked."""

import functools
import re
from collections.abc import Collection, Mapping

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.output.formats import Location
from lightning_pergrad.output.stored import History, read_details, read_history

ALL_STEPS = range(10**18)


class Refusal(Exception):
    """The tab shows its message in place of the answer."""


class Question:
    def __init__(self, folder: Location, parameters: Mapping[str, str]) -> None:
        self.folder, self._parameters = folder, parameters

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
