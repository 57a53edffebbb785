"""What can be seen of a dataset without reading an item of it."""

import zlib
from collections.abc import Hashable, Sequence, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.library_internals import version_of
from lightning_pergrad.samples.admission import DatasetOutline

#: How deep a dataset is looked into, and at how many of a list's or an array's first elements.
_DEPTH, _FIRST = 4, 8


def base_indices(dataset: Any) -> Array | None:
    """For a `Subset`, even of another, each item's index in the dataset underneath."""
    if not isinstance(dataset, Subset):
        return None
    indices, below = np.asarray(dataset.indices), base_indices(dataset.dataset)
    return indices if below is None else below[indices]


def outline_of(datasets: Sequence[Any]) -> DatasetOutline:
    """A stream is left out, as its samples are named by their content."""
    extent, indexed = [], [each for each in datasets if not isinstance(each, IterableDataset)]
    for dataset in indexed:
        indices = base_indices(dataset)
        if indices is not None:
            extent.append(zlib.crc32(indices.astype(np.int64).tobytes()))
        if isinstance(dataset, Sized):
            extent.append(len(dataset))
    return DatasetOutline(extent, hash(tuple(_holdings(dataset, _DEPTH, is_dataset=True) for dataset in indexed)))


def _holdings(value: Any, depth: int, is_dataset: bool = False) -> Hashable:
    """This changes if the value is replaced, and as a rule if it is shuffled or written to."""
    if type(value) in (int, str):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or version_of(value)
    if type(value) is np.ndarray:
        return id(value), value.flat[:_FIRST].tobytes()
    if depth and type(value) in (list, tuple):
        return id(value), *[_holdings(each, depth - 1) for each in value[:_FIRST]]
    if depth and (is_dataset or isinstance(value, Dataset)):
        return id(value), *[_holdings(each, depth - 1) for each in getattr(value, "__dict__", {}).values()]
    return id(value)
