"""A run's `pergrad` folder, which it shares with no other run.

`run.json` says whose results are in it. A run that finds another's there moves them aside, and if that one is still
going, takes a folder beside it. On a disk a lock tells whether it is. An object store has no locks, so there a run
counts as going until it has closed, and each checks before it writes that the folder is still its own.
"""

import contextlib
import fnmatch
import itertools
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import filelock

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.output import formats
from lightning_pergrad.output.formats import Location
from lightning_pergrad.output.stored import History, read_history

_LOCK = ".lock"


class Claimant(NamedTuple):
    """The state that is to be continued in a folder."""

    #: The first stays the same across a resume. The second changes with every step.
    run: str
    revision: str
    #: Whether a history from before runs had names is this run's.
    recognises: Callable[[History], bool]


class Folder:
    """One callback's folder in `log_dir`, local or remote. Nothing is created until it is claimed.

    Args:
        uploaded: A folder that may be published whole, but for the names in it that begin with an underscore.
    """

    def __init__(self, log_dir: str | os.PathLike[str], name: str | None, uploaded: Path | None = None) -> None:
        self.log_dir, self.label, self._uploaded = formats.locate(log_dir), formats.label(name), uploaded
        self.path = formats.locate(log_dir, self.label)
        self._owner: Json = {}
        self._lock: filelock.BaseFileLock | None = None
        self._lost: list[Location] = []

    def __truediv__(self, name: str) -> Location:
        return formats.locate(self.path, name)

    @property
    def is_beside_another(self) -> bool:
        return formats.split(self.path)[1] != self.label

    def private(self, run: str) -> Location:
        """Where this run's training data may go: previews and saved batches."""
        if self._uploaded is not None and isinstance(self.path, Path):
            with contextlib.suppress(ValueError):
                inside = self.path.resolve().relative_to(self._uploaded.resolve())
                if not inside.parts[0].startswith("_"):
                    return self._uploaded / f"_{formats.FOLDER}" / f"{'-'.join(inside.parts)}-{run}"
        return self.path

    def is_held(self) -> bool:
        """Whether the folder has been claimed, and no other run has taken it since."""
        if self._owner and formats.read_json(self / formats.OWNER) not in (self._owner, None):
            self._lost.append(self.path)
            self._let_go()
        return bool(self._owner)

    def claim(self, claimant: Claimant) -> str | None:
        """Take the first folder that is free. Returns what the user should be told."""
        names = (self.label if number == 1 else f"{self.label}-{number}" for number in itertools.count(1))
        found = [name for name in formats.entries(self.log_dir) if formats.label_of(name) == self.label]
        owners = {name: formats.read_json(formats.locate(self.log_dir, name, formats.OWNER)) for name in found}
        own = [name for name, owner in owners.items() if owner and owner["run"] == claimant.run]
        for name in itertools.chain(own, names):
            self.path = formats.locate(self.log_dir, name)
            if self.path not in self._lost and self._acquire(owners.get(name), claimant):
                break
        moved = self._clear_for(claimant)
        owner = {"version": formats.VERSION, "run": claimant.run, "fit": uuid.uuid4().hex, "closed_at": None}
        formats.write_json(self / formats.OWNER, owner)
        self._owner = owner
        if self.is_beside_another and name not in own:
            return (
                f"another run is writing to {formats.locate(self.log_dir, self.label)}, so this one uses {self.path}."
            )
        return moved and f"{self.path} had the files of an earlier run, which are now in {moved}."

    def release(self, revision: str) -> None:
        try:
            if self.is_held():
                formats.write_json(self / formats.OWNER, self._owner | {"closed_at": revision})
        finally:
            self._let_go()

    def next_history(self) -> Location:
        """Names sort in the order of the fits, whatever the clock says."""
        count = len(fnmatch.filter(formats.entries(self.path), formats.HISTORY))
        return self / formats.HISTORY.replace("*", f"{count:04}-{time.time_ns() // 1000}")

    def _let_go(self) -> None:
        lock, self._lock, self._owner = self._lock, None, {}
        if lock is not None:
            lock.release()

    def _acquire(self, owner: Json | None, claimant: Claimant) -> bool:
        if isinstance(self.path, Path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = self._lock or filelock.FileLock(self.path / _LOCK, thread_local=False)
            try:
                self._lock.acquire(blocking=False)
            except filelock.Timeout:
                self._lock = None
                return False
            except (NotImplementedError, OSError):  # Some network file systems have no locks.
                self._lock = None
            else:
                return True
        return owner is None or owner["closed_at"] is not None or owner["run"] == claimant.run

    def _clear_for(self, claimant: Claimant) -> str | None:
        """Keep whatever this fit would overwrite. Returns the name of the folder to which another run was moved."""
        owner, names = formats.read_json(self / formats.OWNER), set(formats.entries(self.path)) - {_LOCK}
        if not names - {formats.OWNER}:
            return None
        is_own = claimant.recognises(read_history(self.path)) if owner is None else owner["run"] == claimant.run
        system, inner = formats.file_system(self.path)
        if is_own:
            # A fit that was killed is superseded. One that ended elsewhere than at this checkpoint had its own result.
            if formats.SAMPLES in names and (owner is None or owner["closed_at"] not in (None, claimant.revision)):
                kept = next(name for n in itertools.count(1) if (name := f"samples-earlier-{n}.csv") not in names)
                system.cp_file(f"{inner}/{formats.SAMPLES}", f"{inner}/{kept}")
            return None
        aside = next(path for n in itertools.count(1) if not system.exists(path := f"{inner}-earlier-{n}"))
        system.makedirs(aside)
        for name in names:
            system.mv(f"{inner}/{name}", f"{aside}/{name}", recursive=True)
        return aside.rpartition("/")[2]
