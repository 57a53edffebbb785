"""A graph, compiled once more with our reductions in its backward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pergrad.backward import sketches
from lightning_pergrad.backward.gradient_sketches import SIDE
from lightning_pergrad.backward.sandbox import streams_rewound
from lightning_pergrad.base import dynamo_internals
from lightning_pergrad.base.reasons import Cause, Unmeasurable, first_line
from lightning_pergrad.compiled import inside, parcel
from lightning_pergrad.compiled.inside import GraphEffect, InnerPass
from lightning_pergrad.compiled.request import Request
from lightning_pergrad.compiled.symbols import Symbols, sizes_of
from lightning_pergrad.factors import devices


class Variant:
    """Serves one `request`, at the sizes of `args` and at any others for which it can be shown to hold.

    Making one rehearses the graph on fake tensors, and raises `Unmeasurable` if it cannot be measured inside.
    """

    def __init__(
        self,
        module: torch.fx.GraphModule,
        dynamic: Mapping[int, frozenset[int]],
        request: Request,
        size: int,
        args: Sequence[Any],
    ) -> None:
        self.module, self.request, self._dynamic, self._size = module, request, dynamic, size
        self._first, self._confirmed = (size, *sizes_of(args, dynamic)), set[int]()
        if request.by_token:  # No owners in the graph depend on the number of documents.
            self._confirmed.add(len(self._first) - 2)
        self._symbols = Symbols(args, dynamic)
        self._devices = {arg.device for arg in args if isinstance(arg, Tensor)}
        for device in self._devices if request.options.features else ():
            sketches.signs(device)  # It is cached, and must not be made as a fake.
        self.table_device = args[request.measured[0]].device if request.table_rows else None
        self.effect, self.parcel, self._is_any_batch = self._rehearse(self._symbols, size, args, inside.rehearse)
        #: Takes the graph's inputs and the sinks. `None` if the user's own graph will do.
        self.function: Callable[..., Any] | None = None
        #: Which edge of the compiled node each input has, once that is known.
        self.edges: dict[int, int] | None = None

    def _rehearse(
        self, stand_ins: Symbols, size: int, args: Sequence[Any], backward: Callable[[InnerPass], Any]
    ) -> tuple[GraphEffect, parcel.Parcel | None, bool]:
        fakes = stand_ins.fakes()
        try:
            with (
                streams_rewound(self._devices),
                dynamo_internals.compiling(),
                stand_ins.faking(),
                devices.for_compiler(),
            ):
                inner = InnerPass(self.module, self.request, size, fakes, *self._tables())
                found = backward(inner)
        except Unmeasurable:
            raise
        except Exception as error:
            raise Unmeasurable(Cause.NOT_FAKE, first_line(error)) from error
        storages = [id(arg.untyped_storage()) for arg in args if isinstance(arg, Tensor)]
        if any(storages.count(id(args[position].untyped_storage())) > 1 for position, _ in inner.effect.written):
            raise Unmeasurable(Cause.NOT_FAKE, "it writes to inputs that share memory")
        return inner.effect, found, inner.has_symbolic_size

    def _tables(self) -> list[Tensor]:
        """While faking, a stand-in for the projection's table, if the graph takes one."""
        shape, device = (2, self.request.table_rows, SIDE), self.table_device
        return [] if device is None else [torch.empty(shape, dtype=torch.float32, device=device)]

    def compile(self, backend: Callable[..., Any]) -> None:
        """Have the user's backend compile both passes now, so that neither can fail later."""
        if self.parcel is None and not self.effect.extra_outputs:
            return
        inputs = self._symbols.fakes()
        count, sinks = len(inputs), self._symbols.sinks(self.parcel.tensors if self.parcel else ())
        with self._symbols.faking():
            tables = self._tables()

        # No cache can hash a call of this closure, so none keeps the graph. Inductor's own goes by the operators.
        def measured(*inputs: Any) -> list[Any]:
            return inside.measured(self.module, self.request, self._size, count, *inputs)

        outputs = len(self.effect.outputs) + self.effect.extra_outputs + bool(sinks)
        module = dynamo_internals.graph_of_one_call(measured, self.module, count, len(sinks), len(tables), outputs)
        with (
            streams_rewound(self._devices),
            dynamo_internals.compiling(),
            self._symbols.compiling(),
            devices.for_compiler(),
        ):
            self.function = backend(module, [*inputs, *sinks, *tables])

    def values_at(self, size: int, args: Sequence[Any]) -> dict[Any, int] | None:
        """What each symbol is at the sizes of `args`, if this variant holds there."""
        sizes = sizes_of(args, self._dynamic)
        if (values := self._symbols.values(sizes)) is None or not (size == self._size or self._is_any_batch):
            return None
        # Equal sizes can make owners look regular by chance, so each must be seen to change once without harm.
        changed = {k for k, (new, old) in enumerate(zip((size, *sizes), self._first, strict=True)) if new != old}
        if changed - self._confirmed:
            if self._rehearse(Symbols(args, self._dynamic), size, args, lambda _: None)[0] != self.effect:
                return None
            self._confirmed |= changed if self.effect.holds_at_any_size else set()
        return values
