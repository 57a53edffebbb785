"""One rank's side of an optimizer step, while it is still on the device."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pergrad.backward.options import Reduction
from lightning_pergrad.base.containers import map_batch
from lightning_pergrad.base.reasons import Reason
from lightning_pergrad.engine.result import BatchResult
from lightning_pergrad.factors.devices import index_of
from lightning_pergrad.monitor.batches import Ids
from lightning_pergrad.stats.inputs import Inputs
from lightning_pergrad.tracking.candidates import Kept


class NamedValues(NamedTuple):
    """A number for each of some parameters."""

    names: tuple[str, ...]
    values: Tensor

    def without(self, names: Collection[str]) -> "NamedValues":
        rows = tuple(row for row, name in enumerate(self.names) if name not in names)
        values = self.values.index_select(0, index_of(rows, self.values.device)) if rows else self.values[:0]
        return NamedValues(tuple(self.names[row] for row in rows), values)


@dataclass(frozen=True)
class Part:
    """What one micro-batch gave to one optimizer step."""

    result: BatchResult
    #: What the loss had been multiplied by when it was watched, and its value then.
    factor: Tensor | float
    loss: Tensor | None
    ids: Ids
    inputs: Inputs
    #: Examples that may be shown later.
    kept: Kept | None
    #: With `save_batches`, the batch as it was before the step.
    copy: Any
    #: How the loss pools the examples, where the loop knows that better than the settings.
    reduction: Reduction | None = None
    #: Whether the loss reads a part of the batch that the model does not.
    supervised: bool = False

    @property
    def unit(self) -> Tensor | float:
        """All that multiplied the loss: the loss scale, over the number of micro-batches."""
        return self.factor if self.result.loss_scale is None else self.result.loss_scale.abs() * self.factor


@dataclass(frozen=True)
class RankStep:
    parts: tuple[Part, ...]
    #: The parameters that have a gradient, but none from these micro-batches.
    missed: Mapping[str, Reason]
    #: The squared norm of this rank's piece of each `.grad`, as the last backward pass left it.
    totals: NamedValues
    #: If some are sharded, the number of ranks that hold each of those pieces.
    copies: tuple[int, ...]
    #: The same for whatever was in `.grad` without having been measured.
    strays: tuple[NamedValues, ...]
    #: Whether a hook works on `.grad` during the backward pass.
    hooked: bool

    @property
    def size(self) -> int:
        return sum(part.result.size for part in self.parts)

    def example_weight(self, part: Part, reduction: Reduction) -> Tensor | float:
        """An example's share over its gradient. Scaled to sum to 1 over the step, this is its weight."""
        return part.unit / {"mean": part.result.size, "sum": 1, "step_mean": self.size}[part.reduction or reduction]

    def uncovered(self) -> dict[str, Reason]:
        """This waits for the device if there were checks."""
        found = (part.result.resolved().uncovered for part in self.parts)
        return dict(self.missed) | {name: reason for each in found for name, reason in each.items()}

    def names(self) -> frozenset[str]:
        """The parameters that have a gradient, or had one when it arrived."""
        return frozenset(self.totals.names).union(*(part.result.names for part in self.parts))

    def slow(self) -> dict[str, str]:
        return {name: ", ".join(sorted(nodes)) for part in self.parts for name, nodes in part.result.slow.items()}

    def coupled(self) -> frozenset[Reason]:
        return frozenset().union(*(part.result.coupling.reasons() for part in self.parts))

    def without_batches(self) -> "RankStep":
        """What the statistics need."""
        parts = tuple(dataclasses.replace(part, kept=None, copy=None) for part in self.parts)
        return dataclasses.replace(self, parts=parts)

    def sent_to_host(self) -> tuple["RankStep", dict[torch.device, torch.Event]]:
        """Start copying every tensor to the host. The copies may be read once the events have happened."""
        devices: set[torch.device] = set()

        def send(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.is_cpu:
                return value
            devices.add(value.device)
            return value.to("cpu", non_blocking=True)

        copy, events = map_batch(send, self), {}
        for device in devices:
            events[device] = torch.Event(device)
            events[device].record(torch.accelerator.current_stream(device))
        return copy, events
