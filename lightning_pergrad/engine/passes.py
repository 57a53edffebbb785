"""Getting a backward pass ready: finding its plan, and deciding what to check and to keep."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.backward.accumulator import NormAccumulator
from lightning_pergrad.backward.arrivals import GradientHooks, hooked_leaves
from lightning_pergrad.backward.backward_pass import BackwardPass, PassContext
from lightning_pergrad.backward.saved import peeking
from lightning_pergrad.backward.uses import FactorMaker
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.reasons import Cause, Reason, Unmeasurable
from lightning_pergrad.base.torch_internals import grad_hooks
from lightning_pergrad.engine.forward import ForwardTrace
from lightning_pergrad.engine.grad_hooks import may_reduce
from lightning_pergrad.engine.history import ModelHistory
from lightning_pergrad.engine.mixing import MixingWatch
from lightning_pergrad.engine.model import MeasuredModel
from lightning_pergrad.plan.cache import PLANS, Analysis
from lightning_pergrad.plan.plan import Signature
from lightning_pergrad.plan.topology import Graph, Leaf, Root, walk
from lightning_pergrad.tracing.owners import NOBODY, Owners, uniform


class PassPlanner:
    """Makes the passes of one batch, for the parameters of `model` that have these `names`.

    Args:
        expect: Told of the nodes at which each pass's gradients will arrive.
    """

    def __init__(
        self,
        model: MeasuredModel,
        names: Collection[str],
        trace: ForwardTrace,
        history: ModelHistory,
        accumulator: NormAccumulator,
        arrivals: GradientHooks,
        expect: Callable[[Mapping[str, Any]], None] | None,
    ) -> None:
        self._model, self._names, self._trace, self._history = model, names, trace, history
        self._accumulator, self._arrivals, self._expect = accumulator, arrivals, expect
        #: The signatures of all passes so far.
        self.signatures: frozenset[Signature] = frozenset()
        #: Whether another term has joined the watched loss, and may use parameters in ways that are not seen here.
        self.has_late_terms = False
        #: The hooks that have mixed the examples' gradients.
        self.mixing: set[Reason] = set()
        self._watches: list[MixingWatch] = []

    def outer_pass(self, roots: Sequence[Root], shared_noise: bool) -> BackwardPass:
        return self._make(self._walk(roots, {}), None, shared_noise)

    def names_under(self, tensors: Sequence[Tensor]) -> list[str]:
        """The parameters to which a backward pass from these tensors has brought a gradient."""
        roots = [Root(*torch.autograd.graph.get_gradient_edge(t)[:2]) for t in tensors if t.requires_grad]
        graph = self._walk(roots, {})
        named = ((name, graph.nodes[place]) for place, name in graph.leaves.items() if isinstance(name, str))
        return [name for name, node in named if node in self._model.stand_ins or node.variable.grad is not None]

    def _walk(self, roots: Sequence[Root], ports: Mapping[int, int]) -> Graph:
        names, name_of = self._names, self._model.names.get
        running = None if torch_internals.pass_reaches_all_leaves() else self._model.nodes()
        if running is not None:
            names = {name for node, (name, _) in running.items() if name in names and torch_internals.will_run(node)}

        def find(leaves: Iterable[Tensor]) -> list[Leaf | None]:
            keys = list(map(id, leaves))
            found = zip(keys, map(name_of, keys), strict=True)
            return [name if name in names else ports.get(key) for key, name in found]

        known = {node: name if name in names else None for node, (name, _) in self._model.stand_ins.items()}
        return walk(roots, known, find)

    def _make(self, graph: Graph, ports: dict[int, list[str]] | None, shared_noise: bool) -> BackwardPass:
        trace, tracer, options = self._trace, self._trace.tracer, self._accumulator.options
        if tracer.error is not None:
            raise tracer.error
        signature, before = trace.signature(graph.nodes), (PLANS.plans_made, PLANS.roles_assigned)
        analysis = PLANS.get(graph, signature, lambda: trace.records(graph.nodes))
        trace.was_new |= PLANS.plans_made > before[0] or (PLANS.roles_assigned > before[1] and not trace.may_differ)
        if tracer.tokens is not None:
            analysis = analysis.resolved(graph.nodes, tracer.tokens.resolve)
        trace.check_blocks(analysis.arguments, graph.nodes)
        if not self._history.explains_writes(trace):
            raise Unmeasurable(Cause.LOOSE_OPERATOR)
        context = PassContext(
            self._accumulator,
            FactorMaker(tracer.size, options.fallback, peeking),
            functools.partial(self._recompute, shared_noise),
            packs=trace.packs,
            hidden_writes=tracer.hidden_writes,
            shared_noise=shared_noise,
            defers=options.defers,
            hooked=self._history.hooks_in_batch,
            addends=tracer.addends,
            checks=bool(analysis.plan.graphs and list(self._history.checks.due(analysis.plan))),
            exported=self._history.graphs.exported,
        )
        backward = BackwardPass(context, graph.nodes, analysis, ports)
        self._watch_mixing(graph.nodes, analysis)
        self._prepare(backward, graph.nodes)
        return backward

    def _watch_mixing(self, nodes: Sequence[Any], analysis: Analysis) -> None:
        history, trace, fail = self._history, self._trace, self._accumulator.fail
        if history.hooks_in_batch:
            trace.tracer.look_for_hooks()
            self._watches.append(watch := MixingWatch(trace.tracer.size, self.mixing, fail))
            watch.watch_hooks(nodes, analysis.roles, trace.tracer.hook_tables.values())
        # A custom backward is the same code on every step, and one that calls compiled code must not be followed.
        if (
            analysis.plan.barriers
            and (trace.was_new or history.checks.rechecks)
            and not history.graphs.met_compiled_code
        ):
            self._watches.append(watch := MixingWatch(trace.tracer.size, history.mixing, fail))
            watch.watch_functions(nodes, analysis.roles)

    def end_pass(self) -> None:
        while self._watches:
            self._watches.pop().close()

    def _recompute(
        self,
        shared_noise: bool,
        function: Any,
        args: Sequence[Any],
        ports: dict[int, list[str]],
        owners: dict[int, Owners],
    ) -> tuple[Any, BackwardPass | Reason]:
        """A reentrant checkpoint builds its graph during the backward pass."""
        with self._trace.inside_backward():
            result = function(*args)
            self._trace.stop()
            try:
                roots = []
                for index, output in enumerate([result] if isinstance(result, Tensor) else result):
                    if isinstance(output, Tensor) and output.requires_grad:
                        self._trace.note(output)
                        node = torch.autograd.graph.get_gradient_edge(output).node
                        roots.append(Root(node, output.output_nr, owners.get(index, uniform(NOBODY, output.ndim))))
                tensors = [arg for arg in args if isinstance(arg, Tensor)]
                graph = self._walk(roots, {id(tensors[index]): index for index in ports})
                return result, self._make(graph, ports, shared_noise)
            except Exception as error:
                return result, self._accumulator.blame(error, "a checkpoint")

    def _prepare(self, backward: BackwardPass, nodes: Sequence[Any]) -> None:
        plan, accumulator, history = backward.plan, self._accumulator, self._history
        checker, is_inner = accumulator.checker, backward.ports is not None
        arrivals = dict(zip(plan.parameters, map(nodes.__getitem__, plan.parameters.values()), strict=True))
        leaves = dict(zip(arrivals, self._model.leaves_at(arrivals.values()), strict=True))
        self.signatures = self.signatures | plan.signatures if self.signatures else plan.signatures
        checker.check(history.checks.due(plan))
        if history.hooks_in_batch if self._trace.guard is None else self._trace.guard.hooked_weights:
            checker.check(leaves)
        if plan.graphs and checker.names:
            history.checks.waive(plan, unseen := backward.reduced_inside())
            checker.names -= set() if self.has_late_terms else unseen
        # A hook may change a gradient after the shares are taken, and a custom backward may not be linear.
        checker.check(itertools.compress(leaves, map(grad_hooks, leaves.values())))
        checker.check(backward.names(plan.behind_custom_code))
        if history.may_have_hooks or history.hooks_in_batch or is_inner:
            checker.check(hooked := backward.names(hooked_leaves(plan, nodes, history.hooks_in_batch or is_inner)))
            history.found_hooks([*hooked, *history.hooked] if is_inner else hooked)
        if plan.checkpoints or is_inner:
            # Each checkpoint that reads a leaf accumulates into it separately.
            reads = self._trace.tracer.hidden_reads
            accumulator.keep(name for name, leaf in leaves.items() if len(reads.get(id(leaf), ())) > is_inner)
        watched = checker.names.intersection(leaves)
        if accumulator.options.totals:
            may_change = history.grad_hooks or history.hooks_in_batch or may_reduce()
            staying = {} if may_change or not accumulator.options.defers else _left_in_grad(leaves)
            accumulator.read_grads_later(staying)
            watched.update(leaves.keys() - staying.keys())
        for name in watched:
            self._arrivals.hook(arrivals[name], name, leaves[name])
        if plan.barriers and not is_inner:  # A custom backward may run a pass of its own.
            for node, (name, leaf) in self._model.nodes().items():
                self._arrivals.hook(node, name, leaf)
        if self._expect is not None:
            self._expect(arrivals)


def _left_in_grad(leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The leaves whose `.grad` will hold this pass's gradient and nothing else."""
    return {name: leaf for name, leaf in leaves.items() if leaf.grad is None}
