"""The parameters that `FullyShardedDataParallel` keeps as slices of one flat, sharded tensor for each unit."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


class FlatShard:
    """Stands for one such parameter, with as much of a tensor's interface as measuring needs."""

    def __init__(self, handle: Any, index: int) -> None:
        self._flat, self._index = handle.flat_param, index
        self.attribute, self.module, _ = self._flat._param_infos[index]
        #: What an optimizer holds for it.
        self.owner: Tensor = self._flat if self._flat._params is None else self._flat._params[index]
        #: The number of ranks that hold the same piece.
        self.replicas = torch.distributed.get_world_size() // (handle.world_size if handle.uses_sharded_strategy else 1)
        self.device: torch.device = handle.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._flat._shapes[self._index])

    def numel(self) -> int:
        return int(self._flat._numels[self._index])

    def gathered(self) -> Tensor | None:
        """While its unit runs forward, the view that the module computes with, if the parameter is trained."""
        view: Tensor = getattr(self.module, self.attribute)
        return view if view.grad_fn is not None and self.owner.requires_grad else None

    @property
    def grad(self) -> Tensor | None:
        """After a backward pass, this rank's piece of the gradient, which may be empty."""
        if self._flat.grad is None or not self.owner.requires_grad:
            return None
        piece = self._flat._shard_param_infos[self._index]
        grad: Tensor = self._flat.grad
        return grad.narrow(0, piece.offset_in_shard, piece.numel_in_shard) if piece.in_shard else grad[:0]


def is_unit(module: nn.Module) -> bool:
    """Whether this is a `FullyShardedDataParallel`, without importing its package."""
    return "_fsdp_wrapped_module" in module._modules


def flat_shards(model: nn.Module) -> Iterator[tuple[str, FlatShard]]:
    """Each flattened parameter under its full name, in the model's order."""
    handles = [module._handle for module in model.modules() if is_unit(module)]
    shards: dict[nn.Module, list[FlatShard]] = {}
    for handle in filter(None, handles):
        for index in range(len(handle.flat_param._param_infos)):  # type: ignore[union-attr,arg-type]
            shard = FlatShard(handle, index)
            shards.setdefault(shard.module, []).append(shard)
    for prefix, module in model.named_modules() if shards else ():
        for shard in shards.get(module, ()):
            yield f"{prefix}.{shard.attribute}", shard


def is_flattened(tensor: Tensor | None) -> bool:
    """Whether `FullyShardedDataParallel` has made this tensor, or has taken it into a flat one."""
    return hasattr(tensor, "_fsdp_flattened")
