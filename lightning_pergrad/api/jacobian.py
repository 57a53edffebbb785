"""`jacobian`: the derivative of every output of every example."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_pergrad.api.capture import refuse_too_large
from lightning_pergrad.api.single_batch import one_session
from lightning_pergrad.backward.options import DEFAULT_MAX_BYTES, Options, check_count
from lightning_pergrad.base.containers import batch_size_of
from lightning_pergrad.batch.description import describe
from lightning_pergrad.engine.parameters import contents, gradients_aside
from lightning_pergrad.engine.session import Session
from lightning_pergrad.factors.factor import wide_dtype


def jacobian(model: nn.Module, inputs: Any, *, max_bytes: int = DEFAULT_MAX_BYTES) -> dict[str, Tensor]:
    """For each parameter that requires a gradient, each example's derivative of each output: `[B, outputs, *shape]`.

    This takes one forward pass, and a backward pass for each output. `.grad` is left as it was.

    ```python
    jacobian(nn.Linear(4, 2), torch.randn(8, 4))["weight"].shape  # (8, 2, 2, 4)
    ```

    Args:
        model: Returns a tensor with the examples along its first dimension. The others are flattened to `outputs`.
        inputs: A tensor, a tuple of arguments or a dict of keyword arguments, with examples along dimension 0.
        max_bytes: The most memory that the result may take.
    """
    check_count("max_bytes", max_bytes, 0)
    size, options = batch_size_of(inputs, 0), Options(grads=True, totals=False, max_bytes=max_bytes)
    tensors = {name: tensor for name, tensor in contents(model)[0].items() if tensor.requires_grad}
    with gradients_aside(tensors), one_session(model, describe(inputs, size, 0), options) as session:
        arguments = inputs if isinstance(inputs, tuple | list) else (inputs,)
        outputs = model(**inputs) if isinstance(inputs, dict) else model(*arguments)
        if not isinstance(outputs, Tensor):
            raise TypeError(f"The model must return a tensor, not {type(outputs).__name__}.")
        if size > 1 and session.rows_of(outputs) != list(range(size)):
            raise ValueError("The rows of the model's output could not be traced to the examples, in their order.")
        outputs = outputs.reshape(size, -1)
        refuse_too_large(tensors, outputs.numel(), max_bytes)
        result = {name: t.new_zeros(*outputs.shape, *t.shape, dtype=wide_dtype(t)) for name, t in tensors.items()}
        for index in range(outputs.shape[1]):
            for name, grads in _column(session, outputs[:, index], tensors).items():
                result[name][:, index] = grads.view(size, *tensors[name].shape)
        return result


def _column(session: Session, output: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    # Each pass is checked against the gradient that it brings, so what has accumulated in `.grad` does not matter.
    session.backward(output, torch.ones_like(output), retain_graph=True)
    result = session.take(tensors).resolved()
    for reason in sorted(map(str, result.coupling.reasons())):
        raise ValueError(f"An example's outputs depend on the other examples: {reason}. Is the model in eval mode?")
    for name, why in result.uncovered.items():
        raise RuntimeError(f"{name} could not be differentiated: {why}.")
    return {name: grads for name in result.names if (grads := result.details[name].grads) is not None}
