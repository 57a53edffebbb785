"""What the compiler is given in place of each compiled graph."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward.gradient_sketches import Projection, rows_needed
from lightning_pergrad.backward.options import Options
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import contain, surround
from lightning_pergrad.base.reasons import Cause, Reason, Unmeasurable, first_line
from lightning_pergrad.compiled.binding import Binding
from lightning_pergrad.compiled.by_token import numbering_of
from lightning_pergrad.compiled.client import GraphClient
from lightning_pergrad.compiled.request import Along, PortableLabel, Request
from lightning_pergrad.compiled.symbols import sizes_of
from lightning_pergrad.compiled.variant import Variant
from lightning_pergrad.tracing.followers import Follower, followers, give_up, tracing_suspended
from lightning_pergrad.tracing.storages import PLAIN_TYPES

#: A graph is compiled again at most this often. Beyond that, what is new runs eagerly.
_MAX_VARIANTS, _MAX_BINDINGS = 8, 4096


class CompiledGraph:
    """Calls the user's `plain` graph, unless a batch is being followed. Then it calls a variant that measures."""

    def __init__(self, module: torch.fx.GraphModule, plain: Callable[..., Any], backend: Callable[..., Any]) -> None:
        self._module, self._plain, self._backend = module, plain, backend
        self._variants: list[Variant] = []
        self._bindings: dict[Hashable, Binding | Reason] = {}
        self._attempts_left, self._last_refusal = _MAX_VARIANTS, Reason(Cause.TOO_MANY)
        #: What ran under a checkpoint, which must run again when that recomputes.
        self._checkpointed: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        def fail(error: Exception) -> None:
            give_up(error)
            self._note(args, self._plain)

        # After an error of ours, the step runs as the user compiled it, and is not measured.
        return surround(fail, lambda function=self._plain: function(*args), functools.partial(self._choose, args))

    def _choose(self, args: Sequence[Any], run: Callable[..., Any]) -> Any:
        if (following := followers()) and not torch_internals.is_faking():
            return self._follow(following, args, run)
        if self._checkpointed and torch_internals.running_pass() >= 0:
            return run(self._checkpointed.get(_identity(args), self._plain))
        self._note(args, self._plain)
        return run()

    def _note(self, args: Sequence[Any], function: Callable[..., Any]) -> None:
        if torch_internals.saved_tensor_hooks(False) is not None and (
            self._checkpointed or function is not self._plain
        ):
            self._checkpointed[_identity(args)] = function

    def _follow(self, following: list[Follower], args: Sequence[Any], run: Callable[..., Any]) -> Any:
        clients = [follower.tracer.client for follower in following if follower.tracer.client is not None]
        with tracing_suspended(following):
            bounds = [] if (tokens := following[0].tracer.tokens) is None else [tokens.bounds]
            try:
                found = self._bind(following, clients, args, bounds)
            except Unmeasurable as refusal:
                found = refusal.reason
            for client in clients:
                client.count(self._work, found if isinstance(found, Reason) else None)
            if isinstance(found, Binding):
                function = found.function(bounds, _projection(clients)) or self._plain
                count = len(found.variant.effect.outputs)
                edges, outputs = found.edges_before(args), list[Any]()

                def measuring(*args: Any) -> Any:
                    outputs.append(function(*args))
                    return outputs[0][:count]

                self._note(args, lambda *args: function(*args)[:count])
                results = run(measuring)
                for follower in following:
                    contain(follower.tracer.fail, found.record, follower, args, outputs[0], edges)
                return results
        self._note(args, self._module)
        return run(self._module)

    @functools.cached_property
    def _work(self) -> int:
        return sum(node.op not in ("placeholder", "output") for node in self._module.graph.nodes)

    @functools.cached_property
    def _dynamic(self) -> dict[int, frozenset[int]]:
        """The inputs that are integers, and the dimensions that the compiler has left open."""
        found = {}
        for position, node in enumerate(self._module.graph.find_nodes(op="placeholder")):
            example = node.meta.get("example_value")
            shape = example.shape if isinstance(example, Tensor) else ()
            dims = frozenset(
                d for d, n in enumerate(shape) if isinstance(n, torch.SymInt) and n.node.maybe_as_int() is None
            )
            if dims or not isinstance(example, Tensor):
                found[position] = dims
        return found

    def _bind(
        self, following: list[Follower], clients: list[GraphClient], args: Sequence[Any], bounds: list[Tensor]
    ) -> Binding | Reason:
        if not set(map(type, args)) <= PLAIN_TYPES | {int}:
            return Reason(Cause.NOT_FAKE, "an input is neither a plain tensor nor a number")
        data = [position for position, arg in enumerate(args) if type(arg) is Tensor]
        views = set()
        for follower in following:
            follower.read(
                [args[k] for k in data] if torch.is_grad_enabled() else [a for a in args if type(a) is not int]
            )
            tracer, numbering = follower.tracer, numbering_of(follower.tracer)
            labelled = tuple([(k, PortableLabel.of(args[k], tracer.labels, numbering)) for k in data])
            views.add((numbering.size, tracer.tokens and tracer.tokens.documents, len(tracer.counts), labelled))
        if len(views) > 1:
            return Reason(Cause.NOT_FAKE, "several measurements see other examples in it")
        ((size, _, counts, labelled),), requirements = views, [client.requirements(args) for client in clients]
        measured = tuple(sorted({position for each in requirements for position in each.measured}))
        exported = tuple(sorted({position for each in requirements for position in each.exported}))
        details = any(each.options.details for each in requirements)
        losses = any(each.options.losses or each.options.pooling for each in requirements)
        options = Options(grads=details, losses=losses, features=any(each.options.features for each in requirements))
        rows = rows_needed(tuple([args[k].shape for k in measured])) if measured and _projection(clients) else 0
        request = Request(labelled, measured, exported, counts, options, rows, by_token=bool(bounds))
        dynamic = self._dynamic | {len(args): frozenset([0])} if bounds else self._dynamic
        args = (*args, *bounds)
        if (found := self._bindings.get(key := (request, size, sizes_of(args, dynamic)))) is None:
            if len(self._bindings) >= _MAX_BINDINGS:
                self._bindings.clear()
            found = self._bindings[key] = self._find(request, size, args, dynamic)
        return found

    def _find(
        self, request: Request, size: int, args: Sequence[Any], dynamic: dict[int, frozenset[int]]
    ) -> Binding | Reason:
        if not request.by_token and not all(_is_steady(known, size) for _, known in request.labelled):
            return Reason(Cause.RAGGED)
        try:
            for variant in self._variants:
                if variant.request == request and (binding := Binding.of(variant, size, args)) is not None:
                    return binding
            if not self._attempts_left:
                return self._last_refusal
            self._attempts_left -= 1
            variant = Variant(self._module, dynamic, request, size, args)
        except Unmeasurable as refusal:
            self._last_refusal = refusal.reason
            return refusal.reason
        try:
            variant.compile(self._backend)
        except Exception as error:
            self._attempts_left, self._last_refusal = 0, Reason(Cause.NOT_FAKE, first_line(error))
            raise
        self._variants.append(variant)
        return Binding.of(variant, size, args) or self._last_refusal


def _projection(clients: list[GraphClient]) -> Projection | None:
    """A graph can sketch by one, so several measurements get none unless theirs are alike."""
    found = {each.number: each for client in clients if (each := client.options.projection) is not None}
    return found.popitem()[1] if len(found) == 1 else None


def _is_steady(known: PortableLabel, size: int) -> bool:
    """Whether the next batch is likely to have these owners too: examples in turn, apart from elements of nobody's."""
    if isinstance(known.pattern, Along):
        return not known.pattern.shift
    if not known.pattern.dims:
        return True
    ids = known.pattern.ids
    turns = (
        np.arange(n).reshape([-1 if d == dim else 1 for d in range(ids.ndim)]) % size for dim, n in enumerate(ids.shape)
    )
    return any(((ids == turn) | (ids < 0)).all() for turn in turns)


def _identity(args: Sequence[Any]) -> Hashable:
    return tuple([id(arg) if type(arg) is torch.nn.Parameter else getattr(arg, "shape", None) for arg in args])
