"""The few torch calls that a reduction comes down to, recorded so that the Python around them need not run again."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_pergrad.factors.devices import with_triton
from lightning_pergrad.tracing.guard import IDLE

#: A longer reduction goes through its tensors in chunks. Its Python costs little, and its temporaries must be freed.
_LONGEST = 24
Reduction = Callable[..., Sequence[Tensor]]


class Program:
    """Calls that take their arguments from one list, and add their results to it."""

    def __init__(
        self, calls: list[tuple[Any, list[int], dict[str, Any]]], values: list[Any], results: list[int]
    ) -> None:
        self._calls = [(function, operator.itemgetter(*slots, 0), kwargs) for function, slots, kwargs in calls]
        self._constants, self._results = values, results

    def __call__(self, *inputs: Tensor | None) -> list[Tensor]:
        values: list[Any] = [*self._constants, *inputs]
        for function, pick, kwargs in self._calls:
            values.append(function(*pick(values)[:-1], **kwargs))
        return [values[slot] for slot in self._results]


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.tensors, self.is_faithful = list(inputs), True
        self.calls: list[tuple[Any, Sequence[Any], dict[str, Any]]] = []

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        # A kernel that declines these tensors has done nothing, and will decline them again.
        if func not in IDLE and self.is_faithful and not (func is with_triton and result is None):
            nested = [*kwargs.values(), *(item for arg in args if isinstance(arg, list | tuple) for item in arg)]
            is_simple = isinstance(result, Tensor) and not any(isinstance(value, Tensor) for value in nested)
            # A tensor from NumPy that a call hands back as it is would pass for that call's result.
            is_simple &= all(any(arg is known for known in self.tensors) for arg in args if isinstance(arg, Tensor))
            self.is_faithful = is_simple and len(self.calls) < _LONGEST
            self.calls.append((func, args, kwargs))
            self.tensors.append(result)
        return result


def record(reduction: Reduction, inputs: Sequence[Tensor | None]) -> tuple[Sequence[Tensor], Program | None]:
    """The results of `reduction`, and if possible a program that does the same for inputs of this layout."""
    with _Recorder(inputs) as recorder:
        results = reduction(*inputs)
    arguments = [argument for _, args, _ in recorder.calls for argument in args]
    constants = [None, *(argument for argument in arguments if not isinstance(argument, Tensor))]
    slots = {id(value): slot for slot, value in reversed(list(enumerate([*constants, *recorder.tensors])))}
    given = [id(tensor) for tensor in inputs if tensor is not None]
    if (
        not recorder.is_faithful
        or len(set(given)) < len(given)
        or not all(id(x) in slots for x in (*arguments, *results))
    ):
        return results, None
    calls = [
        (function, [slots[id(argument)] for argument in args], kwargs) for function, args, kwargs in recorder.calls
    ]
    return results, Program(calls, constants, [slots[id(result)] for result in results])
