"""`verify`: holding the engine against one ordinary backward pass for each example."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pergrad.api.single_batch import one_session
from lightning_pergrad.backward.checks import tolerance
from lightning_pergrad.backward.options import Options, Reduction
from lightning_pergrad.backward.sandbox import streams_rewound
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.batch.description import Batch, BatchFormat
from lightning_pergrad.batch.reading import read_batch
from lightning_pergrad.engine.parameters import Model, contents, gradients_aside


@dataclass(frozen=True)
class VerifiedParameter:
    """The verdict on one parameter."""

    parameter: str
    method: str
    #: The largest relative difference from the oracle, or `None` if the parameter is not covered.
    error: float | None
    #: `"exact"`, `"WRONG"`, `"unproven"` for coupled examples, or why it is not covered.
    verdict: str


@dataclass(frozen=True)
class Verification:
    """What `verify` found: a row for each parameter, and the ways in which examples influence each other."""

    rows: tuple[VerifiedParameter, ...]
    coupled: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether every parameter is covered, and agrees with the oracle."""
        return bool(self.rows) and all(row.verdict == "exact" for row in self.rows)

    def __str__(self) -> str:
        cells = [("parameter", "method", "error", "verdict")]
        cells += [(r.parameter, r.method, "" if r.error is None else f"{r.error:.1e}", r.verdict) for r in self.rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        lines.append(f"{sum(row.verdict == 'exact' for row in self.rows)} of {len(self.rows)} parameters are exact.")
        if any(row.verdict == "unproven" for row in self.rows):
            lines.append(f"One example's backward pass is not its share here: {'; '.join(self.coupled)}.")
        return "\n".join(lines)


def verify(model: Model, per_example_loss_fn: Callable[..., Tensor], batch: Any, *, batch_dim: int = 0) -> Verification:
    """Compare with a backward pass for each example, and print a line for each parameter.

    Gradients, buffers and random streams are left as they were.

    ```python
    assert verify(model, lambda model, x, y: F.cross_entropy(model(x), y, reduction="none"), (x, y)).ok
    ```

    Args:
        model: A module, or a dict of bare tensors.
        per_example_loss_fn: Returns one loss for each example, `[B]`. It is called as `fn(model, *batch)` if the batch
            is a tuple or list that fits its signature, and otherwise as `fn(model, batch)`.
        batch: The batch's tensors.
        batch_dim: The dimension along which they have their examples.
    """
    described = read_batch(batch, BatchFormat(batch_dim))
    size, arguments = described.size, loss_arguments(per_example_loss_fn, model, batch)

    def losses() -> Tensor:
        result = per_example_loss_fn(*arguments)
        if not isinstance(result, Tensor) or result.shape != (size,):
            got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"per_example_loss_fn must return one loss for each of the {size} examples, not {got}.")
        return result

    verification = compare(model, described, "sum", lambda: losses().sum(), lambda index: losses()[index])
    print(verification)
    return verification


def loss_arguments(function: Callable[..., Tensor], model: Model, batch: Any) -> tuple[Any, ...]:
    for arguments in ((model, *batch), (model, batch)) if isinstance(batch, tuple | list) else ((model, batch),):
        with contextlib.suppress(TypeError):
            inspect.signature(function).bind(*arguments)
            return arguments
    raise TypeError("The loss function must take the model and then the batch, whole or item by item.")


def compare(
    model: Model, batch: Batch, reduction: Reduction | None, whole: Callable[[], Tensor], alone: Callable[[int], Tensor]
) -> Verification:
    """Hold the shares of the `whole` loss against the gradients of each example's loss `alone`.

    Each gradient is compared by its norm and by its dot product with the batch's, so that none has to be kept.
    """
    tensors, size = contents(model)[0], batch.size
    with _undone(model, tensors):
        with one_session(model, batch, Options(cosines=True, several_backwards=True, pooling=True)) as session:
            session.backward(whole(), None)
        totals = _gradients(tensors)
    result = session.result().resolved()
    measured, coupled = dict(zip(result.names, result.sq_norms, strict=True)), result.coupling.reasons()

    names, factor = list(totals), int(result.gradient_over_share(reduction))
    want, got = torch.zeros(2, 2, len(names), size, dtype=torch.float64)
    for example in range(size):
        with _undone(model, tensors):
            alone(example).backward()
            for name, grad in _gradients(tensors).items():
                if name in totals:
                    want[:, names.index(name), example] = torch.stack([grad.norm(), (grad * totals[name]).sum().real])
    for row, name in enumerate(names):
        if name in measured and (dots := result.details[name].dots) is not None:
            got[:, row] = torch.stack([measured[name].sqrt(), dots]).cpu() * factor
    if coupled == {Reason(Cause.TOKEN_MEAN)}:
        # A mean over all targets weighs each example by its number of them, which its loss alone cannot know.
        covered = [name in measured for name in names]
        want *= (got[0, covered].norm(dim=0) / want[0, covered].norm(dim=0)).nan_to_num(1)

    # A gradient that cancels to nothing is rounding noise, and is judged on the scale of the others.
    scales = want[0].amax(1).clamp(min=max(1e-2 * float(want[0].max()), 1e-300)) if names else want[0]
    lengths = scales * size / factor if names else scales
    rows = []
    for row, name in enumerate(names):
        if name not in measured:
            rows.append(
                VerifiedParameter(name, "", None, f"not covered: {result.uncovered.get(name, 'no reason was given')}")
            )
            continue
        gaps = (got - want)[:, row].abs().amax(1) / scales[row]
        error = float(torch.maximum(gaps[0], gaps[1] / lengths[row]))
        exact = error <= _tolerance(result.dtype, tensors[name])
        method = f"fallback ({', '.join(sorted(slow))})" if (slow := result.slow.get(name)) else "rule"
        rows.append(VerifiedParameter(name, method, error, "exact" if exact else "unproven" if coupled else "WRONG"))
    return Verification(tuple(rows), tuple(sorted(map(str, coupled))))


def _tolerance(dtype: torch.dtype, tensor: Tensor) -> float:
    return 1e-6 if dtype == torch.float64 else tolerance(dtype, tensor.is_cuda, roundings=8)


def _gradients(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """On the host, since not every device has double precision."""
    grads = {name: tensor.grad.to_dense().cpu() for name, tensor in tensors.items() if tensor.grad is not None}
    return {name: grad.to(torch.promote_types(grad.dtype, torch.float64)) for name, grad in grads.items()}


@contextlib.contextmanager
def _undone(model: Model, tensors: dict[str, Tensor]) -> Iterator[None]:
    """Every pass starts from the same buffers and random streams."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if isinstance(model, nn.Module) else []
    try:
        with streams_rewound(tensor.device for tensor in tensors.values()), gradients_aside(tensors):
            yield
    finally:
        for buffer, value in buffers:
            buffer.data.copy_(value)
