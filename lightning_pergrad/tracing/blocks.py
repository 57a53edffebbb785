"""Running a model's repeated blocks without the guard, which otherwise costs some Python for every torch call.

A block is *safe* once recordings have shown that its autograd graph tells all that matters to ownership. It then runs
as it would without us. Its masks are followed meanwhile (`masks.py`), and its graph is held against the recording
afterwards (`signatures.py`). If either differs, the step is named as not measured, and the guard is back.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import surround
from lightning_pergrad.base.reasons import Cause, Unmeasurable
from lightning_pergrad.tracing.guard import CallGuard
from lightning_pergrad.tracing.owners import in_turn
from lightning_pergrad.tracing.recording import BlockCall, Recorder, Recording
from lightning_pergrad.tracing.signatures import Edge, edges_of
from lightning_pergrad.tracing.states import state_of
from lightning_pergrad.tracing.storages import PLAIN_TYPES

#: A block runs without the guard after this many recordings that agree, and is left under it after this many in a
#: row that it could not use.
_AGREEING, _MOST_RECORDINGS = 2, 16
#: A block with fewer nodes costs less under the guard.
_FEWEST_NODES = 8
#: After this many steps that were lost to a change in a block, the model's blocks stay under the guard.
_MOST_CHANGES = 2
_IS_TRAINING, _IS_TRAINED = operator.attrgetter("training"), operator.attrgetter("requires_grad")


class Block(NamedTuple):
    name: str
    #: The block's module, and then all that are in it.
    modules: Sequence[nn.Module]
    parameters: Sequence[Tensor]


@dataclass
class _Kind:
    """The calls of a block with one kind of inputs."""

    recording: Recording
    #: The inputs' shapes in each recording that agreed.
    shapes: list[Hashable]

    def serves(self, shapes: Hashable) -> bool:
        """Other sizes are served only once a change of size has been seen to change nothing."""
        return len(self.shapes) >= _AGREEING and (shapes in self.shapes or len(set(self.shapes)) > 1)


@dataclass
class _Known:
    kinds: dict[Hashable, _Kind] = field(default_factory=dict)
    recordings_left: int = _MOST_RECORDINGS


class BlockHistory:
    """What is known of one model's blocks, by name. It holds no tensor."""

    def __init__(self) -> None:
        self.known: dict[str, _Known] = {}
        self.changes = 0

    @property
    def is_trusted(self) -> bool:
        return self.changes < _MOST_CHANGES


class _Unguarded(NamedTuple):
    """A call that ran without the guard."""

    numbers: range
    edges: Sequence[Edge | None]
    recording: Recording


class BlockRunner:
    """Decides for each call of a block in one batch whether it is recorded, or runs without the `guard`."""

    def __init__(self, guard: CallGuard, history: BlockHistory) -> None:
        self._guard, self._history = guard, history
        self.unguarded: list[_Unguarded] = []

    @contextlib.contextmanager
    def around(self, blocks: Sequence[Block], own: Sequence[Tensor]) -> Iterator[None]:
        """Of the model's `own` tensors, the guard is told of a block's parameters only when it follows that block."""
        known, calls, inside = self._history.known, {}, set[int]()
        for block in blocks:
            if (found := known.get(block.name) or known.setdefault(block.name, _Known())).recordings_left:
                calls[block.modules[0]] = partial(self._enter, block, found)
                inside.update(map(id, block.parameters))
        self._guard.states.declare([t for t in own if id(t) not in inside or type(t) is not nn.Parameter])
        try:
            with torch_internals.calls_redirected(calls):
                yield
        finally:
            self.unguarded.clear()

    def check(self, nodes: Sequence[Any]) -> None:
        """Raise unless those of `nodes` that were made without the guard are joined as in their recordings."""
        calls = {number: call for call in self.unguarded for number in call.numbers}
        for node in nodes if calls else ():
            number = torch_internals.node_number(node)
            if (call := calls.get(number)) is not None:
                signature = call.recording.signatures.get(number - call.numbers.start)
                if signature is None or signature[:2] != (node.name(), edges_of(node, call.numbers, call.edges)):
                    raise self.changed()

    def changed(self) -> Unmeasurable:
        """A block has done something else than was recorded."""
        self._history.changes += bool(self._history.known)
        self._history.known.clear()
        return Unmeasurable(Cause.CHANGED_BLOCK)

    def _enter(self, block: Block, known: _Known, *args: Any, **kwargs: Any) -> Any:
        run = partial(torch_internals.call_module, block.modules[0], *args, **kwargs)
        # A checkpoint calls the block again in the backward pass, and another mode may have expectations of its own.
        if torch_internals.count_function_modes() != 1 or torch_internals.function_modes()[0] is not self._guard:
            return run()
        if torch_internals.is_jit_tracing():
            return run()
        return surround(self._guard.tracer.fail, run, partial(self._follow, block, known, (args, kwargs)))

    def _follow(self, block: Block, known: _Known, arguments: Any, run: Callable[[], Any]) -> Any:
        guard, kind = self._guard, None
        torch_internals.pop_function_mode()
        try:
            inputs = _tensors_in(arguments)
            if (key := self._key(block, inputs)) is not None:
                shapes, kind = tuple([each.shape for each in inputs]), known.kinds.get(key)
                call = BlockCall(guard, inputs)
                if kind is not None and kind.serves(shapes):
                    known.recordings_left = _MOST_RECORDINGS
                    return self._run_unguarded(call, kind.recording, run)
            guard.states.declare(block.parameters)
        finally:
            torch_internals.push_function_mode(guard)
        if key is None or not known.recordings_left:
            return run()
        known.recordings_left -= 1
        with Recorder(call) as recorder:
            result = run()
        if recorder.saw_only_known_calls:
            with torch_internals.without_function_modes():
                _remember(known, key, shapes, recorder.finish(_tensors_in(result)))
        return result

    def _key(self, block: Block, inputs: list[Tensor]) -> Hashable:
        """What a call must have in common with a recorded one. `None` if its rows do not enter in the graph."""
        guard = self._guard
        if not guard.get_ready() or not PLAIN_TYPES.issuperset(map(type, inputs)):
            return None
        states = list(map(guard.state, inputs))
        rows = [state.owners for state in states if state.differentiable and not state.owners.free]
        if not rows or not all(each.has_tokens or in_turn(each) == guard.tracer.size for each in rows):
            return None
        casts = torch_internals.is_autocasting() and torch_internals.autocast_dtypes()
        switches = casts, *map(_IS_TRAINING, block.modules)
        return *[state.outline for state in states], switches, tuple(map(_IS_TRAINED, block.parameters))

    def _run_unguarded(self, call: BlockCall, recording: Recording, run: Callable[[], Any]) -> Any:
        with call.masks.listening() if call.masks.tensors else contextlib.nullcontext():
            result = run()
        outputs = _tensors_in(result)
        if call.outward(outputs) != recording.outward:
            raise self.changed()
        for output, old in zip(outputs, recording.states, strict=True):
            if old is not None:
                new = state_of(output, old.label)
                if new.geometry != old.geometry:
                    new = state_of(output, old.label_for(output))
                if new.owners is not old.owners:
                    raise self.changed()
                self._guard.states.set(output, new)
        numbers = range(call.first_node, call.first_node + recording.outward.nodes_made)
        self._guard.nodes.log += recording.nodes, numbers.stop
        self.unguarded.append(_Unguarded(numbers, call.edges, recording))
        return result


def _remember(known: _Known, key: Hashable, shapes: Hashable, recording: Recording | None) -> None:
    kind = known.kinds.get(key)
    if recording is None or len(recording.signatures) < _FEWEST_NODES:
        known.recordings_left = 0
    elif kind is not None and kind.recording.agrees_with(recording):
        kind.shapes.append(shapes)
    elif kind is not None and shapes in kind.shapes:  # It does different things with the same inputs.
        known.recordings_left = 0
    else:
        known.kinds = dict(itertools.islice(reversed(known.kinds.items()), _MOST_RECORDINGS))
        known.kinds[key] = _Kind(recording, [shapes])


def _tensors_in(value: Any) -> list[Tensor]:
    """Look in tuples, lists and dicts. A tensor that is passed in any other way shows in the graph, or is no mask."""
    found, waiting = [], [value]
    for each in waiting:
        if isinstance(each, torch.Tensor):
            found.append(each)
        elif isinstance(each, tuple | list):
            waiting += each
        elif isinstance(each, dict):
            waiting += each.values()
    return found
