"""Choosing between an optional kernel and plain torch, by trying both on first use."""

import contextlib
import time
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

Method = Callable[[], tuple[Tensor, ...]]
_TRIALS = 3
_winners: dict[Hashable, bool] = {}


def faster(key: Hashable, trusted: Method, challenger: Method, tolerance: float) -> tuple[Tensor, ...]:
    """The result of the method that was the faster for `key`. The challenger must also have run and been right."""
    if key in _winners:
        if _winners[key]:
            with contextlib.suppress(Exception):  # Another shape may need a build that fails.
                return challenger()
            _winners[key] = False
        return trusted()
    want, _winners[key] = trusted(), False
    with contextlib.suppress(Exception):  # It may be missing, or fail to build in any number of ways.
        agrees = all((a - b).norm() <= tolerance * b.norm() for a, b in zip(challenger(), want, strict=True))
        _winners[key] = agrees and _seconds(challenger, want[0].device) < _seconds(trusted, want[0].device)
    return want


def _seconds(method: Method, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(_TRIALS):
        method()
    synchronize(device)
    return time.perf_counter() - start
