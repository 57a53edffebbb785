"""The parameters that a run measures."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pergrad.base import deepspeed_internals
from lightning_pergrad.base.fsdp_internals import FlatShard
from lightning_pergrad.engine.parameters import contents
from lightning_pergrad.run.settings import Settings
from lightning_pergrad.statistics.coverage import Layers

_PARAMS = operator.itemgetter("params")


def held_by(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """The parameters that these optimizers update."""
    return list(itertools.chain.from_iterable(_PARAMS(group) for each in optimizers for group in each.param_groups))


class Selection:
    """Those of `model`, which may be trained by a DeepSpeed `engine`."""

    def __init__(self, model: nn.Module, settings: Settings, engine: Any = None) -> None:
        self.all = contents(model)[0]
        self.tensors = {name: tensor for name, tensor in self.all.items() if settings.selects(name)}
        if self.all and not self.tensors:
            some = ", ".join(list(self.all)[:3])
            raise ValueError(f"include and exclude leave no parameter to measure. Names look like: {some}")
        are_synced = any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules())
        self.layers = Layers(self.tensors, are_synced, _share(self.tensors, self.all), all_sharded=engine is not None)
        self._is_lazy = any(map(nn.parameter.is_lazy, self.all.values()))
        #: The optimizer of an engine holds flat copies of its parameters.
        self._of_engine = None
        if engine is not None:
            self._of_engine = {n: t for n, t in self.tensors.items() if deepspeed_internals.is_optimized(engine, t)}
        self._owners = {name: id(t.owner if isinstance(t, FlatShard) else t) for name, t in self.tensors.items()}
        self._trained: dict[tuple[int, ...], dict[str, Tensor]] = {}

    def count_again(self) -> None:
        """A lazy layer's parameters have no size until its first forward pass."""
        if self._is_lazy:
            self._is_lazy = any(map(nn.parameter.is_lazy, self.all.values()))
            self.layers.elements = {name: deepspeed_internals.whole_size(each) for name, each in self.tensors.items()}
            self.layers.chosen = _share(self.tensors, self.all)

    def describes(self, tensors: dict[str, Tensor]) -> bool:
        """Whether these are still the model's parameters. FSDP swaps them back and forth, but keeps the originals."""
        return bool(self.layers.sharded) or list(map(id, tensors.values())) == list(map(id, self.all.values()))

    def trained_by(self, optimizers: Iterable[Optimizer] | None) -> dict[str, Tensor]:
        """The selected parameters that these optimizers update, or all. The same ones are the same object each time."""
        if self._of_engine is not None:
            return self._of_engine
        if optimizers is None:
            return self.tensors
        held = tuple(map(id, held_by(optimizers)))
        if (trained := self._trained.get(held)) is None:
            keys = set(held)
            trained = {name: self.tensors[name] for name, key in self._owners.items() if key in keys}
            self._trained = dict(list(self._trained.items())[-15:]) | {held: trained}
        return trained


def _share(chosen: dict[str, Tensor], everything: dict[str, Tensor]) -> float:
    """Of the trained elements."""
    if len(chosen) == len(everything):
        return 1.0
    part, whole = (
        sum(deepspeed_internals.whole_size(t) for t in each.values() if t.requires_grad)
        for each in (chosen, everything)
    )
    return part / whole if whole else 1.0
