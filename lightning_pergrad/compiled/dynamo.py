"""The two places at which we step into `torch.compile`. Neither changes a graph, a guard or a cache of the user's."""

import functools
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import contain
from lightning_pergrad.compiled.wrapper import CompiledGraph
from lightning_pergrad.tracing.followers import give_up
from lightning_pergrad.tracing.guard import hide_guards

#: The files whose wrappers and hooks end up inside a user's model, and must not break its graph.
_TRACEABLE = ("declared.py", "layer_hooks.py")
_thread = threading.local()


@functools.cache
def install() -> None:
    """From now on, each graph that is compiled can be measured. Those from before are compiled again."""
    dynamo = torch_internals.dynamo()
    compile_graph, set_callback = dynamo.OutputGraph.call_user_compiler, dynamo.eval_frame._maybe_set_eval_frame

    def call_user_compiler(output: Any, module: Any, inputs: list[Any]) -> Any:
        if output.export or getattr(output, "package", None) is not None:
            return compile_graph(output, module, inputs)
        if isinstance(splitter := getattr(output.compiler_fn, "__self__", None), dynamo.DDPOptimizer):
            # DDP cuts the graph at its buckets, and gives each piece to the user's backend.
            backend = getattr(splitter.backend_compile_fn, "users_backend", splitter.backend_compile_fn)
            splitter.backend_compile_fn = functools.partial(_compile, backend, backend)
            splitter.backend_compile_fn.users_backend = backend
            return compile_graph(output, module, inputs)
        return _compile(functools.partial(compile_graph, output), output.compiler_fn, module, inputs)

    def maybe_set_eval_frame(callback: Any) -> Any:
        # Each wrapper, be it of `compile` or of `disable`, calls this as it is entered and as it is left.
        caller, entered = sys._getframe(1), vars(_thread).setdefault("entered", [])
        if entered and entered[-1][0] is caller:
            entered.pop()
        elif caller.f_code.co_name not in ("__enter__", "__exit__"):
            entered.append(
                (caller, callback is not None or (bool(entered) and dynamo.CompileContext.try_get() is not None))
            )
        contain(give_up, hide_guards, bool(entered) and entered[-1][1])
        return set_callback(callback)

    dynamo.OutputGraph.call_user_compiler = call_user_compiler
    dynamo.eval_frame._maybe_set_eval_frame = maybe_set_eval_frame
    files = Path(__file__).parents[1].rglob("*.py")
    dynamo.trace_rules.SKIP_DIRS += [path.as_posix() for path in files if path.name not in _TRACEABLE]
    dynamo.trace_rules._recompile_re()
    dynamo.reset_code_caches()


def _compile(compile_plain: Callable[..., Any], backend: Any, module: Any, inputs: list[Any], **options: Any) -> Any:
    counts = torch_internals.dynamo().counters["aot_autograd"]
    before, plain = counts["total"], compile_plain(module, inputs, **options)
    # Any other backend leaves the operators and their autograd nodes where the tracer sees them.
    return CompiledGraph(module, plain, functools.partial(backend, **options)) if counts["total"] > before else plain
