"""A hashable description of one operator call: everything that ownership depends on, and nothing else."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.reasons import Reason
from lightning_pergrad.tracing.layout import FREE, Geometry, Layout, read
from lightning_pergrad.tracing.owners import Ids, memoized


@dataclass(frozen=True, eq=False)
class Label:
    """What is known about a storage. Made by `label`, so that equal labels are one object."""

    layout: Layout
    #: The ways in which examples have influenced each other on the way here.
    coupled: frozenset[Reason]
    #: Why some elements could not be traced.
    lost: str | None
    #: Derives from data that is neither the batch nor the model, and so may hide examples.
    foreign: bool
    #: Derives from random numbers drawn in this step.
    noise: bool
    #: Holds 0, 1, 2, ..., so its values are known without asking the device.
    ramp: bool
    #: Derives from the batch's data. A generator's output has examples, but no samples.
    sampled: bool

    def with_layout(self, layout: Layout) -> "Label":
        return label(layout, self.coupled, self.lost, self.foreign, self.noise, sampled=self.sampled)

    def with_coupling(self, reason: Reason) -> "Label":
        return label(self.layout, self.coupled | {reason}, self.lost, self.foreign, self.noise, sampled=self.sampled)


_labels: "weakref.WeakValueDictionary[Any, Label]" = weakref.WeakValueDictionary()


@memoized
def label(
    layout: Layout = FREE,
    coupled: frozenset[Reason] = frozenset(),
    lost: str | None = None,
    foreign: bool = False,
    noise: bool = False,
    ramp: bool = False,
    sampled: bool = False,
) -> Label:
    """The label with these fields."""
    fields = layout, coupled, lost, foreign, noise, ramp, sampled
    return _labels.setdefault(fields, Label(*fields))


class Operand(NamedTuple):
    """A tensor argument."""

    position: int
    label: Label
    geometry: Geometry
    nbytes: int
    differentiable: bool


class Call(NamedTuple):
    """An operator, its arguments with `Operand`s for tensors, and each output's geometry and storage size."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    outputs: tuple[tuple[Geometry, int] | None, ...]


class NeedsValues(Exception):
    """Ownership depends on the values of an index, which a `Call` does not hold."""


class Argument:
    """A tensor argument as the operator tables see it."""

    def __init__(self, operand: Operand, tensor: Tensor | None) -> None:
        self.operand, self.tensor = operand, tensor
        self.shape, self.ndim = tuple(operand.geometry.shape), len(operand.geometry.shape)
        self.owners = read(operand.label.layout, operand.geometry)

    @property
    def ids(self) -> Ids:
        """An id for each element, at size 1 along the dimensions where the owner does not change."""
        return self.owners.expanded(self.shape)

    def varies(self, *dims: int) -> bool:
        """Whether the owner changes along any of `dims`."""
        return any(dim % self.ndim in self.owners.dims for dim in dims) if self.ndim else False

    @property
    def is_mask(self) -> bool:
        """For an index: whether it is boolean."""
        return self.operand.geometry.itemsize == 1

    def values(self) -> Ids:
        """The tensor's values on the host, at size 1 along expanded dimensions."""
        geometry = self.operand.geometry
        if self.operand.label.ramp:
            return geometry.positions(geometry.inner_first()) // geometry.itemsize
        return host_values(self.tensor)


def host_values(tensor: Tensor | None) -> Ids:
    """Copy an index tensor to the host, at size 1 along expanded dimensions."""
    if tensor is None:
        raise NeedsValues
    return np.asarray(tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].numpy(force=True))


class BoundCall:
    """A call with its arguments by name, defaults included."""

    def __init__(self, call: Call, tensors: list[Tensor] | None = None, results: list[Any] | None = None) -> None:
        self.name = operator_name(call.operator)
        self.shapes = [output and tuple(output[0].shape) for output in call.outputs]
        self.shape: tuple[int, ...] = next((shape for shape in self.shapes if shape is not None), ())
        self.ndim, self._tensors, self._results = len(self.shape), tensors, results
        #: The tensors that the call reads, and those that it writes.
        self.inputs: list[Argument] = []
        self.written: list[Argument] = []
        self._named: dict[str, Any] = {}
        given = dict(call.kwargs)
        if (formals := _formals(call.operator)) is None:
            self._bind((call.args, tuple(given.values())), self.inputs)
        for position, (name, default, is_read, is_written) in enumerate(formals or ()):
            value = call.args[position] if position < len(call.args) else given.get(name, default)
            found: list[Argument] = []
            self._named[name] = self._bind(value, found)
            self.inputs += found if is_read else ()
            self.written += found if is_written else ()

    def _bind(self, value: Any, found: list[Argument]) -> Any:
        if isinstance(value, Operand):
            found.append(Argument(value, self._tensors[value.position] if self._tensors else None))
            return found[-1]
        return [self._bind(item, found) for item in value] if isinstance(value, tuple) else value

    def __getitem__(self, name: str) -> Any:
        return self._named[name]

    def get(self, *names: str) -> Any:
        """The first of these arguments that the operator has."""
        return next((self._named[name] for name in names if name in self._named), None)

    def output(self, index: int) -> Tensor:
        if self._results is None:
            raise NeedsValues
        return self._results[index].detach()  # type: ignore[no-any-return]

    def result(self, index: int) -> Ids:
        """The values of one output, on the host."""
        return host_values(self._results[index] if self._results else None)


@functools.cache
def _formals(operator: Any) -> list[tuple[str, Any, bool, bool]] | None:
    """For each argument in the operator's schema: its name, its default, and whether it is read and written."""
    if (schema := torch_internals.schema(operator)) is None:
        return None
    return [
        (a.name, a.default_value, not (a.is_out and a.kwarg_only), a.alias_info is not None and a.alias_info.is_write)
        for a in schema.arguments
    ]


@functools.cache
def tags(operator: Any) -> frozenset[Any]:
    return frozenset(getattr(operator, "tags", ()))


@functools.cache
def operator_name(operator: Any) -> str:
    """`add` for every overload of `aten::add` and `aten::add_`. Other namespaces keep their prefix."""
    name = str(operator.name()).partition(".")[0].removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def is_view(operator: Any) -> bool:
    """Whether the operator's outputs share their input's memory without writing to it."""
    declared = getattr(operator, "is_view", False) or torch.Tag.inplace_view in tags(operator)
    return declared or operator_name(operator) in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
