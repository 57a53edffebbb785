"""A variant at one set of sizes: calling it, and telling a tracer what it has done."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_pergrad.backward.documents import documents_of
from lightning_pergrad.backward.gradient_sketches import Projection
from lightning_pergrad.backward.handover import GraphCall
from lightning_pergrad.base import dynamo_internals
from lightning_pergrad.compiled import parcel, symbols
from lightning_pergrad.compiled.by_token import numbering_of
from lightning_pergrad.compiled.variant import Variant
from lightning_pergrad.tracing.counts import Count
from lightning_pergrad.tracing.followers import Follower
from lightning_pergrad.tracing.owners import in_order
from lightning_pergrad.tracing.records import NodeRecord
from lightning_pergrad.tracing.tracer import base_id


class Binding:
    def __init__(self, variant: Variant, values: dict[Any, int]) -> None:
        self.variant, self._values = variant, values
        tensors = () if variant.parcel is None else variant.parcel.tensors
        self._sinks = [symbols.sink(list(map(self._size, t.shape)), t.dtype, t.device) for t in tensors]

    @classmethod
    def of(cls, variant: Variant, size: int, args: Sequence[Any]) -> "Binding | None":
        """`None` if the variant does not hold at the sizes of `args`."""
        return None if (values := variant.values_at(size, args)) is None else cls(variant, values)

    def function(self, bounds: list[Tensor], projection: Projection | None) -> Callable[..., Any] | None:
        """Takes the graph's own inputs. `None` if the user's graph will do."""
        variant, tables = self.variant, []
        if variant.function is None:
            return None
        if projection is not None and variant.table_device is not None:
            tables.append(projection.table(variant.request.table_rows, variant.table_device))
        return functools.partial(self._call, bounds, tables)

    def _call(self, bounds: list[Tensor], tables: list[Tensor], *args: Any) -> Any:
        for sink in self._sinks:  # A pass that was not measured has left its results here.
            sink.grad = None
        return self.variant.function(*args, *bounds, *self._sinks, *tables)  # type: ignore[misc]

    def _size(self, size: Any) -> int:
        if type(size) is int:
            return size
        if (term := size.node.expr) not in self._values:
            self._values[term] = int(term.xreplace(self._values))
        return self._values[term]

    def _unpack(self, outline: Any, tensors: Sequence[Tensor]) -> Any:
        return parcel.unpack(outline, tensors, self._size)

    def edges_before(self, args: Sequence[Any]) -> dict[Any, int]:
        """For a variant's first call: the inputs by their places in the autograd graph, which the call may change."""
        inputs = enumerate((*args, *self._sinks)) if self.variant.edges is None and self._sinks else ()
        return {get_gradient_edge(arg)[:2]: k for k, arg in inputs if isinstance(arg, Tensor) and arg.requires_grad}

    def record(self, follower: Follower, args: Sequence[Any], results: Sequence[Any], edges: Any) -> None:
        variant, tracer = self.variant, follower.tracer
        effect, labels, numbering = variant.effect, tracer.labels, numbering_of(tracer)
        documents = None if tracer.tokens is None else documents_of(tracer.tokens.bounds)
        outputs, written = results[: len(effect.outputs)], [args[position] for position, _ in effect.written]
        labelled = dict(variant.request.labelled) if written else {}
        if changed := [(position, known) for position, known in effect.written if known != labelled[position]]:
            follower.hand_over(None)
        for position, known in changed:
            known.put(args[position], labels, numbering)
        sources = {base_id(args[position]): args[position] for position, _ in variant.request.labelled}
        for output, made in zip(outputs, effect.outputs, strict=True):
            if made is not None:
                source = sources.get(base_id(output))
                made.put(output, labels, numbering) if source is None else labels.share(source, output)
        # A CUDA graph would overwrite these.
        extras = [each.clone() for each in results[len(outputs) :][: effect.extra_outputs]]
        for parts in extras[: effect.counts]:
            tracer.add_count(Count(parts, in_order(len(parts)) if documents is None else documents.owners))
        if tracer.tokens is not None:
            tracer.tokens.reaches += extras[effect.counts :]
        if tracer.listener is not None:
            effect.flow.tell(tracer.listener, args, outputs)
        follower.made([each for each in (*outputs, *written) if isinstance(each, Tensor)])
        if variant.parcel is None:
            return
        node = results[-1].grad_fn
        if variant.edges is None:
            variant.edges = {edges[edge]: index for index, edge in enumerate(node.next_functions) if edge in edges}
            dynamo_internals.mark_measured(node)
        edge_of, own = variant.edges, {k: each.output_nr for k, each in enumerate(outputs) if _is_of(node, each)}
        reads = tuple([(edge_of[k], numbering.owners(pattern, args[k].shape)) for k, pattern in effect.reads])
        terms = tuple([(own[k], tuple([edge_of[each] for each in below])) for k, below in effect.terms if k in own])
        node.metadata[tracer.key] = node.metadata.get(tracer.key, NodeRecord())._replace(reads=reads, terms=terms)
        sinks = [edge_of[len(args) + k] for k in range(len(self._sinks))]
        node.metadata[GraphCall] = GraphCall(variant.parcel.outline, self._unpack, edge_of, sinks, [], documents)


def _is_of(node: Any, output: Any) -> bool:
    return isinstance(output, Tensor) and output.grad_fn is node
