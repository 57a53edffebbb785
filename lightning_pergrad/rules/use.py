"""What a rule is given, and the table of rules."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_pergrad.base import deepspeed_internals, torch_internals
from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.factors import Computed, Dense, Factor, Partitioned, Summed
from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.factors.factor import wide_dtype
from lightning_pergrad.rules.rows import partition, row_owners, sort_rows
from lightning_pergrad.tracing.owners import Owners

T = TypeVar("T")


class Decline(Exception):
    """Raised by a rule for a use that it does not handle, which then takes the exact fallback.

    ```python
    if use.index != 1:
        raise Decline("only the weight has a rule")
    ```
    """


def saved_value(node: Any, name: str) -> Any:
    """Something that a built-in node saved for backward."""
    if type(node).__name__ == deepspeed_internals.LINEAR:
        return node.saved_tensors[deepspeed_internals.SAVED_BY_LINEAR.index(name)]
    value = torch_internals.saved_attribute(node, name)
    if type(value) is tuple:
        return tuple(map(_signed, value))
    return _signed(value) if type(value) is int else value


def _signed(value: Any) -> Any:
    # PyTorch hands negative saved integers back as unsigned.
    return value - (1 << 64) if type(value) is int and value >= 1 << 63 else value


class Outputs:
    """The outputs of one node that got a gradient: those gradients and their owners, by the output's number.

    Args:
        read: Gives what the node saved, by name, if the node itself can no longer be asked.
    """

    __slots__ = ("_shared", "grads", "owners", "read")

    def __init__(self, grads: Sequence[Tensor | None], owners: Mapping[int, Owners], read: Any = None) -> None:
        self.grads, self.owners, self.read = grads, owners, read
        self._shared: dict[Any, Any] = {}

    def given(self) -> dict[int, Tensor]:
        return {output: grad for output in self.owners if (grad := self.grads[output]) is not None}

    def once(self, function: Callable[["Use"], T], use: "Use") -> T:
        """`function(use)`, worked out for the first of the node's parameters and kept for the others."""
        if function not in self._shared:
            self._shared[function] = function(use)
        return self._shared[function]  # type: ignore[no-any-return]


class Use:
    """One operation on a parameter, at the moment when its output gradient is known. See `register_rule`."""

    __slots__ = ("_shape", "grad_output", "index", "node", "outputs", "owners", "size")

    def __init__(self, node: Any, index: int, size: int, outputs: Outputs, output: int = 0, shape: Any = None) -> None:
        #: The autograd node. For a custom `autograd.Function`, this is its `ctx`.
        self.node = node
        #: Which of the operation's tensor inputs the parameter is.
        self.index = index
        #: The number of examples.
        self.size = size
        #: The gradient of the operation's first output.
        self.grad_output: Tensor = outputs.grads[output]  # type: ignore[assignment]
        self.outputs, self.owners = outputs, outputs.owners[output]
        self._shape: tuple[int, ...] | None = shape

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the parameter, as the operation received it."""
        if self._shape is None:
            self._shape = torch_internals.input_shape(self.node, self.index)
        return self._shape

    def saved(self, name: str) -> Any:
        """Something that a built-in operation saved for backward, by its name in PyTorch's derivative formula."""
        return saved_value(self.node, name) if self.outputs.read is None else self.outputs.read(name)

    def with_output(self, grad_output: Tensor, owners: Owners, size: int | None = None) -> "Use":
        """The same use, as if its output had been another."""
        outputs = Outputs((grad_output,), {0: owners}, self.outputs.read)
        return Use(self.node, self.index, size or self.size, outputs, shape=self._shape)

    def by_example(self, tensor: Tensor, rows: Sequence[int] | None = None) -> Tensor:
        """Rearrange `tensor` to `[B, T, ...]`, so that each example has its own `T` rows.

        Args:
            tensor: Its leading dimensions match the output's dimensions `rows`.
            rows: The output's dimensions that count rows. By default, all but the last.
        """
        if rows is None and self.owners.in_order == self.size and self.grad_output.ndim == tensor.ndim == 2:
            count, width = tensor.shape
            return tensor.view(self.size, count // self.size, width)
        dims = tuple(range(self.grad_output.ndim - 1) if rows is None else rows)
        if (owners := row_owners(self.owners, dims)) is None:
            raise Decline("one row of its output belongs to several examples")
        shape = tuple([self.grad_output.shape[dim] for dim in dims])
        return sort_rows(owners, shape, self.size).arrange(tensor, len(dims))

    def summed(self, terms: Tensor, shape: Sequence[int] | None = None, *, times: Sequence[Tensor] = ()) -> Factor:
        """The factor of an input of `shape` that was broadcast to the output, whose elements' gradients are `terms`.

        Args:
            terms: May already be summed, at size 1, along dimensions where the owner does not change.
            times: What the terms are still to be multiplied by: a tensor, or a norm's input, `rstd` and `mean`.
        """
        shape, sizes, size = self.shape if shape is None else shape, terms.shape, self.size
        if self.owners.in_order == size and len(sizes) == 2 and sizes[1:] == shape and sizes[0] > size and not times:
            return Summed((1,), terms.view(size, -1, sizes[1]))  # A linear layer's bias, which is worth a short way.
        target = [*[1] * (len(sizes) - len(shape)), *shape]
        if self.owners.in_order == size and target[0] == 1:
            parts = [terms, *[_with_rows(other, sizes) for other in times]]
            if sizes[0] != size:
                parts, target = [part.view(size, -1, *part.shape[1:]) for part in parts], [1, *target]
                sizes = parts[0].shape
            dims = tuple([dim for dim in range(1, len(sizes)) if target[dim] == 1 and sizes[dim] > 1])
            return Summed(dims, *parts)
        if times:
            terms = terms * (times[0] - times[2] if len(times) > 2 else times[0])
            terms = terms * times[1] if len(times) > 1 else terms
        rows = self.owners.dims
        within = [dim for dim, count in enumerate(target) if count == 1 and dim not in rows and sizes[dim] > 1]
        if within:
            terms = terms.sum(within, keepdim=True, dtype=wide_dtype(terms))
        if any(target[dim] > 1 for dim in rows):
            return masked(terms, self.owners, size, target)
        grouped = self.by_example(terms.movedim(rows, tuple(range(len(rows)))), rows)
        return Dense(grouped if grouped.shape[1] == 1 else grouped.sum(1, dtype=wide_dtype(grouped)))


def _with_rows(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast `tensor` to as many dimensions as `shape` has, and to its first size."""
    if tensor.ndim == len(shape) and tensor.shape[0] == shape[0]:
        return tensor
    return tensor.expand(shape[0], *[*[1] * (len(shape) - tensor.ndim), *tensor.shape][1:])


def masked(gradient: Tensor, owners: Owners, size: int, shape: Sequence[int] | None = None) -> Factor:
    """Each example takes the elements of `gradient` that it owns, summed down to `shape`."""
    ids = on_device(owners.expanded(gradient.shape), gradient.device)
    target = gradient.shape if shape is None else shape

    def compute(examples: slice) -> Tensor:
        own = (torch.where(ids == example, gradient, 0) for example in range(size)[examples])
        return torch.stack([part.sum_to_size(target) for part in own])

    return Computed(compute, size, math.prod(target), (gradient,))


def padded_apart(use: Use, rule: Callable[[Use], Factor]) -> Factor:
    """Apply `rule`, once for each set of examples of like length if their lengths differ widely."""
    if use.owners.in_order == use.size:
        return rule(use)
    sets = partition(use.owners, hint(use.grad_output.numel()), hint(use.size))
    if sets is None:
        return rule(use)
    parts = [rule(use.with_output(use.grad_output, owners, len(own))) for own, owners in zip(*sets, strict=True)]
    return Partitioned(parts, sets[0], use.size)


Rule = Callable[[Use], Factor | Tensor]
R = TypeVar("R", bound=Rule)
RULES: dict[str | type, Rule] = {}
#: The rules that read `Use.outputs`. Any other is called only if the first output alone has a gradient.
READ_ALL_OUTPUTS: set[Rule] = set()
POOLING: set[Rule] = set()


@dataclass(frozen=True)
class Needs:
    """What a rule reads of its node. Uses of such a rule can wait, and be joined along their rows."""

    #: For each input that may be a parameter, the saved tensors that have the output's rows.
    rows: Mapping[int, tuple[str, ...]]
    #: The saved tensors that serve all rows. When uses are joined, each comes with an entry for each row.
    shared: tuple[str, ...] = ()
    #: The saved values that are no tensors.
    settings: tuple[str, ...] = ()
    #: Whether the parameters are broadcast against the output, and the rows may be along any dimension.
    broadcasts: bool = False

    def __call__(self, rule: R) -> R:
        NEEDS[rule] = self
        return rule


NEEDS: dict[Any, Needs] = {}


def reads_all_outputs(rule: R) -> R:
    READ_ALL_OUTPUTS.add(rule)
    return rule


def pools_examples(rule: R) -> R:
    """Mark the rule of a fused loss, which is called although the node's output belongs to no one example."""
    POOLING.add(rule)
    return rule


def register_rule(*operations: str | type[torch.autograd.Function]) -> Callable[[R], R]:
    """Register a function that turns a `Use` into each example's share of the gradient.

    The function returns a tensor `[B, *use.shape]`, or a compact factor such as `Outer`.

    ```python
    @register_rule(Scale)  # A custom function for `x * weight`.
    def scale(use):
        return use.summed(use.grad_output * use.node.saved_tensors[0])
    ```

    Args:
        operations: Custom `autograd.Function` classes, or names of autograd nodes such as `"AddmmBackward0"`.
    """
    for operation in operations or [None]:
        if not (
            isinstance(operation, str)
            or (isinstance(operation, type) and issubclass(operation, torch.autograd.Function))
        ):
            raise TypeError(f"register_rule takes autograd.Function classes or node names, not {operation!r}.")

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register
