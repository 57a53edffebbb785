"""Hooks on a model's layers, which mark where examples enter and name the parameters that are swapped in."""

import functools
from collections.abc import Iterator
from typing import Any, TypeGuard

from torch import Tensor, nn

from lightning_pergrad.engine.flat import FlatShard, is_unit
from lightning_pergrad.engine.parameters import Parameters, is_sharded, plain_name
from lightning_pergrad.ownership.batch import tensors_in
from lightning_pergrad.ownership.layout import FREE
from lightning_pergrad.ownership.tracer import Tracer


class LayerHooks:
    """Watches calls into `model` from outside it.

    Args:
        batch_dim: If no batch was given, the dimension along which data that enters the model has its examples.
    """

    def __init__(self, model: nn.Module, tracer: Tracer, parameters: Parameters, batch_dim: int | None) -> None:
        self.model, self.tracer, self.parameters, self.batch_dim = model, tracer, parameters, batch_dim
        self._depth = 0
        self._handles: list[Any] = []
        self._sharded = any(map(is_sharded, parameters.tensors.values()))
        self._flat: dict[nn.Module, list[tuple[str, FlatShard]]] = {}
        for name, shard in parameters.tensors.items():
            if isinstance(shard, FlatShard):
                self._flat.setdefault(shard.module, []).append((name, shard))
        for name, layer in model.named_modules():
            if isinstance(layer, nn.ModuleList | nn.ModuleDict) and type(layer).forward is nn.Module.forward:
                continue
            try:
                enter = functools.partial(self._enter, name)
                self._handles.append(layer.register_forward_pre_hook(enter, with_kwargs=True))
                self._handles.append(layer.register_forward_hook(self._leave, always_call=True))
            except RuntimeError:  # Scripted modules take no hooks, and their operators are traced all the same.
                continue

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def _enter(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        try:
            if self._sharded:
                self._name_gathered(name, layer)
            if self._depth == 1 and self.batch_dim is not None and not self.tracer.paused:
                for tensor in tensors_in((args, kwargs)):
                    self._anchor(layer, tensor, self.batch_dim)
        except Exception as error:
            self.tracer.error = error

    def _leave(self, *_: Any) -> None:
        self._depth = max(0, self._depth - 1)

    def _name_gathered(self, prefix: str, layer: nn.Module) -> None:
        if self._flat:
            shards = (named for inner in _same_unit(layer) for named in self._flat.get(inner, ()))
            leaves = [(name, view) for name, shard in shards if (view := shard.gathered()) is not None]
            # Frozen parameters are gathered too, and are no more the batch's than the trained ones.
            self.tracer.declare(t for t in (*vars(layer).values(), *layer._parameters.values()) if _is_flat_view(t))
        else:
            leaves = [(plain_name(name), leaf) for name, leaf in layer.named_parameters(prefix) if not is_sharded(leaf)]
        for name, leaf in leaves:
            self.tracer.declare([leaf])
            self.parameters.alias(name, leaf)

    def _anchor(self, layer: nn.Module, tensor: Tensor, dim: int) -> None:
        known, fits = self.tracer.label_of(tensor), tensor.shape[dim : dim + 1] == (self.tracer.size,)
        is_data = (known.foreign or layer is self.model) and not isinstance(tensor, nn.Parameter)
        if fits and is_data and known.layout == FREE:
            self.tracer.anchor(tensor, dim)


def _same_unit(layer: nn.Module) -> Iterator[nn.Module]:
    """The layer and those in it whose parameters are gathered with its own."""
    if not is_unit(layer):
        yield layer
        for child in layer.children():
            yield from _same_unit(child)


def _is_flat_view(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and (hasattr(value, "_fsdp_flattened") or hasattr(value._base, "_fsdp_flattened"))
