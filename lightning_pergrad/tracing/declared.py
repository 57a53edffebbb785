"""Code that cannot be followed, and is declared to keep examples apart."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lightning_pergrad.base.containers import tensors_in
from lightning_pergrad.base.containment import surround
from lightning_pergrad.base.torch_internals import operator_of
from lightning_pergrad.tracing.calls import operator_name
from lightning_pergrad.tracing.followers import followers, give_up, tracing_suspended
from lightning_pergrad.tracing.owners import forget
from lightning_pergrad.tracing.tracer import APART

T = TypeVar("T")


def keeps_examples_apart(code: T) -> T:
    """Declare that no example's rows affect another's in code that PyTorch cannot see into, such as a Triton kernel.

    Each output must have the examples along the dimension where the inputs have them. The first dimension may be
    flattened with the next, or split again. This is taken on trust: `verify` tests it.

    ```python
    keeps_examples_apart(FusedSwiGLU)  # A custom autograd.Function.
    keeps_examples_apart(torch.ops.mylib.rotary)  # An operator.


    @keeps_examples_apart
    def augment(images):  # Any other function. Use the one that is returned.
        return torch.from_numpy(blur(images.numpy()))
    ```
    """
    operator: Any = operator_of(code)
    if isinstance(code, type) and issubclass(code, torch.autograd.Function):
        code.forward = declared_forward(code)  # type: ignore[method-assign]
    elif hasattr(operator, "overloads") or hasattr(operator, "overloadpacket"):
        APART.add(
            operator_name(getattr(operator, operator.overloads()[0]) if hasattr(operator, "overloads") else operator)
        )
        forget()
    elif callable(code) and not isinstance(code, type | torch.nn.Module):
        return _declared(code, is_opaque=False)  # type: ignore[return-value]
    else:
        raise TypeError(f"keeps_examples_apart takes an autograd.Function, an operator or a function, not {code!r}.")
    return code


def declared_forward(function: Any) -> Any:
    """Nothing tells a mode that a custom function is called, so its `forward` needs this wrapper."""
    if hasattr(function.forward, "is_declared"):
        return staticmethod(function.forward)
    return staticmethod(_declared(function.forward, is_opaque=True))


def _declared(function: Callable[..., Any], is_opaque: bool) -> Callable[..., Any]:
    """The operators of a function that is not opaque are followed as well, since they may use parameters."""

    @functools.wraps(function)
    def declared(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return surround(give_up, functools.partial(function, *args, **kwargs), functools.partial(follow, args, kwargs))

    def follow(args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if not (following := followers()):
            return run()
        with tracing_suspended(following) if is_opaque else contextlib.nullcontext():
            result = run()
        with tracing_suspended(following):
            inputs, outputs = list(tensors_in((args, kwargs))), list(tensors_in(result))
            for follower in following:
                follower.ran_apart(inputs, outputs, function.__name__, is_opaque, sources=inputs)
        return result

    declared.is_declared = True  # type: ignore[attr-defined]
    return declared
