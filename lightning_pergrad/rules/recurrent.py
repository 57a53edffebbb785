"""LSTMs, GRUs and plain RNNs that run as one fused operator.

Their weights are linear layers that are used at every time step, but the operator keeps the gradients at the gates to
itself. So each layer runs once more, with its input weights applied outside and the identity in their place. The
gradient of that run's input is the gradient at the gates, at a cost that does not grow with the number of examples.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.factors import Factor, Outer
from lightning_pergrad.factors.devices import on_device
from lightning_pergrad.rules.rows import row_owners
from lightning_pergrad.rules.use import Decline, Use, padded_apart, reads_all_outputs, register_rule
from lightning_pergrad.tracing.owners import Ids, Owners

#: By cuDNN's numbers.
_KERNELS: list[Any] = [torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru]
_GATES = [1, 1, 4, 3]
_LSTM, _GRU = 2, 3


class Weights(NamedTuple):
    """The weights of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


class Application(NamedTuple):
    """The rows that one weight was applied to, and the gradient of the result."""

    rows: Tensor
    grads: Tensor


@dataclass(frozen=True)
class Sequences:
    """Rows in the order of a `PackedSequence`: time step `t` has one for each of the first `sizes[t]` sequences."""

    sizes: Sequence[int]
    #: Each row's time step and sequence, each time step's first row, and each sequence's length.
    times: Ids
    columns: Ids
    starts: Ids
    lengths: Ids

    @classmethod
    def of(cls, sizes: Sequence[int]) -> "Sequences":
        times, starts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum([0, *sizes[:-1]])
        columns = np.arange(len(times)) - starts[times]
        return cls(sizes, times, columns, starts, np.bincount(columns))

    def reversed(self, rows: Tensor) -> Tensor:
        return rows[on_device(self.starts[self.lengths[self.columns] - 1 - self.times] + self.columns, rows.device)]

    def last(self, rows: Tensor) -> Tensor:
        """The last row of each sequence."""
        return rows[on_device(self.starts[self.lengths - 1] + np.arange(len(self.lengths)), rows.device)]

    def delayed(self, first: Tensor, rows: Tensor) -> Tensor:
        """For each row, the one before it in its sequence."""
        before = np.where(self.times > 0, len(first) + self.starts[self.times - 1], 0) + self.columns
        return torch.cat([first, rows]).index_select(0, on_device(before, rows.device))

    def advanced(self, rows: Tensor) -> Tensor:
        """For each row, the one after it in its sequence, or else zeros."""
        return self.reversed(self.delayed(torch.zeros_like(rows[: self.sizes[0]]), self.reversed(rows)))

    def run(self, mode: int, gates: Tensor, states: list[Tensor], weights: Weights) -> list[Tensor]:
        """The output rows and the last states of one layer, from what its input adds to the gates."""
        bias = weights.hidden_bias
        parameters = [torch.eye(gates.shape[1], dtype=gates.dtype, device=gates.device), weights.hidden]
        parameters += [] if bias is None else [torch.zeros_like(bias), bias]
        first = [state[None] for state in states]
        arguments = first if mode == _LSTM else first[0], parameters, bias is not None, 1, 0.0, True, False
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
            if self.sizes[0] == self.sizes[-1]:
                output, *last = _KERNELS[mode](gates.unflatten(0, (-1, self.sizes[0])), *arguments, False)
            else:
                output, *last = _KERNELS[mode](gates, torch.tensor(self.sizes, device="cpu"), *arguments)
        return [output.flatten(0, -2), *(state[0] for state in last)]


class Rerun:
    """One layer in one direction, run again with its gates as a tensor that autograd can give the gradient of."""

    def __init__(self, mode: int, sequences: Sequences, rows: Tensor, states: list[Tensor], weights: Weights) -> None:
        self.mode, self.sequences, self.rows, self.first, self.weights = mode, sequences, rows, states[0], weights
        self.gates = F.linear(rows, weights.input, weights.input_bias).requires_grad_()
        if weights.projection is None:
            self.output, *self.last = sequences.run(mode, self.gates, states, weights)
            return
        # To show what the projection is applied to, this is the plain LSTM whose hidden weight includes it.
        plain = weights._replace(hidden=weights.hidden @ weights.projection)
        from_first = F.pad(F.linear(self.first, weights.hidden), (0, 0, 0, len(rows) - len(self.first)))
        states = [torch.zeros_like(states[1]), states[1]]
        self.unprojected, _, last_cell = sequences.run(mode, self.gates + from_first, states, plain)
        self.output = F.linear(self.unprojected, weights.projection)
        self.last = [sequences.last(self.output), last_cell]

    def products(self, gate_grads: Tensor, output_grads: Tensor | None) -> dict[str, Application]:
        """By the names in `Weights`."""
        weights, hidden = self.weights, self.sequences.delayed(self.first, self.output.detach())
        hidden_grads, width = gate_grads, hidden.shape[1]
        if self.mode == _GRU:  # The reset gate multiplies the hidden state's part of the candidate.
            bias = None if weights.hidden_bias is None else weights.hidden_bias[:width]
            reset = F.linear(hidden, weights.hidden[:width], bias).add_(self.gates.detach()[:, :width]).sigmoid_()
            hidden_grads = torch.cat([gate_grads[:, : 2 * width], gate_grads[:, 2 * width :] * reset], 1)
        products = {"input": Application(self.rows.detach(), gate_grads), "hidden": Application(hidden, hidden_grads)}
        if weights.projection is not None:  # Its result also goes into the next time step.
            grads = self.sequences.advanced(gate_grads) @ weights.hidden
            grads = grads if output_grads is None else grads + output_grads
            products["projection"] = Application(self.unprojected.detach(), grads)
        return products


def _products(
    mode: int,
    sequences: Sequences,
    rows: Tensor,
    states: list[Tensor],
    weights: list[Weights],
    reverse: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> list[dict[str, Application]]:
    """The products of each of `weights`.

    Args:
        states: The first hidden state and, for an LSTM, the first cell state, each with a slice for each of `weights`.
        reverse: For each direction of a layer, whether it runs backwards.
        grads: The gradients of the output rows, and of the last states in the form of `states`.
    """
    runs = []
    with torch.enable_grad():
        for layer in range(0, len(weights), len(reverse)):
            outputs = []
            for index, backwards in enumerate(reverse, layer):
                inputs = sequences.reversed(rows) if backwards else rows
                runs.append(Rerun(mode, sequences, inputs, [state[index] for state in states], weights[index]))
                outputs.append(sequences.reversed(runs[-1].output) if backwards else runs[-1].output)
            rows = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
        results = [rows, *map(torch.stack, zip(*(run.last for run in runs), strict=True))]
        known = [(y, grad.reshape(y.shape)) for y, grad in zip(results, grads, strict=False) if grad is not None]
        wanted = [tensor for run in runs for tensor in (run.gates, run.output)]
        found = torch.autograd.grad([y for y, _ in known], wanted, [grad for _, grad in known], allow_unused=True)
    return [run.products(*pair) for run, *pair in zip(runs, found[::2], found[1::2], strict=True)]


def _factor(use: Use, products: dict[str, Application], owners: Owners, name: str) -> Factor:
    """The factor of the weight that has this `name` in `Weights`."""
    rows, grads = products[name.removesuffix("_bias")]

    def rule(use: Use) -> Factor:
        if name.endswith("_bias"):
            return use.summed(grads, grads.shape[1:])
        return Outer(use.by_example(grads), use.by_example(rows))

    return padded_apart(use.with_output(grads, owners), rule)


def _row_owners(use: Use, sequences: Sequences, dim: int, count: int) -> Owners:
    """The owners of the rows, from an output that has the sequences along `dim` in `count` entries."""
    if (owners := row_owners(use.owners, (dim,))) is None:
        raise Decline("one of its sequences belongs to several examples")
    return Owners(np.broadcast_to(owners.expanded([count]), count)[sequences.columns, None])


def _one_layer(use: Use) -> tuple[dict[str, Application], Owners]:
    inputs = use.saved("input").detach()
    sequences = Sequences.of([inputs.shape[1]] * inputs.shape[0])
    owners = _row_owners(use, sequences, use.grad_output.ndim - 2, inputs.shape[1])
    weights = Weights(*(use.saved(f"weight{k}").detach() for k in range(4 if use.saved("has_biases") else 2)))
    states = [use.saved(name).detach()[None] for name in ("hx_", "cx_")]
    reverse = [use.saved("reverse")]
    return _products(_LSTM, sequences, inputs.flatten(0, 1), states, [weights], reverse, use.outputs.grads)[0], owners


@register_rule("MkldnnRnnLayerBackward0")
@reads_all_outputs
def lstm_layer(use: Use) -> Factor:
    """One layer of an LSTM in one direction, on a CPU."""
    if not 1 <= use.index <= 4:
        raise Decline("the parameter is an input or a state of the LSTM")
    return _factor(use, *use.outputs.once(_one_layer, use), Weights._fields[use.index - 1])


def _weight_names(use: Use) -> tuple[str, ...]:
    """The names of the weights that each layer has in each direction, in their order."""
    count: int = use.saved("weight_stride0")
    return Weights._fields[: count - count % 2] + ("projection",) * (count % 2)


def _weights(use: Use) -> list[Weights]:
    """Under autocast the operator is given each weight as a column, so the shapes come from its settings."""
    names, flat, width = _weight_names(use), use.saved("weight"), use.saved("hidden_size")
    gates = _GATES[use.saved("mode")] * width
    shapes = {"input": (gates, -1), "hidden": (gates, -1), "projection": (-1, width)}
    return [
        Weights(**{name: flat[k].detach().reshape(shapes.get(name, (-1,))) for k, name in enumerate(names, start)})
        for start in range(0, len(flat), len(names))
    ]


def _all_layers(use: Use) -> tuple[list[dict[str, Application]], Owners]:
    inputs, grads, mode = use.saved("input").detach(), list(use.outputs.grads[:3]), use.saved("mode")
    is_rows, dim = use.grad_output is grads[0], 1
    if sizes := use.saved("batch_sizes"):
        dim = 0 if is_rows else 1
    elif use.saved("batch_first"):
        inputs, dim = inputs.transpose(0, 1), int(not is_rows)
        grads[0] = None if grads[0] is None else grads[0].transpose(0, 1)
    sequences = Sequences.of(sizes or [inputs.shape[1]] * inputs.shape[0])
    owners = _row_owners(use, sequences, dim, use.grad_output.shape[dim])
    states = [use.saved(name).detach() for name in ("hx", "cx")[: 1 + (mode == _LSTM)]]
    reverse = [False, True][: 1 + use.saved("bidirectional")]
    return _products(mode, sequences, inputs.flatten(0, -2), states, _weights(use), reverse, grads), owners


@register_rule("CudnnRnnBackward0", "MiopenRnnBackward0")
@reads_all_outputs
def recurrent_stack(use: Use) -> Factor:
    """All layers of an LSTM, a GRU or a plain RNN, on a GPU."""
    names, depth = _weight_names(use), use.saved("num_layers")
    layer, position = divmod(use.index - 1, len(names))
    if not 0 <= layer < depth * (1 + use.saved("bidirectional")):
        raise Decline("the parameter is an input or a state of the RNN")
    if depth > 1 and use.saved("dropout") and use.saved("train"):
        # They are in the reserve, whose layout is cuDNN's secret. Backward sums over examples before it returns.
        raise Decline("cuDNN does not show the dropout masks between an RNN's layers")
    products, owners = use.outputs.once(_all_layers, use)
    return _factor(use, products[layer], owners, names[position])


def _gate_gradients(use: Use) -> Any:
    return use.node(*use.outputs.grads)


@register_rule("ThnnFusedLstmCellBackward0", "ThnnFusedGruCellBackward0")
@reads_all_outputs
def recurrent_cell(use: Use) -> Factor:
    """A cell on a GPU takes its two products as inputs, and adds a bias to each."""
    if use.index < 3 or (grads := use.outputs.once(_gate_gradients, use)[use.index - 3]) is None:
        raise Decline("only the biases of a cell whose products need gradients have a rule")
    return use.with_output(grads, use.owners).summed(grads)
