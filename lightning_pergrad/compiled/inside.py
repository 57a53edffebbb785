"""One graph as a pass of its own, on the compiler's fake tensors: what we compute here becomes part of the graph."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_pergrad.backward.backward_pass import BackwardPass, PassContext
from lightning_pergrad.backward.handover import GraphResults
from lightning_pergrad.backward.losses import count_parts, counted_by_example
from lightning_pergrad.backward.saved import peeking
from lightning_pergrad.backward.uses import FactorMaker
from lightning_pergrad.base.reasons import Cause, Reason, Unmeasurable
from lightning_pergrad.base.torch_internals import hint, version
from lightning_pergrad.compiled.by_token import TokenTracer, require_tokens_apart
from lightning_pergrad.compiled.collector import Collector
from lightning_pergrad.compiled.flow import Flow, FlowFinder
from lightning_pergrad.compiled.parcel import Parcel
from lightning_pergrad.compiled.request import (
    Along,
    Numbering,
    Pattern,
    PortableLabel,
    Request,
    holds_at_any_size,
    pattern_of,
)
from lightning_pergrad.plan.cache import Analysis
from lightning_pergrad.plan.grouping import Grouping
from lightning_pergrad.plan.plan import make_plan
from lightning_pergrad.plan.roles import Role, Roles, assign_roles
from lightning_pergrad.plan.terms import TermPlan, plan_terms
from lightning_pergrad.plan.topology import Graph, Root, Topology, walk
from lightning_pergrad.tracing.owners import Owners
from lightning_pergrad.tracing.tracer import Tracer, base_id


class GraphEffect(NamedTuple):
    """What a graph does to ownership."""

    outputs: tuple[PortableLabel | None, ...]
    #: The inputs that it writes to.
    written: tuple[tuple[int, PortableLabel], ...]
    #: Who reads the inputs whose elements have no owner yet.
    reads: tuple[tuple[int, Pattern], ...]
    #: The outputs that are losses whose terms are read, each with the inputs that are losses added to it.
    terms: tuple[tuple[int, tuple[int, ...]], ...]
    flow: Flow
    #: The number of counts that it takes.
    counts: int
    #: Those, and one more if it gives the reach of its attention's masks.
    extra_outputs: int
    #: The graph, and the owners at its uses.
    uses: Hashable
    holds_at_any_size: bool


class _BatchSize(torch.SymInt):
    """Symbolic in shapes. Tables of owners are made at its present value, so a plain integer is held against that."""

    def __eq__(self, other: object) -> Any:
        return hint(self) == other if type(other) is int else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return hint(self) != other if type(other) is int else super().__ne__(other)

    __hash__ = None  # type: ignore[assignment]


class InnerPass:
    """Runs `module` under a tracer of its own, and plans the backward pass from its outputs to its inputs."""

    def __init__(
        self,
        module: torch.fx.GraphModule,
        request: Request,
        size: int,
        inputs: Sequence[Any],
        table: Tensor | None = None,
    ) -> None:
        self._table, self._shapes = table, {str(position): inputs[position].shape for position in request.measured}
        self._request, self._size = request, _size_of(request, inputs, size)
        self._tracer = TokenTracer(size) if request.by_token else Tracer(size)
        self._bounds: Tensor | None = inputs[-1] if request.by_token else None
        inputs = inputs[:-1] if request.by_token else inputs
        tracer, labelled, numbering = self._tracer, dict(request.labelled), Numbering(size)
        tracer.follows_fakes = True
        tracer.listener = finder = FlowFinder(inputs, labelled)
        tracer.counts += [None] * request.counts  # type: ignore[list-item]
        tracer.declare(each for each in inputs if isinstance(each, Tensor))
        for position, known in labelled.items():
            known.put(inputs[position], tracer.labels, numbering)
        edges = {k: get_gradient_edge(x) for k, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
        self.edges = list(edges.values())
        unowned = [
            k for k in edges if k in labelled and not (o := tracer.labels.owners(inputs[k])).complete and not o.pooled
        ]
        derived = {position for position in unowned if tracer.labels.owners(inputs[position]).free}
        data = {k: tracer.labels.owners(inputs[k]) for k in edges if k in labelled and k not in derived}
        given, versions = list(inputs), {position: version(inputs[position]) for position in labelled}
        with tracer.running(), contextlib.closing(tracer):
            for position in unowned:  # A node of its own, which learns who reads it.
                given[position] = inputs[position].view_as(inputs[position])
            entries = {position: given[position].grad_fn for position in unowned}
            self.outputs = list(torch.fx.Interpreter(module).run(*given))
        if tracer.error is not None:
            raise Unmeasurable(Cause.VALUES) from tracer.error
        written = [
            k for k in labelled if version(inputs[k]) != versions[k] or base_id(inputs[k]) in tracer.activity.written
        ]
        ends = [*self.outputs, *(inputs[position] for position in written)]
        self.roots = [end for end in ends if isinstance(end, Tensor) and end.requires_grad]
        reads = self._plan({edge.node: position for position, edge in edges.items()}, derived, entries, data)
        found = [PortableLabel.of(end, tracer.labels, numbering) if isinstance(end, Tensor) else None for end in ends]
        counts = tracer.counts[request.counts :]
        if isinstance(tracer, TokenTracer):
            require_tokens_apart(labelled.values(), filter(None, found))
            self.extra_outputs = [*(counted_by_example(count, self._size) for count in counts), *tracer.reach()]
        else:
            self.extra_outputs = [count_parts(count, self._size) for count in counts]
        analysis = self._analysis
        owners = [
            pattern_of(each, size) for site in analysis.plan.uses for each in analysis.roles.owners[site.place].values()
        ]
        patterns = [*owners, *reads.values(), *(known.pattern for known in (*found, *labelled.values()) if known)]
        self.effect = GraphEffect(
            tuple(found[: len(self.outputs)]),
            tuple(zip(written, filter(None, found[len(self.outputs) :]), strict=True)),
            tuple(reads.items()),
            tuple(self._terms.items()),
            finder.flow(self.outputs),
            len(counts),
            len(self.extra_outputs),
            (analysis.roles.roles, tuple(owners)),
            all(map(holds_at_any_size, patterns)),
        )

    def _plan(
        self, inputs: dict[Any, int], derived: set[int], entries: dict[int, Any], given: dict[int, Owners]
    ) -> dict[int, Pattern]:
        """Each input that is measured, or computed from weights alone, is a leaf that is named by its position."""
        tracer, ports = self._tracer, derived.union(self._request.measured)
        for root in self.roots:
            tracer.note(root)
        known = {node: str(position) if position in ports else None for node, position in inputs.items()}
        graph = walk(
            [Root(*get_gradient_edge(root)[:2]) for root in self.roots], known, lambda leaves: [None for _ in leaves]
        )
        topology, places = Topology(graph), {node: place for place, node in enumerate(graph.nodes)}
        roles = assign_roles(topology, graph, [node.metadata.get(tracer.key) for node in graph.nodes])
        reads = {}
        for position, place in ((position, places[node]) for position, node in entries.items() if node in places):
            if roles.roles[place] == Role.OWNED:
                reads[position] = pattern_of(roles.owners[place][0], tracer.size)
                topology.leaves[topology.inputs[place][0].source] = None
        plan = make_plan(topology, roles.roles)
        if plan.seeds:
            raise Unmeasurable(Cause.WEIGHT_OUTPUT)
        self._nodes, self._derived = graph.nodes, derived
        self._analysis = Analysis(
            plan, roles, Grouping((), plan.uses, {}), self._plan_terms(graph, roles, inputs, given)
        )
        return reads

    def _plan_terms(self, graph: Graph, roles: Roles, inputs: dict[Any, int], given: dict[int, Owners]) -> TermPlan:
        """Any scalar output may be the loss, or a part of it. One that is not gets no gradient, and so no terms."""
        self._terms: dict[int, tuple[int, ...]] = {}
        places, kinds, owners = (
            {node: k for k, node in enumerate(graph.nodes)},
            bytearray(roles.roles),
            list(roles.owners),
        )
        stops = {node for node in graph.nodes if inputs.get(node) in given}
        for node in stops:
            own = given[inputs[node]]
            kinds[places[node]], owners[places[node]] = Role.POOLED if own.pooled else Role.OWNED, {0: own}
        roles, roots = Roles(bytes(kinds), owners, roles.records), []
        for position, output in enumerate(self.outputs if self._request.options.losses else ()):
            if isinstance(output, Tensor) and output.requires_grad and self._tracer.labels.owners(output).pooled:
                root = places[get_gradient_edge(output).node], output.output_nr
                if (alone := plan_terms(graph.nodes, [root], roles, stops)).unreadable is None:
                    self._terms[position] = tuple(sorted(inputs[graph.nodes[place]] for place in alone.reached))
                    roots.append(root)
        return plan_terms(graph.nodes, roots, roles, stops) if roots else TermPlan()

    @property
    def has_symbolic_size(self) -> bool:
        return isinstance(self._size, _BatchSize)

    @property
    def has_backward(self) -> bool:
        """Whether the backward pass has anything to tell."""
        plan = self._analysis.plan
        return bool(plan.leaves or self.effect.reads or self._terms)

    def start(self) -> None:
        """Put the hooks on the graph's nodes."""
        plan = self._analysis.plan
        exported = {str(position) for position in (*self._request.exported, *self._derived)}
        exported.update(map(str, plan.behind_custom_code))
        self._collector = Collector(self._size, self._request, exported, self._table, self._shapes, self._bounds)
        maker = FactorMaker(self._size, fallback=False, peeking=peeking)
        labelled = (known for known in self.effect.outputs if known is not None)
        if any(Reason(Cause.SHARED_NOISE) in known.coupled for known in labelled):
            raise Unmeasurable(Cause.SHARED_NOISE)
        context = PassContext(
            self._collector,
            maker,
            _no_checkpoint,
            packs=self._tracer.packs,
            hidden_writes=self._tracer.hidden_writes,
            shared_noise=False,
            defers=False,
            hooked=False,
            addends=self._tracer.addends,
            by_token=self._request.by_token,
        )
        self._pass = BackwardPass(context, self._nodes, self._analysis, None)
        self._pass.start()

    def finish(self) -> Parcel:
        """The results, once every node has run."""
        self._pass.close()
        collector = self._collector
        if collector.errors:
            raise collector.errors[0]
        if reason := next(iter(collector.uncovered.values()), None):
            raise Unmeasurable(Cause.SLOW, reason.where) if reason.cause is Cause.NO_RULE else Unmeasurable(*reason)
        if collector.checker.has_doubts:
            raise Unmeasurable(Cause.UNOWNED_ROWS)
        factors = collector.exports()
        diagonals = {name: diagonal for name, diagonal in collector.diagonals.items() if name not in factors}
        rows = [*collector.sq_norms.values(), *diagonals.values()]
        results = GraphResults(
            reduced=tuple(map(int, collector.sq_norms)),
            by_gram=tuple(map(int, diagonals)),
            table=torch.stack(rows) if rows else None,
            sketches=torch.stack(list(collector.sketches.values())) if collector.sketches else None,
            factors={int(name): factor for name, factor in factors.items()},
            losses=self._pass.losses.close(),
            features=collector.pooled(self._pass.features),
            dtype=collector.dtype,
        )
        return Parcel(results)


def _no_checkpoint(*_: Any) -> NoReturn:
    raise Unmeasurable(Cause.NOT_FAKE, "it has a reentrant checkpoint")


def _size_of(request: Request, inputs: Sequence[Any], size: int) -> Any:
    """The number of examples, as a symbol if an input's shape has one for it."""
    sizes = (inputs[k].shape[known.pattern.dim] for k, known in request.labelled if isinstance(known.pattern, Along))
    found: Any = next((each for each in sizes if hint(each) == size), size)
    return _BatchSize(found.node) if isinstance(found, torch.SymInt) else size


class _Collect(torch.autograd.Function):
    """Made before any other node, and so run after them all. Its output only serves to find the compiled node."""

    @staticmethod
    def forward(ctx: Any, passes: list[InnerPass], *sinks: Tensor) -> Tensor:
        ctx.passes = passes
        return torch.zeros((), device=sinks[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.passes[0].finish().tensors


def measured(module: torch.fx.GraphModule, request: Request, size: int, count: int, *inputs: Any) -> list[Any]:
    """The graph's outputs for its `count` inputs, its `extra_outputs`, and with sinks one more output."""
    passes: list[InnerPass] = []
    sinks = list(inputs[count:])
    table = sinks.pop() if request.table_rows else None
    token = [_Collect.apply(passes, *sinks)] if sinks else []
    passes.append(inner := InnerPass(module, request, size, inputs[:count], table))
    if token:
        inner.start()
    return [*inner.outputs, *inner.extra_outputs, *token]


def rehearse(inner: InnerPass) -> Parcel | None:
    """Run the backward pass, to learn the shapes of what it gives."""
    if not inner.has_backward:
        return None
    inner.start()
    with torch.autograd.set_multithreading_enabled(False):
        seeds = list(map(torch.empty_like, inner.roots))
        torch.autograd.grad(inner.roots, inner.edges, seeds, allow_unused=True)
        return inner.finish()
