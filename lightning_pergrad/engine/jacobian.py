"""`jacobian`: the derivative of every output of every example."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_pergrad.engine.options import DEFAULT_MAX_BYTES, Options
from lightning_pergrad.engine.parameters import gradients_aside, named_tensors
from lightning_pergrad.engine.recorder import Recorder
from lightning_pergrad.engine.step import refuse_too_large
from lightning_pergrad.factors.base import wide_dtype
from lightning_pergrad.ownership.batch import batch_size_of


def jacobian(model: nn.Module, inputs: Any, *, max_bytes: int = DEFAULT_MAX_BYTES) -> dict[str, Tensor]:
    """For each parameter that requires a gradient, each example's derivative of each output: `[B, outputs, *shape]`.

    This takes one forward pass, and a backward pass for each output. `.grad` is left as it was.

    Args:
        model: Returns a tensor with the examples along its first dimension. The others are flattened to `outputs`.
        inputs: A tensor, a tuple of arguments or a dict of keyword arguments, with examples along dimension 0.
        max_bytes: The most memory that the result may take.
    """
    size = batch_size_of(inputs, 0)
    tensors = {name: tensor for name, tensor in named_tensors(model).items() if tensor.requires_grad}
    recorder = Recorder(model, tensors, inputs, Options(size, "sum", grads=True, totals=False, max_bytes=max_bytes))
    with gradients_aside(tensors):
        recorder.open()
        try:
            arguments = inputs if isinstance(inputs, tuple | list) else (inputs,)
            outputs = model(**inputs) if isinstance(inputs, dict) else model(*arguments)
            if not isinstance(outputs, Tensor):
                raise TypeError(f"The model must return a tensor, not {type(outputs).__name__}.")
            if size > 1 and recorder.tracer.rows_of(outputs, 0) != list(range(size)):
                raise ValueError("The rows of the model's output could not be traced to the examples, in their order.")
            outputs = outputs.reshape(size, -1)
            refuse_too_large(tensors, outputs.numel(), max_bytes)
            result = {name: t.new_zeros(*outputs.shape, *t.shape, dtype=wide_dtype(t)) for name, t in tensors.items()}
            for index in range(outputs.shape[1]):
                for name, grads in _column(recorder, outputs[:, index]).items():
                    result[name][:, index] = grads
            return result
        finally:
            recorder.close()


def _column(recorder: Recorder, output: Tensor) -> dict[str, Tensor]:
    recorder.backward(output, torch.ones_like(output), retain_graph=True)
    entries, uncovered = recorder.ledger.settle()
    if coupled := recorder.coupled():
        raise ValueError(f"An example's outputs depend on the other examples: {coupled[0]}. Is the model in eval mode?")
    for name, reason in uncovered.items():
        raise RuntimeError(f"{name} could not be differentiated: {reason}.")
    recorder.ledger.remove(entries)
    return {
        name: entry.grads.view(len(output), *entry.shape) for name, entry in entries.items() if entry.grads is not None
    }
