"""The labels of a call's outputs, from those of its inputs."""

import functools
import math

import numpy as np
import torch

from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.tracing import attention
from lightning_pergrad.tracing.axes import Axes, axis_rule, carry, pointwise
from lightning_pergrad.tracing.calls import Argument, BoundCall, Call, Label, NeedsValues, label, tags
from lightning_pergrad.tracing.layer_axes import VARIABLE_LENGTH
from lightning_pergrad.tracing.layout import FREE, POOLED, Geometry, write
from lightning_pergrad.tracing.owners import NOBODY, SEVERAL, Owners, aligned, clash, memoized, pool, prefer, uniform
from lightning_pergrad.tracing.routing import ROUTES, attends_across_examples

#: Outputs of these take only a shape from their inputs.
_BLANK = frozenset(
    {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
    | {"rand_like", "randn_like", "randint_like"}
)
_FILLED = frozenset({"zeros", "ones", "full"})
UNWRITTEN = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
#: These discard the values of the tensor that they write to.
_OVERWRITES = frozenset(
    "copy fill zero normal uniform bernoulli random exponential _philox_normal _philox_uniform".split()
)
#: The outputs that are no result: the buffer in which the weights lie is handed back as it came.
_HANDED_BACK = frozenset({("_cudnn_rnn", 4), ("miopen_rnn", 4)})
#: A pooled loss stays a sum over examples through these.
_ADDITIVE = frozenset({"add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "clone", "_to_copy", "copy"})
#: These guard a mean against an empty count or a value that is not finite, and otherwise hand it on.
_GUARDS = frozenset({"nan_to_num", "where", "masked_fill", "eq", "ne", "isnan", "isinf", "isfinite"})
_SCALING = frozenset({"mul", "div", "dot"})
_ACROSS = frozenset({attention.ACROSS})
_UNSEEN = "they were written by a kernel that PyTorch's dispatcher does not see"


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
    if name in UNWRITTEN:
        return (label(POOLED, lost=_UNSEEN),)
    if name == "arange":
        counts = bound.get("start") in (None, 0) and bound.get("step") in (None, 1)
        return (label(ramp=counts),)
    if name == "add" and not bound.written and _shifts_a_ramp_by_nothing(bound):
        return (label(ramp=True),)
    if name in _BLANK:
        bound.inputs.clear()
    elif name in _OVERWRITES and bound.written:
        others = [arg for arg in bound.inputs if arg is not bound.written[0]]
        if not _keeps_its_owners(bound.written[0], others):
            bound.inputs = others
    owners, coupled, lost = _propagate(call, bound)
    sources = [arg.operand.label for arg in bound.inputs]
    coupled = coupled.union(*[source.coupled for source in sources])
    coupled = attention.after_softmax(bound, coupled) if attention.UNMASKED in coupled else coupled
    lost = lost or next((source.lost for source in sources if source.lost), None)
    # Dropout and attention draw random numbers too, but their output is their input's and no generator's batch.
    random = torch.Tag.nondeterministic_seeded in tags(call.operator) and all(
        arg.owners.free and not arg.operand.differentiable for arg in bound.inputs
    )
    noise = random or any(source.noise for source in sources)
    foreign = (random or any(source.foreign for source in sources)) and not _shaped_like_weights(call, bound)
    sampled = any(source.sampled for source in sources)

    labels: list[Label | None] = []
    for index, output in enumerate(call.outputs):
        if output is None or (name, index) in _HANDED_BACK:
            labels.append(None)
            continue
        geometry, nbytes = output
        if index < len(bound.written) and not geometry.fills(nbytes):
            old = bound.written[index].operand.label
            layout = write(old.layout, nbytes, geometry, owners[index])
            why = (lost or old.lost) if layout.table.shared else None
            origins = foreign or old.foreign, noise or old.noise
            labels.append(label(layout, coupled | old.coupled, why, *origins, sampled=sampled or old.sampled))
        else:
            layout = write(FREE, nbytes, geometry, owners[index])
            why = lost if owners[index].shared else None
            labels.append(label(layout, coupled, why, foreign, noise, sampled=sampled))
    return tuple(labels)


def maybe_overwritten(known: Label, operator: str) -> Label:
    """The label of a result inside a custom function, where a raw kernel may write anything into a blank tensor."""
    return label(foreign=True) if operator in _BLANK or operator in _FILLED else known


def infer_apart(sources: list[tuple[Label, Owners]], old: Label, geometry: Geometry, nbytes: int, name: str) -> Label:
    """The label of an output that has the examples where its inputs have them."""
    shape, labels = geometry.shape, [known for known, _ in sources]
    owned = [owners for _, owners in sources if not owners.free]
    fitting = (o for o in owned if all(d < len(shape) and shape[d] % o.ids.shape[d] == 0 for d in o.dims))
    parts = tuple(Owners(o.ids.reshape((*o.ids.shape, *[1] * len(shape))[: len(shape)])) for o in fitting)
    owners, clashes = _merged(parts) if parts else (uniform(SEVERAL if owned else NOBODY, len(shape)), ())
    lost = next((known.lost for known in labels if known.lost), None)
    if owned and not parts and math.prod(shape) > 1:
        lost = f"an output of {name} has another shape than its inputs"
    if any(clashes):
        owners, lost = uniform(SEVERAL, len(shape)), f"the inputs of {name} have the examples in different rows"
    coupled = frozenset[Reason]().union(*(known.coupled for known in labels))
    origins = any(known.foreign for known in labels), any(known.noise for known in labels)
    layout, sampled = write(old.layout, nbytes, geometry, owners), any(known.sampled for known in labels)
    return label(layout, coupled, lost if owners.shared else None, *origins, sampled=sampled)


def _shifts_a_ramp_by_nothing(bound: BoundCall) -> bool:
    """Attention masks are indexed by `arange(n) + offset`, and reading that index would wait for the device."""
    source = bound["self"]
    if not isinstance(source, Argument) or bound["other"] != 0 or not source.operand.label.ramp:
        return False
    return source.ndim == 1 and source.operand.geometry.fills(source.operand.nbytes)


def _keeps_its_owners(target: Argument, sources: list[Argument]) -> bool:
    """Overwritten rows stay their examples' if nothing of another's replaces them, or only a patch, as in CutMix."""
    if not target.owners.complete:
        return False
    written = math.prod(target.shape) * target.operand.geometry.itemsize
    is_patch = bool(target.owners.dims) and written < target.owners.ids.size * target.operand.label.layout.period
    return is_patch or all(source.owners.free for source in sources)


def _shaped_like_weights(call: Call, bound: BoundCall) -> bool:
    """Outside data that meets a weight element by element, as in a weighted penalty, holds no examples."""
    weights = (arg for arg in bound.inputs if arg.operand.differentiable and not arg.operand.label.foreign)
    return axis_rule(call.operator) is pointwise and any(arg.shape == bound.shape for arg in weights)


def _propagate(call: Call, bound: BoundCall) -> tuple[list[Owners], frozenset[Reason], str | None]:
    """Each output's owners, the coupling that the call introduces, and why it lost track, if it did."""
    shapes, name = [shape or () for shape in bound.shapes], bound.name
    if all(arg.owners.free for arg in bound.inputs):
        return [uniform(NOBODY, len(shape)) for shape in shapes], frozenset(), None
    pooled = [uniform(SEVERAL, len(shape)) for shape in shapes]
    if name in ROUTES and (routed := ROUTES[name](bound)) is not None:
        first = Owners(routed[0])
        collided = first.shared and not first.pooled and not any(arg.owners.shared for arg in bound.inputs)
        reasons = frozenset([Reason(Cause.COMBINED, name)] if collided else [])
        return [first, *map(Owners, routed[1:]), *pooled[len(routed) :]], reasons, None
    if (attended := attention.attend(bound)) is not None:
        return *attended, None
    if name in VARIABLE_LENGTH and attends_across_examples(bound):
        return _along_axes(axis_rule(call.operator)(bound), bound, shapes)[0], _ACROSS, None  # type: ignore[misc]
    if (rule := axis_rule(call.operator)) is None:
        if (owner := _only_example(bound)) is not None:
            return [uniform(owner, len(shape)) for shape in shapes], frozenset(), None
        return pooled, frozenset(), f"the operator {name} is not known"
    owners, reasons = _along_axes(rule(bound), bound, shapes)
    if shapes and owners[0].pooled and _bends_the_loss(bound):
        reasons |= {Reason(Cause.BENT_LOSS, name)}
    return owners, reasons, None


def _only_example(bound: BoundCall) -> int | None:
    """Whatever an operator does with one example's tensors, such as an image's boxes, gives that example's."""
    found = {int(owner) for arg in bound.inputs for owner in np.unique(arg.owners.ids)} - {NOBODY}
    return found.pop() if len(found) == 1 and SEVERAL not in found else None


def _along_axes(spec: Axes, bound: BoundCall, shapes: list[tuple[int, ...]]) -> tuple[list[Owners], frozenset[Reason]]:
    args, owners, reasons = [arg for arg in bound.inputs if not arg.owners.free], [], set()
    for index, shape in enumerate(shapes):
        names = spec.output_names(index, len(shape))
        parts = tuple([carry(arg.owners, arg.shape, spec.input_names(arg), shape, names) for arg in args])
        merged, clashes = _merged(parts) if parts else (uniform(NOBODY, len(shape)), ())
        strangers = [arg for arg, clashed in zip(args, clashes, strict=True) if clashed and not _is_count(arg)]
        if strangers and bound.name in _ADDITIVE and math.prod(shape) == 1:
            merged = uniform(SEVERAL, len(shape))  # The losses of single examples are being added up.
        elif strangers and index == 0:
            lost = next((arg.operand.label.lost for arg in args if arg.operand.label.lost), None)
            reasons.add(Reason(Cause.MAY_INTERACT, lost) if lost else Reason(Cause.COMBINED, bound.name))
            if any(map(_is_latent, strangers)) and any(arg.operand.label.sampled for arg in args):
                reasons.add(Reason(Cause.SHARED_NOISE))
        owners.append(merged)
    for arg in args if (mixes := set(spec.mixes)) else ():
        dims = [dim for dim in arg.owners.dims if spec.input_names(arg)[dim] in mixes]
        if dims and not arg.owners.shared and (pool(arg.owners.ids, dims) == SEVERAL).any():
            plain = "batch normalisation in training mode" if "batch_norm" in bound.name else bound.name.lstrip("_")
            reasons.add(Reason(Cause.MIXED, plain))
    return owners, frozenset(reasons)


@memoized
def _merged(parts: tuple[Owners, ...]) -> tuple[Owners, tuple[bool, ...]]:
    """The owners of a result, and for each input whether it brings another example into some element."""
    ids = aligned(*parts)
    order = sorted(range(len(parts)), key=lambda index: _precedence(parts[index]))
    merged = functools.reduce(prefer, [ids[index] for index in order])
    return Owners(merged), tuple(bool((clash(merged, part) & (merged >= 0)).any()) for part in ids)


def _precedence(owners: Owners) -> tuple[int, bool]:
    """Where examples meet, the rows own the result, and rows in batch order come before shuffled ones."""
    return (*owners.dims, owners.ids.ndim)[0], bool((np.diff(owners.ids.ravel()) < 0).any())


def _is_latent(arg: Argument) -> bool:
    return arg.operand.label.noise and not arg.operand.label.sampled


def _is_count(arg: Argument) -> bool:
    """A total over the batch's data, such as its number of targets. It couples examples only if their parts differ."""
    counted = any(reason.cause is Cause.TOKEN_MEAN for reason in arg.operand.label.coupled)
    return counted and arg.owners.pooled and not arg.operand.differentiable and math.prod(arg.shape) == 1


def _bends_the_loss(bound: BoundCall) -> bool:
    pooled = [arg for arg in bound.inputs if arg.owners.pooled and not arg.operand.label.lost and not _is_count(arg)]
    if not pooled or bound.name in _ADDITIVE or bound.name in _GUARDS:
        return False
    if bound.name in _SCALING:
        return len(pooled) > 1 or (bound.name == "div" and pooled[0] is not bound.inputs[0])
    return True
