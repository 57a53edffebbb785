"""A dispatch mode that labels every tensor of the forward pass with its owners."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containment import contain, surround
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.base.torch_internals import TorchDispatchMode, base_of, grad_hooks, node_number
from lightning_pergrad.tracing import attention
from lightning_pergrad.tracing.addends import NOTED, Addends, Note, note_of
from lightning_pergrad.tracing.calls import BoundCall, Call, Label, Operand, is_view, label, operator_name, tags
from lightning_pergrad.tracing.counts import Count
from lightning_pergrad.tracing.inference import UNWRITTEN, infer, infer_apart, infer_bound, maybe_overwritten
from lightning_pergrad.tracing.layout import FREE, POOLED, read, write
from lightning_pergrad.tracing.owners import Owners, forget, in_order, pool
from lightning_pergrad.tracing.records import NodeRecord, Value, makes
from lightning_pergrad.tracing.routing import ROUTES
from lightning_pergrad.tracing.sites import Sites
from lightning_pergrad.tracing.storages import StorageLabels, has_storage, locate
from lightning_pergrad.tracing.tokens import Tokens, holds_for_any_documents

_LITERALS = (int, str, type(None), torch.dtype)
_aten = torch.ops.aten
#: The operators that apply a layer, and the position of the data, which the weight follows.
_LAYERS = {_aten.addmm.default: 1, _aten.mm.default: 0, _aten.linear.default: 0, _aten.convolution.default: 0}
_COUNTING = frozenset({"sum", "nll_loss_forward", "nll_loss2d_forward"})
_FUSED_INFERENCE = frozenset({"_native_multi_head_attention", "_transformer_encoder_layer_fwd"})
#: The names of the operators that are declared to keep examples apart.
APART: set[str] = set()


@dataclass
class Activity:
    """What the operators of one torch function have done."""

    #: The number of the first node that they could make.
    first_node: int = 0
    operators: int = 0
    #: Whether their arguments' shapes and labels alone settled all of it.
    repeatable: bool = True
    #: Whether one took a view of examples, and whether one routed their rows.
    viewed: bool = False
    routed: bool = False
    #: How many brought together two tensors that need gradients.
    joins: int = 0
    #: By `base_id`, the tensors that operators other than views have read, and those that they have written.
    read: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    #: The counts that they took, each with its number in the step.
    counts: list[tuple[int, Count]] = field(default_factory=list)
    #: One for each of their sums and fused losses.
    notes: list[Note] = field(default_factory=list)


class Replayer(Protocol):
    """Knows what happened in calls that the tracer did not see."""

    def before_operator(self) -> None: ...

    def stamp(self, nodes: Iterable[Any]) -> None: ...


class Tracer(TorchDispatchMode):
    """Follows `size` examples from their anchors through every operator, without touching any value.

    Args:
        anchors_foreign: With bare tensors and no batch, all outside data that has `size` entries along this dimension
            is the batch.
    """

    supports_higher_order_operators = True
    #: Otherwise fake tensors are a compiler's, which is at work in the middle of a batch.
    follows_fakes = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The compiler skips our files, and the wrapper would double the cost of each call.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Compiled graphs stay compiled, and tell the tracer what they have done.

    def __init__(self, size: int, anchors_foreign: int | None = None) -> None:
        super().__init__()
        forget(only_if_large=True)
        self.size, self.anchors_foreign, self.labels = size, anchors_foreign, StorageLabels()
        #: Under this, a node's `metadata` has its `NodeRecord`.
        self.key = object()
        #: The first error of our own. Tracing stops there, and training does not.
        self.error: Exception | None = None
        #: For each leaf, the places where it was read with gradients off, as inside a reentrant checkpoint.
        self.hidden_reads: dict[int, set[int]] = {}
        #: Whether a view was written to in a way whose node hides what it saved, or whose code it runs.
        self.hidden_writes = False
        #: How many calls have brought together two tensors that need gradients.
        self.joins = 0
        #: Whether any call ran under `saved_tensors_hooks`.
        self.packs = False
        #: Whether torch's fused kernels for inference ran, which a function mode would switch off.
        self.saw_fused_inference = False
        self.activity = Activity()
        #: The `GraphClient` that says what compiled graphs are to measure, if any.
        self.client: Any = None
        #: For packed rows, whose each token is.
        self.tokens: Tokens | None = None
        self._paused = False
        #: The totals over the batch's data, which reasons of `Cause.TOKEN_MEAN` refer to by number.
        self.counts: list[Count] = []
        self.addends = Addends()
        self.sites: Sites | None = None
        self.listener: Callable[[str, list[Tensor], list[Any]], None] | None = None
        self._replayer: Replayer | None = None
        self._unowned_reads: dict[int, list[Call]] = {}
        self._input_hooks: dict[int, Any] = {}
        #: The tensors that may have got a gradient hook, and for those that have, its table and their owners.
        self.hookable: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.hook_tables: dict[int, tuple[dict[int, Any], Owners]] = {}
        self._next_hook = RemovableHandle.next_id

    def start(self) -> None:
        """Put the tracer on this thread's stack of modes, unless it is there."""
        self._paused = False
        if self not in torch_internals.dispatch_modes():
            torch_internals.push_dispatch_mode(self)

    def pause(self) -> None:
        """Let operators through, on every thread."""
        self._paused = True

    def unpause(self) -> None:
        self._paused = False

    def stop(self) -> None:
        """Take the tracer off this thread's stack."""
        pop = functools.partial(torch_internals.pop_dispatch_mode, None)
        torch_internals.remove_mode(self, torch_internals.dispatch_modes(), pop, torch_internals.push_dispatch_mode)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within this block our own arithmetic goes straight to the kernels."""
        was_on = self in torch_internals.dispatch_modes()
        self.stop()
        try:
            yield
        finally:
            if was_on:
                torch_internals.push_dispatch_mode(self)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The tracer is on within this block."""
        torch_internals.push_dispatch_mode(self)
        try:
            yield
        finally:
            self.stop()

    @property
    def is_tracing(self) -> bool:
        return not self._paused and self.error is None

    def close(self) -> None:
        """Stop permanently, and remove the hooks."""
        self.stop()
        self._replayer = self.client = None
        while self._input_hooks:
            self._input_hooks.popitem()[1].remove()

    def fail(self, error: Exception) -> None:
        self.error = self.error or error

    def look_for_hooks(self) -> None:
        """Every hook takes a number from one counter, which so tells whether to look."""
        if self._next_hook != RemovableHandle.next_id:
            self._next_hook = RemovableHandle.next_id
            for tensor in self.hookable.values():
                if (table := grad_hooks(tensor)) and not tensor.is_leaf and self.labels.owners(tensor).complete:
                    self.hook_tables.setdefault(id(table), (table, self.examples_of(tensor)))

    def begin_activity(self) -> Activity:
        """Start afresh on noting what operators do."""
        self.activity = Activity(torch_internals.next_node_number())
        return self.activity

    def add_count(self, count: Count) -> None:
        self.counts.append(count)

    def tell_first(self, replayer: Replayer | None) -> None:
        self._replayer = replayer

    def declare(self, tensors: Iterable[Tensor]) -> None:
        """Say that these tensors are the model's own."""
        own = label()
        for tensor in tensors:
            self.labels[tensor] = own

    def anchor(self, tensor: Tensor, dim: int, rows: Owners | None = None, sampled: bool = True) -> None:
        """Say that `tensor` has the examples along `dim`: one after the other, or as `rows` has them."""
        if self.tokens is not None and rows is not None:
            rows = self.tokens.of_rows(rows, tensor.shape[dim:])
        self.labels.anchor(tensor, dim, rows or in_order(self.size), sampled)

    def examples_of(self, tensor: Tensor) -> Owners:
        """The tensor's owners, with examples in place of any token ids."""
        owners = self.labels.owners(tensor)
        return owners if self.tokens is None else self.tokens.resolve(owners, tensor.shape)

    def rows_of(self, tensor: Tensor, dim: int) -> list[int] | None:
        """The example that owns each slice of `tensor` along `dim`, if each has exactly one."""
        ids = self.examples_of(tensor).expanded(tensor.shape)
        if dim >= tensor.ndim or (ids := pool(ids, set(range(ids.ndim)) - {dim})).min() < 0:
            return None
        return [int(owner) for owner in np.broadcast_to(ids.ravel(), tensor.shape[dim])]

    def note(self, tensor: Tensor) -> bool:
        """A tensor that needs a gradient is being read. Record its owners on its node, and return if that was new."""
        if (node := _node_of(tensor)) is None:
            self._note_leaf(tensor)
            return False
        if self._replayer is not None and self.key not in node.metadata:
            self._replayer.stamp([node])
        record = node.metadata.get(self.key)
        known, noted = self.labels[tensor], record and record.value(tensor.output_nr)
        value = Value(read(known.layout, locate(tensor)[0]), known.lost, known.foreign, known.sampled)
        if noted is not None:
            if noted.owners.complete and value.owners.complete and noted.owners is not value.owners:
                self.labels[tensor] = known.with_coupling(Reason(Cause.MIXED, "a write that autograd does not see"))
            return False
        if record is None:
            # An operator that works in place may first copy its input, which makes one more node.
            number, reads = node_number(node), self._unowned_reads
            calls = [*reads.get(number, ()), *(call for call in reads.get(number + 1, ()) if _writes(call.operator))]
            record = NodeRecord((), next((call for call in calls if makes(call.operator, node.name())), None))
        node.metadata[self.key] = record._replace(values=(*record.values, (tensor.output_nr, value)))
        if (base := base_of(tensor)) is not None and base.grad_fn is not None:
            self.note(base)  # A write through a view gives the base a new node, which no operator may read.
        return True

    def _note_leaf(self, leaf: Tensor) -> None:
        if not torch.is_grad_enabled():
            self.hidden_reads.setdefault(id(leaf), set()).add(torch_internals.next_node_number())
        elif (known := self.labels[leaf]).layout != FREE and id(leaf) not in self._input_hooks:
            hook = functools.partial(contain, self.fail, self._label_input_gradient, self.labels.owners(leaf), known)
            self._input_hooks[id(leaf)] = leaf.register_hook(hook)

    def _label_input_gradient(self, owners: Owners, source: Label, gradient: Tensor | None) -> None:
        """A derivative with respect to an example is that example's, even where it is the same for all of them."""
        if gradient is not None and gradient.requires_grad and has_storage(gradient):
            geometry, nbytes = locate(gradient)
            if self.labels[gradient].layout == FREE and geometry.fills(nbytes):
                layout = write(FREE, nbytes, geometry, owners)
                self.labels[gradient] = label(layout, source.coupled, sampled=source.sampled)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An operator that no torch function encloses arrives with the function modes still on.
        with torch_internals.without_function_modes():
            run = functools.partial(func, *args, **(kwargs or {}))
            return surround(self.fail, run, functools.partial(self._follow, func, args, kwargs or {}))

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if not self.is_tracing or _is_idle(func) or (torch_internals.is_faking() and not self.follows_fakes):
            return run()
        if torch_internals.is_jit_tracing():  # See `CallGuard`.
            return run()
        if torch.is_inference_mode_enabled() and (parts := torch_internals.decomposition(func)) is not None:
            # With autograd off these arrive whole, and their parts are the operators that are known here.
            with self:
                return parts(*args, **kwargs)
        tensors: list[Tensor] = []
        if self._replayer is not None:
            self._replayer.before_operator()
        self.look_for_hooks()
        self.packs |= torch_internals.saved_tensor_hooks(False) is not None
        if (position := _LAYERS.get(func)) is not None:
            self._anchor_latent(args[position], args[position + 1])
        described = self._describe(args, tensors)
        named = tuple(zip(kwargs, self._describe(kwargs.values(), tensors), strict=True))
        result = run()
        results = [result] if isinstance(result, Tensor) else flatten(result)
        outputs = tuple([locate(item) if isinstance(item, Tensor) else None for item in results])
        self._record(Call(func, described, named, outputs), tensors, results)
        if self._replayer is None:  # A guard hears of hooks and of NumPy by their calls.
            self.hookable.update({id(each): each for each in results if isinstance(each, Tensor)})
            if func is _aten.detach.default and not tensors[0].requires_grad and has_storage(tensors[0]):
                self.labels.numpy_writes.watch(tensors[0])
        if self.listener is not None:
            self.listener(operator_name(func), tensors, results)
        return result

    def _anchor_latent(self, data: Tensor, weight: Tensor) -> None:
        """Noise with a row for each example, to which a layer is applied, is a generator's batch."""
        known = self.labels[data]
        if known.noise and known.foreign and known.layout == FREE and data.grad_fn is None:
            base, own = base_of(data), self.labels[weight]
            rows = data if len(data) == self.size or base is None else base
            self.activity.repeatable = False
            if rows.shape[:1] == (self.size,) and own.layout == FREE and not own.foreign:
                self.anchor(rows, 0, sampled=False)

    def _describe(self, values: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
        described: list[Any] = []
        for value in values:
            if isinstance(value, Tensor):
                described.append(self._operand(value, len(tensors)))
                tensors.append(value)
            elif isinstance(value, _LITERALS):
                described.append(value)
            elif isinstance(value, torch.SymInt):
                described.append(torch_internals.hint(value))
            elif isinstance(value, list | tuple):
                described.append(self._describe(value, tensors))
            else:
                described.append(...)  # Floats and devices never decide ownership, and would defeat the memo.
        return tuple(described)

    def _operand(self, tensor: Tensor, position: int) -> Operand:
        if tensor.requires_grad:
            self.recall(tensor)
        known, dim = self.labels[tensor], self.anchors_foreign
        is_data = dim is not None and known.foreign and known.layout == FREE and tensor.grad_fn is None
        if is_data and dim is not None and tensor.shape[dim : dim + 1] == (self.size,):
            self.anchor(tensor, dim)
            known = self.labels[tensor]
        if tensor.requires_grad:
            self.note(tensor)
            known = self.labels[tensor]
        return Operand(position, known, *locate(tensor), tensor.requires_grad)

    def recall(self, tensor: Tensor) -> None:
        """Label a tensor from inside a replayed call or block, whose owners only its node has."""
        if tensor in self.labels or (node := _node_of(tensor)) is None or not node.metadata.get(self.key):
            return
        if (value := node.metadata[self.key].value(tensor.output_nr)) is not None:
            geometry, nbytes = locate(tensor)
            layout = write(FREE, nbytes, geometry, value.owners)
            self.labels[tensor] = label(layout, lost=value.lost, foreign=value.foreign, sampled=value.sampled)

    def _record(self, call: Call, tensors: list[Tensor], results: list[Any]) -> None:
        operator, name = call.operator, operator_name(call.operator)
        needing = [tensor for tensor in tensors if tensor.requires_grad] if torch.is_grad_enabled() else []
        self.joins += len(needing) > 1
        self.activity.operators += 1
        self.activity.joins += len(needing) > 1
        if not all(self.labels.owners(tensor).complete for tensor in needing):
            self._unowned_reads.setdefault(torch_internals.next_node_number() - 1, []).append(call)
        if is_view(operator):
            self.activity.repeatable &= torch.Tag.inplace_view not in tags(operator)
            self.activity.viewed |= name != "detach" and not self.labels.owners(tensors[0]).free
            for view in results:
                if isinstance(view, Tensor):
                    self.labels.share(tensors[0], view)
            return
        self.activity.read.update(map(base_id, tensors))
        self.activity.routed |= name in ROUTES
        self.saw_fused_inference |= name in _FUSED_INFERENCE
        if name in APART and name not in ROUTES:
            written = [arg.tensor for arg in BoundCall(call, tensors).written]
            read_only = [tensor for tensor in tensors if not any(tensor is other for other in written)]
            self.label_apart(read_only, [each for each in (*results, *written) if isinstance(each, Tensor)], name)
            self.activity.repeatable &= not written
            return
        if name in UNWRITTEN and results[0].dtype is torch.int64:
            # Lengths and orders are written straight into these, as `pad_packed_sequence` does. They hold no rows.
            self.labels[results[0]] = label(foreign=True)
            return
        if needs_documents := self.tokens is not None and self._needs_documents(self.tokens, call, tensors):
            call, self.activity.repeatable = self.tokens.resolve_call(call), False
        if (labels := None if needs_documents else infer(call)) is None or _depends_on_values(operator, tensors):
            self.activity.repeatable = False
            labels = labels or infer_bound(call, BoundCall(call, tensors, results))
        for output, known in zip(results, labels, strict=False):
            if known is not None:
                known = self._by_token(known, output) if needs_documents else known
                self.labels[output] = known if torch.is_grad_enabled() else maybe_overwritten(known, name)
        if self.sites is not None and labels and labels[0] is not None and labels[0].coupled:
            inherited = frozenset[Reason]().union(*(arg.operand.label.coupled for arg in BoundCall(call).inputs))
            self.sites.note(labels[0].coupled - inherited, name, bool(needing))
        if name in NOTED:
            self.activity.notes.append(note := note_of(BoundCall(call, tensors)) if needing else None)
            self.addends.keep(note, tensors)
        if name in _COUNTING and (count := Count.of(BoundCall(call, tensors))) is not None:
            self.count(count, *results)
        if _writes(operator):
            self._record_writes(
                BoundCall(call, tensors), any(r.alias_info for r in torch_internals.schema(operator).returns)
            )

    def _needs_documents(self, tokens: Tokens, call: Call, tensors: list[Tensor]) -> bool:
        inputs = [(self.labels[tensor], self.labels.owners(tensor)) for tensor in tensors]
        if not any(known.layout.table.has_tokens for known, _ in inputs):
            return False
        is_attention = attention.is_fused(operator_name(call.operator))
        if is_attention and not (tokens.is_attended_in_order(call) and any(map(tokens.add_mask, tensors[3:]))):
            return True
        return not holds_for_any_documents(inputs, functools.partial(infer, call))

    def _by_token(self, known: Label, tensor: Tensor) -> Label:
        return known if self.tokens is None else self.tokens.by_token(known, *locate(tensor))

    def label_apart(self, inputs: list[Tensor], outputs: list[Tensor], name: str) -> None:
        """`outputs` were computed from `inputs` by code that is declared to keep examples apart."""
        sources = [(self.labels[tensor], self.examples_of(tensor)) for tensor in inputs]
        kept = set(map(base_id, inputs))
        self.activity.repeatable &= self.tokens is None
        for output in outputs:
            if base_id(output) not in kept:
                known = infer_apart(sources, self.labels[output], *locate(output), name)
                self.labels[output] = self._by_token(known, output)

    def count(self, count: Count, *totals: Tensor) -> None:
        """Whatever depends on `totals` is coupled if the count's parts are unequal, which is checked on demand."""
        for total in totals:
            self.labels[total] = self.labels[total].with_coupling(Reason(Cause.TOKEN_MEAN, str(len(self.counts))))
        self.activity.counts.append((len(self.counts), count))
        self.add_count(count)

    def _record_writes(self, call: BoundCall, returns_alias: bool) -> None:
        for tensor in (arg.tensor for arg in call.written if arg.tensor is not None):
            self.activity.written.add(base_id(tensor))
            if torch_internals.is_view(tensor) and (
                tensor.requires_grad or any(arg.operand.differentiable for arg in call.inputs)
            ):
                self.activity.repeatable = False
                self.hidden_writes |= tensor.requires_grad and _hides_its_backward(call.name)
            if not returns_alias and not all(arg.owners.free for arg in call.inputs):
                self.labels[tensor] = label(POOLED, lost=f"the operator {call.name} wrote to them")


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Within this block compiled code runs as it was written, so that its layers' hooks are called."""
    stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance


def flatten(result: Any) -> list[Any]:
    """The leaves of nested lists and tuples."""
    return [leaf for item in result for leaf in flatten(item)] if isinstance(result, list | tuple) else [result]


def base_id(tensor: Tensor) -> int:
    """The same number for a tensor and for all of its views."""
    return id(tensor.untyped_storage() if has_storage(tensor) else tensor)


def _node_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view whose base changed while gradients were off has no node to give.
        return None


def _hides_its_backward(name: str) -> bool:
    saves = name not in ("copy", "add", "sub", "fill", "zero")
    return not torch.is_grad_enabled() or (saves and torch_internals.saved_tensor_hooks(False) is not None)


def _depends_on_values(operator: Any, tensors: list[Tensor]) -> bool:
    """Whether the operator hands a value to Python, or gives an output whose shape depends on one."""
    if operator is _aten.index.Tensor:
        return any(index.element_size() == 1 for index in tensors[1:])
    return not tags(operator).isdisjoint((torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output))


@functools.cache
def _is_idle(operator: Any) -> bool:
    """Whether it leaves every value alone, as a fake tensor's questions about its own shape do."""
    return operator_name(operator).startswith(("record_stream", "prim::", "sym_", "is_contiguous", "is_strides_like"))


@functools.cache
def _writes(operator: Any) -> bool:
    return bool(getattr(torch_internals.schema(operator), "is_mutable", False))
