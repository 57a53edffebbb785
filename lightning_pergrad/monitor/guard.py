"""Keeping errors of ours away from training, while letting the user's own through."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from lightning_pergrad.base.reasons import first_line

T = TypeVar("T")
MEASURE, TRACK, WRITE = "measure a step", "keep its statistics", "write its logs"


class Guard:
    """Turns the first error of each activity into a warning, and later ones into nothing. `strict` raises them."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._said: set[str] = set()
        self._users_error: BaseException | None = None

    @contextlib.contextmanager
    def __call__(self, activity: str, undo: Callable[[], None] | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if undo is not None:
                with contextlib.suppress(Exception):  # What failed may well fail again, and the first error tells more.
                    undo()
            if error is self._users_error:
                raise
            self.report(activity, error)

    def report(self, activity: str, error: Exception) -> None:
        """Deal with an error that was caught elsewhere."""
        if self.strict:
            raise error
        advice = "Training goes on, and this is not repeated. Pass strict=True to raise instead."
        self.warn(f"could not {activity}. {first_line(error)}. {advice}", topic=activity)

    def decline(self, obstacle: str) -> None:
        """Say that nothing will be measured."""
        message = f"gradients cannot be measured under {obstacle.rstrip('.')}."
        if self.strict:
            raise RuntimeError(f"pergrad: {message}")
        self.warn(f"{message} Training goes on without.")

    def warn(self, message: str, topic: str | None = None) -> None:
        """Warn once about each topic."""
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            warnings.warn(f"pergrad: {message}", stacklevel=2)

    def call_user(self, function: Callable[..., T], *args: Any) -> T:
        """Call one of the user's functions."""
        try:
            return function(*args)
        except Exception as error:
            self._users_error = error
            raise
