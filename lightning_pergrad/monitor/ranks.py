"""The two collectives that a run uses."""

import contextlib
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Ranks:
    """All processes of the default group, or this one `alone`.

    Plain data travels over a gloo group of our own, so that exchanging it never waits for a GPU.
    """

    def __init__(self, alone: bool) -> None:
        together = not alone and dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)
        self._host = None
        if self.count > 1:
            with contextlib.suppress(RuntimeError):  # Where gloo cannot connect, the default group serves, and waits.
                self._host = dist.new_group(backend="gloo")

    def tell(self, message: T) -> list[T]:
        """Every rank's message."""
        messages = [message] * self.count
        if self.count > 1:
            dist.all_gather_object(messages, message, group=self._host)
        return messages

    def gather(self, vector: Tensor) -> list[Tensor]:
        """Every rank's vector. They must be equally long."""
        vectors = [torch.empty_like(vector) for _ in range(self.count)]
        dist.all_gather(vectors, vector, group=self._host if vector.is_cpu else None)
        return vectors

    def close(self) -> None:
        if self._host is not None and dist.is_initialized():
            dist.destroy_process_group(self._host)
        self._host = None
