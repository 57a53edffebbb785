"""cuDNN's RNNs with the steps that torch takes around them, and the fused cells.

See ATen/native/cudnn/RNN.cpp, ATen/cudnn/AutocastRNN.cpp and ATen/native/cuda/RNN.cu. cuDNN reads all weights from one
flat buffer, which the operator also returns. Its dropout has a state of its own. What backward needs is in a reserve,
which backward uses up.
"""

import enum
import itertools
import types
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.pretend_cuda.kernels import ATEN, LIBRARY, aten, kernel, nothing, pull_back, unseen, widen
from tests.pretend_cuda.library import native

Mode = enum.IntEnum("Mode", ["rnn_relu", "rnn_tanh", "lstm", "gru"], start=0)
GATES = {Mode.rnn_relu: 1, Mode.rnn_tanh: 1, Mode.lstm: 4, Mode.gru: 3}
USED_UP = -1
dropout_states = {}

torch._C._has_cudnn = True
torch._use_cudnn_rnn_flatten_weight = lambda: True
torch.backends.cudnn.m._init = lambda: True
torch.backends.cudnn.rnn.m._cudnn = types.SimpleNamespace(RNNMode=Mode)
torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(torch.bfloat16)


class Settings(NamedTuple):
    """The operator's arguments after its tensors."""

    mode: int
    width: int
    projected: int
    layers: int
    batch_first: bool
    dropout: float
    train: bool
    bidirectional: bool
    batch_sizes: list[int]


# The flat buffer.


def offsets(weights):
    return [0, *itertools.accumulate(weight.numel() for weight in weights)]


def pieces(buffer, weights):
    """A column for each weight. They share the buffer's memory, but to autograd are no views of it."""
    return [
        buffer.new_empty(0).set_(buffer.untyped_storage(), start, (weight.numel(), 1))
        for start, weight in zip(offsets(weights), weights, strict=False)
    ]


def copied_to_buffer(weights, dtype):
    buffer = torch.zeros(offsets(weights)[-1], dtype=dtype, device=weights[0].device)
    columns = pieces(buffer, weights)
    for column, weight in zip(columns, weights, strict=True):
        column.copy_(weight.view_as(column))
    return buffer, columns


def find_buffer(weights):
    """The buffer in which the weights already lie, if they do."""
    buffer = torch.empty(0, dtype=weights[0].dtype, device=weights[0].device).set_(weights[0].untyped_storage())
    *starts, end = offsets(weights)
    addresses = [buffer.data_ptr() + start * buffer.itemsize for start in starts]
    if len(buffer) < end or addresses != [weight.data_ptr() for weight in weights]:
        return None
    return buffer if len(buffer) == end else buffer.narrow(0, 0, end)


def flatten_weights(weights, *_):
    buffer, columns = copied_to_buffer(weights, weights[0].dtype)
    for column, weight in zip(columns, weights, strict=True):
        weight.set_(column.view_as(weight))
    return buffer


# From torch.lstm and its like to the operator.


def dropout_state(dropout, train, device):
    if train and dropout and (native.take_rnn_reset(device.index) or device not in dropout_states):
        seed = torch.empty((), dtype=torch.long, device=device).random_().item()
        dropout_states[device] = torch._cudnn_init_dropout_state(dropout, train, seed, dtype=torch.uint8, device=device)
    return dropout_states.get(device)


def through_cudnn(mode, x, batch_sizes, states, weights, has_biases, layers, dropout, train, both, batch_first):
    hx, cx = states[0], states[1] if mode == Mode.lstm else None
    width = states[-1].shape[2]
    projected = 0 if hx.shape[2] == width else hx.shape[2]
    count = (4 if has_biases else 2) + bool(projected)
    sizes = [] if batch_sizes is None else batch_sizes.numpy().tolist()
    settings = Settings(mode, width, projected, layers, batch_first, dropout, train, both, sizes)
    buffer, state = find_buffer(weights), dropout_state(dropout, train, x.device)
    return list(aten._cudnn_rnn(x, weights, count, buffer, hx, cx, *settings, state)[:3])


def under_autocast(x, weights, count, buffer, hx, cx, *others):
    """Casts to float16, whichever dtype autocast was given."""

    def cast(tensor):
        return tensor if tensor is None or tensor.dtype == torch.float64 else tensor.half()

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)):
        if weights[0].dtype not in (torch.float16, torch.float64):
            buffer, weights = copied_to_buffer(weights, torch.float16)
        return aten._cudnn_rnn(cast(x), weights, count, buffer, cast(hx), cast(cx), *others)


LIBRARY.define(
    "through_cudnn(int mode, Tensor x, Tensor? batch_sizes, Tensor[] states, Tensor[] weights, bool has_biases,"
    " int layers, float dropout, bool train, bool bidirectional, bool batch_first) -> Tensor[]"
)
LIBRARY.impl("through_cudnn", unseen(through_cudnn), "CompositeImplicitAutograd")
ATEN.impl("_cudnn_rnn", unseen(under_autocast), "AutocastCUDA")
ATEN.impl("_cudnn_rnn_flatten_weight", unseen(flatten_weights), "CUDA")


# The arithmetic.


def lstm_cell(gates, cx):
    keep_new, keep_old, new, show = gates.chunk(4, 1)
    cy = keep_old.sigmoid() * cx + keep_new.sigmoid() * new.tanh()
    return show.sigmoid() * cy.tanh(), cy


def gru_cell(of_input, of_hidden, hx):
    (reset, update, new), (hidden_reset, hidden_update, hidden_new) = of_input.chunk(3, 1), of_hidden.chunk(3, 1)
    candidate = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return torch.lerp(candidate, hx, (update + hidden_update).sigmoid())


def step(settings, x, h, c, weights):
    gates = GATES[settings.mode] * settings.width
    biases = weights[2:4] if len(weights) > 3 else [None, None]
    of_input = F.linear(x, weights[0].view(gates, -1), biases[0])
    of_hidden = F.linear(h, weights[1].view(gates, -1), biases[1])
    if settings.mode == Mode.gru:
        return gru_cell(of_input, of_hidden, h), c
    if settings.mode != Mode.lstm:
        return (torch.relu if settings.mode == Mode.rnn_relu else torch.tanh)(of_input + of_hidden), c
    h, c = lstm_cell(of_input + of_hidden, c)
    return F.linear(h, weights[-1].view(settings.projected, -1)) if settings.projected else h, c


def one_direction(settings, steps, h, c, weights):
    outputs = []
    for x in steps:  # In a packed batch, only the first sequences take part in a step.
        new_h, new_c = step(settings, x, h[: len(x)], c[: len(x)], weights)
        h, c = torch.cat([new_h, h[len(x) :]]), torch.cat([new_c, c[len(x) :]])
        outputs.append(new_h)
    return outputs, h, c


def recur(settings, x, hx, cx, buffer, weights, count, seed):
    """The output and the last states. Only the sizes of `weights` matter."""
    flat, generator = buffer.split([weight.numel() for weight in weights]), torch.Generator().manual_seed(seed)
    steps = x.split(settings.batch_sizes) if settings.batch_sizes else x.unbind(int(settings.batch_first))
    lasts = []
    for layer in range(settings.layers):
        if layer and settings.train and settings.dropout:
            kept = [torch.rand(rows.shape, generator=generator) >= settings.dropout for rows in steps]
            steps = [rows * mask / (1 - settings.dropout) for rows, mask in zip(steps, kept, strict=True)]
        directions = []
        for order in (1, -1)[: 1 + settings.bidirectional]:
            k = len(lasts)
            outputs, *last = one_direction(settings, steps[::order], hx[k], cx[k], flat[k * count : (k + 1) * count])
            directions.append(outputs[::order])
            lasts.append(last)
        steps = [torch.cat(rows, 1) for rows in zip(*directions, strict=True)]
    output = torch.cat(steps) if settings.batch_sizes else torch.stack(steps).transpose(0, int(settings.batch_first))
    return output, *map(torch.stack, zip(*lasts, strict=True))


# The operators.


@kernel("_cudnn_init_dropout_state")
def new_dropout_state(dropout, train, seed, **_):
    return torch.tensor([seed % (1 << 62)]).view(torch.uint8)


@kernel("_cudnn_rnn")
def rnn(x, weights, count, buffer, hx, cx, *others):
    settings, state = Settings(*others[:-1]), others[-1]
    if len({each.dtype for each in (x, hx, *weights)}) > 1:
        raise RuntimeError("Input and parameter tensors are not the same dtype")
    if not all(each is None or each.is_contiguous() for each in (hx, cx)):
        raise RuntimeError("rnn: hx is not contiguous")
    if buffer is None:
        warnings.warn("RNN module weights are not part of single contiguous chunk of memory.", stacklevel=1)
        buffer = copied_to_buffer(weights, x.dtype)[0]
    seed = int(state.view(torch.long).add_(1)) if settings.train and settings.dropout else 0
    results = recur(settings, *widen((x, hx, hx if cx is None else cx, buffer)), weights, count, seed)
    output, hy, cy = (result.to(x.dtype) for result in results)
    reserve = torch.tensor([seed]).view(torch.uint8) if settings.train else nothing(torch.uint8)
    return output, hy, nothing(x.dtype) if cx is None else cy, reserve, buffer


@kernel("_cudnn_rnn_backward")
def rnn_backward(x, weights, count, buffer, hx, cx, output, output_grad, hy_grad, cy_grad, *others):
    *settings, _, reserve, wanted = others
    settings = Settings(*settings)
    if not settings.train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    if (seed := int(reserve.view(torch.long))) == USED_UP:
        raise RuntimeError("cuDNN's reserve has been used up, and a GPU would give a wrong gradient")
    reserve.view(torch.long).fill_(USED_UP)
    x_grad, hx_grad, cx_grad, flat = pull_back(
        lambda *inputs: recur(settings, *inputs, weights, count, seed),
        [x, hx, hx if cx is None else cx, buffer],
        [output_grad, hy_grad, None if cx is None else cy_grad],
    )
    grads = [column.view_as(weight) for column, weight in zip(pieces(flat, weights), weights, strict=True)]
    return x_grad, hx_grad, None if cx is None else cx_grad, grads if wanted[3] else []


@kernel("miopen_rnn")
def miopen_rnn(x, weights, count, hx, cx, mode, width, *others):
    """ROCm's has no projections, and makes the buffer itself."""
    return rnn(x, weights, count, copied_to_buffer(weights, x.dtype)[0], hx, cx, mode, width, 0, *others)


@kernel("miopen_rnn_backward")
def miopen_rnn_backward(*arguments):
    return rnn_backward(*arguments[:12], 0, *arguments[12:])


# A cell takes its two products, and keeps a workspace with a row for each of theirs.


def with_bias(gates, bias):
    return widen(gates) if bias is None else widen(gates) + bias


@kernel("_thnn_fused_lstm_cell")
def fused_lstm_cell(of_input, of_hidden, cx, input_bias=None, hidden_bias=None):
    gates = with_bias(of_input, input_bias) + with_bias(of_hidden, hidden_bias)
    return tuple(each.to(cx.dtype) for each in (*lstm_cell(gates, cx), gates))


@kernel("_thnn_fused_lstm_cell_backward_impl")
def fused_lstm_cell_backward(hy_grad, cy_grad, cx, cy, workspace, has_bias):
    gate_grads, cx_grad = pull_back(lstm_cell, [workspace, cx], [hy_grad, cy_grad])
    return gate_grads, cx_grad, gate_grads.sum(0) if has_bias else None


@kernel("_thnn_fused_gru_cell")
def fused_gru_cell(of_input, of_hidden, hx, input_bias=None, hidden_bias=None):
    parts = with_bias(of_input, input_bias), with_bias(of_hidden, hidden_bias), widen(hx)
    return gru_cell(*parts).to(hx.dtype), torch.cat(parts, 1).to(hx.dtype)


@kernel("_thnn_fused_gru_cell_backward")
def fused_gru_cell_backward(grad, workspace, has_bias):
    grads = pull_back(lambda *parts: [gru_cell(*parts)], workspace.split(3 * grad.shape[1], 1), [grad])
    return *grads, *(each.sum(0) if has_bias else None for each in grads[:2])
