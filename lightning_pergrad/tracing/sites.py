"""The lines of the user's code at which examples meet, for messages."""

import inspect
import os
from pathlib import Path

import torch

from lightning_pergrad.base.reasons import Cause, Reason, in_words
from lightning_pergrad.tracing.attention import ACROSS

_OF_AN_OPERATOR = (Cause.MIXED, Cause.COMBINED, Cause.BENT_LOSS)
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}", "<frozen")


class Sites:
    """A cached call may have been traced in any model, so each model keeps its own sites, apart from the labels."""

    def __init__(self) -> None:
        #: For each reason: whether its operator has a gradient, and where it is.
        self._found: dict[Reason, tuple[bool, str]] = {}

    def note(self, reasons: frozenset[Reason], operator: str, has_gradient: bool) -> None:
        """This operator, which is running, has given rise to these. One without a gradient may be only a metric's."""
        for reason in reasons:
            is_news = reason not in self._found or has_gradient > self._found[reason][0]
            if is_news and reason.detail.lstrip("_") == operator.lstrip("_") and (site := _users_line()):
                self._found[reason] = has_gradient, site

    def named(self, reason: Reason) -> Reason:
        """The reason, with the operator as the user wrote it."""
        if reason.cause not in _OF_AN_OPERATOR or not reason.detail.isidentifier() or reason == ACROSS:
            return reason
        site = f" in {self._found[reason][1]}" if reason in self._found else ""
        return reason._replace(detail=in_words(reason.detail) + site)


def _users_line() -> str | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return None
    return f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})"
