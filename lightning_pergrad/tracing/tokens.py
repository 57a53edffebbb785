"""Following packed rows by their tokens, so that what was learnt on one batch holds for any other cut into documents.

The owners of packed rows are new on every step. But most calls treat each token alone, whoever's it is. So the batch
is anchored with a *token id* for each position, and only this step's table says whose each token is. A call that
does depend on the documents is traced with the table put in, and rows that come out of it in the batch's order get
their token ids back. Attention keeps the documents apart only if its mask does, which is checked on the device.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.tracing import attention
from lightning_pergrad.tracing.calls import Call, Label, Operand, label
from lightning_pergrad.tracing.layout import FREE, Geometry, read, with_table, write
from lightning_pergrad.tracing.owners import FIRST_TOKEN, Ids, Owners


class Tokens:
    """One batch's table: the example of each token, `[rows, tokens]`."""

    def __init__(self, examples: Ids) -> None:
        self._examples, self.flat = examples, examples.ravel()
        self._resolved: dict[tuple[Owners, int], Owners] = {}
        #: By `id`, the masks of the attention calls over these tokens.
        self._masks: dict[int, Tensor] = {}
        #: For each compiled graph with such masks, the first and the last position that each token attends to.
        self.reaches: list[Tensor] = []

    @functools.cached_property
    def documents(self) -> Owners:
        return Owners(self.flat)

    @functools.cached_property
    def bounds(self) -> Tensor:
        """On the host: the number of each document's first token, and then the count of all tokens."""
        return torch.from_numpy(np.append(np.flatnonzero(np.diff(self.flat, prepend=-1)), len(self.flat)))

    def of_rows(self, rows: Owners, shape: Sequence[int]) -> Owners:
        """Token ids in place of `rows`, if those are the batch's tokens in order."""
        sizes = tuple([size for dim, size in enumerate(shape[: rows.ids.ndim]) if dim in rows.dims])
        if sizes in (self.flat.shape, self._examples.shape):
            ids = rows.expanded(shape)
            if np.array_equal(ids.ravel(), self.flat):
                return Owners(FIRST_TOKEN + np.arange(ids.size).reshape(ids.shape))
        return rows

    def resolve(self, owners: Owners, shape: Sequence[int]) -> Owners:
        """The examples that own a tensor of `shape`."""
        if not owners.has_tokens:
            return owners
        key = owners, shape[owners.dims[0]] if owners.is_run else 0
        if (found := self._resolved.get(key)) is None:
            found = self._resolved[key] = self._put_in(owners.expanded(shape) if owners.is_run else owners.ids)
        return found

    def _put_in(self, ids: Ids) -> Owners:
        return Owners(np.where(ids >= FIRST_TOKEN, self.flat[(ids - FIRST_TOKEN).clip(0)], ids))

    def resolve_label(self, known: Label) -> Label:
        table = known.layout.table
        return known.with_layout(with_table(known.layout, self._put_in(table.ids))) if table.has_tokens else known

    def resolve_call(self, call: Call) -> Call:
        def resolved(value: Any) -> Any:
            if isinstance(value, Operand):
                return value._replace(label=self.resolve_label(value.label))
            return tuple(map(resolved, value)) if type(value) is tuple else value

        return call._replace(args=resolved(call.args), kwargs=resolved(call.kwargs))

    def by_token(self, known: Label, geometry: Geometry, nbytes: int) -> Label:
        """The label of a result, with token ids if it has the batch's tokens in order."""
        owners = read(known.layout, geometry)
        if not owners.complete or owners.has_tokens or not geometry.fills(nbytes):
            return known
        tokens = self.of_rows(owners, geometry.shape)
        return known if tokens is owners else known.with_layout(write(FREE, nbytes, geometry, tokens))

    def add_mask(self, mask: Any) -> bool:
        """Returns whether it says for every pair of a row's tokens if they meet."""
        if fits := isinstance(mask, Tensor) and mask.shape[-2:] == 2 * self._examples.shape[1:]:
            self._masks[id(mask)] = mask
        return fits

    def crossing(self) -> Tensor | None:
        """Whether a mask lets some token attend to another example's. This stays on the device."""
        flags = [attention.crosses(attention.allowed(mask), self._examples[:, None]) for mask in self._masks.values()]
        for reach in self.reaches:
            ids = torch.from_numpy(self._examples).to(reach.device, non_blocking=True).expand_as(reach)
            flags.append((ids.gather(2, reach) != ids).any())
        return functools.reduce(torch.logical_or, flags) if flags else None

    def is_attended_in_order(self, call: Call) -> bool:
        """Whether the call's first operand has all the tokens, as `[rows, heads, tokens, width]`."""
        query = call.args[0]
        owners, shape = read(query.label.layout, query.geometry), query.geometry.shape
        in_order = FIRST_TOKEN + np.arange(self.flat.size).reshape(self._examples.shape)
        return len(shape) == 4 and np.array_equal(owners.expanded(shape), in_order[:, None, :, None])


def holds_for_any_documents(
    inputs: Sequence[tuple[Label, Owners]], infer: Callable[[], Sequence[Label | None] | None]
) -> bool:
    """Whether a call on token ids brings no two tokens together, other than through a mask."""
    owned = [owners for _, owners in inputs if not owners.free]
    if not all(owners.has_tokens for owners in owned) or len({owners.is_run for owners in owned}) > 1:
        return False
    if (outputs := infer()) is None:
        return False
    known = frozenset([attention.MASKED]).union(*(source.coupled for source, _ in inputs))
    first = next(filter(None, outputs), label())
    return first.coupled <= known and not first.layout.table.shared
