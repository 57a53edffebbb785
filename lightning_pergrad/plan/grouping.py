"""Which uses are alike, so that a pass can join them into one use with more examples.

This is worked out once for a plan. It holds no owners and no length, and so serves batches of any.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_pergrad.base import torch_internals
from lightning_pergrad.factors import Factor, permute
from lightning_pergrad.plan.plan import WEIGHTED, Plan, Route, Site
from lightning_pergrad.plan.roles import Role, Roles
from lightning_pergrad.plan.topology import Graph
from lightning_pergrad.rules.use import NEEDS, RULES, Rule, Use


class ParameterInput(NamedTuple):
    """An input of an operation that is a parameter, or the transpose of one."""

    position: int
    shape: tuple[int, ...]
    transposed: bool

    def to_parameter(self, factor: Factor) -> Factor:
        """The parameter's factor, from this input's."""
        return permute(factor, self.shape, range(len(self.shape))[::-1]) if self.transposed else factor


@dataclass(frozen=True, eq=False)
class Group:
    """Uses of one operation with parameters of one shape. Each is the only use of its parameters."""

    #: In the order in which the backward pass comes to them, each with its parameters in the order of `inputs`.
    sites: tuple[Site, ...]
    parameters: tuple[tuple[str, ...], ...]
    rule: Callable[[Use], Any]
    inputs: tuple[ParameterInput, ...]
    #: The number of elements of the weight, if the operation is a product with one.
    weight: int
    #: The names of the saved tensors that have the output's rows, and of those that serve all rows.
    rows: tuple[str, ...]
    shared: tuple[str, ...]
    #: Gives a node's saved values that are no tensors.
    read_settings: Callable[[Any], Hashable]

    @functools.cached_property
    def places(self) -> tuple[int, ...]:
        return tuple(site.place for site in self.sites)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The parameters in the order of the joined results: the first input of every use, then the second."""
        return tuple(itertools.chain.from_iterable(zip(*self.parameters, strict=True)))

    def part(self, members: Sequence[int]) -> "Group":
        """The group of some of these uses."""
        if len(members) == len(self.sites):
            return self
        sites, parameters = tuple([self.sites[k] for k in members]), tuple([self.parameters[k] for k in members])
        return dataclasses.replace(self, sites=sites, parameters=parameters)

    def can_join(self, dims: tuple[int, ...], ndim: int) -> bool:
        """Whether the examples share the parameters, if the output's owners change along these of its dimensions."""
        if not dims or not NEEDS[self.rule].broadcasts:
            return dims == (0,)
        features = ndim - 1 - dims[-1]
        return all(math.prod(each.shape[::-1][features:]) == 1 for each in self.inputs)


@dataclass(frozen=True)
class Grouping:
    groups: tuple[Group, ...]
    #: The plan's other uses.
    others: tuple[Site, ...]
    rules: dict[str, Rule]
    #: The parameters, in the order in which the backward pass finishes with them.
    order: tuple[str, ...] = ()
    #: The places of the products whose weight has other products too. Their norms come from the sum of them all.
    sharing: frozenset[int] = frozenset()

    @property
    def is_current(self) -> bool:
        """Whether the rules are still the ones that are registered."""
        return all(RULES.get(name) is rule for name, rule in self.rules.items())


def leaf_shapes(graph: Graph) -> Hashable:
    """Models that differ only in their widths share a plan, but not a grouping."""
    leaves = list(map(graph.nodes.__getitem__, graph.leaves))
    try:
        return tuple(map(operator.attrgetter("variable.shape"), leaves))
    except AttributeError:  # FSDP's gathered views count as leaves, though they are none.
        return tuple(torch_internals.output_shape(node, 0) for node in leaves)


def group_uses(plan: Plan, roles: Roles, nodes: Sequence[Any]) -> Grouping:
    """Uses that look alike on this step form a group. A pass splits it if they turn out to differ."""

    def in_running_order(sites: Sequence[Site]) -> list[Site]:
        return sorted(sites, key=lambda site: torch_internals.node_number(nodes[site.place]), reverse=True)

    alike: dict[Hashable, list[Site]] = defaultdict(list)
    others = []
    for site in in_running_order(plan.uses):
        node, owners = nodes[site.place], roles.owners[site.place]
        if list(owners) == [0] and _is_direct(site, plan):
            rule, shape = RULES[site.name], torch_internals.output_shape(node, 0)
            settings = _settings_reader(node.__class__, rule)(node)
            alike[site.name, _inputs(site, node), settings, shape, owners[0]].append(site)
        else:
            others.append(site)
    groups = tuple(_make_group(sites, plan, nodes[sites[0].place]) for sites in alike.values())

    routes = [route for site in in_running_order((*plan.uses, *plan.graphs)) for route in site.routes]
    names = [leaf for route in routes for leaf in sorted(route.leaves, key=str) if isinstance(leaf, str)]
    by_last_use = tuple(dict.fromkeys(reversed(names)))[::-1]
    rules = {group.sites[0].name: group.rule for group in groups}
    return Grouping(groups, tuple(others), rules, by_last_use, _sharing_weights(others))


def _is_direct(site: Site, plan: Plan) -> bool:
    """Whether the rule can wait, and its factors go straight to parameters that have no other use."""
    needs = NEEDS.get(RULES.get(site.name))
    if needs is None or site.role is not Role.OWNED:
        return False
    return all(route.input in needs.rows and _ends_alone(route, plan) for route in site.routes)


def _ends_alone(route: Route, plan: Plan) -> bool:
    return plan.sites[route.place].expected == 1 and isinstance(plan.leaves.get(route.place), str)


def _inputs(site: Site, node: Any) -> tuple[ParameterInput, ...]:
    return tuple(ParameterInput(r.input, torch_internals.input_shape(node, r.input), r.transposed) for r in site.routes)


def _make_group(sites: list[Site], plan: Plan, node: Any) -> Group:
    rule, inputs = RULES[sites[0].name], _inputs(sites[0], node)
    parameters = tuple(tuple([str(plan.leaves[route.place]) for route in site.routes]) for site in sites)
    weight = sum(math.prod(shape) for index, shape, _ in inputs if _is_weight(sites[0], index))
    rows = tuple(dict.fromkeys(name for index, _, _ in inputs for name in NEEDS[rule].rows[index]))
    shared = NEEDS[rule].shared if rows else ()
    read_settings = _settings_reader(node.__class__, rule)
    return Group(tuple(sites), parameters, rule, inputs, weight, rows, shared, read_settings)


def _is_weight(site: Site, index: int) -> bool:
    return site.name in WEIGHTED and WEIGHTED[site.name][0] == index


def _sharing_weights(sites: Sequence[Site]) -> frozenset[int]:
    weights = {site.place: (r.place, r.output) for site in sites for r in site.routes if _is_weight(site, r.input)}
    uses = Counter(weights.values())
    return frozenset(place for place, weight in weights.items() if uses[weight] > 1)


@functools.cache
def _settings_reader(kind: type, rule: Rule) -> Callable[[Any], Hashable]:
    names = [name for name in NEEDS[rule].settings if name in torch_internals.saved_argument_names(kind)]
    return torch_internals.saved_reader(*names) if names else type
