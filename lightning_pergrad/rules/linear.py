"""Matrix products."""

import numpy as np
from torch import Tensor

from lightning_pergrad.base import deepspeed_internals
from lightning_pergrad.factors import Factor, Folded, Outer, Scaled
from lightning_pergrad.rules.rows import row_owners, sort_rows
from lightning_pergrad.rules.use import Decline, Needs, Use, padded_apart, register_rule
from lightning_pergrad.tracing.owners import NOBODY, Ids, Owners


def _scaled(factor: Factor, scale: float) -> Factor:
    return factor if scale == 1 else Scaled(factor, scale)


def _product(use: Use, of_right: bool, other: Tensor) -> Outer:
    """For `A @ W`, an example's rows give `AᵀG`. For `W @ A`, its columns give `GAᵀ`."""
    if of_right:
        return Outer(use.by_example(other), use.by_example(use.grad_output))
    return Outer(use.by_example(use.grad_output.T, [1]), use.by_example(other.T, [1]))


@register_rule("MmBackward0")
@Needs({1: ("self",)})
def mm(use: Use) -> Factor:
    return _product(use, use.index == 1, use.saved("self" if use.index == 1 else "mat2"))


@register_rule("AddmmBackward0")
@Needs({0: (), 2: ("mat1",)}, settings=("alpha", "beta"))
def addmm(use: Use) -> Factor:
    if use.index == 0:
        return _scaled(use.summed(use.grad_output), use.saved("beta"))
    return _scaled(_product(use, use.index == 2, use.saved("mat1" if use.index == 2 else "mat2")), use.saved("alpha"))


@register_rule("LinearBackward0", deepspeed_internals.LINEAR)
def linear(use: Use) -> Factor:
    if use.index == 2:
        return use.summed(use.grad_output)
    if use.index == 0:
        raise Decline("the parameter is the input of the linear map")
    return Outer(use.by_example(use.grad_output), use.by_example(use.saved("input")))


@register_rule("MvBackward0")
def mv(use: Use) -> Factor:
    if use.index == 0:
        raise Decline("the examples are the matrix's own rows")
    return Outer(use.by_example(use.grad_output[:, None], [0]), use.by_example(use.saved("self"), [0]))


def _stacked_product(use: Use, of_right: bool, other: Tensor) -> Factor:
    """As `_product`, for each matrix of a stack."""
    left, right = (other, use.grad_output) if of_right else (use.grad_output.mT, other.mT)
    if (owners := row_owners(use.owners, (0, 1 if of_right else 2))) is None:
        raise Decline("one row of its output belongs to several examples")
    groups, count = left.shape[:2]
    if owners.ids.shape[0] == 1:
        rows = sort_rows(Owners(owners.ids[0]), (count,), use.size)
        return Outer(*(rows.arrange(side.transpose(0, 1), 1).transpose(1, 2) for side in (left, right)))
    ids = np.broadcast_to(owners.expanded((groups, count)), (groups, count)).ravel()
    return _by_matrix(use, ids, np.arange(groups).repeat(count), groups, left.flatten(0, 1), right.flatten(0, 1))


def _by_matrix(use: Use, examples: Ids, matrices: Ids, groups: int, left: Tensor, right: Tensor) -> Factor:
    """Rows that each meet one of `groups` matrices. Every pair of an example and a matrix counts as an example."""
    pairs = np.where((examples >= 0) & (matrices < groups), examples * groups + matrices, NOBODY)
    by_pair = use.with_output(right, Owners(pairs[:, None]), use.size * groups)
    factor = padded_apart(by_pair, lambda use: Outer(use.by_example(left), use.by_example(right)))
    if isinstance(factor, Outer):
        return Outer(*(side.unflatten(0, (use.size, groups)) for side in factor.tensors()))
    return Folded(factor, groups)


@register_rule("BmmBackward0")
def bmm(use: Use) -> Factor:
    return _stacked_product(use, use.index == 1, use.saved("self" if use.index == 1 else "mat2"))


@register_rule("BaddbmmBackward0")
def baddbmm(use: Use) -> Factor:
    if use.index == 0:
        return _scaled(use.summed(use.grad_output), use.saved("beta"))
    factor = _stacked_product(use, use.index == 2, use.saved("batch1" if use.index == 2 else "batch2"))
    return _scaled(factor, use.saved("alpha"))


@register_rule("GroupedMmBackward0")
def grouped_mm(use: Use) -> Factor:
    """Consecutive runs of rows, which end at `offs`, each meet their own matrix."""
    if use.index != 1 or use.grad_output.ndim != 2 or len(use.shape) != 3:
        raise Decline("only rows routed to a stack of matrices have a rule")
    if (owners := row_owners(use.owners, (0,))) is None:
        raise Decline("one row of its output belongs to several examples")
    groups, count = use.shape[0], len(use.grad_output)
    matrices = np.searchsorted(use.saved("offs").numpy(force=True), np.arange(count), side="right")
    examples = np.broadcast_to(owners.expanded([count]), count)
    return _by_matrix(use, examples, matrices, groups, use.saved("self"), use.grad_output)
