"""What a measurement tells its user."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_pergrad.engine.ledger import Entry
from lightning_pergrad.engine.options import Options
from lightning_pergrad.stats import moments


@dataclass(frozen=True)
class Snapshot:
    """Shares as they stand, and the factor that turns them into per-example gradients."""

    entries: Mapping[str, Entry]
    uncovered: Mapping[str, str]
    scale: Tensor | float
    options: Options


def stacked(tensors: list[Tensor]) -> Tensor:
    """Stack results of parameters that may be on several devices."""
    device = tensors[0].device
    return torch.stack([tensor if tensor.device == device else tensor.to(device) for tensor in tensors])


class Results(ABC):
    """Statistics of the per-example gradients `gᵢ` of a batch of `B` examples, over the parameters that are covered."""

    @abstractmethod
    def _snapshot(self) -> Snapshot: ...

    def _requested(self, option: str) -> Snapshot:
        snapshot = self._snapshot()
        if not getattr(snapshot.options, option):
            raise AttributeError(f"This result is computed only on request: pass {option}=True to capture.")
        return snapshot

    @property
    def uncovered(self) -> dict[str, str]:
        """For each parameter that got a gradient but was not measured, the reason."""
        return dict(self._snapshot().uncovered)

    @property
    def slow(self) -> dict[str, str]:
        """For each parameter that took the exact but slow fallback, the operations that have no rule."""
        return {name: ", ".join(sorted(entry.slow)) for name, entry in self._snapshot().entries.items() if entry.slow}

    @property
    def norms(self) -> Tensor:
        """Each example's gradient norm, `[B]`. NaN if no parameter is covered."""
        snapshot = self._snapshot()
        if not snapshot.entries:
            return torch.full((snapshot.options.size,), torch.nan)
        return stacked([entry.sq_norms for entry in snapshot.entries.values()]).sum(0).mul(snapshot.scale**2).sqrt()

    @property
    def param_norms(self) -> dict[str, Tensor]:
        """For each parameter, each example's gradient norm, `[B]`."""
        snapshot = self._snapshot()
        return {name: entry.sq_norms.mul(snapshot.scale**2).sqrt() for name, entry in snapshot.entries.items()}

    def _variances(self) -> tuple[list[str], Tensor, Tensor]:
        """Each parameter's variance and its rounding error."""
        snapshot = self._snapshot()
        size = snapshot.options.size
        entries = {name: entry for name, entry in snapshot.entries.items() if entry.sq_total is not None and size > 1}
        if not entries:
            return [], torch.empty(0), torch.empty(0)
        mean_sq_norms = stacked([entry.sq_norms for entry in entries.values()]).mean(1)
        of_means = stacked([entry.sq_total for entry in entries.values() if entry.sq_total is not None]) / size**2
        errors = of_means * of_means.new_tensor([moments.resolution(entry.dtype) for entry in entries.values()])
        unit = snapshot.scale**2
        return list(entries), moments.variance(mean_sq_norms, of_means, 1 / size) * unit, errors * unit

    @property
    def variance(self) -> Tensor | None:
        """The trace of the gradients' sample covariance. `None` for one example, or below its rounding error."""
        names, variances, errors = self._variances()
        return None if not names or variances.sum() < errors.sum() else variances.sum()

    @property
    def param_variances(self) -> dict[str, Tensor]:
        """Each parameter's part of the variance. Those named in `unresolved` read 0."""
        names, variances, errors = self._variances()
        return dict(zip(names, variances.masked_fill(variances < errors, 0), strict=True))

    @property
    def unresolved(self) -> list[str]:
        """The parameters whose variance is below its rounding error, because the examples agree so closely."""
        names, variances, errors = self._variances()
        return [name for name, lost in zip(names, (variances < errors).tolist(), strict=True) if lost]

    @property
    def grads(self) -> dict[str, Tensor]:
        """For each parameter, each example's gradient, `[B, *shape]`. Needs `grads=True`."""
        snapshot = self._requested("grads")
        return {
            name: (entry.grads * snapshot.scale).view(len(entry.grads), *entry.shape)
            for name, entry in snapshot.entries.items()
            if entry.grads is not None
        }

    @property
    def element_variances(self) -> dict[str, Tensor]:
        """For each parameter, the sample variance of each element. Needs `elementwise=True`."""
        snapshot = self._requested("elementwise")
        entries = snapshot.entries.items()
        return {name: (e.moments[1] * snapshot.scale**2).view(e.shape) for name, e in entries if e.moments}

    @property
    def snr(self) -> dict[str, Tensor]:
        """For each parameter, each element's squared mean over its variance. Needs `elementwise=True`."""
        entries = self._requested("elementwise").entries.items()
        return {name: (e.moments[0].square() / e.moments[1]).view(e.shape) for name, e in entries if e.moments}

    @property
    def cosines(self) -> Tensor:
        """Each example's cosine with the batch's gradient, `[B]`. NaN where either is zero. Needs `cosines=True`."""
        snapshot = self._requested("cosines")
        parts = [(e.dots, e.sq_norms) for e in snapshot.entries.values() if e.dots is not None]
        if not parts:
            return torch.full((snapshot.options.size,), torch.nan)
        dots, sq_norms = (stacked(list(column)).sum(0) for column in zip(*parts, strict=True))
        sq_total = stacked([e.sq_total for e in snapshot.entries.values() if e.sq_total is not None]).sum()
        return dots / (sq_norms.sqrt() * sq_total.sqrt())

    @property
    def gram(self) -> Tensor:
        """The dot products of all pairs of examples' gradients, `[B, B]`. Needs `gram=True`."""
        snapshot = self._requested("gram")
        grams = [entry.gram for entry in snapshot.entries.values() if entry.gram is not None]
        if not grams:
            return torch.full((snapshot.options.size,) * 2, torch.nan)
        return stacked(grams).sum(0) * snapshot.scale**2


@dataclass(frozen=True)
class LayerResults(Results):
    """The results of one layer's parameters, over the backward calls so far."""

    snapshot: Snapshot

    def _snapshot(self) -> Snapshot:
        return self.snapshot
