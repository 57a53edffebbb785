"""Whether a step that makes its own tensors, as by tokenising the batch's texts, keeps the order of the batch.

Such a step does the work of a `collate_fn`, and has to show its order in the same way: the rows that enter the model
are compared with the batch's examples. On a GPU that happens once their copy has come to the host.
"""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base.containers import map_batch
from lightning_pergrad.batch.clues import clues_of
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.batch.matching import are_in_order, columns_of, is_moved_or_mixed
from lightning_pergrad.batch.order_evidence import OrderEvidence

#: A larger tensor was not made from text alone.
_MOST_ELEMENTS = 1 << 22


class _Entered:
    """One batch's examples, and the tensors that its step gave to the model."""

    def __init__(self, batch: Batch) -> None:
        self.examples = [map_batch(_unless_on_device, batch.example(k)) for k in range(batch.size)]
        self.fields = columns_of(self.examples)
        self.tensors: list[Tensor] = []
        self.arrival: torch.Event | None = None
        #: Once it has been compared: whether it was found in order, or else may be.
        self.is_found = self.is_possible = False
        self._dim, self._has_arrays = batch.dim, any(isinstance(field[0], np.ndarray) for field in self.fields)

    def add(self, tensor: Tensor) -> None:
        if self._has_arrays or tensor.numel() <= _MOST_ELEMENTS:
            self.tensors.append(tensor.detach().movedim(self._dim, 0).to("cpu", non_blocking=True, copy=True))
            if not tensor.is_cpu:
                self.arrival = torch.Event(tensor.device)
                self.arrival.record(torch.accelerator.current_stream(tensor.device))


class StepOrder:
    """The record of one training step's function. The thread that serves the other ranks reads it too."""

    def __init__(self) -> None:
        self._evidence, self._lock = OrderEvidence(), threading.Lock()
        self._waiting: deque[_Entered] = deque()

    def follow(self, batch: Batch) -> tuple[Callable[[Tensor], None], Callable[[], bool]] | None:
        """What to tell of each tensor that enters the model, and what tells later whether they were in order.

        `None` for a batch that is an object of which nothing can be read.
        """
        if batch.example(0) is batch.data:
            return None
        self._compare_waiting(wait=False)
        entered = _Entered(batch)
        self._waiting.append(entered)
        return entered.add, functools.partial(self._is_confirmed, entered)

    def _is_confirmed(self, entered: _Entered) -> bool:
        self._compare_waiting(wait=True, last=entered)
        return entered.is_found or (entered.is_possible and self._evidence.is_confirmed())

    def _compare_waiting(self, wait: bool, last: _Entered | None = None) -> None:
        with self._lock:
            # The latest batch may still be on its way through the model, unless it is the one that is asked about.
            while self._waiting and (not wait or len(self._waiting) > 1 or self._waiting[0] is last):
                arrival = self._waiting[0].arrival
                if arrival is not None and not (wait or arrival.query()):
                    return
                if arrival is not None:
                    arrival.synchronize()
                with contextlib.suppress(Exception):  # Whatever is odd about a batch only leaves it in doubt.
                    self._compare(self._waiting.popleft())

    def _compare(self, entered: _Entered) -> None:
        examples, fields, tensors = entered.examples, entered.fields, entered.tensors
        entered.examples, entered.fields, entered.tensors = [], [], []
        if not (fields and tensors):
            return
        outputs = columns_of(list(zip(*tensors, strict=True)))
        entered.is_found = are_in_order(examples, fields, outputs)
        if not (entered.is_found or is_moved_or_mixed(fields, outputs)):
            entered.is_possible = self._evidence.add(clues_of(fields, outputs), ())


def _unless_on_device(value: Any) -> Any:
    return None if isinstance(value, Tensor) and not value.is_cpu else value
