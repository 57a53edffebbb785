"""The operators that only CUDA has, or that differ from the CPU's in what they accept and return.

A kernel here gets and returns host tensors. Shapes and dtypes follow torch/_meta_registrations.py and the
decompositions, which state where CUDA differs.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch._decomp import decompositions
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.pretend_cuda.library import native

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)
ATEN, LIBRARY = torch.library.Library("aten", "IMPL"), torch.library.Library("pretend_cuda", "DEF")


def operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def unseen(function):
    """On a GPU this would be C++, which no function mode sees into."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return run


def kernel(*names):
    def register(function):
        for name in names:
            LIBRARY.define(str(operator(name)._schema).removeprefix("aten::"))
            LIBRARY.impl(name, unseen(function), "CPU")
            native.always_run_on_host(name.encode())
        return function

    return register


def widen(values):
    """Kernels compute in single precision at least."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.float() if tensor.dtype in HALF else tensor, values)


def pull_back(function, inputs, grads):
    """The gradients of `function`'s inputs. A kernel runs below autograd, which on another thread is on again."""

    def differentiate():
        leaves = [widen(tensor).detach().requires_grad_() for tensor in inputs]
        pairs = zip(function(*leaves), grads, strict=False)
        total = sum((output * grad).sum() for output, grad in pairs if grad is not None)
        found = torch.autograd.grad(total, leaves, materialize_grads=True)
        return [torch.empty_like(tensor).copy_(grad) for tensor, grad in zip(inputs, found, strict=True)]

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(differentiate).result()


def nothing(dtype):
    return torch.empty(0, dtype=dtype)


# Products.


def product(function, *args, out=None, **kwargs):
    """Sums in single precision, as tensor cores do. The CPU's own products in float16 are also very slow."""
    dtype, *others = {value.dtype for value in tree_leaves(args) if isinstance(value, torch.Tensor)}
    if others:
        raise RuntimeError(f"{function} expected its tensors to have the same dtype, but got {dtype} and {others[0]}")
    if isinstance(args[-1], torch.dtype):
        if args[-1] != dtype and (dtype not in HALF or args[-1] != torch.float32):
            raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
        *args, dtype = args
    result = tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), function(*widen(args), **kwargs))
    if out is not None and out.dtype != dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {dtype}, but got {out.dtype} instead")
    return result if out is None else out.resize_as_(result).copy_(result)


for name in ("mm", "bmm", "addmm", "baddbmm"):
    kernel(f"{name}.out", f"{name}.dtype", f"{name}.dtype_out")(functools.partial(product, operator(name)))
for name in ("convolution", "convolution_backward"):
    kernel(name)(functools.partial(product, operator(name)))


# Softmax may go from half to single precision in one step, which autocast asks for.


def softmax(function, x, dim, half_to_float):
    return function(x.float() if half_to_float else x, dim, False)


def softmax_backward(function, grad, output, dim, input_dtype):
    return function(grad, output, dim, grad.dtype).to(input_dtype)


for name in ("_softmax", "_log_softmax"):
    kernel(name)(functools.partial(softmax, operator(name)))
    kernel(f"{name}_backward_data")(functools.partial(softmax_backward, operator(f"{name}_backward_data")))


# Norms. Their statistics stay in single precision, where the CPU's have the input's dtype.


@kernel("native_layer_norm")
def layer_norm(x, shape, weight, bias, eps):
    if any(each is not None and each.dtype != x.dtype for each in (weight, bias)):
        raise RuntimeError(f"expected scalar type {x.dtype} but found {weight.dtype}")
    output, mean, rstd = aten.native_layer_norm(*widen((x, shape, weight, bias, eps)))
    return output.to(x.dtype), mean, rstd


@kernel("native_layer_norm_backward")
def layer_norm_backward(grad, *others):
    grads = aten.native_layer_norm_backward(*widen((grad, *others)))
    return tree_map_only(torch.Tensor, lambda each: each.to(grad.dtype), grads)


@kernel("native_batch_norm")
def batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps):
    running = widen((running_mean, running_var))
    output, mean, rstd = aten.native_batch_norm(*widen((x, weight, bias)), *running, training, momentum, eps)
    if not training:
        mean, rstd = running[0].clone(), (running[1] + eps).rsqrt()
    elif running_mean is not None:
        running_mean.copy_(running[0])
        running_var.copy_(running[1])
    return output.to(x.dtype), mean, rstd


@kernel("native_batch_norm_backward")
def batch_norm_backward(grad, x, weight, *others):
    grads = aten.native_batch_norm_backward(*widen((grad, x, weight, *others)))
    likes = x, *[x if weight is None else weight] * 2
    return tuple(each if each is None else each.to(like.dtype) for each, like in zip(grads, likes, strict=True))


@kernel("miopen_batch_norm")
def library_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps):
    output, mean, rstd = batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)
    return (output, mean, rstd) if training else (output, nothing(weight.dtype), nothing(weight.dtype))


@kernel("cudnn_batch_norm")
def cudnn_batch_norm(*arguments):
    return *library_batch_norm(*arguments), nothing(torch.uint8)


@kernel("cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def library_batch_norm_backward(x, grad, weight, running_mean, running_var, mean, rstd, eps, reserve=None):
    return batch_norm_backward(grad, x, weight, running_mean, running_var, mean, rstd, True, eps, [True] * 3)


kernel("_fused_rms_norm")(decompositions._fused_rms_norm)
kernel("_fused_rms_norm_backward")(decompositions._fused_rms_norm_backward)
native.always_run_on_host(b"native_group_norm")


# The steps of SyncBatchNorm, between which the ranks exchange sums. See ATen/native/cuda/Normalization.cuh.


def by_channel(x, *vectors):
    return [vector.view(-1, *[1] * (x.ndim - 2)) for vector in vectors]


def channel_sums(x):
    return x.transpose(0, 1).flatten(1).sum(1)


@kernel("batch_norm_stats")
def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(widen(x).transpose(0, 1).flatten(1), 1, correction=0)
    return mean, (variance + eps).rsqrt()


@kernel("batch_norm_gather_stats_with_counts")
def gather_stats(x, means, rstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (rstds**-2 - eps + (means - mean).square()) / total
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


@kernel("batch_norm_elemt")
def normalise(x, weight, bias, mean, rstd, eps):
    return F.batch_norm(widen(x), mean, rstd**-2, *widen((weight, bias)), eps=1e-30).to(x.dtype)


@kernel("batch_norm_backward_reduce")
def backward_sums(grad, x, mean, rstd, weight, *wanted):
    sums, centred_sums = channel_sums(widen(grad)), channel_sums(grad * (x - by_channel(x, mean)[0]))
    return sums, centred_sums, centred_sums * rstd, sums.clone()


@kernel("batch_norm_backward_elemt")
def normalise_backward(grad, x, mean, rstd, weight, sums, centred_sums, counts):
    scale, total = rstd if weight is None else rstd * weight, counts.sum()
    mean, slope, shift, scale = by_channel(x, mean, rstd**2 * centred_sums / total, sums / total, scale)
    return ((grad - shift - (x - mean) * slope) * scale).to(x.dtype)


# Spatial transformers and CTC.


@kernel("cudnn_grid_sampler")
def sample_grid(images, grid):
    return F.grid_sample(images, grid, align_corners=True)


@kernel("cudnn_grid_sampler_backward")
def sample_grid_backward(images, grid, grad):
    return tuple(pull_back(lambda *inputs: [sample_grid(*inputs)], [images, grid], [grad]))


@kernel("cudnn_affine_grid_generator")
def affine_grid(theta, *size):
    return F.affine_grid(theta, size, align_corners=True)


@kernel("cudnn_affine_grid_generator_backward")
def affine_grid_backward(grad, *size):
    return aten.affine_grid_generator_backward(grad, size, True)


@kernel("_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor")
def use_cudnn_ctc_loss(log_probs, targets, input_lengths, target_lengths, blank):
    """See ATen/native/cudnn/LossCTC.cpp."""
    fits = blank == 0 and log_probs.dtype == torch.float32 and targets.dtype == torch.int32 and targets.ndim == 1
    return fits and all(length == len(log_probs) for length in input_lengths)


@kernel("_cudnn_ctc_loss", "_cudnn_ctc_loss.Tensor")
def cudnn_ctc_loss(log_probs, targets, input_lengths, target_lengths, *_):
    """Returns the gradient with the losses."""

    def losses(log_probs):
        return [F.ctc_loss(log_probs, targets, input_lengths, target_lengths, reduction="none")]

    return losses(log_probs)[0], pull_back(losses, [log_probs], [1.0])[0]


kernel("_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor")(lambda *_: False)


@kernel("histc")
def histogram(x, bins=100, lowest=0, highest=0):
    """CUDA's also takes integers, and mixtures of experts count their tokens so."""
    return torch.histc(x.double(), bins, lowest, highest).to(x.dtype)


kernel("record_stream")(lambda tensor, stream: None)


# Sparse tensors. The CPU's kernel for this one refuses a CUDA tensor.


def add_sparse(first, second, *, alpha=1, out):
    indices, values = second._indices(), second._values() * alpha
    if not first.is_sparse:
        return out.resize_as_(first).copy_(first).index_put_(tuple(indices), values, accumulate=True)
    indices, values = torch.cat([first._indices(), indices], 1), torch.cat([first._values(), values])
    return out.copy_(torch.sparse_coo_tensor(indices, values, first.shape, check_invariants=False))


ATEN.impl("add.out", unseen(add_sparse), "SparseCUDA")
