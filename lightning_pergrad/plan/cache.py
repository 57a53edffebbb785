"""Plans by fingerprint, for all models of this process."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from lightning_pergrad.base.torch_internals import output_shape
from lightning_pergrad.plan.grouping import Grouping, group_uses, leaf_shapes
from lightning_pergrad.plan.plan import Plan, make_plan
from lightning_pergrad.plan.roles import Roles, assign_roles
from lightning_pergrad.plan.terms import TermPlan, plan_terms
from lightning_pergrad.plan.topology import Graph, Topology
from lightning_pergrad.tracing.owners import Owners, forget_with
from lightning_pergrad.tracing.records import NodeRecord
from lightning_pergrad.tracing.signatures import ArgumentChecks

K = TypeVar("K")
V = TypeVar("V")
#: A node costs about two kilobytes here. Layer drop makes many graphs, and the least recently used go first.
_MAX_NODES, _MIN_GRAPHS, _MAX_VARIANTS = 16_000, 3, 12


@dataclass(frozen=True)
class Analysis:
    """A plan, with the owners of one kind of step."""

    plan: Plan
    roles: Roles
    grouping: Grouping
    terms: TermPlan
    arguments: ArgumentChecks = field(default_factory=ArgumentChecks)

    def resolved(self, nodes: Sequence[Any], resolve: Callable[[Owners, Sequence[int]], Owners]) -> "Analysis":
        """The analysis with this step's examples in place of token ids, wherever a pass reads owners."""
        owners = list(self.roles.owners)
        for place in self.plan.sites:
            owners[place] = {k: resolve(own, output_shape(nodes[place], k)) for k, own in owners[place].items()}
        return replace(self, roles=replace(self.roles, owners=owners), terms=self.terms.resolved(nodes, resolve))


@dataclass
class _Entry:
    topology: Topology
    plans: dict[bytes, Plan] = field(default_factory=dict)
    analyses: dict[Hashable, Analysis] = field(default_factory=dict)


class PlanCache:
    """A graph's fingerprint picks its topology, and the roles of its nodes then pick the plan."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        #: How many plans were made, and how often roles were assigned, because none were found.
        self.plans_made = self.roles_assigned = 0
        forget_with(self._forget_owners)

    def get(self, graph: Graph, signature: Hashable, records: Callable[[], Sequence[NodeRecord | None]]) -> Analysis:
        """Steps of equal `signature` have equal `records`, which are then not read. `None` is equal to none."""
        fingerprint, entry = next(reversed(self._entries.items()), (None, None))
        if entry is None or fingerprint != graph.fingerprint:  # Comparing with the latest is quicker than hashing.
            entry = self._entries.pop(graph.fingerprint, None) or self._make_room(_Entry(Topology(graph)))
            self._entries[graph.fingerprint] = entry
        key = signature, graph.roots, leaf_shapes(graph)
        if (analysis := entry.analyses.get(key)) is not None and analysis.grouping.is_current:
            return analysis
        roles = assign_roles(entry.topology, graph, records())
        self.roles_assigned += 1
        if (plan := entry.plans.get(roles.roles)) is None:
            plan = _remember(entry.plans, roles.roles, make_plan(entry.topology, roles.roles))
            self.plans_made += 1
        terms = plan_terms(graph.nodes, [root[:2] for root in graph.roots], roles)
        analysis = Analysis(plan, roles, group_uses(plan, roles, graph.nodes), terms, ArgumentChecks(roles.records))
        return analysis if signature is None else _remember(entry.analyses, key, analysis)

    def _make_room(self, new: _Entry) -> _Entry:
        nodes = sum(len(entry.topology.names) for entry in (new, *self._entries.values()))
        while nodes > _MAX_NODES and len(self._entries) >= _MIN_GRAPHS:
            nodes -= len(self._entries.pop(next(iter(self._entries))).topology.names)
        return new

    def _forget_owners(self) -> None:
        for entry in self._entries.values():
            entry.analyses.clear()


def _remember(table: dict[K, V], key: K, value: V) -> V:
    if len(table) >= _MAX_VARIANTS:
        del table[next(iter(table))]
    table[key] = value
    return value


PLANS = PlanCache()
