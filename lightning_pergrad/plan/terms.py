"""Where in a graph each example's term of the loss is read.

From the loss down to the sums and fused losses that pool the examples, every node must be linear. An example's term is
then its elements there, times the gradient that reaches them. Below those sums lie the masks and weights, which are
linear too. Where they end are the targets, and the gradient at each is the weight that it has in the loss.
"""

import enum
import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from lightning_pergrad.base import deepspeed_internals, torch_internals
from lightning_pergrad.base.reasons import Cause, Reason, Unmeasurable, in_words, operation_name
from lightning_pergrad.plan.pooling import NO_POOLING, Pooling
from lightning_pergrad.plan.roles import Role, Roles
from lightning_pergrad.rules.heads import is_head
from lightning_pergrad.tracing.owners import Owners, uniform


def _operations(names: str) -> frozenset[str]:
    return frozenset(names.split())


_aten = torch.ops.aten
CLASS_LOSSES = _operations("NllLoss NllLoss2D")
#: These give their elements' losses when they are called again with no reduction.
FUSED = {
    "NllLoss": _aten.nll_loss.default,
    "NllLoss2D": _aten.nll_loss2d.default,
    "MseLoss": _aten.mse_loss.default,
    "HuberLoss": _aten.huber_loss.default,
    "SmoothL1Loss": _aten.smooth_l1_loss.default,
    "SoftMarginLoss": _aten.soft_margin_loss.default,
    "MultiMarginLoss": _aten.multi_margin_loss.default,
    "MultilabelMarginLoss": _aten.multilabel_margin_loss.default,
    "BinaryCrossEntropy": _aten.binary_cross_entropy.default,
    "BinaryCrossEntropyWithLogits": _aten.binary_cross_entropy_with_logits.default,
}
#: Their codes for no reduction and for a mean.
UNREDUCED, AVERAGED = 0, 1
_HEAD = "a fused head"
#: The losses that are one node.
_WHOLE = frozenset({*FUSED, _HEAD})
_SUMS = _operations("Sum Mean")
_RESHAPES = _operations("View UnsafeView ReshapeAlias Squeeze Unsqueeze ToCopy Clone Alias")
#: These count only where they add up the examples, as an einsum over the batch does.
_MATRIX_PRODUCTS = _operations("Mm Bmm")
_PRODUCTS = _operations("Mul Div Dot") | _MATRIX_PRODUCTS
_TOTALS = _SUMS | _MATRIX_PRODUCTS | {"Dot"}
#: These are linear but for any operand that needs no gradient.
_OFFSETS = _operations("Add Sub Rsub")
_JOINS = _operations("Cat Stack Where")
_PICKS = _operations("Index IndexSelect MaskedSelect")
_LINEAR = _operations("Neg Expand T Transpose Permute Slice Select Unbind MaskedFill MaskedScatter NanToNum").union(
    _SUMS, _RESHAPES, _OFFSETS, _JOINS, _PICKS
)
#: Ways to leave out some totals. A write into a view hides its operation, so only the terms' sum can vouch for these.
_MASKS = _operations("Triu Tril Diagonal AsStrided IndexPut Fill") | {"the custom function CopySlices"}
#: A weighted sum of what these give is a sum over targets. One of anything else is an inner product, as a cosine is.
_LOSSES = _operations("Abs Pow Log LogSoftmax LogSigmoid Gather Softplus Relu Clamp ClampMin Maximum") | _WHOLE
_SCALINGS = _operations("Mul Div Neg").union(_RESHAPES)
_ADJUSTMENTS = _operations("Add Sub Where Scatter ScatterAdd IndexPut Cos")
#: Whatever divides one of these is no weight: it makes the error a relative one.
_ERRORS = _operations("Abs Pow")
_PENALTIES = _operations("Pow Abs Sqrt LinalgVectorNorm Add Stack Mul").union(_SUMS, _RESHAPES)


class Remainder(enum.IntEnum):
    """What the loss has besides the examples' terms."""

    NOTHING = 0
    #: Terms that depend on the parameters alone.
    PENALTY = 1
    #: Numbers that belong to each example's loss, like the 1 of `1 - similarity.mean()`.
    CONSTANT = 2


class LossKind(enum.IntEnum):
    PLAIN = 0
    #: Data was added to or written into the logits of a softmax, as a margin for the label would be.
    ADJUSTED = 1
    #: Minus the log of the probability that one thing is preferred to another.
    PREFERENCE = 2


class Tap(NamedTuple):
    """An input of the node at `place`, and its owners."""

    place: int
    input: int
    owners: Owners


class Fused(NamedTuple):
    """A fused loss, with the owners of its predictions."""

    place: int
    operation: str
    owners: Owners
    #: Whether it gives terms itself. If not, a sum above it does.
    is_term: bool
    #: The place of the log-softmax that a class loss reads.
    softmax: int | None
    #: Whether it pools several examples, by whichever reduction it was called with.
    pools: bool


@dataclass(frozen=True)
class TermPlan:
    sums: tuple[Tap, ...] = ()
    fused: tuple[Fused, ...] = ()
    #: The targets of every loss that is not fused.
    targets: tuple[Tap, ...] = ()
    remainder: Remainder = Remainder.NOTHING
    unreadable: Reason | None = None
    #: The place of the lookup of the tokens, and the owners of its output.
    embedding: tuple[int, Owners] | None = None
    #: The places of the compiled graphs that read terms themselves, and of the `stops` that are losses.
    graphs: frozenset[int] = frozenset()
    reached: frozenset[int] = frozenset()
    #: The place of each fused head, and whether it gives terms itself.
    heads: tuple[tuple[int, bool], ...] = ()
    #: Without the fused losses' own reductions.
    pooling: Pooling = NO_POOLING
    kind: LossKind = LossKind.PLAIN

    def resolved(self, nodes: Sequence[Any], resolve: Callable[[Owners, Sequence[int]], Owners]) -> "TermPlan":
        """See `Analysis.resolved`."""

        def at_input(site: Any, index: int) -> Any:
            return site._replace(owners=resolve(site.owners, torch_internals.input_shape(nodes[site.place], index)))

        embedding = self.embedding
        if embedding is not None:
            embedding = embedding[0], resolve(embedding[1], torch_internals.output_shape(nodes[embedding[0]], 0))
        sums, targets = ([at_input(tap, tap.input) for tap in taps] for taps in (self.sums, self.targets))
        fused = [at_input(site, 0) for site in self.fused]
        return replace(self, sums=tuple(sums), fused=tuple(fused), targets=tuple(targets), embedding=embedding)


def plan_terms(
    nodes: list[Any], roots: Sequence[tuple[int, int]], roles: Roles | None, stops: Collection[Any] = ()
) -> TermPlan:
    """The plan for the losses at these places and outputs.

    Without `roles` there is one example. Then `nodes` need only hold the roots, and gains the others that are met.
    Within a compiled graph, `stops` are the nodes of the inputs that depend on examples.
    """
    search = _Search(nodes, roles, stops)
    try:
        for place, output in roots:
            if torch_internals.output_shape(nodes[place], output) not in ((), (1,)):
                raise Unmeasurable(Cause.LOSS_UNREAD, "the watched loss is not a scalar")
            search.pooled(nodes[place], output, None)
    except Unmeasurable as error:
        return TermPlan(unreadable=error.reason, pooling=Pooling(divisions=_count_divisions(nodes, roles)))
    if not (search.sums or search.fused or search.heads or search.graphs or search.reached):
        if roles is not None:
            return TermPlan(unreadable=Reason(Cause.LOSS_UNREAD, "it could not be traced to examples"))
        search.remainder = Remainder.CONSTANT
    # Elements of several examples are in no term, and must not pass for a remainder.
    is_shared = any(site.owners.shared for site in search.sums) or any(site.owners.shared for site in search.fused)
    return TermPlan(
        sums=tuple(search.sums),
        fused=tuple(search.fused),
        targets=tuple(search.targets),
        remainder=Remainder.NOTHING if is_shared or search.must_add_up else search.remainder,
        embedding=_embedding(nodes, roles) if roles else None,
        graphs=frozenset(search.graphs),
        reached=frozenset(search.reached),
        heads=tuple(search.heads),
        pooling=search.pooling,
        kind=search.kind(),
    )


def _count_divisions(nodes: Sequence[Any], roles: Roles | None) -> int:
    """How many nodes average the examples or divide their totals, in a loss that cannot be split."""
    pooled = (node for place, node in enumerate(nodes) if roles and roles.roles[place] == Role.POOLED)
    return sum(_operation(node) in ("Mean", "Div") or _is_fused_mean(node) for node in pooled)


def _is_fused_mean(node: Any) -> bool:
    return _operation(node) in FUSED and torch_internals.saved_reader("reduction")(node) == AVERAGED


def _embedding(nodes: Sequence[Any], roles: Roles) -> tuple[int, Owners] | None:
    lookups = [
        place
        for place, node in enumerate(nodes)
        if node.name() == "EmbeddingBackward0" and roles.roles[place] == Role.OWNED
        if roles.owners[place][0].ids.ndim == 3
    ]
    place = max(lookups, key=lambda place: torch_internals.input_shape(nodes[place], 0)[0], default=None)
    return None if place is None else (place, roles.owners[place][0])


_short = functools.cache(operation_name)


def _operation(node: Any) -> str:
    """A custom function has no number in its name, and is not the built-in one that it may be named after."""
    if (name := node.name()) == "CompiledFunctionBackward":
        return "what a compiled graph does with it"
    if name[-1].isdigit():
        return _short(name)
    if name in deepspeed_internals.MARKERS:
        return "Alias"
    return _HEAD if is_head(torch_internals.custom_function(node)) else f"the custom function {_short(name)}"


def _edges(node: Any) -> list[tuple[int, Any, int]]:
    return [(index, source, output) for index, (source, output) in enumerate(node.next_functions) if source is not None]


def _has_constant(node: Any) -> bool:
    return len(_edges(node)) < max(2, len(node.next_functions))


class _Search:
    def __init__(self, nodes: list[Any], roles: Roles | None, stops: Collection[Any]) -> None:
        self.graphs, self.reached, self._stops = set[int](), set[int](), stops
        self.sums: list[Tap] = []
        self.fused: list[Fused] = []
        self.heads: list[tuple[int, bool]] = []
        self.targets: list[Tap] = []
        self.remainder, self.pooling, self.must_add_up = Remainder.NOTHING, NO_POOLING, False
        self._bound: set[Any] = set()
        self._nodes, self._roles, self._seen = nodes, roles, set[Any]()
        self._places = {node: place for place, node in enumerate(nodes)}

    def pooled(self, root: Any, root_output: int, reader: tuple[Any, int] | None) -> None:
        """Follow the loss down to its terms. A loop over examples or parameters makes a chain too long to recurse."""
        waiting = [(root, root_output, reader)]
        for node, output, reader in waiting:
            record = self._roles and self._roles.records[self._places[node]]
            if record and (below := dict(record.terms).get(output)) is not None:
                self.graphs.add(self._places[node])
                waiting += [(source, number, (node, k)) for k, source, number in _edges(node) if k in below]
                continue
            if (index := torch_internals.behind_ddp_sink(node, output)) is not None:
                waiting += [(source, number, (node, k)) for k, source, number in _edges(node) if k == index]
                continue
            if node in self._stops:
                self.reached.add(self._places[node])
                continue
            if node in self._seen:
                continue
            self._seen.add(node)
            operation = _operation(node)
            if operation in FUSED:
                self._add_fused(node, is_term=True)
            elif operation == _HEAD and output == 0:
                self.heads.append((self._place(node), True))
                self.pooling = self.pooling.merged(Pooling(summed=True, multiplied=True))
            elif operation in _MASKS and self._role(node) == Role.POOLED:
                self.must_add_up = True
                waiting += [(source, number, (node, k)) for k, source, number in _edges(node)]
            elif (edges := self._linear_edges(node)) is None:
                self._beyond_reach(node, output, reader)
            else:
                self._note_factor(operation, Pooling(divisions=1))
                if operation in _OFFSETS | _JOINS and _has_constant(node):
                    self.remainder = Remainder.CONSTANT
                for index, source, number in edges:
                    if self._is_free(source):
                        self._add_penalty(source, number)
                    elif operation in _TOTALS and self._is_owned(source, number):
                        self._add_sum(node, index, source, number)
                    else:
                        self.pooling = self.pooling.merged(Pooling(multiplied=operation == "Mean"))
                        waiting.append((source, number, (node, index)))

    def _pools(self, node: Any) -> bool:
        """With one example, whatever gives its term counts as pooling."""
        return self._roles is None or not self._is_owned(node, 0)

    def _note_factor(self, operation: str, if_divided: Pooling) -> None:
        if operation in _PRODUCTS:
            self.pooling = self.pooling.merged(if_divided if operation == "Div" else Pooling(multiplied=True))

    def _add_penalty(self, node: Any, output: int) -> None:
        """A term that belongs to no example is a penalty only if it is known to have no data in it."""
        if self._roles is not None and self._role(node) == Role.FREE:
            record = self._roles.records[self._places[node]]
            value = record.value(output) if record else None
            if value is not None and value.foreign:
                raise Unmeasurable(Cause.LOSS_UNREAD, "one of its terms has data that could not be traced to the batch")
        self.remainder = max(self.remainder, Remainder.PENALTY)

    def kind(self) -> LossKind:
        if len(self.targets) == 1 and not self.fused:
            node = self._nodes[self.targets[0].place].next_functions[self.targets[0].input][0]
            if _operation(node) in ("LogSigmoid", "Softplus"):
                below = self._below(node, _SCALINGS | {"Add", "Sub"})
                if any(_operation(each) == "Sub" and not _has_constant(each) for each in below):
                    return LossKind.PREFERENCE
        for site in self.fused:
            below = [] if site.softmax is None else self._below(self._nodes[site.softmax], _SCALINGS)
            if any(_operation(each) in _ADJUSTMENTS and not self._is_bias(each) for each in below):
                return LossKind.ADJUSTED
        return LossKind.PLAIN

    def _below(self, node: Any, operations: Collection[str]) -> list[Any]:
        """The node's sources, and theirs for as long as they are among these operations."""
        found = [source for _, source, _ in _edges(node)]
        for each in found:
            if _operation(each) in operations:
                found += [source for _, source, _ in _edges(each) if source not in found]
        return found

    def _is_bias(self, node: Any) -> bool:
        return _operation(node) == "Add" and any(self._is_free(source) for _, source, _ in _edges(node))

    def _beyond_reach(self, node: Any, output: int, reader: tuple[Any, int] | None) -> None:
        if self._roles is None:  # All of the loss is the one example's.
            self.remainder = Remainder.CONSTANT
            self.targets += [self._tap(*reader, node, output)] if reader else []
        elif all(self._role(source) == Role.POOLED for _, source, _ in _edges(node) if not self._is_free(source)):
            raise Unmeasurable(Cause.LOSS_UNREAD, f"{in_words(_operation(node))} acts on totals over the batch")
        else:
            raise Unmeasurable(
                Cause.LOSS_UNREAD, f"{in_words(_operation(node))} is neither a sum, a mean nor one of PyTorch's losses"
            )

    def _add_sum(self, node: Any, index: int, source: Any, output: int) -> None:
        if self._roles is None:
            self.remainder = Remainder.CONSTANT
        else:
            self.sums.append(self._tap(node, index, source, output))
        is_mean = _operation(node) == "Mean" and self._pools(node)
        self.pooling = self.pooling.merged(Pooling(averaged=is_mean, summed=not is_mean))
        waiting = [(node, index, source, output)]
        for node, index, source, output in waiting:
            if self._role(source) != Role.OWNED:
                continue
            # With another reader, the gradient further down would be more than a weight.
            operation, edges = _operation(source), self._linear_edges(source) if self._readers[source] == 1 else None
            if operation in FUSED and self._readers[source] == 1:
                self._add_fused(source, is_term=False)
            elif operation == _HEAD and output == 0 and self._readers[source] == 1:
                self.heads.append((self._place(source), False))
            elif (
                edges is None
                or (operation in _OFFSETS and _has_constant(source))
                or (operation == "Div" and _operation(edges[0][1]) in _ERRORS)
                or (operation in _SUMS and not self._leads_to(source, _LOSSES))
                or (operation in _PICKS and not self._leads_to(source, _WHOLE))
            ):
                self.targets.append(self._tap(node, index, source, output))
            else:
                if not is_mean:
                    self._note_factor(operation, Pooling(has_divided_terms=True))
                waiting += [(source, *edge) for edge in edges]

    def _add_fused(self, node: Any, is_term: bool) -> None:
        _, source, output = _edges(node)[0]
        if self._is_free(source):
            self._add_penalty(node, 0)
            return
        if self._role(source) != Role.OWNED:
            raise Unmeasurable(
                Cause.LOSS_UNREAD, f"the rows that {in_words(_operation(node))} reads belong to no one example"
            )
        owners = self._owners(source, output)
        while _operation(source) in _RESHAPES:
            source = source.next_functions[0][0]
        softmax = self._place(source) if _operation(source) == "LogSoftmax" else None
        self.fused.append(Fused(self._place(node), _operation(node), owners, is_term, softmax, self._pools(node)))

    def _linear_edges(self, node: Any) -> list[tuple[int, Any, int]] | None:
        """The edges in which the node is linear, unless it is not."""
        operation, edges = _operation(node), _edges(node)
        if node in self._stops or (operation in _MATRIX_PRODUCTS and self._role(node) != Role.POOLED):
            return None
        if operation not in _PRODUCTS:
            return edges if operation in _LINEAR else None
        factors = [edge for edge in edges if not self._is_free(edge[1])] or edges[:1]
        return factors if len(factors) == 1 and not (operation == "Div" and factors[0][0]) else None

    def _leads_to(self, node: Any, operations: Collection[str]) -> bool:
        below = [node]
        for each in below:
            if _operation(each) in operations:
                return True
            below += [source for _, source, _ in self._linear_edges(each) or () if source not in below]
        return False

    def _is_free(self, node: Any) -> bool:
        """Whether it depends on the parameters alone. With one example, only the usual penalties are known to."""
        if self._roles is not None:
            return self._role(node) in (Role.FREE, Role.LEAF)
        below, readers = [node], {node: None}
        for each in below:
            if each in self._bound or (each.next_functions and _operation(each) not in _PENALTIES):
                while each is not None:  # A loop that adds a penalty for each parameter asks about all of these.
                    self._bound.add(each)
                    each = readers[each]
                return False
            sources = {source: each for _, source, _ in _edges(each) if source not in readers}
            below += sources
            readers |= sources
        return True

    def _is_owned(self, node: Any, output: int) -> bool:
        if self._roles is None:
            return bool(torch_internals.output_shape(node, output)) and _operation(node) != "Stack"
        return self._role(node) == Role.OWNED and not self._owners(node, output).pooled

    def _role(self, node: Any) -> int:
        return Role.OWNED if self._roles is None else self._roles.roles[self._places[node]]

    def _owners(self, node: Any, output: int) -> Owners:
        if self._roles is None:
            return uniform(0, len(torch_internals.output_shape(node, output)))
        return self._roles.owners[self._places[node]][output]

    def _tap(self, node: Any, index: int, source: Any, output: int) -> Tap:
        return Tap(self._place(node), index, self._owners(source, output))

    def _place(self, node: Any) -> int:
        if node not in self._places:
            self._places[node] = len(self._nodes)
            self._nodes.append(node)
        return self._places[node]

    @functools.cached_property
    def _readers(self) -> Counter[Any]:
        nodes, counts = list(self._nodes), Counter[Any]()
        known = set(nodes)
        for node in nodes:
            for source, _ in node.next_functions:
                counts[source] += 1
                if source is not None and source not in known:
                    known.add(source)
                    nodes.append(source)
        return counts
