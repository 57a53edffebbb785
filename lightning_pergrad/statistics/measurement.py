"""`Measurement`: one step of the table, as the user sees it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward.named_rows import on_one_device
from lightning_pergrad.statistics.coverage import Coverage
from lightning_pergrad.statistics.entries import BatchEntry, StepEntry
from lightning_pergrad.statistics.example_losses import terms_on_device
from lightning_pergrad.statistics.step_table import JoinedStep, StepTable, build_table


class Measurement:
    """The statistics of one optimizer step, over all of its examples on all ranks.

    ```python
    last = callback.last
    print(last.sample_ids[last.norms.argmax()], last.variance)
    ```
    """

    def __init__(self, joined: JoinedStep, device: torch.device, dtype: torch.dtype) -> None:
        self._joined, self._device, self._dtype = joined, device, dtype

    def __repr__(self) -> str:
        return f"Measurement(step={self.step}, examples={len(self.weights)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Measurement, (self._joined._replace(own=None), self._device, self._dtype)

    @functools.cached_property
    def _table(self) -> StepTable | None:
        return build_table([self._joined]) if any(row.sizes for row in self._joined.rows) else None

    def _by_example(self, column: str, otherwise: float = np.nan) -> Tensor:
        values = np.full(sum(row.size for row in self._joined.rows), otherwise)
        if self._table is not None:
            values[self._table.examples.positions] = getattr(self._table.examples, column)
        return torch.tensor(values, dtype=self._dtype, device=self._device)

    @property
    def step(self) -> int:
        """The step, as the logger counts."""
        return self._joined.step

    @property
    def norms(self) -> Tensor:
        """Each example's gradient norm, rank by rank and within that micro-batch by micro-batch. On the device."""
        return self._by_example("norms")

    @property
    def losses(self) -> Tensor:
        """Each example's loss, whose gradient has that norm. NaN if the loss cannot be split among the examples.

        With the `weights`, they average to the loss that was trained, or with `reduction="sum"` add up to it.
        """
        return self._by_example("terms")

    @property
    def weights(self) -> Tensor:
        """The weight that training gave each example. They sum to 1. Where one is zero, the norm is NaN."""
        return self._by_example("weights", 0.0)

    @property
    def variance(self) -> Tensor | None:
        """The trace of the gradients' covariance, or `None` where it is undefined. Reading it waits for the device."""
        if (table := self._table) is None:
            return None
        variance = table.variances[0, 0]
        if np.isnan(variance) and (table.facts[0].no_variance or np.isfinite(table.examples.norms).all()):
            return None
        return torch.tensor(variance, dtype=self._dtype, device=self._device)

    @property
    def sample_ids(self) -> Tensor | list[str] | None:
        """Each example's sample, in the order of `norms`. `None` where that is unknown."""
        if (ids := self._joined.ids()) is None:
            return None
        return list(ids) if ids.dtype == object else torch.tensor(ids, device=self._device)

    @property
    def uncovered(self) -> dict[str, str]:
        """For each parameter that is left out of the numbers, the reason."""
        return {name: str(reason) for name, (reason, _) in self._joined.coverage().uncovered.items()}

    @property
    def coupled(self) -> list[str]:
        """Why the examples influence each other, if they do."""
        coverage = self._joined.coverage() if self._table is None else self._table.facts[0].coverage
        return sorted(map(str, coverage.coupled))


class LocalMeasurement(Measurement):
    """The step of a single process. Its numbers stay on the device until something needs them on the host."""

    def __init__(
        self, step: int, entry: StepEntry, join: Callable[[], JoinedStep], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._step, self._entry, self._join, self._device, self._dtype = step, entry, join, device, dtype

    @functools.cached_property
    def _joined(self) -> JoinedStep:  # type: ignore[override]
        return self._join()

    def _scales(self, batch: BatchEntry) -> Tensor:
        """Each example's share over its gradient."""
        scales = torch.full((batch.size,), self._entry.example_weight(batch), dtype=self._dtype, device=self._device)
        if "loss_scale" in batch.spans:
            return scales * batch.spans["loss_scale"].on_device().to(self._device).abs()
        return scales

    def _norms(self, batch: BatchEntry) -> Tensor:
        checked = batch.spans.get("checked_sq_norms")
        sq_shares = batch.spans["sq_norms"].on_device().sum(0) if checked is None else checked.on_device()
        return sq_shares.to(self._device).sqrt() / self._scales(batch) * (1 if batch.names else torch.nan)

    @property
    def step(self) -> int:
        return self._step

    @property
    def norms(self) -> Tensor:
        batches = self._entry.batches
        if len(batches) > 1 and any(batch.findings or batch.uncovered for batch in batches):
            return super().norms  # What one micro-batch could not measure, all must leave out.
        return torch.cat([self._norms(batch) for batch in batches])

    @property
    def losses(self) -> Tensor:
        terms = (terms_on_device(batch, self._scales(batch)) for batch in self._entry.batches)
        return torch.cat([each.to(self._device, self._dtype) for each in terms])

    @property
    def weights(self) -> Tensor:
        scales = torch.cat([self._scales(batch) for batch in self._entry.batches])
        return scales / scales.sum()

    @property
    def sample_ids(self) -> Tensor | list[str] | None:
        batches = self._entry.batches
        if not all(batch.has_ids for batch in batches) or len({"ids" in batch.spans for batch in batches}) > 1:
            return None
        if "ids" in batches[0].spans:
            return torch.cat(on_one_device([batch.spans["ids"].on_device() for batch in batches]))
        return [str(key) for batch in batches for key in batch.notes.ids or ()]

    @property
    def uncovered(self) -> dict[str, str]:
        found = self._entry.uncovered(on_host=False)
        return {name: str(found[name]) for name in self._entry.layers.numbers if name in found}


def coverage_of(measurement: Measurement) -> Coverage:
    """What a step's numbers include."""
    if isinstance(measurement, LocalMeasurement):
        return measurement._entry.coverage()
    return measurement._joined.coverage() if measurement._table is None else measurement._table.facts[0].coverage


def table_of(measurement: Measurement) -> StepTable | None:
    """The table that has just this step, unless none of its examples had a weight. This waits for the device."""
    return measurement._table
