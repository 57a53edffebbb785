"""One optimizer step over all of its micro-batches and ranks."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward.named_rows import on_one_device
from lightning_pergrad.monitor.assembly import Assembler, Commit
from lightning_pergrad.monitor.losses import losses_on_device
from lightning_pergrad.tracking.host_stats import Array, HostStats


class Measurement:
    """The statistics of one optimizer step, over all of its examples on all ranks.

    ```python
    last = callback.last
    print(last.sample_ids[last.norms.argmax()], last.variance)
    ```
    """

    def __init__(self, stats: HostStats, device: torch.device, dtype: torch.dtype) -> None:
        self._stats, self._device, self._dtype = stats, device, dtype

    def __repr__(self) -> str:
        return f"Measurement(step={self.step}, examples={len(self.weights)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Measurement, (self._stats, self._device, self._dtype)

    def _by_example(self, values: Array, otherwise: float = np.nan) -> Tensor:
        whole = np.full(self._stats.size, otherwise)
        whole[self._stats.positions] = values
        return torch.tensor(whole, dtype=self._dtype, device=self._device)

    @property
    def step(self) -> int:
        """The step, as the logger counts."""
        return self._stats.step

    @property
    def norms(self) -> Tensor:
        """Each example's gradient norm, rank by rank and within that micro-batch by micro-batch. On the device."""
        return self._by_example(self._stats.norms)

    @property
    def losses(self) -> Tensor:
        """Each example's loss, whose gradient has that norm. NaN if the loss cannot be split among the examples.

        With the `weights`, they average to the loss that was trained, or with `reduction="sum"` add up to it.
        """
        return self._by_example(self._stats.terms)

    @property
    def weights(self) -> Tensor:
        """The weight that training gave each example. They sum to 1. Where one is zero, the norm is NaN."""
        return self._by_example(self._stats.weights, 0.0)

    @property
    def variance(self) -> Tensor | None:
        """The trace of the gradients' covariance, or `None` where it is undefined. Reading it waits for the device."""
        stats = self._stats
        undefined = np.isnan(stats.variance) and (stats.no_variance or np.isfinite(stats.norms).all())
        return None if undefined else torch.tensor(stats.variance, dtype=self._dtype, device=self._device)

    @property
    def sample_ids(self) -> Tensor | list[str] | None:
        """Each example's sample, in the order of `norms`. `None` where that is unknown."""
        ids = self._stats.all_ids
        return None if ids is None else list(ids) if ids.dtype == object else torch.tensor(ids, device=self._device)

    @property
    def uncovered(self) -> dict[str, str]:
        """For each parameter that is left out of the numbers, the reason."""
        return {name: str(reason) for name, (reason, _) in self._stats.coverage.uncovered.items()}

    @property
    def coupled(self) -> list[str]:
        """Why the examples influence each other, if they do."""
        return sorted(map(str, self._stats.coverage.coupled))


class LocalMeasurement(Measurement):
    """The step of a single process. Its statistics stay on the device until something needs them on the host."""

    def __init__(self, commit: Commit, assembler: Assembler, device: torch.device, dtype: torch.dtype) -> None:
        self._commit, self._assembler, self._device, self._dtype = commit, assembler, device, dtype
        (self._local,) = commit.steps.values()

    @functools.cached_property
    def _stats(self) -> HostStats:  # type: ignore[override]
        return self._assembler.assemble(self._commit)[0]

    def _scales(self) -> list[Tensor]:
        parts = self._local.parts
        ones = (torch.ones(part.result.size, dtype=self._dtype, device=self._device) for part in parts)
        scales = (self._local.example_weight(part, self._assembler.reduction) for part in parts)
        return [one * scale for one, scale in zip(ones, scales, strict=True)]

    @property
    def step(self) -> int:
        return self._commit.step

    @property
    def norms(self) -> Tensor:
        results = [part.result for part in self._local.parts]
        if len(results) > 1 and any(result.findings or result.uncovered for result in results):
            return super().norms  # What one micro-batch could not measure, all must leave out.
        shares = torch.cat([result.example_sq_norms().to(self._device) for result in results]).sqrt_()
        return shares / torch.cat(self._scales())

    @property
    def losses(self) -> Tensor:
        parts = zip(self._local.parts, self._scales(), strict=True)
        return torch.cat([losses_on_device(part.result, scale).to(self._device, self._dtype) for part, scale in parts])

    @property
    def weights(self) -> Tensor:
        return (scales := torch.cat(self._scales())) / scales.sum()

    @property
    def sample_ids(self) -> Tensor | list[str] | None:
        pieces: list[Any] = [part.ids for part in self._local.parts]
        if all(isinstance(ids, Tensor) for ids in pieces):
            return torch.cat(on_one_device(pieces))
        return [key for ids in pieces for key in ids] if all(isinstance(ids, list) for ids in pieces) else None

    @property
    def uncovered(self) -> dict[str, str]:
        found = self._local.uncovered()
        return {name: str(found[name]) for name in self._commit.index.tensors if name in found}


def on_host(measurement: Measurement) -> HostStats:
    """Wait for the device, and work out the statistics."""
    return measurement._stats
