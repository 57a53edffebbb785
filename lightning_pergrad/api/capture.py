"""`capture`: per-example gradients in any training loop."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_pergrad.api.batch_statistics import CaptureSettings, LayerResults, Results
from lightning_pergrad.backward.options import (
    DEFAULT_MAX_BYTES,
    Options,
    Reduction,
    check_count,
    check_reduction,
    in_bytes,
)
from lightning_pergrad.base.fsdp_internals import FlatShard
from lightning_pergrad.batch.description import Batch, BatchFormat, Examples
from lightning_pergrad.batch.reading import read_batch
from lightning_pergrad.engine.history import ModelHistory
from lightning_pergrad.engine.model import MeasuredModel
from lightning_pergrad.engine.parameters import Model, contents, layer_of
from lightning_pergrad.engine.result import BatchResult
from lightning_pergrad.engine.session import Session
from lightning_pergrad.engine.trial_step import require_known_torch

#: By model, or for a dict of tensors by its first.
_histories = WeakIdKeyDictionary()


class Step(Results):
    """One batch being measured. Made by `capture`; its results stay readable after the block."""

    def __init__(
        self,
        model: Model,
        batch: Batch,
        options: Options,
        reduction: Reduction | None,
        on_layer: Callable[[str, Results], None] | None = None,
    ) -> None:
        tensors, own = contents(model)
        super().__init__(CaptureSettings(options, reduction, tensors))
        if (options.grads or options.elementwise) and any(isinstance(t, FlatShard) for t in tensors.values()):
            raise ValueError("This result needs whole parameters, and FullyShardedDataParallel has flattened these.")
        if options.grads:
            refuse_too_large(tensors, batch.size, options.max_bytes)
        key = model if isinstance(model, nn.Module) else next(iter(tensors.values()), self)
        if (history := _histories.get(key)) is None:
            require_known_torch()
            history = _histories[key] = ModelHistory()
        history.checks.read(wait=False)
        self._model = MeasuredModel(model, tensors)
        self._opening: tuple[Batch, list[Tensor]] | None = batch, own
        self._layers = None if on_layer is None else _LayerReports(functools.partial(self._report_layer, on_layer))
        self._session = Session(self._model, history, batch.size, options, listener=self._layers)
        self._final: BatchResult | None = None

    def __enter__(self) -> "Step":
        if self._opening is None:
            raise RuntimeError("A step measures one batch. Call capture again for the next.")
        opening, self._opening = self._opening, None
        self._session.open(*opening)
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()
        self._model.close()
        if self._layers is not None:
            self._layers.close()

    def backward(self, loss: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
        """Run `loss.backward(gradient, **options)` and measure it. Several calls add up."""
        self._check(loss)
        self._session.backward(loss, gradient, **options)

    def watch(self, loss: Tensor) -> Tensor:
        """Measure `loss` when something else backpropagates it, and return it.

        A factor applied to a scalar loss after this call, such as a `GradScaler`'s, is undone in the results.
        """
        self._check(loss)
        self._session.watch(loss)
        return loss

    @property
    def coupled(self) -> list[str]:
        """Why the examples influence each other, if they do: shares are then exact, but not each example's alone."""
        return sorted(map(str, self._session.result().coupling.reasons()))

    def _check(self, loss: Tensor) -> None:
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss must be a tensor, not {type(loss).__name__}.")
        if not self._session.is_open:
            raise RuntimeError("Run the forward and backward passes inside the `with capture(...)` block.")

    def _result(self) -> BatchResult:
        result = self._session.result() if self._final is None else self._final
        if not (self._session.passes or result.uncovered):
            raise RuntimeError(
                "Nothing was measured yet: call step.backward(loss), or step.watch(loss) before backward, "
                "inside the block."
            )
        self._final = None if self._session.is_open else result
        return result

    def _report_layer(self, on_layer: Callable[[str, Results], None], layer: str) -> None:
        if result := self._session.result({name for name in self._request.tensors if layer_of(name) == layer}):
            on_layer(layer, LayerResults(self._request, result))


class _LayerReports:
    """Calls `report` with a layer's name once the running pass has accumulated into all of its parameters."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report: Callable[[str], None] | None = report
        self._due: Counter[str] = Counter()
        self._handles: dict[Any, Any] = {}

    def before_pass(self) -> None:
        self._due.clear()

    def expect(self, nodes: Mapping[str, Any]) -> None:
        for name, node in nodes.items():
            self._due[layer_of(name)] += 1
            if node not in self._handles:
                self._handles[node] = node.register_hook(functools.partial(self._accumulated, layer_of(name)))

    def after_pass(self) -> None:
        pass

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()
        self._report = None

    def _accumulated(self, layer: str, *_: Any) -> None:
        self._due[layer] -= 1
        if not self._due[layer] and self._report is not None:
            self._report(layer)


def refuse_too_large(tensors: Mapping[str, Tensor], count: int, max_bytes: int) -> None:
    """Raise if `count` full gradients would not fit."""
    trained = [tensor for tensor in tensors.values() if tensor.requires_grad and not nn.parameter.is_lazy(tensor)]
    needed = count * sum(tensor.numel() * max(4, tensor.element_size()) for tensor in trained)
    if needed > max_bytes:
        raise MemoryError(
            f"{count} full gradients would take {in_bytes(needed)}, over the limit of "
            f"{in_bytes(max_bytes)}. Use a smaller batch or fewer parameters, or raise max_bytes."
        )


def capture(
    model: Model,
    batch: Any = None,
    *,
    batch_size: int | None = None,
    batch_dim: int = 0,
    packed: bool = False,
    examples: Examples = None,
    reduction: Reduction | None = None,
    grads: bool = False,
    elementwise: bool = False,
    cosines: bool = False,
    gram: bool = False,
    fallback: bool = True,
    several_backwards: bool = False,
    max_bytes: int = DEFAULT_MAX_BYTES,
    on_layer: Callable[[str, Results], None] | None = None,
) -> Step:
    """Measure per-example gradients during the forward and backward passes inside a `with` block.

    ```python
    with capture(model, (x, y)) as step:
        step.backward(loss_fn(model(x), y))
    print(step.norms, step.variance)
    ```

    Args:
        model: A module, or a dict of the bare tensors to measure.
        batch: The batch's tensors, alone or in tuples, lists, dicts and dataclasses, or a batch of graphs.
        batch_size: The number of examples. Without `batch`, data that enters the model must have this many along
            `batch_dim`. With it, tensors of another size are not counted as examples.
        batch_dim: The dimension along which the batch's tensors have their examples.
        packed: Whether the examples are the documents of packed rows, as `position_ids` or `cu_seqlens` mark them.
        examples: For a batch of any other form, a function of it that gives a dict from tensors to the example of each
            of their rows, such as `lambda batch: {batch["points"]: batch["cloud"]}`.
        reduction: Whether the loss is a `"mean"` or a `"sum"` over examples. By default that is read from its graph.
        grads: Also keep the full gradients, as `step.grads`.
        elementwise: Also compute `step.element_variances` and `step.snr`.
        cosines: Also compute `step.cosines`.
        gram: Also compute `step.gram`.
        fallback: Whether an operation without a rule takes the slow, exact path or is left uncovered.
        several_backwards: Keep factors to the end of the block, so that several backward calls can add up in a large
            model without `retain_graph`.
        max_bytes: The most memory that full gradients may take.
        on_layer: Called with a layer's name and results as soon as each backward call is done with it.
    """
    check_count("batch_dim", batch_dim, 0)
    if batch is None and batch_size is None:
        raise ValueError("Pass the batch, or batch_size if the data that enters the model has its examples in rows.")
    if on_layer is not None and not callable(on_layer):
        raise TypeError(f"on_layer must be a function of a layer's name and results, not {on_layer!r}.")
    if batch_size is not None:
        check_count("batch_size", batch_size, 1)
    described = read_batch(batch, BatchFormat(batch_dim, packed, examples), batch_size)
    check_count("batch_size", size := described.size, 1)
    check_count("max_bytes", max_bytes, 0)
    check_reduction(reduction)
    if reduction == "step_mean":
        raise ValueError("reduction='step_mean' needs all the micro-batches of a step, and so a Monitor or a callback.")
    if described.is_stacked and not described.fields and batch is not None:
        raise ValueError(f"batch_size is {size}, but no tensor in the batch has that size along dimension {batch_dim}.")
    options = Options(
        grads,
        elementwise,
        cosines,
        gram,
        fallback,
        several_backwards,
        max_bytes,
        defers=on_layer is None,
        pooling=reduction is None,
    )
    return Step(model, described, options, reduction, on_layer)
