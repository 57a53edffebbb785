"""Reading samples from a dataset once training has ended, for the previews that were not kept from it.

That happens in a worker process, as in training, so whatever the dataset opens, caches or draws stays there. The user's
`collate_fn` is not called, so under one of those a preview shows the item as the dataset gives it.
"""

import contextlib
import functools
import operator
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, default_collate

from lightning_pergrad.base.aliases import SampleId
from lightning_pergrad.base.containers import field_of, is_plain_list, map_batch
from lightning_pergrad.batch.description import BatchFormat, describe
from lightning_pergrad.batch.reading import read_batch

#: A worker may take this many seconds to start, or over one sample.
_TIMEOUT = 60.0
#: Ids that are not indices are searched for in a dataset of up to this size, for this long, this many items at a time.
_SEARCHED, _SEARCH_SECONDS, _AT_ONCE = 100_000, 60.0, 32


def read_samples_anew(
    loader: DataLoader[Any], format: BatchFormat, samples: Sequence[SampleId]
) -> Iterator[tuple[SampleId, Any]]:
    """Those that can be read, each with its id, which is an index or for a packed document such as "12/0"."""
    is_stock = loader.collate_fn is default_collate
    places = {key: str(key).split("/") for key in samples}
    places = {key: at for key, at in places.items() if all(map(str.isdecimal, at)) and (is_stock or len(at) == 1)}
    items = _in_worker(loader, [[int(at[0])] for at in places.values()], functools.partial(_packed, is_stock))
    with contextlib.closing(items), contextlib.suppress(Exception):
        for (sample, at), item in zip(places.items(), map(pickle.loads, items), strict=True):
            if len(at) > 1:
                yield sample, read_batch(item, format).example(int(at[1]))
            else:
                yield sample, _example(item, is_stock)


def search_samples(
    loader: DataLoader[Any], key: str | int, samples: Sequence[SampleId]
) -> Iterator[tuple[SampleId, Any]]:
    """Those items of a dataset that have one of these ids under `key`, as far as time allows."""
    dataset, is_stock, lacking = loader.dataset, loader.collate_fn is default_collate, set(samples)
    if not isinstance(dataset, Sized) or len(dataset) > _SEARCHED:
        return
    batches = list(BatchSampler(range(len(dataset)), _AT_ONCE, drop_last=False))
    found = _in_worker(loader, batches, functools.partial(_wanted, is_stock, key, frozenset(samples)))
    deadline = time.monotonic() + _SEARCH_SECONDS
    with contextlib.closing(found), contextlib.suppress(Exception):
        for items in found:
            for sample in lacking.intersection(items):
                yield sample, _example(pickle.loads(items[sample]), is_stock)
            lacking.difference_update(items)
            if not lacking or time.monotonic() > deadline:
                return


def _in_worker(
    loader: DataLoader[Any], batches: list[list[int]], pack: Callable[[Any], Any]
) -> Generator[Any, None, None]:
    """What `pack` makes of the items at each list of indices. This may raise: not every dataset can be forked."""
    # Any way but a fork would run the script again, which only one that has workers already is ready for.
    if not batches or not (loader.num_workers or sys.platform == "linux"):
        return
    with warnings.catch_warnings(), _offsets_kept():
        warnings.simplefilter("ignore")
        yield from DataLoader(
            loader.dataset,
            batch_sampler=batches,
            collate_fn=pack,
            num_workers=max(1, loader.num_workers),
            timeout=_TIMEOUT,
            worker_init_fn=loader.worker_init_fn if loader.num_workers else None,
            multiprocessing_context=loader.multiprocessing_context if loader.num_workers else "fork",
            generator=torch.Generator(),
        )


def _example(item: Any, is_stock: bool) -> Any:
    return describe(item, 1, 0).example(0) if is_stock else item


def _wanted(is_stock: bool, key: str | int, samples: frozenset[SampleId], items: Any) -> dict[SampleId, bytes]:
    """Runs in the worker."""
    found = {}
    for item in items:
        value = field_of(item, key)
        sample = os.fspath(value) if isinstance(value, str | os.PathLike) else operator.index(value)
        if sample in samples:
            found[sample] = _packed(is_stock, [item])
    return found


def _packed(is_stock: bool, items: Any) -> bytes:
    """Runs in the worker. A tensor that is a view would take all that it views along."""

    def plain(value: Any) -> Any:
        if isinstance(value, Image) or (is_plain_list(value) and len(value) > 2 and set(map(type, value)) == {int}):
            return np.array(value)
        return value.clone() if isinstance(value, Tensor) else value

    return pickle.dumps(map_batch(plain, default_collate(items) if is_stock else next(iter(items))))


@contextlib.contextmanager
def _offsets_kept() -> Iterator[None]:
    """A forked worker shares the position of each open file, so those that are being read are put back afterwards."""
    offsets = {}
    if sys.platform != "win32":
        import fcntl

        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                    offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR), os.fstat(descriptor)
    try:
        yield
    finally:
        for descriptor, (offset, status) in offsets.items():
            with contextlib.suppress(OSError):
                if os.path.samestat(status, os.fstat(descriptor)):
                    os.lseek(descriptor, offset, os.SEEK_SET)
