"""The tensors being measured, by name, and a hook on each that sees its real gradient arrive."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from lightning_pergrad.engine.flat import FlatShard, flat_shards

Model = nn.Module | Mapping[str, Tensor]


def named_tensors(model: Model) -> dict[str, Tensor]:
    """A model's parameters, each under its first name."""
    if isinstance(model, nn.Module):
        named: dict[str, Tensor] = {plain_name(name): tensor for name, tensor in model.named_parameters()}
        if any("_fsdp_flattened" in vars(tensor) for tensor in named.values()):
            ordinary = {name: tensor for name, tensor in named.items() if "_fsdp_flattened" not in vars(tensor)}
            return {plain_name(name): cast(Tensor, shard) for name, shard in flat_shards(model)} | ordinary
        return named
    if not isinstance(model, Mapping):
        raise TypeError(f"model must be an nn.Module or a dict of tensors, not {type(model).__name__}.")
    for name, tensor in model.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"model[{name!r}] must be a tensor, not {type(tensor).__name__}.")
        if not tensor.is_leaf:
            raise ValueError(f"model[{name!r}] is computed from other tensors. Pass the ones that get a .grad.")
    first_names = {id(tensor): name for name, tensor in reversed(list(model.items()))}
    return {name: tensor for name, tensor in model.items() if first_names[id(tensor)] == name}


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


@functools.lru_cache(maxsize=1 << 14)
def plain_name(name: str) -> str:
    """A name without the levels that PyTorch's wrappers insert."""
    for wrapper in ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."):
        name = name.replace(wrapper, "")
    return name


def _accumulator(leaf: Tensor) -> Any:
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return _accumulator(leaf)
    return leaf.view_as(leaf).grad_fn.next_functions[0][0]  # type: ignore[union-attr]


def layer_of(name: str) -> str:
    """The module that a parameter belongs to. A bare tensor is a layer of its own."""
    return name.partition(".parametrizations.")[0] if ".parametrizations." in name else name.rpartition(".")[0] or name


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a `FlatShard` or a `DTensor`, whose package is not worth importing."""
    return isinstance(tensor, FlatShard) or hasattr(tensor, "device_mesh")


class Parameters:
    """Names the leaves of a graph.

    Args:
        on_gradient: Called before a gradient is added to a leaf's `.grad`.
        on_layer: Called with a layer's name once the running pass has accumulated into all of its leaves.
    """

    def __init__(
        self,
        tensors: dict[str, Tensor],
        on_gradient: Callable[[Tensor, Tensor], None],
        on_layer: Callable[[str], None] | None,
    ) -> None:
        self.tensors, self._on_gradient, self._on_layer = tensors, on_gradient, on_layer
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self._hooks: dict[int, list[Any]] = {}
        #: The node at which each leaf's gradient arrives. A gathered view counts as a leaf.
        self.nodes: dict[Any, Tensor] = {}
        self._due: Counter[str] = Counter()
        self._expected: Counter[int] = Counter()

    def name_of(self, leaf: Tensor) -> str | None:
        return self._names.get(id(leaf))

    def alias(self, name: str, leaf: Tensor) -> None:
        """`leaf` stands in for a parameter, as the gathered form of a sharded one does."""
        if name in self.tensors and id(leaf) not in self._names:
            self._names[id(leaf)] = name
            self.watch(leaf)

    def watch(self, leaf: Tensor) -> None:
        """Hook the node that accumulates into `leaf`. Holding the node makes the forward pass reuse it."""
        if id(leaf) in self._hooks or is_sharded(leaf) or not leaf.requires_grad or nn.parameter.is_lazy(leaf):
            return
        node = _accumulator(leaf)
        self.nodes[node] = leaf
        self._hooks[id(leaf)] = [node.register_prehook(functools.partial(self._before, leaf))]
        if self._on_layer is not None:
            self._hooks[id(leaf)].append(node.register_hook(functools.partial(self._after, leaf)))

    def expect(self, leaf: Tensor) -> str:
        """The running pass will accumulate into `leaf`. Returns its name."""
        self.watch(leaf)
        name = self._names[id(leaf)]
        if self._on_layer is not None:
            self._expected[id(leaf)] += 1
            self._due[layer_of(name)] += 1
        return name

    def close(self) -> None:
        """Remove every hook."""
        for handles in self._hooks.values():
            for handle in handles:
                handle.remove()
        self._hooks, self.nodes, self._on_layer = {}, {}, None
        del self._on_gradient

    def _before(self, leaf: Tensor, grads: Sequence[Tensor | None]) -> None:
        if grads[0] is not None:
            self._on_gradient(leaf, grads[0])

    def _after(self, leaf: Tensor, *_: Any) -> None:
        if self._on_layer is not None and self._expected[id(leaf)]:
            layer = layer_of(self._names[id(leaf)])
            self._expected[id(leaf)] -= 1
            self._due[layer] -= 1
            if not self._due[layer]:
                self._on_layer(layer)
