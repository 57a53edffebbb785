"""The one place at which we step into `torch.compile`, and only once a measured batch has met compiled code.

A compiled function sets a frame callback as it is entered. We replace the function that sets it, for two purposes:

- The callback is exchanged for a copy whose backend wraps each graph in a `CompiledGraph`. Dynamo keeps its cache by
  backend, so what the user has compiled before stays as it is.
- While a callback is set, the `CallGuard` is taken off the stack of modes. Dynamo would trace it, and compile again.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lightning_pergrad.base import dynamo_internals
from lightning_pergrad.base.dynamo_internals import callback_chain, dynamo
from lightning_pergrad.compiled.wrapper import CompiledGraph
from lightning_pergrad.tracing.followers import followers, give_up
from lightning_pergrad.tracing.guard import hide_guards, show_guards, with_guards_shown

#: The files whose wrappers and hooks end up inside a user's model and must not break its graph, and our own trial.
_TRACEABLE = ("declared.py", "layer_hooks.py", "trial_compile.py")
_ours: "weakref.WeakKeyDictionary[Any, _FrameCallback]" = weakref.WeakKeyDictionary()
_lock, _users = threading.Lock(), list[object]()


class _Backend:
    """The user's backend, with its graphs wrapped.

    It equals the user's own, so that one finds what was compiled here. The user's does not equal it, so the graphs
    that were compiled without a wrapper are not found from here.
    """

    def __init__(self, backend: Callable[..., Any]) -> None:
        self._backend, self._innermost = backend, callback_chain(backend)[-1]
        self.__name__ = getattr(backend, "__name__", type(backend).__name__)

    def __eq__(self, other: object) -> bool:
        return bool(self._innermost == (other._innermost if isinstance(other, _Backend) else other))

    __hash__ = object.__hash__

    def __call__(self, module: Any, inputs: list[Any], **options: Any) -> Any:
        counts = dynamo.counters["aot_autograd"]
        before = counts["total"]
        plain = self._backend(module, inputs, **options)
        if counts["total"] == before:  # The operators and their autograd nodes stay where the tracer sees them.
            return functools.partial(with_guards_shown, plain)
        graph = CompiledGraph(module, plain, functools.partial(self._backend, **options))
        return functools.partial(with_guards_shown, graph)


class _FrameCallback:
    """Compiles as the user's callback does. Compiling again what the user has compiled counts against no limit."""

    def __init__(self, theirs: Any) -> None:
        self._compile = dynamo_internals.with_backend(theirs, _Backend(callback_chain(theirs)[2]))
        dynamo_internals.pass_for(self, self._compile)

    def __call__(self, frame: Any, *args: Any) -> Any:
        theirs = sum(not isinstance(entry.backend, _Backend) for entry in dynamo.cache_entries(frame.f_code))
        if not theirs and dynamo_internals.stance() == "fail_on_recompile":
            return dynamo_internals.under_stance(self._compile)(frame, *args)
        limits = {"recompile_limit": dynamo.config.recompile_limit + theirs, "error_on_recompile": False}
        with dynamo.config.patch(limits if theirs else {}), dynamo_internals.skipping_files(_our_files()):
            return self._compile(frame, *args)


@functools.cache
def _our_files() -> list[str]:
    return [path.as_posix() for path in Path(__file__).parents[1].rglob("*.py") if path.name not in _TRACEABLE]


def _exchanged(callback: Any) -> Any:
    """Our copy of `callback`, if a measured batch has met it. Validation keeps the user's own."""
    if not callback or isinstance(callback, _FrameCallback):
        return callback
    if callback in _ours and torch.is_grad_enabled():
        return _ours[callback]
    if dynamo_internals.is_plain_callback(callback):
        if not followers():
            return callback
        return _ours.get(callback) or _ours.setdefault(callback, _FrameCallback(callback))
    # A stance has wrapped the user's callback.
    inner = next(filter(dynamo_internals.is_plain_callback, callback_chain(callback)), None)
    if inner is None or (ours := _exchanged(inner)) is inner:
        return callback
    return ours if dynamo_internals.stance() == "fail_on_recompile" else dynamo_internals.under_stance(ours)


@functools.cache
def _setters() -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Dynamo's function, and ours."""
    theirs = dynamo.eval_frame.set_eval_frame

    def set_eval_frame(callback: Any) -> Any:
        prior = theirs(None)  # Dynamo must not be offered the frames below.
        try:
            if prior is None and callback is not None:
                callback = _exchanged(callback)
                hide_guards()
            elif prior is not None and callback is None:
                show_guards()
        except Exception as error:
            give_up(error)
        theirs(callback)
        return prior

    dynamo.eval_frame.skip_code(set_eval_frame.__code__)
    return theirs, set_eval_frame


@contextlib.contextmanager
def attached() -> Iterator[None]:
    """Within this block, the graphs of compiled code can be measured."""
    theirs, ours = _setters()
    with _lock:
        dynamo_internals.replace_callback_setter(theirs, ours)
        _users.append(user := object())
    try:
        yield
    finally:
        with _lock:
            _users.remove(user)
            if not _users:
                dynamo_internals.replace_callback_setter(ours, theirs)
