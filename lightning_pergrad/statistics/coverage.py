"""The layers of a model, and how much of it a step's numbers include."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lightning_pergrad.base.aliases import Array, Json
from lightning_pergrad.base.deepspeed_internals import whole_size
from lightning_pergrad.base.reasons import Reason
from lightning_pergrad.engine.parameters import is_sharded, layer_of

Names = tuple[str, ...]


@dataclass(frozen=True)
class Coverage:
    """What a step's numbers include, and with what caveats."""

    #: The number of elements in the parameters that were measured.
    measured: int
    #: For each parameter that was not: the reason, and its number of elements.
    uncovered: Mapping[str, tuple[Reason, int]]
    #: For each parameter that took the fallback, the operations that have no rule.
    slow: Mapping[str, str]
    coupled: frozenset[Reason]

    @property
    def total(self) -> int:
        return self.measured + sum(count for _, count in self.uncovered.values())

    @property
    def fraction(self) -> float:
        return self.measured / max(1, self.total)

    def stored(self) -> Json:
        """As plain data."""
        uncovered = {name: (str(reason), count) for name, (reason, count) in self.uncovered.items()}
        coupled = sorted(map(str, self.coupled))
        return {"measured": self.measured, "uncovered": uncovered, "slow": self.slow, "coupled": coupled}


class Layers:
    """Those of all selected parameters, frozen or not, so that every rank and step numbers them alike.

    Args:
        are_synced: The model has batch norm over all ranks.
        chosen: The share of the model's trained parameters that `include` and `exclude` leave.
        all_sharded: A rank holds only a piece of each gradient, even of a parameter that it has whole.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], are_synced: bool = False, chosen: float = 1.0, all_sharded: bool = False
    ) -> None:
        self.chosen = chosen
        self.names, self.are_synced = tuple(dict.fromkeys(map(layer_of, tensors))), are_synced
        numbers = {layer: number for number, layer in enumerate(self.names)}
        #: For each parameter: the number of its layer, and of its elements.
        self.numbers = {name: numbers[layer_of(name)] for name in tensors}
        self.elements = {name: whole_size(tensor) for name, tensor in tensors.items()}
        self.sharded = frozenset(name for name, tensor in tensors.items() if all_sharded or is_sharded(tensor))
        #: What to call the layers whose names are those of whole modules, such as `net.pos` for `net`.
        self.labels = _labels(tensors, self.names)

    def add_up(self, names: Names, values: Array, left_out: Names) -> Array:
        """From a value for each parameter, the sum for each layer, and after them that of those `left_out`."""
        return np.bincount(_numbers_of(self, names, left_out), values, len(self.names) + 1)

    def coverage(
        self, elements: int, uncovered: Mapping[str, Reason], slow: Mapping[str, str], coupled: frozenset[Reason]
    ) -> Coverage:
        """`elements` counts the parameters that have a gradient, whether or not they are `uncovered`."""
        if not uncovered:
            return Coverage(elements, {}, slow, coupled)
        left_out = {name: (uncovered[name], count) for name, count in self.elements.items() if name in uncovered}
        slow = {name: operations for name, operations in slow.items() if name not in uncovered}
        return Coverage(max(0, elements - sum(count for _, count in left_out.values())), left_out, slow, coupled)


# Most steps have the same parameters as the one before, so nothing below runs on them.
@functools.lru_cache(maxsize=16)
def _numbers_of(layers: Layers, names: Names, left_out: Names) -> Array:
    numbers = layers.numbers | dict.fromkeys(left_out, len(layers.names))
    return np.array([numbers[name] for name in names], int)


@functools.lru_cache(maxsize=16)
def extent_of(layers: Layers, groups: frozenset[Names]) -> tuple[int, Array]:
    """The number of elements in these parameters, and whether each layer has any of them."""
    names = set().union(*groups)
    is_reached = np.isin(np.arange(len(layers.names) + 1), [layers.numbers[name] for name in names])
    return sum(layers.elements[name] for name in names), is_reached


def _labels(names: Iterable[str], layers: Iterable[str]) -> dict[str, str]:
    parents = {layer[:at] for layer in layers for at, letter in enumerate(layer) if letter == "."}
    labels: dict[str, str] = {}
    for name in names:
        layer, _, attribute = name.rpartition(".")
        if layer in parents and layer == layer_of(name):
            labels[layer] = f"{labels[layer]}, {attribute}" if layer in labels else name
    return labels
