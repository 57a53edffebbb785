"""A hashable description of one operator call: everything that ownership depends on, and nothing else."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_pergrad.ownership.layout import FREE, Geometry, Layout, read
from lightning_pergrad.ownership.owners import Ids, memoized


@dataclass(frozen=True, eq=False)
class Label:
    """What is known about a storage. Made by `label`, so that equal labels are nearly always one object."""

    layout: Layout
    #: The ways in which examples have influenced each other on the way here.
    coupled: frozenset[str]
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


@memoized
def label(
    layout: Layout = FREE,
    coupled: frozenset[str] = frozenset(),
    lost: str | None = None,
    foreign: bool = False,
    noise: bool = False,
    ramp: bool = False,
    sampled: bool = False,
) -> Label:
    """The label with these fields."""
    return Label(layout, coupled, lost, foreign, noise, ramp, sampled)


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
        self.ids = self.owners.ids

    def varies(self, *dims: int) -> bool:
        """Whether the owner changes along any of `dims`."""
        return any(self.ids.shape[dim] > 1 for dim in dims) if self.ndim else False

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
        schema = getattr(call.operator, "_schema", None)
        if schema is None:
            self._bind((call.args, tuple(given.values())), self.inputs)
        for position, formal in enumerate(schema.arguments if schema else ()):
            value = call.args[position] if position < len(call.args) else given.get(formal.name, formal.default_value)
            found: list[Argument] = []
            self._named[formal.name] = self._bind(value, found)
            if not (formal.is_out and formal.kwarg_only):
                self.inputs += found
            if formal.alias_info is not None and formal.alias_info.is_write:
                self.written += found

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

    def result(self, index: int) -> Ids:
        """The values of one output, on the host."""
        return host_values(self._results[index] if self._results else None)


@memoized
def operator_name(operator: Any) -> str:
    """`add` for every overload of `aten::add` and `aten::add_`. Other namespaces keep their prefix."""
    name = str(operator.name()).partition(".")[0].removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")
