"""Keeping our errors out of the code that calls us: autograd, the dispatcher, a loader, the Trainer.

Whatever they call is one of two things. A hook only looks on, and goes through `contain`. A wrapper also has to run
some of the user's code, and goes through `surround`. A run's `Safeguard` decides what becomes of the errors.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from lightning_pergrad.base.reasons import first_line

T = TypeVar("T")
OnError = Callable[[Exception], Any]

#: What a run may fail to do. Each gets one warning.
MEASURE, TRACK, WRITE = "measure a step", "keep its statistics", "write its logs"
IDENTIFY, PREVIEW = "identify samples", "make a preview"


def contain(on_error: OnError, hook: Callable[..., Any], *args: Any) -> None:
    """Call `hook`. If it fails, tell `on_error` and return all the same."""
    try:
        hook(*args)
    except Exception as error:
        on_error(error)


def surround(on_error: OnError, theirs: Callable[..., T], ours: Callable[..., T], *args: Any) -> T:
    """Return `ours(theirs, *args)`, which is to call `theirs(*args)` and give its result.

    If `ours` fails, tell `on_error`, and return that result all the same, without running `theirs` a second time.
    An error in `theirs` passes through.
    """
    results: list[T] = []
    errors: list[Exception] = []

    def run(*args: Any) -> T:
        try:
            results.append(theirs(*args))
        except Exception as error:
            errors.append(error)
            raise
        return results[-1]

    try:
        return ours(run, *args)
    except Exception as error:
        if errors:
            errors.clear()  # Its traceback leads back here, and the cycle would keep the step's tensors alive.
            raise
        on_error(error)
    return results[-1] if results else theirs(*args)


class Safeguard:
    """Turns the first error of each activity into a warning, and later ones into nothing. `strict` raises them.

    ```python
    with safeguard(WRITE):
        write_the_table()
    ```
    """

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._said: set[str] = set()
        self._users_error: Exception | None = None

    def __call__(self, activity: str, undo: Callable[[], None] | None = None) -> "_Contained":
        return _Contained(self, activity, undo)

    def report(self, activity: str, error: Exception) -> None:
        """Deal with an error that has been caught."""
        if self.strict or error is self._users_error:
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
        """Call a function that the user gave us, whose errors pass through every block."""
        try:
            return function(*args)
        except Exception as error:
            self._users_error = error
            raise


class _Contained:
    """Every step enters a dozen of these, so it is a plain class and no generator."""

    def __init__(self, safeguard: Safeguard, activity: str, undo: Callable[[], None] | None) -> None:
        self._safeguard, self._activity, self._undo = safeguard, activity, undo

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if self._undo is not None:
            with contextlib.suppress(Exception):  # What failed may well fail again, and the first error tells more.
                self._undo()
        self._safeguard.report(self._activity, error)
        return True
