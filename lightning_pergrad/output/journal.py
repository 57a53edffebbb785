"""A record that grows at every logging step, on a disk or on an object store."""

from collections.abc import Callable
from pathlib import Path

from lightning_pergrad.output import formats

#: An object store cannot append. There the last file is uploaded whole, and another begins at this many bytes.
_REMOTE_BYTES = 1 << 18


class Journal:
    """A series of files, whose paths `next_path` gives. What a failed write left is overwritten by the next."""

    def __init__(self, next_path: Callable[[], formats.Location]) -> None:
        self._next_path = next_path
        self._path: formats.Location | None = None
        self._size, self._uploaded = 0, b""

    @property
    def begins_file(self) -> bool:
        """Whether the next data will be the first of a file, and so needs a header."""
        return not self._size or len(self._uploaded) > _REMOTE_BYTES

    def add(self, data: bytes) -> None:
        if self._path is None or len(self._uploaded) > _REMOTE_BYTES:
            self._path, self._size, self._uploaded = self._next_path(), 0, b""
        if isinstance(self._path, Path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            with self._path.open("r+b") as file:
                file.seek(self._size)
                file.write(data)
                file.truncate()
        else:
            formats.write(self._path, self._uploaded + data)
            self._uploaded += data
        self._size += len(data)
