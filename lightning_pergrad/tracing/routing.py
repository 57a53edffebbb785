"""Operators that move elements between positions: each is run on the ids themselves.

A function returns the ids of the leading outputs, or `None` where the operator's entry in `axes` is already exact.
Those that need an index's values read them from the device, and so only ask when the index moves rows across examples.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_pergrad.tracing.axes import indexed_dims
from lightning_pergrad.tracing.calls import Argument, BoundCall
from lightning_pergrad.tracing.layer_axes import RECURRENT_ROWS, RECURRENT_STACKS, RECURRENT_STATES, sequence_offsets
from lightning_pergrad.tracing.owners import (
    NOBODY,
    SEVERAL,
    UNSET,
    Ids,
    agree,
    filled,
    from_extremes,
    pool,
    prefer,
    spread,
)

Route = Callable[[BoundCall], Sequence[Ids] | None]
ROUTES: dict[str, Route] = {}


def route(names: str) -> Callable[[Route], Route]:
    """Register a function for the operators in a space-separated list."""

    def register(function: Route) -> Route:
        ROUTES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _full(arg: Argument) -> Ids:
    return np.broadcast_to(arg.ids, arg.shape)


def _values(arg: Argument) -> Ids:
    return np.broadcast_to(arg.values(), arg.shape)


def _deposit(target: Ids, index: tuple[Any, ...], source: Ids, adds: bool) -> Ids:
    """The ids after `target[index] = source`. Writing something that belongs to nobody leaves the owner as it was."""
    lowest, highest = np.full(target.shape, UNSET), np.full(target.shape, -UNSET)
    np.minimum.at(lowest, index, np.where(source == NOBODY, UNSET, source))
    np.maximum.at(highest, index, source)
    arrived = from_extremes(lowest, highest)
    return agree(arrived, target) if adds else np.where(arrived == NOBODY, target, arrived)


@route("cat stack")
def _joined(call: BoundCall) -> list[Ids]:
    dim = call["dim"] % call.ndim
    if call.name == "stack":
        parts = [np.expand_dims(arg.ids, dim) for arg in call["tensors"]]
    else:
        parts = [spread(arg.ids, arg.shape, [dim]) for arg in call["tensors"] if 0 not in arg.shape]
    if not parts:
        return [filled(NOBODY, call.ndim)]
    varying = {d for part in parts for d, size in enumerate(part.shape) if size > 1 and d != dim}
    return [np.concatenate([spread(part, call.shape, varying) for part in parts], dim)]


@route("repeat")
def _repeated(call: BoundCall) -> list[Ids]:
    ids = call["self"].ids[(None,) * (call.ndim - call["self"].ndim)]
    return [np.tile(ids, [times if size > 1 else 1 for times, size in zip(call["repeats"], ids.shape, strict=True)])]


@route("flip")
def _flipped(call: BoundCall) -> list[Ids]:
    return [np.flip(call["self"].ids, tuple(call["dims"]))]


@route("roll")
def _rolled(call: BoundCall) -> list[Ids]:
    if call["dims"]:
        return [np.roll(call["self"].ids, call["shifts"], call["dims"])]
    return [np.roll(_full(call["self"]), call["shifts"])]


@route("constant_pad_nd")
def _padded(call: BoundCall) -> list[Ids]:
    ids, pad = call["self"].ids, call["pad"]
    for pair in range(len(pad) // 2):
        if (size := ids.shape[-1 - pair]) > 1:
            positions = np.arange(-pad[2 * pair], size + pad[2 * pair + 1])
            inside = ((positions >= 0) & (positions < size)).reshape(-1, *[1] * pair)
            ids = np.where(inside, ids.take(positions, -1 - pair, mode="clip"), NOBODY)
    return [ids]


@route("slice_backward select_backward slice_scatter select_scatter")
def _placed(call: BoundCall) -> list[Ids] | None:
    dim, source, target = call["dim"] % call.ndim, call.get("src", "grad_output"), call.get("self")
    if call.name.startswith("select"):
        ids, window = np.expand_dims(source.ids, dim), [call["index"]]
    else:
        ids, window = source.ids, list(range(call.shape[dim])[call["start"] : call["end"] : call["step"]])
    # A slice that is all one example's may be its rows among the others', and the zeros around it are then not its own.
    is_one_example = source.owners.complete and not source.owners.dims
    if call.name == "slice_backward" and not source.varies(dim) and not is_one_example:
        return None
    varying = [dim, *(d for d, size in enumerate(ids.shape) if size > 1)]
    before = spread(target.ids if target else filled(NOBODY, call.ndim), call.shape, varying)
    return [_deposit(before, (*[slice(None)] * dim, window), ids, adds=False)]


@route("sort topk")
def _sorted(call: BoundCall) -> list[Ids] | None:
    if not call["self"].varies(call["dim"]):
        return None
    return [np.take_along_axis(call["self"].ids, call.result(1), call["dim"])] * 2


@route("gather")
def _gathered(call: BoundCall) -> list[Ids] | None:
    source, index, dim = call["self"], call["index"], call["dim"] % max(call.ndim, 1)
    ids = source.ids[tuple(slice(None if d == dim else size) for d, size in enumerate(index.shape))]
    if source.varies(dim):
        ids = np.take_along_axis(ids, index.values(), dim)
    return [prefer(ids, index.ids)]


@route("index_select")
def _selected(call: BoundCall) -> list[Ids] | None:
    source, dim = call["self"], call["dim"]
    return [source.ids.take(_values(call["index"]).ravel(), dim)] if source.varies(dim) else None


@route("embedding")
def _embedded(call: BoundCall) -> list[Ids] | None:
    return [call["weight"].ids[call["indices"].values()]] if call["weight"].varies(0) else None


@route("_embedding_bag _embedding_bag_forward_only")
def _bagged(call: BoundCall) -> list[Ids]:
    indices, weights = call["indices"], call["per_sample_weights"]
    # Entries that nobody has claimed are their bag's. So are those that merely number as many as the bags.
    by_chance = indices.owners.in_order == indices.shape[0] == call["offsets"].owners.in_order
    if indices.owners.free or (by_chance and not (weights and weights.operand.differentiable)):
        return [agree(_full(call["offsets"])[: call.shape[0], None], pool(call["weight"].ids, [0]))]
    offsets = _values(call["offsets"])
    bags = np.searchsorted(offsets, np.arange(indices.shape[0]), side="right") - 1
    used = bags < call.shape[0]
    ids = _deposit(np.full(call.shape[0], NOBODY), (bags[used],), _full(indices)[used], adds=True)
    return [agree(ids[:, None], pool(call["weight"].ids, [0]))]


def _advanced_index(call: BoundCall, ids: Ids) -> tuple[tuple[Any, ...], Ids]:
    """The call's index for use on `ids`, and the owners of its entries. Values are read only where they matter."""
    index: list[Any] = []
    owners = filled(NOBODY, 0)
    for arg in call["indices"]:
        if arg is None:
            index.append(slice(None))
        elif arg.is_mask:
            mask = _values(arg).astype(bool)
            index += [rows * (ids.shape[len(index) + d] > 1) for d, rows in enumerate(mask.nonzero())]
            owners = prefer(owners, _full(arg)[mask])
        else:
            index.append(arg.values() if ids.shape[len(index)] > 1 else filled(0, arg.ndim))
            owners = prefer(owners, arg.ids)
    dims = indexed_dims(call)
    before = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    return tuple(index), owners[(None,) * before + (...,) + (None,) * (ids.ndim - len(dims) - before)]


@route("index _unsafe_index")
def _indexed(call: BoundCall) -> list[Ids] | None:
    source = call["self"]
    if not source.varies(*indexed_dims(call)) and not any(arg.is_mask and arg.owners.dims for arg in call.inputs[1:]):
        return None
    index, owners = _advanced_index(call, source.ids)
    return [prefer(source.ids[index], owners)]


@route("index_put _index_put_impl _unsafe_index_put")
def _put(call: BoundCall) -> list[Ids]:
    target, source, dims = call["self"], call["values"], indexed_dims(call)
    if source.owners.free and (target.owners.complete or all(arg.owners.free for arg in call.inputs[1:])):
        return [target.ids]
    # Spread the target along the sliced dimensions in which the source varies, counting from the right.
    sliced = [dim for dim in range(target.ndim) if dim not in dims]
    adjacent = dims[-1] - dims[0] < len(dims)
    rank = max(1 if arg.is_mask else arg.ndim for arg in call["indices"] if arg is not None)
    at = dims[0] if adjacent else 0
    result: list[int | None] = [*sliced[:at], *[None] * rank, *sliced[at:]]
    pairs = zip(reversed(result), reversed(source.ids.shape), strict=False)
    before = spread(target.ids, target.shape, [*dims, *(dim for dim, size in pairs if dim is not None and size > 1)])
    index, owners = _advanced_index(call, before)
    ids = source.ids.reshape(source.ids.shape[max(0, source.ndim - len(result)) :])
    if source.owners.free:
        return [prefer(before, _deposit(before, _broadcast(index, owners, at, rank), owners, adds=False))]
    return [_deposit(before, _broadcast(index, ids, at, rank, len(result)), ids, adds=bool(call["accumulate"]))]


def _broadcast(index: tuple[Any, ...], source: Ids, at: int, rank: int, ndim: int = 0) -> tuple[Any, ...]:
    """Undo the shrinking of expanded indices along the dimensions in which `source` varies."""
    shape = ((1,) * max(0, ndim - source.ndim) + source.shape)[at : at + rank]
    return tuple(part if isinstance(part, slice) else part + np.zeros(shape, int) for part in index)


@route("index_add index_copy index_reduce")
def _put_along(call: BoundCall) -> list[Ids] | None:
    target, source, dim = call["self"], call["source"], call["dim"] % max(call.ndim, 1)
    if source.owners.free or not target.ndim:
        return None
    before = spread(target.ids, target.shape, [dim, *(d for d in range(source.ndim) if source.varies(d))])
    index = (*[slice(None)] * dim, _values(call["index"]).ravel())
    return [_deposit(before, index, source.ids, adds=call.name != "index_copy")]


@route("scatter scatter_add scatter_reduce")
def _scattered(call: BoundCall) -> list[Ids] | None:
    target, index, source, dim = call["self"], call["index"], call.get("src"), call["dim"] % max(call.ndim, 1)
    ids = index.ids
    # Numbers that are put where an example's index says, as when an order is inverted, become that example's.
    if source is not None and not (source.owners.free and call.name == "scatter"):
        ids = source.ids[tuple(slice(size) for size in index.shape)]
    partial = [d for d in range(call.ndim) if d != dim and index.shape[d] < target.shape[d]]
    if not target.ndim or (ids.shape[dim] == 1 and not target.varies(dim) and not partial):
        return None
    if (source is None or source.owners.free) and target.owners.complete:
        return [target.ids]
    rows = index.values()
    shape = np.broadcast_shapes(rows.shape, ids.shape)
    before = spread(target.ids, target.shape, [dim, *partial, *(d for d, size in enumerate(shape) if size > 1)])
    grid = list(np.indices([index.shape[d] if before.shape[d] > 1 else 1 for d in range(call.ndim)], sparse=True))
    grid[dim] = spread(rows, index.shape, [dim])
    return [_deposit(before, tuple(grid), ids, adds=call.name != "scatter" or call.get("reduce") is not None)]


@route("masked_scatter")
def _masked_scatter(call: BoundCall) -> list[Ids] | None:
    target, source = call["self"], call["source"]
    if source.owners.free:
        return None
    mask, ids = np.broadcast_to(call["mask"].values(), target.shape).astype(bool), _full(target).copy()
    ids[mask] = prefer(_full(source).ravel()[: mask.sum()], ids[mask])
    return [ids]


@route("masked_select")
def _masked_select(call: BoundCall) -> list[Ids]:
    source, mask = call["self"], call["mask"]
    shape = np.broadcast_shapes(source.shape, mask.shape)
    chosen = np.broadcast_to(mask.values(), shape).astype(bool)
    return [np.broadcast_to(prefer(source.ids, mask.ids), shape)[chosen]]


@route("nonzero")
def _nonzero(call: BoundCall) -> list[Ids]:
    return [_full(call["self"])[tuple(call.result(0).T)].reshape(-1, 1)]


@route("repeat_interleave")
def _interleaved(call: BoundCall) -> list[Ids]:
    return [_full(call["repeats"])[call.result(0)]]


@route("torchvision::roi_align torchvision::roi_pool torchvision::ps_roi_align torchvision::ps_roi_pool")
def _regions(call: BoundCall) -> list[Ids]:
    """The first number of each region says which image it is cut from."""
    images = pool(spread(call["input"].ids, call["input"].shape, [0]), [1, 2, 3])
    return [images[_values(call["rois"])[:, 0].astype(int)]] * len(call.shapes)


@route("_pack_padded_sequence")
def _packed(call: BoundCall) -> list[Ids]:
    ids = spread(call["input"].ids, call["input"].shape, [0, 1])
    ids = ids.swapaxes(0, 1) if call["batch_first"] else ids
    counts = call.result(1)
    return [ids[: len(counts)][np.arange(ids.shape[1]) < counts[:, None]], filled(NOBODY, 1)]


@route(RECURRENT_STACKS)
def _recurrent_on_packed(call: BoundCall) -> list[Ids] | None:
    """Row `k` of every time step continues sequence `k`, which begins and ends in the states at `k`."""
    if not call["batch_sizes"]:
        return None
    columns = np.concatenate([np.arange(size) for size in call["batch_sizes"]])
    sequences = np.full(call["batch_sizes"][0], NOBODY)
    for rows in filter(None, map(call.get, RECURRENT_ROWS)):
        sequences = _deposit(sequences, (columns,), pool(spread(rows.ids, rows.shape, [0]), [1]).ravel(), adds=True)
    for state in filter(None, map(call.get, RECURRENT_STATES)):
        sequences = agree(sequences, pool(state.ids, [0, 2]).ravel())
    states = [sequences[None, :, None] for shape in call.shapes[1:3] if len(shape or ()) == 3]
    return [sequences[columns, None], *states]


def attends_across_examples(call: BoundCall) -> bool:
    """Whether one of the sequences into which offsets cut an attention's rows has several examples."""
    offsets, owners = sequence_offsets(call), []
    for rows, starts in zip(call.inputs[:2], offsets, strict=True) if offsets[0] else ():
        dim = rows.ndim - 3
        ids = np.broadcast_to(pool(rows.ids, set(range(rows.ndim)) - {dim}).ravel(), rows.shape[dim])
        sequences = np.searchsorted((starts or offsets[0]).values(), np.arange(len(ids)), side="right")  # type: ignore[union-attr]
        owners.append(_deposit(np.full(offsets[0].shape[0] + 1, NOBODY), (sequences,), ids, adds=True)[1:-1])  # type: ignore[union-attr]
    return bool(owners) and bool((agree(*owners) == SEVERAL).any())
