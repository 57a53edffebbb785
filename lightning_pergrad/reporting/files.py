"""Writing a run's `pergrad` folder."""

import fnmatch
import io
import itertools
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lightning_pergrad.reporting import formats
from lightning_pergrad.reporting.interval import Interval
from lightning_pergrad.tracking.host_stats import Array, SampleId
from lightning_pergrad.tracking.outliers import Outlier

#: Layers are written no closer than this share of the step apart, which bounds the history of any run.
_LAYER_SPACING = 1 / 400
#: An object store cannot append, so there a history is uploaded whole, and another begins at this many characters.
_REMOTE_HISTORY = 1 << 18


class Folder:
    """One callback's folder in `log_dir`, local or remote. Creates nothing until there is something to write."""

    def __init__(self, log_dir: str | os.PathLike[str], name: str | None = None) -> None:
        self.log_dir, self.label = formats.locate(log_dir), formats.label(name)
        self.path = formats.locate(log_dir, self.label)
        #: For each id, its index in the dataset under a `Subset`.
        self.base_indices: Array | None = None
        self.start_history()

    def __truediv__(self, name: str) -> formats.Location:
        return formats.locate(self.path, name)

    def names(self, pattern: str = "*") -> list[str]:
        """The files and folders in it that match, in order."""
        system, inner = formats.file_system(self.path)
        system.invalidate_cache(inner)
        entries = system.ls(inner, detail=False) if system.isdir(inner) else []
        return sorted(fnmatch.filter((entry.rstrip("/").rpartition("/")[2] for entry in entries), pattern))

    def set_aside(self) -> str | None:
        """Move an earlier run's files out of the way, if there are any, and return their folder's new name."""
        if not self.names(formats.SAMPLES) and not self.names(formats.HISTORY):
            return None
        system, inner = formats.file_system(self.path)
        suffix = next(
            text for number in itertools.count(1) if not system.exists(inner + (text := f"-earlier-{number}"))
        )
        system.mv(inner, inner + suffix, recursive=True)
        return self.label + suffix

    def start_history(self) -> None:
        """What follows goes into a new history, which replaces the later steps of the others."""
        self._history: formats.Location | None = None
        self._layers: dict[int, tuple[tuple[str, ...], int]] = {}
        self._uploaded = ""

    def append(self, intervals: Sequence[Interval], outliers: Sequence[Outlier], first_step: int) -> None:
        """Add to this fit's history. Readers drop what earlier fits wrote from `first_step` on."""
        lines: list[dict[str, Any]] = []
        if len(self._uploaded) > _REMOTE_HISTORY:
            self.start_history()
        if self._history is None:
            lines.append({"version": formats.VERSION, "first_step": first_step})
        if outliers:
            flags = [[o.step, o.optimizer, o.position, o.sample_id, float(f"{o.norm:.6g}")] for o in outliers]
            lines.append({"flags": flags})
        layers = dict(self._layers)
        for interval in intervals:
            line, latest = interval.line(), interval.latest
            names, written = layers.get(latest.optimizer, ((), 0))
            if names != latest.layers:
                line["layer_names"] = latest.layers
            if names != latest.layers or latest.step - written >= latest.step * _LAYER_SPACING:
                line["layers"] = formats.pack(interval.layers)
                line |= {"frozen": interval.frozen} if interval.frozen else {}
                layers[latest.optimizer] = latest.layers, latest.step
            lines.append(line)
        path = self._history or self._next_history()
        # Beginning with a line break ends whatever a failed write left.
        text = "".join(f"\n{json.dumps(line, separators=(',', ':'))}" for line in lines)
        if isinstance(path, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(text)
        else:
            with formats.atomically(path) as upload:
                upload.write(self._uploaded + text)
            self._uploaded += text
        self._history, self._layers = path, layers

    def _next_history(self) -> formats.Location:
        """Names sort in the order of the fits, whatever the clock says."""
        count = len(self.names(formats.HISTORY))
        return self / formats.HISTORY.replace("*", f"{count:04}-{time.time_ns() // 1000}")

    def write_details(self, details: dict[str, Any]) -> None:
        with formats.atomically(self / formats.DETAILS) as file:
            file.write(json.dumps({"version": formats.VERSION, **details}, separators=(",", ":")))

    def save_batch(self, number: int, step: int, data: bytes) -> formats.Location:
        """Store the result of `pack_batch`."""
        path = self / f"batches/{number:03}-step-{step}.pt"
        with formats.atomically(path, "wb") as file:
            file.write(data)
        return path


def pack_batch(step: int, batch: Any, rows: list[int], ids: list[SampleId | None]) -> bytes:
    """The file of a saved batch, with the rows and samples of its outliers."""
    file = io.BytesIO()
    torch.save({"version": formats.BATCH_VERSION, "step": step, "batch": batch, "rows": rows, "sample_ids": ids}, file)
    return file.getvalue()
