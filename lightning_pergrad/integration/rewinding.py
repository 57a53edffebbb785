"""Calling a user's function an extra time, without a trace in what it does next."""

import contextlib
import functools
import operator
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward.sandbox import streams_rewound
from lightning_pergrad.batch.origin import UnknownIds

#: The search goes through this many objects, nearest first. A longer container is only watched for growth.
_OBJECTS, _LONG = 400, 256
_IMMUTABLE = (str, bytes, int, float, type(None), types.BuiltinFunctionType)
_GENERATORS = (random.Random, torch.Generator, np.random.RandomState, np.random.Generator)
#: Among the names, it says that a library's method has been entered. The methods which that one calls are not.
_IN_LIBRARY = ""
Undo = Callable[[], Any]
#: An object, and the names that the code which reaches it uses.
Reached = tuple[Any, frozenset[str]]


@contextlib.contextmanager
def rewound(function: Any) -> Iterator[None]:
    """After this block, the global random streams and the state that `function`'s code names are where they were."""
    undos: list[Undo] = []
    queue, seen = deque[Reached]([(function, frozenset())]), dict[Any, Any]()
    while queue and len(seen) < _OBJECTS:
        value, names = queue.popleft()
        if not isinstance(value, _IMMUTABLE) and (id(value), names) not in seen:
            seen[id(value), names] = value
            undos += _undos(value)
            queue += _reached(value, names)
    devices = [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []
    try:
        with streams_rewound(devices):
            yield
    finally:
        for undo in undos:
            undo()


def _undos(value: Any) -> Iterator[Undo]:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield functools.partial(value.setstate, value.getstate())
    elif isinstance(value, torch.Generator | np.random.RandomState):
        yield functools.partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        yield functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield functools.partial(setattr, value, "cell_contents", value.cell_contents)
    elif isinstance(value, types.FunctionType):
        scope = value.__globals__
        yield functools.partial(scope.update, {name: scope[name] for name in _names(value.__code__) if name in scope})
    elif isinstance(value, dict | list | set | deque):
        is_long = len(value) > _LONG and isinstance(value, dict | list)
        yield functools.partial(_shorten, value, len(value)) if is_long else _refill(value)
    elif isinstance(value, Tensor) and value.numel() <= _LONG**2 and not (value.requires_grad or value.is_inference()):
        kept, version = value.clone(), value._version
        yield lambda: value._version == version or value.copy_(kept)
    elif isinstance(value, np.ndarray) and value.size <= _LONG**2 and value.flags.writeable:
        yield functools.partial(np.copyto, value, value.copy())
    elif isinstance(value, Iterator) and not hasattr(value, "write"):
        raise UnknownIds("the collate_fn changes its items, and draws on an iterator, so it cannot be tried again")
    elif type(state := getattr(value, "__dict__", None)) is dict and not isinstance(value, types.ModuleType):
        yield _refill(state)


def _shorten(container: Any, length: int) -> None:
    while len(container) > length:
        container.popitem() if isinstance(container, dict) else container.pop()


def _refill(container: Any) -> Undo:
    def contents() -> list[Any]:
        return [*container, *container.values()] if isinstance(container, dict) else list(container)

    def undo() -> None:
        if len(now := contents()) == len(before) and all(map(operator.is_, now, before)):
            return
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(before, before[len(before) // 2 :], strict=False):
                container[key] = value
        else:
            container.update(before) if isinstance(container, set) else container.extend(before)

    before = contents()
    return undo


def _reached(value: Any, names: frozenset[str]) -> Iterable[Reached]:
    found: list[Any] = []
    if isinstance(value, types.FunctionType):
        names, scope = _names(value.__code__), value.__globals__
        found = [*(value.__closure__ or ()), *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        found += [value.__dict__] * bool(value.__dict__) + [scope[name] for name in sorted(names) if name in scope]
    elif isinstance(value, types.MethodType):
        code = getattr(value.__func__, "__code__", None)
        names, found = names if code is None else _names(code), [value.__func__, value.__self__]
        if _is_installed(value.__func__):
            names, found = names | {_IN_LIBRARY}, found[1:]
    elif isinstance(value, functools.partial):
        code = getattr(value.func, "__code__", None)
        names, found = names if code is None else _names(code), [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):
            found = [value.cell_contents]
    elif isinstance(value, dict | list | tuple):
        found = list(value.values() if isinstance(value, dict) else value) if len(value) <= 16 else []
    elif isinstance(value, types.ModuleType | type):
        # A library's own state is its business. What a script keeps in a module or a class is data, not code.
        found = [each for name in sorted(names) if not callable(each := vars(value).get(name))]
    elif isinstance(state := getattr(value, "__dict__", None), dict):
        names |= {"__call__", "forward", "_modules", "_buffers"}
        found = [each for name, each in state.items() if name in names or isinstance(each, _GENERATORS)]
        for method in (getattr(type(value), name, None) for name in sorted(names)):
            if isinstance(method, types.FunctionType) and not (_IN_LIBRARY in names and _is_installed(method)):
                found.append(types.MethodType(method, value))
    return [(each, names) for each in found]


def _is_installed(function: Any) -> bool:
    return "-packages" in getattr(getattr(function, "__code__", None), "co_filename", "")


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)
