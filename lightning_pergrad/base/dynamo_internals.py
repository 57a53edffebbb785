"""The private names of `torch.compile` that measuring inside its graphs needs.

Nothing here is used before compiled code has run in a measured batch, except for the two ways to notice that.
`compiled/trial_compile.py` finds out whether they behave as we need.
"""

import contextlib
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch

_NAMES = {
    "eval_frame": "torch._dynamo.eval_frame",
    "convert_frame": "torch._dynamo.convert_frame",
    "trace_rules": "torch._dynamo.trace_rules",
    "config": "torch._dynamo.config",
    "callbacks": "torch._dynamo:callback_handler",
    "counters": "torch._dynamo.utils:counters",
    "cache_entries": "torch._C._dynamo.eval_frame:_debug_get_cache_entry_list",
    "LocalSource": "torch._dynamo.source:LocalSource",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "DimDynamic": "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "SymbolicContext": "torch.fx.experimental.symbolic_shapes:StatelessSymbolicContext",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "without_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "tracing": "torch._guards:tracing",
    "TracingContext": "torch._guards:TracingContext",
    "aot_config": "torch._functorch.config",
}
_LINK = "_torchdynamo_orig_backend"


class _Names:
    """Each is found on first use, as the compiler is slow to import."""

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = pkgutil.resolve_name(_NAMES[name])
        return vars(self)[name]


dynamo = _Names()


def wrappers_made() -> int:
    """A number that changes when `torch.compile` is called, and is 0 if the compiler has never been imported."""
    return len(getattr(sys.modules.get(_NAMES["eval_frame"]), "cached_backends", ()))


def stance() -> str:
    """What `torch.compiler.set_stance` has set."""
    return getattr(getattr(sys.modules.get(_NAMES["eval_frame"]), "_stance", None), "stance", "default")


def is_compiled_entry(code: CodeType) -> bool:
    """Whether this is the code of the wrapper that `torch.compile` returns."""
    return code.co_name == "compile_wrapper"


@contextlib.contextmanager
def on_compile_start(callback: Callable[[Any], None]) -> Iterator[None]:
    dynamo.callbacks.register_start_callback(callback)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # `torch.compiler.reset` has removed it.
            dynamo.callbacks.remove_start_callback(callback)


def replace_callback_setter(old: Callable[[Any], Any], new: Callable[[Any], Any]) -> None:
    """Have `torch.compile` and `torch.compiler.disable` call `new` to set this thread's frame callback."""
    names = vars(dynamo.eval_frame)
    for name in ("set_eval_frame", "_maybe_set_eval_frame"):
        if names[name] is old:
            names[name] = new


def callback_chain(callback: Any) -> list[Any]:
    """A frame callback, what it wraps, and so on down to the user's backend."""
    chain = [callback]
    while hasattr(chain[-1], _LINK):
        chain.append(getattr(chain[-1], _LINK))
    return chain


def pass_for(wrapper: Any, callback: Any) -> None:
    """Have Dynamo find behind `wrapper` the backend that it would find behind `callback`."""
    setattr(wrapper, _LINK, getattr(callback, _LINK))


def is_plain_callback(callback: Any) -> bool:
    """Whether this is the callback of a `torch.compile` wrapper, and neither a stance's nor an export's."""
    if not isinstance(callback, dynamo.convert_frame.CatchErrorsWrapper):
        return False
    return not getattr(callback_chain(callback)[1], "_export", False)


def with_backend(callback: Any, backend: Callable[..., Any]) -> Any:
    """A copy of a plain callback that gives its graphs to `backend`."""
    converter = callback_chain(callback)[1]._clone_with_backend(backend)
    return dynamo.convert_frame.catch_errors_wrapper(converter, callback.hooks)


def under_stance(callback: Any) -> Any:
    return dynamo.eval_frame._callback_from_stance(callback)


@contextlib.contextmanager
def skipping_files(paths: Sequence[str]) -> Iterator[None]:
    """What is compiled in this block does not trace into these files."""
    rules = dynamo.trace_rules
    rules.SKIP_DIRS += paths
    rules._recompile_re()
    try:
        yield
    finally:
        for path in paths:
            rules.SKIP_DIRS.remove(path)
        rules._recompile_re()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Whatever a graph or its compiler switches on in this block is undone, and no backward is put off."""
    kind = getattr(torch.accelerator.current_accelerator(check_available=True), "type", "cpu")
    casts = {each: (torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", kind)}
    # A backward that is compiled before it runs cannot know whether the graph will be retained.
    eager_backward = {"force_non_lazy_backward_lowering": True, "donated_buffer": False}
    autograd = torch._C._autograd
    with contextlib.ExitStack() as stack:
        stack.enter_context(dynamo.without_modes())
        stack.enter_context(dynamo.aot_config.patch(eager_backward))
        with_gradients = torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(with_gradients))
        # A checkpoint around the graph must not see fakes.
        while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        for each, (enabled, dtype) in casts.items():
            stack.callback(torch.set_autocast_enabled, each, enabled)
            stack.callback(torch.set_autocast_dtype, each, dtype)
        yield


def graph_of_one_call(
    function: Callable[..., Any], like: Any, count: int, extra: int, changing: int, outputs: int
) -> Any:
    """A graph that passes `count` inputs, first those of `like`, and `extra` and `changing` more to `function`.

    As in `like`, the inputs that stay where they are from step to step are marked for CUDA graphs. So are the extra.
    """
    graph, static = torch.fx.Graph(), {"_dynamo_static_input_type": "unguarded"}
    marks = [node.meta.get("tensor_dict", {}) for node in like.graph.find_nodes(op="placeholder")]
    marks += [{}] * (count - len(marks)) + [static] * extra + [{}] * changing
    inputs: list[Any] = [graph.placeholder(f"input_{position}") for position in range(len(marks))]
    for node, mark in zip(inputs, marks, strict=True):
        node.meta["tensor_dict"], node._dynamo_source = mark, None
    results = graph.call_function(function, tuple(inputs))
    graph.output(tuple(graph.call_function(operator.getitem, (results, index)) for index in range(outputs)))
    module: Any = torch.fx.GraphModule({}, graph)
    module.meta["dynamo_compile_id"], module._param_name_to_source = like.meta.get("dynamo_compile_id"), {}
    return module


def mark_measured(node: Any) -> None:
    """`node` is of a graph that was made while `compiling`. Unless told, it takes some of its buffers for donated."""
    node._forward_cls.is_measured, node._forward_cls.metadata.bw_donated_idxs = True, []
