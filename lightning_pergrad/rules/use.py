"""What a rule is given, and the table of rules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_pergrad.factors import Computed, Dense, Factor
from lightning_pergrad.factors.base import wide_dtype
from lightning_pergrad.ownership.owners import Owners, in_order
from lightning_pergrad.rules.rows import on_device, row_owners, sort_rows


class Decline(Exception):
    """Raised by a rule for a use that it does not handle, which then takes the exact fallback."""


def saved_value(node: Any, name: str) -> Any:
    """Something that a built-in node saved for backward."""
    value = getattr(node, f"_saved_{name}")
    return tuple(map(_signed, value)) if isinstance(value, tuple) else _signed(value)


def _signed(value: Any) -> Any:
    # PyTorch hands negative saved integers back as unsigned.
    return value - (1 << 64) if isinstance(value, int) and value >= 1 << 63 else value


@dataclass(frozen=True)
class Use:
    """One operation on a parameter, at the moment when its output gradient is known."""

    #: The autograd node. For a custom `autograd.Function`, this is its `ctx`.
    node: Any
    #: Which of the operation's tensor inputs the parameter is.
    index: int
    #: The shape of that input.
    shape: tuple[int, ...]
    #: The gradient of the operation's first output.
    grad_output: Tensor
    #: The number of examples.
    size: int
    owners: Owners

    def saved(self, name: str) -> Any:
        """Something that a built-in operation saved for backward, by its name in PyTorch's derivative formula."""
        return saved_value(self.node, name)

    def by_example(self, tensor: Tensor, rows: Sequence[int] | None = None) -> Tensor:
        """Rearrange `tensor` to `[B, T, ...]`, so that each example has its own `T` rows.

        Args:
            tensor: Its leading dimensions match the output's dimensions `rows`.
            rows: The output's dimensions that count rows. By default, all but the last.
        """
        dims = tuple(range(self.grad_output.ndim - 1) if rows is None else rows)
        if (owners := row_owners(self.owners, dims)) is None:
            raise Decline("one row of its output belongs to several examples")
        shape = tuple([self.grad_output.shape[dim] for dim in dims])
        return sort_rows(owners, shape, self.size).arrange(tensor, len(dims))

    def summed(self, terms: Tensor, shape: Sequence[int] | None = None) -> Factor:
        """The factor of an input of `shape` that was broadcast to the output, whose elements' gradients are `terms`.

        `terms` may already be summed, at size 1, along dimensions where the owner does not change.
        """
        shape = self.shape if shape is None else shape
        target = [*[1] * (terms.ndim - len(shape)), *shape]
        rows = [dim for dim, size in enumerate(self.owners.ids.shape) if size > 1]
        within = [dim for dim, size in enumerate(target) if size == 1 and dim not in rows and terms.shape[dim] > 1]
        if within:
            terms = terms.sum(within, keepdim=True, dtype=wide_dtype(terms))
        if any(target[dim] > 1 for dim in rows):
            return masked(terms, self.owners, self.size, target)
        if self.owners == in_order(self.size, terms.ndim):
            return Dense(terms)
        grouped = self.by_example(terms.movedim(rows, tuple(range(len(rows)))), rows)
        return Dense(grouped if grouped.shape[1] == 1 else grouped.sum(1, dtype=wide_dtype(grouped)))


def masked(gradient: Tensor, owners: Owners, size: int, shape: Sequence[int] | None = None) -> Factor:
    """Each example takes the elements of `gradient` that it owns, summed down to `shape`."""
    ids, target = on_device(owners.ids, gradient.device), gradient.shape if shape is None else shape

    def compute(examples: slice) -> Tensor:
        own = (torch.where(ids == example, gradient, 0) for example in range(size)[examples])
        return torch.stack([part.sum_to_size(target) for part in own])

    return Computed(compute, size, math.prod(target), (gradient,))


Rule = Callable[[Use], Factor | Tensor]
R = TypeVar("R", bound=Rule)
RULES: dict[str | type, Rule] = {}


def register_rule(*operations: str | type[torch.autograd.Function]) -> Callable[[R], R]:
    """Register a function that turns a `Use` into each example's share of the gradient.

    The function returns a tensor `[B, *use.shape]`, or a compact factor such as `Outer`.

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
