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

from lightning_pergrad.base.fsdp_internals import FlatShard, flat_shards, is_flattened
from lightning_pergrad.base.torch_internals import buffers_of, children_of, parameters_of
from lightning_pergrad.tracing.blocks import Block
from lightning_pergrad.tracing.storages import PLAIN_TYPES

Model = nn.Module | Mapping[str, Tensor]
_VALUES = operator.methodcaller("values")
_outlines = WeakIdKeyDictionary()
_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


class _Outline:
    """Where a module has its parameters and its blocks. Holds the modules weakly, and none of their tensors."""

    def __init__(self, model: nn.Module) -> None:
        named = list(model.named_modules())
        modules = [module for _, module in named]
        self._modules = list(map(weakref.ref, modules))
        self._identity, slots = self._read(modules)
        names = [f"{prefix}.{name}".lstrip(".") for prefix, module in named for name in parameters_of(module).keys()]  # noqa: SIM118
        firsts: dict[int, tuple[str, int]] = {}
        for position, (name, tensor) in enumerate(zip(names, slots, strict=True)):
            if tensor is not None:
                firsts.setdefault(id(tensor), (plain_name(name), position))
        self._names = [name for name, _ in firsts.values()]
        self._places = [position for _, position in firsts.values()]
        self._blocks = list(_find_blocks(named))
        self.is_flat = any(map(is_flattened, slots))

    @staticmethod
    def _read(modules: list[Any]) -> tuple[list[int], list[Any]]:
        """What identifies the tree and its parameters, and those. These loops run in C."""
        slots = list(_values(parameters_of, modules))
        return [*map(id, _values(children_of, modules)), *map(id, slots)], slots

    def _alive(self) -> list[Any] | None:
        modules = list(map(weakref.ref.__call__, self._modules))
        return None if None in modules else modules

    def contents(self) -> tuple[dict[str, Tensor], list[Tensor]] | None:
        """`None` if the model has changed."""
        if (modules := self._alive()) is None:
            return None
        identity, slots = self._read(modules)
        if identity != self._identity:
            return None
        parameters = list(map(slots.__getitem__, self._places))
        own = [tensor for tensor in (*parameters, *_values(buffers_of, modules)) if type(tensor) in PLAIN_TYPES]
        return dict(zip(self._names, parameters, strict=True)), own

    def blocks(self) -> list[Block]:
        modules, found = self._alive() or [], []
        for name, span in self._blocks if modules else ():
            parameters = [tensor for tensor in _values(parameters_of, modules[span]) if tensor is not None]
            found.append(Block(name, modules[span], parameters))
        return found


def _find_blocks(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, slice]]:
    """The outermost items of lists of layers that have layers of their own, and where they lie among `modules`."""
    lists = {name for name, module in modules if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)}
    stop = 1
    for start, (name, module) in enumerate(modules):
        is_callable = not isinstance(module, nn.ModuleList | nn.ModuleDict | torch.jit.ScriptModule)
        if start >= stop and name.rpartition(".")[0] in lists and is_callable:
            inner = itertools.takewhile(lambda named: named[0].startswith(f"{name}."), modules[start + 1 :])  # noqa: B023
            stop = start + 1 + len(list(inner))
            if stop > start + 1:
                yield name, slice(start, stop)


def blocks_of(model: nn.Module) -> list[Block]:
    """The repeated blocks of a model, as it was when its `contents` were last read."""
    outline = _outlines.get(model)
    return [] if outline is None else outline.blocks()


def _values(table_of: Callable[[nn.Module], Any], modules: Iterable[nn.Module]) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(_VALUES, filter(None, map(table_of, modules))))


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
    ordinary = {name: tensor for name, tensor in named.items() if not is_flattened(tensor)}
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
