"""Holding the tensors of many steps in a few buffers, until the host reads them.

Keeping the tensors themselves would take a copy and a wait for each one, and hundreds of small allocations that
outlive their step fragment the heap. Here a step costs one `cat` for each dtype, and a page is copied in one piece.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_pergrad.base.aliases import Array

_PAGE_BYTES = 1 << 20


class Page:
    """A flat buffer that is filled on the device, and then sent to the host once."""

    def __init__(self, dtype: torch.dtype, device: torch.device, least: int) -> None:
        self.values = torch.empty(max(least, _PAGE_BYTES // dtype.itemsize), dtype=dtype, device=device)
        self.device, self.is_meta, self.used, self.is_sent = device, self.values.is_meta, 0, False
        self._arrival: torch.Event | None = None

    def has_room(self, count: int) -> bool:
        return not self.is_sent and self.used + count <= self.values.shape[0]

    def send(self) -> None:
        """Start the copy, without waiting for it."""
        if self.is_sent:
            return
        if not self.values.is_cpu:
            self.values = self.values[: self.used].to("cpu", non_blocking=True)
            self._arrival = torch.Event(self.device)
            self._arrival.record(torch.accelerator.current_stream(self.device))
        self.is_sent = True

    @property
    def is_travelling(self) -> bool:
        return self._arrival is not None

    @functools.cached_property
    def on_host(self) -> Tensor:
        """This waits for the copy."""
        self.send()
        arrival = self._arrival
        if arrival is not None:
            arrival.synchronize()
        self._arrival = None
        return self.values[: self.used]

    @functools.cached_property
    def array(self) -> Array:
        values = self.on_host
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


class Span(NamedTuple):
    """Where one tensor was written."""

    page: Page
    start: int
    shape: tuple[int, ...]

    def _within(self, values: Tensor) -> Tensor:
        return values[self.start : self.start + math.prod(self.shape)].view(self.shape)

    def on_device(self) -> Tensor:
        """This does not wait, unless the page is on its way to the host."""
        if self.page.is_sent:
            return self.on_host().to(self.page.device)
        return self._within(self.page.values)

    def on_host(self) -> Tensor:
        return self._within(self.page.on_host)

    def array(self) -> Array:
        return self.page.array[self.start : self.start + math.prod(self.shape)].reshape(self.shape)


class Ledger:
    """A page lives for as long as someone holds a span in it."""

    def __init__(self) -> None:
        self._open: dict[tuple[torch.dtype, torch.device], Page] = {}
        self._full: list[Page] = []
        #: The bytes that have been written since all pages were last sent.
        self.nbytes = 0

    def write(self, tensors: Mapping[str, Tensor | None]) -> dict[str, Span]:
        """Copy these tensors, without waiting for the device. Gradients must be off."""
        alike: dict[tuple[torch.dtype, torch.device], dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            if tensor is not None:
                alike[tensor.dtype, tensor.device][name] = tensor
        spans = {}
        for kind, named in alike.items():
            counts = list(map(Tensor.numel, named.values()))
            page = self._page_for(kind, sum(counts))
            start, pieces = page.used, []
            for (name, tensor), count in zip(named.items(), counts, strict=True):
                spans[name] = Span(page, page.used, tensor.shape)
                pieces.append(tensor if tensor.ndim == 1 else tensor.reshape(count))
                page.used += count
            torch.cat(pieces, out=page.values[start : page.used])
            self.nbytes += (page.used - start) * kind[0].itemsize
        return spans

    def _page_for(self, kind: tuple[torch.dtype, torch.device], count: int) -> Page:
        page = self._open.get(kind)
        if page is not None and page.has_room(count):
            return page
        if page is not None and not page.is_sent:
            self._full.append(page)
        page = self._open[kind] = Page(*kind, count)
        return page

    def send_full(self) -> None:
        """Start moving the pages that are full off the device."""
        while self._full:
            self._full.pop().send()

    def send(self) -> list[Page]:
        """Start copying to the host all that has been written, and return its pages."""
        pages = [*self._full, *self._open.values()]
        self._full, self._open, self.nbytes = [], {}, 0
        for page in pages:
            page.send()
        return pages
