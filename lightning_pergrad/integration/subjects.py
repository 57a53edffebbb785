"""The three things that `explain` takes, each as a model, a way to bring it a batch, and a loss."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_pergrad.api.verify import loss_arguments
from lightning_pergrad.base.containers import is_graph, map_batch, nodes_in
from lightning_pergrad.base.library_internals import prepared_inputs, trainer_of, unwrapped
from lightning_pergrad.batch.description import BatchFormat
from lightning_pergrad.factors.devices import HALF
from lightning_pergrad.integration import libraries
from lightning_pergrad.integration.lineage import given_to
from lightning_pergrad.integration.row_names import RowNames
from lightning_pergrad.output.loggers import class_names
from lightning_pergrad.samples.conversations import Exchange

LossFunction = Callable[..., Tensor]
_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_BATCH_SIZE = 32


class Subject:
    """Any model, with a function that gives its loss."""

    #: Whether `prepared` runs code of the user's, which might move the examples about.
    has_hooks = False

    def __init__(self, model: nn.Module, loss: LossFunction | None) -> None:
        self.model, self._loss = unwrapped(model), loss
        if (first := next(self.model.parameters(), None)) is None:
            raise ValueError("The model has no parameters.")
        self.device, self._dtypes = first.device, {tensor.dtype for tensor in self.model.parameters()}
        #: Where a tokenizer and the classes' names may be found.
        self.holders: list[Any] = [self.model]
        # The caller's autocast is for the model, and not for the algebra on its gradients.
        kind = self.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def loader(self, data: Any, is_training: bool) -> Any:
        return DataLoader(data, _BATCH_SIZE) if isinstance(data, Dataset) else data

    def implied_settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What is known of its batches, beside the `given` settings."""
        return {}

    def row_names(self, loader: Any, format: BatchFormat) -> RowNames | None:
        """What names the loader's samples, if their indices would not be the user's."""
        return None

    def exchange_reader(self) -> Callable[[Any], Exchange | None] | None:
        """See `PreviewContext`. The results keep this function, so it must not hold the model."""
        return None

    def prepared(self, batch: Any) -> Any:
        def move(value: Any) -> Any:
            return value.to(self.device) if isinstance(value, Tensor) else value

        if hasattr(batch, "to") and (is_graph(batch) or isinstance(batch, Mapping)):
            return self._cast(batch.to(self.device))
        return self._cast(map_batch(move, batch))

    def _cast(self, batch: Any) -> Any:
        """For a model that is all in half precision."""
        (dtype, *others), nodes = self._dtypes, (node for _, node in nodes_in(batch))
        if others or dtype not in HALF or not any(map(_is_single, nodes)):
            return batch
        return map_batch(lambda value: value.to(dtype) if _is_single(value) else value, batch)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around each forward pass."""
        with torch.autocast(*self._autocast) if self._autocast[2] else contextlib.nullcontext():
            yield

    def loss(self, batch: Any) -> Tensor:
        with self.stepping():
            output = (
                self._step(batch) if self._loss is None else self._loss(*loss_arguments(self._loss, self.model, batch))
            )
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if not isinstance(loss, Tensor) or not loss.requires_grad:
                raise ValueError(f"The step must give a loss that has a gradient, and gave {loss!r:.80}")
            return loss.mean() if loss.ndim else loss

    def _step(self, batch: Any) -> Any:
        raise NotImplementedError


class _LightningSubject(Subject):
    """With the precision and the data module of the Trainer that the module has been given to, if any."""

    model: Any

    def __init__(self, module: Any, loss: LossFunction | None) -> None:
        super().__init__(module, loss)
        if loss is None and not self.model.automatic_optimization:
            raise ValueError("Under manual optimization, training_step would step the optimizers. Pass loss=.")
        trainer = self._trainer = trainer_of(self.model)
        self._precision = None if trainer is None else trainer.precision_plugin
        data = getattr(trainer, "datamodule", None)
        self.holders.append(data)
        self._hooks = [getattr(data if _overrides(data, name) else self.model, name) for name in _BATCH_HOOKS]
        self.has_hooks = any(_overrides(holder, name) for holder in (data, self.model) for name in _BATCH_HOOKS)

    def prepared(self, batch: Any) -> Any:
        before, transfer, after = self._hooks
        batch = self._cast(batch) if self._precision is None else self._precision.convert_input(batch)
        with contextlib.ExitStack() as undo:
            if self._trainer is not None:  # A hook augments only while the Trainer is training.
                undo.callback(setattr, self._trainer.state, "stage", self._trainer.state.stage)
                self._trainer.validating = True
            return after(transfer(before(batch, 0), self.device, 0), 0)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """`left_alone` gives the module back its own `log`."""
        vars(self.model).update(log=_log_nothing, log_dict=_log_nothing)
        with (
            super().stepping(),
            contextlib.nullcontext() if self._precision is None else self._precision.forward_context(),
        ):
            yield

    def _step(self, batch: Any) -> Any:
        takes_index = len(inspect.signature(self.model.training_step).parameters) > 1
        return self.model.training_step(batch, 0) if takes_index else self.model.training_step(batch)


class _TrainerSubject(Subject):
    """A Trainer of transformers."""

    def __init__(self, trainer: Any, loss: LossFunction | None) -> None:
        super().__init__(trainer.model, loss)
        self._trainer = trainer
        self.holders.append(trainer)

    def loader(self, data: Any, is_training: bool) -> Any:
        trainer = self._trainer
        if is_training and (data is None or data is trainer.train_dataset or data is given_to(trainer)):
            return trainer.get_train_dataloader()
        is_rows = isinstance(data, list) and bool(data) and isinstance(data[0], Mapping) and not is_training
        is_dataset = isinstance(data, Dataset) or type(data).__module__.startswith("datasets.")
        return trainer.get_test_dataloader(libraries.tokenized(trainer, data)) if is_dataset or is_rows else data

    def implied_settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return libraries.implied_settings(self._trainer, given)

    def row_names(self, loader: Any, format: BatchFormat) -> RowNames | None:
        return RowNames(self._trainer, loader, format)

    def exchange_reader(self) -> Callable[[Any], Exchange | None] | None:
        return libraries.exchange_reader(self._trainer)

    def prepared(self, batch: Any) -> Any:
        return prepared_inputs(self._trainer, batch)

    def _step(self, batch: Any) -> Any:
        with self._trainer.compute_loss_context_manager():
            return self._trainer.compute_loss(self.model, dict(batch))


def subject_of(module: Any, loss: LossFunction | None) -> Subject:
    """Classes go by name, as Lightning is installed under two and transformers perhaps not at all."""
    if not (loss is None or callable(loss)):
        raise TypeError(f"loss must be a function of the model and a batch, not {loss!r:.80}.")
    if hasattr(module, "compute_loss") and "Trainer" in class_names(module):
        return _TrainerSubject(module, loss)
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a model or a transformers Trainer, not {type(module).__name__}.")
    if "LightningModule" in class_names(unwrapped(module)):
        return _LightningSubject(module, loss)
    if loss is None:
        raise TypeError(
            f"{type(module).__name__} has no training_step. Pass its loss, as in "
            "loss=lambda model, x, y: F.cross_entropy(model(x), y)."
        )
    return Subject(module, loss)


def _overrides(holder: Any, name: str) -> bool:
    return holder is not None and not getattr(holder, name).__module__.startswith(("lightning.", "pytorch_lightning."))


def _is_single(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def _log_nothing(*_: Any, **__: Any) -> None:
    pass
