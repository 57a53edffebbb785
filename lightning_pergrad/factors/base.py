"""What every factor can do, with slow but bounded defaults."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

# Elements that a kernel may hold in temporaries: cache-sized on a CPU, enough to fill a GPU.
_CPU_CHUNK = 1 << 20
_ACCELERATOR_CHUNK = 1 << 25
# Writing an element of a gradient and reading it back takes about as long as this many multiply-adds.
_CPU_TRIP, _ACCELERATOR_TRIP = 128, 1024
# A float32 norm loses digits over millions of terms, so long vectors are summed in runs.
_RUN = 1 << 12
# MKL spreads a dot product over enough accumulators for longer ones.
_DOT = 1 << 20 if torch.backends.mkl.is_available() else _RUN
_WIDE = (torch.float32, torch.float64)


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which sums over `tensor` are accumulated."""
    return tensor.dtype if tensor.dtype in _WIDE else torch.promote_types(tensor.dtype, torch.float32)


def widen(tensor: Tensor) -> Tensor:
    """`tensor` in at least single precision."""
    return tensor if tensor.dtype in _WIDE else tensor.to(wide_dtype(tensor))


def row_norms(rows: Tensor) -> Tensor:
    """Norms along the last dimension."""
    if rows.shape[-1] > 4 * _RUN:
        return row_sq_norms(rows).sqrt_()
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1, dtype=wide_dtype(rows))
    return norms


def row_sq_norms(rows: Tensor) -> Tensor:
    """Squared norms along the last dimension."""
    if (width := rows.shape[-1]) <= 4 * _RUN:
        return row_norms(rows).square_()
    whole = width - width % _RUN
    runs = row_sq_norms(rows[..., :whole].unflatten(-1, (-1, _RUN))).sum(-1)
    return runs if whole == width else runs + row_sq_norms(rows[..., whole:])


def squared_norm(tensor: Tensor) -> Tensor:
    """The squared norm of a whole tensor, dense or sparse."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    flat = tensor.reshape(-1)
    return torch.dot(flat, flat) if flat.dtype in _WIDE and len(flat) <= _DOT else row_sq_norms(flat)


def spans(count: int, cost: int, device: torch.device) -> Iterator[slice]:
    """Split `count` items of `cost` elements each into chunks that fit the temporary budget."""
    budget = _CPU_CHUNK if device.type == "cpu" else _ACCELERATOR_CHUNK
    length = max(1, budget // max(1, cost))
    return (slice(start, min(start + length, count)) for start in range(0, count, length))


def join(pieces: list[Tensor]) -> Tensor:
    """Concatenate per-chunk results."""
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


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

    def chunks(self) -> Iterator[slice]:
        """Ranges of examples whose dense gradients fit the temporary budget."""
        return spans(self.size, self.numel, self.device)

    def sq_norms(self) -> Tensor:
        """Each gradient's squared norm, `[size]`."""
        return join([row_sq_norms(self.dense(examples)) for examples in self.chunks()])

    def dots(self, vector: Tensor) -> Tensor:
        """Each gradient's dot product with a flat `vector`, `[size]`."""
        blocks = map(self.dense, self.chunks())
        return join([block @ vector.to(block.dtype) for block in blocks])

    def total(self) -> Tensor:
        """The sum of the gradients, `[numel]`."""
        sums = (self.dense(examples).sum(0) for examples in self.chunks())
        return sum(sums, next(sums))

    def gram(self) -> Tensor:
        """The dot products of all pairs of gradients, `[size, size]`."""
        return torch.stack([self.dots(row) for examples in self.chunks() for row in self.dense(examples)])


class Fusable(Factor):
    """A factor whose norms may be cheapest by forming the gradients, which gives their sum for free."""

    _sq_norms: Tensor | None = None

    @abstractmethod
    def costs(self) -> tuple[int, int]:
        """Multiply-adds for one example: to get its norm without forming its gradient, and to form it."""

    def forms_gradients(self, fused: bool = False) -> bool:
        """Whether that is the cheapest way to their norms. If it is `fused`, only the trip through memory is extra."""
        implicit, forming = self.costs()
        trip = self.numel * (_CPU_TRIP if self.device.type == "cpu" else _ACCELERATOR_TRIP)
        return implicit >= (min(forming, trip) if fused else forming)

    @abstractmethod
    def implicit_sq_norms(self) -> Tensor:
        """The squared norms, without forming the gradients."""

    def sq_norms(self) -> Tensor:
        if self._sq_norms is None:
            self._sq_norms = self.formed(summed=False)[0] if self.forms_gradients() else self.implicit_sq_norms()
        return self._sq_norms

    def fuse(self) -> Tensor:
        """Form the gradients once: remember their norms and return their sum."""
        self._sq_norms, total = self.formed(summed=True)
        return total

    def formed(self, summed: bool) -> tuple[Tensor, ...]:
        """The squared norms, from a chunk of gradients at a time, and after them the sum if it is to be `summed`."""
        norms: list[Tensor] = []
        totals: list[Tensor] = []
        for examples in self.chunks():
            block = self.dense(examples)
            norms.append(row_sq_norms(block))
            if summed:
                part = block[0] if len(block) == 1 else block.sum(0)
                totals = [totals[0].add_(part) if totals else part]
        return join(norms), *totals
