"""What every factor can do, with slow but bounded defaults."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.factors.devices import costs, is_for_compiler

T = TypeVar("T")
# A float32 norm on a CPU loses digits over millions of terms, so long vectors are summed in runs.
_RUN = 1 << 12
# MKL spreads a dot product over enough accumulators for longer ones.
_DOT = 1 << 20 if torch.backends.mkl.is_available() else _RUN
_WIDE = (torch.float32, torch.float64)


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which sums over `tensor` are accumulated."""
    return tensor.dtype if tensor.dtype in _WIDE else torch.float32


def widen(tensor: Tensor) -> Tensor:
    """`tensor` in at least single precision."""
    return tensor if tensor.dtype in _WIDE else tensor.float()


def is_short(length: int, tensor: Tensor) -> bool:
    """Whether torch's own norm is exact enough over `length` elements of `tensor`. A GPU sums in a tree."""
    return not tensor.is_cpu or length <= 4 * _RUN


def row_norms(rows: Tensor) -> Tensor:
    """Norms along the last dimension."""
    if is_for_compiler() or not is_short(rows.shape[-1], rows):
        return row_sq_norms(rows).sqrt_()
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1, dtype=wide_dtype(rows))
    return norms


def row_sq_norms(rows: Tensor) -> Tensor:
    """Squared norms along the last dimension."""
    if is_for_compiler():
        return widen(rows).square().sum(-1)
    if is_short(width := rows.shape[-1], rows):
        return row_norms(rows).square_()
    whole = width - width % _RUN
    runs = row_sq_norms(rows[..., :whole].unflatten(-1, (-1, _RUN))).sum(-1)
    return runs if whole == width else runs + row_sq_norms(rows[..., whole:])


def squared_norm(tensor: Tensor) -> Tensor:
    """The squared norm of a whole tensor, dense or sparse."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    flat = tensor.reshape(-1)
    return torch.dot(flat, flat) if flat.dtype in _WIDE and flat.shape[0] <= _DOT else row_sq_norms(flat)


def spans(count: int, cost: int, device: torch.device) -> list[slice]:
    """Split `count` items of `cost` elements each into chunks that fit the temporary budget."""
    length = max(1, costs(device).chunk // max(1, hint(cost)))
    if length >= hint(count):
        return [slice(None)]
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]


def cut(tensor: Tensor, rows: slice) -> Tensor:
    """`tensor[rows]`, which is free if they are all."""
    return tensor if rows.stop is None else tensor[rows]


def join(pieces: Sequence[Tensor]) -> Tensor:
    """Concatenate per-chunk results."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))


def add_up(tensors: Iterable[Tensor]) -> Tensor:
    remaining = iter(tensors)
    return sum(remaining, next(remaining))


class Factor(ABC):
    """The gradients of one tensor, one for each of `size` examples.

    A gradient is a flat vector of `numel` elements, so reshaping the tensor leaves its factor unchanged.
    """

    size: int
    numel: int
    device: torch.device
    #: False if the factor calls autograd nodes, and so expires once they have run.
    lasting: bool = True

    @abstractmethod
    def dense(self, examples: slice) -> Tensor:
        """The gradients of some examples, `[n, numel]`, in at least single precision."""

    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """The tensors that the factor holds."""

    def chunks(self) -> list[slice]:
        """Ranges of examples whose dense gradients fit the temporary budget."""
        return spans(self.size, self.numel, self.device)

    def sq_norms(self) -> Tensor:
        """Each gradient's squared norm, `[size]`."""
        return join([row_sq_norms(self.dense(examples)) for examples in self.chunks()])

    def careful_sq_norms(self) -> Tensor | None:
        """The same by a method that survives terms that cancel, or `None` if `sq_norms` is one."""
        return None

    def sq_terms(self, alone: bool) -> Tensor:
        """The sum of the squares of the terms that may cancel in the gradients, which bounds their rounding error."""
        return torch.zeros((), device=self.device) if alone else self.sq_norms().sum()

    def dots(self, vector: Tensor) -> Tensor:
        """Each gradient's dot product with a flat `vector`, `[size]`."""
        blocks = map(self.dense, self.chunks())
        return join([block @ vector.to(block.dtype) for block in blocks])

    def total(self) -> Tensor:
        """The sum of the gradients, `[numel]`."""
        return add_up(self.dense(examples).sum(0) for examples in self.chunks())

    def total_like(self, gradient: Tensor) -> Tensor:
        """That sum in the shape of `gradient`, and sparse if that is and the factor allows."""
        return self.total().view(gradient.shape)

    def gram(self) -> Tensor:
        """The dot products of all pairs of gradients, `[size, size]`."""
        return torch.stack([self.dots(row) for examples in self.chunks() for row in self.dense(examples)])

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each element's mean and unbiased variance over the examples, in two passes over chunks of them."""
        mean = self.total() / self.size
        deviations = add_up((self.dense(examples) - mean).square_().sum(0) for examples in self.chunks())
        return mean, deviations / (self.size - 1)


class Fusable(Factor):
    """Has two ways to its norms: through Gram matrices, or by forming the gradients, which gives their sum too."""

    #: The squared norms, once they are known.
    known: Tensor | None = None

    @abstractmethod
    def costs(self) -> tuple[int, int]:
        """Multiply-adds for one example: to get its norm without forming its gradient, and to form it."""

    @abstractmethod
    def implicit_sq_norms(self) -> Tensor:
        """The squared norms, without forming the gradients."""

    @abstractmethod
    def formed(self, summed: bool) -> tuple[Tensor, ...]:
        """The squared norms, from a chunk of gradients at a time, and after them the sum if it is to be `summed`."""

    def forms_gradients(self, fused: bool = False) -> bool:
        """Whether that is the cheapest way to their norms. If it is `fused`, only the trip through memory is extra."""
        implicit, forming = map(hint, self.costs())
        return implicit >= (min(forming, hint(self.numel) * costs(self.device).trip) if fused else forming)

    def sq_norms(self) -> Tensor:
        if self.known is not None:
            return self.known
        return self.formed(summed=False)[0] if self.forms_gradients() else self.implicit_sq_norms()

    def careful_sq_norms(self) -> Tensor | None:
        return None if self.known is not None or self.forms_gradients() else self.formed(summed=False)[0]

    def fuse(self) -> Tensor:
        """Form the gradients once: remember their norms and return their sum."""
        self.known, total = self.formed(summed=True)
        return total


class Held(Generic[T]):
    """A `value` that waits while other code runs, which could write to the `tensors` behind it."""

    __slots__ = ("tensors", "value", "versions")

    def __init__(self, value: T, tensors: Sequence[Tensor]) -> None:
        self.value, self.tensors = value, tensors
        self.versions = [tensor._version for tensor in tensors]

    @property
    def is_intact(self) -> bool:
        return self.versions == [tensor._version for tensor in self.tensors]
