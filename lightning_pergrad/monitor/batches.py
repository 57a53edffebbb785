"""Reading a batch's size, sample ids and input as the settings say."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.batch.description import Batch
from lightning_pergrad.batch.structure import batch_size_of, tensors_in
from lightning_pergrad.monitor.guard import Guard
from lightning_pergrad.monitor.settings import Settings
from lightning_pergrad.stats.inputs import describe

Ids = Tensor | list[str] | None


class BatchReader:
    """None of this waits for the device."""

    def __init__(self, settings: Settings, guard: Guard) -> None:
        self.settings, self.guard = settings, guard
        self._telling: int | None = None

    def size(self, batch: Any) -> int:
        given, dim = self.settings.batch_size, self.settings.batch_dim
        if given is None:
            return batch_size_of(batch, dim)
        if callable(given):
            return int(self.guard.call_user(given, batch))
        # The last batch of an epoch may be short, so the number serves to find the tensor that tells the size.
        sizes = [tensor.shape[dim] if tensor.ndim > dim else 0 for tensor in tensors_in(batch)]
        if self._telling is None and given in sizes:
            self._telling = sizes.index(given)
        return given if self._telling is None or self._telling >= len(sizes) else sizes[self._telling]

    def inputs(self, batch: Batch) -> tuple[Tensor, Tensor] | None:
        """A description of the largest tensor, if it holds measurements and not tokens."""
        largest = max((field.tensor for field in batch.fields), key=Tensor.numel, default=None)
        if largest is None or largest.layout is not torch.strided or largest.is_nested or not largest.numel():
            return None
        if not (largest.is_floating_point() or largest.dtype == torch.uint8):
            return None
        level, roughness = describe(largest.movedim(self.settings.batch_dim, 0))
        return level.nan_to_num_(torch.inf, torch.inf), roughness

    def ids(self, batch: Any, size: int, known: Ids) -> Ids:
        """The ids that `sample_id` names, or without that setting those that are `known`."""
        if (source := self.settings.sample_id) is None:
            return known if known is not None and len(known) == size else None
        with self.guard("read sample_id"):
            return _as_ids(self.guard.call_user(source, batch) if callable(source) else _field(batch, source), size)
        return None


def _field(batch: Any, key: str | int) -> Any:
    try:
        return batch[key] if isinstance(batch, Mapping) or isinstance(key, int) else getattr(batch, key)
    except (LookupError, AttributeError, TypeError):
        holds = f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"type {type(batch).__name__}"
        raise ValueError(f"sample_id is {key!r}, but the batch has {holds}") from None


def _as_ids(values: Any, size: int) -> Ids:
    if values is None:
        return None
    if not isinstance(values, Tensor | np.ndarray | Sequence) or isinstance(values, str) or np.shape(values) != (size,):
        raise ValueError(f"sample_id must give one id for each of the {size} examples, not {values!r:.80}")
    if not isinstance(values, Tensor) and all(isinstance(value, str) for value in values):
        return [str(value) for value in values]
    ids = torch.as_tensor(values)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise ValueError(f"sample_id must give integers or strings, not {ids.dtype}")
    return ids.to(torch.int64, copy=True)
