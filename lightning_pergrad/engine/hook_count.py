"""Telling whether others have added hooks, without searching the model. Every hook takes a number from one counter."""

import contextlib
from collections.abc import Iterator

from torch.utils.hooks import RemovableHandle

_ours = 0


def others_hooks() -> int:
    """A number that changes with each hook that is added outside of `own_hooks`."""
    return RemovableHandle.next_id - _ours


@contextlib.contextmanager
def own_hooks() -> Iterator[None]:
    """For hooks that are added between batches, and only look on."""
    global _ours
    before = RemovableHandle.next_id
    yield
    _ours += RemovableHandle.next_id - before
