"""The fused attentions. Each has its own layout, and its own way of keeping what backward needs.

See the `meta__scaled_dot_product_*` functions in torch/_meta_registrations.py.
"""

import math

import torch
import torch.nn.functional as F

from tests.pretend_cuda.kernels import kernel, nothing, pull_back, widen


def attend(query, key, value, bias, dropout, seed, is_causal, scale):
    """The output, and the logarithm of each softmax's denominator."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in widen((key, value)))
    scores = widen(query) @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    if dropout:
        generator = torch.Generator().manual_seed(int(seed.flatten()[0]))
        weights = weights * (torch.rand(weights.shape, generator=generator) >= dropout) / (1 - dropout)
    return weights @ value, scores.logsumexp(-1)


def attend_backward(grad, query, key, value, bias, *settings):
    return tuple(pull_back(lambda *inputs: attend(*inputs, bias, *settings), [query, key, value], [grad]))


def draw_seed(dropout):
    """Backward makes the same dropout mask again from this."""
    return torch.randint(1 << 62, ()) if dropout else torch.tensor(0)


def laid_out_like(query, output):
    if output.shape == query.shape:
        return torch.empty_like(query).copy_(output)
    return tokens_first(output, query.dtype)


def tokens_first(tensor, dtype):
    return torch.empty_permuted(tensor.shape, (0, 2, 1, 3), dtype=dtype).copy_(tensor)


@kernel("_scaled_dot_product_flash_attention")
def flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    state, unused = draw_seed(dropout).repeat(2).to(torch.uint64), torch.empty((), dtype=torch.uint64)
    output, lse = attend(query, key, value, None, dropout, state, is_causal, scale)
    lengths = query.shape[2], key.shape[2]
    return laid_out_like(query, output), lse, None, None, *lengths, state, unused, nothing(query.dtype)


@kernel("_scaled_dot_product_flash_attention_backward")
def flash_backward(grad, query, key, value, *others, scale=None):
    *_, dropout, is_causal, state, _ = others
    return attend_backward(grad, query, key, value, None, dropout, state, is_causal, scale)


@kernel("_scaled_dot_product_cudnn_attention")
def cudnn(query, key, value, bias, wants_lse, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    seed = draw_seed(dropout)
    output, lse = attend(query, key, value, bias, dropout, seed, is_causal, scale)
    lengths = query.shape[2], key.shape[2]
    return laid_out_like(query, output), lse[..., None], None, None, *lengths, seed, torch.tensor(0), None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(grad, query, key, value, output, lse, seed, offset, bias, *others, scale=None):
    *_, dropout, is_causal = others
    return attend_backward(grad, query, key, value, bias, dropout, seed, is_causal, scale)


@kernel("_scaled_dot_product_efficient_attention")
def efficient(query, key, value, bias, wants_lse, dropout=0.0, is_causal=False, *, scale=None):
    seed = draw_seed(dropout)
    output, lse = attend(query, key, value, bias, dropout, seed, is_causal, scale)
    lse = F.pad(lse, (0, -lse.shape[-1] % 32)) if wants_lse else lse[..., :0].clone()
    return tokens_first(output, query.dtype), lse, seed, torch.tensor(0)


@kernel("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(
    grad, query, key, value, bias, output, lse, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    settings, bias_grad = (dropout, seed, is_causal, scale), None
    if bias is not None and wanted[3]:
        (bias_grad,) = pull_back(lambda bias: attend(query, key, value, bias, *settings), [bias], [grad])
        bias_grad = F.pad(bias_grad, (0, -bias.shape[-1] % 16))[..., : bias.shape[-1]]
    grads = attend_backward(grad, query, key, value, bias, *settings)
    return *(tokens_first(each, query.dtype) for each in grads), bias_grad


# Other devices' attentions, under their own names so that their autograd nodes and schemas are the real ones.


@kernel("_scaled_dot_product_fused_attention_overrideable")
def overrideable(query, key, value, bias=None, *others, **options):
    output, lse, *notes, _ = cudnn(query, key, value, bias, True, *others, **options)
    return output, lse[..., 0], *notes, nothing(query.dtype)


@kernel("_scaled_dot_product_fused_attention_overrideable_backward")
def overrideable_backward(grad, query, key, value, bias, *others, scale=None):
    *_, dropout, is_causal, seed, _ = others
    return *attend_backward(grad, query, key, value, bias, dropout, seed, is_causal, scale), None


@kernel("_scaled_dot_product_attention_math_for_mps")
def on_mps(query, key, value):
    return attend(query, key, value, None, 0.0, None, False, None)[0], (query @ key.mT).softmax(-1)
