"""Where DeepSpeed keeps parameters and gradients. Nothing here imports it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

#: ZeRO-3 puts these identities around every layer, to gather and release its parameters in the backward pass.
MARKERS = frozenset({"PreBackwardFunctionForModuleBackward", "PostBackwardFunctionModuleBackward"})
#: It also puts a function of its own in the place of `F.linear`, which saves these.
LINEAR, SAVED_BY_LINEAR = "LinearFunctionForZeroStage3Backward", ("input", "weight", "bias")


def is_engine(module: nn.Module) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__)


def engine_in(model: nn.Module) -> Any:
    """The `DeepSpeedEngine` that this model is, or that Fabric has wrapped in it. Otherwise `None`."""
    return next(filter(is_engine, [model, *model.children()]), None)


def unsupported(engine: Any) -> str | None:
    """The feature that keeps an engine from being measured, if any does."""
    features = {
        "pipeline parallelism": _setting(engine, "pipeline_parallelism", False),
        "tensor parallelism": max(_setting(engine, "mp_world_size", 1), _setting(engine, "autotp_size", 1)) > 1,
        "sequence parallelism": _setting(engine, "sequence_parallel_size", 1) > 1,
        "expert parallelism": _setting(engine, "has_moe_layers", False),
        "ZenFlow": _setting(engine, "zenflow", False),
        "DeepCompile": _setting(engine, "is_deepcompile_enabled", False),
        "unmanaged gradient accumulation": not _setting(engine, "managed_gradient_accumulation", True),
    }
    return next((f"DeepSpeed's {name}" for name, is_on in features.items() if is_on), None)


def _setting(engine: Any, name: str, default: Any) -> Any:
    """Some are attributes and some methods. A release from before a feature has neither."""
    value = getattr(engine, name, default)
    return value() if callable(value) else value


def inexact_reduction(engine: Any) -> str | None:
    """What keeps the gradients that an engine holds from being the mean of the ranks', if anything does."""
    if any(getattr(tensor, "use_muon", False) for tensor in engine.module.parameters()):
        return "Muon"
    return "zero_quantized_gradients" if _setting(engine, "zero_quantized_gradients", False) else None


def can_be_zeroed(engine: Any) -> bool:
    """Whether its optimizer's `zero_grad` drops what has accumulated. Stage 2 keeps that out of its reach."""
    return hasattr(engine.optimizer, "zero_grad") and engine.zero_optimization_stage() != 2


def is_partitioned(tensor: Tensor) -> bool:
    """Whether this is a parameter of ZeRO-3, which is empty between its uses."""
    return hasattr(tensor, "ds_id")


def whole_size(tensor: Any) -> int:
    return int(tensor.ds_numel if is_partitioned(tensor) else 0 if is_lazy(tensor) else tensor.numel())


@contextlib.contextmanager
def in_whole_shape(tensor: Any) -> Iterator[None]:
    """Within this block, a partitioned parameter has its shape but not its values."""
    piece = tensor.data
    tensor.data = piece.new_empty(()).expand(tensor.ds_shape)
    try:
        yield
    finally:
        tensor.data = piece


def gatherer(engine: Any) -> Any:
    """Under ZeRO-3, the object that gathers a layer's parameters for its forward pass. Otherwise `None`."""
    return engine.optimizer.parameter_offload if engine.zero_optimization_partition_weights() else None


GATHERING = ("pre_sub_module_forward_function", "post_sub_module_forward_function")


def reduced_pieces(engine: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Once a step's gradients are reduced: for each parameter, a tensor with the norm of this rank's piece."""
    optimizer, nothing = engine.optimizer, next(iter(tensors.values())).new_zeros(1)
    if not engine.zero_optimization():
        return {name: tensor.grad for name, tensor in tensors.items() if tensor.grad is not None}
    # Offloaded gradients are on their way to the host, but their norms were taken on the device.
    if (norms := getattr(optimizer, "norm_for_param_grads", None)) is not None:
        return {name: norms.get(optimizer.get_param_id(tensor), nothing).view(1) for name, tensor in tensors.items()}
    if engine.zero_optimization_partition_weights():
        pieces: dict[int, Any] = {}
        for number, group in enumerate(optimizer.fp16_groups):
            pieces.update(zip(map(id, group), optimizer.averaged_gradients[number], strict=True))
        return {name: pieces[id(tensor)] for name, tensor in tensors.items()}
    return {name: _fragment(tensor) if tensor._hp_mapping else nothing for name, tensor in tensors.items()}  # type: ignore[attr-defined]


def _fragment(tensor: Any) -> Tensor:
    """Under stages 1 and 2, a rank has a run of each flat group of parameters. Some optimizers keep the rest too."""
    mapping = tensor._hp_mapping
    piece: Tensor = mapping.get_lp_grad_fragment(tensor._index_in_param_group).flatten()
    if piece.numel() < tensor.numel():
        return piece
    return piece.narrow(0, mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel)


def is_optimized(engine: Any, tensor: Tensor) -> bool:
    """Whether the engine's optimizer has this parameter."""
    return not engine.zero_optimization() or hasattr(tensor, "_hp_mapping") or hasattr(tensor, "_z3_optimizer")


def replicas(engine: Any) -> int:
    """The number of ranks that hold each of those pieces."""
    return 1 if engine.zero_optimization() else dist.get_world_size()
