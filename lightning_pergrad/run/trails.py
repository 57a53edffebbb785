"""A short sketch of each step's gradient, whose products with other steps' sketches are about the gradients' own.

Evenly spaced elements of each parameter's gradient get fixed random signs, and are added up in `WIDTH` buckets. That
takes three kernels and no wait, and a few megabytes however large the model is.
"""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_pergrad.backward.named_rows import on_one_device
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.engine.parameters import is_sharded
from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.run.momentum import momentum_of
from lightning_pergrad.statistics.coverage import Layers, Names
from lightning_pergrad.statistics.entries import TrailEntry
from lightning_pergrad.statistics.ledger import Ledger
from lightning_pergrad.statistics.ranks import Ranks

WIDTH = 2048
#: The most elements that are read of one parameter.
_MOST = 8192
_LAYOUT, _DEVICE = operator.attrgetter("layout"), operator.attrgetter("device")


class TrailMaker:
    """`sample` after each backward pass, before anything clips the gradients, and `enter` at the optimizer's step."""

    def __init__(self, ranks: Ranks) -> None:
        #: It does nothing unless a step's examples have been found to depend on each other.
        self.is_on = False
        self._ranks = ranks
        #: Those that have been seen to step, and the numbers of those whose latest step was entered.
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unbroken: set[int] = set()
        #: For each parameter that has had a gradient, zeros to keep its place while it has none, and its stride.
        self._blanks: dict[str, Tensor] = {}
        self._strides: dict[str, int] = {}
        self._sample: Tensor | None = None
        #: For each optimizer's parameters, the factor for each element of a sample.
        self._weights: dict[Names, Tensor] = {}

    def sample(self, grads: Mapping[str, Any]) -> None:
        self._sample = None
        if not self.is_on or set(map(_LAYOUT, grads.values())) != {torch.strided}:
            return
        if set(map(type, grads.values())) != {Tensor}:
            grads = {name: grad.to_local() if is_sharded(grad) else grad for name, grad in grads.items()}
        sizes, strides = _spacings(tuple(map(Tensor.numel, grads.values())))
        # A gradient fills its memory, so this view suits any order of its dimensions.
        views = dict(zip(grads, map(Tensor.as_strided, grads.values(), sizes, strides), strict=True))
        if not views.keys() <= self._blanks.keys():
            self._blanks |= {name: view.new_zeros(()).expand_as(view) for name, view in views.items()}
            self._strides |= {name: view.stride(0) for name, view in views.items()}
            self._weights = {}
        pieces = list((self._blanks | views).values())
        if len(set(map(_DEVICE, pieces))) > 1:
            pieces = on_one_device(pieces)
        pieces.append(pieces[0].new_zeros(-sum(map(Tensor.numel, pieces)) % WIDTH))
        self._sample = torch.cat(pieces).view(-1, WIDTH)

    def interrupt(self) -> None:
        """A step goes by that is not measured."""
        self._unbroken.clear()

    def enter(
        self, index: int, optimizer: Optimizer | None, layers: Layers, names: Names, ledger: Ledger
    ) -> TrailEntry | Reason:
        """Write the sketch of these parameters' gradients, as the latest pass left them."""
        follows = index in self._unbroken
        self._unbroken.discard(index)
        if self._sample is None:
            return Reason(Cause.NO_LAGS, "their gradients are sparse, or kept by DeepSpeed")
        if isinstance(momentum := momentum_of(self.optimizers if optimizer is None else [optimizer]), Reason):
            return momentum
        if names not in self._weights:
            weights = self._weigh(set(names), layers, self._sample)
            self._weights = dict(list(self._weights.items())[-3:]) | {names: weights}
        self._unbroken.add(index)
        spans = ledger.write({"sketch": (self._sample.real * self._weights[names]).sum(0)})
        return TrailEntry(spans["sketch"], momentum, follows)

    def _weigh(self, names: set[str], layers: Layers, sample: Tensor) -> Tensor:
        """An element stands for those that its stride skips. Ranks have different signs, so their sketches add up."""
        factors = [
            math.sqrt(stride / (1 if name in layers.sharded else self._ranks.count)) * (name in names)
            for name, stride in self._strides.items()
        ]
        weights = np.repeat(np.array(factors, np.float32), list(map(len, self._blanks.values())))
        weights[np.random.default_rng(self._ranks.rank).random(len(weights)) < 0.5] *= -1
        return on_device(np.pad(weights, (0, sample.numel() - len(weights))).reshape(-1, WIDTH), sample.device)


@functools.lru_cache(maxsize=16)
def _spacings(counts: tuple[int, ...]) -> tuple[list[tuple[int]], list[tuple[int]]]:
    """Sizes and strides for tensors of so many elements. A stride that divides no dimension meets all columns alike."""
    strides = [
        next(stride for stride in itertools.count(max(1, math.ceil(count / _MOST))) if math.gcd(stride, count) == 1)
        for count in counts
    ]
    sizes = [(math.ceil(count / stride),) for count, stride in zip(counts, strides, strict=True)]
    return sizes, [(stride,) for stride in strides]
