"""A dispatch mode that labels every tensor of the forward pass with its owners."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_pergrad.ownership.calls import BoundCall, Call, Label, Operand, host_values, label, operator_name
from lightning_pergrad.ownership.inference import SHARED_NOISE, infer, infer_bound, is_view
from lightning_pergrad.ownership.layout import FREE, POOLED, Geometry, read, striped, write
from lightning_pergrad.ownership.owners import Owners, forget, memoized, pool

_PLAIN = (Tensor, torch.nn.Parameter)
_LITERALS = (int, str, type(None), torch.dtype)
_MEAN = 1
_aten = torch.ops.aten
_DETACH, _T = _aten.detach.default, _aten.t.default
#: The operators that apply a layer, and the position of the data, which the weight follows.
_LAYERS = {_aten.addmm.default: 1, _aten.mm.default: 0, _aten.linear.default: 0, _aten.convolution.default: 0}
# Routing by value makes new tables on every step. The memos are emptied after this many entries of them.
_ROUTED_LIMIT = 1 << 20
TOKEN_MEAN = "the loss is a mean over targets, and examples have unequal numbers or weights of them"
#: Whether this torch's saved tensors tell how they were packed. If not, the tracer notes each node's hook.
SHOWS_SAVED = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
hooks_in_force: dict[int, Any] = {}


@dataclass
class Value:
    """One output of an autograd node, as it was when the forward pass read it."""

    label: Label
    owners: Owners
    #: For a value with unowned elements: the calls that read it, by the sequence number of their node.
    readers: list[tuple[int, Call, int]] = field(default_factory=list)


class _Memory:
    """A storage's label, and those of tensors that are labelled apart from it."""

    __slots__ = ("label", "windows")

    def __init__(self, known: Label) -> None:
        self.label = known
        self.windows: WeakIdKeyDictionary | None = None


class Tracer(TorchDispatchMode):
    """Follows `size` examples from their anchors through every operator, without touching any value."""

    supports_higher_order_operators = True
    _routed = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Compilation is off while tracing, and the wrapper would double the cost of each call.

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.paused = False
        #: The first error of our own. Tracing stops there, and training does not.
        self.error: Exception | None = None
        #: How often each leaf was read with gradients off, as inside a reentrant checkpoint.
        self.hidden_reads: dict[int, int] = {}
        #: Whether a view was written to in a way whose node hides what it saved, or whose code it runs.
        self.hidden_writes = False
        #: With bare tensors and no batch, all outside data with `size` entries along this dimension is the batch.
        self.anchors_foreign: int | None = None
        #: Once set to `False`: whether two tensors that need gradients have met since.
        self.joined: bool | None = None
        self._slopes: dict[int, Any] = {}
        #: Whether noise that was taken for a generator's batch turned out to serve all examples alike.
        self.shared_noise = False
        self._drew_noise = self._has_windows = False
        self._hooked: list[int] = []
        self._key = object()
        self._memories: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()
        self._opaque = WeakIdKeyDictionary()
        self._token_means: list[Callable[[], bool]] = []

    def start(self) -> None:
        """Put the tracer on this thread's stack of modes, unless it is there."""
        if self not in _get_current_dispatch_mode_stack():
            _push_mode(self)

    def stop(self) -> None:
        """Take it off the stack, wherever it is in it."""
        if self in (modes := _get_current_dispatch_mode_stack()):
            above = [_pop_mode() for _ in modes[modes.index(self) :]]
            for mode in reversed(above[:-1]):
                _push_mode(mode)

    def close(self) -> None:
        """Stop for good."""
        self.stop()
        for number in self._hooked:
            hooks_in_force.pop(number, None)
        while self._slopes:
            self._slopes.popitem()[1].remove()

    def declare(self, tensors: Iterable[Tensor]) -> None:
        """Say that these tensors are the model's own."""
        for tensor in tensors:
            self._memory(tensor).label = label()

    def anchor(self, tensor: Tensor, dim: int, sampled: bool = True) -> None:
        """Say that `tensor` has the examples along `dim`."""
        geometry, nbytes = _locate(tensor)
        if not _has_storage(tensor) or (layout := striped(geometry, dim, self.size)) is None:
            return
        memory = self._memory(tensor)
        known = label(layout, memory.label.coupled, noise=not sampled, sampled=sampled)
        if geometry.fills(nbytes):
            memory.label = known
        else:
            # A slice of a dataset: the rest of the storage is not this batch, and slices may overlap.
            memory = self._memories[tensor.untyped_storage()]
            memory.windows = memory.windows if memory.windows is not None else WeakIdKeyDictionary()
            memory.windows[tensor], self._has_windows = _Memory(known), True

    def label_of(self, tensor: Tensor) -> Label:
        """What is known about the memory of `tensor`."""
        return self._memory(tensor).label

    def rows_of(self, tensor: Tensor, dim: int) -> list[int] | None:
        """The example that owns each slice of `tensor` along `dim`, if each has exactly one."""
        ids = read(self.label_of(tensor).layout, _locate(tensor)[0]).ids
        if dim >= tensor.ndim or (ids := pool(ids, set(range(ids.ndim)) - {dim})).min() < 0:
            return None
        return [int(owner) for owner in np.broadcast_to(ids.ravel(), tensor.shape[dim])]

    def bind(self, tensor: Tensor) -> None:
        """Record the owners of a tensor on the node that made it."""
        self._operand(tensor, [], [])

    def value(self, node: Node, output: int) -> Value | None:
        """What the forward pass saw of one output of `node`."""
        found: Value | None = node.metadata.get((self._key, output))  # type: ignore[attr-defined]
        return found

    def confirmed(self, reasons: Iterable[str], wait: bool) -> list[str]:
        """Drop the reasons for coupling that this batch's values rule out, which takes a wait for the device."""
        checks = self._token_means if wait else []
        return sorted(why for why in reasons if why != TOKEN_MEAN or any(check() for check in checks))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or self.error is not None or ((func is _DETACH or func is _T) and self._is_idle(func, args[0])):
            return func(*args, **kwargs)
        tensors: list[Tensor] = []
        unowned: list[tuple[Value, int]] = []
        try:
            if not SHOWS_SAVED:
                self._hooked += _note_hooks()
            if self._drew_noise and (position := _LAYERS.get(func)) is not None:
                self._anchor_latent(args[position], args[position + 1])
            described = self._describe(args, tensors, unowned)
            named = tuple(zip(kwargs, self._describe(kwargs.values(), tensors, unowned), strict=True))
        except Exception as error:
            self.error = error
        result = func(*args, **kwargs)
        if self.error is None:
            try:
                self._record(func, described, named, tensors, unowned, result)
            except Exception as error:
                self.error = error
        return result

    def _is_idle(self, func: Any, tensor: Tensor) -> bool:
        """The two commonest views tell nothing: the label is the storage's, and no node needs its owners noted."""
        if type(tensor) is torch.nn.Parameter:
            self._memory(tensor)  # Were its view seen first, the storage would pass for outside data.
            return torch.is_grad_enabled() and not self._has_windows
        return func is _DETACH and not self._has_windows and _has_storage(tensor)

    def _anchor_latent(self, data: Tensor, weight: Tensor) -> None:
        """Noise with a row for each example, to which a layer is applied, is a generator's batch."""
        known = self._memory(data).label
        if known.noise and known.foreign and known.layout == FREE and data.grad_fn is None:
            rows = data if len(data) == self.size or data._base is None else data._base
            own = self._memory(weight).label
            if rows.shape[:1] == (self.size,) and own.layout == FREE and not own.foreign:
                self.anchor(rows, 0, sampled=False)

    def _describe(self, values: Iterable[Any], tensors: list[Tensor], unowned: list[tuple[Value, int]]) -> Any:
        described: list[Any] = []
        for value in values:
            if isinstance(value, Tensor):
                described.append(self._operand(value, tensors, unowned))
            elif isinstance(value, _LITERALS):
                described.append(value)
            elif isinstance(value, list | tuple):
                described.append(self._describe(value, tensors, unowned))
            else:
                described.append(...)  # Floats and devices never decide ownership, and would defeat the memo.
        return tuple(described)

    def _operand(self, tensor: Tensor, tensors: list[Tensor], unowned: list[tuple[Value, int]]) -> Operand:
        known, (geometry, nbytes) = self._memory(tensor).label, _locate(tensor)
        if self.anchors_foreign is not None and known.foreign and known.layout == FREE:
            known = self._anchor_foreign(tensor, self.anchors_foreign)
        operand = Operand(len(tensors), known, geometry, nbytes, tensor.requires_grad)
        tensors.append(tensor)
        if not operand.differentiable:
            return operand
        if (node := _node_of(tensor)) is None:
            if not torch.is_grad_enabled():
                self.hidden_reads[id(tensor)] = self.hidden_reads.get(id(tensor), 0) + 1
            elif known.layout != FREE and id(tensor) not in self._slopes:
                self._slopes[id(tensor)] = tensor.register_hook(
                    functools.partial(self._own_slope, read(known.layout, geometry), known)
                )
            return operand
        key, values = (self._key, tensor.output_nr), node.metadata
        if (value := values.get(key)) is None:
            value = values[key] = Value(known, read(known.layout, geometry))
            if (base := tensor._base) is not None and base.grad_fn is not None:
                self.bind(base)  # A write through a view gives the base a new node, which no operator may read.
        if not value.owners.complete:
            unowned.append((value, operand.position))
        return operand

    def _own_slope(self, owners: Owners, source: Label, slope: Tensor | None) -> None:
        """A derivative with respect to an example is that example's, even where it is the same for all of them."""
        if slope is not None and slope.requires_grad and _has_storage(slope):
            memory, (geometry, nbytes) = self._memory(slope), _locate(slope)
            if memory.label.layout == FREE and geometry.fills(nbytes):
                memory.label = label(write(FREE, nbytes, geometry, owners), source.coupled, sampled=source.sampled)

    def _anchor_foreign(self, tensor: Tensor, dim: int) -> Label:
        if tensor.shape[dim : dim + 1] == (self.size,) and tensor.grad_fn is None:
            self.anchor(tensor, dim)
        return self._memory(tensor).label

    def _record(
        self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], unowned: list[tuple[Value, int]], result: Any
    ) -> None:
        results = [result] if isinstance(result, Tensor) else _flatten(result)
        if self.joined is False and torch.is_grad_enabled():
            self.joined = sum(tensor.requires_grad for tensor in tensors) > 1
        viewing, is_class_loss, writes_unreturned = _traits(func)
        if viewing:
            self._share_label(tensors, results)
            if not unowned:
                return
        call = Call(func, args, kwargs, tuple([_locate(r) if isinstance(r, Tensor) else None for r in results]))
        if unowned and torch.is_grad_enabled():
            number = torch._C._autograd._get_sequence_nr() - 1
            for value, position in unowned:
                value.readers.append((number, call, position))
        if viewing:
            return
        if tensors and result is tensors[0] and result.requires_grad and result._is_view():
            self.hidden_writes |= _hides_its_backward(func)
        if (labels := infer(call)) is None:
            labels = infer_bound(call, BoundCall(call, tensors, results))
            self._count_routed(labels)
        if is_class_loss and labels[0] is not None:
            labels = self._doubt_token_mean(call, tensors, labels[0]), *labels[1:]
        for output, known in zip(results, labels, strict=False):
            if known is not None:
                self._assign(output, known)
                self._drew_noise |= known.noise
                self.shared_noise |= SHARED_NOISE in known.coupled
        if writes_unreturned:
            self._lose_written(BoundCall(call, tensors), results)

    def _memory(self, tensor: Tensor, default: Label | None = None) -> _Memory:
        key, table = (tensor.untyped_storage(), self._memories) if _has_storage(tensor) else (tensor, self._opaque)
        memory: _Memory | None = table.get(key)
        if memory is None:
            memory = table[key] = _Memory(default or label(foreign=not isinstance(tensor, torch.nn.Parameter)))
        elif memory.windows is not None:
            return memory.windows.get(tensor, memory)  # type: ignore[no-any-return]
        return memory

    def _assign(self, tensor: Tensor, known: Label) -> None:
        if not _has_storage(tensor) and known.layout != FREE:
            known = label(POOLED, known.coupled, "it passed through a sparse, nested or subclassed tensor")
        self._memory(tensor, known).label = known

    def _share_label(self, tensors: list[Tensor], views: list[Any]) -> None:
        source = tensors[0]
        memory = self._memory(source)
        for view in views:
            if not isinstance(view, Tensor):
                continue
            if (
                not (_has_storage(source) and _has_storage(view))
                or view.untyped_storage() is not source.untyped_storage()
            ):
                known = memory.label
                self._assign(view, known if known.layout == FREE else label(POOLED, lost="its memory was exchanged"))
            elif (windows := self._memories[source.untyped_storage()].windows) is not None and source in windows:
                windows[view] = memory

    def _lose_written(self, call: BoundCall, results: list[Any]) -> None:
        if not all(arg.owners.free for arg in call.inputs):
            for arg in call.written:
                if arg.tensor is not None and not any(arg.tensor is result for result in results):
                    self._assign(arg.tensor, label(POOLED, lost=f"the operator {call.name} wrote to it"))

    def _doubt_token_mean(self, call: Call, tensors: list[Tensor], loss: Label) -> Label:
        """A mean over unequal numbers of targets couples examples. Whether they are unequal is checked on demand."""
        scores, _, _, reduction, ignored = call.args
        if reduction != _MEAN or len(scores.geometry.shape) < 2 or scores.label.layout == FREE:
            return loss
        (targets, *weights), size = tensors[1:], self.size

        def unequal() -> bool:
            ids = np.broadcast_to(read(scores.label.layout, scores.geometry).ids.max(1), targets.shape).ravel()
            classes = np.broadcast_to(host_values(targets), targets.shape).ravel()
            counted = (classes != ignored) & (ids >= 0)
            mass = weights[0].double().numpy(force=True)[classes[counted]] if weights else None
            return bool(np.ptp(np.bincount(ids[counted], mass, size)) > 1e-9)

        self._token_means.append(unequal)
        return label(loss.layout, loss.coupled | {TOKEN_MEAN}, loss.lost, sampled=loss.sampled)

    @classmethod
    def _count_routed(cls, labels: tuple[Label | None, ...]) -> None:
        cls._routed += sum(known.layout.table.ids.size for known in labels if known is not None)
        if cls._routed > _ROUTED_LIMIT:
            cls._routed = 0
            forget()


def _note_hooks() -> list[int]:
    """A custom function's node is made before its operators run, and a built-in one's just before this call."""
    if (hooks := torch._C._autograd._top_saved_tensors_default_hooks(False)) is None:
        return []
    hooks_in_force.setdefault(number := torch._C._autograd._get_sequence_nr() - 1, hooks[0])
    return [number]


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Compiled code hides its operators. If nothing was ever compiled, the compiler's slow import is spared."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def _has_storage(tensor: Tensor) -> bool:
    plain = type(tensor) in _PLAIN or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and tensor.layout is torch.strided and not tensor.is_nested


def _locate(tensor: Tensor) -> tuple[Geometry, int]:
    if _has_storage(tensor):
        return Geometry.of(tensor), tensor.untyped_storage().nbytes()
    geometry = Geometry.contiguous((1,) * tensor.ndim if tensor.is_nested else tuple(tensor.shape))
    return geometry, geometry.end


def _node_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view whose base changed while gradients were off has no node to give.
        return None


def _hides_its_backward(operator: Any) -> bool:
    if not torch.is_grad_enabled():
        return True
    saves = operator_name(operator) not in ("copy", "add", "sub", "fill", "zero")
    return saves and torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _flatten(result: Any) -> list[Any]:
    return [leaf for item in result for leaf in _flatten(item)] if isinstance(result, list | tuple) else [result]


@memoized
def _traits(operator: Any) -> tuple[bool, bool, bool]:
    """Whether it is a view, a mean over targets may come of it, and it writes to tensors that it does not return."""
    schema = getattr(operator, "_schema", None)
    writes = schema is not None and schema.is_mutable and not any(result.alias_info for result in schema.returns)
    return is_view(operator), operator_name(operator) in ("nll_loss_forward", "nll_loss2d_forward"), writes
