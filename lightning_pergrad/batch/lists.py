"""Lists with an item for each example, as detection models take them."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base.containers import children, is_graph, tensors_in
from lightning_pergrad.batch.description import Batch, Claims, Field, Form, has_rows
from lightning_pergrad.tracing.owners import Owners


def read_lists(data: Any, dim: int, size: int | None, form: Form | None) -> Batch | None:
    """The batch as lists of `size` items, or of as many as its lists have.

    Args:
        form: Which lists those are, if that is known. Otherwise a list whose tensors all have `size` rows is taken
            for views of a stacked batch.
    """
    columns = [] if form is Form.ITEMS else [each for _, child in children(data) or () for each in _lists_in(child)]
    is_listed = form is not Form.COLUMNS and _is_list(data)
    if size is None:
        lengths = {len(column) for column in columns}
        if form is None and is_listed and len(data) > 2:
            # Lists in a list can be read either way round, unless the inner ones are of unequal lengths.
            return _claim(data, dim, [data], Form.ITEMS) if len(lengths) != 1 or not _are_alike(columns) else None
        if len(lengths) == 1:
            return _claim(data, dim, columns, Form.COLUMNS, strict=form is None)
        # Two tensors are more often an input and a target than two examples.
        is_listed = is_listed and (form is Form.ITEMS or (len(data) == 2 and not any(True for _ in tensors_in(data))))
        return _claim(data, dim, [data], Form.ITEMS) if is_listed else None

    def fits(items: Any) -> bool:
        stacked = [has_rows(tensor, dim, size) for tensor in tensors_in(items)]
        is_stacked = any(stacked) if items is data and size == 2 else bool(stacked) and all(stacked)
        return len(items) == size and (form is not None or not is_stacked)

    if columns := list(filter(fits, columns)):
        return _claim(data, dim, columns, Form.COLUMNS)
    return _claim(data, dim, [data], Form.ITEMS) if is_listed and fits(data) else None


def holds_images(data: Any) -> bool:
    """Whether a list has images `[C, H, W]` of unequal sizes, whose channels could pass for examples."""
    lists = [each for _, child in children(data) or () for each in _lists_in(child)]
    lists += [data] if _is_list(data) and len(data) > 2 else []
    shapes = ({item.shape if isinstance(item, Tensor) else () for item in items} for items in lists)
    return any(len(each) > 1 and all(len(shape) == 3 and min(shape[1:]) > 3 for shape in each) for each in shapes)


def _lists_in(node: Any) -> Iterator[Any]:
    if _is_list(node):
        yield node
    elif not is_graph(node):
        for _, child in children(node) or ():
            yield from _lists_in(child)


def _is_list(node: Any) -> bool:
    return isinstance(node, list | tuple) and not hasattr(node, "_fields") and _are_alike(node)


def _are_alike(items: Any) -> bool:
    return len({_kind(item) for item in items if item is not None} - {_EMPTY}) == 1


_EMPTY: Hashable = frozenset()


def _kind(item: Any) -> Any:
    """What the items of one list have in common, whatever their sizes."""
    if isinstance(item, Tensor | np.ndarray):
        return (item.ndim, item.dtype) if 0 not in item.shape else _EMPTY
    if isinstance(item, list | tuple):
        return frozenset(Tensor if isinstance(each, Tensor) else type(each) for each in item)
    return Mapping if isinstance(item, Mapping) else float if isinstance(item, int) else type(item)


def _claim(data: Any, dim: int, lists: list[Any], form: Form, strict: bool = False) -> Batch | None:
    """With `strict`, the tensors outside the lists must agree with them about the size."""
    claims, size = Claims(data, dim), len(lists[0])
    claims.cuts.update({id(items): items.__getitem__ for items in lists})
    if strict and not all(has_rows(tensor, dim, size) for tensor in claims.unclaimed() if tensor.ndim > dim):
        return None
    owned = {(_memory(t), k): t for items in lists for k, item in enumerate(items) for t in tensors_in(item)}
    # A sample that was drawn twice is one tensor. Its rows are then known only by what they meet in the step.
    holders = Counter(memory for memory, _ in owned)
    claims.fields += [Field(t, 0, Owners(np.array([k]))) for (memory, k), t in owned.items() if holders[memory] == 1]
    return claims.batch(size, form)


def _memory(tensor: Tensor) -> Hashable:
    """The same for two tensors that cannot have different owners."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    is_whole = is_plain and tensor.nbytes == tensor.untyped_storage().nbytes()
    return id(tensor.untyped_storage() if is_whole else tensor)
