"""The private names of torch that the engine uses. `engine/trial_step.py` tries whether they behave as we need.

Importing this never fails. A name that torch has dropped is reported by `missing`, before anything is measured.
"""

import contextlib
import functools
import itertools
import operator
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.hooks import RemovableHandle

from lightning_pergrad.base.deepspeed_internals import in_whole_shape, is_partitioned

F = TypeVar("F", bound=Callable[..., Any])
_PATHS: list[str] = []
_NODE_ATTRIBUTES = ("_input_metadata", "_sequence_nr", "_saved_self", "_raw_saved_self", "_register_hook_dict")
_CALL_SLOT = "_compiled_call_impl"
_AS_IS = contextlib.nullcontext()


def _find(path: str) -> Any:
    with contextlib.suppress(AttributeError, ImportError):
        return pkgutil.resolve_name(path)
    return None


def _private(path: str) -> Any:
    _PATHS.append(path)
    return _find(path)


push_dispatch_mode = _private("torch:_C._push_on_torch_dispatch_stack")
pop_dispatch_mode = _private("torch:_C._pop_torch_dispatch_stack")
dispatch_modes = _private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
BaseDispatchMode = _private("torch.utils._python_dispatch:BaseTorchDispatchMode")
without_dispatch_modes = _private("torch:_C._DisableTorchDispatch")
count_dispatch_modes = _private("torch:_C._len_torch_dispatch_stack")
push_function_mode = _private("torch:_C._push_on_torch_function_stack")
pop_function_mode = _private("torch:_C._pop_torch_function_stack")
count_function_modes = _private("torch:_C._len_torch_function_stack")
function_modes = _private("torch.overrides:_get_current_function_mode_stack")
without_function_modes = _private("torch:_C.DisableTorchFunction")
set_grad_enabled = _private("torch:_C._set_grad_enabled")
is_autocasting = _private("torch:_C._is_any_autocast_enabled")
is_transforming = _private("torch:_C._are_functorch_transforms_active")
is_jit_tracing = _private("torch:_C._is_tracing")
next_node_number = _private("torch:_C._autograd._get_sequence_nr")
saved_tensor_hooks = _private("torch:_C._autograd._top_saved_tensors_default_hooks")
running_pass = _private("torch:_C._current_graph_task_id")
pass_keeps_graph = _private("torch:_C._autograd._get_current_graph_task_keep_graph")
pass_reaches_all_leaves = _private("torch:autograd._is_checkpoint_valid")
foreach_norm = _private("torch:_foreach_norm")
tree_leaves = _private("torch.utils._pytree:tree_leaves")
not_compiled: Callable[[F], F] = _private("torch:_disable_dynamo") or (lambda function: function)
FakeTensor = _private("torch._subclasses.fake_tensor:FakeTensor")
FunctionalTensor = _private("torch._subclasses.functional_tensor:FunctionalTensor")
CheckpointHolder = _private("torch.utils.checkpoint:_Holder")
_dispatch_mode = _private("torch:_C._get_dispatch_mode")
_MODE_KEYS = _private("torch:_C._TorchDispatchModeKey")
_will_execute = _private("torch:_C._will_engine_execute_node")
_without_autocast = _private("torch:_C._DisableAutocast")
_engine = _private("torch:autograd.Variable._execution_engine")

node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
version: Callable[[Tensor], int] = operator.attrgetter("_version")
#: The shape, dtype and device of each of a node's outputs.
output_metadata = operator.attrgetter("_input_metadata")

#: The tensor of which another is a view, if it is one.
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
is_view: Callable[[Tensor], bool] = operator.methodcaller("_is_view")
#: A tensor's gradient hooks, and those that run once `.grad` has been written. Either may be `None`.
grad_hooks, accumulate_hooks = map(operator.attrgetter, ("_backward_hooks", "_post_accumulate_grad_hooks"))
#: A module's own tables, by name.
children_of, parameters_of, buffers_of = map(operator.attrgetter, ("_modules", "_parameters", "_buffers"))


def missing() -> list[str]:
    """The private names that this version of torch lacks."""
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.ones((), requires_grad=True, device="cpu").sin().grad_fn
    lacking = [f"Node.{name}" for name in _NODE_ATTRIBUTES if not hasattr(type(node), name)]
    return lacking + [path.replace(":", ".") for path in _PATHS if _find(path) is None]


def check_questions() -> None:
    """Raise unless the questions that a trial step never asks get the right answers."""
    with torch.autocast("cpu"):
        answers = {"autocast": is_autocasting()}
        with measuring():
            answers["autocast switched off"] = not is_autocasting()
    answers["torch.func"] = not is_transforming() and torch.vmap(lambda x: x * is_transforming())(torch.ones(1)).all()
    used, unused = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    total, order = used * unused, list[str]()
    answers["the numbers of nodes"] = node_number(total.grad_fn) == next_node_number() - 1

    def ask(_: Any) -> None:
        answers["the nodes of a pass"] = will_run(accumulator_of(used)) and not will_run(accumulator_of(unused))
        answers["the kind of a pass"] = running_pass() >= 0 and pass_keeps_graph() and not pass_reaches_all_leaves()
        after_reduction(lambda: order.append("last"))
        at_end_of_pass(lambda: order.append("first"))

    hooks_before, collected = RemovableHandle.next_id, dict[int, Any]()
    total.register_hook(ask)
    hook_outputs([total.grad_fn], collected.__setitem__)
    total.backward(inputs=[used], retain_graph=True)
    answers["the hooks of a node's output"] = isinstance(collected.get(0), Tensor)
    answers["the end of a pass"] = order == ["first", "last"]
    answers["new hooks"] = RemovableHandle.next_id > hooks_before
    answers["a mode that a node's hook pushes"] = _modes_end_with_their_node()
    for question, is_right in answers.items():
        if not is_right:
            raise RuntimeError(f"torch answers wrongly about {question}")


def _modes_end_with_their_node() -> bool:
    leaf, before, seen = torch.ones((), requires_grad=True), count_dispatch_modes(), list[int]()
    leaf.register_hook(lambda _: seen.append(count_dispatch_modes()))
    output = leaf.clone()
    output.register_hook(lambda _: push_dispatch_mode(BaseDispatchMode()))
    output.backward()
    while count_dispatch_modes() > before:
        pop_dispatch_mode(None)
    return seen == [before]


def remove_mode(mode: Any, stack: list[Any], pop: Callable[[], Any], push: Callable[[Any], None]) -> None:
    """Take `mode` off a stack of modes, wherever it is in it."""
    if mode in stack:
        above = [pop() for _ in stack[stack.index(mode) :]]
        for other in reversed(above[:-1]):
            push(other)


def will_run(node: Any) -> bool:
    """Whether the running backward pass will call `node`."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # Under `autograd.grad`, which accumulates into nothing.
        return False


def at_end_of_pass(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass has run its last node."""
    _engine.queue_callback(callback)


def after_reduction(callback: Callable[[], None]) -> None:
    """Call `callback` later still, when DDP and FSDP have reduced the gradients."""
    at_end_of_pass(functools.partial(_engine.queue_callback, callback))


def output_shape(node: Any, output: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


def output_layouts(nodes: Iterable[Any]) -> Iterator[tuple[list[int], torch.dtype, torch.device]]:
    """The shape, dtype and device of each node's first output. This loop runs in C."""
    firsts = map(operator.itemgetter(0), map(output_metadata, nodes))
    return map(operator.attrgetter("shape", "dtype", "device"), firsts)


def hook_outputs(nodes: Iterable[Any], hook: Callable[[int, Any], None]) -> None:
    """When the `k`th node is about to run, call `hook` with `k` and the gradient of its first output.

    These hooks cost a third of `register_prehook`'s. They cannot be removed, and go with their nodes.
    """
    carrier = torch.empty(0, device="cpu")
    for k, node in enumerate(nodes):
        carrier._backward_hooks = {0: functools.partial(hook, k)}
        node._register_hook_dict(carrier)


def input_shape(node: Any, index: int) -> tuple[int, ...]:
    return output_shape(*node.next_functions[index])


def accumulator_of(leaf: Tensor) -> Any:
    """The node that adds to `leaf.grad`. While someone holds it, every forward pass reuses it."""
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return accumulator_of(leaf)
    # A new node takes the leaf's shape, and refuses a gradient of any other.
    with in_whole_shape(leaf) if is_partitioned(leaf) else contextlib.nullcontext():
        return leaf.view_as(leaf).grad_fn.next_functions[0][0]  # type: ignore[union-attr]


def autocast_dtypes() -> tuple[torch.dtype, ...]:
    """With another dtype, a GPU may get another kernel, and so another node."""
    return torch.get_autocast_dtype("cuda"), torch.get_autocast_dtype("cpu")


def measuring() -> contextlib.AbstractContextManager[None]:
    """Our arithmetic joins no graph and keeps its precision, whatever the caller has switched on."""
    return _switched_off() if torch.is_grad_enabled() or is_autocasting() else _AS_IS


@contextlib.contextmanager
def _switched_off() -> Iterator[None]:
    with torch.no_grad(), _without_autocast():
        yield


def hint(size: Any) -> int:
    """What a size is now, even if it is symbolic. Nothing comes to depend on it, so it is for choosing a method."""
    return size.node.hint if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


def is_faking() -> bool:
    return _dispatch_mode(_MODE_KEYS.FAKE) is not None


def behind_ddp_sink(node: Any, output: int) -> int | None:
    """If this is the identity that DDP puts on its outputs to find unused parameters, the input of this output."""
    if node.name() != "_DDPSinkBackward":
        return None
    # Outputs that are no tensors have a number, but no edge.
    return output if output == 0 or len(node._input_metadata) == len(node.next_functions) else None


@functools.cache
def saved_tensor_names(kind: type) -> tuple[str, ...]:
    """The tensors that a kind of node saves, by their names in PyTorch's derivative formulas."""
    return tuple(name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_slots(node: Any) -> list[Any]:
    """What a node holds for each of those, without unpacking it."""
    return [getattr(node, f"_raw_saved_{name}") for name in saved_tensor_names(node.__class__)]


def any_is_packed(nodes: Sequence[Any]) -> bool:
    """Whether `saved_tensors_hooks` may hold a tensor of one of these nodes of one kind. The loops run in C."""
    readers = (operator.attrgetter(f"_raw_saved_{name}") for name in saved_tensor_names(nodes[0].__class__))
    slots = itertools.chain.from_iterable(map(read, nodes) for read in readers)
    return any(map(getattr, slots, itertools.repeat("unpack_hook"), itertools.repeat(True)))  # A tuple may.


def saved_attribute(node: Any, name: str) -> Any:
    return getattr(node, "_saved_" + name)


@functools.cache
def saved_argument_names(kind: type) -> tuple[str, ...]:
    """What else a kind of node saves."""
    names = (name.removeprefix("_saved_") for name in dir(kind) if name.startswith("_saved_"))
    return tuple(name for name in names if name not in saved_tensor_names(kind))


@functools.cache
def saved_reader(*names: str) -> Callable[[Any], Any]:
    return operator.attrgetter(*[f"_saved_{name}" for name in names])


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module with its hooks, past any redirection."""
    return module._call_impl(*args, **kwargs)


@contextlib.contextmanager
def calls_redirected(calls: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """In this block, calling each module calls its function instead, unless the module is compiled.

    This is the slot that `Module.compile` uses. Copies and pickles leave it out, and unlike a hook it keeps no layer
    off torch's fast paths.
    """
    for module, call in calls.items():
        vars(module).setdefault(_CALL_SLOT, call)
    try:
        yield
    finally:
        for module, call in calls.items():
            if vars(module).get(_CALL_SLOT) is call:
                del vars(module)[_CALL_SLOT]


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def custom_function(node: Any) -> Any:
    """The `autograd.Function` that a node belongs to, if any."""
    return getattr(type(node), "_forward_cls", None)


def schema(operator: Any) -> Any:
    """`None` for a higher-order operator."""
    return getattr(operator, "_schema", None)


def operator_of(code: Any) -> Any:
    """The operator behind what `torch.library.custom_op` returns. Anything else stays as it is."""
    return getattr(code, "_opoverload", code)


def decomposition(operator: Any) -> Callable[..., Any] | None:
    """If an operator is only made of others, a function that calls those."""
    key = torch.DispatchKey.CompositeImplicitAutograd
    if hasattr(operator, "_op_dk") and operator.has_kernel_for_dispatch_key(key):
        return functools.partial(operator._op_dk, key)
    return None


def graph_slices(graphs: Any, store: Any) -> dict[str, Any] | None:
    """Where torch_geometric's collation put each graph in the tensors of one store, if it collated them."""
    noted = getattr(graphs, "_slice_dict", None)
    return noted if noted is None or store._key is None else noted.get(store._key, {})
