"""Triton's kernels run on the pretend device, in Triton's interpreter.

The interpreter would copy each argument to the host and back, which counts as a wait, and would compute with the bits
of a bfloat16 as if they were an integer.
"""

import dataclasses
import os
import types

import numpy as np

os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from tests.pretend_cuda.library import native

cast, dot, combine = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, InterpreterBuilder.binary_op


def widened(value):
    if value.dtype.scalar != tl.bfloat16:
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def to_bfloat16(numbers):
    """To the nearest, and on a tie to the even one."""
    bits = numbers.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(numbers), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def cast_with_bfloat16(builder, value, dtype):
    value = widened(value)
    return to_bfloat16(value.data) if dtype.scalar == tl.bfloat16 else cast(builder, value, dtype)


def combine_with_bfloat16(builder, left, right, function):
    if left.dtype.scalar != tl.bfloat16:
        return combine(builder, left, right, function)
    result = combine(builder, widened(left), widened(right), function)
    return result if result.data.dtype == bool else to_bfloat16(result.data)


def dot_as_on_tensor_cores(builder, left, right, total, precision, *others):
    """Unless a kernel asks otherwise, single precision is cut to TensorFloat-32's ten bits."""
    if left.dtype.scalar == tl.float32 and precision.name == "TF32":
        left, right = (
            TensorHandle((side.data.view(np.uint32) & 0xFFFFE000).view(np.float32), tl.float32)
            for side in (left, right)
        )
    return dot(builder, widened(left), widened(right), total, precision, *others)


def launch_in_place(executor, args, kwargs):
    """Device memory is the host's, so a kernel can use its arguments where they are."""
    if any(getattr(value, "is_cpu", False) for value in (*args, *kwargs.values())):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    native.launch()
    return args, kwargs


InterpreterBuilder.cast_impl = cast_with_bfloat16
InterpreterBuilder.binary_op = combine_with_bfloat16
InterpreterBuilder.create_dot = dot_as_on_tensor_cores
GridExecutor._init_args_hst = launch_in_place
GridExecutor._restore_args_dev = lambda *_: None

# Most of its time would go into checks for overflow that only Triton's debug mode makes, and into turning
# `triton.language` into NumPy anew for each call. This process compiles nothing, so once is enough.
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
interpreter._patch_lang = lambda function: types.SimpleNamespace(restore=lambda: None)
