"""`pergrad explain`: a Trainer sets everything up as for a fit, and is stopped before its first step."""

import contextlib
import warnings
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from lightning_pergrad.integration.after_fit import ExplainRequest, explain_lightning, why_not_under_lightning
from lightning_pergrad.output import explanations, formats
from lightning_pergrad.output.formats import Location
from lightning_pergrad.output.loggers import class_names
from lightning_pergrad.results import folder_for
from lightning_pergrad.run.settings import Settings


class CannotExplain(Exception):
    """Its message says what to do."""


class _Finished(Exception):
    """Leaves the fit without the hooks of its end, which might save the model over a later one."""


class _Explainer(Callback):
    def __init__(self, path: str, log_dir: str | None, count: int, settings: Settings) -> None:
        self._path, self._log_dir, self._count, self._settings = path, log_dir, count, settings
        self._checkpoint: dict[str, Any] = {}
        self._folder: Location | None = None

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        try:
            self._checkpoint = trainer.strategy.checkpoint_io.load_checkpoint(self._path)
        except Exception as error:
            raise CannotExplain(f"{self._path} could not be read as a checkpoint. {error}") from None
        if not isinstance(self._checkpoint, dict) or "state_dict" not in self._checkpoint:
            raise CannotExplain(f"{self._path} is not a checkpoint that a Trainer has saved.")
        self._checkpoint.pop("optimizer_states", None)
        if (state := self._checkpoint.get(type(trainer.datamodule).__qualname__)) is not None:
            trainer.datamodule.load_state_dict(state)
        if trainer.is_global_zero:
            self._folder = self._run_folder()

    def _run_folder(self) -> Location:
        """That of the run which saved the checkpoint, or else a new one beside the checkpoint."""
        if self._log_dir is not None:
            return folder_for(self._log_dir, self._settings.name)
        beside, _ = formats.split(formats.locate(formats.absolute(formats.locate(self._path))))
        above, name = formats.split(beside)
        for key, state in self._checkpoint.get("callbacks", {}).items():
            if key.startswith("PerGradCallback") and "run" in state:
                # A checkpoint may be a stranger's, and is no reason to connect to a store.
                recorded = state["previews_folder"] or "://"
                places = [above, beside] if "://" in recorded else [above, beside, formats.split(recorded)[0]]
                for folder in filter(None, (explanations.folder_of(state["run"], place) for place in places)):
                    if formats.split(folder)[1].partition("-")[0] == formats.label(self._settings.name):
                        return folder
        folder = formats.locate(above if name == "checkpoints" else beside, formats.label(self._settings.name))
        if formats.OWNER in formats.entries(folder):
            raise CannotExplain(f"{folder} may be another run's. Say where the results are to go, with --log_dir.")
        return folder

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.on_load_checkpoint(self._checkpoint)
        try:
            pl_module.load_state_dict(self._checkpoint.pop("state_dict"), strict=pl_module.strict_loading)
        except RuntimeError as error:
            raise CannotExplain(f"{self._path} does not fit the config's model. {error}") from None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if (why := why_not_under_lightning(trainer)) is not None:
            raise CannotExplain(f"nothing can be explained: {why}")
        say = print if trainer.is_global_zero else lambda _: None
        request = ExplainRequest(self._count, self._settings, lambda: self._folder, say)
        try:
            explain_lightning(trainer, self._checkpoint.get("global_step", 0), request)
        except ValueError as error:
            raise CannotExplain(error) from None
        raise _Finished


def explain_checkpoint(
    trainer: Any,
    module: LightningModule,
    data: LightningDataModule | None,
    path: str,
    log_dir: str | None,
    count: int,
    settings: Settings,
) -> None:
    """Explain the `count` worst validation samples. The Trainer's own callbacks take no part."""
    names = {*class_names(trainer.strategy), *class_names(trainer.strategy.launcher)}
    if names & {"_MultiProcessingLauncher", "FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy"}:
        raise CannotExplain("explain needs a whole model in each process. Add --trainer.strategy=auto.")
    bar = trainer.progress_bar_callback
    trainer.callbacks = [_Explainer(path, log_dir, count, settings), *filter(None, [bar])]
    if bar is not None:
        bar.disable()
    with contextlib.suppress(_Finished), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning.pytorch")  # They are about training.
        trainer.fit(module, datamodule=data)
        raise CannotExplain("the training loader gave no batch.")
