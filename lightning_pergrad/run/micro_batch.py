"""One batch on its way through the model, and then through the accumulation of its step."""

import weakref
from collections.abc import Collection

from torch import Tensor

from lightning_pergrad.backward.options import Reduction
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containers import Path
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.engine.result import BatchResult
from lightning_pergrad.engine.session import Session
from lightning_pergrad.factors.factor import wide_dtype
from lightning_pergrad.samples.evidence import Examiner
from lightning_pergrad.samples.field_roles import RoleFinder
from lightning_pergrad.samples.inputs import InputDescriber
from lightning_pergrad.statistics.entries import BatchEntry, BatchNotes
from lightning_pergrad.statistics.ledger import Ledger

_RUNNING: "weakref.WeakSet[MicroBatch]" = weakref.WeakSet()


def record_losses(losses: Tensor) -> None:
    """Give each example's loss yourself, where it cannot be read from the graph or another should rank the samples.

    Call it in the training step. It does nothing unless a `PerGradCallback` or a `Monitor` is measuring the batch.

    ```python
    def training_step(self, batch, _):
        masks = self(batch["image"])
        record_losses(dice_of_each_image(masks, batch["mask"]))
        return dice_of_the_batch(masks, batch["mask"])
    ```
    """
    if not isinstance(losses, Tensor) or losses.is_complex():
        raise TypeError(f"losses must be a real tensor with one value for each example, not {losses!r:.80}.")
    for micro_batch in list(_RUNNING):
        micro_batch.record(losses)


class MicroBatch:
    """Holds the `batch` until its passes are over, and from then on only what may be shown of it."""

    def __init__(
        self, session: Session, batch: Batch, notes: BatchNotes, examiner: Examiner, describer: InputDescriber
    ) -> None:
        self._session: Session | None = session
        self._result: BatchResult | None = None
        self._batch, self._notes, self._examiner = batch, notes, examiner
        self._describer, self.is_watched = describer, False
        #: While the roles of the fields are being found, copies of them as they were before the step.
        self._finder: RoleFinder | None = None
        self._fields: dict[Path, Tensor] = {}
        with torch_internals.measuring():
            fields = describer.fields_of(batch)
            self._describe(fields)
            if describer.awaits_roles and batch.size > 1:
                self._fields = {path: tensor.clone() for path, tensor in fields.items()}
        _RUNNING.add(self)

    def _describe(self, fields: dict[Path, Tensor]) -> None:
        notes, roles = self._notes, self._describer.roles
        notes.description = self._describer.describe(self._batch, fields, notes.is_described)
        notes.reads_tokens = self._describer.reads_tokens(fields)
        if roles is not None:
            notes.is_supervised, notes.sees_label = bool(roles.targets), roles.sees_label

    @property
    def is_open(self) -> bool:
        return self._session is not None

    @property
    def is_spent(self) -> bool:
        return self._session is None and not self._result

    def find_roles(self) -> None:
        """Learn from this batch, whose session sees every operator, which fields are inputs and which are targets."""
        assert self._session is not None
        self._finder, self._describer.awaits_roles = RoleFinder(self._batch), False
        self._session.listen(self._finder.follow)

    def watch(self, loss: Tensor, divisor: int | None, divided_as: Reduction) -> None:
        """Measure the backward passes through `loss`. See `BatchNotes` for the rest."""
        assert self._session is not None
        self._session.watch(loss)
        if self._finder is not None:
            self._examiner.context.roles = self._describer.roles = self._finder.roles(loss)
        self._notes.divisor, self._notes.divided_as, self.is_watched = divisor, divided_as, True

    def record(self, losses: Tensor) -> None:
        """Take the user's own losses, if the batch is still on its way."""
        if (session := self._session) is not None and session.is_open:
            if losses.shape != (session.size,) and not losses.numel() == session.size == max(losses.shape, default=1):
                raise ValueError(
                    f"record_losses needs one value for each of the {session.size} examples, not the shape "
                    f"{tuple(losses.shape)}. Compute the loss with reduction='none'."
                )
            self._notes.columns["recorded"] = losses.detach().flatten().to(wide_dtype(losses), copy=True)

    def end(self) -> BatchResult | None:
        """The session has closed."""
        session, self._session = self._session, None
        self._result = None if session is None else session.result()
        if self._result is not None:
            self._keep_excerpt(self._result)
        self._batch, self._finder, self._fields = Batch(0, ()), None, {}
        return self._result

    def forget(self, names: Collection[str]) -> None:
        if self._session is not None:
            self._session.forget(names)
        elif self._result is not None:
            self._result = self._result.without(names)

    def take(self, names: Collection[str], is_all: bool, ledger: Ledger) -> BatchEntry | None:
        """What this batch gives to an optimizer of these parameters, which may be all that it was measured for."""
        result = self._result
        if self._session is not None:
            result = self._session.take(names)
            self._keep_excerpt(result)
        elif is_all or result is None:
            self._result = None
        else:
            others = {name for name in (*result.names, *result.uncovered) if name not in names}
            result, self._result = result.without(others), result.without(names)
        return BatchEntry.of(result, self._notes, ledger) if result else None

    def _keep_excerpt(self, result: BatchResult) -> None:
        with torch_internals.measuring():
            if self._finder is not None:
                self._describe(self._fields)
            if self._notes.is_described:
                self._notes.description |= self._describer.describe_answers(result.losses)
        if result.names:
            self._notes.excerpt = self._examiner.keep(self._batch, result, self._notes.description, self._notes.ids)
