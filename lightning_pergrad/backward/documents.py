"""From results in which each token is an example to those of the documents, for packed rows in a compiled graph.

A graph must serve any cut of its rows into documents, so it is measured token by token. Its backward pass calls two
operators of ours, which the compiler cannot see into, to reduce each factor by this batch's documents and let go of it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.backward.losses import ABSENT, ExampleLosses
from lightning_pergrad.base import torch_internals
from lightning_pergrad.factors import Dense, Factor, Outer, Partitioned, Scaled, Scattered, Sum
from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.factors.factor import wide_dtype, widen
from lightning_pergrad.rules.rows import partition, sort_rows
from lightning_pergrad.tracing.owners import Owners


class Documents:
    """One batch's. Document `k` has the tokens from `bounds[k]` up to `bounds[k + 1]`, counted through all rows."""

    def __init__(self, bounds: tuple[int, ...]) -> None:
        self.size, self._ids = len(bounds) - 1, np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        self.owners = Owners(self._ids)
        #: Errors of ours inside the graph, where none may be raised.
        self.errors: list[Exception] = []
        self._ids_on = functools.cache(functools.partial(on_device, self._ids))

    def sums(self, values: Tensor) -> Tensor:
        """Add up each document's slices along the first dimension."""
        totals = values.new_zeros(self.size, *values.shape[1:], dtype=wide_dtype(values))
        return totals.index_add_(0, self._ids_on(values.device), widen(values))

    def sq_norms(self, left: Tensor, right: Tensor) -> Tensor:
        return self.factor(Outer(left, right)).sq_norms()

    def factor(self, by_token: Factor) -> Factor:
        if isinstance(by_token, Dense):
            return Dense(self.sums(by_token.rows))
        numel = max(tensor.numel() for tensor in by_token.tensors())
        if (sets := partition(self.owners, numel, self.size)) is None:
            return _regrouped(by_token, self.owners, self.size)
        parts = [_regrouped(by_token, owners, len(members)) for members, owners in zip(*sets, strict=True)]
        return Partitioned(parts, sets[0], self.size)

    def losses(self, by_token: ExampleLosses) -> ExampleLosses:
        order, changes = sort_rows(self.owners, self._ids.shape, self.size), dict[str, Any]()
        for name, values in vars(by_token).items():
            if not isinstance(values, Tensor) or name == "total":
                continue
            if not name.startswith("position"):
                changes[name] = self.sums(values)
            elif name == "position_labels":
                changes[name] = order.arrange(values - ABSENT, 1).flatten(1) + ABSENT
            else:
                changes[name] = order.arrange(values, 1).flatten(1)
        return dataclasses.replace(by_token, **changes)


def can_regroup(factor: Factor) -> bool:
    """Whether a document's gradient in this form is the sum of its tokens'."""
    if isinstance(factor, Sum):
        return all(map(can_regroup, factor.terms))
    if isinstance(factor, Scaled):
        return can_regroup(factor.source)
    return type(factor) in (Dense, Scattered) or (type(factor) is Outer and factor.left.ndim == 3)


def _regrouped(factor: Factor, owners: Owners, size: int) -> Factor:
    def arranged(tensor: Tensor) -> Tensor:
        return sort_rows(owners, (factor.size,), size).arrange(tensor, 1)

    match factor:
        case Sum():
            return Sum([_regrouped(term, owners, size) for term in factor.terms])
        case Scaled():
            return Scaled(_regrouped(factor.source, owners, size), factor.scale)
        case Outer():
            return Outer(arranged(factor.left).flatten(1, 2), arranged(factor.right).flatten(1, 2))
        case Scattered():
            return Scattered(arranged(factor.rows).flatten(1), arranged(factor.values).flatten(1, 2), factor.height)
    return Dense(arranged(factor.dense(slice(None))).sum(1))


def documents_of(bounds: Tensor) -> Documents:
    """The same object for all layers of a step. `bounds` is on the host."""
    return _documents(tuple(bounds.tolist()))


_documents = functools.lru_cache(maxsize=8)(Documents)


@functools.cache
def _library() -> torch.library.Library:
    """The operators exist from the first packed graph on, and as long as this object does."""
    library = torch.library.Library("pergrad", "FRAGMENT")

    def define(name: str, method: Callable[..., Tensor], result_like: Callable[[Tensor], Tensor]) -> None:
        def zeros(tensors: Sequence[Tensor], bounds: Tensor) -> Tensor:
            like = result_like(tensors[0])
            return like.new_zeros(bounds.shape[0] - 1, *like.shape[1:], dtype=wide_dtype(like))

        def run(tensors: Sequence[Tensor], bounds: Tensor) -> Tensor:
            documents = documents_of(bounds)
            try:
                with torch_internals.measuring():
                    return method(documents, *tensors).to(wide_dtype(tensors[0]))
            except Exception as error:
                documents.errors.append(error.with_traceback(None))
                return zeros(tensors, bounds)

        library.define(f"{name}(Tensor[] tensors, Tensor bounds) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
        library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"pergrad::{name}", zeros, lib=library)

    define("document_sums", Documents.sums, lambda values: values)
    define("document_sq_norms", Documents.sq_norms, lambda left: left[:, 0, 0])
    return library


def sums_in_graph(values: Tensor, bounds: Tensor) -> Tensor:
    """`Documents.sums`, as one operator."""
    _library()
    return torch.ops.pergrad.document_sums([values], bounds)  # type: ignore[no-any-return]


def sq_norms_in_graph(by_token: Outer, bounds: Tensor) -> Tensor:
    """`Documents.sq_norms`, as one operator."""
    _library()
    return torch.ops.pergrad.document_sq_norms([by_token.left, by_token.right], bounds)  # type: ignore[no-any-return]
