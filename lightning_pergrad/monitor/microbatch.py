"""One batch on its way through the model, and then through the accumulation of its step."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.execute.options import Reduction
from lightning_pergrad.execute.result import BatchResult
from lightning_pergrad.execute.session import Session
from lightning_pergrad.factors.base import wide_dtype
from lightning_pergrad.monitor.batches import Ids
from lightning_pergrad.monitor.losses import RUNNING
from lightning_pergrad.monitor.rank_step import Part
from lightning_pergrad.stats.inputs import Inputs
from lightning_pergrad.tracking.candidates import OFFERED, Excerpt


@dataclass(frozen=True)
class BatchContents:
    """What is noted of a batch before the step gets at it."""

    ids: Ids
    inputs: Inputs
    #: The samples whose previews are wanted.
    requested: Excerpt | None
    #: With `save_batches`, a copy of the batch.
    copy: Any


class MicroBatch:
    """Holds the `batch` until the next one begins, and from then on only its most extreme examples."""

    def __init__(self, session: Session, batch: Any, dim: int, contents: BatchContents) -> None:
        self._session: Session | None = session
        self._result: BatchResult | None = None
        self._batch, self._dim, self._contents = batch, dim, contents
        self._excerpt: Excerpt | None = None
        self._loss: Tensor | None = None
        self._factor: Tensor | float = 1.0
        self._reduction: Reduction | None = None
        self._recorded: Tensor | None = None
        RUNNING.add(self)

    @property
    def is_open(self) -> bool:
        return self._session is not None

    @property
    def is_spent(self) -> bool:
        return self._session is None and not self._result

    @property
    def is_watched(self) -> bool:
        return self._loss is not None

    def watch(self, loss: Tensor, factor: Tensor | float, reduction: Reduction | None) -> None:
        """Measure the backward passes through `loss`, which has been multiplied by `factor`."""
        assert self._session is not None
        self._session.watch(loss)
        self._loss, self._factor, self._reduction = loss.data, factor, reduction

    def record(self, losses: Tensor) -> None:
        """Take the user's own losses, if the batch is still on its way."""
        if (session := self._session) is not None and session.is_open:
            if losses.shape != (session.size,) and not losses.numel() == session.size == max(losses.shape, default=1):
                raise ValueError(
                    f"record_losses needs one value for each of the {session.size} examples, not the shape "
                    f"{tuple(losses.shape)}. Compute the loss with reduction='none'."
                )
            self._recorded = losses.detach().flatten().to(wide_dtype(losses), copy=True)

    def end(self) -> BatchResult | None:
        """The session has closed."""
        session, self._session = self._session, None
        self._result = None if session is None else session.result()
        return self._result

    def shrink(self) -> None:
        if self._excerpt is None and self._result and self._result.names:
            self._excerpt, self._batch = self._cut(self._priorities(self._result)), None

    def forget(self, names: Collection[str]) -> None:
        if self._session is not None:
            self._session.forget(names)
        elif self._result is not None:
            self._result = self._result.without(names)

    def take(self, names: Collection[str]) -> Part | None:
        """What this batch gives to an optimizer of these parameters."""
        if self._session is not None:
            result = self._session.take(names)
        elif (whole := self._result) is not None:
            others = {name for name in (*whole.names, *whole.uncovered) if name not in names}
            result, self._result = (whole.without(others), whole.without(names)) if others else (whole, None)
        else:
            return None
        if not result:
            return None
        if self._recorded is not None:
            result = dataclasses.replace(result, losses=dataclasses.replace(result.losses, recorded=self._recorded))
        contents, excerpts = self._contents, []
        if result.names:
            priorities = self._priorities(result)
            excerpts = [(self._excerpt or self._cut(priorities), priorities)]
        ids = contents.ids if result.read_batch else None
        requested = [] if contents.requested is None else [(contents.requested, None)]
        shown = (*excerpts, *requested)
        return Part(result, self._factor, self._loss, ids, contents.inputs, shown, contents.copy, self._reduction)

    def _priorities(self, result: BatchResult) -> Tensor:
        """Inputs that are not finite come first, then gradients that are not, then the largest."""
        scale = self._factor if result.loss_scale is None else result.loss_scale * self._factor
        ranks = result.sq_norms.sum(0).mul_((result.size / scale) ** 2).nan_to_num_(1e37, 1e37)
        level = self._contents.inputs.level
        return ranks if level is None else ranks.masked_fill_(level.isinf().to(ranks.device), torch.inf)

    def _cut(self, priorities: Tensor) -> Excerpt:
        size = priorities.shape[0]
        return Excerpt.of(self._batch, priorities.topk(min(OFFERED, size)).indices, size, self._dim)
