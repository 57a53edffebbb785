"""Reading the factors of one batch after another from the engine, and leaving the model as it was."""

import contextlib
import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pergrad.backward.losses import ExampleLosses
from lightning_pergrad.backward.options import Options
from lightning_pergrad.backward.sandbox import streams_rewound
from lightning_pergrad.base.aliases import SampleId
from lightning_pergrad.base.containers import tensors_in
from lightning_pergrad.base.library_internals import is_compiled
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.base.torch_internals import accumulate_hooks
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.engine.grad_hooks import GradHooks, find_grad_hooks
from lightning_pergrad.engine.history import ModelHistory
from lightning_pergrad.engine.model import MeasuredModel
from lightning_pergrad.engine.parameters import contents, gradients_aside, is_sharded
from lightning_pergrad.engine.result import BatchResult
from lightning_pergrad.engine.session import Session
from lightning_pergrad.engine.trial_step import require_known_torch
from lightning_pergrad.factors import Dense, Factor
from lightning_pergrad.influence.saturation import unsaturated
from lightning_pergrad.plan.terms import Remainder
from lightning_pergrad.run.selection import Selection
from lightning_pergrad.run.settings import Settings
from lightning_pergrad.samples.field_roles import FieldRoles, RoleFinder
from lightning_pergrad.tracing.tracer import eagerly

_OPTIONS = Options(totals=False, losses=True, factors=True)
_LOSS_SCALES = 2.0**15, 2.0**10, 2.0**5, 1.0


class ReadyBatch(NamedTuple):
    """A batch on the model's device."""

    batch: Batch
    #: Runs the model on it.
    loss: Callable[[], Tensor]
    ids: Sequence[SampleId] | None
    groups: Sequence[Any] | None = None


@dataclass(frozen=True)
class Gradients:
    """One batch's shares of the gradient, and what turns them into each example's own gradient."""

    factors: dict[str, Factor]
    #: For the example's loss as training weighs it. Under a mean over targets, that is the sum over its own.
    as_sample: Tensor
    #: For the loss that the example would have alone in a batch.
    as_query: Tensor
    #: Both of those are 0 where the gradient is not finite.
    is_finite: Tensor
    losses: ExampleLosses

    @functools.cached_property
    def mean_losses(self) -> Tensor:
        """Each example's loss for each of its targets, on the host. NaN where the graph does not tell."""
        terms, weights = self.losses.terms, self.losses.weights
        if terms is None or weights is None or self.losses.unreadable or self.losses.remainder != Remainder.NOTHING:
            return torch.full((len(self.is_finite),), torch.nan)
        return (terms / weights.abs()).float().cpu()


class _Reading(NamedTuple):
    result: BatchResult
    factors: dict[str, Factor]
    uncovered: dict[str, Reason]
    loss_scale: float


class GradientReader:
    """Runs batches through a model that is `left_alone`."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        require_known_torch()
        chosen = Selection(model, settings).tensors
        if any(map(is_sharded, chosen.values())):
            raise NotImplementedError("explain needs whole parameters. Load the checkpoint into a model without FSDP.")
        self.tensors = {name: tensor for name, tensor in chosen.items() if tensor.requires_grad and tensor.numel()}
        if not self.tensors:
            raise ValueError("No parameter requires a gradient. Unfreeze those that were trained.")
        self.device = next(iter(self.tensors.values())).device
        self._model, self._settings, self._history = model, settings, ModelHistory()
        self._measured = MeasuredModel(model, self.tensors)
        if find_grad_hooks(self._measured) is GradHooks.ON_GRAD:
            raise RuntimeError(
                "A hook works on .grad in the backward pass, and might step an optimizer. Remove it first."
            )
        #: What the batches so far have shown.
        self.uncovered: dict[str, Reason] = {}
        self.coupled: set[Reason] = set()
        self.roles: FieldRoles | None = None
        self._is_float16: bool | None = None

    def close(self) -> None:
        self._measured.close()

    def read(self, ready: ReadyBatch) -> tuple[Gradients, Tensor]:
        """The gradients, and the norm of each as a query's."""
        result, factors, uncovered, loss_scale = self._in_range(ready)
        self.uncovered |= {name: why for name, why in uncovered.items() if name not in self.uncovered}
        self.coupled |= {reason for reason in result.coupling.reasons() if reason.cause is not Cause.TOKEN_MEAN}
        sq_norms = result.sq_norms.sum(0).to(self.device)
        for name in factors.keys() - set(result.names):
            sq_norms = sq_norms + factors[name].sq_norms().to(self.device)
        is_finite = sq_norms.isfinite()
        scales = self._scales(result, loss_scale)
        as_sample, as_query = (torch.where(is_finite, scale / loss_scale, 0).to(sq_norms) for scale in scales)
        return Gradients(factors, as_sample, as_query, is_finite, result.losses), sq_norms.sqrt() * as_query

    def _in_range(self, ready: ReadyBatch) -> _Reading:
        """In float16, a learnt sample's gradient underflows. So the loss is scaled as far as it can be."""
        if self._is_float16 is False:
            return self._run(ready, 1.0)
        inputs = [(tensor, tensor.clone()) for tensor in tensors_in(ready.batch.data)]

        def run(loss_scale: float) -> _Reading:
            for tensor, original in inputs:  # The step may have written to them.
                _put_back(tensor, original.cpu())
            return self._run(ready, loss_scale)

        if self._is_float16 is None:
            reading = run(1.0)
            self._is_float16 = reading.result.dtype == torch.float16
            if not self._is_float16:
                return reading
        for loss_scale in _LOSS_SCALES:
            reading = run(loss_scale)
            if reading.result.sq_norms.isfinite().all() and reading.uncovered.keys() <= self.uncovered.keys():
                break
        return reading

    def _run(self, ready: ReadyBatch, loss_scale: float) -> _Reading:
        batch, (everything, own) = ready.batch, contents(self._model)
        with gradients_aside(everything):
            session = Session(self._measured, self._history, batch.size, _OPTIONS)
            session.open(batch, own)
            with contextlib.closing(session):
                finder = RoleFinder(batch) if self.roles is None and session.sees_every_operator else None
                if finder is not None:
                    session.listen(finder.follow)
                loss = ready.loss()
                self.roles = self.roles if finder is None else finder.roles(loss)
                with unsaturated(loss):
                    session.backward(loss, None if loss_scale == 1 else torch.full_like(loss, loss_scale))
            self._history.checks.read(wait=True)
            result = session.result().resolved()
            return _Reading(result, *self._factors(result), loss_scale)

    def _factors(self, result: BatchResult) -> tuple[dict[str, Factor], dict[str, Reason]]:
        factors, uncovered = {}, dict(result.uncovered)
        for name in result.names:
            held = result.details[name].factor
            if held is not None and held.is_intact:
                factors[name] = held.value
            else:
                uncovered[name] = Reason(Cause.OVERWRITTEN)
        for name in list(uncovered):
            grad = self.tensors[name].grad
            if result.size == 1 and grad is not None and not grad.is_complex():  # It is all that one example's.
                factors[name] = Dense(grad.to_dense()[None])
                del uncovered[name]
        return factors, uncovered

    def _scales(self, result: BatchResult, loss_scale: float) -> tuple[Tensor, Tensor]:
        counts = result.coupling.counts
        if len(counts) == 1 and counts[0].shape == (result.size,):
            parts = counts[0].to(self.device, torch.promote_types(result.sq_norms.dtype, torch.float32))
            return parts.sum().expand(result.size), torch.where(parts != 0, parts.sum() / parts, 0)
        result = dataclasses.replace(result, loss_scale=torch.tensor(loss_scale))
        scale = torch.ones(result.size, device=self.device) * result.gradient_over_share(self._settings.reduction)
        return scale, scale


@contextlib.contextmanager
def left_alone(model: nn.Module, others: Sequence[Any]) -> Iterator[None]:
    """Within this block the model is in evaluation mode.

    What its steps change in its modules is put back, and so is what they collect in `others`, such as a Trainer.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())  # Factors are of a graph, and only reading a batch adds to one.
        undo.enter_context(streams_rewound(tensor.device for tensor in model.parameters()))
        if is_compiled(model):
            undo.enter_context(eagerly())
        for other in others:
            for value in getattr(other, "__dict__", {}).values():
                _remember_contents(value, undo)
        for module in model.modules():
            _remember(module, undo)
            # Not by `eval`, in which some adapters merge into their weights. cuDNN's RNNs have no backward pass in it.
            module.training = isinstance(module, nn.RNNBase)
            if isinstance(module, nn.RNNBase):
                module.dropout = 0.0
        for hooks in filter(None, map(accumulate_hooks, model.parameters())):  # An optimizer may step in one.
            undo.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def _remember(module: nn.Module, undo: contextlib.ExitStack) -> None:
    """A step may count, collect its outputs in a list, update a metric or write to a buffer."""
    undo.callback(setattr, module, "training", module.training)
    _remember_contents(vars(module), undo)
    for value in (*vars(module).values(), *module.buffers(recurse=False)):
        if type(value) is Tensor and value.layout is torch.strided and not (value.is_meta or value.requires_grad):
            undo.callback(_put_back, value, value.to("cpu", copy=True))


def _remember_contents(value: Any, undo: contextlib.ExitStack, depth: int = 3) -> None:
    """Of a list, or of a dict and those in it."""
    if type(value) is list:
        undo.callback(value.__setitem__, slice(None), list(value))
    elif type(value) in (dict, defaultdict, OrderedDict) and depth:
        undo.callback(_refill, value, dict(value))
        for each in value.values():
            _remember_contents(each, undo, depth - 1)


def _refill(entries: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in entries.keys() - before.keys():
        del entries[key]
    entries.update(before)


def _put_back(tensor: Tensor, value: Tensor) -> None:
    if not torch.equal(tensor.cpu(), value):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.copy_(value) if tensor.shape == value.shape else value.to(tensor.device)
