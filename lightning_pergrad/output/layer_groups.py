"""Folding many layers into a few groups."""

import functools
from collections import defaultdict

import numpy as np

from lightning_pergrad.base.aliases import Array

Group = tuple[str, list[int]]
MAX_GROUPS = 24


@functools.lru_cache(maxsize=8)
def groups(layers: tuple[str, ...]) -> list[Group]:
    """At most `MAX_GROUPS` named sets of layers, in model order. The largest modules are opened first."""
    closed: list[Group] = [("", list(range(len(layers))))]
    done: list[Group] = []
    while closed:
        closed.sort(key=lambda group: len(group[1]))
        name, members = closed.pop()
        room = MAX_GROUPS - len(closed) - len(done)
        children = _children(name, members, layers)
        if len(children) <= room:
            for child in children:
                (done if len(child[1]) == 1 else closed).append(child)
        elif 4 * len(members) > len(layers) and room > 1:
            done += _ranges(name, children, room)
        else:
            done.append((name, members))
    named = ((layers[members[0]] if len(members) == 1 else name, members) for name, members in done)
    return sorted(named, key=lambda group: group[1][0])


def _children(name: str, members: list[int], layers: tuple[str, ...]) -> list[Group]:
    depth, found = name.count(".") + 2 if name else 1, defaultdict(list)
    for member in members:
        found[".".join(layers[member].split(".")[:depth])].append(member)
    return list(found.items())


def _ranges(name: str, children: list[Group], count: int) -> list[Group]:
    length = -(-len(children) // count)
    runs = (children[start : start + length] for start in range(0, len(children), length))
    return [
        (
            run[0][0] if len(run) == 1 else f"{run[0][0]}-{run[-1][0].removeprefix(f'{name}.')}",
            [member for _, members in run for member in members],
        )
        for run in runs
    ]


def fold(rows: Array, members: list[list[int]]) -> Array:
    """Add up the last dimension over each set of layers. A set with nothing known is NaN."""
    order, starts = np.concatenate(members), np.cumsum([0, *map(len, members[:-1])])
    values = rows[..., order]
    known = ~np.isnan(values)
    sums = np.add.reduceat(np.where(known, values, 0), starts, -1)
    return np.where(np.logical_or.reduceat(known, starts, -1), sums, np.nan)


def noise_scales(variance: Array, variance_margin: Array, signal: Array, signal_margin: Array) -> Array:
    """The noise scale and the ends of its interval. Margins that were added up make the interval wider than needed."""
    with np.errstate(all="ignore"):
        resolved = signal > signal_margin
        lower = np.maximum(variance - variance_margin, 0) / (np.maximum(signal, 0) + signal_margin)
        upper = np.where(resolved, (variance + variance_margin) / (signal - signal_margin), np.inf)
        return np.stack([np.where(resolved, variance / signal, np.nan), lower, upper])
