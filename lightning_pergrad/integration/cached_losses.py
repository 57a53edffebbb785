"""Showing a run the pieces in which the cached losses of sentence-transformers embed a batch."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from lightning_pergrad.base.shadows import Shadow
from lightning_pergrad.run.run import Run

_EMBED = "embed_minibatch"


class _ByPlace(Shadow):
    """Its function gets the keyword arguments too, in their places."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*inspect.signature(self.__wrapped__).bind(*args, **kwargs).args)


class CachedLosses:
    """A Trainer has one loss, or one for each dataset by its name. A cached one may be inside another."""

    def __init__(self, trainer: Any, run: Run, on_error: Callable[[Exception], None]) -> None:
        losses = getattr(trainer, "loss", None)
        self._run, self._is_by_dataset = run, isinstance(losses, Mapping)
        named = losses if isinstance(losses, Mapping) else {None: losses}
        inside = [
            (name, each) for name, loss in named.items() if isinstance(loss, nn.Module) for each in loss.modules()
        ]
        cached = [(name, loss) for name, loss in inside if getattr(loss, "uses_gradient_cache", False)]
        cached = [(name, loss) for name, loss in cached if hasattr(loss, _EMBED)]
        self._datasets = {name for name, _ in cached}
        self._shadows = [_ByPlace(loss, _EMBED, self._embed, on_error) for loss in {loss for _, loss in cached}]

    def apply_to(self, inputs: Any) -> bool:
        """Whether this batch's loss is a cached one."""
        return (inputs.get("dataset_name") if self._is_by_dataset else None) in self._datasets

    def _embed(self, method: Callable[..., Any], *args: Any) -> Any:
        features, begin, end, with_grad = args[:4]
        if (session := self._run.in_pieces) is None:
            return method(*args)
        if with_grad:
            return session.measure(range(begin, end), features, functools.partial(method, *args))
        session.announce(range(begin, end))
        return method(*args)

    def close(self) -> None:
        while self._shadows:
            self._shadows.pop().remove()
