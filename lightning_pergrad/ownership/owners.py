"""Arrays of example ids, and the ways to merge them.

An array of ids has as many dimensions as the tensor that it describes, and size 1 along those where the owner does
not change. It lives on the host, so following ownership costs the device nothing.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])

#: The element depends on no example.
NOBODY = -1
#: The element depends on several examples, or on examples that could not be traced.
SEVERAL = -2
#: Greater than every id.
UNSET = np.iinfo(np.int32).max

_memos: list[Any] = []


def memoized(function: F) -> F:
    """Remember results: every step asks nearly the same questions as the one before."""
    memo = functools.lru_cache(maxsize=4096)(function)
    _memos.append(memo)
    return cast(F, memo)


def forget() -> None:
    """Empty every memo."""
    for memo in _memos:
        memo.cache_clear()


class Owners:
    """An immutable, hashable array of ids."""

    __slots__ = ("_hash", "_key", "complete", "free", "ids", "pooled", "shared", "varies")

    def __init__(self, ids: Ids) -> None:
        self.ids = compact(np.asarray(ids)).astype(np.int32)
        self._key = self.ids.shape, self.ids.tobytes()
        self._hash = hash(self._key)
        self.varies = self.ids.size > 1
        #: Every element has an owner.
        self.complete = bool((self.ids >= 0).all())
        #: No element depends on an example.
        self.free = bool((self.ids == NOBODY).all())
        #: Some element depends on several examples.
        self.shared = bool((self.ids == SEVERAL).any())
        #: Elements depend on examples, but none on just one.
        self.pooled = self.shared and bool((self.ids < 0).all())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Owners) and self._hash == other._hash and self._key == other._key


def filled(value: int, ndim: int) -> Ids:
    """The same id for every element."""
    return np.full((1,) * ndim, value, np.int32)


@memoized
def uniform(value: int, ndim: int) -> Owners:
    """The same owner for every element."""
    return Owners(filled(value, ndim))


@memoized
def in_order(size: int, ndim: int) -> Owners:
    """One row for each example, along the first dimension."""
    return Owners(np.arange(size).reshape(-1, *[1] * (ndim - 1)))


def compact(ids: Ids) -> Ids:
    """Shrink to size 1 each dimension along which the ids do not change."""
    if ids.size == 0:
        return filled(NOBODY, ids.ndim)
    for dim, size in enumerate(ids.shape):
        if size > 1 and (ids == (first := ids.take([0], dim))).all():
            ids = first
    return ids


def spread(ids: Ids, shape: tuple[int, ...], dims: Iterable[int]) -> Ids:
    """Broadcast `ids` to the full size of `shape` along `dims`."""
    chosen = set(dims)
    return np.broadcast_to(ids, [shape[dim] if dim in chosen else size for dim, size in enumerate(ids.shape)])


def from_extremes(lowest: Ids, highest: Ids) -> Ids:
    """The one owner of each group of ids, from its extremes. `lowest` leaves out `NOBODY`."""
    return np.where(lowest == UNSET, NOBODY, np.where(lowest == highest, lowest, SEVERAL))


def pool(ids: Ids, dims: Iterable[int]) -> Ids:
    """The owners of a reduction over `dims`, which are kept at size 1."""
    axes = tuple(dim for dim in dims if ids.shape[dim] > 1)
    if not axes:
        return ids
    lowest = np.where(ids == NOBODY, UNSET, ids).min(axes, keepdims=True)
    return from_extremes(lowest, ids.max(axes, keepdims=True))


def clash(a: Ids, b: Ids) -> Ids:
    """Where two arrays name different examples."""
    return np.asarray((a != b) & (a != NOBODY) & (b != NOBODY))


def agree(a: Ids, b: Ids) -> Ids:
    """The owner that both arrays allow, and `SEVERAL` where they clash."""
    return np.where(clash(a, b), SEVERAL, np.where(a == NOBODY, b, a))


def prefer(a: Ids, b: Ids) -> Ids:
    """The owner in `a`, or failing that in `b`."""
    return np.where(a >= 0, a, np.where(b >= 0, b, np.minimum(a, b)))
