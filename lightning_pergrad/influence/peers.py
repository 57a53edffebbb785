"""The ranks that explain together. Unlike in training, they may wait for each other, so the default group serves."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pergrad.base.reasons import first_line

T = TypeVar("T")


class Peers:
    def __init__(self, distributed: bool, device: torch.device) -> None:
        together = distributed and dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)
        self._device = device

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result. If the work fails on one, it raises on all, so that none is left waiting."""
        if self.count == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.count
        try:
            result = work()
        except Exception as error:
            dist.all_gather_object(outcomes, (first_line(error), None))
            raise
        dist.all_gather_object(outcomes, (None, result))
        for rank, (failure, _) in enumerate(outcomes):
            if failure is not None:
                raise RuntimeError(f"explain failed on rank {rank}. {failure}.")
        return [result for _, result in outcomes]

    def add_up(self, tensor: Tensor) -> None:
        """Replace `tensor` with its sum over the ranks."""
        if self.count > 1:
            total = tensor.to(self._device)
            dist.all_reduce(total)
            tensor.copy_(total)
