"""Following packed rows through a graph with each token as an example, which holds for any cut into documents.

Tokens may meet in a fused attention under a mask. The graph then gives the first and the last key that each query can
reach, and those are held against the documents on the device. If tokens meet in any other way, the graph runs eagerly.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base.reasons import Cause, Unmeasurable
from lightning_pergrad.base.torch_internals import hint
from lightning_pergrad.compiled.request import Numbering, Pattern, PortableLabel, owners_of, pattern_of
from lightning_pergrad.tracing import attention
from lightning_pergrad.tracing.calls import Call, Operand, operator_name
from lightning_pergrad.tracing.layout import FREE, read
from lightning_pergrad.tracing.owners import FIRST_TOKEN, NOBODY, Ids, Owners, as_run, memoized
from lightning_pergrad.tracing.tokens import Tokens
from lightning_pergrad.tracing.tracer import Tracer

#: These mean the same of documents as of tokens.
_HARMLESS = frozenset({Cause.TOKEN_MEAN, Cause.BENT_LOSS})


class TokenNumbering(Numbering):
    """Between the token ids outside a graph and its own examples, which are the tokens in order."""

    def __init__(self, tokens: Tokens) -> None:
        super().__init__(len(tokens.flat))
        self._tokens = tokens

    def pattern(self, owners: Owners, tensor: Tensor) -> Pattern:
        if owners.has_tokens:
            return _pattern_of_tokens(owners, tensor.shape, self.size)
        if owners.free or owners.pooled:
            return owners
        return self._of_labels(owners.expanded(tensor.shape), tensor)

    def _of_labels(self, documents: Ids, tensor: Tensor) -> Pattern:
        """Where a document's first label is nobody's, each label can go with the token before it, which predicts it."""
        for shift in (1, 0) if documents.size == self.size and not tensor.requires_grad else ():
            tokens = np.roll(np.arange(self.size), shift).reshape(documents.shape)
            if ((documents == self._tokens.flat[tokens]) | (documents == NOBODY)).all():
                return pattern_of(Owners(tokens), self.size)
        raise Unmeasurable(Cause.RAGGED)

    def owners(self, pattern: Pattern, shape: Sequence[int]) -> Owners:
        return _token_ids(pattern, tuple(shape), self.size)


def numbering_of(tracer: Tracer) -> Numbering:
    return Numbering(tracer.size) if tracer.tokens is None else TokenNumbering(tracer.tokens)


@memoized
def _pattern_of_tokens(owners: Owners, shape: Sequence[int], count: int) -> Pattern:
    ids = owners.expanded(shape)
    if ((ids >= 0) & (ids < FIRST_TOKEN)).any():
        raise Unmeasurable(Cause.RAGGED)
    return pattern_of(Owners(np.where(ids < 0, ids, ids - FIRST_TOKEN)), count)


@memoized
def _token_ids(pattern: Pattern, shape: tuple[int, ...], count: int) -> Owners:
    ids = owners_of(pattern, count).ids
    return as_run(Owners(np.where(ids < 0, ids, ids + FIRST_TOKEN)), shape)


class TokenTracer(Tracer):
    """Leaves the result of a masked attention to the tokens of its queries, and keeps the mask."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._masks: list[Tensor] = []

    def _record(self, call: Call, tensors: list[Tensor], results: list[Any]) -> None:
        if attention.is_fused(operator_name(call.operator)) and self._attends_within_rows(call.args[:3], tensors[3:]):
            self._masks.append(tensors[3].expand(tensors[0].shape[0], -1, -1, -1).detach())
            query, key, value = call.args[:3]
            masked = query._replace(label=query.label.with_coupling(attention.MASKED))
            unowned = (each._replace(label=each.label.with_layout(FREE)) for each in (key, value))
            call = call._replace(args=(masked, *unowned, *call.args[3:]))
        super()._record(call, tensors, results)

    def _attends_within_rows(self, operands: Sequence[Operand], others: list[Tensor]) -> bool:
        """Whether queries, keys and values are `[rows, heads, tokens, width]`, under one mask for each pair."""
        shape = operands[0].geometry.shape
        if len(shape) != 4 or shape[0] * shape[2] != self.size or len(others) != 1 or others[0].ndim != 4:
            return False
        in_order = Owners(np.arange(self.size).reshape(shape[0], 1, shape[2], 1))
        is_square = tuple(map(hint, others[0].shape[2:])) == (shape[2], shape[2])
        return is_square and all(read(each.label.layout, each.geometry) is in_order for each in operands)

    def reach(self) -> list[Tensor]:
        """If there were masks, `[2, rows, tokens]`: the first and the last position that each token attends to."""
        firsts, lasts = [], []
        for mask in self._masks:
            places = torch.arange(mask.shape[-1], device=mask.device)
            keys = torch.where(
                attention.allowed(mask if hint(mask.stride(1)) else mask[:, :1]), places, places[:, None]
            )
            firsts.append(keys.amin((1, 3)))
            lasts.append(keys.amax((1, 3)))
        return [torch.stack([torch.stack(firsts).amin(0), torch.stack(lasts).amax(0)])] if firsts else []


def require_tokens_apart(inputs: Iterable[PortableLabel], outputs: Iterable[PortableLabel]) -> None:
    """Raise if the graph has brought tokens together in a way that only their documents could judge."""
    known = frozenset([attention.MASKED]).union(*(each.coupled for each in inputs))
    if any(reason.cause not in _HARMLESS for each in outputs for reason in each.coupled - known):
        raise Unmeasurable(Cause.TOKENS_MEET)
