"""Reading a run's `pergrad` folder, as far as it goes.

The tab does not read event files, of which TensorBoard keeps only a random sample of the steps of each tag.
"""

import fnmatch
import functools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.output import formats
from lightning_pergrad.output.formats import Location
from lightning_pergrad.samples.preview_data import Album, with_previews

Stamp = tuple[tuple[str, int, int], ...]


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
    #: If the run's earlier steps are elsewhere: its first `step` here, and the folder that it came `from` if known.
    resumed: Json | None = None

    def flags_of(self, optimizer: int) -> list[Flag]:
        return [flag for flag in self.flags if flag.optimizer == optimizer]


def callback_folders(run: Location) -> Iterator[tuple[str, Location]]:
    """The name and place of each folder of the run that has a history or explanations."""
    for name in filter(formats.label_of, formats.entries(run)):
        files = formats.entries(folder := formats.locate(run, name))
        if fnmatch.filter(files, formats.HISTORY) or formats.EXPLANATIONS in files:
            yield name, folder


def stamp(folder: Location, pattern: str = "[!.]*.*") -> Stamp:
    """The name, size and time in microseconds of each file. It changes whenever they do."""
    system, entries = formats.file_system(folder)[0], formats.entries(folder)
    files = ((name, entries[name]) for name in fnmatch.filter(entries, pattern))
    return tuple((name, file["size"], int(1e6 * system.modified(file["name"]).timestamp())) for name, file in files)


def read_history(folder: Location) -> History:
    """The histories of all fits as one. A resumed fit replaces what the one before did after its checkpoint."""
    return _history(folder, stamp(folder, formats.HISTORY))


def read_details(folder: Location) -> Json:
    """With their previews."""
    return _details(folder, stamp(folder, "[!.]*.json"))


def read_group_reports(folder: Location) -> dict[int, Json]:
    """By optimizer. Raises a `ValueError` if the run's groups were refused."""
    contents = formats.read_json(formats.locate(folder, formats.GROUPS)) or {"optimizers": [], "refusal": None}
    if contents["refusal"]:
        raise ValueError(f"This run has no groups: {contents['refusal']}.")
    return dict(contents["optimizers"])


def has_ended(folder: Location) -> bool | None:
    """`False` if its fit is still running or was killed. Before format 3, a folder does not say."""
    try:
        owner = formats.read_json(formats.locate(folder, formats.OWNER))
    except formats.LaterFormat:  # The views say so.
        return None
    return None if owner is None else owner["closed_at"] is not None


def find_previews(run: str, folders: Iterable[Location]) -> Json | None:
    """A run's previews, from the first of these folders that has them, or from where that was set aside."""
    for parent, name in map(formats.split, folders):
        for sibling in formats.entries(parent):
            path = formats.locate(parent, sibling, formats.PREVIEWS.replace("*", run))
            if sibling.startswith(name) and (previews := formats.read_json(path)):
                return previews | {"album": _album(formats.locate(parent, sibling, formats.ALBUM.replace("*", run)))}
    return None


def read_album(folder: Location) -> Album:
    if (name := read_details(folder).get("album")) is None:
        return {}
    path = formats.locate(folder, name)
    return _latest_album(path, stamp(formats.split(path)[0], formats.ALBUM))


def write_album(path: Location, album: Album) -> None:
    """After a header, each line is a sample and its preview."""
    lines = [f"[{formats.as_json(sample)},{preview}]\n" for sample, preview in album.items()]
    formats.write(path, "".join([formats.as_json({"version": formats.VERSION}), "\n", *lines]).encode())


def status_of(details: Json, optimizer: int) -> Json | None:
    """What the optimizer's latest step covered."""
    return next((status for status in details["status"] if status["optimizer"] == optimizer), None)


@functools.lru_cache(maxsize=8)
def _history(folder: Location, files: Stamp) -> History:
    lines: dict[int, list[Json]] = defaultdict(list)
    flags: list[Flag] = []
    resumed = None
    for name, *_ in files:
        names: dict[int, list[str] | None] = {}
        earlier: set[tuple[int, ...]] = set()
        for line in _lines(formats.locate(folder, name)):
            if "version" in line:
                formats.check_version(line["version"])
                if name == files[0][0] and line.get("resumed"):
                    resumed = line["resumed"] | {"step": line["first_step"]}
                for kept in lines.values():
                    kept[:] = [old for old in kept if old["step"] < line["first_step"]]
                flags = [flag for flag in flags if flag.step < line["first_step"]]
                earlier = {flag[:3] for flag in flags}
            elif "flags" in line:
                flags += [flag for flag in map(Flag._make, line["flags"]) if flag[:3] not in earlier]
            elif "step" in line:
                names[line["optimizer"]] = line.get("layer_names") or names.get(line["optimizer"])
                lines[line["optimizer"]].append(line | {"layer_names": names[line["optimizer"]]})
    return History({optimizer: kept for optimizer, kept in lines.items() if kept}, flags, resumed)


def _lines(path: Location) -> Iterator[Json]:
    for text in formats.read(path).splitlines():
        try:
            line = json.loads(text)
        except ValueError:  # It was cut short, or is being written now.
            continue
        if isinstance(line, dict):
            yield line


@functools.lru_cache(maxsize=8)
def _details(folder: Location, _: Stamp) -> Json:
    details: Json = {"status": [], "suspects": {}, "outliers": [], "samples": []}
    details |= formats.read_json(formats.locate(folder, formats.DETAILS)) or {}
    # Before version 3, the previews were among the details.
    previews = "previews" in details and formats.read_json(formats.locate(folder, details["previews"]))
    return with_previews(details, previews) if previews else details


def _album(path: Location) -> Album:
    """A copy of the folder may lack the file, or its end."""
    try:
        _, *lines = formats.read(path).decode(errors="replace").split("\n")
    except FileNotFoundError:
        return {}
    album, decoder = Album(), json.JSONDecoder()
    for line in lines[:-1]:
        sample, end = decoder.raw_decode(line, 1)
        album[sample] = line.rstrip()[end + 1 : -1]
    return album


@functools.lru_cache(maxsize=2)
def _latest_album(path: Location, _: Stamp) -> Album:
    return _album(path)
