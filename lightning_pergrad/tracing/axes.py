"""For each operator, which dimensions of its inputs survive as which dimensions of its outputs.

The notation is einsum's: dimensions with the same name correspond. `None` names a dimension that an input loses or an
output gains. Elements that differ along a lost dimension are pooled.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_pergrad.tracing.calls import Argument, BoundCall, operator_name, tags
from lightning_pergrad.tracing.owners import Owners, memoized, pool

Names = Sequence[Hashable]


@dataclass(frozen=True)
class Axes:
    """Inputs that are left out lose all their dimensions, and outputs that are left out gain all of theirs."""

    inputs: Sequence[tuple[Any, Names]]
    outputs: Sequence[Names]
    #: Dimensions that survive, but along which elements influence each other.
    mixes: Iterable[Hashable] = ()

    def input_names(self, arg: Argument) -> Names:
        return _fitted(next((names for other, names in self.inputs if other is arg), ()), arg.ndim)

    def output_names(self, index: int, ndim: int) -> Names:
        return _fitted(self.outputs[index] if index < len(self.outputs) else (), ndim)


def _fitted(names: Names, ndim: int) -> Names:
    return [*names[:ndim], *[None] * (ndim - len(names))]


def carry(owners: Owners, shape: Sequence[int], names: Names, new_shape: Sequence[int], new_names: Names) -> Owners:
    """Move each dimension of `owners` to the new dimension of the same name and size, and pool the rest."""
    places = {name: dim for dim, name in enumerate(new_names) if name is not None}
    kept = [(places[names[dim]], dim) for dim in owners.dims if names[dim] in places]
    return _moved(owners, tuple(sorted(move for move in kept if new_shape[move[0]] == shape[move[1]])), len(new_shape))


@memoized
def _moved(owners: Owners, moves: tuple[tuple[int, int], ...], ndim: int) -> Owners:
    kept = [old for _, old in moves]
    ids = pool(owners.ids, set(owners.dims).difference(kept))
    sizes = {new: ids.shape[old] for new, old in moves}
    return Owners(np.moveaxis(ids, kept, range(len(kept))).reshape([sizes.get(dim, 1) for dim in range(ndim)]))


AxisRule = Callable[[BoundCall], Axes]
AXES: dict[str, AxisRule] = {}


def axes(names: str) -> Callable[[AxisRule], AxisRule]:
    """Register a function for the operators in a space-separated list."""

    def register(function: AxisRule) -> AxisRule:
        AXES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def axis_rule(operator: Any) -> AxisRule | None:
    return AXES.get(operator_name(operator)) or (pointwise if torch.Tag.pointwise in tags(operator) else None)


def without(ndim: int, lost: Iterable[int]) -> list[int | None]:
    """Name dimensions by position, except the `lost` ones."""
    gone = {dim % max(ndim, 1) for dim in lost}
    return [None if dim in gone else dim for dim in range(ndim)]


def leading(call: BoundCall, count: int, inputs: Iterable[Argument | None], outputs: int | None = None) -> Axes:
    """The first `count` dimensions survive, in these inputs and the first few outputs."""
    return Axes(
        [(arg, without(arg.ndim, range(count, arg.ndim))) for arg in inputs if arg is not None],
        [without(len(shape or ()), range(count, len(shape or ()))) for shape in call.shapes[:outputs]],
    )


def reading(call: BoundCall, inputs: Iterable[tuple[Argument | None, Names]], outputs: Sequence[Names]) -> Axes:
    """Only these inputs count as read. The others are settings, or a kernel's notes on what it did with these."""
    given = [(arg, names) for arg, names in inputs if arg is not None]
    call.inputs[:] = [arg for arg, _ in given]
    return Axes(given, outputs)


def _aligned(call: BoundCall, lost: Iterable[int] = (), mixes: Iterable[int] = ()) -> Axes:
    """Inputs broadcast against each other, and outputs keep every dimension but `lost` in place."""
    names = without(call.ndim, lost)
    inputs = [(arg, names[call.ndim - arg.ndim :]) for arg in call.inputs if arg.ndim <= call.ndim]
    outputs = [names if len(shape or ()) == call.ndim else [None] * len(shape or ()) for shape in call.shapes]
    return Axes(inputs, outputs, [dim % max(call.ndim, 1) for dim in mixes])


def _listed(dims: int | Sequence[int] | None, ndim: int) -> Sequence[int]:
    return [dims] if isinstance(dims, int) else dims or range(ndim)


@axes("""
    _to_copy copy clone fill zero masked_fill where lerp floor_divide complex polar tril triu _conj_physical
    _prelu_kernel _prelu_kernel_backward native_dropout native_dropout_backward rrelu_with_noise hardswish
    elu celu hardtanh hardsigmoid hardshrink softshrink softplus leaky_relu gelu mish silu threshold
    elu_backward hardtanh_backward hardsigmoid_backward hardshrink_backward softshrink_backward softplus_backward
    leaky_relu_backward hardswish_backward mish_backward log_sigmoid_forward log_sigmoid_backward
    bernoulli normal uniform exponential poisson random log_normal cauchy geometric binomial _standard_gamma
    fake_quantize_per_tensor_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
    _fake_quantize_learnable_per_tensor_affine rsub __and__ __or__ __xor__ __iand__ __ior__ __lshift__ __rshift__
    _fused_dropout _masked_scale _philox_key_fold_in mse_loss_backward smooth_l1_loss_backward huber_loss_backward
    binary_cross_entropy_backward eq ne lt le gt ge
""")
def pointwise(call: BoundCall) -> Axes:
    return _aligned(call)


@axes("mse_loss huber_loss smooth_l1_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits")
def _pointwise_loss(call: BoundCall) -> Axes:
    return _aligned(call) if call.ndim else Axes([], [])


@axes("nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward")
def _class_loss(call: BoundCall) -> Axes:
    if not call.ndim:
        return Axes([], [])
    names = list(range(call.ndim))
    return Axes([(call["self"], [0, None, *names[1:]]), (call["target"], [*names, None])], [names])


@axes("nll_loss_backward nll_loss2d_backward")
def _class_loss_backward(call: BoundCall) -> Axes:
    names = range(call.ndim)
    rows = [dim for dim in names if dim != 1]
    return Axes([(call["self"], names), (call["target"], rows), (call["grad_output"], rows)], [names])


@axes("""
    sum nansum mean prod amax amin aminmax max min argmax argmin any all logsumexp var std var_mean std_mean norm
    linalg_vector_norm median nanmedian mode kthvalue count_nonzero
""")
def _reduction(call: BoundCall) -> Axes:
    if len(call.inputs) > 1:
        return _aligned(call)
    (source,) = call.inputs
    names = without(source.ndim, _listed(call.get("dim"), source.ndim))
    kept = names if call.ndim == source.ndim else [name for name in names if name is not None]
    return Axes([(source, names)], [kept] * len(call.shapes))


@axes("""
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
    cumsum cumprod cummax cummin logcumsumexp
""")
def _along(call: BoundCall) -> Axes:
    return _aligned(call, mixes=[call["dim"]])


@axes("glu glu_backward sort topk _fft_r2c _fft_c2r _fft_c2c slice_backward")
def _resized(call: BoundCall) -> Axes:
    return _aligned(call, lost=_listed(call["dim"], call.ndim))


@axes("flip roll")
def _reordered(call: BoundCall) -> Axes:
    return _aligned(call, lost=_listed(call["dims"], call.ndim))


@axes("constant_pad_nd")
def _padded(call: BoundCall) -> Axes:
    pad = call["pad"]
    return _aligned(call, lost=[-1 - pair for pair in range(len(pad) // 2) if pad[2 * pair] or pad[2 * pair + 1]])


@axes("repeat")
def _repeated(call: BoundCall) -> Axes:
    return _aligned(call, lost=[dim for dim, times in enumerate(call["repeats"]) if times != 1])


@axes("select_backward")
def _select_backward(call: BoundCall) -> Axes:
    names = without(call.ndim, [call["dim"]])
    return Axes([(call["grad_output"], [name for name in names if name is not None])], [names])


@axes("isin bucketize")
def _looked_up(call: BoundCall) -> Axes:
    return leading(call, call.ndim, [arg for arg in [call.get("self", "elements")] if isinstance(arg, Argument)])


@axes("searchsorted multinomial _sample_dirichlet")
def _per_row(call: BoundCall) -> Axes:
    return _aligned(call, lost=[-1])


@axes("_philox_normal _philox_uniform")
def _drawn_by_key(call: BoundCall) -> Axes:
    """A key is a pair of numbers, and a stack of keys has one for each slice of the result."""
    return leading(call, call["key"].ndim - 1, call.inputs)


@axes("_philox_key_split")
def _split_keys(call: BoundCall) -> Axes:
    names = range(call["key"].ndim)
    return Axes([(call["key"], names)], [[None, *names]])


@axes("diag_embed")
def _diagonal(call: BoundCall) -> Axes:
    moved = min(call["dim1"] % call.ndim, call["dim2"] % call.ndim)
    return leading(call, moved, call.inputs)


def _contraction(equation: str) -> AxisRule:
    *operands, result = equation.replace("->", ",").split(",")

    def rule(call: BoundCall) -> Axes:
        added = [(arg, result[len(result) - arg.ndim :]) for arg in call.inputs[: -len(operands)]]
        return Axes([*zip(call.inputs[-len(operands) :], operands, strict=True), *added], [result])

    return rule


axes("mm addmm _addmm_activation _int_mm _sparse_addmm")(_contraction("ik,kj->ij"))
axes("bmm baddbmm")(_contraction("bik,bkj->bij"))
axes("addbmm")(_contraction("bik,bkj->ij"))
axes("mv addmv")(_contraction("ik,k->i"))
axes("dot vdot")(_contraction("k,k->"))
axes("addr")(_contraction("i,j->ij"))


@axes("_scaled_mm _scaled_mm_v2")
def _scaled_product(call: BoundCall) -> Axes:
    """A scale for the whole tensor only sets how its elements are rounded."""
    return reading(call, [(call["self"], "ik"), (call["mat2"], "kj")], ["ij"])


@axes("_cslt_sparse_mm _sparse_semi_structured_mm _sparse_semi_structured_addmm")
def _pruned_product(call: BoundCall) -> Axes:
    """The first matrix is a pruned weight, in a packed form."""
    return Axes([(call.get("dense_B", "mat2"), "kj")], ["ji" if call.get("transpose_result") else "ij"])


@axes("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 transformers::grouped_mm_fallback")
def _grouped_product(call: BoundCall) -> Axes:
    """The offsets only say which matrix each row meets."""
    rows, weights = call.inputs[:2]
    if (rows.ndim, weights.ndim) == (2, 3):
        return reading(call, [(rows, "ik"), (weights, "gkj")], ["ij"])
    if (rows.ndim, weights.ndim) == (3, 3):
        return reading(call, [(rows, "bik"), (weights, "bkj")], ["bij"])
    return Axes([], [])


@axes("""
    linear mkldnn_linear _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu bitsandbytes::gemv_4bit
    bitsandbytes::gemm_4bit _mixed_dtypes_linear _sparse_semi_structured_linear
""")
def _linear(call: BoundCall) -> Axes:
    return leading(call, call.ndim - 1, call.inputs[:1])


@axes("_trilinear")
def _trilinear(call: BoundCall) -> Axes:
    names = range(call.inputs[0].ndim + len(call["expand1"]))
    inputs = [(call[f"i{k}"], [dim for dim in names if dim not in call[f"expand{k}"]]) for k in (1, 2, 3)]
    return Axes(inputs, [[dim for dim in names if dim not in call["sumdim"]]])


@axes("_cdist_forward _euclidean_dist")
def _distances(call: BoundCall) -> Axes:
    stack = list(range(call.ndim - 2))
    inputs = [(call[x], [*stack, x, None][-call[x].ndim :]) for x in ("x1", "x2")]
    return Axes(inputs, [[*stack, "x1", "x2"]])


@axes("""
    linalg_cholesky_ex linalg_inv_ex _linalg_det _linalg_slogdet _linalg_eigh _linalg_svd linalg_qr _linalg_solve_ex
    linalg_solve_triangular linalg_matrix_exp cholesky_solve cholesky_inverse linalg_lu_factor_ex linalg_pinv
""")
def _per_matrix(call: BoundCall) -> Axes:
    widest = max(arg.ndim for arg in call.inputs)
    return leading(call, call.inputs[0].ndim - 2, [arg for arg in call.inputs if arg.ndim >= widest - 1])


@axes("linalg_cross")
def _cross(call: BoundCall) -> Axes:
    return _aligned(call, mixes=[call["dim"]])


@axes("""
    convolution _convolution _mps_convolution _mps_convolution_transpose _conv_depthwise2d conv_depthwise3d
    cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu cudnn_convolution_add_relu
    miopen_convolution miopen_convolution_transpose miopen_convolution_relu miopen_convolution_add_relu
    miopen_depthwise_convolution grid_sampler_2d grid_sampler_3d cudnn_grid_sampler grid_sampler_2d_backward
    grid_sampler_3d_backward cudnn_grid_sampler_backward affine_grid_generator cudnn_affine_grid_generator
    cudnn_affine_grid_generator_backward
""")
def _per_image(call: BoundCall) -> Axes:
    return leading(call, 1, map(call.get, ("input", "self", "z", "theta", "grid", "grad", "grad_output")))


@axes("convolution_backward native_group_norm native_group_norm_backward")
def _per_image_first_output(call: BoundCall) -> Axes:
    maps = [call.get(name) for name in ("grad_output", "grad_out", "input", "mean", "rstd")]
    return leading(call, 1, maps, outputs=1 if call.name.endswith("backward") else None)


@axes("im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle")
def _rearranged_image(call: BoundCall) -> Axes:
    return leading(call, call.inputs[0].ndim - (2 if call.name == "col2im" else 3), call.inputs)


def _spatial(count: int) -> AxisRule:
    return lambda call: leading(call, call.inputs[0].ndim - count, call.inputs)


for _rank, _linear_mode in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _family in f"""
        avg_pool# _adaptive_avg_pool# adaptive_max_pool# max_pool#_with_indices max_pool# max_unpool#
        fractional_max_pool# reflection_pad# replication_pad# upsample_nearest# _upsample_nearest_exact#
        upsample_{_linear_mode}# _upsample_{_linear_mode}#_aa upsample_bicubic# _upsample_bicubic#_aa
    """.replace("#", f"{_rank}d").split():
        axes(f"{_family} {_family}_backward")(_spatial(_rank))


@axes("embedding")
def _embedding(call: BoundCall) -> Axes:
    names = range(call.ndim)
    return Axes([(call["indices"], names[:-1]), (call["weight"], [None, names[-1]])], [names])


@axes("index_select index_add index_copy index_fill index_reduce")
def _indexed_along(call: BoundCall) -> Axes:
    names = without(call.ndim, [call["dim"]])
    placed = [name if name is not None else "picked" for name in names]
    if call.name == "index_select":
        return Axes([(call["self"], names), (call["index"], ["picked"])], [placed])
    return Axes([(call["self"], placed), (call.get("source"), names)], [placed])


@axes("gather scatter scatter_add scatter_reduce")
def _gathered(call: BoundCall) -> Axes:
    whole, names = range(call.ndim), without(call.ndim, [call["dim"]])
    stays = call["index"] if call.name == "gather" else call["self"]
    return Axes([(arg, whole if arg is stays else names) for arg in call.inputs], [whole])


def indexed_dims(call: BoundCall) -> list[int]:
    """The dimensions of `self` that advanced indexing consumes."""
    dims: list[int] = []
    dim = 0
    for index in call["indices"]:
        width = index.ndim if index is not None and index.is_mask else 1
        dims += range(dim, dim + width) if index is not None else []
        dim += width
    return dims


@axes("index _unsafe_index")
def _indexed(call: BoundCall) -> Axes:
    dims = indexed_dims(call)
    names = without(call["self"].ndim, dims)
    kept: list[Hashable] = [name for name in names if name is not None]
    picked = [f"picked{rank}" for rank in range(call.ndim - len(kept))]
    # As in NumPy, indices that are not adjacent put their dimensions first.
    at = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    indices = [(arg, picked[len(picked) - arg.ndim :]) for arg in call.inputs[1:] if not arg.is_mask]
    return Axes([(call["self"], names), *indices], [[*kept[:at], *picked, *kept[at:]]])


@axes("index_put _index_put_impl _unsafe_index_put masked_scatter slice_scatter select_scatter")
def _overwritten(call: BoundCall) -> Axes:
    return Axes([(call["self"], range(call.ndim))], [range(call.ndim)])
