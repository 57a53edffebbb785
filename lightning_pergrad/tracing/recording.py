"""Watching one guarded call of a block, to learn whether it could run without the guard."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import contain
from lightning_pergrad.base.torch_internals import next_node_number, node_number
from lightning_pergrad.tracing.call_nodes import CallNodes, Made
from lightning_pergrad.tracing.guard import IDLE, CallGuard, tensors_of
from lightning_pergrad.tracing.masks import Masks
from lightning_pergrad.tracing.signatures import NodeSignature, sign_nodes
from lightning_pergrad.tracing.states import State
from lightning_pergrad.tracing.tracer import flatten


class Outward(NamedTuple):
    """What can be seen of a block's call without looking at its graph."""

    nodes_made: int
    hooks_added: int
    #: For each tensor that it returns: the place and the output of its node, an input's position, or `None`.
    outputs: tuple[Hashable, ...]
    mask_uses: tuple[Hashable, ...]
    #: How often each input was written to.
    writes: tuple[int, ...]


class Recording(NamedTuple):
    outward: Outward
    signatures: dict[int, NodeSignature]
    #: The states of the outputs that need a gradient.
    states: tuple[State | None, ...]
    nodes: CallNodes

    def agrees_with(self, other: "Recording") -> bool:
        return self[:2] == other[:2] and self._owners() == other._owners()

    def _owners(self) -> Hashable:
        values = [made.record and made.record.values for _, made in self.nodes.outputs]
        return tuple(values), tuple([state and state.outline for state in self.states])


class BlockCall:
    """One call of a block, from just before it runs."""

    def __init__(self, guard: CallGuard, inputs: Sequence[Tensor]) -> None:
        self.guard, self.inputs, self.first_node = guard, inputs, next_node_number()
        self.edges: list[Any] = [each.grad_fn and (each.grad_fn, each.output_nr) for each in inputs]
        self.masks, self._first_hook = Masks(guard, inputs), RemovableHandle.next_id
        self._versions = list(map(torch_internals.version, inputs))

    def outward(self, outputs: Sequence[Tensor]) -> Outward:
        positions = {id(tensor): position for position, tensor in enumerate(self.inputs)}
        places = [
            positions.get(id(each), each.grad_fn and (node_number(each.grad_fn) - self.first_node, each.output_nr))
            for each in outputs
        ]
        writes = [torch_internals.version(each) - old for each, old in zip(self.inputs, self._versions, strict=True)]
        made = next_node_number() - self.first_node, RemovableHandle.next_id - self._first_hook
        return Outward(*made, tuple(places), tuple(self.masks.uses), tuple(writes))


class Recorder(TorchFunctionMode):
    """Lies above the guard, and looks for anything that matters to ownership but leaves no trace in the graph."""

    def __init__(self, call: BlockCall) -> None:
        super().__init__()
        self._call, self._guard = call, call.guard
        self._retirements = call.guard.states.retirements
        self._nodes: list[Any] = []
        self._is_safe = True

    @property
    def saw_only_known_calls(self) -> bool:
        """Tracing a call, and declared code, take tensors' states from the guard."""
        return self._guard.states.retirements == self._retirements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in IDLE or not (self._is_safe and self.saw_only_known_calls):
            return func(*args, **(kwargs or {}))
        inputs: list[Tensor] = []
        contain(self._guard.tracer.fail, self._before, func, args, kwargs, inputs)
        result = func(*args, **(kwargs or {}))
        contain(self._guard.tracer.fail, self._after, inputs, result)
        return result

    def _before(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> None:
        with torch_internals.without_function_modes():
            inputs += tensors_of(args, kwargs)
            if not any(tensor.requires_grad for tensor in inputs):
                return
            masks, mask = self._call.masks, self._guard.note_mask(func, args, kwargs)
            if any(id(tensor) in masks.tensors for tensor in inputs):
                masks.note_use(func, inputs)
            owned = [tensor for tensor in inputs if not self._guard.state(tensor).owners.free]
            data = [tensor for tensor in owned if not tensor.requires_grad]
            # The graph must have the rows, and whatever else has examples must be a mask that will be heard of.
            self._is_safe &= not data or len(data) < len(owned)
            self._is_safe &= all(id(each) in masks.tensors for each in (*data, mask) if each is not None)

    def _after(self, inputs: list[Tensor], result: Any) -> None:
        with torch_internals.without_function_modes():
            results, masks = [each for each in flatten(result) if isinstance(each, Tensor)], self._call.masks
            self._nodes += [each.grad_fn for each in results if each.grad_fn is not None]
            if any(tensor.requires_grad for tensor in inputs):
                detached = (each for each in results if not each.requires_grad)
                self._is_safe &= not any(self._guard.state(each).owners.complete for each in detached)
            elif any(id(tensor) in masks.tensors for tensor in inputs):
                masks.add(results)

    def finish(self, outputs: Sequence[Tensor]) -> Recording | None:
        """`None` if the block is not safe without the guard."""
        call, guard = self._call, self._guard
        outward, numbers = call.outward(outputs), range(call.first_node, next_node_number())
        states = [guard.state(each) for each in outputs]
        unexplained = (state for state, place in zip(states, outward.outputs, strict=True) if place is None)
        if not self._is_safe or any(outward.writes) or not all(state.owners.free for state in unexplained):
            return None
        nodes = self._nodes_within(numbers)
        guard.stamp(nodes)
        records = {node: node.metadata.get(guard.tracer.key) for node in nodes}
        if None in records.values() or not (signatures := sign_nodes(records, numbers, call.edges, guard.tracer)):
            return None
        made = []
        for node, record in records.items():
            signature = signatures[node_number(node) - numbers.start]
            record = record._replace(arguments=signature.arguments)
            made.append((numbers.stop - node_number(node), Made(signature.name, record, ())))
        kept = [state if type(place) is tuple else None for state, place in zip(states, outward.outputs, strict=True)]
        return Recording(outward, signatures, tuple(kept), CallNodes(tuple(made), joins=1))

    def _nodes_within(self, numbers: range) -> list[Any]:
        """The nodes that the block has made, whether they lead to its outputs or not, in order."""
        found, waiting = set[Any](), list(self._nodes)
        for node in waiting:
            if node is not None and node not in found and node_number(node) in numbers:
                found.add(node)
                waiting += [source for source, _ in node.next_functions]
        return sorted(found, key=node_number)
