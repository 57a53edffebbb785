"""Writing through the loggers of Lightning and Fabric. Classes go by name, as Lightning is installed under two."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_pergrad.reporting import formats

Table = Mapping[str, Sequence[Any]]


def class_names(value: Any) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]


class Events:
    """Stands for a `TensorBoardLogger` where there is none. Without a `writer`, it opens one when it must."""

    def __init__(self, log_dir: str | os.PathLike[str], writer: Any = None) -> None:
        self.log_dir, self._writer = os.fspath(log_dir), writer

    @property
    def experiment(self) -> Any:
        if self._writer is None:
            from torch.utils.tensorboard.writer import SummaryWriter  # Slow to import, and needed on rank 0 alone.

            self._writer = SummaryWriter(self.log_dir)
        return self._writer

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        for tag, value in metrics.items():
            self.experiment.add_scalar(tag, value, step)

    def save(self) -> None:
        if self._writer is not None:
            self._writer.close()


class Loggers:
    """All the loggers of a run. Only rank 0 may call the methods, as a logger has its version only there."""

    def __init__(self, loggers: Any) -> None:
        self.all = list(loggers) if isinstance(loggers, Sequence) and not isinstance(loggers, str) else [loggers]
        for logger in self.all:
            if not callable(getattr(logger, "log_metrics", None)):
                raise TypeError(f"loggers must be Fabric's or Lightning's, such as fabric.loggers, not {logger!r}.")
        boards = (each for each in self.all if isinstance(each, Events) or "TensorBoardLogger" in class_names(each))
        self.board = next(boards, None)

    def board_in(self, log_dir: str | os.PathLike[str]) -> Any:
        """The logger of TensorBoard's events in this folder, which is added if there is none."""
        if self.board is None or formats.locate(self.board.log_dir) != formats.locate(log_dir):
            self.board = Events(log_dir)
            self.all.append(self.board)
        return self.board

    def save(self) -> None:
        """Write out what the loggers hold back."""
        for logger in self.all:
            getattr(logger, "save", lambda: None)()

    def run_folder(self, root: str | os.PathLike[str]) -> formats.Location:
        """The folder of this run alone: the one in which Lightning would put `checkpoints`, or TensorBoard's.

        Args:
            root: Takes the place of the `save_dir` of a logger that has none.
        """
        if not self.all:
            return formats.locate(root)
        logger = self.all[0] if self.board is None else self.board
        if own := getattr(logger, "log_dir", None):
            return formats.locate(own)
        getattr(logger, "experiment", None)  # This starts the run, which gives it its version.
        name, version = getattr(logger, "name", None), getattr(logger, "version", None)
        parts = name, f"version_{version}" if isinstance(version, int) else version
        return formats.locate(getattr(logger, "save_dir", None) or root, *(str(part) for part in parts if part))

    def log(self, scalars: dict[str, float], step: int) -> None:
        for logger in self.all:
            logger.log_metrics(dict(scalars), step)

    def log_table(self, key: str, table: Table, step: int) -> None:
        """Those that have no place for a table go without."""
        for logger in self.all:
            if "MLFlowLogger" in class_names(logger):
                logger.experiment.log_text(logger.run_id, as_csv(table), f"{key}.csv")
            elif "WandbLogger" in class_names(logger):
                logger.log_table(key, list(table), as_rows(table), step=step)
            elif "TrainerReporters" in class_names(logger):
                logger.send_table(key, table, step)


def as_rows(table: Table) -> list[list[Any]]:
    """A blank cell is `None`, which a typed column allows."""
    return [[None if cell == "" else cell for cell in row] for row in zip(*table.values(), strict=True)]


def as_csv(table: Table) -> str:
    text = io.StringIO(newline="")
    rows = ([formats.to_cell(cell) for cell in row] for row in as_rows(table))
    csv.writer(text).writerows([list(table), *rows])
    return text.getvalue()
