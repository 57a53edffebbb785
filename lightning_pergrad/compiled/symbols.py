"""Fake inputs whose sizes are symbols of our own, so that nothing we assume becomes a guard of the user's."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.base.dynamo_internals import dynamo

#: Methods are chosen at the first sizes, and serve sizes up to this many times those, or up to this number.
_GROWTH, _SHORT = 8, 512


def sizes_of(args: Sequence[Any], dynamic: Mapping[int, Any]) -> tuple[Any, ...]:
    """All that may change from one call of a graph to the next."""
    each = (args[position] for position in dynamic)
    return tuple([n for arg in each for n in ((*arg.shape, *arg.stride()) if isinstance(arg, Tensor) else (arg,))])


class Symbols:
    """Stand-ins for `args`, of which `dynamic` has the dimensions that may change, by position."""

    def __init__(self, args: Sequence[Any], dynamic: Mapping[int, frozenset[int]]) -> None:
        self._shapes = dynamo.ShapeEnv()
        self._mode = dynamo.FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self._first = sizes_of(args, dynamic)
        self._specs = [self._spec(arg, dynamic.get(k), dynamo.LocalSource(f"a{k}")) for k, arg in enumerate(args)]
        self._numbers = {
            k: self._number(arg.item(), dynamo.LocalSource(f"f{k}")) for k, arg in enumerate(args) if _is_number(arg)
        }
        specs = [self._specs[position] for position in dynamic]
        sizes = [n for spec in specs for n in ((*spec[0], *spec[1]) if isinstance(spec, tuple) else (spec,))]
        self._terms = [n.node.expr if isinstance(n, torch.SymInt) else None for n in sizes]
        self._lengths = [is_length for spec in specs for is_length in _are_lengths(spec)]

    def _number(self, value: float, source: Any) -> Any:
        symbol = self._shapes.create_unspecified_symbol(value, source, dynamo.DimDynamic.DYNAMIC)
        return self._shapes.create_symfloatnode(symbol, hint=value, source=source)

    def _spec(self, arg: Any, dims: frozenset[int] | None, source: Any) -> Any:
        shapes, kinds = self._shapes, dynamo.DimDynamic
        if not isinstance(arg, Tensor):
            return shapes.create_symintnode(shapes.create_symbol(arg, source, kinds.DUCK), hint=arg) if arg > 1 else arg
        sizes, strides = arg.shape, arg.stride()
        if dims:
            context = dynamo.SymbolicContext([kinds.DUCK if d in dims else kinds.STATIC for d in range(arg.ndim)])
            sizes, strides, _ = shapes.create_symbolic_sizes_strides_storage_offset(
                arg, source, symbolic_context=context
            )
        is_writable = (
            not arg.is_leaf and arg.is_contiguous() and arg.stride() == torch.empty_like(arg, device="meta").stride()
        )
        return sizes, strides, arg.dtype, arg.device, arg.requires_grad, is_writable

    def fakes(self) -> list[Any]:
        """New ones each time, as a graph may write to them."""
        with self._mode, torch.inference_mode(False):
            fakes: list[Any] = [_fake(*spec) if isinstance(spec, tuple) else spec for spec in self._specs]
        for position, number in self._numbers.items():
            fakes[position].item_memo = number
        return fakes

    def sinks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with self._mode, torch.inference_mode(False):
            return [sink(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """Operators compute nothing within this block, and take the paths that they take for the compiler."""
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with self._mode, dynamo.python_dispatcher():
                yield
        finally:
            torch.set_autocast_cache_enabled(cached)

    def compiling(self) -> contextlib.AbstractContextManager[Any]:
        return dynamo.tracing(dynamo.TracingContext(self._mode))  # type: ignore[no-any-return]

    def values(self, sizes: Sequence[int]) -> dict[Any, int] | None:
        """What each symbol is at these sizes, or `None` if anything that was assumed does not hold there."""
        values = {term: n for term, n in zip(self._terms, sizes, strict=True) if term is not None and term.is_Symbol}
        for term, n, first, is_length in zip(self._terms, sizes, self._first, self._lengths, strict=True):
            if n != (first if term is None else term.xreplace(values)):
                return None
            if n != first and (n < 2 or (is_length and n > max(_SHORT, _GROWTH * first))):
                return None
        return values if all(guard.expr.xreplace(values) == True for guard in self._shapes.guards) else None  # noqa: E712


def sink(shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device, requires_grad=True)


def _is_number(arg: Any) -> bool:
    """A graph takes a Python float that changes as such a tensor."""
    return (
        isinstance(arg, Tensor) and not arg.ndim and arg.dtype == torch.float64 and arg.is_cpu and not arg.requires_grad
    )


def _are_lengths(spec: Any) -> list[bool]:
    return [True] * len(spec[0]) + [False] * len(spec[1]) if isinstance(spec, tuple) else [True]


def _fake(sizes: Any, strides: Any, dtype: torch.dtype, device: Any, differentiable: bool, is_writable: bool) -> Tensor:
    fake = torch.empty_strided(sizes, strides, dtype=dtype, device=device, requires_grad=differentiable)
    return fake.clone() if is_writable else fake
