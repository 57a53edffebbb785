"""Finding, among sketches of inputs, those that are much nearer to each other than chance would put them."""

from collections.abc import Iterator

import numpy as np
from tqdm.auto import tqdm

from lightning_pergrad.backward.sketches import GROUPS
from lightning_pergrad.base.aliases import Array

#: Copies are sought within the leaves of this many random trees. A pair that one tree parts, another keeps together.
_TREES, _LEAF = 4, 512
#: A copy is at most this share as far as the `_REFERENCE`-th neighbour.
_NEAR, _REFERENCE = 0.5, 8
#: In each group of columns it is at most this share as far as a random pair.
_NEAR_IN_GROUP = 0.55
#: Sketches of equal inputs differ by less than this share of their length.
_ROUNDING = 2e-6
#: With more than this share of exact copies, the steps of this many other inputs to their nearest are compared.
_MANY, _STEPS = 0.02, 1000
_CHUNK = 1 << 13


def find_copies(sketches: Array, keys: Array) -> Array:
    """For each row that of a near copy, or -1. Copies have equal `keys`. The `sketches` are overwritten."""
    copies = np.full(len(sketches), -1, np.int32)
    if len(sketches) < 2:
        return copies
    points, some = _scaled(sketches), slice(None, None, 1 + len(sketches) // _CHUNK)
    has_few_values = np.linalg.matrix_rank(points[some]) < points.shape[1]
    if keys.any():  # Of two equal sketches, the one with the same key is then the nearer.
        for column, values in enumerate(points.T, 1):
            values += 0.1 * np.sin(keys * float(column))
    nearest, (first, middle, last) = _search(points)
    # A few values that most samples share, such as some flags, are not what tells the samples apart.
    if has_few_values and len(points) > _REFERENCE and not np.median(last) > 0:
        return copies
    near = first == 0
    # Where one changed value so often gives another sample, chance also makes many equal.
    if near.mean() > _MANY and _is_lattice(points, nearest, np.flatnonzero(~near)):
        return copies
    if np.count_nonzero(last) > 2 * _REFERENCE:
        # In d dimensions, chance puts a neighbour within t of the k-th about k·tᵈ of the time, and the ratio of
        # any two neighbours' distances tells d (Facco et al. 2017). Chance may name about half a sample in all.
        halving = float(np.median(middle[last > 0] / last[last > 0]))
        share = min(_NEAR, halving ** np.log2(2 * _REFERENCE * len(points)))
        # One of many copies has only copies for neighbours, so no neighbourhood counts as unusually small.
        # Two inputs that are both next to nothing, such as very short texts, are near without being alike.
        lengths = np.sqrt(np.einsum("ij,ij->i", points, points))
        near |= first < np.minimum(share * np.maximum(last, np.quantile(last, 0.1)), lengths * 2 / 3)
    rows = np.flatnonzero(near & (keys == keys[nearest]))
    rows = rows[_by_group(points[rows] - points[nearest[rows]]).max(1) < _NEAR_IN_GROUP]
    copies[nearest[rows]] = rows
    copies[rows] = nearest[rows]
    return copies


def _is_lattice(points: Array, nearest: Array, rows: Array) -> bool:
    """Whether most of these `rows` differ from their nearest by a step that recurs, as when one category is another."""
    rows = rows[:: 1 + len(rows) // _STEPS]
    direction = np.random.default_rng(0).standard_normal(points.shape[1])
    steps = np.sort(np.abs((points[rows] - points[nearest[rows]]) @ direction))
    counts = np.diff(np.flatnonzero(np.diff(steps, prepend=-np.inf, append=np.inf) > 1e-5 * np.append(steps, 0)))
    # Two that are each other's nearest have the same step anyway.
    return bool(2 * counts[counts > 2].sum() > len(steps))


def _by_group(points: Array) -> Array:
    return np.asarray(np.linalg.norm(points.reshape(len(points), GROUPS, points.shape[1] // GROUPS), axis=2))


def _scaled(sketches: Array) -> Array:
    """In place, so that a random pair is about 1 apart in each group of columns. Each input then counts alike."""
    some = sketches[:: 1 + len(sketches) // _CHUNK].astype(float)
    distances = _by_group(some - some[np.random.default_rng(0).permutation(len(some))])
    usual = [np.median(each[each > 0]) if each.any() else 1 for each in distances.T]
    sketches /= np.repeat(usual, sketches.shape[1] // GROUPS)
    return sketches


def _search(points: Array) -> tuple[Array, Array]:
    """Each one's nearest, and the distances to that, to the middle neighbour and to the reference."""
    nearest, distances = np.zeros(len(points), np.int32), np.full((3, len(points)), np.inf, np.float32)
    trees, random = _TREES if len(points) > _LEAF else 1, np.random.default_rng(0)
    with tqdm(desc="pergrad: comparing samples", total=trees * len(points), delay=2, unit_scale=True) as progress:
        for _ in range(trees):
            for leaf in _leaves(points, np.arange(len(points), dtype=np.int32), random):
                others, found = _nearest(points[leaf])
                nearest[leaf] = np.where(found[0] < distances[0, leaf], leaf[others], nearest[leaf])
                distances[:, leaf] = np.minimum(distances[:, leaf], found)
                progress.update(len(leaf))
    return nearest, distances


def _leaves(points: Array, members: Array, random: np.random.Generator) -> Iterator[Array]:
    if len(members) <= _LEAF:
        yield members
        return
    direction = random.standard_normal(points.shape[1], np.float32)
    chunks = np.split(members, range(_CHUNK, len(members), _CHUNK))
    order = np.concatenate([points[chunk] @ direction for chunk in chunks]).argpartition(len(members) // 2)
    for half in np.array_split(members[order], 2):
        yield from _leaves(points, half, random)


def _nearest(points: Array) -> tuple[Array, Array]:
    """As `_search`, among these points alone. Distances within rounding are zero."""
    centred, count = points - points.mean(0), min(_REFERENCE, len(points) - 1)
    centred /= np.abs(centred).max() or 1
    squares = centred @ (-2 * centred.T)
    squares += np.square(centred).sum(1)
    np.fill_diagonal(squares, np.inf)
    # These squares have few digits to spare, so they only choose the neighbours.
    nearest = squares.argmin(1)
    least = np.sort(np.partition(squares, count - 1)[:, :count])
    others = [nearest, *((squares == least[:, [k]]).argmax(1) for k in ((count - 1) // 2, count - 1))]
    distances = np.linalg.norm((points[others] - points).astype(float), axis=2)
    return nearest, np.where(distances > _ROUNDING * np.linalg.norm(points.astype(float), axis=1), distances, 0)
