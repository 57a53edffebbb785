"""Following dataset indices from a Trainer's loaders, through its batch hooks, to the rows that training sees."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from lightning_pergrad.batch.structure import map_batch, tensors_in
from lightning_pergrad.integration.loaders import Delivery, Tapped, tap
from lightning_pergrad.monitor.batches import Ids
from lightning_pergrad.monitor.guard import Guard
from lightning_pergrad.ownership.layout import FREE
from lightning_pergrad.ownership.tracer import Tracer, eagerly
from lightning_pergrad.tracking.host_stats import Array

_IDENTIFY = "identify samples"
_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_LIGHTNING = ("lightning.", "pytorch_lightning.")


class SampleIdTracker:
    """No callback hook runs between the making of a loader and its first batches, or before the batch hooks.

    So two methods are shadowed on the Trainer's own objects for the length of the fit: the strategy's
    `process_dataloader` and the precision plugin's `convert_input`.
    """

    def __init__(
        self, trainer: Any, callback: object, batch_dim: int, guard: Guard, is_due: Callable[[], bool]
    ) -> None:
        self._trainer, self._batch_dim, self._guard, self._is_due = trainer, batch_dim, guard, is_due
        self._callback = callback
        self._taps: list[Any] = []
        self._shadows, self._tracing = contextlib.ExitStack(), contextlib.ExitStack()
        self._arrival: tuple[Any, list[Any], Tracer | None] | None = None
        self._shadow(trainer.strategy, "process_dataloader", self._process_loader)
        self._shadow(trainer.precision_plugin, "convert_input", self._convert_batch)

    def _shadow(self, owner: Any, name: str, function: Callable[[Any, Any], Any]) -> None:
        method = getattr(owner, name)
        self._shadows.callback(*((setattr, owner, name, method) if name in vars(owner) else (delattr, owner, name)))
        setattr(owner, name, lambda value: function(method, value))

    def _process_loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        loader = process(loader.original if isinstance(loader, Tapped) else loader)
        if self._trainer.training:
            with self._guard(_IDENTIFY):
                # A loader that is given again keeps its persistent workers, as it would without us.
                known = next((tapped for tapped in self._taps if tapped.original is loader), None)
                return tap(loader, self._batch_dim) if known is None else known
        return loader

    def _loaders(self) -> list[Any]:
        combined = self._trainer.fit_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _convert_batch(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        self.forget()
        if self._trainer.training and batch is not None:
            with self._guard(_IDENTIFY, self.forget):
                self._taps = [loader for loader in self._loaders() if isinstance(loader, Tapped)]
                found = list(self._deliveries(batch, ""))
                if self._is_due():
                    self._follow(batch, found)
        return convert(batch)

    def _deliveries(self, batch: Any, path: str) -> Iterator[tuple[str, Delivery | None]]:
        """With several loaders, a batch is a collection of theirs."""
        for queue in (loader.deliveries for loader in self._taps):
            if any(delivery.batch is batch for delivery in queue):
                while (delivery := queue.popleft()).batch is not batch:
                    pass
                yield path, delivery
                return
        if isinstance(batch, Mapping | tuple | list) and self._taps:
            for key, value in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
                yield from self._deliveries(value, f"{path}.{key}" if path else str(key))
        elif batch is not None:
            yield path, None

    def _follow(self, batch: Any, found: list[tuple[str, Delivery | None]]) -> None:
        known = {path: d for path, d in found if d is not None and d.dim is not None and d.indices}
        if not found or len(known) < len(found) or len({len(d.indices) for d in known.values()}) > 1:
            return
        ids = next(iter(known.values())).indices
        if len(self._loaders()) > 1:
            columns = ([f"{path}:{_plain(index)}" for index in d.indices] for path, d in known.items())
            ids = ["+".join(row) for row in zip(*columns, strict=True)]
        if not self._has_hooks():
            self._arrival = (None, ids, None) if all(d.dim == self._batch_dim for d in known.values()) else None
            return
        tracer = Tracer(len(ids))
        for delivery in known.values():
            for tensor in tensors_in(delivery.batch):
                if delivery.dim is not None and tensor.shape[delivery.dim : delivery.dim + 1] == (len(ids),):
                    tracer.anchor(tensor, delivery.dim)
        words = None if any(True for _ in tensors_in(batch)) else map_batch(_copied, batch)
        self._arrival = words, ids, tracer
        self._tracing.enter_context(eagerly())
        self._tracing.callback(tracer.close)
        tracer.start()

    def _has_hooks(self) -> bool:
        """Whether any code but Lightning's own will get at the batch before the callback does."""
        trainer = self._trainer
        earlier = itertools.takewhile(lambda callback: callback is not self._callback, trainer.callbacks)
        holders = [holder for holder in (trainer.lightning_module, trainer.datamodule) if holder is not None]
        methods = [getattr(holder, name) for holder in holders for name in _BATCH_HOOKS]
        methods += [trainer.strategy.batch_to_device, type(trainer.precision_plugin).convert_input]
        methods += [callback.on_train_batch_start for callback in earlier]
        return not all(str(getattr(method, "__module__", "")).startswith(_LIGHTNING) for method in methods)

    def forget(self) -> None:
        """Stop following a batch that did not reach the training step."""
        self._tracing.close()
        self._arrival = None

    def ids(self, batch: Any) -> Ids:
        """The sample of each row of the batch, now that the hooks are done with it."""
        arrival = self._arrival
        self.forget()
        if arrival is None:
            return None
        with self._guard(_IDENTIFY):
            words, ids, tracer = arrival
            if tracer is not None:
                ids = [ids[row] for row in self._rows(batch, words, tracer) or ()]
            ids = ids if set(map(type, ids)) == {int} else list(map(_plain, ids))
            return torch.from_numpy(np.array(ids)) if set(map(type, ids)) == {int} else list(map(str, ids)) or None
        return None

    def _rows(self, batch: Any, words: Any, tracer: Tracer) -> list[int] | None:
        """The largest tensor must be traced to the delivered rows, unmixed, and no other may tell another story."""
        dim = self._batch_dim
        tensors = sorted((t for t in tensors_in(batch) if t.ndim > dim), key=Tensor.numel, reverse=True)
        if not tensors:
            return list(range(tracer.size)) if words is not None and map_batch(_copied, batch) == words else None
        traced = [t for t in tensors if t.shape[dim] == tensors[0].shape[dim] and tracer.labels[t].layout != FREE]
        if tracer.error is not None or not traced or traced[0] is not tensors[0]:
            return None
        first, *others = (None if tracer.labels[t].coupled else tracer.rows_of(t, dim) for t in traced)
        return first if all(other == first for other in others) else None

    def dataset(self) -> Any:
        """What the ids index, if there is just one loader and it has ids."""
        loaders = self._loaders()
        return loaders[0].dataset if len(loaders) == 1 and isinstance(loaders[0], Tapped) else None  # type: ignore[attr-defined]

    def close(self) -> None:
        """Give the Trainer back its methods, and the loaders that it was given."""
        self.forget()
        self._shadows.close()
        loaders = self._loaders()
        if any(isinstance(loader, Tapped) for loader in loaders):
            originals = [loader.original if isinstance(loader, Tapped) else loader for loader in loaders]
            self._trainer.fit_loop._combined_loader.flattened = originals
        self._taps = []


def base_indices(dataset: Any) -> Array | None:
    """For a `Subset`, even of another, each item's index in the dataset underneath."""
    if not isinstance(dataset, Subset):
        return None
    indices, below = np.asarray(dataset.indices), base_indices(dataset.dataset)
    return indices if below is None else below[indices]


def _plain(index: Any) -> int | str:
    try:
        return operator.index(index)
    except TypeError:
        return str(index)


def _copied(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else value if isinstance(value, str) else None
