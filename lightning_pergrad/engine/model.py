"""The parameters that are measured, and how they are found in a graph."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containers import tensors_in
from lightning_pergrad.base.deepspeed_internals import is_partitioned
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.compiled import dynamo
from lightning_pergrad.compiled.trial_compile import compiler_fault
from lightning_pergrad.engine.forward import ForwardTrace
from lightning_pergrad.engine.layer_hooks import Gathered, LayerHooks
from lightning_pergrad.engine.parameters import Model, blocks_of, is_sharded
from lightning_pergrad.tracing.blocks import Block
from lightning_pergrad.tracing.layout import FREE


class MeasuredModel:
    """Names `tensors`, the parameters of `model`. It serves one batch at a time, from `begin` to `end`.

    Only a sharded model needs hooks on its layers all the time, and those last until `close`.
    """

    def __init__(self, model: Model, tensors: Mapping[str, Tensor]) -> None:
        self.model, self.tensors = model, tensors
        #: By `id`.
        self.names = dict(zip(map(id, tensors.values()), tensors, strict=True))
        self._gathered = Gathered(tensors) if any(map(is_sharded, tensors.values())) else None
        self._is_partitioned = any(map(is_partitioned, tensors.values()))
        self._layers = LayerHooks(model) if self._gathered and isinstance(model, nn.Module) else None
        #: The whole tensors that have stood in for sharded parameters, by the node at which their gradient arrives.
        self.stand_ins: dict[Any, tuple[str, Tensor]] = {}
        self._attachment: contextlib.ExitStack | None = None

    def stay_attached(self) -> None:
        """Until `close`, what is compiled on steps that are not measured serves the measured ones too."""
        if self._attachment is None and compiler_fault() is None:
            self._attachment = contextlib.ExitStack()
            self._attachment.enter_context(dynamo.attached())

    def blocks(self) -> list[Block]:
        """The modules that might run without the guard. A sharded model's need it, to name what is gathered."""
        is_whole = self._gathered is None and not self._is_partitioned
        return blocks_of(self.model) if is_whole and isinstance(self.model, nn.Module) else []

    def name_inputs(self, trace: ForwardTrace, on_stand_in: Any, inputs: Sequence[Any]) -> list[str | None]:
        """The names of the parameters among a compiled graph's inputs. The hooks of its layers are not called."""
        names = self.names
        if self._gathered is not None and isinstance(self.model, nn.Module):
            known = {id(leaf) for _, leaf in self.stand_ins.values()}
            if any(type(each) is nn.Parameter and id(each) not in known and each.requires_grad for each in inputs):
                self._find_stand_ins(self._gathered, trace, on_stand_in, "", self.model)
            names = names | {id(leaf): name for name, leaf in self.stand_ins.values() if leaf.is_leaf}
        return list(map(names.get, map(id, inputs)))

    def leaves_at(self, nodes: Iterable[Any]) -> list[Tensor]:
        if not self.stand_ins:
            return list(map(operator.attrgetter("variable"), nodes))
        return [self.stand_ins[node][1] if node in self.stand_ins else node.variable for node in nodes]

    def nodes(self) -> dict[Any, tuple[str, Tensor]]:
        """The name and the leaf of each trained parameter, by the node at which its gradient arrives."""
        trained = [
            (name, leaf)
            for name, leaf in self.tensors.items()
            if not is_sharded(leaf) and leaf.requires_grad and not nn.parameter.is_lazy(leaf)
        ]
        return {torch_internals.accumulator_of(leaf): (name, leaf) for name, leaf in trained} | self.stand_ins

    def begin(self, trace: ForwardTrace | None, batch: Batch, on_stand_in: Any) -> None:
        """Until `end`, tell `trace` what only a layer's call shows, and `on_stand_in` of each new stand-in's node."""
        if trace is not None and not batch.fields and self._layers is None and isinstance(self.model, nn.Module):
            self._layers = LayerHooks(self.model)
        if self._layers is not None:
            self._layers.listen(functools.partial(self._enter, trace, batch, on_stand_in))

    def end(self) -> None:
        self.stand_ins = {}
        if self._layers is not None and self._gathered is None:
            # A hook would keep torch's transformer layers off their fast path in validation.
            self._layers.close()
            self._layers = None
        elif self._layers is not None:
            self._layers.mute()

    def close(self) -> None:
        self.end()
        if self._attachment is not None:
            self._attachment.close()
            self._attachment = None
        if self._layers is not None:
            self._layers.close()

    def _enter(
        self, trace: ForwardTrace | None, batch: Batch, on_stand_in: Any, name: str, layer: nn.Module, inputs: Any
    ) -> None:
        try:
            with torch_internals.without_function_modes():
                if self._gathered is not None:
                    self._find_stand_ins(self._gathered, trace, on_stand_in, name, layer)
                if inputs is not None and trace is not None and trace.tracer.is_tracing and not batch.fields:
                    self._anchor(trace, batch, layer, list(tensors_in(inputs)))
        except Exception as error:
            if trace is not None:
                trace.tracer.fail(error)

    def _find_stand_ins(
        self, gathered: Gathered, trace: ForwardTrace | None, on_stand_in: Any, prefix: str, layer: nn.Module
    ) -> None:
        known = {id(leaf) for _, leaf in self.stand_ins.values()}
        leaves = [named for named in gathered.leaves(prefix, layer) if id(named[1]) not in known]
        if trace is not None:
            own = [*(leaf for _, leaf in leaves), *gathered.views(layer)]
            trace.hand_over(own).declare(own)
        for name, leaf in leaves:
            if name in self.tensors and id(leaf) not in self.names and leaf.requires_grad:
                with contextlib.nullcontext() if trace is None else trace.tracer.paused():
                    node = torch_internals.accumulator_of(leaf)
                self.stand_ins[node] = name, leaf
                on_stand_in(node, name, leaf)

    def _anchor(self, trace: ForwardTrace, batch: Batch, layer: nn.Module, tensors: list[Tensor]) -> None:
        tracer = trace.hand_over(tensors)
        for tensor in tensors:
            known, fits = tracer.labels[tensor], tensor.shape[batch.dim : batch.dim + 1] == (batch.size,)
            is_data = (known.foreign or layer is self.model) and not isinstance(tensor, nn.Parameter)
            if fits and is_data and known.layout == FREE:
                trace.hand_over(None).anchor(tensor, batch.dim)
                if batch.on_entry is not None:
                    with tracer.paused():
                        batch.on_entry(tensor)
