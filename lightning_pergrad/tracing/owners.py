"""Arrays of example ids, and the ways to merge them.

An array of ids has as many dimensions as the tensor that it describes. Along each, it cuts the tensor into as few
equal blocks as it can: the ids of `[B, T, d]` and of `[B · T, d]` have `B` entries, whatever `T` is. They live on the
host, so following ownership costs the device nothing.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])

#: The element depends on no example.
NOBODY = -1
#: The element depends on several examples, or on examples that could not be traced.
SEVERAL = -2
#: Ids from here on are those of tokens, whose examples only this step's table knows. See `tokens.py`.
FIRST_TOKEN = 1 << 29
#: Two ids that have this added stand for a run of tokens that begins with them, however long it is.
_RUN = 1 << 28
#: Greater than every id.
UNSET = np.iinfo(np.int32).max
#: Routing by value makes new arrays on every step. The memos are emptied once this many ids have been made.
_MAX_IDS = 1 << 23

_interned: "weakref.WeakValueDictionary[Any, Owners]" = weakref.WeakValueDictionary()
_clear_functions: list[Callable[[], None]] = []


def memoized(function: F) -> F:
    """Remember results: every step asks nearly the same questions as the one before."""
    memo = functools.lru_cache(maxsize=2048)(function)
    forget_with(memo.cache_clear)
    return cast(F, memo)


def forget_with(clear: Callable[[], None]) -> None:
    """Register a memo that holds `Owners`."""
    _clear_functions.append(clear)


def forget(only_if_large: bool = False) -> None:
    """Empty every memo."""
    if Owners.made > _MAX_IDS or not only_if_large:
        Owners.made = 0
        for clear in _clear_functions:
            clear()


class Owners:
    """An immutable array of ids. Equal arrays are one object, so comparing and hashing them is free."""

    __slots__ = (
        "__weakref__",
        "complete",
        "dims",
        "free",
        "has_tokens",
        "ids",
        "in_order",
        "is_run",
        "pooled",
        "shared",
    )
    made = 0

    ids: Ids
    #: The dimensions along which the owner changes.
    dims: tuple[int, ...]
    #: Every element has an owner.
    complete: bool
    #: No element depends on an example.
    free: bool
    #: Some element depends on several examples.
    shared: bool
    #: Elements depend on examples, but none on just one.
    pooled: bool
    #: The number of examples, if they share the first dimension equally and in order. Otherwise 0.
    in_order: int
    has_tokens: bool
    is_run: bool

    def __new__(cls, ids: Ids) -> "Owners":
        ids = _compact(np.asarray(ids, np.int32))
        key = ids.shape, ids.tobytes()
        if (self := _interned.get(key)) is None:
            self = _interned[key] = super().__new__(cls)
            self.ids = np.frombuffer(key[1], np.int32).reshape(key[0])
            self.dims = tuple(dim for dim, size in enumerate(ids.shape) if size > 1)
            lowest, highest = int(ids.min()), int(ids.max())
            self.complete, self.free, self.shared = lowest >= 0, lowest == highest == NOBODY, lowest == SEVERAL
            self.pooled = self.shared and highest < 0
            self.in_order = ids.size if self.dims == (0,) and (ids.ravel() == np.arange(ids.size)).all() else 0
            self.has_tokens, self.is_run = highest >= FIRST_TOKEN, highest >= FIRST_TOKEN + _RUN
            cls.made += ids.size
        return self

    def expanded(self, shape: Sequence[int]) -> Ids:
        """The ids for a tensor of `shape`, with an entry for each element along the dimensions where they change."""
        ids = self.ids
        if self.is_run:
            run = int(ids.min()) - _RUN + np.arange(shape[self.dims[0]], dtype=np.int32)
            return run.reshape([-1 if size > 1 else 1 for size in ids.shape])
        for dim in self.dims:
            if ids.shape[dim] != shape[dim]:
                ids = ids.repeat(shape[dim] // ids.shape[dim], dim)
        return ids


def aligned(*owners: Owners) -> list[Ids]:
    """The ids of several descriptions of one tensor, cut into the same blocks."""
    shape = [math.lcm(*sizes) for sizes in zip(*(each.ids.shape for each in owners), strict=True)]
    return [each.ids if each.is_run and shape[each.dims[0]] == 2 else each.expanded(shape) for each in owners]


def as_run(owners: Owners, shape: Sequence[int]) -> Owners:
    """If a tensor of `shape` has consecutive tokens along one dimension, the form that is the same at any length."""
    is_row = owners.has_tokens and len(owners.dims) == 1 and owners.ids.size == shape[owners.dims[0]]
    return _run_from(owners) if is_row else owners


@memoized
def _run_from(owners: Owners) -> Owners:
    if not (np.diff(owners.ids.ravel()) == 1).all():
        return owners
    return Owners(owners.ids.take([0, 1], owners.dims[0]) + _RUN)


def filled(value: int, ndim: int) -> Ids:
    """The same id for every element."""
    return np.full((1,) * ndim, value, np.int32)


@functools.cache
def uniform(value: int, ndim: int) -> Owners:
    """The same owner for every element."""
    return Owners(filled(value, ndim))


@memoized
def in_order(size: int) -> Owners:
    """The rows of `size` examples, one after the other."""
    return Owners(np.arange(size))


@memoized
def in_turn(owners: Owners) -> int:
    """The number of examples, if they share any one dimension equally and in order. Otherwise 0."""
    return Owners(owners.ids.ravel()).in_order if len(owners.dims) == 1 else 0


def _compact(ids: Ids) -> Ids:
    if ids.size == 0:
        return filled(NOBODY, ids.ndim)
    for dim, size in enumerate(ids.shape):
        if size > 1:
            rows = ids.swapaxes(0, dim).reshape(size, -1)
            changes = np.flatnonzero((rows[1:] != rows[:-1]).any(1)) + 1
            ids = ids[(slice(None),) * dim + (slice(None, None, int(np.gcd.reduce(changes, initial=size))),)]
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


@memoized
def agreed(a: Owners, b: Owners) -> Owners:
    """`agree`, for two descriptions of one tensor."""
    return Owners(agree(*aligned(a, b)))
