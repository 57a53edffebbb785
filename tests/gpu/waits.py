"""Counts the times that the host waits for a CUDA device, real or pretend."""

import collections
import contextlib
import traceback
import warnings
from pathlib import Path

import torch

import lightning_pergrad

PACKAGE = str(Path(lightning_pergrad.__file__).parent)


def place():
    """The package's innermost lines, or else the innermost line outside torch."""
    frames = [frame for frame in traceback.extract_stack()[:-3] if "/torch/" not in frame.filename]
    ours = [frame for frame in frames if frame.filename.startswith(PACKAGE)]
    return " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in (ours or frames[-1:])[:-4:-1])


@contextlib.contextmanager
def counting_waits():
    """Gives a counter of the waits in this block, by their place."""
    waits = collections.Counter()

    def count(message, *_):
        if "called a synchronizing CUDA operation" in str(message):
            waits[place()] += 1

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = count
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
