"""What every factor can do, with slow but bounded defaults."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from lightning_pergrad.base.torch_internals import hint, version
from lightning_pergrad.factors import costs
from lightning_pergrad.factors.costs import Method
from lightning_pergrad.factors.devices import has_kernel, is_for_compiler, is_trusted, rates, with_triton

T = TypeVar("T")
#: Terms whose squares are this many times their sum's would cost a squared norm from Gram matrices its fourth digit.
_CANCELLING = 1000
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


def is_short(length: int, device: torch.device) -> bool:
    """Whether torch's own norm is exact enough over `length` elements. A GPU sums in a tree."""
    return length <= 4 * _RUN or device.type != "cpu"


def row_norms(rows: Tensor) -> Tensor:
    """Norms along the last dimension."""
    if is_for_compiler() or not is_short(rows.shape[-1], rows.device):
        return row_sq_norms(rows).sqrt_()
    return torch.linalg.vector_norm(rows, dim=-1, dtype=wide_dtype(rows))  # type: ignore[no-any-return]


def row_sq_norms(rows: Tensor) -> Tensor:
    """Squared norms along the last dimension."""
    if is_for_compiler():
        return widen(rows).square().sum(-1)
    width = rows.shape[-1]
    if is_short(width, rows.device):
        return torch.linalg.vector_norm(rows, dim=-1, dtype=wide_dtype(rows)).square_()  # type: ignore[no-any-return]
    whole = width - width % _RUN
    runs = row_sq_norms(rows[..., :whole].unflatten(-1, (-1, _RUN))).sum(-1)
    return runs if whole == width else runs + row_sq_norms(rows[..., whole:])


def sq_lengths(condensed: Tensor) -> Tensor:
    """The squared norms of the gradients that `Factor.condensed` stands for."""
    return condensed.square() if condensed.ndim == 1 else row_sq_norms(condensed)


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
    if is_for_compiler():  # It plans the memory itself, and would unroll a loop over chunks.
        return [slice(None)]
    return slices(count, rates(device).chunk // (cost or 1))


def slices(count: int, length: int) -> list[slice]:
    """Split `count` items into runs of `length`, or of one if that is zero."""
    length = length or 1
    if length >= count:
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

    def condensed(self) -> Tensor | None:
        """A small, new tensor whose rows have the gradients' norms, if one is at hand. Many are reduced at once."""
        return None

    def careful_sq_norms(self) -> Tensor | None:
        """The same by a method that survives terms that cancel, or `None` if `sq_norms` is one."""
        return None

    def sq_terms(self, alone: bool) -> Tensor:
        """The sum of the squares of the terms that may cancel in the gradients, which bounds their rounding error."""
        return torch.zeros((), device=self.device) if alone else self.sq_norms().sum()

    def cross(self, other: "Factor") -> Tensor | None:
        """Each gradient's dot product with the same example's in `other`, if this form has a short way to it."""
        return None

    def dots(self, vector: Tensor) -> Tensor:
        """Each gradient's dot product with a flat `vector`, `[size]`."""
        blocks = map(self.dense, self.chunks())
        return join([block @ vector.to(block.dtype) for block in blocks])

    def total(self) -> Tensor:
        """The sum of the gradients, `[numel]`."""
        return add_up(self.dense(examples).sum(0) for examples in self.chunks())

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

    #: The condensed gradients, once `fuse` has formed them.
    known: Tensor | None = None
    #: Once Gram matrices have given the norms on a CPU or for a compiler: what those would be if no terms cancelled.
    diagonal: Tensor | None = None
    #: Whether it joins several uses, which are the likeliest to cancel.
    is_joined = False

    @abstractmethod
    def sizes(self) -> costs.Product:
        """What the methods' costs depend on."""

    @abstractmethod
    def kernel_arguments(self) -> tuple[Any, ...] | None:
        """What our Triton kernels take for this factor, or `None` if they do not handle it."""

    @abstractmethod
    def by_gram(self, bands: int) -> Tensor:
        """The squared norms, without forming the gradients."""

    def choice(self, by_kernel: bool = False, may_fuse: bool = False) -> costs.Choice:
        """The quickest method. A compiled graph has no loop over bands."""
        return costs.choose(self.sizes(), by_kernel, may_fuse, not is_for_compiler())

    def formed(self, summed: torch.dtype | None = None) -> tuple[Tensor, ...]:
        """Form and condense a chunk of gradients at a time. With a dtype, also give their sum, rounded to it once."""
        norms, total = [], None
        for examples in self.chunks():
            block = self.dense(examples)
            norms.append(row_norms(block))
            if summed:
                part = block.sum(0) if hint(block.shape[0]) > 1 else block[0]
                total = part if total is None else total.add_(part)
        if total is None:
            return (join(norms),)
        return join(norms), total if total.dtype == summed else total.to(summed)

    def condensed(self) -> Tensor | None:
        return self.known

    def sq_norms(self) -> Tensor:
        if self.known is not None:
            return sq_lengths(self.known)
        choice = self.choice()
        if choice.method is Method.GRAM and not self._may_cancel_unseen():
            norms = self.by_gram(choice.bands)
            if self.diagonal is None or is_for_compiler() or not (self.diagonal > _CANCELLING * norms).any():
                return norms
        return sq_lengths(self.formed()[0])

    def is_doubled(self) -> bool:
        """Whether Gram matrices are taken in double precision, which survives terms that cancel."""
        return False

    def _may_cancel_unseen(self) -> bool:
        """Only a CPU can look at the norms without a wait. Half precision has spoilt such terms already."""
        is_unseen = self.is_joined and self.device.type != "cpu" and self.tensors()[0].dtype == torch.float32
        return is_unseen and not self.is_doubled()

    def careful_sq_norms(self) -> Tensor | None:
        by_gram = self.known is None and self.choice().method is Method.GRAM
        return sq_lengths(self.formed()[0]) if by_gram or self.kernel_arguments() else None

    def fuse(self) -> Tensor | None:
        """If it is the quickest method, form the gradients once: remember their norms and return their sum."""
        arguments, dtype = self.kernel_arguments(), self.tensors()[0].dtype
        by_kernel = arguments is not None and has_kernel("condense_and_sum", *arguments)
        if self.choice(by_kernel, may_fuse=True).method is not Method.FUSED:
            return None
        found = with_triton("condense_and_sum", *arguments) if arguments and by_kernel else self.formed(dtype)
        if found is None:  # Either the kernel has failed at these shapes, or Triton has turned out to be missing.
            return self.fuse() if is_trusted(*self.tensors()) else None
        self.known, total = found
        return total


class Held(Generic[T]):
    """A `value` that waits while other code runs, which could write to the `tensors` behind it."""

    __slots__ = ("tensors", "value", "versions")

    def __init__(self, value: T, tensors: Sequence[Tensor]) -> None:
        self.value, self.tensors = value, tensors
        self.versions = list(map(version, tensors))

    @property
    def is_intact(self) -> bool:
        return self.versions == list(map(version, self.tensors))
