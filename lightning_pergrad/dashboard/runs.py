"""Reading a run's `pergrad` folder, as far as it goes.

The tab does not read event files, of which TensorBoard keeps only a random sample of the steps of each tag.
"""

import fnmatch
import functools
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_pergrad.reporting import formats
from lightning_pergrad.reporting.formats import Location

Json = dict[str, Any]
Stamp = tuple[tuple[str, int, int], ...]


class LaterFormat(Exception):
    """A file was written by a later release."""


class Flag(NamedTuple):
    step: int
    optimizer: int
    position: int
    sample: int | str | None
    norm: float


@dataclass
class History:
    #: For each optimizer, a line for each logging step. Those with `layers` also have `layer_names`.
    lines: dict[int, list[Json]] = field(default_factory=dict)
    flags: list[Flag] = field(default_factory=list)

    def flags_of(self, optimizer: int) -> list[Flag]:
        return [flag for flag in self.flags if flag.optimizer == optimizer]


def _entries(folder: Location) -> dict[str, Json]:
    """What the file system says of each entry, by name and in order."""
    system, inner = formats.file_system(folder)
    system.invalidate_cache(inner)
    try:
        entries = system.ls(inner, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return dict(sorted((entry["name"].rstrip("/").rpartition("/")[2], entry) for entry in entries))


def callback_folders(run: Location) -> Iterator[tuple[str, Location]]:
    """The name and place of each folder of the run that has a history."""
    for name in filter(formats.is_label, _entries(run)):
        if fnmatch.filter(_entries(folder := formats.locate(run, name)), formats.HISTORY):
            yield name, folder


def stamp(folder: Location, pattern: str = "[!.]*.*") -> Stamp:
    """The name, size and time in microseconds of each file. It changes whenever they do."""
    system, entries = formats.file_system(folder)[0], _entries(folder)
    files = ((name, entries[name]) for name in fnmatch.filter(entries, pattern))
    return tuple((name, file["size"], int(1e6 * system.modified(file["name"]).timestamp())) for name, file in files)


def read_history(folder: Location) -> History:
    """The histories of all fits as one. A resumed fit replaces what the one before did after its checkpoint."""
    return _history(folder, stamp(folder, formats.HISTORY))


def read_details(folder: Location) -> Json:
    return _details(formats.locate(folder, formats.DETAILS), stamp(folder, formats.DETAILS))


def status_of(details: Json, optimizer: int) -> Json | None:
    """What the optimizer's latest step covered."""
    return next((status for status in details["status"] if status["optimizer"] == optimizer), None)


@functools.lru_cache(maxsize=8)
def _history(folder: Location, files: Stamp) -> History:
    lines: dict[int, list[Json]] = defaultdict(list)
    flags: list[Flag] = []
    for name, *_ in files:
        names: dict[int, list[str] | None] = {}
        earlier: set[tuple[int, ...]] = set()
        for line in _lines(formats.locate(folder, name)):
            if "version" in line:
                _check(line)
                for kept in lines.values():
                    kept[:] = [old for old in kept if old["step"] < line["first_step"]]
                flags = [flag for flag in flags if flag.step < line["first_step"]]
                earlier = {flag[:3] for flag in flags}
            elif "flags" in line:
                flags += [flag for flag in map(Flag._make, line["flags"]) if flag[:3] not in earlier]
            elif "step" in line:
                names[line["optimizer"]] = line.get("layer_names") or names.get(line["optimizer"])
                lines[line["optimizer"]].append(line | {"layer_names": names[line["optimizer"]]})
    return History({optimizer: kept for optimizer, kept in lines.items() if kept}, flags)


def _lines(path: Location) -> Iterator[Json]:
    with formats.open_file(path, "rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:  # It was cut short, or is being written now.
                continue
            if isinstance(line, dict):
                yield line


@functools.lru_cache(maxsize=8)
def _details(path: Location, _: Stamp) -> Json:
    empty: Json = {"status": [], "suspects": {}, "outliers": [], "samples": []}
    try:
        with formats.open_file(path, "rb") as file:
            details: Json = json.load(file)
    except (OSError, ValueError):
        return empty
    _check(details)
    return empty | details


def _check(stored: Json) -> None:
    if stored["version"] > formats.VERSION:
        raise LaterFormat(f"This run was written in format {stored['version']}. Upgrade lightning-pergrad to see it.")
