"""`PerGradCallback`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from lightning_pergrad.backward.options import Reduction, check_count
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import IDENTIFY, MEASURE, Safeguard
from lightning_pergrad.base.shadows import Shadow
from lightning_pergrad.batch.description import Examples
from lightning_pergrad.influence.explanation import Explanation
from lightning_pergrad.integration import after_fit, trainers
from lightning_pergrad.integration.driver import Driver
from lightning_pergrad.integration.identity import SampleIdTracker
from lightning_pergrad.output.reporter import Destinations
from lightning_pergrad.run.queries import Queries
from lightning_pergrad.run.run import Run
from lightning_pergrad.run.settings import (
    BatchSize,
    GroupSource,
    OnOutlier,
    Patterns,
    PreviewSource,
    SampleIdSource,
    Settings,
    Skip,
)
from lightning_pergrad.run.state import RunState
from lightning_pergrad.statistics.measurement import Measurement
from lightning_pergrad.statistics.ranks import Ranks

_EitherCallback = Callback
if not TYPE_CHECKING:
    with contextlib.suppress(ImportError):
        import pytorch_lightning

        # The Trainer of each package accepts only its own `Callback`.
        _EitherCallback = type("Callback", (Callback, pytorch_lightning.Callback), {})


class PerGradCallback(_EitherCallback, Queries):
    """Measures each example's gradient norm and the gradients' variance, and reports outliers and the noise scale.

    ```python
    Trainer(callbacks=[PerGradCallback()]).fit(model, loader)
    ```

    Args:
        every_n_steps: Measure one optimizer step in this many. By default every step, or every logging step for a
            compiled model that cannot be measured inside its graphs.
        reduction: Whether the loss is a "mean" or a "sum" over the batch's examples, or a "step_mean": a sum
            that was divided by a count over all the micro-batches of the step. By default it is read from the loss.
        batch_dim: The dimension along which the batch's tensors have their examples.
        batch_size: The number of examples, or a function of the batch that gives it, where its tensors disagree.
        packed: Whether the examples are the documents of packed rows, as `position_ids` or `cu_seqlens` mark them.
        examples: For a batch of any other form, a function of it that gives a dict from tensors to the example of each
            of their rows, such as `lambda batch: {batch["points"]: batch["cloud"]}`.
        include: Measure only the parameters or modules whose names match these patterns, such as "encoder.*".
        exclude: Leave out those that match these.
        sample_id: A key of the batch, or a function of it, that gives an integer or a string for each example. By
            default, samples are indices into the loader's dataset.
        group: Which source, task, language or class each example is of: what `sample_id` takes, or a sequence with an
            entry for each sample. By default the part of a `ConcatDataset` or the loader, and with `False` none.
        preview: Turns one example, shaped like the batch, into text or an image. Previews are kept in the run's
            folder, and with `False` none are made.
        tokenizer: Anything with a `decode` method, which shows tokens as text. By default the collator's.
        class_names: The classes' names, in order. By default the model's `id2label` or the dataset's `classes`.
        on_outlier: Called on rank 0 with each outlier, at the next logging step.
        save_batches: Save up to this many batches that have outliers. Until then, every step waits for the device.
        skip: Leave out the optimizer's step if its gradient is "nonfinite", or also if it has "outliers". Every step
            then waits for the device.
        explain: When the fit ends, find the training samples that taught and hurt this many of the worst validation
            samples. That takes two more passes over the training data.
        fallback: Whether an operation without a rule takes the slow, exact path or is left uncovered.
        strict: Raise errors of the callback's own, which otherwise give one warning while training goes on.
        name: Tells this callback from others: its tags begin with `pergrad_<name>/`, and its folder is called so too.
            Of several callbacks, those without a name are named after their `include` and `exclude`.
    """

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        reduction: Reduction | None = None,
        batch_dim: int = 0,
        batch_size: BatchSize = None,
        packed: bool = False,
        examples: Examples = None,
        include: Patterns = None,
        exclude: Patterns = None,
        sample_id: SampleIdSource = None,
        group: GroupSource = None,
        preview: PreviewSource = None,
        tokenizer: Any = None,
        class_names: Sequence[str] | None = None,
        on_outlier: OnOutlier = None,
        save_batches: int = 0,
        skip: Skip = None,
        explain: int = 0,
        fallback: bool = True,
        strict: bool = False,
        name: str | None = None,
    ) -> None:
        self._settings = Settings.among(locals())
        check_count("explain", explain, 0)
        self._explain = explain
        #: With `explain`, what was found when the fit ended.
        self.explanation: Explanation | None = None
        #: While that is still to be done, where its results will go, and what stands in for the fit's last hook.
        self._to: Destinations | None = None
        self._last_hook: Shadow | None = None
        self._safeguard, self._state = Safeguard(strict), RunState()
        self._name = self._settings.name_among_others
        #: Whether a state was loaded that no fit has used yet.
        self._loaded = False
        self._ids: SampleIdTracker | None = None
        self._driver: Driver | None = None
        self._last: Measurement | None = None
        self._by_optimizer: dict[int, Measurement] = {}

    @property
    def state_key(self) -> str:
        """The Trainer wants these to differ before `setup` can tell whether there are other callbacks."""
        return super().state_key if self._name is None else self._generate_state_key(name=self._name)

    @property
    def last(self) -> Measurement | None:
        """The latest optimizer step that was measured, with the examples of all its micro-batches and ranks."""
        return self._last if self._driver is None else self._driver.run.steps.last

    @property
    def by_optimizer(self) -> dict[int, Measurement]:
        """The latest measured step of each of the Trainer's optimizers."""
        return dict(self._by_optimizer if self._driver is None else self._driver.run.steps.by_optimizer)

    def _current_state(self) -> RunState:
        return self._state if self._driver is None else self._driver.run.settled()

    def state_dict(self) -> dict[str, Any]:
        with self._safeguard("save its statistics"):
            return self._state.state() if self._driver is None else self._driver.run.checkpoint()
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._safeguard("continue the checkpoint's statistics"):
            self._state, self._loaded = RunState.restore(state_dict), self._driver is None
            if self._driver is not None:
                self._driver.run.restore(self._state)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings and the statistics, and takes no part in a running fit."""
        idle = {"_ids": None, "_driver": None, "_safeguard": Safeguard(self._settings.strict)}
        idle |= {"explanation": None, "_to": None, "_last_hook": None}
        return vars(self) | idle | {"_last": self.last, "_by_optimizer": self.by_optimizer}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        several = sum(isinstance(other, PerGradCallback) for other in trainer.callbacks) > 1  # type: ignore[attr-defined]
        self._name = self._settings.name_among_others if several else self._settings.name
        if stage != "fit":
            return
        self._stop(alone=True)
        self.explanation, self._to = None, None
        self._safeguard = Safeguard(self._settings.strict)
        if trainer.global_step == 0 and not self._loaded:  # A checkpoint's state, if any, is loaded after this.
            self._state, self._last, self._by_optimizer = RunState(), None, {}

        def is_due() -> bool:
            # The Tuner trains with the callbacks set aside.
            return self._driver is not None and self in trainer.callbacks and self._driver.is_due()  # type: ignore[attr-defined]

        if trainers.lack(trainer) is None:
            with self._safeguard(IDENTIFY):
                self._ids = SampleIdTracker(trainer, self, self._settings.format, self._safeguard, is_due)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._loaded = False
        if (obstacle := trainers.obstacle(trainer)) is not None:
            self._stop(alone=True)
            if trainer.is_global_zero or self._settings.strict:
                self._safeguard.decline(obstacle)
        elif trainer.optimizers and next(pl_module.parameters(), None) is not None:
            to, ranks = (
                trainers.destinations(trainer, self._safeguard, self._name),
                Ranks(alone=trainer.world_size == 1),
            )
            model, automatic = trainer.strategy.model or pl_module, pl_module.automatic_optimization
            logging = trainer.log_every_n_steps  # type: ignore[attr-defined]
            run = Run(model, self._settings, self._state, to, ranks, self._safeguard, automatic, logging)
            self._driver = Driver(trainer, run, self._ids, to)
            self._to = to if self._explain else None

    @torch_internals.not_compiled
    def _drive(self, method: Callable[..., None], *arguments: Any) -> None:
        if self._driver is not None:
            with self._driver.run.together():
                method(self._driver, *arguments)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drive(Driver.start)
        if self._to is not None:
            with self._safeguard(after_fit.EXPLAIN):
                why = after_fit.why_not_under_lightning(trainer)
                if not after_fit.is_possible(why, self._safeguard, trainer.is_global_zero):
                    self._to = None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drive(Driver.start_epoch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._drive(Driver.start_batch, batch)

    def on_before_zero_grad(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._drive(Driver.before_zero_grad)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drive(Driver.after_backward)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._drive(Driver.before_optimizer_step, optimizer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._drive(Driver.end_batch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drive(Driver.refresh)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drive(Driver.refresh)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop(alone=False)
        if self._to is not None:
            # Only the strategy's hook comes after the last checkpoint, and after averaged weights have been put in.
            explain = functools.partial(self._explain_worst, trainer, self._to)
            report = functools.partial(self._safeguard.report, after_fit.EXPLAIN)
            self._last_hook = Shadow(trainer.strategy, "on_train_end", explain, report)

    def _explain_worst(self, trainer: Trainer, to: Destinations, hook: Callable[[], None]) -> None:
        hook()
        request = after_fit.ExplainRequest.of_run(
            self._explain, self._settings, self._state.run, to, trainer.is_global_zero
        )
        self.explanation = after_fit.explain_lightning(trainer, trainer.global_step, request)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._stop(alone=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            self._stop(alone=True)
        except Exception as error:  # It must not take the place of the one that is on its way up.
            self._safeguard.warn(f"the last steps could not be reported. {type(error).__name__}: {error}")

    def _stop(self, alone: bool) -> None:
        if self._last_hook is not None:
            self._last_hook.remove()
            self._last_hook = self._to = None
        identity, driver, self._ids = self._ids, self._driver, None
        try:
            if driver is not None:
                with self._safeguard(MEASURE):
                    self._last, self._by_optimizer = self.last, self.by_optimizer
                self._driver = None
                with driver.run.together():
                    driver.close(alone)
        finally:
            if identity is not None:
                with self._safeguard(IDENTIFY):
                    identity.close()
