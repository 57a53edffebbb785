"""What has been done to a model that keeps it from being measured: replicating and sharding it in some ways."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_pergrad.base import deepspeed_internals, library_internals
from lightning_pergrad.base.fsdp_internals import is_unit
from lightning_pergrad.engine.parameters import is_sharded
from lightning_pergrad.engine.trial_step import torch_fault


def replicators(model: nn.Module) -> list[DistributedDataParallel]:
    """The DDP wrappers in and around a model."""
    return [layer for layer in model.modules() if isinstance(layer, DistributedDataParallel)]


def obstacle(model: nn.Module, automatic: bool) -> str | None:
    """What keeps this model from being measured, if anything does, with or without `automatic` optimization."""
    if fault := next(filter(None, map(library_internals.lack_in_ddp, replicators(model))), None) or torch_fault():
        return fault
    if (engine := deepspeed_internals.engine_in(model)) is not None:
        return deepspeed_internals.unsupported(engine)
    for layer in model.modules():
        if isinstance(layer, nn.DataParallel) and len(layer.device_ids) > 1:
            return "DataParallel"
        if is_unit(layer) and not automatic:
            return "FullyShardedDataParallel without a Trainer's automatic optimization (fully_shard is supported)"
    shards = filter(library_internals.is_fully_sharded, model.modules())
    managed = {id(tensor) for layer in shards for tensor in layer.parameters()}
    for tensor in filter(is_sharded, model.parameters()):
        # Under FSDP alone a tensor is split along one dimension of its mesh, and at most replicated along another.
        splits = sum(not placement.is_replicate() for placement in tensor.placements)  # type: ignore[attr-defined]
        if id(tensor) not in managed or splits > 1:
            return "tensor parallelism"
    return None
