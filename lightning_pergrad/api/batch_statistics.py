"""What a measurement tells its user."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from lightning_pergrad.backward.accumulator import ParameterDetails
from lightning_pergrad.backward.named_rows import on_one_device
from lightning_pergrad.backward.options import Options, Reduction
from lightning_pergrad.engine.result import BatchResult
from lightning_pergrad.statistics import moments

T = TypeVar("T")


@dataclass(frozen=True)
class CaptureSettings:
    """What was asked for."""

    options: Options
    reduction: Reduction | None
    #: The model's parameters, in its order.
    tensors: Mapping[str, Tensor]


class Results(ABC):
    """Statistics of the per-example gradients `gᵢ` of a batch of `B` examples, over the parameters that are covered.

    `norms` never waits for the device. On a step with checks the others do, to learn which parameters passed.
    """

    def __init__(self, request: CaptureSettings) -> None:
        self._request = request

    @abstractmethod
    def _result(self) -> BatchResult: ...

    def _scale(self, result: BatchResult) -> Tensor | float:
        """The factor that turns shares into per-example gradients."""
        scale = result.gradient_over_share(self._request.reduction)
        return scale if result.loss_scale is None else scale / result.loss_scale

    def _in_order(self, values: Mapping[str, T]) -> dict[str, T]:
        return {name: values[name] for name in self._request.tensors if name in values} if values else {}

    def _details(self, option: str, pick: Callable[[ParameterDetails], T | None]) -> tuple[BatchResult, dict[str, T]]:
        if not getattr(self._request.options, option):
            raise AttributeError(f"This result is computed only on request: pass {option}=True to capture.")
        result = self._result().resolved()
        picked = ((name, pick(result.details[name])) for name in result.names)
        return result, self._in_order({name: value for name, value in picked if value is not None})

    @property
    def uncovered(self) -> dict[str, str]:
        """For each parameter that got a gradient but was not measured, the reason."""
        return {name: str(reason) for name, reason in self._in_order(self._result().resolved().uncovered).items()}

    @property
    def slow(self) -> dict[str, str]:
        """For each parameter that took the exact but slow fallback, the operations that have no rule."""
        return {
            name: ", ".join(sorted(nodes)) for name, nodes in self._in_order(self._result().resolved().slow).items()
        }

    @property
    def norms(self) -> Tensor:
        """Each example's gradient norm, `[B]`. NaN if no parameter is covered."""
        sq_norms = (result := self._result()).example_sq_norms()
        return sq_norms.mul_(self._scale(result) ** 2).sqrt_() if result.names else sq_norms

    @property
    def param_norms(self) -> dict[str, Tensor]:
        """For each parameter, each example's gradient norm, `[B]`."""
        result = self._result().resolved()
        return self._in_order(dict(zip(result.names, (result.sq_norms * self._scale(result) ** 2).sqrt(), strict=True)))

    def _spread(self) -> tuple[tuple[str, ...], Tensor, Tensor]:
        """The parameters that have a variance, that variance, and its rounding error."""
        result = self._result().resolved()
        if result.size == 1 or result.sq_totals is None or not result.names:
            return (), torch.empty(0), torch.empty(0)
        unit, weight = self._scale(result) ** 2, 1 / result.size
        of_mean = result.sq_totals.to(result.sq_norms.device) * (unit * weight**2)
        variances, _, errors = moments.spread(
            result.sq_norms.mean(1) * unit, of_mean, weight, moments.resolution(result.dtype)
        )
        return result.names, variances, errors

    @property
    def variance(self) -> Tensor | None:
        """The trace of the gradients' sample covariance. `None` for one example, or below its rounding error."""
        names, variances, errors = self._spread()
        return None if not names or variances.sum() < errors.sum() else variances.sum()

    @property
    def param_variances(self) -> dict[str, Tensor]:
        """Each parameter's part of the variance. Those named in `unresolved` read 0."""
        names, variances, errors = self._spread()
        variances = variances.masked_fill(variances < errors, 0)
        return self._in_order(dict(zip(names, variances, strict=True)))

    @property
    def unresolved(self) -> list[str]:
        """The parameters whose variance is below its rounding error, because the examples agree so closely."""
        names, variances, errors = self._spread()
        lost = self._in_order(dict(zip(names, (variances < errors).tolist(), strict=True)))
        return [name for name in lost if lost[name]]

    @property
    def grads(self) -> dict[str, Tensor]:
        """For each parameter, each example's gradient, `[B, *shape]`. Needs `grads=True`."""
        result, grads = self._details("grads", lambda details: details.grads)
        scale, tensors = self._scale(result), self._request.tensors
        return {name: (rows * scale).view(result.size, *tensors[name].shape) for name, rows in grads.items()}

    @property
    def element_variances(self) -> dict[str, Tensor]:
        """For each parameter, the sample variance of each element. Needs `elementwise=True`."""
        result, found = self._details("elementwise", lambda details: details.moments)
        unit, tensors = self._scale(result) ** 2, self._request.tensors
        return {name: (variance * unit).view(tensors[name].shape) for name, (_, variance) in found.items()}

    @property
    def snr(self) -> dict[str, Tensor]:
        """For each parameter, each element's squared mean over its variance. Needs `elementwise=True`."""
        found, tensors = self._details("elementwise", lambda details: details.moments)[1], self._request.tensors
        return {name: (mean.square() / variance).view(tensors[name].shape) for name, (mean, variance) in found.items()}

    @property
    def cosines(self) -> Tensor:
        """Each example's cosine with the batch's gradient, `[B]`. NaN where either is zero. Needs `cosines=True`."""
        result, dots = self._details("cosines", lambda details: details.dots)
        if not dots or result.sq_totals is None:
            return torch.full((result.size,), torch.nan)
        lengths = result.sq_norms.sum(0).sqrt() * result.sq_totals.sum().sqrt()
        return torch.stack(on_one_device(list(dots.values()))).sum(0).to(lengths.device) / lengths

    @property
    def gram(self) -> Tensor:
        """The dot products of all pairs of examples' gradients, `[B, B]`. Needs `gram=True`."""
        result, grams = self._details("gram", lambda details: details.gram)
        if not grams:
            return torch.full((result.size,) * 2, torch.nan)
        return torch.stack(on_one_device(list(grams.values()))).sum(0) * self._scale(result) ** 2


class LayerResults(Results):
    """The results of one layer's parameters, over the backward calls so far."""

    def __init__(self, request: CaptureSettings, result: BatchResult) -> None:
        super().__init__(request)
        self._frozen = result

    def _result(self) -> BatchResult:
        return self._frozen
