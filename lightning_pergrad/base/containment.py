"""Keeping our errors out of the code that calls us: autograd, the dispatcher, a loader, the Trainer.

Whatever they call is one of two things. A hook only looks on, and goes through `contain`. A wrapper also has to run
some of the user's code, and goes through `surround`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
OnError = Callable[[Exception], Any]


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
