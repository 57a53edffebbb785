"""One backward pass: hooks on the nodes that a plan names, and the flow of factors from there to the leaves."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.backward import uses
from lightning_pergrad.backward.accumulator import NormAccumulator
from lightning_pergrad.backward.features import read_features
from lightning_pergrad.backward.handover import GraphCall, Handover
from lightning_pergrad.backward.losses import NO_LOSSES, LossReader
from lightning_pergrad.backward.reducers import GroupedReducer, LikeUses
from lightning_pergrad.backward.uses import FactorMaker, Outcome
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import contain, surround
from lightning_pergrad.base.reasons import Cause, Reason, Unmeasurable, operation_name
from lightning_pergrad.factors import Factor, Outer, combine, permute
from lightning_pergrad.factors.combined import Sum
from lightning_pergrad.factors.factor import Held
from lightning_pergrad.plan.cache import Analysis
from lightning_pergrad.plan.plan import Route, Site
from lightning_pergrad.plan.roles import Role
from lightning_pergrad.plan.topology import Leaf
from lightning_pergrad.rules.use import Outputs
from lightning_pergrad.tracing.addends import Addends
from lightning_pergrad.tracing.owners import Owners

Grads = Sequence[Tensor | None]
_PRODUCTS = frozenset({"MmBackward0", "AddmmBackward0"})
#: Given a checkpoint's function, its arguments, the parameters behind its inputs, and its outputs' owners.
Recompute = Callable[[Any, Sequence[Any], dict[int, list[str]], dict[int, Owners]], tuple[Any, "BackwardPass | Reason"]]
_AS_IS, _NOTHING = contextlib.nullcontext(), Outcome()


@dataclass(frozen=True)
class PassContext:
    """What a pass is given besides its graph."""

    accumulator: NormAccumulator
    maker: FactorMaker
    #: Runs and traces a reentrant checkpoint's forward pass, and gives its outputs and the pass for its graph.
    recompute: Recompute
    #: Whether the forward pass may have used `saved_tensors_hooks`, wrote to views unseen, and shared noise.
    packs: bool
    hidden_writes: bool
    shared_noise: bool
    #: Whether uses may wait to be reduced in groups.
    defers: bool
    #: Whether others have added hooks in this batch, which might write to a gradient in place.
    hooked: bool
    addends: Addends | None = None
    #: Whether the examples are single tokens, which will be put together into documents.
    by_token: bool = False
    #: Whether this step checks parameters.
    checks: bool = False
    #: The parameters whose factors compiled graphs are to hand over. A pass adds those that it has missed.
    exported: set[str] = dataclasses.field(default_factory=set)


class BackwardPass:
    """Measures the parameters among `nodes`. A reentrant checkpoint is a pass of its own, inside another.

    Args:
        ports: For an inner pass, the parameters behind each edge that leaves it for the outer graph.
    """

    def __init__(
        self, context: PassContext, nodes: list[Any], analysis: Analysis, ports: dict[int, list[str]] | None
    ) -> None:
        self.context, self.accumulator, self.maker, self.ports = context, context.accumulator, context.maker, ports
        self.plan, self.roles, self._grouping = analysis.plan, analysis.roles, analysis.grouping
        self.losses = LossReader(
            analysis.terms,
            self.maker.size,
            context.addends,
            self.maker.peeking,
            self.accumulator.blame,
            context.by_token,
        )
        #: For an inner pass, the factors of those edges.
        self.exported = Outcome()
        self.features: Tensor | None = None
        #: The terms that compiled graphs have read.
        self.graph_losses, self._terms = NO_LOSSES, analysis.terms
        self._nodes = nodes
        # An inner pass is closed after its graph has gone, and the nodes' metadata with it.
        self._graph_calls: list[GraphCall] = [nodes[site.place].metadata[GraphCall] for site in self.plan.graphs]
        self._reducer = GroupedReducer(self.accumulator, nodes, self.roles.owners)
        self._handles: list[Any] = []
        self._inner: dict[int, BackwardPass] = {}
        self._waiting: dict[int, int] = {}
        self._inbox: dict[int, list[tuple[int, Held[Factor]]]] = {}

    def names(self, leaves: Iterable[Leaf]) -> list[str]:
        """The parameters at these leaves."""
        ports = self.ports or {}
        return [name for leaf in leaves for name in ([leaf] if isinstance(leaf, str) else ports[leaf])]

    def _names_at(self, site: Site) -> list[str]:
        return self.names(leaf for route in site.routes for leaf in route.leaves)

    def start(self, running: Any = None, grads: Grads = ()) -> None:
        """Put the hooks in place. Those of the node that is `running` have been called already, so call ours here."""
        plan, partial = self.plan, functools.partial
        self.accumulator.add_order(self._grouping.order)
        hooks: list[tuple[int, Any]] = [(place, self._flush) for place in plan.barriers]
        hooks += [(site.place, partial(self._visit, site)) for site in self._grouping.others]
        hooks += self._start_groups(running)
        hooks += [(site.place, partial(self._enter_checkpoint, site)) for site in plan.checkpoints]
        if self.ports is None and self._reads_losses():
            self.losses.start(self._nodes, running, grads)
        if self.accumulator.options.features and self.ports is None and plan.last_use is not None:
            hooks.append((plan.last_use.place, partial(self._read_features, plan.last_use)))
        for site in plan.seeds:
            if site.role is Role.LEAF:
                self.accumulator.decline(self.names([plan.leaves[site.place]]), Reason(Cause.APART))
            else:
                hooks.append((site.place, partial(self._seed, site)))
        nodes, fail = self._nodes, self.accumulator.fail
        self._handles += [nodes[site.place].register_hook(partial(self._leave_graph, site)) for site in plan.graphs]
        self._handles += [
            nodes[place].register_prehook(partial(contain, fail, hook))
            for place, hook in hooks
            if nodes[place] is not running
        ]
        for place, hook in hooks:
            if nodes[place] is running:
                hook(grads)

    def _reads_losses(self) -> bool:
        options = self.accumulator.options
        if options.losses or not options.pooling:
            return options.losses
        return self.losses.read_pooling(self._nodes).needs_weights or bool(self._terms.graphs)

    def _start_groups(self, running: Any) -> list[tuple[int, Any]]:
        """Hand the reducer the uses that are needed for their norms alone. Returns the hooks that are still needed."""
        context, reducer, partial = self.context, self._reducer, functools.partial
        special = None if context.shared_noise or not context.defers else self.accumulator.special()
        hooks: list[tuple[int, Any]] = []
        for group in self._grouping.groups:
            hooks += [(site.place, partial(self._visit, site)) for site in reducer.admit(group, special)]
        for like in reducer.admitted:
            if context.hooked or running in like.nodes or (context.packs and torch_internals.any_is_packed(like.nodes)):
                hooks += [(place, partial(self._hand_over, like, k)) for k, place in enumerate(like.group.places)]
            else:
                like.hook_all()
        return hooks + [(place, self._flush) for place in reducer.places_to_flush()]

    def close(self) -> None:
        """Reduce what waits, remove the hooks and let go of the graph."""
        for inner in self._inner.values():
            inner.close()
        for handle in self._handles:
            handle.remove()
        while self._graph_calls:
            self._graph_calls.pop().arrived.clear()
        self._nodes.clear()
        self._handles, self._inner, self._inbox = [], {}, {}
        with contextlib.closing(self._reducer):
            self._flush()

    def _flush(self, _: Grads = ()) -> None:
        with torch_internals.measuring():
            self._reducer.flush()

    def _hand_over(self, like: LikeUses, member: int, grads: Grads) -> None:
        """The careful way: a checkpoint is to recompute what the node saved, or a hook may write to the gradient."""
        site, grad = like.group.sites[member], grads[0]
        if grad is None:
            return
        try:
            with self._peeking(site):
                like.take_one(member, grad.clone() if self.context.hooked and like.waits else grad)
        except Exception as error:
            self._flow(site, Outcome.failed(site, self.accumulator.blame(error, site.name)))

    def _peeking(self, site: Site) -> contextlib.AbstractContextManager[None]:
        return self.maker.peeking(self._nodes[site.place]) if self.context.packs else _AS_IS

    def _visit(self, site: Site, grads: Grads) -> None:
        may_fuse = not torch.is_grad_enabled() and site.place not in self._grouping.sharing
        with torch_internals.measuring():
            outcome = self._attempt(site, self._meet, Outputs(grads, self.roles.owners[site.place]), may_fuse)
            self._flow(site, outcome)
        if outcome.substitute is not None:
            outcome.substitute.start()

    def _doubt_sum(self, site: Site, flag: Tensor) -> None:
        self.accumulator.checker.doubt(self._names_at(site), Reason(Cause.WRONG_KERNEL), flag)

    def _meet(self, node: Any, site: Site, outputs: Outputs, may_fuse: bool) -> Outcome:
        record, given = self.roles.records[site.place], outputs.given()
        if not given:
            return Outcome()
        if self.context.shared_noise and not (record and all(value.sampled for _, value in record.values)):
            raise Unmeasurable(Cause.NOISE)
        for output, grad in given.items():
            if grad.is_complex():
                raise Unmeasurable(Cause.COMPLEX)
            self.accumulator.note_dtype(grad.dtype)
            if outputs.owners[output].shared and site.role is Role.OWNED:
                reason = uses.why_unowned(record, Cause.UNOWNED_ROWS)._replace(where=operation_name(site.name))
                flag = uses.has_unowned_gradient(grad, outputs.owners[output])
                self.accumulator.checker.doubt(self._names_at(site), reason, flag)
        if site.role is Role.POOLED:
            return self.maker.at_pooled(node, site, outputs, self.roles.records)
        return self.maker.at_use(node, site, outputs, functools.partial(self._doubt_sum, site) if may_fuse else None)

    def _read_features(self, site: Site, grads: Grads) -> None:
        node, owners, grad = self._nodes[site.place], self.roles.owners[site.place], grads[0]
        try:
            with torch_internals.measuring(), self._peeking(site):
                if grad is not None and self.features is None:
                    self.features = read_features(node, owners[0], grad, self.maker.size, self.context.by_token)
        except Exception as error:
            self.accumulator.blame(error, "the sketches")

    def _seed(self, site: Site, grads: Grads) -> None:
        """The loss itself depends on no example."""
        record, leaves = self.roles.records[site.place], self.plan.chains[site.place]
        with torch_internals.measuring():
            for output in site.seeded:
                if (grad := grads[output]) is not None:
                    is_whole_loss = site.alone and self.ports is None
                    share = self.maker.shared_equally(grad, uses.is_own(record, output)) if is_whole_loss else None
                    self._hold(site.place, output, share or Reason(Cause.APART), leaves)
            if self._count_down(site):
                self._flow(site, self._settle(site, []))

    def _attempt(self, site: Site, work: Callable[..., Outcome], *arguments: Any) -> Outcome:
        node = self._nodes[site.place]
        try:
            if self.context.hidden_writes and site.name.endswith("CopySlices"):
                raise Unmeasurable(Cause.HIDDEN_WRITE)
            with self._peeking(site):
                return work(node, site, *arguments)
        except Exception as error:
            return Outcome.failed(site, self.accumulator.blame(error, site.name))

    def _flow(self, start: Site, outcome: Outcome) -> None:
        """Send factors towards the leaves, as far as nothing else is awaited. None of those nodes has run yet."""
        ready = [(start, outcome)]
        while ready:
            site, outcome = ready.pop()
            for route in outcome.slow:
                self.accumulator.mark_slow(self.names(route.leaves), site.name)
            for route in site.routes:
                target, result = self.plan.sites[route.place], outcome.results.get(route.input)
                if isinstance(result, Reason):
                    where = "" if result.cause is Cause.FAILED else result.where or operation_name(site.name)
                    self._decline(route.leaves, result._replace(where=where))
                    result = None
                elif result is not None and route.transposed:
                    result = self._transposed(site, route, result)
                if target.expected == 1 or self._count_down(target):
                    settled = self._settle(target, [] if result is None else [(route.output, result)])
                    ready += [(target, settled)] if target.routes else ()
                elif result is not None:
                    self._hold(route.place, route.output, result, route.leaves)

    def _transposed(self, site: Site, route: Route, factor: Factor) -> Factor:
        if type(factor) is Outer and site.name in _PRODUCTS:
            return factor.transposed()
        shape = torch_internals.input_shape(self._nodes[site.place], route.input)
        return permute(factor, shape, range(len(shape))[::-1])

    def _count_down(self, site: Site) -> bool:
        left = self._waiting[site.place] = self._waiting.get(site.place, site.expected) - 1
        return not left

    def _hold(self, place: int, output: int, result: Factor | Reason, leaves: Collection[Leaf]) -> None:
        """A factor that must wait for another use outlives the node that made it."""
        if self.accumulator.uncovered and self.accumulator.uncovered.keys() >= set(self.names(leaves)):
            return
        try:
            if isinstance(result, Factor):
                lasting = self.accumulator.lasting(result)
                (held := self._inbox.setdefault(place, [])).append((output, Held(lasting, lasting.tensors())))
                self._bound(held)
                return
        except Exception as error:
            result = self.accumulator.blame(error, "the fallback")
        assert isinstance(result, Reason)
        self._decline(leaves, result)

    def _bound(self, held: list[tuple[int, Held[Factor]]]) -> None:
        """A head that is applied in chunks to save memory must not have all of its chunks' gradients kept."""
        later = sum([tensor.nbytes for _, each in held[1:] for tensor in each.tensors]) if len(held) & 3 == 2 else 0
        if later > self.accumulator.options.max_bytes and all(k == held[0][0] and each.is_intact for k, each in held):
            output, factors = held[0][0], [each.value for _, each in held]
            held.clear()
            formed = self.accumulator.formed(Sum(factors))
            held.append((output, Held(formed, formed.tensors())))

    def _decline(self, leaves: Collection[Leaf], reason: Reason) -> None:
        if reason.cause is Cause.UNTRACED:  # A raw kernel's result looks like data from outside.
            hidden = Reason(Cause.LOST, "a custom function computes its result out of PyTorch's sight")
            self.accumulator.decline(self.names(self.plan.behind_custom_code.intersection(leaves)), hidden)
        self.accumulator.decline(self.names(leaves), reason)

    def _settle(self, site: Site, factors: list[tuple[int, Factor]]) -> Outcome:
        """Every use of a leaf or of a batch-free node has reported: add them up, and record or pass on the sum."""
        leaf = self.plan.leaves.get(site.place)
        try:
            if held := self._inbox.pop(site.place, None):
                if not all(each.is_intact for _, each in held):
                    raise Unmeasurable(Cause.OVERWRITTEN)
                factors = [(output, each.value) for output, each in held] + factors
            if not factors:
                return _NOTHING
            if leaf is None:
                sums = {k: combine([f for output, f in factors if output == k]) for k in dict(factors)}
                return self._attempt(site, self.maker.through, sums)
            factor = combine([factor for _, factor in factors])
            if isinstance(leaf, str):
                self.accumulator.add(leaf, factor, [factor for _, factor in factors])
            else:
                self.exported.results[leaf] = self.accumulator.lasting(factor)
        except Exception as error:
            reason = self.accumulator.blame(error, "the reduction of its factors")
            self.accumulator.decline(self.names(self.plan.chains[site.place] if leaf is None else [leaf]), reason)
        return _NOTHING

    def reduced_inside(self) -> set[str]:
        """The parameters of which a compiled graph gives only the norms."""
        found: set[str] = set()
        for site in self.plan.graphs:
            exported = self._nodes[site.place].metadata[GraphCall].exported_edges()
            found.update(self.names(leaf for r in site.routes if r.input not in exported for leaf in r.leaves))
        return found

    def _leave_graph(self, site: Site, grads: Grads, _: Grads) -> Grads:
        """A compiled graph has run, and has measured its own uses. Its results go no further."""
        passed = list(grads)
        contain(self.accumulator.fail, self._take_results, site, passed)
        return tuple(passed)

    def _take_results(self, site: Site, grads: list[Tensor | None]) -> None:
        context, call = self.context, self._nodes[site.place].metadata[GraphCall]
        handover = Handover(call, grads, self.accumulator.options)
        with torch_internals.measuring():
            routes = handover.record_norms(site, self.plan, self.accumulator, context.checks)
            outcome = Outcome({r.input: found for r in routes if (found := handover.factor(r.input)) is not None})
            missed = (route for route in routes if isinstance(outcome.results.get(route.input), Reason))
            context.exported.update(self.names(leaf for route in missed for leaf in route.leaves))
            self._flow(dataclasses.replace(site, routes=routes, name="a compiled graph"), outcome)
            if site.place in self._terms.graphs:
                self.graph_losses = self.graph_losses.merged(handover.unpack(call.outline.losses))
            if self.accumulator.options.features and self.features is None:
                self.features = handover.unpack(call.outline.features)

    def _enter_checkpoint(self, site: Site, _: Grads) -> None:
        """A reentrant checkpoint builds its graph now. Follow that forward pass, and measure it on its own."""
        node, ports = self._nodes[site.place], {route.input: self.names(route.leaves) for route in site.routes}
        function, failure = node.run_function, [Reason(Cause.UNWATCHED)]
        self._flush()

        def traced(run: Callable[..., Any], *args: Any) -> Any:
            node.run_function = function
            outputs, inner = self.context.recompute(run, args, ports, self.roles.owners[site.place])
            if isinstance(inner, Reason):
                failure.append(inner)
            else:
                self._inner[site.place] = inner
                inner.start()
            return outputs

        def finished(*_: Grads) -> None:
            if (inner := self._inner.pop(site.place, None)) is not None:
                inner.close()
            with torch_internals.measuring():
                self._flow(site, inner.exported if inner else Outcome.failed(site, failure[-1]))

        node.run_function = functools.partial(surround, self.accumulator.fail, function, traced)
        self._handles.append(node.register_hook(functools.partial(contain, self.accumulator.fail, finished)))
