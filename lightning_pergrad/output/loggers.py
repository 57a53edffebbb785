"""The loggers of Lightning and Fabric. Classes go by name, as Lightning is installed under two."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_pergrad.base.library_internals import is_stock_board
from lightning_pergrad.output import events, formats, sample_frames


def class_names(value: Any) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]


class Loggers:
    """All the loggers of a run. Only rank 0 may call the methods, as a logger has its version only there."""

    def __init__(self, loggers: Any) -> None:
        self.all = list(loggers) if isinstance(loggers, Sequence) and not isinstance(loggers, str) else [loggers]
        for logger in self.all:
            if not callable(getattr(logger, "log_metrics", None)):
                raise TypeError(f"loggers must be Fabric's or Lightning's, such as fabric.loggers, not {logger!r}.")
        boards = (each for each in self.all if {"TensorBoardLogger", "TrainerBoard"}.intersection(class_names(each)))
        self._board: Any = next(boards, None)

    def run_folder(self, root: str | os.PathLike[str]) -> formats.Location:
        """The folder of this run alone: the one in which Lightning would put `checkpoints`, or TensorBoard's.

        Args:
            root: Takes the place of the `save_dir` of a logger that has none.
        """
        if not self.all:
            return formats.locate(root)
        logger = self._board or self.all[0]
        if own := getattr(logger, "log_dir", None):
            return formats.locate(own)
        getattr(logger, "experiment", None)  # This starts the run, which gives it its version.
        name, version = getattr(logger, "name", None), getattr(logger, "version", None)
        parts = name, f"version_{version}" if isinstance(version, int) else version
        return formats.locate(getattr(logger, "save_dir", None) or root, *(str(part) for part in parts if part))

    def board_in(self, log_dir: formats.Location) -> Any:
        """The logger that writes TensorBoard's events to this folder, if there is one."""
        return self._board if self._board and formats.locate(self._board.log_dir) == log_dir else None

    def save(self) -> None:
        """Write out what the loggers hold back."""
        for logger in self.all:
            if hasattr(logger, "save"):
                logger.save()

    def log_table(self, key: str, table: pd.DataFrame, step: int) -> None:
        """Those that have no place for a table go without."""
        for logger in self.all:
            if "MLFlowLogger" in class_names(logger):
                logger.experiment.log_text(logger.run_id, sample_frames.as_csv(table), f"{key}.csv")
            elif "WandbLogger" in class_names(logger):
                logger.log_table(key, list(table), sample_frames.as_rows(table), step=step)
            elif "TrainerReporters" in class_names(logger):
                logger.send_table(key, table, step)


class Scalars:
    """Sends each logging step to every logger, and to TensorBoard's events in `folder` if that is given."""

    def __init__(self, loggers: Loggers, folder: formats.Location | None) -> None:
        board = None if folder is None else loggers.board_in(folder)
        self._events: events.SharedWriter | events.EventFile | None = None
        if board is not None and isinstance(folder, Path):
            self._events = events.SharedWriter(lambda: board.experiment)
        elif folder is not None:  # A logger's writer appends, which an object store cannot.
            self._events = events.EventFile(folder)
        # A logger that renames or filters scalars has to get them itself.
        self._in_events = board is None or is_stock_board(board)
        self._others = [logger for logger in loggers.all if not (self._in_events and logger is board)]

    def log(self, values: dict[str, float], besides: Sequence[Any], step: int) -> None:
        """The summaries `besides` go only to the events."""
        for logger in self._others:
            logger.log_metrics(dict(values), step)
        if self._events is not None:
            summary = events.scalars(values if self._in_events else {})
            for other in besides:
                summary.MergeFrom(other)
            self._events.add(summary, step)
