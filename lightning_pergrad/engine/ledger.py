"""Each parameter's results over the backward passes of one step."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_pergrad.engine.held import Failure, Held
from lightning_pergrad.engine.options import Options, in_bytes
from lightning_pergrad.engine.parameters import Parameters
from lightning_pergrad.engine.saved import Unmeasurable
from lightning_pergrad.factors import Dense, Factor, combine, squared_norm
from lightning_pergrad.factors.base import join
from lightning_pergrad.stats.moments import elementwise_moments

# Without notice of a second backward pass, factors are kept for one only up to this size.
_SPARE_BYTES = 8 << 20
_SMALL = 1 << 16
WRONG_SUM = "its shares do not sum to its gradient: a hook or an unseen use changed it"
AGAIN = (
    "a second backward pass reached it after the factors of the first were freed; "
    "pass several_backwards=True to keep them"
)
_UNWATCHED = "its gradient came from a backward pass or an operation that was not followed"
_NO_BATCH = "the loss could not be traced to the batch; run the forward pass inside the block, on the batch given"


@dataclass
class Entry:
    """The reductions of one parameter's shares, in the units of its `.grad`."""

    shape: torch.Size
    sq_norms: Tensor
    #: The coarsest precision on the way.
    dtype: torch.dtype
    #: The nodes that took the fallback.
    slow: frozenset[str]
    #: The squared norm of the shares' sum.
    sq_total: Tensor | None = None
    #: That sum itself, for a small parameter while sums are checked.
    total: Tensor | None = None
    grads: Tensor | None = None
    moments: tuple[Tensor, Tensor] | None = None
    dots: Tensor | None = None
    gram: Tensor | None = None


class Ledger:
    """Takes factors as they are made, and holds them against the gradients that really arrive."""

    def __init__(self, parameters: Parameters, options: Options) -> None:
        self.parameters, self.options = parameters, options
        #: Errors of our own, which left parameters unmeasured.
        self.errors: list[Exception] = []
        #: Whether the sum of the shares is held against the real gradient.
        self.checking = options.check
        #: The precisions of the gradients seen so far.
        self.dtypes: set[torch.dtype] = set()
        self.met_batch = options.size == 1
        #: Whether the running pass keeps its graph, and so is likely to be followed by another.
        self.retained = False
        #: Whether a parameter was reached by more than one pass.
        self.needed_factors = False
        #: Why a gradient that arrives without a factor has none.
        self.unwatched = _UNWATCHED
        self._entries: dict[str, Entry] = {}
        self._declined: dict[str, str] = {}
        self._kept: dict[str, Held] = {}
        self._revisited: set[str] = set()
        self._due: dict[str, Tensor | None] = {}
        self._gaps: dict[str, list[Tensor]] = {}
        self._spare_bytes = _SPARE_BYTES

    def measures(self, leaf: Tensor) -> bool:
        return self.parameters.name_of(leaf) is not None

    def expect(self, leaf: Tensor, again: bool) -> None:
        """The running pass will reach `leaf`, and other passes may `again`."""
        name = self.parameters.expect(leaf)
        if again:
            self._revisited.add(name)

    def add(self, leaf: Tensor, factor: Factor, slow: set[str]) -> None:
        """Record the sum of all uses of `leaf` in one pass."""
        name, options = self.parameters.name_of(leaf), self.options
        if name is None or name in self._declined:
            return
        # A hook on the parameter may change its gradient after the shares are taken.
        checked = self.checking or bool(leaf._backward_hooks)
        self._due[name] = factor.total() if checked else None
        dtype = max((leaf.dtype, *self.dtypes), key=_epsilon)
        if (earlier := self._entries.get(name)) is not None:
            factor = combine([self._take_kept(name), factor])
            slow, dtype = slow | earlier.slow, max(dtype, earlier.dtype, key=_epsilon)
        if options.grads:
            factor = Dense(torch.cat([factor.dense(examples) for examples in factor.chunks()]))
        entry = self._entries[name] = Entry(leaf.shape, factor.sq_norms(), dtype, frozenset(slow))
        self._reduce(entry, factor, repeated=earlier is not None)
        self._keep(name, factor)

    def _reduce(self, entry: Entry, factor: Factor, repeated: bool) -> None:
        options = self.options
        if options.check and factor.numel <= _SMALL:
            entry.total = factor.total()
        if options.cosines or (repeated and options.totals):
            total = factor.total()
            entry.sq_total = squared_norm(total)
            entry.dots = factor.dots(total) if options.cosines else None
        entry.grads = factor.dense(slice(None)) if options.grads else None
        entry.gram = factor.gram() if options.gram else None
        entry.moments = elementwise_moments(factor) if options.elementwise and factor.size > 1 else None

    def _keep(self, name: str, factor: Factor) -> None:
        if not (self.options.several_backwards or self.options.grads or self.retained or name in self._revisited):
            self._spare_bytes -= sum(t.nbytes for t in factor.tensors()) if factor.lasting else _SPARE_BYTES + 1
            if self._spare_bytes < 0:
                return
        if isinstance(held := self.hold(factor), Held):
            self._kept[name] = held

    def _take_kept(self, name: str) -> Factor:
        self.needed_factors = True
        kept = self._kept.pop(name).take() if name in self._kept else Failure(AGAIN)
        if isinstance(kept, Failure):
            raise Unmeasurable(kept.reason)
        return kept

    def lasting(self, factor: Factor) -> Factor | Failure:
        """`factor` in a form that needs no autograd node."""
        if factor.lasting:
            return factor
        if (size := 4 * factor.size * factor.numel) > self.options.max_bytes:
            return Failure(f"it is used more than once, and holding one use's gradients would take {in_bytes(size)}")
        try:
            return Dense(join([factor.dense(examples) for examples in factor.chunks()]))
        except Exception as error:
            return self.blame(error, "the fallback")

    def hold(self, factor: Factor) -> Held | Failure:
        """`factor`, fit to wait."""
        lasting = self.lasting(factor)
        return lasting if isinstance(lasting, Failure) else Held(lasting)

    def decline(self, leaf: Tensor, reason: str) -> None:
        """Give up on a parameter for this step."""
        if (name := self.parameters.name_of(leaf)) is not None:
            self._declined.setdefault(name, reason)
            for table in (self._entries, self._kept, self._due):
                table.pop(name, None)

    def blame(self, error: Exception, where: str) -> Failure:
        """Note an error of our own. The traceback's frames would hold every tensor that they saw."""
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or self.errors:
            error = error.with_traceback(None)
        self.errors.append(error)
        return Failure(f"measuring failed in {where}: {type(error).__name__}: {str(error).partition(chr(10))[0]}")

    def arrived(self, leaf: Tensor, gradient: Tensor) -> None:
        """Autograd is about to add `gradient` to `leaf.grad`."""
        if (name := self.parameters.name_of(leaf)) is None or name in self._declined:
            return
        if name not in self._due:
            self.decline(leaf, self.unwatched)
            return
        entry, total = self._entries[name], self._due.pop(name)
        if entry.sq_total is None and self.options.totals:
            entry.sq_total = squared_norm(gradient)
        if total is not None:
            self._gaps.setdefault(name, []).append(squared_norm(total.view(leaf.shape) - gradient.to_dense()))

    def remove(self, names: Iterable[str]) -> None:
        """Forget these parameters: their gradients were used or thrown away, and the next pass starts afresh."""
        for name in names:
            for table in (self._entries, self._declined, self._kept, self._due, self._gaps):
                table.pop(name, None)

    def holds_any(self) -> bool:
        return bool(self._entries or self._declined)

    def order(self) -> list[str]:
        """The measured parameters, in the order in which the backward pass finished with them."""
        return list(self._entries)

    def release(self) -> None:
        """No further pass will come."""
        self._kept.clear()
        self._due.clear()

    def settle(self) -> tuple[dict[str, Entry], dict[str, str]]:
        """What was measured and why the rest was not, in the model's order. Waits for the device only to check sums."""
        if self._gaps:
            self._drop_wrong_sums()
        declined = self._declined if self.met_batch else dict.fromkeys(self._entries, _NO_BATCH) | self._declined
        entries = {
            name: self._entries[name]
            for name in self.parameters.tensors
            if name in self._entries and name not in declined
        }
        return entries, {name: declined[name] for name in self.parameters.tensors if name in declined}

    def _drop_wrong_sums(self) -> None:
        scales = {name: float(entry.sq_norms.sqrt().sum()) for name, entry in self._entries.items()}
        largest = max(scales.values(), default=0.0)
        gaps, self._gaps = self._gaps, {}
        for name in gaps.keys() & scales.keys():
            gap, entry = float(torch.stack(gaps[name]).max().sqrt()), self._entries[name]
            # TensorFloat-32 keeps half precision's digits, and a gradient that cancels is rounding noise throughout.
            epsilon = _epsilon(
                torch.float16 if entry.sq_norms.is_cuda and entry.dtype == torch.float32 else entry.dtype
            )
            # A gradient that overflowed says nothing about its shares.
            if math.inf > gap > max(1e-3, 4 * epsilon) * scales[name] + epsilon * largest:
                self._declined[name] = WRONG_SUM
                del self._entries[name]


@functools.cache
def _epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps
