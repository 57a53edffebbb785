"""Finding the tensors of a batch, and its size."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists, mappings and dataclasses, in order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, PackedSequence):
        return
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def batch_size_of(batch: Any, batch_dim: int) -> int:
    """The size along `batch_dim` that the batch's tensors agree on."""
    sizes = Counter(tensor.shape[batch_dim] for tensor in tensors_in(batch) if tensor.ndim > batch_dim)
    if not sizes:
        raise ValueError(
            f"The batch ({type(batch).__name__}) holds no tensor with a dimension {batch_dim}. Pass batch_size."
        )
    if len(sizes) > 1:
        raise ValueError(
            f"The batch's tensors disagree about its size: along dimension {batch_dim} they have "
            f"{', '.join(map(str, sizes))}. Pass batch_size, and batch_dim if the examples are along another dimension."
        )
    return next(iter(sizes))


def map_batch(function: Callable[[Any], Any], batch: Any, leaves: type = Tensor) -> Any:
    """The batch with `function` applied to its tensors, its lists of plain values, and whatever else it holds."""
    if isinstance(batch, leaves | PackedSequence):
        return function(batch)
    if isinstance(batch, Mapping):
        return {key: map_batch(function, value, leaves) for key, value in batch.items()}
    if isinstance(batch, tuple | list) and batch and not all(isinstance(item, str | int | float) for item in batch):
        items = [map_batch(function, item, leaves) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else items if isinstance(batch, list) else tuple(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        mapped = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(mapped, field.name, map_batch(function, getattr(batch, field.name, None), leaves))
        return mapped
    return function(batch)
