"""The axes of operators that run a whole layer: norms, attention, RNNs and CTC.

Each device has its own, with other names for the same arguments. Their backward operators are here too, since a
gradient penalty runs them within the forward pass. These also take what the forward kernel kept for them, such as a
seed or a workspace. It pools all examples, but brings in nothing that the layer's own inputs do not.
"""

import dataclasses
from typing import Any

from lightning_pergrad.tracing.axes import Axes, Names, axes, leading, reading
from lightning_pergrad.tracing.calls import Argument, BoundCall

_OUTPUT_GRADS = ("grad_out", "grad_out_", "grad_output")
_CHANNELS = [1]


def _is_backward(call: BoundCall) -> bool:
    return "_backward" in call.name


@axes("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def _layer_norm(call: BoundCall) -> Axes:
    names = range(call["input"].ndim)
    maps = [(arg, names) for arg in call.inputs if arg.ndim == len(names)]
    statistics = [] if _is_backward(call) else [names] * (len(call.shapes) - 1)
    return Axes(maps, [names, *statistics], mixes=names[-len(call["normalized_shape"]) :])


@axes("""
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update
    _batch_norm_no_update cudnn_batch_norm miopen_batch_norm batch_norm_elemt native_batch_norm_backward
    batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward batch_norm_backward_elemt
""")
def _batch_norm(call: BoundCall) -> Axes:
    """An instance norm is a batch norm too, of one row whose channels are those of all examples."""
    names = range(call["input"].ndim)
    training = call.get("training", "train", "update")
    if training is None:
        training = "_no_" not in call.name
    by_channel = ["weight", "bias"] if training else ["weight", "bias", "running_mean", "running_var"]
    inputs: list[tuple[Any, Names]] = [(call["input"], names), (call.get(*_OUTPUT_GRADS), names)]
    inputs += [(call.get(name), _CHANNELS) for name in by_channel]
    found = reading(call, inputs, [names, _CHANNELS, _CHANNELS])
    return dataclasses.replace(found, mixes=[dim for dim in names if dim != 1 and training])


@axes("batch_norm_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts batch_norm_backward_reduce")
def _batch_statistics(call: BoundCall) -> Axes:
    """The sums that `SyncBatchNorm` exchanges between ranks."""
    names = range(call["input"].ndim)
    return reading(call, [(call["input"], names), (call.get("grad_out"), names)], [_CHANNELS] * len(call.shapes))


@axes("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_fused_attention_overrideable
    _scaled_dot_product_attention_math_for_mps _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_fused_attention_overrideable_backward
""")
def _attention(call: BoundCall) -> Axes:
    stack = list(range(call.ndim - 2))
    queries, keys = [*stack, "q", None], [*stack, None, None]
    inputs: list[tuple[Any, Names]] = [(call["query"], queries), (call["key"], keys), (call["value"], keys)]
    inputs.append((call.get(*_OUTPUT_GRADS), queries))
    if (mask := call.get("attn_mask", "attn_bias")) is not None:
        inputs.append((mask, queries[-mask.ndim :]))
    return reading(call, inputs, [queries, keys, keys, queries] if _is_backward(call) else [queries, queries])


#: These take `[B, T, H, d]`, or the rows `[N, H, d]` of all sequences with the offsets at which each begins.
VARIABLE_LENGTH = frozenset(
    """
    _flash_attention_forward _efficient_attention_forward _cudnn_attention_forward torch_attn::_varlen_attn
    flash_attn::_flash_attn_forward flash_attn::_flash_attn_varlen_forward flash_attn_3::_flash_attn_forward
    """.split()
)


def sequence_offsets(call: BoundCall) -> list[Argument | None]:
    """Where each sequence begins, among the queries and among the keys."""
    return [call.get(f"cu_seqlens_{side}", f"cum_seq_{side}", f"cu_seq_{side}") for side in "qk"]


@axes(" ".join(VARIABLE_LENGTH))
def _attention_by_rows(call: BoundCall) -> Axes:
    query, *others = call.inputs[:3]
    names = range(query.ndim - 2)
    # Where offsets say which keys a query meets, `attends_across_examples` looks at those.
    keys = others if sequence_offsets(call)[0] is None else []
    return reading(call, [(query, names), *((arg, names[:1]) for arg in keys)], [names])


@axes("""
    _flash_attention_backward _efficient_attention_backward _cudnn_attention_backward torch_attn::_varlen_attn_backward
""")
def _attention_by_rows_backward(call: BoundCall) -> Axes:
    """The gradient, queries, keys, values and output. That output knows whether attention went across examples."""
    return reading(call, [(arg, [0]) for arg in (*call.inputs[:4], call["out"])], [[0]] * len(call.shapes))


@axes("flex_attention")
def _flex_attention(call: BoundCall) -> Axes:
    """The block mask and the tensors that its functions read follow the queries, keys and values."""
    query, key, value = call.inputs[:3]
    return reading(call, [(query, range(3)), (key, range(2)), (value, range(2))], [range(3)] * len(call.shapes))


@axes("""
    _native_multi_head_attention _transformer_encoder_layer_fwd _triton_multi_head_attention
    _triton_scaled_dot_attention
""")
def _fused_transformer(call: BoundCall) -> Axes:
    return leading(call, 1, map(call.get, ("src", "query", "key", "value", "mask", "q", "k", "v")))


@axes("mkldnn_rnn_layer")
def _recurrent_layer(call: BoundCall) -> Axes:
    states = [(call[name], ["b", None]) for name in ("hx_", "cx_")]
    return Axes([(call["input"], [None, "b", None]), *states], [[None, "b", None], ["b", None], ["b", None]])


RECURRENT_STACKS = "_cudnn_rnn miopen_rnn _cudnn_rnn_backward miopen_rnn_backward"
RECURRENT_ROWS, RECURRENT_STATES = ("input", "grad_output"), ("hx", "cx", "grad_hy", "grad_cy")


@axes(RECURRENT_STACKS)
def _recurrent_stack(call: BoundCall) -> Axes:
    state = [None, "b", None]
    sequence = ["b", None, None] if call["batch_first"] else state
    inputs: list[tuple[Any, Names]] = [(call.get(name), sequence) for name in RECURRENT_ROWS]
    inputs += [(call.get(name), state) for name in RECURRENT_STATES]
    return reading(call, [*inputs, *((weight, []) for weight in call["weight"])], [sequence, state, state])


@axes("_lstm_mps")
def _recurrent_stack_on_mps(call: BoundCall) -> Axes:
    state = [None, "b", None]
    sequence = ["b", None, None] if call["batch_first"] else state
    return Axes([(call["input"], sequence), *((arg, state) for arg in call["hx"])], [sequence, state, state])


@axes("_thnn_fused_lstm_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward")
def _recurrent_cell(call: BoundCall) -> Axes:
    """All but the biases and their gradients have a row for each example."""
    matrices = sum(len(shape or ()) == 2 for shape in call.shapes)
    return leading(call, 1, [arg for arg in call.inputs if arg.ndim == 2], outputs=matrices)


@axes("_ctc_loss _cudnn_ctc_loss miopen_ctc_loss _ctc_loss_backward")
def _ctc(call: BoundCall) -> Axes:
    frames, rows = [None, "b", None], ["b"]
    # Flat targets are those of all examples in one row, of which each reads its own.
    others = [arg for arg in call.inputs if arg is not call["targets"] or arg.ndim > 1]
    inputs: list[tuple[Any, Names]] = [(arg, frames if arg is call["log_probs"] else rows) for arg in others]
    if _is_backward(call):
        return reading(call, inputs, [frames])
    # With the losses, torch's kernel returns a table for each example, and the libraries' return the gradient.
    return reading(call, inputs, [rows, rows if call.name == "_ctc_loss" else frames])
