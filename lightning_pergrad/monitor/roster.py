"""The parameters that a run measures, and the layers that they make up."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pergrad.engine.flat import FlatShard
from lightning_pergrad.engine.parameters import is_sharded, layer_of, named_tensors
from lightning_pergrad.monitor.settings import Settings
from lightning_pergrad.rules.rows import on_device


class Roster:
    """Layers are all those that are selected, frozen or not, so that every rank and step numbers them alike."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._all = named_tensors(model)
        self.tensors = {name: tensor for name, tensor in self._all.items() if settings.selects(name)}
        if self._all and not self.tensors:
            some = ", ".join(list(self._all)[:3])
            raise ValueError(f"include and exclude leave no parameter to measure. Names look like: {some}")
        self.layers = tuple(dict.fromkeys(map(layer_of, self.tensors)))
        numbers = {layer: index for index, layer in enumerate(self.layers)}
        self.layer_numbers = {name: numbers[layer_of(name)] for name in self.tensors}
        self.sharded = any(map(is_sharded, self.tensors.values()))
        self._owners = {name: id(t.owner if isinstance(t, FlatShard) else t) for name, t in self.tensors.items()}
        self._indices: dict[tuple[tuple[str, ...], torch.device], Tensor] = {}

    def describes(self, model: nn.Module) -> bool:
        """Whether the model still has these parameters. FSDP swaps them back and forth, but keeps the originals."""
        return self.sharded or list(map(id, model.parameters())) == list(map(id, self._all.values()))

    def trained_by(self, optimizers: Iterable[torch.optim.Optimizer]) -> list[str]:
        """The names of the selected parameters that these optimizers update."""
        held = {
            id(tensor) for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]
        }
        return [name for name, key in self._owners.items() if key in held]

    def by_layer(self, names: Sequence[str], values: Tensor) -> Tensor:
        """Add up `values`, which has a row for each of `names`, to a row for each layer."""
        if (index := self._indices.get(key := (tuple(names), values.device))) is None:
            if len(self._indices) > 64:
                self._indices.clear()
            index = self._indices[key] = on_device(np.array([self.layer_numbers[n] for n in names]), values.device)
        return values.new_zeros(len(self.layers), *values.shape[1:]).index_add_(0, index, values)
