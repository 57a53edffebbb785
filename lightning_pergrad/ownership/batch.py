"""Finding the tensors of a batch, and its size."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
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
