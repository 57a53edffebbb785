"""What has been done to a model: wrapping, sharding and compiling."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.fsdp_internals import is_unit
from lightning_pergrad.engine.parameters import is_sharded
from lightning_pergrad.engine.trial_step import torch_fault


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own module, from inside the wrappers of Fabric, DDP and `torch.compile`."""
    for name in ("module",) if isinstance(model, DistributedDataParallel) else ("_forward_module", "_orig_mod"):
        if (inner := model._modules.get(name)) is not None:
            return unwrapped(inner)
    return model


def replicators(model: nn.Module) -> list[DistributedDataParallel]:
    """The DDP wrappers in and around a model."""
    return [layer for layer in model.modules() if isinstance(layer, DistributedDataParallel)]


def is_compiled(model: nn.Module) -> bool:
    """Whether the model, or a module or method in it, went through `torch.compile`."""

    def compiled(value: Any) -> bool:
        marks = vars(value) if inspect.isfunction(value) else {}
        return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")

    members = (value for layer in model.modules() for holder in (layer, type(layer)) for value in vars(holder).values())
    return any("_orig_mod" in layer._modules for layer in model.modules()) or any(map(compiled, members))


def obstacle(model: nn.Module, automatic: bool) -> str | None:
    """What keeps this model from being measured, if anything does, with or without `automatic` optimization."""
    lacking = [name for name in ("_comm_hooks", "_join_config") for ddp in replicators(model) if not hasattr(ddp, name)]
    if lacking:
        return torch_internals.describe_lack(f"torch {torch.__version__}", lacking)
    if (fault := torch_fault()) is not None:
        return fault
    for layer in model.modules():
        if isinstance(layer, nn.DataParallel) and len(layer.device_ids) > 1:
            return "DataParallel"
        if is_unit(layer) and not automatic:
            return "FullyShardedDataParallel without a Trainer's automatic optimization (fully_shard is supported)"
    shards = [layer for layer in model.modules() if hasattr(layer, "_get_fsdp_state")]
    managed = {id(tensor) for layer in shards for tensor in layer.parameters()}
    for tensor in filter(is_sharded, model.parameters()):
        # Under FSDP alone a tensor is split along one dimension of its mesh, and at most replicated along another.
        splits = sum(not placement.is_replicate() for placement in tensor.placements)  # type: ignore[attr-defined]
        if id(tensor) not in managed or splits > 1:
            return "tensor parallelism"
    return None
