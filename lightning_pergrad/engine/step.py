"""`capture`: per-example gradients in any training loop."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_pergrad.engine.flat import FlatShard
from lightning_pergrad.engine.options import DEFAULT_MAX_BYTES, Options, Reduction, check_count, in_bytes
from lightning_pergrad.engine.parameters import Model, layer_of, named_tensors
from lightning_pergrad.engine.recorder import Recorder
from lightning_pergrad.engine.results import LayerResults, Results, Snapshot
from lightning_pergrad.ownership.batch import batch_size_of, tensors_in


class Step(Results):
    """One batch being measured. Made by `capture`; its results stay readable after the block."""

    def __init__(
        self, model: Model, batch: Any, options: Options, on_layer: Callable[[str, Results], None] | None
    ) -> None:
        tensors = named_tensors(model)
        if any(isinstance(tensor, FlatShard) for tensor in tensors.values()) and options.grads:
            raise ValueError("grads=True needs whole parameters, and FullyShardedDataParallel has flattened these.")
        if options.grads:
            refuse_too_large(tensors, options.size, options.max_bytes)
        self._on_layer, self._entered = on_layer, False
        self._recorder = Recorder(model, tensors, batch, options, self._report_layer if on_layer else None)

    def __enter__(self) -> "Step":
        if self._entered:
            raise RuntimeError("A step measures one batch. Call capture again for the next.")
        self._entered = True
        self._recorder.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._recorder.close()

    def backward(self, loss: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
        """Run `loss.backward(gradient, **options)` and measure it. Several calls add up."""
        self._check(loss)
        self._recorder.backward(loss, gradient, **options)

    def watch(self, loss: Tensor) -> Tensor:
        """Measure `loss` when something else backpropagates it, and return it.

        A factor applied to a scalar loss after this call, such as a `GradScaler`'s, is undone in the results.
        """
        self._check(loss)
        self._recorder.watch(loss)
        return loss

    @property
    def coupled(self) -> list[str]:
        """Why the examples influence each other, if they do: shares are then exact, but not each example's alone."""
        return self._recorder.coupled()

    def _check(self, loss: Tensor) -> None:
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss must be a tensor, not {type(loss).__name__}.")
        if not self._recorder.is_open:
            raise RuntimeError("Run the forward and backward passes inside the `with capture(...)` block.")

    def _snapshot(self) -> Snapshot:
        recorder, options = self._recorder, self._recorder.options
        entries, uncovered = recorder.ledger.settle()
        if not (recorder.passes or uncovered):
            raise RuntimeError(
                "Nothing was measured yet: call step.backward(loss), or step.watch(loss) before backward."
            )
        scale = options.size if options.reduction == "mean" else 1
        return Snapshot(entries, uncovered, scale if recorder.seed is None else scale / recorder.seed.float(), options)

    def _report_layer(self, layer: str) -> None:
        whole = self._snapshot()
        entries = {name: entry for name, entry in whole.entries.items() if layer_of(name) == layer}
        uncovered = {name: reason for name, reason in whole.uncovered.items() if layer_of(name) == layer}
        if self._on_layer is not None and (entries or uncovered):
            self._on_layer(layer, LayerResults(Snapshot(entries, uncovered, whole.scale, whole.options)))


def refuse_too_large(tensors: dict[str, Tensor], count: int, max_bytes: int) -> None:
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
    reduction: Reduction = "mean",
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

    Args:
        model: A module, or a dict of the bare tensors to measure.
        batch: The batch's tensors, alone or in tuples, lists, dicts and dataclasses.
        batch_size: The number of examples. Without `batch`, data that enters the model must have this many along
            `batch_dim`. With it, tensors of another size are not counted as examples.
        batch_dim: The dimension along which the batch's tensors have their examples.
        reduction: Whether the loss is a `"mean"` or a `"sum"` over examples.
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
    size = batch_size_of(batch, batch_dim) if batch_size is None else batch_size
    options = Options(
        size, reduction, batch_dim, grads, elementwise, cosines, gram, fallback, several_backwards, max_bytes
    )
    if batch is not None and not any(t.shape[batch_dim : batch_dim + 1] == (size,) for t in tensors_in(batch)):
        raise ValueError(f"batch_size is {size}, but no tensor in the batch has that size along dimension {batch_dim}.")
    return Step(model, batch, options, on_layer)
