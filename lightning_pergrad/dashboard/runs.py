"""Reading a run's `pergrad` folder, as far as it goes.

The tab does not read event files, of which TensorBoard keeps only a random sample of the steps of each tag.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lightning_pergrad.reporting import formats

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


def stamp(folder: Path, pattern: str = "[!.]*") -> Stamp:
    """Changes whenever the files do."""
    stats = ((path.name, path.stat()) for path in sorted(folder.glob(pattern)))
    return tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats)


def read_history(folder: Path) -> History:
    """The histories of all fits as one. A resumed fit replaces what the one before did after its checkpoint."""
    return _history(folder.absolute(), stamp(folder, formats.HISTORY))


def read_details(folder: Path) -> Json:
    return _details(folder.absolute() / formats.DETAILS, stamp(folder, formats.DETAILS))


@functools.lru_cache(maxsize=8)
def _history(folder: Path, files: Stamp) -> History:
    lines: dict[int, list[Json]] = defaultdict(list)
    flags: list[Flag] = []
    for name, *_ in files:
        names: dict[int, list[str] | None] = {}
        earlier: set[tuple[int, ...]] = set()
        for line in _lines(folder / name):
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


def _lines(path: Path) -> Iterator[Json]:
    with path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:  # It was cut short, or is being written now.
                continue
            if isinstance(line, dict):
                yield line


@functools.lru_cache(maxsize=8)
def _details(path: Path, _: Stamp) -> Json:
    empty: Json = {"status": [], "suspects": {}, "outliers": [], "samples": []}
    try:
        details: Json = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return empty
    _check(details)
    return empty | details


def _check(stored: Json) -> None:
    if stored["version"] > formats.VERSION:
        raise LaterFormat(f"This run was written in format {stored['version']}. Upgrade lightning-pergrad to see it.")
