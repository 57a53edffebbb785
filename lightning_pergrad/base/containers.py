"""Walking the containers of a batch."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

#: The keys that lead from a batch to something in it.
Path = tuple[Any, ...]
_PLAIN = (str, int, float)


def is_graph(value: Any) -> bool:
    """Whether this is torch_geometric's `Data` or `HeteroData`, or a batch of them."""
    return hasattr(type(value), "__cat_dim__") and hasattr(value, "stores")


def is_plain_list(value: Any) -> bool:
    """Whether this is a list or tuple of numbers and strings alone."""
    if not isinstance(value, (tuple, list)) or (value and not isinstance(value[0], _PLAIN)):
        return False
    return all(issubclass(kind, _PLAIN) for kind in set(map(type, value)))


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and contents of a container, or `None` for a tensor, a list of plain values or any other leaf."""
    if isinstance(value, (Tensor, PackedSequence)):
        return None
    if isinstance(value, (tuple, list)):
        return None if is_plain_list(value) else list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names, stored = [field.name for field in dataclasses.fields(value)], getattr(value, "__dict__", {})
        if stored:  # A field may be a descriptor, which is the user's code and may store its value under another name.
            return [(name, stored[name]) for name in (names if stored.keys() >= set(names) else stored)]
        return [(name, getattr(value, name, None)) for name in names]
    if is_graph(value):
        return [((number, key), item) for number, store in enumerate(value.stores) for key, item in store.items()]
    return None


def rebuilt(container: Any, contents: list[tuple[Any, Any]]) -> Any:
    """A copy of a container with other `children`. Mappings become dicts."""
    if isinstance(container, (tuple, list)):
        items = [item for _, item in contents]
        if isinstance(container, list):
            return items
        return container._make(items) if hasattr(container, "_make") else tuple(items)
    if isinstance(container, Mapping):
        return dict(contents)
    made = copy.copy(container)
    for key, item in contents:
        if isinstance(key, tuple):
            made.stores[key[0]][key[1]] = item
        elif key in getattr(made, "__dict__", ()):
            vars(made)[key] = item
        else:
            object.__setattr__(made, key, item)
    return made


def map_batch(function: Callable[[Any], Any], batch: Any, leaves: type = Tensor) -> Any:
    """The batch with `function` applied to its tensors, its lists of plain values, and whatever else it holds."""
    if isinstance(batch, leaves) or (contents := children(batch)) is None:
        return function(batch)
    return rebuilt(batch, [(key, map_batch(function, item, leaves)) for key, item in contents])


def snapshot(batch: Any) -> Any:
    """The batch's tensors in containers of our own, since a step or a transfer may put others in the user's."""
    if type(batch) in (tuple, list) and set(map(type, batch)) == {Tensor}:
        return type(batch)(batch)
    return map_batch(lambda value: list(value) if type(value) is list else value, batch)


def nodes_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A batch and everything in it, each container before its contents."""
    yield path, value
    for key, item in children(value) or ():
        yield from nodes_in(item, (*path, key))


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists, mappings, dataclasses and graphs, in order."""
    if isinstance(value, Tensor):
        yield value
    else:
        for _, item in children(value) or ():
            yield from tensors_in(item)


def batch_size_of(batch: Any, batch_dim: int) -> int:
    """The size along `batch_dim` that the batch's tensors agree on."""
    sizes = dict.fromkeys(tensor.shape[batch_dim] for tensor in tensors_in(batch) if tensor.ndim > batch_dim)
    if not sizes:
        raise ValueError(
            f"The batch ({type(batch).__name__}) holds no tensor with a dimension {batch_dim}. Pass batch_size."
        )
    if len(sizes) > 1:
        raise ValueError(
            f"The batch's tensors disagree about its size: along dimension {batch_dim} they have "
            f"{', '.join(map(str, sizes))}. Pass batch_size, and batch_dim if the examples are along another "
            "dimension, or examples= if they have unequal numbers of rows."
        )
    return int(next(iter(sizes)))


def field_of(holder: Any, key: str | int) -> Any:
    """What a batch or an item holds under a key, a place or an attribute's name, or `None`."""
    if isinstance(holder, Mapping) and key not in holder:  # A `defaultdict` would gain the key.
        return None
    try:
        return holder[key] if isinstance(holder, Mapping) or isinstance(key, int) else getattr(holder, key)
    except (LookupError, AttributeError, TypeError):
        return None
