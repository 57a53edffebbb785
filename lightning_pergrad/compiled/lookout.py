"""Noticing that a batch meets compiled code, so that a run without any never touches Dynamo."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from lightning_pergrad.base import dynamo_internals
from lightning_pergrad.base.containment import contain
from lightning_pergrad.base.reasons import Cause, Unmeasurable
from lightning_pergrad.compiled import dynamo
from lightning_pergrad.compiled.client import GraphHistory
from lightning_pergrad.compiled.trial_compile import compiler_fault


class Lookout:
    """Attaches to Dynamo for one batch, from the moment when compiled code is about to run.

    Only a profile function hears of that in time, and it is slow. So it listens on a model's first batch, and after
    `torch.compile` has been called again. Otherwise Dynamo's own notice of a compilation costs that one batch.

    Args:
        give_up: Ends the following of this batch.
    """

    def __init__(self, history: GraphHistory, give_up: Callable[[Exception], None]) -> None:
        self._history, self._give_up = history, give_up
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        history, wrappers = self._history, dynamo_internals.wrappers_made()
        may_be_new, history.wrappers_seen = wrappers != history.wrappers_seen, wrappers
        is_profiled = sys.getprofile() is not None
        must_not_compile = dynamo_internals.stance() == "fail_on_recompile"
        if history.met_compiled_code or must_not_compile or (wrappers and is_profiled):
            self._attach()
        elif may_be_new and not is_profiled:
            sys.setprofile(self._hear)
        else:
            self._undo.enter_context(dynamo_internals.on_compile_start(partial(contain, self._give_up, self._too_late)))

    def close(self) -> None:
        if sys.getprofile() == self._hear:
            sys.setprofile(None)
        self._undo.close()

    def _hear(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and dynamo_internals.is_compiled_entry(frame.f_code):
            sys.setprofile(None)
            contain(self._give_up, self._attach)

    def _attach(self) -> None:
        self._history.met_compiled_code = True
        if (fault := compiler_fault()) is None:
            self._undo.enter_context(dynamo.attached())
        else:
            self._give_up(Unmeasurable(Cause.UNKNOWN_COMPILER, fault))

    def _too_late(self, _: Any) -> None:
        self._history.met_compiled_code = True
        self._give_up(Unmeasurable(Cause.NEW_COMPILED_CODE))
