"""The tensors being measured, by name."""

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_pergrad.engine.flat_shards import FlatShard, flat_shards
from lightning_pergrad.tracing.storages import PLAIN_TYPES

Model = nn.Module | Mapping[str, Tensor]
_TABLES = operator.attrgetter("_modules", "_parameters", "_buffers")
_KEYS, _VALUES = operator.methodcaller("keys"), operator.methodcaller("values")
_outlines = WeakIdKeyDictionary()
_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


class _Outline:
    """Where a module has its parameters. Holds the modules weakly, and none of their tensors."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.named_modules())
        self._modules = [weakref.ref(module) for _, module in modules]
        self._keys, slots, _ = self._read([module for _, module in modules])
        names = (f"{prefix}.{name}".lstrip(".") for prefix, module in modules for name in _KEYS(module._parameters))
        firsts: dict[int, tuple[str, int]] = {}
        for position, (name, tensor) in enumerate(zip(names, slots, strict=True)):
            if tensor is not None:
                firsts.setdefault(id(tensor), (plain_name(name), position))
        self._places = list(firsts.values())
        self.is_flat = any("_fsdp_flattened" in vars(tensor) for tensor in slots if tensor is not None)

    @staticmethod
    def _read(modules: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """What identifies the tree, its parameters and its buffers. These loops run in C."""
        children, parameters, buffers = zip(*map(_TABLES, modules), strict=True)
        slots = list(_each(_VALUES, parameters))
        keys = [*_each(_KEYS, children + parameters), *map(id, _each(_VALUES, children)), *map(id, slots)]
        return keys, slots, list(_each(_VALUES, buffers))

    def contents(self) -> tuple[dict[str, Tensor], list[Tensor]] | None:
        """`None` if the model has changed."""
        if None in (modules := [reference() for reference in self._modules]):
            return None
        keys, slots, buffers = self._read(modules)
        if keys != self._keys:
            return None
        named = {name: slots[position] for name, position in self._places}
        return named, [tensor for tensor in (*named.values(), *buffers) if type(tensor) in PLAIN_TYPES]


def _each(view: Callable[[Any], Any], tables: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(view, filter(None, tables)))


def contents(model: Model) -> tuple[dict[str, Tensor], list[Tensor]]:
    """A model's parameters, each under its first name, and all tensors that are its own, buffers included.

    Every step needs these, and `named_parameters` alone would cost it a twentieth of its time on the host.
    """
    if not isinstance(model, nn.Module):
        return _bare_tensors(model), list(model.values())
    if (outline := _outlines.get(model)) is None or (found := outline.contents()) is None:
        outline = _outlines[model] = _Outline(model)
        # A scripted module may hand out new objects each time.
        found = outline.contents() or (dict(model.named_parameters()), [*model.parameters(), *model.buffers()])
    return _with_flat_shards(model, found[0]) if outline.is_flat else found[0], found[1]


def _bare_tensors(model: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not isinstance(model, Mapping):
        raise TypeError(f"model must be an nn.Module or a dict of tensors, not {type(model).__name__}.")
    for name, tensor in model.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"model[{name!r}] must be a tensor, not {type(tensor).__name__}.")
        if not tensor.is_leaf:
            raise ValueError(f"model[{name!r}] is computed from other tensors. Pass the ones that get a .grad.")
    first_names = {id(tensor): name for name, tensor in reversed(list(model.items()))}
    return {name: tensor for name, tensor in model.items() if first_names[id(tensor)] == name}


def _with_flat_shards(model: nn.Module, named: dict[str, Tensor]) -> dict[str, Tensor]:
    """`named`, with stand-ins for the parameters that `FullyShardedDataParallel` has flattened."""
    ordinary = {name: tensor for name, tensor in named.items() if "_fsdp_flattened" not in vars(tensor)}
    return {plain_name(name): cast(Tensor, shard) for name, shard in flat_shards(model)} | ordinary


@contextlib.contextmanager
def gradients_aside(tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Within this block gradients are on and every `.grad` starts empty. Afterwards each is as it was."""
    before = [(tensor, tensor.grad) for tensor in tensors.values()]
    try:
        for tensor, _ in before:
            tensor.grad = None
        with torch.enable_grad():
            yield
    finally:
        for tensor, grad in before:
            tensor.grad = grad


def plain_name(name: str) -> str:
    """A name without the levels that PyTorch's wrappers insert."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def layer_of(name: str) -> str:
    """The module that a parameter belongs to. A bare tensor is a layer of its own."""
    return name.partition(".parametrizations.")[0] if ".parametrizations." in name else name.rpartition(".")[0] or name


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a `FlatShard` or a `DTensor`, whose package is not worth importing."""
    return type(tensor) is not nn.Parameter and (isinstance(tensor, FlatShard) or hasattr(tensor, "device_mesh"))
