"""Each parameter's results over the backward passes of one batch."""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_pergrad.backward.checks import Checker, Findings
from lightning_pergrad.backward.gradient_sketches import Sketcher
from lightning_pergrad.backward.named_rows import NamedRows, write_sq_norms
from lightning_pergrad.backward.options import Options, in_bytes
from lightning_pergrad.base.reasons import Cause, Reason, Unmeasurable, first_line
from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.factors import Dense, Factor, Scattered, Summed, combine, devices, squared_norm
from lightning_pergrad.factors.factor import Held, join

#: Without notice of a second backward pass, factors are kept for one only up to this size.
_SPARE_BYTES = 8 << 20
_GRAD = operator.attrgetter("grad")


@dataclass(frozen=True)
class ParameterDetails:
    """What was asked of one parameter's shares besides their norms."""

    grads: Tensor | None = None
    #: Each element's mean and variance.
    moments: tuple[Tensor, Tensor] | None = None
    #: Each share's dot product with their sum, and with every other.
    dots: Tensor | None = None
    gram: Tensor | None = None
    factor: Held[Factor] | None = None


class NormAccumulator:
    """Takes each parameter's factor as it is made, and reduces it.

    Args:
        cancelling: The parameters whose norms need the careful method.
    """

    def __init__(self, size: int, options: Options, cancelling: Collection[str]) -> None:
        self.options, self.checker, self._cancelling = options, Checker(options.sums), cancelling
        self.size, self.norms, self.totals = size, NamedRows((size,)), NamedRows(())
        #: The measured parameters, in the order in which they were reduced.
        self.measured: dict[str, None] = {}
        self._orders: list[tuple[str, ...]] = []
        self.uncovered: dict[str, Reason] = {}
        self.slow: dict[str, frozenset[str]] = {}
        self.details: dict[str, ParameterDetails] = {}
        self.findings: list[Findings] = []
        self.dtypes: set[torch.dtype] = set()
        #: Errors of our own, which left parameters unmeasured.
        self.errors: list[Exception] = []
        #: Set once some work has stopped halfway, after which no parameter's numbers can be trusted.
        self.failure: Reason | None = None
        #: The parameters that were reached by more than one pass.
        self.repeated: set[str] = set()
        self.saw_second_pass = False
        self._to_keep: set[str] = set()
        #: For a later pass: a function of the parameter's name that gives its factor.
        self._kept: dict[str, Held[Callable[[str], Factor]]] = {}
        self._spare_bytes = _SPARE_BYTES
        #: The parameters whose gradient may now arrive.
        self._due: set[str] = set()
        self._unread_grads: dict[str, Tensor] = {}
        self._condensed: dict[str, Tensor] = {}
        self._condensed_bytes = 0
        self.sketcher = None if options.projection is None else Sketcher(options.projection, self.blame)

    def keep(self, names: Iterable[str]) -> None:
        """Another pass is likely to reach these parameters, and will need this one's factors."""
        self._to_keep.update(names)

    def held_bytes(self) -> dict[str, int]:
        """The size of each factor that is kept. A tensor that several have counts in each."""
        return {name: sum([each.nbytes for each in held.tensors]) for name, held in self._kept.items()}

    def special(self) -> set[str] | None:
        """The parameters that need more than their norms, and so must come to `add`. `None` if all do."""
        if self.options.details or self.options.several_backwards:
            return None
        return self.checker.names.union(self._cancelling, self._to_keep, self.measured, self.uncovered)

    def is_fresh(self, name: str) -> bool:
        """Whether the parameter's norms in this pass are all that must be known of it."""
        is_known = name in self.measured or name in self.uncovered
        return not (is_known or name in self.checker.names or name in self._cancelling)

    def mark_slow(self, names: Iterable[str], operation: str) -> None:
        for name in names:
            self.slow[name] = self.slow.get(name, frozenset()) | {operation}

    def note_dtype(self, dtype: torch.dtype) -> None:
        self.dtypes.add(dtype)

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest precision so far."""
        return max(self.dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    def decline(self, names: Iterable[str], reason: Reason) -> None:
        """Give up on these parameters for this batch."""
        for name in names:
            self.uncovered.setdefault(name, reason)
            self.measured.pop(name, None)
            self._kept.pop(name, None)

    def blame(self, error: Exception, where: str) -> Reason:
        """The reason for an exception. The traceback of an error of ours would hold every tensor that it saw."""
        if isinstance(error, Unmeasurable):
            return error.reason
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or self.errors:
            error = error.with_traceback(None)
        self.errors.append(error)
        return Reason(Cause.FAILED, f"{where}: {first_line(error)}")

    def fail(self, error: Exception) -> None:
        self.failure = self.blame(error, "a backward pass")

    def add_order(self, names: tuple[str, ...]) -> None:
        """A pass finishes with its parameters in this order, though it may reduce them in another."""
        self._orders.append(names)

    def names(self, among: Collection[str] | None = None) -> tuple[str, ...]:
        """The measured parameters in the order of the backward pass. Like steps give the same object."""
        names = _in_order(tuple(self.measured), tuple(self._orders))
        if among is None or all(map(among.__contains__, names)):
            return names
        return _interned(tuple(filter(among.__contains__, names)))

    def expect(self, names: Iterable[str], dtype: torch.dtype) -> None:
        """The norms of these parameters will come, perhaps after their gradients have arrived."""
        self.dtypes.add(dtype)
        self._due.update(names)

    def add_norms(self, names: Sequence[str], sq_norms: Sequence[Tensor]) -> None:
        """Record tensors that, end to end, have the examples of these parameters in turn. `""` is no parameter."""
        self.measured.update(dict.fromkeys(filter(None, names)))
        self.norms.write(names, *sq_norms)

    def add_whole(self, name: str, gradient: Tensor) -> None:
        """Record the gradient of a batch of one, which is its only example's."""
        if gradient.is_sparse or gradient.is_complex() or not self._needs_only_norms(name):
            # Autograd may take this very tensor for `.grad`, to which the next pass adds.
            self.add(name, _whole(gradient.clone() if name in self._to_keep else gradient))
        else:
            self._due.add(name)
            self._put_off(name, gradient)
            if self.sketcher is not None:
                self.sketcher.add_later(name, gradient[None])
            self.spare([name], [gradient], lambda _: _whole(gradient))

    def _needs_only_norms(self, name: str) -> bool:
        is_kept = self.options.several_backwards or name in self._to_keep
        return not (is_kept or self.options.details) and self.is_fresh(name)

    def add_plain(self, name: str, factor: Factor, to_parameter: Callable[[Factor], Factor] = lambda own: own) -> None:
        """Record the norms of an expected parameter that is not special. `to_parameter` only moves elements."""
        condensed = factor.condensed()
        if condensed is None:
            self.add_norms([name], [factor.sq_norms()])
        else:
            self._put_off(name, condensed)
        if self.sketcher is not None:
            own = to_parameter(factor)
            if isinstance(own, Summed) and condensed is not None:  # Those are its gradients.
                self.sketcher.add_later(name, condensed)
            else:
                self.sketcher.add((name,), own)
        if factor.lasting and self.has_room:
            self.spare([name], factor.tensors(), lambda _: to_parameter(factor))

    def _put_off(self, name: str, condensed: Tensor) -> None:
        """One launch gives the norms of many."""
        self.measured[name], self._condensed[name] = None, condensed
        self._condensed_bytes += condensed.nbytes
        if self._condensed_bytes > devices.rates(condensed.device).waiting:
            self._reduce_condensed()

    def _reduce_condensed(self) -> None:
        condensed, self._condensed, self._condensed_bytes = self._condensed, {}, 0
        if condensed:
            write_sq_norms(self.norms, condensed)
        if self.sketcher is not None:
            self.sketcher.flush()

    def add(self, name: str, factor: Factor, uses: Sequence[Factor] = ()) -> None:
        """Record the sum of all `uses` of a parameter in one pass."""
        self._due.add(name)
        if self._needs_only_norms(name):
            self.add_plain(name, factor)
        elif name not in self.uncovered:
            self._add_special(name, factor, uses)

    def _add_special(self, name: str, factor: Factor, uses: Sequence[Factor]) -> None:
        options, is_checked = self.options, name in self.checker.names
        is_kept = options.grads or options.several_backwards or name in self._to_keep
        if options.grads or (is_kept and not factor.lasting and self._fits(factor)):
            factor = _as_dense(factor)
        elif options.factors:
            factor = self.lasting(factor)
        if is_checked:
            self.checker.expect(name, factor, uses or [factor])
        if self.sketcher is not None:
            self.sketcher.add((name,), factor)
        if name in self.measured:
            factor = combine([self._take_kept(name), factor])
        self.measured[name] = None
        careful = factor.careful_sq_norms() if is_checked or name in self._cancelling else None
        self.norms.write([name], factor.sq_norms() if careful is None else careful)
        if careful is not None and name not in self._cancelling:
            self.checker.compare(name, factor.sq_norms(), careful, self.dtype)
        if options.details or name in self.repeated:
            self._add_details(name, factor)
        if factor.lasting and is_kept:
            self._kept[name] = Held(lambda _: factor, factor.tensors())
        elif factor.lasting:
            self.spare([name], factor.tensors(), lambda _: factor)

    def _add_details(self, name: str, factor: Factor) -> None:
        options, dots = self.options, None
        if options.cosines or (options.totals and name in self.repeated):
            total = factor.total()
            self.totals.write([name], squared_norm(total).view(1))
            self._unread_grads.pop(name, None)
            dots = factor.dots(total) if options.cosines else None
        self.details[name] = ParameterDetails(
            grads=factor.dense(slice(None)) if options.grads else None,
            moments=factor.moments() if options.elementwise and factor.size > 1 else None,
            dots=dots,
            gram=factor.gram() if options.gram else None,
            factor=Held(factor, factor.tensors()) if options.factors else None,
        )

    @property
    def has_room(self) -> bool:
        return self._spare_bytes > 0

    def spare(self, names: Iterable[str], tensors: Sequence[Tensor], factor: Callable[[str], Factor]) -> None:
        """Keep a way to these parameters' factors for a pass that nobody has announced, if `tensors` are small."""
        self._spare_bytes -= sum([tensor.nbytes for tensor in tensors])
        if self.has_room:
            self._kept.update(dict.fromkeys(names, Held(factor, tensors)))

    def _take_kept(self, name: str) -> Factor:
        self._reduce_condensed()
        self.repeated.add(name)
        self.saw_second_pass = True
        if name not in self._kept:
            raise Unmeasurable(Cause.SECOND_PASS)
        if not (held := self._kept.pop(name)).is_intact:
            raise Unmeasurable(Cause.OVERWRITTEN)
        return held.value(name)

    def _fits(self, factor: Factor) -> bool:
        return 4 * hint(factor.size * factor.numel) <= self.options.max_bytes

    def lasting(self, factor: Factor) -> Factor:
        """`factor` in a form that needs no autograd node."""
        return factor if factor.lasting else self.formed(factor)

    def formed(self, factor: Factor) -> Factor:
        """`factor` as the gradients themselves, if they fit."""
        if not self._fits(factor):
            raise Unmeasurable(Cause.TOO_LARGE, in_bytes(4 * hint(factor.size * factor.numel)))
        return _as_dense(factor)

    def read_grads_later(self, leaves: Mapping[str, Tensor]) -> None:
        """When the pass has ended, the `.grad` of these leaves will be the sum of their shares."""
        self._unread_grads.update(leaves)

    def arrive(self, name: str, gradient: Tensor) -> bool:
        """Autograd is about to add `gradient` to the parameter's `.grad`. Returns whether a factor came before it."""
        if name not in self._due:
            return False
        self._due.remove(name)
        if gradient.is_complex():
            raise Unmeasurable(Cause.COMPLEX)
        self.dtypes.add(gradient.dtype)
        has_total = self.options.cosines or name in self.repeated or name in self._unread_grads
        if self.options.totals and not has_total:
            self.totals.write([name], squared_norm(gradient).view(1))
        self.checker.arrive(name, gradient)
        return True

    def settle(self, pass_has_ended: bool) -> list[Findings]:
        """Finish what was put off, and return the findings that are new."""
        self._reduce_condensed()
        if pass_has_ended:
            leaves, self._unread_grads, self._due = self._unread_grads, {}, set()
            write_sq_norms(self.totals, dict(zip(leaves, map(_GRAD, leaves.values()), strict=True)))
        found = self.checker.judge(self.norms, self.measured, self.dtype)
        self.findings += found
        return found

    def forget(self, names: Collection[str]) -> None:
        """These parameters' gradients were used or thrown away, and the next pass starts afresh."""
        for table in (self.measured, self.uncovered, self.slow, self._kept):
            for name in table.keys() & names:
                del table[name]
        self.repeated.difference_update(names)
        self.checker.forget(names)
        if self.sketcher is not None:
            self.sketcher.forget(names)
        self.findings = [each.without(names) for each in self.findings]

    def release(self) -> None:
        """No further pass will come."""
        self._kept.clear()
        self.checker.release()


@functools.lru_cache(maxsize=64)
def _interned(names: tuple[str, ...]) -> tuple[str, ...]:
    return names


@functools.lru_cache(maxsize=64)
def _in_order(measured: tuple[str, ...], orders: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    """The parameters of each pass change places among themselves, so a checkpoint's stay where it ran."""
    names, present = list(measured), set(measured)
    for order in orders:
        own, ranked = set(order), filter(present.__contains__, order)
        names = [next(ranked) if name in own else name for name in names]
    return _interned(tuple(names))


def _as_dense(factor: Factor) -> Factor:
    return Dense(join([factor.dense(examples) for examples in factor.chunks()]))


def _whole(gradient: Tensor) -> Factor:
    if gradient.is_sparse and gradient.sparse_dim() == gradient.dense_dim() == 1:
        gradient = gradient.coalesce()
        return Scattered(gradient.indices(), gradient.values()[None], gradient.shape[0])
    if gradient.is_complex():
        raise Unmeasurable(Cause.COMPLEX)
    return Dense(gradient.to_dense()[None])
