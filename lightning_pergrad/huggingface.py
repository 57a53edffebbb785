"""`PerGradTrainerCallback`, for the `Trainer` of transformers, which importing this module needs."""

import dataclasses
import inspect
import os
from types import FrameType
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.utils.import_utils import is_datasets_available

from lightning_pergrad.api.monitor import Monitor
from lightning_pergrad.backward.options import check_count
from lightning_pergrad.base.containment import Safeguard
from lightning_pergrad.influence.explanation import Explanation
from lightning_pergrad.integration import after_fit, training
from lightning_pergrad.integration.lineage import watch_datasets
from lightning_pergrad.integration.training import Training
from lightning_pergrad.run.settings import Settings
from lightning_pergrad.statistics.measurement import Measurement

__all__ = ["PerGradTrainerCallback"]

#: The methods by which a loop drives a `Monitor`. The others give results.
_DRIVING = ("capture", "watch", "step", "close", "load_state_dict")

if is_datasets_available():  # A Trainer may copy its dataset before there is any callback to see it.
    watch_datasets(Trainer)


class PerGradTrainerCallback(TrainerCallback):
    """What `PerGradCallback` is to Lightning. Once training has begun, it has its results too, such as `noise_scales`.

    ```python
    Trainer(model, args, train_dataset=dataset, callbacks=[PerGradTrainerCallback()]).train()
    ```

    Args:
        log_dir: Where TensorBoard's events and the `pergrad` folder go. By default, with the Trainer's own events if
            it reports to TensorBoard, and otherwise in its `output_dir`.
        log_every_n_steps: By default, the Trainer's `logging_steps`.
        explain: How many of the worst rows of the `eval_dataset` to explain when training ends.
        settings: The other arguments of `PerGradCallback`. Without a `reduction`, that follows what the Trainer does.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        log_every_n_steps: int | None = None,
        explain: int = 0,
        **settings: Any,
    ) -> None:
        names = [field.name for field in dataclasses.fields(Settings)]
        if unknown := [name for name in settings if name not in names]:
            raise TypeError(f"PerGradTrainerCallback has no argument {unknown[0]!r}. It takes {', '.join(names)}.")
        if not isinstance(log_dir, str | os.PathLike | None):
            raise TypeError(f"log_dir must be a folder or a URL, not {type(log_dir).__name__}.")
        if log_every_n_steps is not None:
            check_count("log_every_n_steps", log_every_n_steps, 1)
        defaults = {name: parameter.default for name, parameter in inspect.signature(Monitor).parameters.items()}
        self._settings = Settings.among(defaults | settings)
        self._options: dict[str, Any] = settings | {"log_dir": log_dir, "log_every_n_steps": log_every_n_steps}
        self._training: Training | None = None
        check_count("explain", explain, 0)
        self._explain, self._will_explain = explain, False
        #: With `explain`, what was found when training ended.
        self.explanation: Explanation | None = None

    @property
    def last(self) -> Measurement | None:
        """The latest optimizer step that was measured, with the examples of all its micro-batches and ranks."""
        return None if self._training is None else self._training.last

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _DRIVING or not hasattr(Monitor, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if self._training is None:
            raise AttributeError(f"{name} has no results to give, as no training has been measured.")
        return getattr(self._training, name)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings, and takes no part in a running training."""
        return vars(self) | {"_training": None, "explanation": None}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None:  # An exception may have ended that one where it could not be seen.
            self._training.stop(alone=True)
        self._training, safeguard = None, Safeguard(self._settings.strict)
        self.explanation, self._will_explain = None, False
        trainer, checkpoint = _caller(inspect.currentframe())
        if (obstacle := training.obstacle(trainer)) is not None:
            if state.is_world_process_zero or safeguard.strict:
                safeguard.decline(obstacle)
            return
        ours = [
            each._settings for each in trainer.callback_handler.callbacks if isinstance(each, PerGradTrainerCallback)
        ]
        names = [each.name_among_others for each in ours]
        if len(set(names)) < len(names):
            raise ValueError("Each PerGradTrainerCallback of a Trainer needs a name= of its own.")
        name = self._settings.name_among_others if len(ours) > 1 else self._settings.name
        options: dict[str, Any] = {**self._options, "name": name}
        with safeguard("follow the Trainer"):
            self._training = Training(trainer, self, **options)
            self._training.start(kwargs["train_dataloader"], checkpoint)
        if self._explain:
            why = after_fit.why_not_under_transformers(trainer)
            self._will_explain = after_fit.is_possible(why, safeguard, state.is_world_process_zero)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None and self._will_explain:
            self.explanation = self._training.explain(self._explain)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None:
            self._training.begin_epoch()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None and args.logging_strategy == "epoch":
            self._training.report()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None:
            self._training.reporters.add_to_history()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is not None and args.should_save and not args.save_only_model:
            self._training.save()


def _caller(frame: FrameType | None) -> tuple[Any, str | None]:
    """The Trainer and the checkpoint that it resumes from. It tells a callback of neither."""
    trainer = None
    while frame is not None:
        if isinstance(owner := frame.f_locals.get("self"), Trainer):
            trainer = trainer or owner
            if owner is trainer and "resume_from_checkpoint" in frame.f_locals:
                return trainer, frame.f_locals["resume_from_checkpoint"]
        frame = frame.f_back
    return trainer, None
