"""Which uses can wait, to be reduced several at a time."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_pergrad.base import torch_internals
from lightning_pergrad.plan.plan import Plan, Site
from lightning_pergrad.plan.roles import Role, Roles
from lightning_pergrad.rules.use import NEEDS, RULES, Rule
from lightning_pergrad.tracing.owners import Owners


@dataclass(frozen=True, eq=False)
class Kind:
    """What uses must have in common to be joined into one with more examples. Their tensors' shapes must agree too."""

    rule: Rule
    #: The inputs that are parameters, with their shapes and whether each is its parameter's transpose.
    inputs: tuple[tuple[int, tuple[int, ...], bool], ...]
    #: Those of the output, which change along one dimension only.
    owners: Owners
    #: The saved tensors that have the output's rows, and those that serve all rows.
    rows: tuple[str, ...]
    shared: tuple[str, ...]
    #: Reads a node's `rows` and then its `shared` tensors.
    read: Callable[[Any], Any]
    read_settings: Callable[[Any], Hashable]
    #: For each layout of those tensors: their recorded reduction, `None` if there is none, or `True` if it is new.
    programs: dict[Hashable, Any] = field(default_factory=dict)


class DirectUse(NamedTuple):
    """The only use of each of its parameters."""

    site: Site
    kind: Kind
    #: In the order of the kind's inputs.
    names: dict[str, None]


@dataclass(frozen=True)
class Grouping:
    direct: tuple[DirectUse, ...]
    #: The plan's other uses.
    others: tuple[Site, ...]
    rules: dict[str, Rule]

    @property
    def is_current(self) -> bool:
        """Whether the rules are still the ones that are registered."""
        return all(RULES.get(name) is rule for name, rule in self.rules.items())


def group_uses(plan: Plan, roles: Roles, nodes: Sequence[Any]) -> Grouping:
    direct, others, rules = [], [], {}
    kinds: dict[Hashable, Kind | None] = {}
    for site in plan.uses:
        rule, owners, kind = RULES.get(site.name), roles.owners[site.place], None
        names = tuple([plan.leaves.get(route.place) for route in site.routes])
        alone = all(plan.sites[route.place].expected == 1 for route in site.routes)
        if (
            rule is not None
            and rule in NEEDS
            and site.role is Role.OWNED
            and list(owners) == [0]
            and alone
            and set(map(type, names)) == {str}
        ):
            node = nodes[site.place]
            inputs = tuple([(r.input, torch_internals.input_shape(node, r.input), r.transposed) for r in site.routes])
            if (key := (site.name, inputs, owners[0])) not in kinds:
                kinds[key] = _kind(rule, inputs, owners[0], node)
            kind = kinds[key]
        if kind is None:
            others.append(site)
        else:
            direct.append(DirectUse(site, kind, dict.fromkeys(names)))  # type: ignore[arg-type]
            rules[site.name] = kind.rule
    return Grouping(tuple(direct), tuple(others), rules)


def _kind(rule: Rule, inputs: tuple[tuple[int, tuple[int, ...], bool], ...], owners: Owners, node: Any) -> Kind | None:
    needs, ndim = NEEDS[rule], owners.ids.ndim
    if len(owners.dims) != 1 or not owners.complete or any(index not in needs.rows for index, *_ in inputs):
        return None
    (dim,) = owners.dims
    if dim > 0 and not needs.broadcasts:
        return None
    # A parameter that has an entry for each row is not shared by the examples.
    if needs.broadcasts and any(len(shape) >= ndim - dim and shape[dim - ndim] > 1 for _, shape, _ in inputs):
        return None
    rows = tuple(dict.fromkeys(name for index, *_ in inputs for name in needs.rows[index]))
    shared = needs.shared if rows else ()
    settings = [name for name in needs.settings if hasattr(type(node), f"_saved_{name}")]
    return Kind(rule, inputs, owners, rows, shared, _reader([*rows, *shared]), _reader(settings))


def _reader(names: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) < 2:
        name = f"_saved_{names[0]}" if names else None
        return (lambda node: (getattr(node, name),)) if name else lambda _: ()
    return operator.attrgetter(*[f"_saved_{name}" for name in names])
