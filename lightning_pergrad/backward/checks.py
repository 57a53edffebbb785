"""Checks that run on the device, and when they are due.

A checked parameter's shares must sum to the gradient that autograd gave it, and its norms must agree with those of a
method that survives cancellation. The outcomes stay on the device until someone is willing to wait for them.
"""

import enum
import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_pergrad.backward.named_rows import NamedRows, on_one_device
from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.factors import Factor, Scattered, squared_norm
from lightning_pergrad.factors.devices import HostCopy
from lightning_pergrad.factors.factor import add_up, spans
from lightning_pergrad.plan.plan import Plan, Signature

#: Everything is checked again at these steps of a model, and after them at every multiple of the last.
_RECHECKS = (16, 64, 128)
_SMALL = 1 << 16


class Finding(enum.Enum):
    """What a check can find, other than a `Reason` to leave the parameter out."""

    #: The sum was checked on a gradient that is not zero.
    CONCLUSIVE = enum.auto()
    #: Terms cancel so closely that the quick method loses digits.
    CANCELS = enum.auto()


_CANCELLING = (Finding.CANCELS, Reason(Cause.NOT_EXPORTED))


@dataclass(frozen=True, eq=False)
class Findings:
    """`flags[k]` says whether `claims[k]` holds of its parameter."""

    claims: tuple[tuple[str, Finding | Reason], ...]
    flags: Tensor

    @functools.cached_property
    def found(self) -> list[tuple[str, Finding | Reason]]:
        """The claims that hold. This waits for the device, unless `prefetch` has said that they are here."""
        if self.flags.is_meta:
            return [(name, claim) for name, claim in self.claims if claim is Finding.CONCLUSIVE]
        return [claim for claim, flag in zip(self.claims, self._copy.values(), strict=True) if flag]

    @functools.cached_property
    def _copy(self) -> HostCopy:
        return HostCopy(self.flags)

    def prefetch(self) -> bool:
        """Start copying the flags to the host, and return whether `found` can be read without waiting."""
        return self.flags.is_meta or self._copy.has_arrived

    def without(self, names: Collection[str]) -> "Findings":
        """The same, with the claims about `names` made about no parameter."""
        return Findings(tuple(("" if name in names else name, claim) for name, claim in self.claims), self.flags)

    def failures(self) -> dict[str, Reason]:
        return {name: claim for name, claim in reversed(self.found) if isinstance(claim, Reason)}


def tolerance(dtype: torch.dtype, on_gpu: bool, roundings: int = 4) -> float:
    """The relative difference that rounding can make between two ways to a gradient."""
    # TensorFloat-32 keeps only half precision's digits.
    return max(1e-3, roundings * torch.finfo(torch.float16 if on_gpu and dtype == torch.float32 else dtype).eps)


def _rounding(dtype: torch.dtype, on_gpu: bool) -> float:
    """The error of a long sum, relative to the root of its terms' squares."""
    return 64 * torch.finfo(dtype).eps if dtype.itemsize > 2 and not on_gpu else tolerance(dtype, on_gpu) / 2


def _sq_distance(a: Tensor, b: Tensor) -> Tensor:
    """A few rows at a time, as a table's gradient may be a good part of the memory."""
    if a.is_sparse or b.is_sparse or a.ndim < 2:
        return squared_norm(a - b)
    return add_up(squared_norm(a[rows] - b[rows]) for rows in spans(len(a), a.shape[1:].numel(), a.device))


class Checker:
    """Checks the parameters of one batch. With `keeps_sums`, it keeps the small ones' sums of shares."""

    def __init__(self, keeps_sums: bool) -> None:
        self.names: set[str] = set()
        self.sums: dict[str, Tensor] = {}
        self._keeps_sums = keeps_sums
        self._expected: dict[str, tuple[Scattered | Tensor, Tensor]] = {}
        self._gaps: list[tuple[str, Tensor, Tensor]] = []
        self._claims: list[tuple[str, Finding | Reason, Tensor]] = []

    def check(self, names: Iterable[str]) -> None:
        self.names.update(names)

    def doubt(self, names: Iterable[str], reason: Reason, flag: Tensor) -> None:
        """These parameters must be left out if `flag`, which is on the device, is true."""
        self._claims += [(name, reason, flag) for name in names]

    @property
    def has_doubts(self) -> bool:
        return bool(self._claims)

    def expect(self, name: str, factor: Factor, uses: Sequence[Factor]) -> None:
        """The parameter's next gradient must be the sum of `factor`. A sparse one is summed once that is known."""
        terms = add_up(use.sq_terms(alone=len(uses) == 1) for use in uses)
        self._expected[name] = factor if isinstance(factor, Scattered) else factor.total(), terms

    def arrive(self, name: str, gradient: Tensor) -> None:
        if name in self._expected:
            expected, terms = self._expected.pop(name)
            total = expected.total_like(gradient) if isinstance(expected, Scattered) else expected.view(gradient.shape)
            total = total.to(gradient.device)
            self._gaps.append((name, _sq_distance(total, gradient), terms))
            if self._keeps_sums and total.numel() <= _SMALL and not total.is_sparse:
                self.sums[name] = total + self.sums.get(name, 0)

    def compare(self, name: str, quick: Tensor, careful: Tensor, dtype: torch.dtype) -> None:
        """Note whether any example's squared norm differs by more than rounding between the two methods."""
        allowed = 1e-4 if dtype.itemsize > 2 and not quick.is_cuda else tolerance(dtype, quick.is_cuda)
        self._claims.append((name, Finding.CANCELS, ((quick - careful).abs() > allowed * careful).any()))

    def judge(self, sq_norms: NamedRows, measured: Collection[str], dtype: torch.dtype) -> list[Findings]:
        """The findings since the last call, if there are any."""
        claims, gaps = self._claims, [gap for gap in self._gaps if gap[0] in sq_norms.rows]
        self._claims, self._gaps = [], []
        flags = [torch.stack(on_one_device([flag for *_, flag in claims]))] if claims else []
        if names := [name for name, *_ in gaps]:
            everyone = [name for name in measured if name in sq_norms.rows] or names
            scales, largest = sq_norms.read(names).sqrt().sum(1), sq_norms.read(everyone).sqrt().sum(1).max()
            distances = torch.stack([gap.to(scales) for _, gap, _ in gaps]).sqrt()
            terms = torch.stack([each.to(scales) for *_, each in gaps]).sqrt()
            # A gradient that cancels within each example is rounding noise, and is judged on the scale of the largest.
            rounding = _rounding(dtype, scales.is_cuda) * terms + 1e-6 * largest
            allowed = (tolerance(dtype, scales.is_cuda) * scales + rounding) * (scales > 0) + 1e-18
            # One that overflowed says nothing about its shares.
            flags += (distances > allowed) & distances.isfinite(), (scales > 0) & (distances + scales).isfinite()
        of_sums = [(name, claim) for claim in (Reason(Cause.WRONG_SUM), Finding.CONCLUSIVE) for name in names]
        return [Findings((*(each[:2] for each in claims), *of_sums), torch.cat(on_one_device(flags)))] if flags else []

    def forget(self, names: Collection[str]) -> None:
        self.sums = {name: total for name, total in self.sums.items() if name not in names}

    def release(self) -> None:
        self._expected.clear()


class CheckSchedule:
    """What has been established about one model. It holds no tensor of the model's."""

    def __init__(self) -> None:
        self.steps = 0
        #: The parameters whose norms are always taken by the careful method.
        self.cancelling: set[str] = set()
        self._passed: set[Signature] = set()
        self._unread: list[tuple[Findings, frozenset[Signature]]] = []

    def begin_step(self) -> None:
        self.steps += 1

    @property
    def rechecks(self) -> bool:
        """Whether this step checks every parameter."""
        return self.steps in _RECHECKS or self.steps % _RECHECKS[-1] == 0

    @property
    def audits(self) -> bool:
        """Whether this step also traces the calls that it could replay. That costs more, and grows rarer."""
        return self.rechecks and self.steps & (self.steps - 1) == 0

    def due(self, plan: Plan) -> Iterable[str]:
        """The parameters to check in a pass with this plan."""
        signatures = plan.signatures if self.rechecks else plan.signatures - self._passed
        return (leaf for leaf, _ in signatures if isinstance(leaf, str))

    def waive(self, plan: Plan, names: Collection[str]) -> None:
        """These parameters cannot be checked in this plan, as only their norms come out of a compiled graph."""
        self._passed.update(signature for signature in plan.signatures if signature[0] in names)

    def submit(self, findings: Sequence[Findings], signatures: frozenset[Signature]) -> None:
        self._unread += [(each, signatures) for each in findings]

    def read(self, wait: bool) -> None:
        """Take in the findings: all of them, or without a `wait` those that have reached the host."""
        ready = [wait or findings.prefetch() for findings, _ in self._unread]
        while self._unread and ready.pop(0):
            findings, signatures = self._unread.pop(0)
            conclusive = {name for name, claim in findings.found if claim is Finding.CONCLUSIVE}
            self.cancelling.update(name for name, claim in findings.found if claim in _CANCELLING)
            self._passed.update(signature for signature in signatures if signature[0] in conclusive)
            if failed := findings.failures():
                self._passed = {signature for signature in self._passed if signature[0] not in failed}
