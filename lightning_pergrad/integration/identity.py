"""Following samples from a Trainer's loaders, through its batch hooks, to the examples that training sees."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning_pergrad.base.containers import Path, snapshot
from lightning_pergrad.base.containment import IDENTIFY, Safeguard
from lightning_pergrad.base.library_internals import combined_loader
from lightning_pergrad.base.shadows import Shadow
from lightning_pergrad.batch.description import BatchFormat
from lightning_pergrad.batch.origin import Origin
from lightning_pergrad.compiled.client import GraphHistory
from lightning_pergrad.integration.batch_hooks import HookedBatch
from lightning_pergrad.integration.loaders import RUNNING, Tapped, tap, why_untapped
from lightning_pergrad.samples.evidence import Reader

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_KNOWN_CODE = ("lightning.", "pytorch_lightning.", "lightning_pergrad.integration.")
_AS_ONE = "with examples= or after a hook, the batches of the loaders cannot be told apart"


class SampleIdTracker:
    """No callback hook runs between the making of a loader and its first batches, or before the batch hooks.

    So two methods are shadowed on the Trainer's own objects for the length of the fit: the strategy's
    `process_dataloader` and the precision plugin's `convert_input`.
    """

    def __init__(
        self, trainer: Any, callback: object, format: BatchFormat, safeguard: Safeguard, is_due: Callable[[], bool]
    ) -> None:
        self._trainer, self._format, self._safeguard, self._is_due = trainer, format, safeguard, is_due
        self._callback = callback
        self._graphs = GraphHistory()
        self._hooks: tuple[list[Any], bool] = [], False
        self._arrival: Origin | HookedBatch | None = None
        self._shadows = [
            Shadow(trainer.strategy, "process_dataloader", self._process_loader, self._fail),
            Shadow(trainer.precision_plugin, "convert_input", self._convert_batch, self._fail),
        ]

    def wrap_iterators(self, wrap: Callable[[Any], Any]) -> None:
        """From now on, `training_step` gets its `dataloader_iter` through `wrap`."""
        self._shadows.append(Shadow(self._trainer.strategy, "training_step", lambda f, it: f(wrap(it)), self._fail))

    def _process_loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        loader = process(loader.original if isinstance(loader, Tapped) else loader)
        return tap(loader, self._format) if self._trainer.training else loader

    def _fail(self, error: Exception) -> None:
        self.forget()
        self._safeguard.report(IDENTIFY, error)

    def _loaders(self) -> list[Any]:
        combined = combined_loader(self._trainer)
        return [] if combined is None else list(combined.flattened)

    def _convert_batch(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        self.forget()
        if self._trainer.training and batch is not None and self._is_due():
            self._arrival = self.delivered(batch)
            if self._has_hooks():
                self._arrival = HookedBatch(self._arrival, self._format)
                self._arrival.start(batch, self._graphs)
        return convert(batch)

    def delivered(self, batch: Any) -> Origin:
        """The origin of a batch as the loaders gave it."""
        combined = combined_loader(self._trainer)
        tree, loaders = combined.iterables, combined.flattened
        if tree is loaders[0]:
            return self._origin(tree, batch)
        parts = tuple((path, self._origin(loader, own)) for path, loader, own in _paired(tree, batch, loaders))
        if len(loaders) == 1:
            return Origin(parts=parts, named=False, why=_AS_ONE)
        sizes = {getattr(loader, "batch_size", None) for loader in loaders} - {None}
        return Origin(why=_AS_ONE, parts=parts, unequal=len(sizes) > 1 or self._format.splits_loaders)

    def _origin(self, loader: Any, batch: Any) -> Origin:
        if isinstance(loader, Tapped) and (delivery := loader.delivery_of(batch)) is not None:
            return delivery.origin(self._format)
        return Origin(why=RUNNING if isinstance(loader, Tapped) else why_untapped(loader) or "", host=snapshot(batch))

    def _has_hooks(self) -> bool:
        """Whether any code but Lightning's and ours will get at the batch before the callback does."""
        trainer = self._trainer
        earlier = itertools.takewhile(lambda callback: callback is not self._callback, trainer.callbacks)
        holders = [holder for holder in (trainer.lightning_module, trainer.datamodule) if holder is not None]
        methods = [getattr(holder, name) for holder in holders for name in _BATCH_HOOKS]
        methods += [trainer.strategy.batch_to_device, type(trainer.precision_plugin).convert_input]
        methods += [callback.on_train_batch_start for callback in earlier]
        if methods != self._hooks[0]:
            self._hooks = methods, not all(str(getattr(m, "__module__", "")).startswith(_KNOWN_CODE) for m in methods)
        return self._hooks[1]

    def forget(self) -> None:
        """Stop following a batch that did not reach the training step."""
        arrival, self._arrival = self._arrival, None
        if isinstance(arrival, HookedBatch):
            arrival.close()

    def origin(self, batch: Any) -> Origin | None:
        """That of the batch, now that the hooks are done with it."""
        arrival = self._arrival
        self.forget()
        with self._safeguard(IDENTIFY):
            return arrival.origin(batch) if isinstance(arrival, HookedBatch) else arrival
        return None

    def datasets(self) -> list[Any]:
        """What the ids index, if they come from the loaders."""
        loaders = self._loaders()
        is_indexed = self._format.identifies and all(isinstance(loader, Tapped) for loader in loaders)
        return [loader.original.dataset for loader in loaders] if is_indexed else []

    def only_dataset(self) -> Any:
        """That of the loader, if there is just one."""
        loaders = self._loaders()
        return loaders[0].original.dataset if len(loaders) == 1 and isinstance(loaders[0], Tapped) else None

    def reader(self, sample_id: Any, needs_examples: bool) -> Reader | None:
        """See `Tapped.reader`. Batch hooks would make another example of what is read."""
        loaders = self._loaders()
        if len(loaders) != 1 or not isinstance(loaders[0], Tapped) or self._has_hooks():
            return None
        return loaders[0].reader(self._format, sample_id, needs_examples)

    def close(self) -> None:
        """Give the Trainer back its methods, and the loaders that it was given."""
        self.forget()
        while self._shadows:
            self._shadows.pop().remove()
        loaders = self._loaders()
        is_last = not isinstance(self._trainer.strategy.process_dataloader, Shadow)
        if is_last and any(isinstance(loader, Tapped) for loader in loaders):
            originals = [loader.original if isinstance(loader, Tapped) else loader for loader in loaders]
            combined_loader(self._trainer).flattened = originals


def _paired(tree: Any, batch: Any, loaders: list[Any], path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """With several loaders, a batch is a collection of theirs, shaped like theirs."""
    if any(tree is loader for loader in loaders):
        yield path, tree, batch
        return
    for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from _paired(branch, batch[key], loaders, (*path, key))
