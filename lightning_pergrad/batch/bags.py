"""Flat entries beside the offsets at which each example's begin, as `nn.EmbeddingBag` takes them."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base.containers import nodes_in
from lightning_pergrad.batch.description import Batch, Claims, rows_of
from lightning_pergrad.batch.origin import HostValues
from lightning_pergrad.tracing.owners import NOBODY, Ids


def read_bags(data: Any, size: int | None, values: HostValues) -> Batch | None:
    """Labels can look like offsets, so the entries are not anchored: they get their owners from the step's bags."""
    named = [(str(path[-1:]), t) for path, t in nodes_in(data) if isinstance(t, Tensor) and t.ndim]
    tensors = [tensor for _, tensor in named]
    integers = [k for k, t in enumerate(tensors) if t.ndim == 1 and t.dtype in (torch.int32, torch.int64)]
    # A last offset may close the last bag, so that there is one more of them than examples.
    counts = sorted({len(tensors[k]) - closed for k in integers for closed in (1, 0)})
    for count in counts if size is None else [size]:
        fitting = {k: values(tensors[k]) for k in integers if len(tensors[k]) - count in (0, 1)}
        offsets = {k: own for k, own in fitting.items() if len(own) and not own[0] and (np.diff(own) >= 0).all()}
        claims, left = Claims(data, 0), {k for k, tensor in enumerate(tensors) if len(tensor) != count}
        for place in sorted(left.intersection(integers) - offsets.keys()):
            total = len(tensors[place])
            ranks = {
                k: ("offset" in named[k][0], k == place + 1, bool(own[-1] >= count > 1), len(set(own)))
                for k, own in offsets.items()
                if _cuts(own, count, total)
            }
            best = max(ranks, key=ranks.__getitem__, default=None)
            if best is None or (size is None and not any(ranks[best][:3])):
                continue
            ids = np.searchsorted(offsets[best][:count], np.arange(total), side="right") - 1
            for k in [k for k in left - {best} if tensors[k].shape == (total,)]:
                claims.cuts[id(tensors[k])] = functools.partial(rows_of, tensors[k], 0, ids)
                left.discard(k)
            if len(offsets[best]) > count:
                claims.add(tensors[best], 0, np.append(np.arange(count), NOBODY))
                left.discard(best)
        if count and claims.cuts and (size is not None or not left):
            return claims.batch(count)
    return None


def _cuts(offsets: Ids, count: int, total: int) -> bool:
    return bool(offsets[-1] == total if len(offsets) > count else offsets[-1] <= total)
