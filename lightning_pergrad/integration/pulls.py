"""Measuring the batches that a `training_step` pulls from its `dataloader_iter`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import MEASURE
from lightning_pergrad.batch.origin import Origin
from lightning_pergrad.run.run import Run


def takes_iterator(module: Any) -> bool:
    return "dataloader_iter" in inspect.signature(module.training_step).parameters


class Pulls:
    """The batches that are pulled before a forward pass are measured as one."""

    def __init__(self, run: Run, origin_of: Callable[[Any], Origin], optimizers: Sequence[Optimizer]) -> None:
        self.run, self._origin_of, self._optimizers = run, origin_of, optimizers
        self._pulled: list[tuple[Any, Origin]] = []
        self._is_due, self._node_number = False, 0

    def start_step(self, is_due: bool) -> None:
        self._is_due = is_due
        self._pulled.clear()

    def after_backward(self) -> None:
        self._pulled.clear()

    def wrap(self, iterator: Any) -> Any:
        return _Iterator(iterator, self)

    def add(self, batch: Any) -> None:
        if not self._is_due:
            return
        if self._pulled and torch_internals.next_node_number() != self._node_number:
            self._is_due = False
            self.run.skip()
            raise ValueError(
                "training_step pulled a batch between a forward pass and its backward pass. Pull all of them first"
            )
        self._pulled.append((batch, self._origin_of(batch)))
        batches, origins = zip(*self._pulled, strict=True)
        if len(batches) == 1:
            self.run.begin(batch, origins[0], self._optimizers)
        else:
            parts = tuple(((number,), origin) for number, origin in enumerate(origins))
            self.run.begin(batches, Origin(parts=parts, unequal=True, named=False), self._optimizers)
        self._node_number = torch_internals.next_node_number()


class _Iterator:
    def __init__(self, iterator: Any, pulls: Pulls) -> None:
        self._iterator, self._pulls = iterator, pulls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        run = self._pulls.run
        with run.safeguard(MEASURE):
            run.pause()
        try:
            pulled = next(self._iterator)
            with run.safeguard(MEASURE):
                self._pulls.add(pulled[0])
        finally:
            with run.safeguard(MEASURE):
                run.resume()
        return pulled
