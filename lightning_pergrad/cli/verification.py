"""`pergrad verify`: the oracle for a LightningModule, which has no loss for each example."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from torch import Tensor

from lightning_pergrad.api.verify import Verification, compare
from lightning_pergrad.base.containers import map_batch
from lightning_pergrad.base.containment import Safeguard
from lightning_pergrad.batch.description import describe
from lightning_pergrad.run.batch_reader import BatchReader
from lightning_pergrad.run.settings import Settings

_EXAMPLES = 8


class _Verifier(Callback):
    """Calls `training_step` on the first few examples together, and then on each alone."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.result: Verification | None = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        whole = BatchReader(self.settings, Safeguard(strict=True)).read(batch)
        if not whole.is_stacked:
            raise NotImplementedError(
                "its batch is not of stacked tensors, so it cannot be cut into single examples here. "
                "Call lightning_pergrad.verify with a function that gives each example's loss."
            )
        size, dim = whole.size, whole.dim
        count, takes_index = min(size, _EXAMPLES), len(inspect.signature(pl_module.training_step).parameters) > 1

        def rows(start: int, length: int) -> Any:
            def cut(value: Any) -> Any:
                if isinstance(value, Tensor) and value.shape[dim : dim + 1] == (size,):
                    return value.narrow(dim, start, length).clone()
                return (
                    value[start : start + length] if isinstance(value, list | tuple) and len(value) == size else value
                )

            return map_batch(cut, batch)

        def loss(part: Any) -> Tensor:
            output = pl_module.training_step(part, 0) if takes_index else pl_module.training_step(part)
            if not isinstance(result := output.get("loss") if isinstance(output, Mapping) else output, Tensor):
                raise NotImplementedError("training_step returned no loss for the first batch.")
            return result

        # Dropout would draw other masks for one example than for several, and batch statistics would couple them.
        pl_module.eval()
        first, reduction = rows(0, count), self.settings.reduction
        described = describe(first, count, dim)
        self.result = compare(pl_module, described, reduction, lambda: loss(first), lambda k: loss(rows(k, 1)))


def verify_module(module: LightningModule, data: LightningDataModule | None, settings: Settings) -> Verification:
    """Verify on the first training batch, in eval mode and single precision on the CPU."""
    if not module.automatic_optimization:
        raise NotImplementedError(
            "with manual optimization, training_step has no one loss to verify. "
            "Call lightning_pergrad.verify with a function for each loss."
        )
    verifier = _Verifier(settings)
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=1,
        limit_train_batches=1,
        limit_val_batches=0,
        logger=False,
        callbacks=[verifier],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer.fit(module, datamodule=data)
    if verifier.result is None:
        raise NotImplementedError("the training loader gave no batch.")
    return verifier.result
