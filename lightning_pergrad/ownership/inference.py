"""The owners of a call's outputs from those of its inputs, and the reverse."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from lightning_pergrad.ownership.axes import AXES, Axes, AxisRule, Names, pointwise
from lightning_pergrad.ownership.calls import Argument, BoundCall, Call, Label, NeedsValues, label, operator_name
from lightning_pergrad.ownership.layout import FREE, POOLED, Geometry, review, write
from lightning_pergrad.ownership.owners import NOBODY, SEVERAL, Ids, Owners, clash, filled, memoized, pool, prefer
from lightning_pergrad.ownership.routing import ROUTES

#: Outputs of these take only a shape from their inputs.
_BLANK = frozenset({"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"})
_RANDOM_LIKE = frozenset({"rand_like", "randn_like", "randint_like"})
_UNWRITTEN = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
#: These discard the values of the tensor that they write to.
_OVERWRITES = frozenset({"copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "exponential"})
#: A pooled loss stays a sum over examples through these.
_ADDITIVE = frozenset({"add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "clone", "_to_copy", "copy"})
_SCALING = frozenset({"mul", "div", "dot"})

_UNSEEN = "it was written by code that PyTorch's dispatcher does not see"
SHARED_NOISE = "noise with as many rows as the batch is shared among the examples"
MIXED_LOSS = "the loss is not a sum over examples: {} acts on values pooled over the batch"


def _axis_rule(call: Call) -> AxisRule | None:
    if rule := AXES.get(operator_name(call.operator)):
        return rule
    return pointwise if torch.Tag.pointwise in getattr(call.operator, "tags", ()) else None


@memoized
def infer(call: Call) -> tuple[Label | None, ...] | None:
    """The labels of the outputs' storages, or `None` if they depend on the values of an index."""
    try:
        return infer_bound(call, BoundCall(call))
    except NeedsValues:
        return None


def infer_bound(call: Call, bound: BoundCall) -> tuple[Label | None, ...]:
    """The labels of the outputs' storages."""
    name = bound.name
    if name in _UNWRITTEN:
        return (label(POOLED, lost=_UNSEEN),)
    if name == "arange":
        counts = bound.get("start") in (None, 0) and bound.get("step") in (None, 1)
        return (label(ramp=counts),)
    if name in _BLANK or name in _RANDOM_LIKE:
        bound.inputs.clear()
    elif name in _OVERWRITES and bound.written:
        # The old owners stand only where nothing of another example's replaces them.
        others = [arg for arg in bound.inputs if arg is not bound.written[0]]
        if not (bound.written[0].owners.complete and all(arg.owners.free for arg in others)):
            bound.inputs = others
    ids, coupled, lost = _propagate(call, bound)
    sources = [arg.operand.label for arg in bound.inputs]
    coupled = coupled.union(*(source.coupled for source in sources))
    lost = lost or next((source.lost for source in sources if source.lost), None)
    random = torch.Tag.nondeterministic_seeded in getattr(call.operator, "tags", ())
    noise = random or any(source.noise for source in sources)
    foreign = (random or any(source.foreign for source in sources)) and not _shaped_like_weights(call, bound)
    sampled = any(source.sampled for source in sources)

    labels: list[Label | None] = []
    for index, output in enumerate(call.outputs):
        if output is None:
            labels.append(None)
            continue
        (geometry, nbytes), owners = output, Owners(ids[index])
        if index < len(bound.written) and not geometry.fills(nbytes):
            old = bound.written[index].operand.label
            layout = write(old.layout, nbytes, geometry, owners)
            why = (lost or old.lost) if layout.table.shared else None
            origins = foreign or old.foreign, noise or old.noise
            labels.append(label(layout, coupled | old.coupled, why, *origins, sampled=sampled or old.sampled))
        else:
            layout = write(FREE, nbytes, geometry, owners)
            labels.append(label(layout, coupled, lost if owners.shared else None, foreign, noise, sampled=sampled))
    return tuple(labels)


def _shaped_like_weights(call: Call, bound: BoundCall) -> bool:
    """Outside data that meets a weight element by element, as in a weighted penalty, holds no examples."""
    weights = (arg for arg in bound.inputs if arg.operand.differentiable and not arg.operand.label.foreign)
    return _axis_rule(call) is pointwise and any(arg.shape == bound.shape for arg in weights)


def _propagate(call: Call, bound: BoundCall) -> tuple[list[Ids], frozenset[str], str | None]:
    """Each output's ids, the coupling that the call introduces, and why it lost track, if it did."""
    shapes, name = [shape or () for shape in bound.shapes], bound.name
    if all(arg.owners.free for arg in bound.inputs):
        return [filled(NOBODY, len(shape)) for shape in shapes], frozenset(), None
    pooled = [filled(SEVERAL, len(shape)) for shape in shapes]
    if name in ROUTES and (routed := ROUTES[name](bound)) is not None:
        return [*routed, *pooled[len(routed) :]], frozenset(), None
    if (rule := _axis_rule(call)) is None:
        return pooled, frozenset(), f"the operator {name} is not known"

    spec, reasons = rule(bound), set()
    named = _named_inputs(spec, bound)
    ids = []
    for index, shape in enumerate(shapes):
        names = _fitted(spec.outputs[index] if index < len(spec.outputs) else (), len(shape))
        parts = [_carry(arg.ids, arg_names, names, shape) for arg, arg_names in named]
        merged = functools.reduce(prefer, sorted(parts, key=_precedence))
        ids.append(merged)
        if index == 0 and any((clash(merged, part) & (merged >= 0)).any() for part in parts):
            lost = next((arg.operand.label.lost for arg in bound.inputs if arg.operand.label.lost), None)
            reasons.add(f"examples may interact: {lost}" if lost else f"{name} combines different examples")
            if any(
                _is_latent(arg) and clash(merged, part).any() for (arg, _), part in zip(named, parts, strict=True)
            ) and any(arg.operand.label.sampled for arg in bound.inputs):
                reasons.add(SHARED_NOISE)
    mixes = set(spec.mixes)
    for arg, arg_names in named:
        dims = [dim for dim, dim_name in enumerate(arg_names) if dim_name in mixes]
        if not arg.owners.shared and (pool(arg.ids, dims) == SEVERAL).any():
            reasons.add(f"{_plain(name)} mixes the examples of a batch")
    if _bends_the_loss(bound) and shapes and (ids[0] < 0).all():
        reasons.add(MIXED_LOSS.format(name))
    return ids, frozenset(reasons), None


def _is_latent(arg: Argument) -> bool:
    return arg.operand.label.noise and not arg.operand.label.sampled and not arg.owners.free


def _plain(name: str) -> str:
    return "batch normalisation in training mode" if "batch_norm" in name else name.lstrip("_")


def _bends_the_loss(bound: BoundCall) -> bool:
    pooled = [arg for arg in bound.inputs if arg.owners.pooled and not arg.operand.label.lost]
    if not pooled or bound.name in _ADDITIVE:
        return False
    if bound.name in _SCALING:
        return len(pooled) > 1 or (bound.name == "div" and pooled[0] is not bound.inputs[0])
    return True


def _fitted(names: Names, ndim: int) -> Names:
    return [*names[:ndim], *[None] * (ndim - len(names))]


def _named_inputs(spec: Axes, bound: BoundCall) -> list[tuple[Argument, Names]]:
    given = {id(arg): names for arg, names in spec.inputs}
    return [(arg, _fitted(given.get(id(arg), ()), arg.ndim)) for arg in bound.inputs]


def _carry(ids: Ids, names: Names, target_names: Names, target_shape: Sequence[int]) -> Ids:
    """Move each dimension of `ids` to the target's dimension of the same name and size, and pool the rest."""
    places = {name: dim for dim, name in enumerate(target_names) if name is not None}
    kept = [dim for dim, name in enumerate(names) if name in places and ids.shape[dim] == target_shape[places[name]]]
    ids = pool(ids, (dim for dim in range(ids.ndim) if dim not in kept))
    kept.sort(key=lambda dim: places[names[dim]])
    shape = [1] * len(target_shape)
    for dim in kept:
        shape[places[names[dim]]] = ids.shape[dim]
    return np.moveaxis(ids, kept, range(len(kept))).reshape(shape)


def _precedence(ids: Ids) -> tuple[int, bool]:
    """Where examples meet, the rows own the result, and rows in batch order come before shuffled ones."""
    varying = next((dim for dim, size in enumerate(ids.shape) if size > 1), ids.ndim)
    return varying, bool((np.diff(ids.ravel()) < 0).any())


@memoized
def demand(call: Call, position: int, outputs: tuple[Owners | None, ...]) -> Owners:
    """Which example reads each element of one operand, given the owners of those outputs that matter."""
    bound = BoundCall(call)
    arg = next(arg for arg in (*bound.inputs, *bound.written) if arg.operand.position == position)
    everybody = Owners(filled(SEVERAL, arg.ndim))
    known = [(index, owners) for index, owners in enumerate(outputs) if owners is not None]
    if any(index >= len(bound.shapes) or len(bound.shapes[index] or ()) != o.ids.ndim for index, o in known):
        return everybody
    if is_view(call.operator):
        if bound.name.startswith(("as_strided", "_reshape_alias", "view_as_")):
            return everybody
        base, views = _logical_views(call, arg)
        if any(views[index].itemsize != base.itemsize for index, _ in known):
            return everybody
        parts = [review(owners, views[index], base).ids for index, owners in known]
    elif bound.name in ("cat", "stack"):
        parts = [_piece(bound, arg, known[0][1].ids)]
    elif (rule := _axis_rule(call)) is not None:
        spec = rule(bound)
        names = next((names for other, names in _named_inputs(spec, bound) if other is arg), [None] * arg.ndim)
        mixes, parts = set(spec.mixes), []
        for index, owners in known:
            given = _fitted(spec.outputs[index] if index < len(spec.outputs) else (), owners.ids.ndim)
            parts.append(_carry(owners.ids, [None if name in mixes else name for name in given], names, arg.shape))
    else:
        return everybody
    return Owners(pool(np.stack(np.broadcast_arrays(*parts)), [0])[0]) if parts else everybody


def _logical_views(call: Call, arg: Argument) -> tuple[Geometry, list[Geometry]]:
    """Run a view on a contiguous stand-in: an expanded tensor's positions have no memory of their own to label."""
    base = torch.empty(arg.shape, device="meta")
    geometry, views = Geometry.of(base), call.operator(base, *call.args[1:], **dict(call.kwargs))
    return geometry, [Geometry.of(view) for view in ([views] if isinstance(views, torch.Tensor) else views)]


def _piece(bound: BoundCall, arg: Argument, ids: Ids) -> Ids:
    dim, parts = bound["dim"] % bound.ndim, bound["tensors"]
    before = parts[: parts.index(arg)]
    if bound.name == "stack":
        return np.asarray(ids.take(len(before) if ids.shape[dim] > 1 else 0, dim))
    if arg.ndim != bound.ndim:
        return filled(NOBODY, arg.ndim)
    start = sum(part.shape[dim] for part in before if part.ndim == bound.ndim)
    return ids.take(np.arange(start, start + arg.shape[dim]), dim) if ids.shape[dim] > 1 else ids


@memoized
def is_view(operator: object) -> bool:
    """Whether the operator's outputs share their input's memory without writing to it."""
    name = operator_name(operator)
    in_place = torch.Tag.inplace_view in getattr(operator, "tags", ())
    declared = getattr(operator, "is_view", False) or in_place
    return declared or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
