"""The parameters that a run measures, and the layers that they make up."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pergrad.base.fsdp_internals import FlatShard
from lightning_pergrad.engine.parameters import contents, is_sharded, layer_of
from lightning_pergrad.monitor.settings import Settings


class ParameterIndex:
    """Layers are all those that are selected, frozen or not, so that every rank and step numbers them alike."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.all = contents(model)[0]
        self.tensors = {name: tensor for name, tensor in self.all.items() if settings.selects(name)}
        if self.all and not self.tensors:
            some = ", ".join(list(self.all)[:3])
            raise ValueError(f"include and exclude leave no parameter to measure. Names look like: {some}")
        self.layers = tuple(dict.fromkeys(map(layer_of, self.tensors)))
        numbers = {layer: index for index, layer in enumerate(self.layers)}
        self.layer_numbers = {name: numbers[layer_of(name)] for name in self.tensors}
        self.labels = _labels(self.tensors, self.layers)
        self.sharded = frozenset(name for name, tensor in self.tensors.items() if is_sharded(tensor))
        self.syncs_batch_norm = any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules())
        self._owners = {name: id(t.owner if isinstance(t, FlatShard) else t) for name, t in self.tensors.items()}

    def describes(self, tensors: dict[str, Tensor]) -> bool:
        """Whether these are still the model's parameters. FSDP swaps them back and forth, but keeps the originals."""
        return bool(self.sharded) or list(map(id, tensors.values())) == list(map(id, self.all.values()))

    def trained_by(self, optimizers: Iterable[Optimizer] | None) -> dict[str, Tensor]:
        """The selected parameters that these optimizers update, or all."""
        if optimizers is None:
            return self.tensors
        held = {id(tensor) for each in optimizers for group in each.param_groups for tensor in group["params"]}
        if held.issuperset(self._owners.values()):
            return self.tensors
        return {name: self.tensors[name] for name, key in self._owners.items() if key in held}


def _labels(names: Iterable[str], layers: Iterable[str]) -> dict[str, str]:
    """A layer goes by its module's name. Where other layers lie inside that module, a reader needs its parameters'."""
    parents = {layer[:at] for layer in layers for at, letter in enumerate(layer) if letter == "."}
    labels: dict[str, str] = {}
    for name in names:
        if (layer := name.rpartition(".")[0]) in parents and layer == layer_of(name):
            labels[layer] = f"{labels[layer]}, {name.rpartition('.')[2]}" if layer in labels else name
    return labels
