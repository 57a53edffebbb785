"""CPU kernels for operators that exist only on CUDA, ROCm and MPS. They give the real schemas and autograd nodes."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F

aten = torch.ops.aten
_KERNELS = {}
_RNNS = [torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru]


def kernel(*names):
    return lambda function: _KERNELS.update(dict.fromkeys(names, function)) or function


@contextlib.contextmanager
def installed():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, function in _KERNELS.items():
            library.impl(name, function, "CPU")
        yield


def pulled_back(function, inputs, grads):
    """A kernel runs below autograd, which on another thread is on again."""

    def work():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        total = sum(
            (y * grad.detach()).sum() for y, grad in zip(function(*leaves), grads, strict=False) if grad is not None
        )
        return torch.autograd.grad(total, leaves, materialize_grads=True)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def nothing(dtype=torch.float32):
    return torch.zeros(0, dtype=dtype)


kernel("miopen_batch_norm")(lambda *arguments: aten.native_batch_norm(*arguments))
kernel("cudnn_batch_norm")(lambda *arguments: (*aten.native_batch_norm(*arguments), nothing(torch.uint8)))


@kernel("cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def _(x, grad, weight, running_mean, running_var, mean, rstd, eps, *_):
    return aten.native_batch_norm_backward(
        grad, x, weight, running_mean, running_var, mean, rstd, True, eps, [True] * 3
    )


@kernel("_fused_rms_norm")
def rms_norm(x, shape, weight, eps=1e-6):
    rstd = x.square().mean(-1, keepdim=True).add(eps).rsqrt()
    return x * rstd * weight, rstd


@kernel("_fused_rms_norm_backward")
def _(grad, x, shape, rstd, weight, wanted):
    return pulled_back(lambda x, weight: rms_norm(x, shape, weight), [x, weight], [grad])


def recur(mode, x, states, weights, count, depth, batch_first, both_ways, sizes):
    arguments = states if mode == 2 else states[0], weights, count == 4, depth, 0.0, True, both_ways
    with torch.backends.mkldnn.flags(enabled=False):
        return _RNNS[mode](x, torch.tensor(sizes), *arguments) if sizes else _RNNS[mode](x, *arguments, batch_first)


@kernel("miopen_rnn")
def rnn(x, weights, count, hx, cx, mode, width, depth, batch_first, dropout, train, both_ways, sizes, state):
    output, hy, *cy = recur(
        mode, x, [hx, cx], [w.detach() for w in weights], count, depth, batch_first, both_ways, sizes
    )
    return output, hy, cy[0] if cy else nothing(), nothing(torch.uint8), nothing()


@kernel("miopen_rnn_backward")
def rnn_backward(
    x, weights, count, _, hx, cx, output, gy, gh, gc, mode, width, depth, first, __, train, both, sizes, *___
):
    def run(x, hx, cx, *weights):
        return recur(mode, x, [hx, cx], list(weights), count, depth, first, both, sizes)

    gx, ghx, gcx, *others = pulled_back(run, [x, hx, hx if cx is None else cx, *weights], [gy, gh, gc])
    return gx, ghx, gcx, others


# cuDNN's take a buffer for the weights and a size for projections as well.
kernel("_cudnn_rnn")(lambda *a: rnn(*a[:3], *a[4:8], *a[9:]))
kernel("_cudnn_rnn_backward")(lambda *a: rnn_backward(*a[:12], *a[13:]))


def lstm_gates(gates, cx):
    keep_new, keep_old, new, show = gates.chunk(4, 1)
    cy = keep_old.sigmoid() * cx + keep_new.sigmoid() * new.tanh()
    return show.sigmoid() * cy.tanh(), cy


@kernel("_thnn_fused_lstm_cell")
def _(of_input, of_hidden, cx, input_bias, hidden_bias):
    return *lstm_gates(gates := of_input + of_hidden + input_bias + hidden_bias, cx), gates


@kernel("_thnn_fused_lstm_cell_backward_impl")
def _(gh, gc, cx, cy, gates, has_bias):
    of_gates, of_state = pulled_back(lstm_gates, [gates, cx], [gh, gc])
    return of_gates, of_state, of_gates.sum(0)


def gru_gates(of_input, of_hidden, hx):
    (reset, update, new), (hidden_reset, hidden_update, hidden_new) = of_input.chunk(3, 1), of_hidden.chunk(3, 1)
    return [
        torch.lerp((new + (reset + hidden_reset).sigmoid() * hidden_new).tanh(), hx, (update + hidden_update).sigmoid())
    ]


@kernel("_thnn_fused_gru_cell")
def _(of_input, of_hidden, hx, input_bias, hidden_bias):
    parts = of_input + input_bias, of_hidden + hidden_bias, hx
    return *gru_gates(*parts), torch.cat(parts, 1)


@kernel("_thnn_fused_gru_cell_backward")
def _(grad, workspace, has_bias):
    of_input, of_hidden, of_state = pulled_back(gru_gates, workspace.split(3 * grad.shape[1], 1), [grad])
    return of_input, of_hidden, of_state, of_input.sum(0), of_hidden.sum(0)


def attend(q, k, v):
    scores = q @ k.mT
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def seed():
    return torch.zeros((), dtype=torch.long)


def attention(*others):
    return lambda q, k, v, *_, **__: (*attend(q, k, v), *(other() if callable(other) else other for other in others))


kernel("_scaled_dot_product_efficient_attention")(attention(seed, seed))
kernel(
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
)(attention(None, None, 4, 4, seed, seed, nothing))
kernel("_scaled_dot_product_attention_math_for_mps")(lambda q, k, v, *_, **__: (attend(q, k, v)[0], q @ k.mT))


@kernel("_scaled_dot_product_flash_attention_backward", "_scaled_dot_product_cudnn_attention_backward")
def attention_backward(grad, q, k, v, *_, **__):
    return pulled_back(attend, [q, k, v], [grad])


kernel("_scaled_dot_product_efficient_attention_backward", "_scaled_dot_product_fused_attention_overrideable_backward")(
    lambda *arguments, **_: (*attention_backward(*arguments), None)
)


def sample(images, grid):
    return [F.grid_sample(images, grid, align_corners=True)]


def affine(theta, *size):
    return [F.affine_grid(theta, size, align_corners=True)]


kernel("cudnn_grid_sampler")(lambda images, grid: sample(images, grid)[0])
kernel("cudnn_grid_sampler_backward")(lambda images, grid, grad: pulled_back(sample, [images, grid], [grad]))
kernel("cudnn_affine_grid_generator")(lambda theta, *size: affine(theta, *size)[0])
kernel("cudnn_affine_grid_generator_backward")(
    lambda grad, *size: pulled_back(lambda theta: affine(theta, *size), [torch.zeros(size[0], 2, 3)], [grad])[0]
)


@kernel("_cudnn_ctc_loss")
def _(log_probs, targets, lengths, target_lengths, *_):
    def losses(log_probs):
        return [F.ctc_loss(log_probs, targets, lengths, target_lengths, reduction="none")]

    return losses(log_probs)[0], pulled_back(losses, [log_probs], [torch.ones(len(lengths))])[0]


kernel("record_stream")(lambda tensor, stream: None)
