"""Running a user's `backward` again, on copies, so that training cannot tell."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_pergrad.base.reasons import Cause, Unmeasurable
from lightning_pergrad.base.torch_internals import TorchDispatchMode, custom_function, grad_hooks, schema, tree_leaves

_ENGINE_ENTRIES = (torch.autograd.backward, Tensor.backward)
#: Through these, a tensor's memory goes to a kernel that the dispatcher does not see.
_EXITS = frozenset(
    {Tensor.data_ptr, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.untyped_storage, Tensor.storage}
    | {Tensor.__cuda_array_interface__.__get__}
)
_OWN = ("aten", "prim", "prims", "profiler")
_TRUSTED = frozenset({"torch", "numpy", "optree", *sys.stdlib_module_names})
_ORIGINAL = "_pergrad_original"
_RAW_KERNEL = "its backward hands memory to a kernel that PyTorch does not see"


class _Context:
    """Stands in for a function's `ctx`, with copies of everything on it."""

    def __init__(self, node: Any) -> None:
        self.__dict__.update({name: _copied(value) for name, value in vars(node).items()})
        self.saved_tensors = self.saved_variables = _copied(node.saved_tensors)
        self.needs_input_grad = node.needs_input_grad


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        clone = value.detach().clone().requires_grad_(value.requires_grad)
        if isinstance(value, torch.nn.Parameter) and not grad_hooks(value):
            vars(clone)[_ORIGINAL] = value
        return clone
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, np.ndarray | set) else value


class _OwnMemoryOnly(TorchDispatchMode):
    """Refuses writes to memory that existed before, collectives, and generators that cannot be rewound."""

    def __init__(self) -> None:
        super().__init__()
        self.fresh: dict[int, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            raise Unmeasurable(Cause.UNSAFE_BACKWARD, "its backward talks to other processes")
        if kwargs.get("generator") is not None:
            raise Unmeasurable(Cause.UNSAFE_BACKWARD, "its backward draws from a random generator of its own")
        if func.namespace not in _OWN and any(id(storage) not in self.fresh for storage in _storages((args, kwargs))):
            raise Unmeasurable(Cause.UNSAFE_BACKWARD, _RAW_KERNEL)  # Its schema may not own up to what it writes.
        for position, formal in enumerate(schema(func).arguments):
            if formal.alias_info is not None and formal.alias_info.is_write:
                written = args[position] if position < len(args) else kwargs.get(formal.name)
                if any(id(storage) not in self.fresh for storage in _storages(written)):
                    raise Unmeasurable(Cause.UNSAFE_BACKWARD, "its backward writes to a tensor outside its context")
        result = func(*args, **kwargs)
        before = {id(storage) for storage in _storages((args, kwargs))} if func.name() != "aten::lift_fresh" else ()
        self.fresh.update({id(storage): storage for storage in _storages(result) if id(storage) not in before})
        return result


def _storages(values: Any) -> list[Any]:
    return [t.untyped_storage() for t in tree_leaves(values) if isinstance(t, Tensor) and t.layout is torch.strided]


class _PlainTorchOnly(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ENGINE_ENTRIES:
            raise Unmeasurable(Cause.UNSAFE_BACKWARD, "its backward runs a backward pass of its own")
        if func in _EXITS:
            raise Unmeasurable(Cause.UNSAFE_BACKWARD, _RAW_KERNEL)
        if getattr(func, "__name__", "") == "__set__":
            raise Unmeasurable(Cause.UNSAFE_BACKWARD, "its backward assigns to a tensor's data or gradient")
        return (_grad if func is torch.autograd.grad else func)(*args, **(kwargs or {}))


def _grad(outputs: Any, inputs: Sequence[Any], **options: Any) -> tuple[Tensor | None, ...]:
    """A backward that runs its block again reads the block's own parameters, and asks for their copies' gradients."""
    originals = [getattr(tensor, _ORIGINAL, tensor) for tensor in inputs]
    options["allow_unused"] = True
    grads = torch.autograd.grad(outputs, [*inputs, *originals], **options)
    return tuple(other if own is None else own for own, other in zip(grads, grads[len(inputs) :], strict=False))


@contextlib.contextmanager
def _without_extensions() -> Iterator[None]:
    """A C++ extension takes tensors without any mode being told. Only a profiler hears of the call before it runs."""

    def refuse(_: Any, event: str, function: Any) -> None:
        home = getattr(function, "__module__", None) if event == "c_call" else None
        if home is not None and home.partition(".")[0] not in _TRUSTED:
            raise Unmeasurable(Cause.UNSAFE_BACKWARD, _RAW_KERNEL)

    if not ((before := sys.getprofile()) is None or callable(before)):
        raise Unmeasurable(Cause.UNSAFE_BACKWARD, "its backward cannot be watched while a profiler is running")
    sys.setprofile(refuse)
    try:
        yield
    finally:
        sys.setprofile(before)


@contextlib.contextmanager
def streams_rewound(devices: Iterable[torch.device]) -> Iterator[None]:
    """After this block, the random streams of Python, NumPy, the CPU and these devices are where they were."""
    accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
    states = {device: torch.get_device_module(device).get_rng_state(device) for device in accelerators}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([], device_type="cpu"):
            yield
    finally:
        for device, state in states.items():
            # Setting CUDA's state, even to what it is, has cuDNN's RNNs draw a new seed for their dropout.
            module = torch.get_device_module(device)
            if not torch.equal(module.get_rng_state(device), state):
                module.set_rng_state(state, device)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def run_backward(node: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The result of a custom function's backward, one entry for each of `node.next_functions`.

    Every call starts from the random state that the real one will start from.
    """
    function = custom_function(node)
    backward = function.vjp if function.backward is torch.autograd.Function.backward else function.backward
    device = next(grad.device for grad in grads if grad is not None)
    with streams_rewound([device]), _OwnMemoryOnly():
        context, copies = _Context(node), _copied(list(grads))
        with _PlainTorchOnly(), _without_extensions():
            results = backward(context, *copies)
    results = results if isinstance(results, tuple) else (results,)
    needed = (result for result, needs in zip(results, node.needs_input_grad, strict=False) if needs)
    return [None if source is None else next(needed) for source, _ in node.next_functions]
