"""Finding what turns a run's numbers into words: its tokenizer, and the names of its classes."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

#: The attributes that lead from a loader, a dataset, a collator or a module towards either.
_LEADS = (
    "collate_fn",
    "base_dataloader",
    "dataset",
    "features",
    "label",
    "labels",
    "tokenizer",
    "processor",
    "processing_class",
    "config",
)
_MOST = 200
#: Their properties only look things up.
_LIBRARIES = ("accelerate", "datasets", "transformers")


def _attribute(holder: Any, name: str) -> Any:
    """`None` if there is none, or if reading it would run the user's code, as a property that loads a file does."""
    found = inspect.getattr_static(holder, name, None)
    if not isinstance(found, property | functools.cached_property):
        return getattr(holder, name, None) if found is not None else None
    is_known = type(holder).__module__.partition(".")[0] in _LIBRARIES
    with contextlib.suppress(Exception):  # It may need what is not set up.
        return getattr(holder, name) if is_known else None
    return None


def _is_tokenizer(value: Any) -> bool:
    return callable(_attribute(value, "decode")) and not isinstance(value, bytes | bytearray | nn.Module | type)


def _are_names(names: Any) -> bool:
    return (
        isinstance(names, Sequence)
        and not isinstance(names, str)
        and all(isinstance(x, str) for x in names)
        and len(names) > 0
    )


def check_vocabulary(tokenizer: Any, class_names: Any) -> None:
    """Refuse settings of the wrong kind."""
    if not (tokenizer is None or callable(getattr(tokenizer, "decode", None))):
        raise TypeError(f"tokenizer must be an object with a decode method, not {tokenizer!r:.80}.")
    if not (class_names is None or _are_names(class_names)):
        raise TypeError(f"class_names must be a list of strings, in the order of the classes, not {class_names!r:.80}.")


def tokenizer_in(holders: Iterable[Any]) -> Any:
    """Other things decode too, so one that is found must also have a vocabulary."""
    sizes = ("vocab_size", "get_vocab_size", "n_vocab")
    decoders = (each for each in _reached(holders) if _is_tokenizer(each))
    return next((each for each in decoders if any(hasattr(each, name) for name in sizes)), None)


def class_names_in(holders: Iterable[Any]) -> tuple[list[str] | None, bool]:
    """From a model's `id2label`, or a dataset's `classes` or label feature. Then whether they are a dataset's."""
    for each in _reached(holders):
        names = _attribute(each, "id2label")
        if isinstance(names, Mapping) and names.get(0) != "LABEL_0":
            names = [names.get(number) for number in range(len(names))]
        elif hasattr(type(each), "int2str"):
            names = _attribute(each, "names")
        else:  # A transform of the targets may number the classes anew.
            names = None if _attribute(each, "target_transform") else _attribute(each, "classes")
        if names is not None and _are_names(names):
            return list(names), _attribute(each, "id2label") is None
    return None, False


def _reached(holders: Iterable[Any]) -> Iterator[Any]:
    found = [each for each in holders if each is not None]
    for each in found:
        yield each
        near = _near(each) if len(found) < _MOST else []
        found += [other for other in near if other is not None and not any(other is known for known in found)]


def _near(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.isfunction(value) or inspect.ismethod(value):
        with contextlib.suppress(ValueError):  # A variable of its closure has no value yet.
            used = inspect.getclosurevars(value)
            return [
                getattr(value, "__self__", None),
                *filter(_is_tokenizer, (*used.nonlocals.values(), *used.globals.values())),
            ]
    if isinstance(value, Mapping):
        return [value[name] for name in _LEADS if name in value]
    near = [_attribute(value, name) for name in _LEADS]
    return [*near, *list(value.children())[:8]] if isinstance(value, nn.Module) else near
