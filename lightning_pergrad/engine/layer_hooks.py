"""Hooks on a model's layers, which mark where examples enter and name the parameters that are swapped in."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from lightning_pergrad.base.fsdp_internals import FlatShard, is_flattened, is_unit
from lightning_pergrad.base.torch_internals import base_of, parameters_of
from lightning_pergrad.engine.parameters import is_sharded, plain_name

#: Called as a layer is entered, with its name, the layer, and its arguments if no other layer encloses it.
OnEntry = Callable[[str, nn.Module, Any], None]


class LayerHooks:
    """Watches calls of the layers of `model`, between `listen` and `mute`. Copies and pickles leave the hooks out."""

    def __init__(self, model: nn.Module) -> None:
        self._listener: OnEntry | None = None
        self._depth = 0
        self._handles: list[Any] = []
        for name, layer in model.named_modules():
            if isinstance(layer, nn.ModuleList | nn.ModuleDict) and type(layer).forward is nn.Module.forward:
                continue
            try:
                enter = functools.partial(self._enter, name)
                self._handles.append(layer.register_forward_pre_hook(enter, with_kwargs=True))
                self._handles.append(layer.register_forward_hook(self._leave, always_call=True))
            except RuntimeError:  # Scripted modules take no hooks, and their operators are traced all the same.
                continue
        ours = {handle.id for handle in self._handles}
        for table in self._tables():
            table.__reduce_ex__ = functools.partial(_without, table, ours)

    def _tables(self) -> Iterator[Any]:
        references = (ref for handle in self._handles for ref in (handle.hooks_dict_ref, *handle.extra_dict_ref))
        return (table for reference in references if (table := reference()) is not None)

    def listen(self, listener: OnEntry) -> None:
        self._listener, self._depth = listener, 0

    def mute(self) -> None:
        self._listener = None

    def close(self) -> None:
        for table in self._tables():
            vars(table).pop("__reduce_ex__", None)
        while self._handles:
            self._handles.pop().remove()

    def _enter(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and self._listener is not None:
            self._depth += 1
            self._listener(name, layer, (args, kwargs) if self._depth == 1 else None)

    def _leave(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._depth = max(0, self._depth - 1)


def _without(table: Mapping[int, Any], ours: set[int], _: int) -> tuple[Any, ...]:
    return OrderedDict, ([item for item in table.items() if item[0] not in ours],)


class Gathered:
    """Finds the whole tensors that FSDP puts in the place of sharded parameters while their layer runs."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._flat: dict[nn.Module, list[tuple[str, FlatShard]]] = {}
        for name, shard in tensors.items():
            if isinstance(shard, FlatShard):
                self._flat.setdefault(shard.module, []).append((name, shard))

    def leaves(self, prefix: str, layer: nn.Module) -> list[tuple[str, Tensor]]:
        """The gathered parameters in `layer`, by name."""
        if not self._flat:
            return [(plain_name(name), leaf) for name, leaf in layer.named_parameters(prefix) if not is_sharded(leaf)]
        shards = (named for inner in _same_unit(layer) for named in self._flat.get(inner, ()))
        return [(name, view) for name, shard in shards if (view := shard.gathered()) is not None]

    def views(self, layer: nn.Module) -> list[Tensor]:
        """Frozen parameters are gathered too, and are no more the batch's than the trained ones."""
        return (
            list(filter(_is_flat_view, (*vars(layer).values(), *parameters_of(layer).values()))) if self._flat else []
        )


def _same_unit(layer: nn.Module) -> Iterator[nn.Module]:
    """The layer and those in it whose parameters are gathered with its own."""
    if not is_unit(layer):
        yield layer
        for child in layer.children():
            yield from _same_unit(child)


def _is_flat_view(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and (is_flattened(value) or is_flattened(base_of(value)))
