"""The `report_to` of a transformers `Trainer`, as one logger."""

import copy
from typing import Any

import pandas as pd

from lightning_pergrad.base.library_internals import add_summary
from lightning_pergrad.output import events
from lightning_pergrad.output.loggers import class_names
from lightning_pergrad.output.sample_frames import as_csv, as_rows

_HOME = "transformers.integrations."


class TrainerBoard:
    """Stands for a `TensorBoardLogger` around the Trainer's own writer."""

    def __init__(self, writer: Any) -> None:
        self.experiment, self.log_dir = writer, writer.get_logdir()

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        add_summary(self.experiment, events.scalars(metrics), step)

    def save(self) -> None:
        self.experiment.flush()


class TrainerReporters:
    """`Trainer.log` would also print every scalar, so the reporters are called one by one."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._latest: dict[int, dict[str, float]] = {}

    def _named(self, name: str) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if name in class_names(each)]

    def writer(self) -> Any:
        """The Trainer's own for TensorBoard, if it has one."""
        return next((each.tb_writer for each in self._named("TensorBoardCallback")), None)

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        """TensorBoard gets them through the `writer`, under the same tags as with Lightning."""
        trainer, state, boards = self._trainer, copy.copy(self._trainer.state), self._named("TensorBoardCallback")
        state.global_step = step
        self._latest = {step: {tag: value for tag, value in metrics.items() if "/per_layer/" not in tag}}
        for each in trainer.callback_handler.callbacks:
            if each not in boards and any(kind.__module__.startswith(_HOME) for kind in type(each).__mro__):
                each.on_log(trainer.args, state, trainer.control, logs=dict(metrics), model=trainer.model)

    def add_to_history(self) -> None:
        """To the Trainer's entry for the step. Scripts expect no other entries in `log_history`."""
        for entry in self._trainer.state.log_history[-1:]:
            entry.update(self._latest.pop(entry.get("step"), {}))

    def send_table(self, key: str, table: pd.DataFrame, step: int) -> None:
        if self._named("WandbCallback"):
            import wandb

            if wandb.run is not None:
                wandb.run.log({key: wandb.Table(list(table), as_rows(table)), "train/global_step": step})
        if self._named("MLflowCallback"):
            import mlflow

            if mlflow.active_run() is not None:
                mlflow.log_text(as_csv(table), f"{key}.csv")
