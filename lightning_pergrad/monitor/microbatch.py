"""One batch on its way through the model, and then through the accumulation of its step."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.backward.options import Reduction
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.engine.result import BatchResult
from lightning_pergrad.engine.session import Session
from lightning_pergrad.factors.factor import wide_dtype
from lightning_pergrad.monitor.batches import Ids
from lightning_pergrad.monitor.evidence import Examiner
from lightning_pergrad.monitor.losses import RUNNING
from lightning_pergrad.monitor.rank_step import Part
from lightning_pergrad.monitor.roles import RoleFinder
from lightning_pergrad.stats.inputs import Inputs
from lightning_pergrad.tracking.candidates import Kept


@dataclass(frozen=True)
class BatchContents:
    """What is noted of a batch before the step gets at it."""

    ids: Ids
    inputs: Inputs
    #: With `save_batches`, a copy of the batch.
    copy: Any


class MicroBatch:
    """Holds the `batch` until the next one begins, and from then on only what may be shown of it."""

    def __init__(self, session: Session, batch: Batch, contents: BatchContents, examiner: Examiner) -> None:
        self._session: Session | None = session
        self._result: BatchResult | None = None
        self._batch, self._contents, self._examiner = batch, contents, examiner
        self._kept: Kept | None = None
        self._finder: RoleFinder | None = None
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

    def find_roles(self) -> None:
        """The session has opened. If it is the first to see every operator, learn the inputs and the targets."""
        if self._session is not None and not self._examiner.has_followed and self._session.sees_every_operator:
            self._examiner.has_followed, self._finder = True, RoleFinder(self._batch)
            self._session.listen(self._finder.follow)

    def watch(self, loss: Tensor, factor: Tensor | float, reduction: Reduction | None) -> None:
        """Measure the backward passes through `loss`, which has been multiplied by `factor`."""
        assert self._session is not None
        self._session.watch(loss)
        if self._finder is not None:
            self._examiner.context.roles = self._finder.roles(loss)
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
        if self._kept is None and self._result and self._result.names:
            self._kept, self._batch = self._keep(self._result), Batch(0, ())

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
        contents, roles = self._contents, self._examiner.context.roles
        kept = (self._kept or self._keep(result)) if result.names else None
        if self._recorded is not None or result.losses.has_positions:
            result = dataclasses.replace(result, losses=result.losses.for_statistics(self._recorded))
        ids, supervised = contents.ids if result.read_batch else None, roles is not None and bool(roles.targets)
        return Part(
            result, self._factor, self._loss, ids, contents.inputs, kept, contents.copy, self._reduction, supervised
        )

    def _keep(self, result: BatchResult) -> Kept:
        return self._examiner.candidates.keep(
            self._batch, result.losses.positions, lambda: self._priorities(result), self._asked
        )

    def _asked(self) -> list[int]:
        ids, wanted = self._contents.ids, self._examiner.wanted
        if not wanted or ids is None or (isinstance(ids, Tensor) and not ids.is_cpu):
            return []
        return [
            position for position, key in enumerate(ids.tolist() if isinstance(ids, Tensor) else ids) if key in wanted
        ]

    def _priorities(self, result: BatchResult) -> Tensor:
        """By gradient, by loss and by how odd the input is. Inputs that are not finite lead the first."""
        scale = self._factor if result.loss_scale is None else result.loss_scale * self._factor
        ranks = [result.sq_norms.sum(0).mul_((result.size / scale) ** 2).nan_to_num_(1e37, 1e37)]
        losses, inputs, scores = result.losses, self._contents.inputs, self._recorded
        if scores is None and losses.terms is not None and losses.weights is not None:
            scores = (losses.terms / losses.weights).nan_to_num_(0)
        ranks += [] if scores is None else [scores.to(ranks[0])]
        if inputs.level is not None and inputs.roughness is not None:
            both = torch.stack([inputs.level, inputs.roughness]).to(ranks[0])
            ranks[0].masked_fill_(both[0].isinf(), torch.inf)
            spread, mean = torch.std_mean(both, 1, correction=0, keepdim=True)
            ranks.append(both.sub_(mean).div_(spread).nan_to_num_(0).abs_().amax(0))
        return torch.stack(ranks, 1)
