"""A function mode that spares the tracer every call that it has seen before.

What a torch function does to ownership depends only on the function, its plain arguments and its tensors' states.
Those are the guard. A call that passes it runs untraced, and its recorded `Effect` is replayed. Calls that are not
in the cache are traced, so a step may differ from earlier ones anywhere.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.overrides import TorchFunctionMode

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import contain, surround
from lightning_pergrad.base.torch_internals import (
    autocast_dtypes,
    is_autocasting,
    is_jit_tracing,
    is_transforming,
    next_node_number,
    saved_tensor_hooks,
)
from lightning_pergrad.tracing import effects
from lightning_pergrad.tracing.call_nodes import CallNodes, MadeNodes
from lightning_pergrad.tracing.effects import EFFECTS, QUICK_EFFECTS, Effect
from lightning_pergrad.tracing.layout import FREE
from lightning_pergrad.tracing.states import State, TensorStates
from lightning_pergrad.tracing.storages import PLAIN_TYPES, has_storage
from lightning_pergrad.tracing.tracer import Tracer, flatten

_ATTRIBUTES = (
    "shape ndim dtype device layout requires_grad grad grad_fn is_leaf is_cuda is_cpu is_sparse is_nested nbytes"
)
_QUESTIONS = "size dim numel stride is_contiguous is_floating_point is_complex element_size __len__"
#: These run no operator.
IDLE = frozenset(
    {getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()}
    | {getattr(Tensor, name) for name in _QUESTIONS.split()}
    | {Tensor.grad.__set__, torch.numel, torch.is_floating_point, torch.is_complex, torch_internals.set_grad_enabled}  # type: ignore[union-attr]
)
#: These have slices or lists of tensors among their arguments, or tell equal tensors from identical ones.
_INTRICATE = frozenset({Tensor.__getitem__, torch.cat, torch.stack, F.multi_head_attention_forward})
_ATTENTION = F.scaled_dot_product_attention
_BACKWARD = frozenset({Tensor.backward, torch.autograd.backward})
_TO_NUMPY = frozenset({Tensor.numpy, Tensor.__array__})
#: These run no operator, and yet are never idle. ZeRO-3 fills and empties its parameters by assigning to `data`.
_ALWAYS_TRACED = _TO_NUMPY | {Tensor.register_hook, Tensor.data.__set__}  # type: ignore[attr-defined]
_AS_THEY_ARE = frozenset({int, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format})
_SEQUENCES = frozenset({tuple, list, torch.Size})
_AS_IS, _thread = contextlib.nullcontext(), threading.local()
#: Given a function that runs a backward pass, and the tensors of that call.
OnBackward = Callable[[Callable[[], Any], list[Tensor]], Any]


class _Unguardable(Exception):
    """An argument that a guard cannot describe."""


class CallGuard(TorchFunctionMode):
    """Replays what it can, and has `tracer` follow the rest.

    Args:
        watchful: Keep the tracer on between calls, for operators that no torch function encloses, as TorchScript's.
        audit: Trace every call all the same, and hold the result against what would have been replayed.
    """

    def __init__(self, tracer: Tracer, on_backward: OnBackward, watchful: bool, audit: bool) -> None:
        super().__init__()
        effects.make_room()
        self.tracer, self.watchful, self.audit, self._on_backward = tracer, watchful or audit, audit, on_backward
        self.states, self.nodes = TensorStates(tracer.labels), MadeNodes(tracer.key)
        self.traced = 0
        #: Whether a call ran under `saved_tensors_hooks`.
        self.packs = False
        #: Whether a gradient hook was put on something that is computed from weights alone.
        self.hooked_weights = False
        #: Whether attention ran in eval mode, where torch might have fused it but for this mode.
        self.saw_inference = False
        #: Whether an operator ran that no call enclosed.
        self.saw_loose_operator = False
        self._known, self._references, self._log = self.states.known, self.states.references, self.nodes.log
        self._state, self._forget = self._known.get, self._known.pop
        self._quick = self._quick_when_ready = {} if self.watchful else QUICK_EFFECTS
        self._intricate = _INTRICATE if tracer.tokens is None else _INTRICATE | {_ATTENTION}
        self._made_without_gradients: list[int] = []
        self._is_started = self._is_tracing = False

    def start(self) -> None:
        if self.tracer.error is not None:
            return
        self._is_started = True
        self.tracer.start() if self.watchful else self.tracer.unpause()
        if self not in torch_internals.function_modes():
            torch_internals.push_function_mode(self)

    def stop(self) -> None:
        self._is_started = False
        self.leave_stack()
        self.tracer.stop()

    def leave_stack(self) -> int:
        """Returns how many modes were below it."""
        stack = torch_internals.function_modes()
        torch_internals.remove_mode(self, stack, torch_internals.pop_function_mode, torch_internals.push_function_mode)
        return stack.index(self) if self in stack else len(stack)

    def enter_stack(self, below: int) -> None:
        """Modes leave the stack from its top, so each must find itself where it was."""
        if not self._is_started or self.tracer.error is not None:
            return
        above = [torch_internals.pop_function_mode() for _ in range(below, torch_internals.count_function_modes())]
        for mode in (self, *reversed(above)):
            torch_internals.push_function_mode(mode)

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        # This runs between the model's operators, with cold caches, and each line of Python shows in a step's time.
        # So the commonest calls have a guard that is built in C: each argument's type, and its state or else itself.
        # Under `torch.jit.trace`, even asking for a tensor's shape would become part of the user's graph.
        if func in IDLE or is_jit_tracing():
            return func(*args, **kwargs) if kwargs else func(*args)
        if func in self._intricate:
            return self._call(None, func, args, kwargs or {})
        values = (*args, *kwargs, *kwargs.values()) if kwargs else args
        switches = (
            is_grad_enabled(),
            is_autocasting() and autocast_dtypes(),
            saved_tensor_hooks(False),
            is_transforming(),
        )
        key = func, switches, *map(type, values), *map(self._state, map(id, values), values)
        try:
            quick = self._quick.get(key)
        except TypeError:
            return self._call(None, func, args, kwargs or {})
        if quick is None:
            return self._call(key, func, args, kwargs or {})
        result = func(*args, **kwargs) if kwargs else func(*args)
        if quick:
            state, nodes = quick
            if type(result) is Tensor:
                self._known[identity := id(result)] = state
                self._references[identity] = ref(result, partial(self._forget, identity))
            else:
                for tensor, own in zip(result, state, strict=True):
                    contain(self.tracer.fail, self.states.set, tensor, own)
            self._log += nodes, next_node_number()
        return result

    def _call(self, quick_key: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Any call. If it is a simple one that can be replayed, `quick_key` will find it from now on."""
        return surround(
            self.tracer.fail, partial(func, *args, **kwargs), partial(self._follow, quick_key, func, args, kwargs)
        )

    def _follow(self, quick_key: Any, func: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        self.note_mask(func, args, kwargs)
        if func in _ALWAYS_TRACED:
            return self._trace(None, func, args, kwargs, run)
        with_gradients = is_grad_enabled()
        parts = [func, with_gradients, is_autocasting() and autocast_dtypes()]
        try:
            if not with_gradients or self._made_without_gradients or saved_tensor_hooks(False) or is_transforming():
                self._prepare(with_gradients, args, kwargs)
                quick_key = None
            self._describe((*args, *kwargs, *kwargs.values()) if kwargs else args, parts)
            if func is F.multi_head_attention_forward:
                parts += args[0] is args[1], args[1] is args[2]
            effect = None if self.audit else EFFECTS.get(key := tuple(parts))
        except Exception:  # A tensor without plain memory, or an argument of some other class.
            return self._trace(None, func, args, kwargs, run)
        # Anyone else's dispatch mode must see the operators too.
        if self.audit or (self.watchful and torch_internals.count_dispatch_modes() != 1):
            return self._trace(tuple(parts), func, args, kwargs, run)
        if effect is not None and effect.counted is not None and effect.counted.number != len(self.tracer.counts):
            return self._trace(None, func, args, kwargs, run)
        if (like := effect or effects.of_another_size(key)) is None or (like.notes and self.watchful):
            self.nodes.may_differ |= effects.varies_with_size(key)
            return self._trace(key, func, args, kwargs, run)
        unwatched = self.tracer.addends.replaying(like.notes) if like.notes else _AS_IS
        with torch_internals.without_dispatch_modes() if self.watchful else unwatched:
            result = run()
        results = [result] if type(result) is Tensor else flatten(result)
        if (effect := effect or effects.resize(like, key, results, args)) is not None:
            self._replay(effect, results, args, kwargs)
            if quick_key is not None:
                effects.make_quick(quick_key, effect, result)
        if effect is None and effects.may_repeat(like, func):
            return self._trace(key, func, args, kwargs, run)
        return result

    def note_mask(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """If the call is attention over packed rows, have its mask checked, and return that."""
        if func is not _ATTENTION or self.tracer.tokens is None:
            return None
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        self.tracer.tokens.add_mask(mask)
        return mask

    def _prepare(self, with_gradients: bool, args: Any, kwargs: Any) -> None:
        """A custom function runs without gradients, and then gives its outputs a node that no call has made."""
        self.packs |= saved_tensor_hooks(False) is not None
        if is_transforming():
            raise _Unguardable
        self._quick = self._quick_when_ready if with_gradients else {}
        if with_gradients and self._made_without_gradients:
            self.states.retire(self._made_without_gradients)
            self._made_without_gradients.clear()
        for tensor in () if with_gradients else tensors_of(args, kwargs):
            if tensor.requires_grad:
                self.note(tensor)

    def _describe(self, values: Iterable[Any], parts: list[Any]) -> None:
        for value in values:
            if (kind := type(value)) in _AS_THEY_ARE:
                parts.append(value)
            elif kind in PLAIN_TYPES:
                parts.append(self._state(id(value)) or self._learn(value))
            elif kind is slice:
                parts.append(kind)
                self._describe((value.start, value.stop, value.step), parts)
            elif kind is float or kind is bool:
                parts.append((kind, value))  # As keys, 1, 1.0 and True are the same.
            elif kind in _SEQUENCES and (len(value) < 32 or isinstance(value[0], Tensor)):
                parts.append((kind, len(value)))
                self._describe(value, parts)
            else:
                raise _Unguardable

    def state(self, tensor: Tensor) -> State:
        return self._state(id(tensor)) or self._learn(tensor)

    def _learn(self, tensor: Tensor) -> State:
        self._publish(tensor)
        if tensor.requires_grad:
            self.note(tensor)
        return self.states.learn(tensor)

    def _publish(self, tensor: Tensor) -> None:
        """Have the tracer know the label of `tensor`, even if no call has made it."""
        self.states.publish(tensor)
        if id(tensor) in self._known or type(tensor) is torch.nn.Parameter or tensor in self.tracer.labels:
            return
        if has_storage(tensor) and torch_internals.is_view(tensor):
            self.states.publish_aliased(tensor)
        if tensor.grad_fn is not None:  # It may have left a block by another way than its outputs.
            self.stamp([tensor.grad_fn])
            self.tracer.recall(tensor)

    def get_ready(self) -> bool:
        """Bring the states up to date, and return whether calls make ordinary nodes."""
        is_plain = is_grad_enabled() and not is_transforming() and self.tracer.is_tracing
        if is_plain:
            self._prepare(True, (), {})
        return is_plain

    def note(self, tensor: Tensor) -> None:
        """Have the tracer know the owners of `tensor`, and of its node."""
        self.states.publish(tensor)
        if self.tracer.note(tensor):
            self.nodes.add_noted(tensor)

    def read(self, tensor: Tensor) -> None:
        """The same for a tensor whose node is listed already if a call made it."""
        state = self._state(id(tensor))
        is_listed = state is not None and state.differentiable and not tensor.is_leaf
        self.states.publish(tensor) if is_listed or not tensor.requires_grad else self.note(tensor)

    def _replay(self, effect: Effect, results: list[Any], args: Any, kwargs: Any) -> None:
        if effect.is_idle:
            return
        self._log += effect.nodes, next_node_number()
        for tensor, state in zip(results, effect.outputs, strict=True):
            if state is not None:
                self.states.set(tensor, state)
        if not is_grad_enabled():
            self._made_without_gradients += map(id, results)
        if effect.counted is not None:
            self.tracer.add_count(effect.counted.of(tensors_of(args, kwargs)))

    def _trace(
        self, key: tuple[Any, ...] | None, func: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        tracer, tensors = self.tracer, tensors_of(args, kwargs)
        if func in _BACKWARD:
            with tracer.paused():
                return self._on_backward(run, tensors)
        if is_transforming():  # Under `torch.func` the call has wrappers, and only its operators have the tensors.
            self.states.retire()
            self.nodes.lose_count()
            with _AS_IS if self.watchful else tracer.running():
                return run()
        self._before_tracing(func, tensors, kwargs)
        before = [tracer.labels[tensor] for tensor in tensors]
        activity, self._is_tracing = tracer.begin_activity(), True
        try:
            with _AS_IS if self.watchful else tracer.running():
                result = run()
        finally:
            self._is_tracing = False
        if not tracer.is_tracing:
            return result
        try:
            relabelled = any(tracer.labels[t] is not known for t, known in zip(tensors, before, strict=True))
            # Other tensors may share the memory that has changed hands.
            self.states.retire(None if relabelled else map(id, tensors))
            results = flatten(result) if activity.operators else [result]
            for each in [*results, *tensors] if relabelled else results:
                if isinstance(each, Tensor) and each.requires_grad:
                    tracer.note(each)
            effect = None if key is None else effects.record(key, self.states, tracer, activity, tensors, results)
            if effect is not None:
                self._log += effect.nodes, next_node_number()
            elif next_node_number() != activity.first_node:
                self.nodes.add_traced(
                    None if activity.written else CallNodes.of(results, activity.first_node, 0, tracer.key)
                )
            self._made_without_gradients += () if is_grad_enabled() else map(id, results)
            tracer.look_for_hooks()
        except Exception as error:
            tracer.fail(error)
        return result

    def _before_tracing(self, func: Any, tensors: list[Tensor], kwargs: dict[str, Any]) -> None:
        self.traced += 1
        for tensor in tensors:
            self._publish(tensor)
        if func in _TO_NUMPY:
            self.states.retire()
            self.tracer.labels.numpy_writes.watch(tensors[0])
        elif func is torch.autograd.grad:  # It reads what the earlier calls saved.
            self.states.retire()
            self.nodes.stamp_under(tensors)
        elif func is Tensor.register_hook:
            self.tracer.hookable[id(tensors[0])] = tensors[0]
            self.hooked_weights |= not tensors[0].is_leaf and self.tracer.labels[tensors[0]].layout == FREE
        self.saw_inference |= func is F.multi_head_attention_forward and not kwargs.get("training", True)

    def before_operator(self) -> None:
        """The tracer is about to follow an operator. If no call encloses it, it may touch any tensor."""
        if not self._is_tracing:
            self.states.retire()
            self.nodes.lose_count()
            self.saw_loose_operator = True

    def stamp(self, nodes: Iterable[Any]) -> None:
        self.nodes.stamp(nodes)


def hide_guards() -> None:
    """Take this thread's guards off the stack of modes, until the matching `show_guards`."""
    guards = [mode for mode in torch_internals.function_modes() if isinstance(mode, CallGuard)]
    vars(_thread).setdefault("hidden", []).append([(guard, guard.leave_stack()) for guard in guards])


def show_guards() -> None:
    for guard, below in reversed(_thread.hidden.pop() if getattr(_thread, "hidden", None) else ()):
        guard.enter_stack(below)


def with_guards_shown(function: Callable[..., Any], *args: Any) -> Any:
    """Under `fullgraph=True`, Dynamo drops its callback around a graph without telling anyone."""
    if not getattr(_thread, "hidden", None):
        return function(*args)
    show_guards()
    try:
        return function(*args)
    finally:
        hide_guards()


def forget_hidden_guards() -> None:
    vars(_thread).pop("hidden", None)


def tensors_of(args: Any, kwargs: Any) -> list[Tensor]:
    """A call's tensors, in the order of its guard."""
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, slice):
            found += tensors_of((value.start, value.stop, value.step), None)
        elif isinstance(value, tuple | list) and (len(value) < 32 or isinstance(value[0], Tensor)):
            found += tensors_of(value, None)
    return found
