"""Finding out, on a small step of our own, whether this torch behaves as the engine needs.

A private name that is still there may have changed its meaning. So before the first batch of a process, a step whose
answer is known in closed form is measured, traced and then replayed.
"""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_pergrad.backward.options import Options
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.reasons import first_line
from lightning_pergrad.batch.description import describe
from lightning_pergrad.engine.history import ModelHistory
from lightning_pergrad.engine.model import MeasuredModel
from lightning_pergrad.engine.result import BatchResult
from lightning_pergrad.engine.session import Session

_STEPS = 4


@functools.cache
def torch_fault() -> str | None:
    """Why nothing can be measured under this torch, as a clause that follows "under". `None` if all is well."""
    if lacking := torch_internals.missing():
        fault = f"which lacks {', '.join(lacking)}"
    else:
        # A new thread has none of the caller's modes, and takes any that it leaks with it.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(_try_steps).exception()
        if error is None:
            return None
        fault = f"where a trial step failed ({first_line(error)})"
    return f"torch {torch.__version__}, {fault}. Upgrade lightning-pergrad, or use an earlier torch."


def require_known_torch() -> None:
    if (fault := torch_fault()) is not None:
        raise RuntimeError(f"pergrad cannot measure under {fault}")


def _try_steps() -> None:
    data = torch.arange(6, dtype=torch.float64).view(3, 2)
    weight = torch.ones(2, 2, dtype=torch.float64, requires_grad=True)
    # Each output is the sum of its row, and its gradient is twice that.
    expected = 8 * data.sum(1).square() * data.square().sum(1)
    history = ModelHistory()
    for step in range(_STEPS):
        result = _measure(weight, data, history)
        history.checks.read(wait=True)
        if result.uncovered:
            raise RuntimeError(next(iter(result.uncovered.values())))
        if not torch.allclose(result.example_sq_norms(), expected):
            raise RuntimeError(f"step {step} has wrong norms")
        if torch_internals.function_modes() or torch_internals.dispatch_modes():
            raise RuntimeError("a mode was left on its stack")
    torch_internals.check_questions()


def _measure(weight: Tensor, data: Tensor, history: ModelHistory) -> BatchResult:
    def flipped(rows: Tensor) -> Tensor:
        return F.linear(rows.flip(0), weight).flip(0)

    weight.grad, tensors = None, {"weight": weight}
    session = Session(MeasuredModel(tensors, tensors), history, len(data), Options())
    session.open(describe(data, len(data), 0), [weight])
    with contextlib.closing(session):
        loss = checkpoint(flipped, data, use_reentrant=False, preserve_rng_state=False).square().sum()
        session.watch(loss)
        loss.backward()
    return session.result().resolved()
