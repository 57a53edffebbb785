"""The private functions of torch that the engine calls. `tests/test_private_apis.py` pins what they do.

Importing this never fails. A name that torch has dropped is reported by `missing`, before anything is measured.
"""

import contextlib
import functools
import operator
import pkgutil
import random
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
_PATHS: list[str] = []
_NODE_ATTRIBUTES = ("_input_metadata", "_sequence_nr", "_saved_self", "_raw_saved_self")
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
next_node_number = _private("torch:_C._autograd._get_sequence_nr")
saved_tensor_hooks = _private("torch:_C._autograd._top_saved_tensors_default_hooks")
running_pass = _private("torch:_C._current_graph_task_id")
pass_keeps_graph = _private("torch:_C._autograd._get_current_graph_task_keep_graph")
pass_reaches_all_leaves = _private("torch:autograd._is_checkpoint_valid")
foreach_norm = _private("torch:_foreach_norm")
not_compiled: Callable[[F], F] = _private("torch:_disable_dynamo") or (lambda function: function)
FakeTensor = _private("torch._subclasses.fake_tensor:FakeTensor")
FunctionalTensor = _private("torch._subclasses.functional_tensor:FunctionalTensor")
CheckpointHolder = _private("torch.utils.checkpoint:_Holder")
_dispatch_mode = _private("torch:_C._get_dispatch_mode")
_MODE_KEYS = _private("torch:_C._TorchDispatchModeKey")
_will_execute = _private("torch:_C._will_engine_execute_node")
_without_autocast = _private("torch:_C._DisableAutocast")
_engine = _private("torch:autograd.Variable._execution_engine")
#: Whether this torch's saved tensors tell how they were packed.
SHOWS_SAVED = _find("torch:_C._autograd.SavedTensor.unpack_hook") is not None


#: These are found on first use, as the compiler is slow to import.
_DYNAMO = {
    "eval_frame": "torch._dynamo.eval_frame",
    "trace_rules": "torch._dynamo.trace_rules",
    "reset_code_caches": "torch._dynamo:reset_code_caches",
    "counters": "torch._dynamo.utils:counters",
    "OutputGraph": "torch._dynamo.output_graph:OutputGraph",
    "DDPOptimizer": "torch._dynamo.backends.distributed:DDPOptimizer",
    "LocalSource": "torch._dynamo.source:LocalSource",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "DimDynamic": "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "SymbolicContext": "torch.fx.experimental.symbolic_shapes:StatelessSymbolicContext",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "without_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "CompileContext": "torch._guards:CompileContext",
    "tracing": "torch._guards:tracing",
    "TracingContext": "torch._guards:TracingContext",
    "aot_config": "torch._functorch.config",
}
_PATCHED = (
    "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
    "torch._dynamo.eval_frame:_maybe_set_eval_frame",
    "torch._dynamo.trace_rules:SKIP_DIRS",
    "torch._dynamo.trace_rules:_recompile_re",
)


@functools.cache
def dynamo() -> Any:
    return SimpleNamespace(**{name: _find(path) for name, path in _DYNAMO.items()})


def missing() -> list[str]:
    """The private names that this version of torch lacks."""
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.ones((), requires_grad=True, device="cpu").sin().grad_fn
    lacking = [f"Node.{name}" for name in _NODE_ATTRIBUTES if not hasattr(type(node), name)]
    return lacking + [path.replace(":", ".") for path in (*_PATHS, *_DYNAMO.values(), *_PATCHED) if _find(path) is None]


def require() -> None:
    """Raise if this version of torch lacks a private name."""
    if lacking := missing():
        raise RuntimeError(f"pergrad cannot measure under {describe_lack(f'torch {torch.__version__}', lacking)}")


def describe_lack(library: str, names: list[str]) -> str:
    return (
        f"{library}, which lacks {', '.join(names)}. Upgrade lightning-pergrad, or use an earlier {library.split()[0]}."
    )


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


def input_shape(node: Any, index: int) -> tuple[int, ...]:
    return output_shape(*node.next_functions[index])


def accumulator_of(leaf: Tensor) -> Any:
    """The node that adds to `leaf.grad`. While someone holds it, every forward pass reuses it."""
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return accumulator_of(leaf)
    return leaf.view_as(leaf).grad_fn.next_functions[0][0]  # type: ignore[union-attr]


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


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Whatever a graph or its compiler switches on or draws in this block is undone, and no backward is put off."""
    kind = getattr(torch.accelerator.current_accelerator(check_available=True), "type", "cpu")
    devices = [] if kind == "cpu" else [torch.accelerator.current_device_index()]
    casts = {each: (torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", kind)}
    # A backward that is compiled before it runs cannot know whether the graph will be retained.
    eager_backward = {"force_non_lazy_backward_lowering": True, "donated_buffer": False}
    with contextlib.ExitStack() as stack:
        stack.enter_context(dynamo().without_modes())
        stack.enter_context(dynamo().aot_config.patch(eager_backward))
        stack.enter_context(torch.random.fork_rng(devices, device_type=kind if devices else "cuda"))
        with_gradients = torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(with_gradients))
        stack.callback(random.setstate, random.getstate())
        while (hooks := saved_tensor_hooks(True)) is not None:  # A checkpoint around the graph must not see fakes.
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        for each, (enabled, dtype) in casts.items():
            stack.callback(torch.set_autocast_enabled, each, enabled)
            stack.callback(torch.set_autocast_dtype, each, dtype)
        yield


def graph_of_one_call(function: Callable[..., Any], like: Any, extra: int, outputs: int) -> Any:
    """A graph that passes the inputs of the graph `like`, and `extra` more, to `function`.

    As in `like`, the inputs that stay where they are from step to step are marked for CUDA graphs. So are the extra.
    """
    graph, static = torch.fx.Graph(), {"_dynamo_static_input_type": "unguarded"}
    marks = [node.meta.get("tensor_dict", {}) for node in like.graph.find_nodes(op="placeholder")] + [static] * extra
    inputs: list[Any] = [graph.placeholder(f"input_{position}") for position in range(len(marks))]
    for node, mark in zip(inputs, marks, strict=True):
        node.meta["tensor_dict"], node._dynamo_source = mark, None
    results = graph.call_function(function, tuple(inputs))
    graph.output(tuple(graph.call_function(operator.getitem, (results, index)) for index in range(outputs)))
    module: Any = torch.fx.GraphModule({}, graph)
    module.meta["dynamo_compile_id"], module._param_name_to_source = like.meta.get("dynamo_compile_id"), {}
    return module


def behind_ddp_sink(node: Any, output: int) -> int | None:
    """If this is the identity that DDP puts on its outputs to find unused parameters, the input of this output."""
    if node.name() != "_DDPSinkBackward":
        return None
    # Outputs that are no tensors have a number, but no edge.
    return output if output == 0 or len(node._input_metadata) == len(node.next_functions) else None


def mark_measured(node: Any) -> None:
    """`node` is of a graph that was made while `compiling`. Unless told, it takes some of its buffers for donated."""
    node._forward_cls.is_measured, node._forward_cls.metadata.bw_donated_idxs = True, []
