"""Standing in for a method on one object, where a Trainer has no hook."""

import functools
from collections.abc import Callable
from typing import Any

from lightning_pergrad.base.containment import OnError, surround


class Shadow:
    """Calls `function(method, *args)`, which is to call `method(*args)`. Keywords go straight to the method.

    Several may lie on one method, and be removed in any order.
    """

    def __init__(self, owner: Any, name: str, function: Callable[..., Any], on_error: OnError) -> None:
        self._owner, self._name, self._function, self._on_error = owner, name, function, on_error
        self._was_set, self._is_removed = name in vars(owner), False
        self.__wrapped__: Callable[..., Any] = getattr(owner, name)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = functools.partial(self.__wrapped__, **kwargs)
        return method(*args) if self._is_removed else surround(self._on_error, method, self._function, *args)

    def remove(self) -> None:
        self._is_removed = True
        while isinstance(top := vars(self._owner).get(self._name), Shadow) and top._is_removed:
            setattr(self._owner, self._name, top.__wrapped__) if top._was_set else delattr(self._owner, self._name)
