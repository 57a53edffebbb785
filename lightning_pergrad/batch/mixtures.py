"""Datasets that were put together from others. A subclass that indexes its parts in a way of its own does not count."""

from typing import Any

from torch.utils.data import ConcatDataset, Subset


def subsets_of(dataset: Any) -> list[Subset[Any]]:
    """The `Subset` that this is, the one beneath that, and so on."""
    is_stock = isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__
    return [dataset, *subsets_of(dataset.dataset)] if is_stock else []


def concatenation_in(dataset: Any) -> ConcatDataset[Any] | None:
    """The `ConcatDataset` of several parts that this is, or is a `Subset` of."""
    if subsets := subsets_of(dataset):
        dataset = subsets[-1].dataset
    is_stock = isinstance(dataset, ConcatDataset) and type(dataset).__getitem__ is ConcatDataset.__getitem__
    return dataset if is_stock and len(dataset.datasets) > 1 else None
