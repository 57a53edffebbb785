"""A loader that `explain` can read several times: each sample once, in the same batches, and with its id.

The user's loader is left as it is. Its workers may be in use, and its sampler may draw from a stream of its own.
"""

import copy
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from lightning_pergrad.base.containers import nodes_in
from lightning_pergrad.base.library_internals import is_batching
from lightning_pergrad.batch.description import BatchFormat
from lightning_pergrad.batch.origin import Origin
from lightning_pergrad.influence.peers import Peers
from lightning_pergrad.integration.loaders import Tapped, tap, why_untapped

#: A sampler may never end. It is read for this many times its dataset's length.
_EPOCHS = 20
_OWN_DATASETS = (
    "The ranks have different samples under the same indices. Give each the whole dataset with a DistributedSampler, "
    "or pass distributed=False."
)


class Rereader:
    """Gives each batch with its origin.

    Args:
        shared_out: Whether each rank is to have its own part of the batches, and not all of them.
        limit: The number of batches after which a stream, or a loader in a fixed order, is cut off.
    """

    def __init__(
        self, loader: Iterable[Any], format: BatchFormat, peers: Peers, shared_out: bool, limit: int | None = None
    ) -> None:
        inner: Any = getattr(loader, "base_dataloader", loader)  # One that accelerate has prepared.
        inner = inner.original if isinstance(inner, Tapped) else inner
        self._format, self._limit, self._why = format, limit, why_untapped(inner)
        self.dataset = getattr(inner, "dataset", None)
        self._fillers: Iterable[Any] = ()
        if self._why is None and is_batching(inner) and not isinstance(inner.dataset, IterableDataset):
            batches = _fixed_batches(inner, peers, limit)
            own = batches[peers.rank :: peers.count] if shared_out else batches
            self._loader, self._limit = tap(_like(inner, batch_sampler=own), format), None
            if len(own) * peers.count < len(batches):
                self._fillers = _like(inner, batch_sampler=batches[:1])
        elif self._why is None:
            sampler = None if isinstance(inner.dataset, IterableDataset) else _copy_of(inner.sampler, inner.dataset)
            self._loader = tap(_like(inner, batch_size=inner.batch_size, sampler=sampler), format)
        else:
            self._loader = loader

    @property
    def length(self) -> int | None:
        is_sized = isinstance(self._loader, Sized) and not isinstance(self.dataset, IterableDataset)
        return len(self._loader) if is_sized else None

    def fillers(self) -> Iterable[Any]:
        """A batch for a rank that has one fewer than others. A step may talk to them, and all must take as many."""
        return self._fillers

    def __iter__(self) -> Iterator[tuple[Any, Origin]]:
        for batch in itertools.islice(self._loader, self._limit):
            delivery = self._loader.delivery_of(batch) if isinstance(self._loader, Tapped) else None
            if delivery is None:
                yield batch, Origin(why=self._why or "the loader's batch could not be followed")
            else:
                yield batch, delivery.origin(self._format)


def _like(loader: DataLoader[Any], **batching: Any) -> DataLoader[Any]:
    return DataLoader(
        loader.dataset,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        generator=torch.Generator(),
        **batching,
    )


def _copy_of(sampler: Any, dataset: Any) -> Any:
    try:
        return copy.deepcopy(sampler, {id(dataset): dataset})
    except TypeError:  # It holds something like an open file.
        return sampler


def _fixed_batches(loader: Any, peers: Peers, limit: int | None) -> list[list[Any]]:
    """The batches of all ranks, in which each index that training may draw comes once."""
    drawn = peers.gather(lambda: (len(loader.dataset), _one_epoch(loader, limit)))
    if len({length for length, _ in drawn}) > 1:
        raise ValueError(_OWN_DATASETS)
    first, *others = (set(itertools.chain(*own)) for _, own in drawn)
    if any(2 * len(first & other) > len(first) for other in others):  # Nothing shows that they share one dataset.
        probe = _like(loader, batch_sampler=drawn[0][1][:1])
        if len(set(peers.gather(lambda: _fingerprint(probe)))) > 1:
            raise ValueError(_OWN_DATASETS)
    seen, batches = set(), []
    for batch in itertools.chain.from_iterable(own for _, own in drawn):
        if new := [index for index in dict.fromkeys(batch) if index not in seen]:
            seen.update(new)
            batches.append(new)
    if type(loader.batch_sampler) is BatchSampler:
        return list(BatchSampler(list(itertools.chain(*batches)), loader.batch_sampler.batch_size, drop_last=False))
    return batches


def _fingerprint(loader: DataLoader[Any]) -> str:
    """Of its one batch, with the same augmentation on every rank. The caller puts the random streams back."""
    for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
        seed(0)
    leaves = (node for _, node in nodes_in(next(iter(loader))) if isinstance(node, torch.Tensor | str))
    plain = [leaf if isinstance(leaf, str) else leaf.to_dense().tolist() for leaf in leaves]
    return hashlib.sha256(repr(plain).encode()).hexdigest()


def _one_epoch(loader: Any, limit: int | None) -> list[list[Any]]:
    """With the samples that this epoch happens to leave out, as far as the sampler is known."""
    batches, length = _copy_of(loader.batch_sampler, loader.dataset), len(loader.dataset)
    while type(batches).__name__ == "BatchSamplerShard":
        limit = limit and limit * batches.num_processes
        batches = batches.batch_sampler
    if type(batches) is not BatchSampler:
        return [list(map(_hashable, batch)) for batch in itertools.islice(batches, _EPOCHS * length)]
    sampler: Any = batches.sampler
    indices = list(map(_hashable, itertools.islice(sampler, _EPOCHS * length)))
    is_fixed = type(sampler) is SequentialSampler or (type(sampler) is DistributedSampler and not sampler.shuffle)
    if is_fixed and limit is not None:
        indices = indices[: limit * batches.batch_size]
    elif type(sampler) in (RandomSampler, DistributedSampler):
        indices += range(len(sampler.data_source if isinstance(sampler, RandomSampler) else sampler.dataset))
    elif type(sampler) is WeightedRandomSampler:
        indices += sampler.weights.nonzero()[:, 0].tolist()
    return list(BatchSampler(list(dict.fromkeys(indices)), batches.batch_size, drop_last=False))


def _hashable(index: Any) -> Any:
    return index.item() if isinstance(index, torch.Tensor) else index
