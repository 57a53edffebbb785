"""A judge for each group, so that what is usual in one source is nothing against its samples."""

import dataclasses
from collections.abc import Callable

import numpy as np

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.samples.causes import Judge, Means, Verdicts

#: A group with fewer samples is compared with all samples. Cut-offs come from at least this many of a larger one.
_FEW, _ENOUGH = 100, 1024


class Judges:
    """Takes its cut-offs from about `count` of the samples.

    Args:
        means: Gives those of the samples in some slots.
        groups: The group of the sample in each slot, or -1. It may be empty if there are no groups.
    """

    def __init__(self, means: Callable[[Array], Means], size: int, groups: Array, count: int, supervised: bool) -> None:
        self._of_all = Judge(means(np.arange(0, size, 1 + size // count)), supervised)
        self._of_group: dict[int, Judge] = {}
        sizes = np.bincount(groups + 1)[1:]
        for group in np.flatnonzero((sizes >= _FEW) & (sizes < size)).tolist():
            members = np.flatnonzero(groups == group)
            reference = means(members[:: 1 + len(members) // max(count // len(sizes), _ENOUGH)])
            # A group that is one class is compared with itself anyway, and its rivals are in the other groups.
            if not reference.labels.min() == reference.labels.max() >= 0:
                self._of_group[group] = Judge(reference, supervised)

    def __call__(self, means: Callable[[Array], Means], slots: Array, groups: Array, has_copy: Array) -> Verdicts:
        """On the samples in these `slots`, which are of these `groups`."""
        if not self._of_group or not len(slots):
            return self._of_all(means(slots), has_copy)
        groups = np.where(np.isin(groups, list(self._of_group)), groups, -1)
        rows = {group: np.flatnonzero(groups == group) for group in np.unique(groups).tolist()}
        parts = [self._of_group.get(g, self._of_all)(means(slots[own]), has_copy[own]) for g, own in rows.items()]
        order = np.concatenate(list(rows.values())).argsort()
        names = (field.name for field in dataclasses.fields(Verdicts))
        return Verdicts(*(np.concatenate([getattr(part, name) for part in parts])[order] for name in names))
