"""The life of one measured batch: follow the forward pass, run each backward pass's plan, leave nothing behind."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_pergrad.backward.accumulator import NormAccumulator
from lightning_pergrad.backward.arrivals import GradientHooks
from lightning_pergrad.backward.backward_pass import BackwardPass, Grads
from lightning_pergrad.backward.losses import NO_LOSSES, ExampleLosses, LossReader
from lightning_pergrad.backward.options import Options
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import contain
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.compiled.client import GraphClient
from lightning_pergrad.engine.forward import ForwardTrace
from lightning_pergrad.engine.grad_hooks import may_reduce
from lightning_pergrad.engine.history import ModelHistory
from lightning_pergrad.engine.model import MeasuredModel
from lightning_pergrad.engine.passes import PassPlanner
from lightning_pergrad.engine.result import BatchResult, Coupling
from lightning_pergrad.factors.factor import wide_dtype
from lightning_pergrad.plan.topology import Root
from lightning_pergrad.rules.fused import known_functions_declared


class PassListener(Protocol):
    """Told of each measured backward pass. An error in here counts as one of ours, and never reaches training."""

    def before_pass(self) -> None: ...

    def expect(self, nodes: Mapping[str, Any]) -> None:
        """The pass, or a checkpoint's inside it, will bring these parameters' gradients to these nodes."""

    def after_pass(self) -> None:
        """DDP and FSDP have reduced the gradients by now."""


class Session:
    """Measures one batch between `open` and `close`.

    Args:
        names: The parameters to measure, among those of `model`.
        earlier: What `hold_factors` gave in another session of the same examples, whose shares this one adds to.
    """

    def __init__(
        self,
        model: MeasuredModel,
        history: ModelHistory,
        size: int,
        options: Options,
        names: Collection[str] | None = None,
        listener: PassListener | None = None,
        earlier: NormAccumulator | None = None,
    ) -> None:
        self.size, self.is_open, self.passes = size, False, 0
        self._model, self._history, self._listener = model, history, listener
        self._names = model.tensors.keys() if names is None else names
        self._grad_hooks = history.look_for_grad_hooks(model)
        options = dataclasses.replace(options, totals=True) if self._grad_hooks else options
        self._accumulator = earlier or NormAccumulator(size, options, history.checks.cancelling)
        self._holds_factors = False
        self._arrivals = GradientHooks(self._arrive, self._accumulator.fail)
        self._trace: ForwardTrace | None = None
        self._planner: PassPlanner | None = None
        self._watched: dict[Root, Any] = {}
        self._task: int | None = None
        self._pass: BackwardPass | None = None
        self._coupling, self._losses = Coupling(), NO_LOSSES
        self._reader: LossReader | None = None
        self._loss_scale: Tensor | None = None
        self._features: Tensor | None = None
        # One example's share is the whole gradient, and needs no tracing.
        self._is_traced = size > 1 or options.factors
        self._met_batch = self._read_batch = size == 1
        self._joins_at_watch = 0
        #: The parameters that a pass has reached which came to no watched loss.
        self._strayed: set[str] = set()
        self._unwatched, self._wrappers = Reason(Cause.UNWATCHED), contextlib.ExitStack()

    @torch_internals.not_compiled
    def open(self, batch: Batch, own: Sequence[Tensor]) -> None:
        """Start following the forward pass. The `own` tensors are the model's: its parameters and buffers."""
        self.is_open, history, trace = True, self._history, None
        try:
            history.begin_batch()
            self._wrappers.enter_context(known_functions_declared())
            history.graphs.exported |= history.checks.cancelling
            if self._is_traced:
                is_bare = not isinstance(self._model.model, torch.nn.Module)
                trace = self._trace = ForwardTrace(batch, is_bare, history.graphs)
                trace.tracer.sites = history.sites
                if history.replays and trace.tracer.anchors_foreign is None:
                    trace.replay_calls(self._run_backward, history.watches, history.checks.audits)
                trace.declare(own, list if history.graphs.met_compiled_code else self._model.blocks, history.blocks)
                trace.tracer.client = GraphClient(
                    history.graphs, self._accumulator.options, self._model.model, self._name_inputs
                )
                expect = None if self._listener is None else self._listener.expect
                self._planner = PassPlanner(
                    self._model, self._names, trace, history, self._accumulator, self._arrivals, expect
                )
            if trace is None or trace.guard is None:
                self._hook_every_parameter()
            self._model.begin(trace, batch, self._arrivals.hook)
            history.after_own_hooks()
            self.resume()
        except BaseException:
            self.close()
            raise

    @torch_internals.not_compiled
    def close(self) -> None:
        """Remove this batch's hooks and modes. Results stay readable."""
        trace, self.is_open = self._trace, False
        if trace is not None:
            if trace.tracer.client is not None:
                trace.tracer.client.close()
            trace.close()
            if self._history.graphs.met_compiled_code:
                self._model.stay_attached()
            self._history.learn(trace)
            self._history.graphs.exported |= self._accumulator.repeated
        self._end_pass()
        self._wrappers.close()
        self._model.end()
        self._arrivals.close()
        self._unwatch()
        if not self._holds_factors:
            self._accumulator.release()
        self._trace = self._planner = self._listener = None

    def hold_factors(self) -> NormAccumulator:
        """Keep this session's factors in its accumulator, until the caller releases that."""
        self._holds_factors = True
        self._accumulator.keep(self._names)
        return self._accumulator

    @torch_internals.not_compiled
    def pause(self) -> None:
        if self._trace is not None:
            self._trace.stop()

    @torch_internals.not_compiled
    def resume(self) -> None:
        if self._trace is not None:
            self._trace.start()

    @property
    def sees_every_operator(self) -> bool:
        return self._trace is not None and self._trace.guard is None

    def listen(self, listener: Callable[[str, list[Tensor], list[Any]], None]) -> None:
        """Tell `listener` of the name, the inputs and the results of each operator that is traced."""
        if self._trace is not None:
            self._trace.tracer.listener = listener

    def rows_of(self, tensor: Tensor) -> list[int] | None:
        """The example that owns each row of `tensor`, if each has exactly one."""
        return [0] * len(tensor) if self._trace is None else self._trace.hand_over([tensor]).rows_of(tensor, 0)

    def watch(self, loss: Tensor) -> None:
        """Measure the backward passes that go through `loss`, whoever starts them."""
        with torch_internals.without_function_modes():
            if loss.grad_fn is not None and Root(loss.grad_fn, loss.output_nr) not in self._watched:
                self._hook(loss, own_call=False)

    @torch_internals.not_compiled
    def backward(self, loss: Tensor, gradient: Tensor | None, **options: Any) -> None:
        """Run and measure `loss.backward`. Here `gradient` is part of the loss, and is not undone."""
        watched, self._watched = self._watched, {}
        self.pause()
        try:
            if loss.grad_fn is not None:
                self._hook(loss, own_call=True)
            self._run_backward(lambda: loss.backward(gradient, **options), [loss])
        finally:
            self._unwatch()
            self._watched = watched
            self._end_pass()
            self.resume()

    def _run_backward(self, run: Callable[[], Any], tensors: list[Tensor]) -> Any:
        """A pass that comes to no watched loss leaves its parameters with gradients that were not measured."""
        passes, result = self.passes, run()
        if self.passes == passes and self._planner is not None and self._task is None:
            try:
                self._accumulator.decline(names := self._planner.names_under(tensors), self._unwatched)
                self._strayed.update(names)
            except Exception as error:
                self._accumulator.blame(error, "following the graph")
        return result

    def _hook(self, loss: Tensor, own_call: bool) -> None:
        if (trace := self._trace) is not None:
            known = trace.note(loss)
            reasons = frozenset(map(self._history.sites.named, known.coupled))
            with trace.tracer.paused():
                self._coupling, self._read_batch = self._coupling.joined(reasons, trace.tracer), known.sampled
            self._joins_at_watch = trace.joins()
        root = Root(loss.grad_fn, loss.output_nr)
        with torch_internals.without_dispatch_modes():  # The loss may yet be divided in place.
            value = loss.detach().clone() if self._accumulator.options.losses else None
        self._history.before_own_hooks()
        self._watched[root] = root.node.register_prehook(
            functools.partial(contain, self._accumulator.fail, self._reach, root, own_call, value)
        )
        self._history.after_own_hooks()

    def _name_inputs(self, inputs: Sequence[Any]) -> list[str | None]:
        assert self._trace is not None
        names = self._model.name_inputs(self._trace, self._arrivals.hook, inputs)
        return (
            names if len(self._names) == len(self._model.tensors) else [n if n in self._names else None for n in names]
        )

    def _unwatch(self) -> None:
        while self._watched:
            self._watched.popitem()[1].remove()

    def _hook_every_parameter(self) -> None:
        for node, (name, leaf) in self._model.nodes().items():
            self._arrivals.hook(node, name, leaf)

    def _reach(self, root: Root, own_call: bool, value: Tensor | None, grads: Grads) -> None:
        """A backward pass has come to a watched loss."""
        if root not in self._watched:
            return
        is_new = torch_internals.running_pass() != self._task
        try:
            if is_new and not self._begin_pass():
                return
            if not own_call and (seed := grads[root.output]) is not None and seed.numel() == 1:
                # Of several, the largest is undone, and their ratios count as part of the loss.
                scale, other = seed.detach().reshape(()).to(wide_dtype(seed), copy=True), self._loss_scale
                self._loss_scale = scale if other is None else torch.where(scale.abs() > other.abs(), scale, other)
                if value is not None:
                    self._losses = self._losses.merged(ExampleLosses(total=scale * value))
            if is_new and self._trace is not None and self._planner is not None:
                self._plan(self._trace, self._planner, root, own_call).start(root.node, grads)
            elif is_new and value is not None:
                self._reader = LossReader.of_one_example(self._roots(root), root.node, grads, self._accumulator.blame)
        except Exception as error:
            self._end_pass()
            self._unwatched = self._accumulator.blame(error, "following the graph")
            self._hook_every_parameter()

    def _begin_pass(self) -> bool:
        # An inner `autograd.grad` runs through the same nodes, but into no `.grad`.
        if not torch_internals.pass_reaches_all_leaves() and not any(
            map(torch_internals.will_run, self._model.nodes())
        ):
            return False
        self._end_pass()
        self._forget_strays()
        self._task, self.passes = torch_internals.running_pass(), self.passes + 1
        self._history.before_own_hooks()
        torch_internals.at_end_of_pass(functools.partial(contain, self._accumulator.fail, self._end_pass))
        if self._trace is not None:
            self._trace.tracer.pause()
        if self._listener is not None:
            torch_internals.after_reduction(
                functools.partial(contain, self._accumulator.fail, self._attempt, self._listener.after_pass)
            )
            self._attempt(self._listener.before_pass)
        if torch_internals.pass_keeps_graph():
            self._accumulator.keep(self._names)
        if self._accumulator.options.sums:
            self._accumulator.checker.check(self._names)
        return True

    def _forget_strays(self) -> None:
        """An attack on the input leaves gradients that are then thrown away. Sharding may only have put them aside."""
        strayed, self._strayed = self._strayed, set()
        if strayed and not may_reduce():
            self._accumulator.forget({name for name in strayed if self._model.tensors[name].grad is None})

    def _plan(self, trace: ForwardTrace, planner: PassPlanner, first: Root, own_call: bool) -> BackwardPass:
        if not own_call and trace.joins() > self._joins_at_watch:
            planner.has_late_terms = True
            self._accumulator.checker.check(self._names)
            self._hook_every_parameter()
        self._pass = planner.outer_pass(self._roots(first), Reason(Cause.SHARED_NOISE) in self._coupling.certain)
        self._reader = self._pass.losses
        self._met_batch |= self._pass.plan.meets_batch
        return self._pass

    def _roots(self, first: Root) -> list[Root]:
        return [root for root in self._watched if root.node is first.node or torch_internals.will_run(root.node)]

    def _read_losses(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            self._losses = self._losses.merged(reader.close())

    def _end_pass(self) -> None:
        finished, was_running, self._pass, self._task = self._pass, self._task is not None, None, None
        if finished is not None:
            self._attempt(finished.close)
            self._losses = self._losses.merged(finished.graph_losses)
            self._features = finished.features if self._features is None else self._features
        if was_running:
            if self._planner is not None:
                self._attempt(self._planner.end_pass)
                certain = self._coupling.certain.union(self._planner.mixing, self._history.mixing)
                self._coupling = dataclasses.replace(self._coupling, certain=certain)
            self._attempt(self._read_losses)
            self._attempt(self._settle)
            self._history.after_own_hooks()
            if self._trace is not None:
                self._trace.tracer.unpause()

    def _settle(self) -> None:
        findings = self._accumulator.settle(pass_has_ended=self._task is None)
        self._history.checks.submit(findings, frozenset() if self._planner is None else self._planner.signatures)

    def _attempt(self, work: Callable[[], None]) -> None:
        with torch_internals.measuring():
            contain(self._accumulator.fail, work)

    def _arrive(self, name: str, leaf: Tensor, gradient: Tensor) -> None:
        accumulator = self._accumulator
        try:
            with torch_internals.measuring():
                if not self._is_traced and self._task is not None and name in self._names:
                    accumulator.add_whole(name, gradient)
                if name in self._names and not accumulator.arrive(name, gradient):
                    accumulator.decline([name], accumulator.failure or self._unwatched)
                    self._strayed.update([name] if self._task is None else ())
        except Exception as error:
            accumulator.decline([name], accumulator.blame(error, "the check of its gradient"))

    def result(self, names: Collection[str] | None = None) -> BatchResult:
        """The result so far, of all parameters or of these."""
        known = self._accumulator
        if self._task is not None:
            self._attempt(self._settle)
        if known.failure is not None:
            trained = [name for name in self._names if self._model.tensors[name].requires_grad]
            known.decline([*known.measured, *trained], known.failure)
        if not self._met_batch:
            known.decline(list(known.measured), Reason(Cause.NO_BATCH))
        measured, losses = known.names(names), self._losses
        if self._pass is not None:
            losses = losses.merged(self._pass.losses.so_far()).merged(self._pass.graph_losses)
        with torch_internals.without_function_modes():
            return BatchResult(
                size=self.size,
                names=measured,
                sq_norms=known.norms.read(measured),
                sq_totals=known.totals.read(measured) if known.options.totals else None,
                uncovered={name: why for name, why in known.uncovered.items() if names is None or name in names},
                slow={name: known.slow[name] for name in measured if name in known.slow} if known.slow else {},
                findings=tuple(known.findings),
                dtype=known.dtype,
                details=dict(known.details),
                sums=dict(known.checker.sums),
                coupling=self._coupling,
                loss_scale=self._loss_scale,
                read_batch=self._read_batch,
                grad_hooks=self._grad_hooks,
                features=self._features,
                losses=losses,
                sketches=None if known.sketcher is None else known.sketcher.total(measured),
            )

    def forget(self, names: Collection[str]) -> None:
        """These parameters' gradients were used or thrown away."""
        self._accumulator.forget(names)
        if not (self._accumulator.measured or self._accumulator.uncovered):
            self._losses, self._loss_scale = NO_LOSSES, None

    def take(self, names: Collection[str]) -> BatchResult:
        """The result of these parameters, after which the batch's next backward pass is of a new loss."""
        if result := self.result(names):
            self._accumulator.forget(names)
            self._features = None
            self._losses, self._loss_scale = NO_LOSSES, None
        return result

    @property
    def saw_second_pass(self) -> bool:
        """Whether some parameter has been reached by more than one backward pass."""
        return self._accumulator.saw_second_pass

    def take_errors(self) -> list[Exception]:
        """Our own errors since the last call. Each has left parameters uncovered."""
        errors = list(self._accumulator.errors)
        self._accumulator.errors.clear()
        return errors
