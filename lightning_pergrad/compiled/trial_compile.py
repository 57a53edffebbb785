"""Finding out, on a function of our own, whether this torch's compiler behaves as `dynamo.py` needs."""

import copy
import functools
from typing import Any

import torch

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.dynamo_internals import dynamo
from lightning_pergrad.base.reasons import first_line
from lightning_pergrad.compiled.dynamo import attached
from lightning_pergrad.tracing.followers import followers, tracing_suspended
from lightning_pergrad.tracing.guard import CallGuard, forget_hidden_guards
from lightning_pergrad.tracing.tracer import Tracer


@functools.cache
@torch_internals.not_compiled
def compiler_fault() -> str | None:
    """What is wrong, if anything is."""
    try:
        counters = copy.deepcopy(dynamo.counters)
        with tracing_suspended(followers()), torch.compiler.set_stance("default"), dynamo.config.patch(disable=False):
            fault = _try_compiling(fullgraph=False) or _try_compiling(fullgraph=True)
        dynamo.counters.clear()
        dynamo.counters.update(counters)
    except Exception as error:
        fault = first_line(error)
    return fault and f"under torch {torch.__version__}, where {fault}"


def _negate(data: torch.Tensor) -> torch.Tensor:
    """Not `torch.neg`, whose frame a compiled `nn.Sequential` shares. Its sizes would then be taken for dynamic."""
    return -data


def _try_compiling(fullgraph: bool) -> str | None:
    guard = CallGuard(Tracer(2), lambda run, _: run(), watchful=False, audit=False)
    graphs: list[Any] = []
    guarded: list[bool] = []

    def run(*inputs: Any) -> Any:
        guarded.append(guard in torch_internals.function_modes())
        return graphs[-1](*inputs)

    def backend(graph: Any, _: Any) -> Any:
        graphs.append(graph)
        return run

    compiled, data = torch.compile(_negate, backend=backend, fullgraph=fullgraph), torch.ones(2, device="cpu")
    compiled(data)
    try:
        with attached():
            guard.start()
            for _ in range(2):
                compiled(data)
            guarded.append(guard in torch_internals.function_modes())
    finally:
        guard.stop()
        forget_hidden_guards()
    compiled(data)
    if guard.tracer.error is not None:
        return first_line(guard.tracer.error)
    if len(graphs) != 2:
        return "Dynamo does not keep its cache by backend"
    if guarded != [False, True, True, True, False]:
        return "Dynamo does not show when it is entered and left"
    return None
