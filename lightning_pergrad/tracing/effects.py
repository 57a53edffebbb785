"""What tracing found out about calls of torch functions, in a form that later calls can take over."""

import types
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.tracing.addends import Note
from lightning_pergrad.tracing.call_nodes import CallNodes
from lightning_pergrad.tracing.calls import is_view
from lightning_pergrad.tracing.counts import Count
from lightning_pergrad.tracing.layout import reshape
from lightning_pergrad.tracing.owners import Owners, forget, forget_with
from lightning_pergrad.tracing.states import State, TensorStates, state_of
from lightning_pergrad.tracing.storages import PLAIN_TYPES, has_storage
from lightning_pergrad.tracing.tracer import Activity, Tracer

_BUILT_IN = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
)
_PURE_MODULES = ("torch.nn.functional", "torch.functional", "torch._tensor")
#: These fold and unfold their inputs by the inputs' own sizes, and so treat the examples alike at every length.
_FOLDING = frozenset(
    {F.linear, F.embedding, F.scaled_dot_product_attention, F.cross_entropy, F.layer_norm, F.conv1d}
    | {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.einsum}
)
#: These copy if they must, and their owners follow from the shapes either way.
_RESHAPING = frozenset({torch.reshape, Tensor.reshape, torch.flatten, Tensor.flatten})
#: Each costs about two kilobytes. A model with more kinds of call in one step may keep a few steps' worth.
_MIN_EFFECTS = 8192
#: A call's function, some switches, and its arguments with states in place of tensors.
Guard = tuple[Any, ...]


class CountOfInputs(NamedTuple):
    """A `Count`, with its number in the step, whose tensors are the call's inputs at these positions."""

    number: int
    terms: int
    owners: Owners
    ignored: int | None
    class_weights: int | None

    def of(self, tensors: Sequence[Tensor]) -> Count:
        weights = None if self.class_weights is None else tensors[self.class_weights]
        return Count(tensors[self.terms], self.owners, self.ignored, weights)


class Effect(NamedTuple):
    """The state of each result, and what else the call leaves behind."""

    outputs: tuple[State | None, ...]
    nodes: CallNodes | None
    counted: CountOfInputs | None
    #: Whether the call runs no operator and returns its input, as `contiguous` mostly does.
    is_idle: bool
    #: Whether it is a view of its first input.
    is_view: bool
    #: Empty unless some operator of the call has something to keep for the loss.
    notes: tuple[Note, ...]


#: By guard, and by the outline of a guard. `None` stands for a call that must always be traced.
EFFECTS: dict[Hashable, Effect | None] = {}
#: For calls that give a tensor or a tuple of them: their states and the call's nodes, or nothing if the call is idle.
QUICK_EFFECTS: dict[Hashable, tuple[Any, CallNodes | None] | tuple[()]] = {}
_UNQUICK = PLAIN_TYPES | {slice}
forget_with(EFFECTS.clear)
forget_with(QUICK_EFFECTS.clear)
_sizes = {"last": 0, "growth": 0}


def make_room() -> None:
    """Call between steps. Changing lengths and constants add effects for ever."""
    _sizes["growth"] = max(_sizes["growth"], len(EFFECTS) - _sizes["last"])
    if len(EFFECTS) > max(_MIN_EFFECTS, 3 * _sizes["growth"]):
        forget()
    _sizes["last"] = len(EFFECTS)


def distrust(nodes: Collection[CallNodes]) -> None:
    """From now on, trace the calls that were thought to make these nodes."""
    EFFECTS.update({key: None for key, effect in EFFECTS.items() if effect is not None and effect.nodes in nodes})
    QUICK_EFFECTS.clear()


def make_quick(key: Guard, effect: Effect, result: Any) -> None:
    """`key` has a call's arguments as they are, unless they are tensors whose states were known."""
    parts, outputs = key[2:], effect.outputs
    if not _UNQUICK.isdisjoint(map(type, parts)) or effect.counted is not None or effect.notes or None in outputs:
        return
    if not all(type(item) is int for part in parts if type(part) is tuple for item in part):
        return
    if type(result) is Tensor:
        QUICK_EFFECTS[key] = () if effect.is_idle else (outputs[0], effect.nodes)
    elif type(result) is tuple and len(result) == len(outputs) and not effect.is_idle:
        QUICK_EFFECTS[key] = outputs, effect.nodes


def of_another_size(key: Guard) -> Effect | None:
    """The effect that a new call had at another length, if it holds at any."""
    return None if key in EFFECTS else EFFECTS.get(_outline(key, False)) or EFFECTS.get(_outline(key, True))


def varies_with_size(key: Guard) -> bool:
    """Whether a new call is known from another length, but has records that hold for one length only."""
    return key not in EFFECTS and EFFECTS.get(_outline(key, False), False) is None


def may_repeat(like: Effect, function: Any) -> bool:
    """A view, a cast or a reshape changes nothing, so one that turns out otherwise at this size can be made again."""
    return like.is_view or like.is_idle or function in _RESHAPING


def resize(like: Effect, key: Guard, results: Sequence[Any], args: Sequence[Any]) -> Effect | None:
    """Record the effect of a call that has the outline of another and has given `results`, if it holds for them."""
    if like.is_idle and not (args and results[0] is args[0]):
        return None
    source = next((part.label for part in key if type(part) is State), None)
    outputs = []
    for old, result in zip(like.outputs, results, strict=False):
        new = None
        if old is not None and isinstance(result, Tensor):
            # A view's owners follow from where it lies. Any other result has the ones that it had.
            new = state_of(
                result, source if source and like.is_view and torch_internals.is_view(result) else old.label_for(result)
            )
        if old and new and key[0] in _RESHAPING and not _is_reshaped(key, new):
            return None
        if old and not (new and new.owners is old.owners and new.is_view == old.is_view):
            return None
        outputs.append(new)
    if len(results) != len(like.outputs):
        return None
    effect = EFFECTS[key] = like._replace(outputs=tuple(outputs))
    return effect


def _is_reshaped(key: Guard, result: State) -> bool:
    """Whether a copy in another shape has the owners that it was given."""
    source = next(part for part in key if type(part) is State)
    return reshape(source.owners, tuple(source.geometry.shape), tuple(result.geometry.shape)) is result.owners


def _outline(key: Guard, any_integers: bool) -> Hashable:
    """The guard without its tensors' sizes, and for some calls without the sizes among their arguments."""
    parts = [part.outline if type(part) is State else part for part in key]
    if any_integers:
        return True, *[max(-2, min(part, 2)) if type(part) is int else part for part in parts]
    return False, *parts


def record(
    key: Guard, states: TensorStates, tracer: Tracer, activity: Activity, tensors: list[Tensor], results: list[Any]
) -> Effect | None:
    """Keep the effect of the call that has just been traced, if it would have the same again."""
    if (known := EFFECTS.get(key, False)) is None:
        return None
    function, inputs, effect = key[0], [part for part in key if type(part) is State], None
    is_pure = isinstance(function, _BUILT_IN) or getattr(function, "__module__", None) in _PURE_MODULES
    is_plain = all(type(each) in PLAIN_TYPES and has_storage(each) for each in results if isinstance(each, Tensor))
    if is_pure and is_plain and activity.repeatable and [states.learn(tensor) for tensor in tensors] == inputs:
        outputs = tuple(states.learn(each) if isinstance(each, Tensor) else None for each in results)
        effect = _effect(activity, tensors, results, outputs, tracer.key)
    EFFECTS[key] = effect
    if isinstance(known, Effect) and effect is not None and _findings(known) != _findings(effect):
        forget()
        raise RuntimeError(f"a replayed call of {function.__name__} had other owners than tracing finds")
    if effect is not None and _holds_at_any_size(function, effect, activity, inputs, tracer.size):
        is_checked = effect.is_view or function in _RESHAPING
        EFFECTS[_outline(key, is_checked or _has_no_rows([*inputs, *filter(None, effect.outputs)]))] = effect
    elif effect is not None and effect.nodes is not None:
        EFFECTS.setdefault(_outline(key, False), None)
    return effect


def _findings(effect: Effect) -> list[Any]:
    return [state and (state.owners, {reason.cause for reason in state.label.coupled}) for state in effect.outputs]


def _effect(
    activity: Activity, tensors: list[Tensor], results: list[Any], outputs: tuple[State | None, ...], key: object
) -> Effect | None:
    storages = [id(tensor.untyped_storage()) for tensor in tensors]
    aliased = {id(result.untyped_storage()) for result in results if isinstance(result, Tensor)}.intersection(storages)
    if (is_idle := not activity.operators) and not (tensors and results[0] is tensors[0]):
        return None
    for tensor, storage in zip(tensors, storages, strict=True):
        # Lengths and split points are read straight from memory, and no operator shows what was done with them.
        is_unexplained = not tensor.is_floating_point() and storage not in activity.read and storage not in aliased
        hides_a_node = storage in activity.written and tensor.requires_grad and storage not in aliased
        if is_unexplained or hides_a_node:
            return None
    if any(state is not None and state.is_window for state in outputs) or len(activity.counts) > 1:
        return None
    count, positions = None, {id(None): None} | {id(tensor): position for position, tensor in enumerate(tensors)}
    for number, found in activity.counts:
        if (terms := positions.get(id(found.terms))) is None or id(found.class_weights) not in positions:
            return None
        count = CountOfInputs(number, terms, found.owners, found.ignored, positions[id(found.class_weights)])
    nodes = CallNodes.of(results, activity.first_node, activity.joins, key)
    notes = tuple(activity.notes) if any(note is not None for note in activity.notes) else ()
    return Effect(outputs, nodes, count, is_idle, bool(aliased) and not activity.read and not is_idle, notes)


def _has_no_rows(states: Iterable[State]) -> bool:
    """Such as the calls that build a causal mask. Whatever their sizes, they leave no owners and no nodes."""
    return all(state.owners.free and not state.differentiable for state in states)


def _holds_at_any_size(function: Any, effect: Effect, activity: Activity, inputs: Sequence[State], size: int) -> bool:
    """Operators go by the names of dimensions and not by their sizes, except for views and those that route rows."""
    if effect.is_idle:
        return True
    states, records = [*inputs, *filter(None, effect.outputs)], effect.nodes.records() if effect.nodes else []
    owners = [state.owners for state in states] + [value.owners for each in records for _, value in each.values]
    if any(not each.is_run and (each.has_tokens or each.ids.size > size) for each in owners):
        return False
    if _has_no_rows(states):
        return True
    if any(state.label.ramp for state in states) or effect.counted:
        return False
    if effect.is_view or function in _RESHAPING:  # What a batch-free view is read for depends on its arguments.
        return all(each.call is None for each in records)
    if any(state and state.differentiable and state.owners.free for state in effect.outputs):
        # Who reads such a result is worked out from the shapes in its records.
        is_data = any(state.label.foreign for state in inputs)
        if is_data or any(each.call is not None and is_view(each.call.operator) for each in records):
            return False
    has_blocks = any(s.owners.ids.shape[d] < s.geometry.shape[d] for s in inputs for d in s.owners.dims)
    owned = [each for each in owners if not each.free]
    has_blocks &= not (all(each.is_run for each in owned) and len({int(each.ids.min()) for each in owned}) == 1)
    return not (activity.routed and has_blocks) and (not activity.viewed or function in _FOLDING)
