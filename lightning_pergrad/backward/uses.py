"""The factors that one node gives its parameters: by rule where there is one, and by the fallback otherwise."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.backward.fallback import Peek, PerExampleFallback
from lightning_pergrad.backward.fusion import Substitute, fuse, is_fusable
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.reasons import Cause, Reason, Unmeasurable
from lightning_pergrad.factors import Dense, Factor, Fusable, RankOne, combine
from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.plan.plan import Route, Site
from lightning_pergrad.rules import CHAINS, RULES, Decline, Link, Use
from lightning_pergrad.rules.use import POOLING, READ_ALL_OUTPUTS, Outputs, Rule, masked, padded_apart
from lightning_pergrad.tracing.owners import SEVERAL, Owners
from lightning_pergrad.tracing.records import NodeRecord

#: Through these, a term joins a loss that is already pooled.
_JOINS = frozenset({"AddBackward0", "SubBackward0", "RsubBackward0", "StackBackward0", "CatBackward0"})


@dataclass(slots=True)
class Outcome:
    """What each of a node's routes receives, by the index of its input. Those that are left out receive zero."""

    results: dict[int, Factor | Reason] = field(default_factory=dict)
    #: The routes that took the fallback.
    slow: Sequence[Route] = ()
    substitute: Substitute | None = None

    @classmethod
    def failed(cls, site: Site, reason: Reason) -> "Outcome":
        return cls({route.input: reason for route in site.routes})


@dataclass(frozen=True)
class FactorMaker:
    """Makes factors for `size` examples. With the `fallback` off, a node without a rule gives a reason instead."""

    size: int
    fallback: bool
    peeking: Peek

    def at_use(self, node: Any, site: Site, outputs: Outputs, doubt: Callable[[Tensor], None] | None) -> Outcome:
        """The factors of a node whose outputs belong to examples. With a `doubt` for `fuse`, it may be fused."""
        outcome, excuse, left = Outcome(), "it has no rule", site.routes
        rule, first = RULES.get(site.function) or RULES.get(site.name), 0  # type: ignore[arg-type]
        if len(outputs.grads) > 1 and (given := list(outputs.given())) != [0]:
            rule, first = rule if rule in READ_ALL_OUTPUTS else None, min(given)
        if rule is not None:
            is_ours = rule.__module__.startswith("lightning_pergrad.")
            for route in site.routes:
                use = Use(node, route.input, self.size, outputs, first)
                try:
                    factor = _apply(rule, use, is_ours)
                except Decline as reason:
                    excuse = str(reason)
                    continue
                if doubt is not None and is_ours and isinstance(factor, Fusable) and is_fusable(use):
                    outcome.substitute = fuse(use, factor, doubt)
                outcome.results[route.input] = factor
            left = () if len(outcome.results) == len(left) else _unserved(site, outcome)
        if left:
            shares = {k: masked(grad, outputs.owners[k], self.size) for k, grad in outputs.given().items()}
            self._fall_back(node, left, shares, outcome, excuse)
        return outcome

    def _fall_back(
        self, node: Any, routes: Sequence[Route], shares: Mapping[int, Factor], outcome: Outcome, excuse: str | None
    ) -> None:
        """Without an `excuse`, the node is a built-in step between a weight and its uses, which needs no rule."""
        indices = [route.input for route in routes]
        if excuse is not None and not self.fallback:
            outcome.results |= dict.fromkeys(indices, Reason(Cause.NO_RULE, excuse))
            return
        outcome.results |= zip(indices, PerExampleFallback(node, indices, self.peeking).pull(shares), strict=True)
        outcome.slow = () if excuse is None else routes

    def at_pooled(self, node: Any, site: Site, outputs: Outputs, records: Sequence[NodeRecord | None]) -> Outcome:
        """After the examples are pooled, only a term that is added to the loss can still be measured."""
        indices = [route.input for route in site.routes]
        if site.function is not None and not any(math.prod(grad.shape) > 1 for grad in outputs.given().values()):
            return self._at_fused_loss(node, site, outputs)
        if site.name not in _JOINS or any(math.prod(torch_internals.input_shape(node, k)) > 1 for k in indices):
            raise Unmeasurable(*why_unowned(records[site.place], Cause.POOLED)[:2])
        grads, outcome = PerExampleFallback(node, indices, self.peeking).once(outputs.given()), Outcome()
        for (_, index, source, output), grad in zip((route.edge for route in site.routes), grads, strict=True):
            is_leaf = not node.next_functions[index][0].next_functions
            outcome.results[index] = self.shared_equally(grad, is_leaf or is_own(records[source], output))
        return outcome

    def _at_fused_loss(self, node: Any, site: Site, outputs: Outputs) -> Outcome:
        outcome = Outcome.failed(site, Reason(Cause.FUSED))
        if (rule := RULES.get(site.name)) in POOLING and list(outputs.given()) == [0]:
            for route in site.routes:
                with contextlib.suppress(Decline):
                    outcome.results[route.input] = rule(Use(node, route.input, self.size, outputs))  # type: ignore[assignment]
        return outcome

    def shared_equally(self, grad: Tensor, is_own: bool) -> Factor | Reason:
        """A loss term that depends on the model alone, such as a weight penalty, counts equally for each example."""
        if grad.numel() > 1 or not is_own:
            return Reason(Cause.UNTRACED)
        return RankOne(grad.new_ones(self.size, dtype=torch.promote_types(grad.dtype, torch.float32)) / self.size, grad)

    def through(self, node: Any, site: Site, factors: Mapping[int, Factor]) -> Outcome:
        """The factors of a batch-free node's inputs, from those of its outputs."""
        outcome, metadata = Outcome(), torch_internals.output_metadata(node)
        # A multiple of one vector stays so through any node, which a generic view of it would hide.
        if (chain := CHAINS.get(site.name)) and not all(isinstance(factor, RankOne) for factor in factors.values()):
            for route in site.routes:
                shape = torch_internals.input_shape(node, route.input)
                links = ((Link(node, k, tuple(metadata[k].shape), route.input, shape), f) for k, f in factors.items())
                parts = [part for link, factor in links if (part := chain(link, factor)) is not None]
                if len(parts) == len(factors):
                    outcome.results[route.input] = combine(parts)
        if left := _unserved(site, outcome):
            if any(metadata[output].dtype.is_complex for output in factors):
                raise Unmeasurable(Cause.COMPLEX)
            self._fall_back(node, left, factors, outcome, None if site.function is None else "it has no rule")
        return outcome


def _unserved(site: Site, outcome: Outcome) -> tuple[Route, ...]:
    return tuple(route for route in site.routes if route.input not in outcome.results)


def _apply(rule: Rule, use: Use, is_ours: bool) -> Factor:
    if is_ours:
        return rule(use) if rule in READ_ALL_OUTPUTS else padded_apart(use, rule)  # type: ignore[return-value,arg-type]
    factor = Dense(result) if isinstance(result := rule(use), Tensor) else result
    if (factor.size, factor.numel) != (use.size, math.prod(use.shape)):
        gave = f"its rule gave {factor.size} gradients of {factor.numel} elements"
        raise Unmeasurable(Cause.BAD_RULE, f"{gave}, not {use.size} of shape {use.shape}")
    return factor


def is_own(record: NodeRecord | None, output: int) -> bool:
    """Whether a batch-free value was seen to come from the model's tensors alone."""
    return record is not None and (value := record.value(output)) is not None and not value.foreign


def why_unowned(record: NodeRecord | None, otherwise: Cause) -> Reason:
    lost = next((value.lost for _, value in record.values if value.lost), None) if record else None
    return Reason(Cause.LOST, lost) if lost else Reason(otherwise)


def has_unowned_gradient(grad: Tensor, owners: Owners) -> Tensor:
    """Rows that no one example owns, such as padding, are harmless only while their gradient is zero."""
    return torch.where(on_device(owners.expanded(grad.shape) == SEVERAL, grad.device), grad, 0).any()
