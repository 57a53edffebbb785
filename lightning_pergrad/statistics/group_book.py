"""What a run remembers of its groups: sums over windows of steps, from which `group_estimates` works.

All sketches of a window are made by one projection, so that they can be multiplied with each other. The next window
has another, so the projections' errors average out, and the scatter between windows measures all that is uncertain.
"""

import dataclasses
import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_pergrad.backward.gradient_sketches import LENGTH
from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.reasons import Cause
from lightning_pergrad.statistics.group_names import MOST_GROUPS, GroupName
from lightning_pergrad.statistics.group_rows import SketchSums, dots
from lightning_pergrad.statistics.step_table import StepTable

#: The number of sketched windows that estimates go back, and of the keys from which a group's samples are counted.
KEPT_WINDOWS, _KEYS = 64, 64


class Tallies(NamedTuple):
    """Sums for each group."""

    examples: Array
    tokens: Array
    #: Over the examples whose loss is known: their number, their targets, and over those the loss and its square.
    with_loss: Array
    targets: Array
    losses: Array
    sq_losses: Array
    #: Over those whose norm is finite, and over those of them whose norm is not zero.
    with_norm: Array
    sq_norms: Array
    with_log: Array
    log_norms: Array
    #: Over those that were sketched.
    sketches: Array
    sq_sketches: Array
    #: The products of two examples of one step, and their number: within the group, and with any other group.
    step_own: Array
    step_own_pairs: Array
    step_rest: Array
    step_rest_pairs: Array
    #: The same over the whole window, in the units of `GroupWindows.products`.
    own: Array
    own_pairs: Array
    rest: Array
    rest_pairs: Array


def tally(table: StepTable, bins: Array | int, shape: tuple[int, int]) -> Array:
    """The `Tallies` that need no sketches, as `[bins, Tallies, groups]`, from the bin of each example."""
    examples, steps = table.examples, table.steps
    is_counted = steps.spread(table.is_measured & ~table.overflows) & (examples.groups >= 0)
    tokens = np.fmax(examples.targets, 0) * steps.spread([facts.classes > 0 for facts in table.facts])
    targets = np.where(np.isnan(examples.targets), 1, examples.targets) * np.isfinite(examples.losses)
    losses, has_norm = np.where(targets > 0, examples.losses, 0), np.isfinite(examples.norms**2)
    norms = np.where(has_norm, examples.norms, 0)
    values = [is_counted, tokens, targets > 0, targets, targets * losses, targets * losses**2]
    values += [has_norm, norms**2, norms > 0, np.log(norms + (norms == 0))]
    # What is not counted goes to a place after the last.
    size, tallies = shape[0] * shape[1], np.zeros((len(Tallies._fields), *shape))
    places = np.where(is_counted, bins * shape[1] + examples.groups, size)
    for sums, each in zip(tallies, values, strict=False):
        sums[:] = np.bincount(places, each, size + 1)[:size].reshape(shape)
    return tallies.swapaxes(0, 1)


class GroupWindows:
    """One optimizer's sums. The last window is still open."""

    def __init__(self) -> None:
        #: `[windows, Tallies, groups]`, for the whole run.
        self.tallies: Array = np.zeros((0, len(Tallies._fields), 0))
        self._products: deque[Array] = deque(maxlen=KEPT_WINDOWS)
        #: The open window, its sums of sketches, and the products and pairs among those that must not count.
        self._window, self._sums, self._left_out = -1, np.zeros((0, LENGTH)), np.zeros((2, 0, 0))
        #: Each group's smallest keys.
        self._keys: Array = np.ones((0, _KEYS))

    def widen(self, count: int) -> None:
        if more := count - len(self._sums):
            self.tallies = np.pad(self.tallies, [(0, 0), (0, 0), (0, more)])
            self._sums = np.pad(self._sums, [(0, more), (0, 0)])
            self._left_out = np.pad(self._left_out, [(0, 0), (0, more), (0, more)])
            self._keys = np.pad(self._keys, [(0, more), (0, 0)], constant_values=1)

    def add(
        self, window: int, tallies: Array, steps: Sequence[tuple[list[SketchSums], bool]], codes: Mapping[Any, int]
    ) -> None:
        """Some `steps` of one window, each with its ranks' sketches and whether its examples are independent."""
        if window != self._window:
            self._window, self._sums, self._left_out = window, np.zeros_like(self._sums), np.zeros_like(self._left_out)
            self.tallies = np.concatenate([self.tallies, [np.zeros_like(tallies)]])
        self.tallies[-1] += tallies
        own = Tallies(*self.tallies[-1])
        had_sketches = own.sketches.any()
        for ranks, are_independent in steps:
            self._add_step(own, ranks, are_independent, codes)
        if steps and own.sketches.any():
            if had_sketches:
                self._products.pop()
            self._products.append(self._multiply(own))

    def _add_step(self, own: Tallies, ranks: list[SketchSums], are_independent: bool, codes: Mapping[Any, int]) -> None:
        # A last row takes the examples that are in no group.
        sums, (counts, squares) = np.zeros((len(self._sums) + 1, LENGTH)), np.zeros((2, len(self._sums) + 1))
        for each in ranks:
            places = np.array([codes[name] for name in each.names])
            sums[places] += each.sums
            counts[places] += each.counts
            squares[places] += each.squares
            self._note_keys(places[each.rows], each.keys)
        sums, counts, squares = sums[:-1], counts[:-1], squares[:-1]
        self._sums += sums
        own.sketches[:] += counts
        own.sq_sketches[:] += squares
        if not are_independent or any(each.shares_samples for each in ranks):
            self._left_out += [dots(sums, sums), np.outer(counts, counts)]
            return
        self._left_out += [np.diag(squares), np.diag(counts)]
        lengths = np.einsum("ij,ij->i", sums, sums)
        own.step_own[:] += (lengths - squares) * (counts > 1)
        own.step_own_pairs[:] += counts * (counts - 1)
        own.step_rest[:] += np.einsum("ij,j->i", sums, sums.sum(0)) - lengths
        own.step_rest_pairs[:] += counts * (counts.sum() - counts)

    def _multiply(self, own: Tallies) -> Array:
        """The open window's `products`, which are also entered in its `own` tallies."""
        products, pairs = [dots(self._sums, self._sums), np.outer(own.sketches, own.sketches)] - self._left_out
        both = np.array([products * (pairs > 0) / (own.sq_sketches.sum() or 1), pairs / own.sketches.sum()])
        own.own[:], own.own_pairs[:] = both.diagonal(0, 1, 2)
        own.rest[:], own.rest_pairs[:] = (both * (1 - np.eye(len(pairs)))).sum(2)
        return both.astype(np.float32)

    def _note_keys(self, codes: Array, keys: Array) -> None:
        is_small = (codes >= 0) & (keys < self._keys[codes, -1])
        for code in set(codes[is_small].tolist()):
            smallest = sorted({*self._keys[code].tolist(), *keys[is_small & (codes == code)].tolist()})[:_KEYS]
            self._keys[code, : len(smallest)] = smallest

    def samples(self) -> Array:
        """About how many different samples each group's sketches have had, from how small its smallest keys are."""
        last = self._keys[:, -1]
        return np.where(last < 1, (_KEYS - 1) / last, (self._keys < 1).sum(1))

    def products(self) -> Array:
        """Over the pairs of examples, the sum of their dot products and their number: `[windows, 2, groups, groups]`.

        These are the latest windows that have sketches. A product is in units of its window's mean square, or the first
        windows would decide alone. And a window weighs as its examples do, not as their pairs.
        """
        products = np.zeros((len(self._products), *self._left_out.shape))
        for own, each in zip(products, self._products, strict=True):
            own[:, : each.shape[1], : each.shape[2]] = each
        return products

    def state(self) -> dict[str, Any]:
        arrays = [self.tallies, self._sums, self._left_out, self._keys, *self._products]
        return {"arrays": list(map(torch.tensor, arrays)), "window": self._window}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "GroupWindows":
        windows = cls()
        arrays = (each.numpy(force=True).copy() for each in state["arrays"])
        windows.tallies, windows._sums, windows._left_out, windows._keys, *products = arrays
        windows._products.extend(products)
        windows._window = state["window"]
        return windows


class GroupBook:
    """A group's code is its place among the `names`."""

    def __init__(self) -> None:
        self.names: tuple[GroupName, ...] = ()
        self.by_optimizer: dict[int, GroupWindows] = {}
        #: The latest window, and the number of examples so far.
        self.window, self.examples = -1, 0
        #: Whether there were too many groups, so that all have been dropped.
        self.is_refused = False

    @np.errstate(all="ignore")
    def add(self, table: StepTable) -> StepTable:
        """Enter these steps. Returns them with their examples' codes."""
        windows = [max([row.window for row in facts.groups], default=-1) for facts in table.facts]
        if max(windows) < 0 or self.is_refused:
            return dataclasses.replace(table, group_names=self.names)
        members = [name for facts in table.facts for row in facts.groups for name in row.names]
        self.names = tuple(name for name in dict.fromkeys([*self.names, *members]) if name is not None)
        if len(self.names) > MOST_GROUPS:
            self.names, self.by_optimizer, self.is_refused = (), {}, True
        if not self.names:
            return table
        codes = {None: -1} | {name: code for code, name in enumerate(self.names)}
        examples = dataclasses.replace(table.examples, groups=np.array(list(map(codes.__getitem__, members))))
        table = dataclasses.replace(table, examples=examples, group_names=self.names)
        self.window, self.examples = max(windows), self.examples + len(members)
        self.by_optimizer.setdefault(table.optimizer, GroupWindows())
        for each in self.by_optimizer.values():
            each.widen(len(self.names))
        self._enter(table, windows, codes)
        return table

    def _enter(self, table: StepTable, windows: list[int], codes: Mapping[Any, int]) -> None:
        numbers, bins = np.unique(windows, return_inverse=True)
        tallies = tally(table, table.steps.spread(bins), (len(numbers), len(self.names)))
        for window, own in zip(numbers.tolist(), tallies, strict=True):
            steps = []
            for facts in itertools.compress(table.facts, (np.array(windows) == window) & ~table.overflows):
                if ranks := [row.sketches for row in facts.groups if row.sketches and row.window == window]:
                    steps.append((ranks, all(why.cause is Cause.TOKEN_MEAN for why in facts.coverage.coupled)))
            if window >= 0:
                self.by_optimizer[table.optimizer].add(window, own, steps, codes)

    def state(self) -> dict[str, Any]:
        windows = {index: windows.state() for index, windows in self.by_optimizer.items()}
        return {"names": list(self.names), "window": self.window, "examples": self.examples, "windows": windows}

    @classmethod
    def restore(cls, state: dict[str, Any] | None) -> "GroupBook":
        """After a refusal, the setting may have been put right."""
        book = cls()
        if state is not None and state["names"]:
            book.names, book.window, book.examples = tuple(state["names"]), state["window"], state["examples"]
            book.by_optimizer = {index: GroupWindows.restore(each) for index, each in state["windows"].items()}
        return book
