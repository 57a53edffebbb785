"""Reading samples from a dataset once training has ended, for the previews that were not kept from it.

That happens in a worker process, as in training, so whatever the dataset opens, caches or draws stays there. The user's
`collate_fn` is not called, so under one of those a preview shows the item as the dataset gives it.
"""

import contextlib
import functools
import os
import pickle
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_pergrad.base.aliases import SampleId
from lightning_pergrad.base.containers import is_plain_list, map_batch
from lightning_pergrad.batch.description import BatchFormat, describe
from lightning_pergrad.batch.reading import read_batch

#: A worker may take this many seconds to start, or over one sample.
_TIMEOUT = 60.0


def read_samples_anew(
    loader: DataLoader[Any], format: BatchFormat, samples: Sequence[SampleId]
) -> Iterator[tuple[SampleId, Any]]:
    """Those that can be read, each with its id, which is an index or for a packed document such as "12/0"."""
    is_stock = loader.collate_fn is default_collate
    places = {key: str(key).split("/") for key in samples}
    places = {key: at for key, at in places.items() if all(map(str.isdecimal, at)) and (is_stock or len(at) == 1)}
    # Any way but a fork would run the script again, which only one that has workers already is ready for.
    if not places or not (loader.num_workers or sys.platform == "linux"):
        return
    with warnings.catch_warnings(), _offsets_kept(), contextlib.suppress(Exception):  # Not every dataset can be forked.
        warnings.simplefilter("ignore")
        items = DataLoader(
            loader.dataset,
            batch_sampler=[[int(at[0])] for at in places.values()],
            collate_fn=functools.partial(_packed, is_stock),
            num_workers=max(1, loader.num_workers),
            timeout=_TIMEOUT,
            worker_init_fn=loader.worker_init_fn if loader.num_workers else None,
            multiprocessing_context=loader.multiprocessing_context if loader.num_workers else "fork",
            generator=torch.Generator(),
        )
        for (sample, at), item in zip(places.items(), map(pickle.loads, items), strict=True):
            if len(at) > 1:
                yield sample, read_batch(item, format).example(int(at[1]))
            else:
                yield sample, describe(item, 1, 0).example(0) if is_stock else item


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
