"""Following dataset indices through accelerate's loaders, which fetch one batch ahead and move it to the device."""

from typing import Any

import torch

from lightning_pergrad.base.containers import tensors_in
from lightning_pergrad.base.library_internals import version_of
from lightning_pergrad.batch.description import BatchFormat
from lightning_pergrad.batch.origin import Origin
from lightning_pergrad.integration.loaders import Tapped, tap, why_untapped
from lightning_pergrad.output.loggers import class_names
from lightning_pergrad.samples.evidence import Reader


class BatchOrigins:
    """The Trainer fetches all the micro-batches of a step, and then trains on each."""

    def __init__(self, format: BatchFormat) -> None:
        self._format = format
        #: The Trainer's loader, and after it any that it has made to resume an epoch.
        self._loaders: list[Any] = []
        self._fetched: list[tuple[Any, list[tuple[int, int]], Origin]] = []
        #: Whether the first batch had the values of the delivery that it was taken for.
        self._agrees: bool | None = None

    def follow(self, loader: Any) -> None:
        self._loaders.append(loader)
        if _why_not(loader) is None:
            loader.base_dataloader = tap(loader.base_dataloader, self._format)

    @property
    def tapped(self) -> Tapped | None:
        base = getattr(self._loaders[-1], "base_dataloader", None) if self._loaders else None
        return base if isinstance(base, Tapped) else None

    def reader(self, sample_id: Any, needs_examples: bool) -> Reader | None:
        """See `Tapped.reader`."""
        return None if self.tapped is None else self.tapped.reader(self._format, sample_id, needs_examples)

    def begin_epoch(self) -> None:
        while len(self._loaders) > 1:
            _untap(self._loaders.pop())

    def begin_step(self) -> None:
        self._fetched = []

    def note(self, batch: Any) -> None:
        """The loader has just given this."""
        self._fetched.append((batch, _marks(batch), self._origin(batch)))

    def _origin(self, batch: Any) -> Origin:
        loader, tapped = self._loaders[-1], self.tapped
        if tapped is None:
            return Origin(why=_why_not(loader) or "their loader is not known")
        ahead = 0 if loader.end_of_dataloader else 1
        if len(tapped.deliveries) > ahead:
            delivery = tapped.deliveries[-1 - ahead]
            if self._agrees is None:  # This waits for the device, as the first step may.
                self._agrees = _same_values(delivery.batch, batch)
            if self._agrees:
                return delivery.origin(self._format)
        return Origin(why="the Trainer's batches are not those that its loader gave")

    def take(self, batch: Any) -> Origin:
        """That of a batch that is about to be trained on."""
        for place, (fetched, marks, origin) in enumerate(self._fetched):
            if fetched is batch:
                del self._fetched[place]
                return origin if marks == _marks(batch) else origin.changed("the Trainer changes its batches")
        return Origin(why="the Trainer trains on other batches than its loader gives")

    def close(self) -> None:
        self._fetched = []
        while self._loaders:
            _untap(self._loaders.pop())


def _why_not(loader: Any) -> str | None:
    names = class_names(loader)
    if "DataLoaderDispatcher" in names and loader.state.num_processes > 1:
        return "one process deals out the batches to all (dispatch_batches)"
    if names[0] not in ("DataLoaderShard", "DataLoaderDispatcher"):
        return f"the batches come from a {names[0]}, which accelerate has not prepared"
    return None if isinstance(loader.base_dataloader, Tapped) else why_untapped(loader.base_dataloader)


def _untap(loader: Any) -> None:
    if isinstance(base := getattr(loader, "base_dataloader", None), Tapped):
        loader.base_dataloader = base.original


def _marks(batch: Any) -> list[tuple[int, int]]:
    return [(id(tensor), 0 if tensor.is_inference() else version_of(tensor)) for tensor in tensors_in(batch)]


def _same_values(delivered: Any, moved: Any) -> bool:
    before, after = list(tensors_in(delivered)), list(tensors_in(moved))
    return len(before) == len(after) and all(
        a is b or (a.shape == b.shape and torch.equal(a.cpu().nan_to_num(), b.cpu().nan_to_num()))
        for a, b in zip(before, after, strict=True)
    )
