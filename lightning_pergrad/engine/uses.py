"""The factors that one node gives its parameters: by rule where there is one, and by replay otherwise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_pergrad.engine.fusion import Substitute, fuse
from lightning_pergrad.engine.held import Failure
from lightning_pergrad.engine.plan import Edge, Kind, Site
from lightning_pergrad.engine.replay import Replay, is_custom
from lightning_pergrad.engine.saved import Unmeasurable, peeking
from lightning_pergrad.factors import Dense, Factor, RankOne, combine
from lightning_pergrad.ownership.owners import SEVERAL
from lightning_pergrad.ownership.tracer import Value
from lightning_pergrad.rules import CHAINS, RULES, Decline, Link, Use
from lightning_pergrad.rules.rows import on_device
from lightning_pergrad.rules.use import masked

#: Through these, a term joins a loss that is already pooled.
_JOINS = frozenset({"AddBackward0", "SubBackward0", "RsubBackward0", "StackBackward0", "CatBackward0"})
_UNTRACED = "it is used on data that could not be traced to the batch"


@dataclass
class Outcome:
    """What each of a node's targets receives. Those that are left out receive zero."""

    results: dict[Edge, Factor | Failure] = field(default_factory=dict)
    replayed: list[Edge] = field(default_factory=list)
    substitute: Substitute | None = None


def meet_batch(site: Site, grads: Mapping[int, Tensor], size: int, fallback: bool, may_fuse: bool) -> Outcome:
    """The factors of a node that depends on examples."""
    if any(grad.is_complex() for grad in grads.values()):
        raise Unmeasurable("it works on complex numbers")
    if site.kind is Kind.POOLED:
        return _join_loss(site, grads, size)
    _check_unowned(site, grads)
    outcome, excuse = Outcome(), "it has no rule"
    rule = RULES.get(site.node._forward_cls) if is_custom(site.node) else None
    rule = rule or RULES.get(site.node.name())
    if rule is not None and grads.keys() == {0}:
        with peeking(site.node):
            for edge in site.targets:
                use = Use(site.node, edge.index, edge.shape, grads[0], size, site.owners[0])
                try:
                    factor = _checked(rule(use), use)
                except Decline as reason:
                    excuse = str(reason)
                    continue
                if may_fuse and outcome.substitute is None and rule.__module__.startswith("lightning_pergrad."):
                    factor, outcome.substitute = fuse(use, factor)
                outcome.results[edge] = factor
    left = [edge for edge in site.targets if edge not in outcome.results]
    if left and not fallback:
        outcome.results |= dict.fromkeys(left, Failure(f"{site.node.name()}: {excuse}, and the fallback is off"))
    elif left:
        shares = {output: masked(grad, site.owners[output], size) for output, grad in grads.items()}
        outcome.results |= zip(left, Replay(site.node, left).pull(shares), strict=True)
        outcome.replayed = left
    return outcome


def _checked(result: Factor | Tensor, use: Use) -> Factor:
    factor = Dense(result) if isinstance(result, Tensor) else result
    if (factor.size, factor.numel) != (use.size, torch.Size(use.shape).numel()):
        raise Unmeasurable(
            f"its rule gave {factor.size} gradients of {factor.numel} elements, not {use.size} of shape {use.shape}"
        )
    return factor


def _why_unowned(values: Sequence[Value | None], otherwise: str) -> str:
    lost = next((value.label.lost for value in values if value is not None and value.label.lost), None)
    return f"its rows could not be traced to examples, because {lost}" if lost else otherwise


def _check_unowned(site: Site, grads: Mapping[int, Tensor]) -> None:
    """Rows that no one example owns, such as padding, are harmless only while their gradient is zero."""
    for output, grad in grads.items():
        if (owners := site.owners[output]).shared:
            stray = on_device(owners.ids == SEVERAL, grad.device)
            if torch.where(stray, grad, 0).any():
                raise Unmeasurable(_why_unowned([site.values[output]], "some of its rows belong to no one example"))


def _join_loss(site: Site, grads: Mapping[int, Tensor], size: int) -> Outcome:
    if site.node.name() not in _JOINS or any(torch.Size(edge.shape).numel() > 1 for edge in site.targets):
        raise Unmeasurable(_why_unowned(list(site.values.values()), "it is used after the examples were pooled"))
    terms = zip(site.targets, Replay(site.node, site.targets).once(grads), strict=True)
    return Outcome({edge: shared_equally(edge.site, edge.output, grad, size) for edge, grad in terms})


def shared_equally(site: Site, output: int, grad: Tensor, size: int) -> Factor | Failure:
    """A loss term that depends on no example, such as a weight penalty, counts equally for each."""
    value = site.values.get(output)
    if grad.numel() > 1 or (site.kind is Kind.FREE and (value is None or value.label.foreign)):
        return Failure(_UNTRACED)
    return RankOne(grad.new_ones(size, dtype=torch.promote_types(grad.dtype, torch.float32)) / size, grad)


def pass_through(site: Site, factors: Mapping[int, Factor], fallback: bool) -> Outcome:
    """The factors of a batch-free node's inputs, from those of its outputs."""
    outcome, node = Outcome(), site.node
    shapes = [tuple(meta.shape) for meta in node._input_metadata]
    # A multiple of one vector stays so through any node, which a generic view of it would hide.
    if (chain := CHAINS.get(node.name())) and not all(isinstance(factor, RankOne) for factor in factors.values()):
        with peeking(node):
            for edge in site.targets:
                links = ((Link(node, k, shapes[k], edge.index, edge.shape), factor) for k, factor in factors.items())
                parts = [part for link, factor in links if (part := chain(link, factor)) is not None]
                if len(parts) == len(factors):
                    outcome.results[edge] = combine(parts)
    left = [edge for edge in site.targets if edge not in outcome.results]
    if left and any(node._input_metadata[output].dtype.is_complex for output in factors):
        raise Unmeasurable("it works on complex numbers")
    if left and is_custom(node):
        if not fallback:
            raise Unmeasurable("it has no rule, and the fallback is off")
        outcome.replayed = left
    if left:
        outcome.results |= zip(left, Replay(node, left).pull(factors), strict=True)
    return outcome
