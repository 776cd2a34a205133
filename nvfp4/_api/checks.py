"""Checks the arguments of an operation, and makes a `Call` of them."""

import math
import operator
from typing import Any

import numpy as np

from nvfp4._core.call import Call
from nvfp4._core.interop import (
    Origin,
    adopt,
    byte_strides,
    origin_of,
    stream_handle,
)
from nvfp4._core.weights import PackedWeights, check_packed
from nvfp4.cuda_kernels.host.tiles import MAX_SPLIT_K
from nvfp4.reference.activation import PLAIN_GATING, check_gating
from nvfp4.reference.arrays import Array, dtype_name, float_dtype, result_dtype
from nvfp4.reference.operations import check_groups, check_output, default_out_dtype
from nvfp4.reference.tensor import QuantizedTensor, check_choice, check_pairing, with_one_global

OPERATIONS = ("gemm", "gate_up", "gate_up_swiglu")
_MAX_TOKENS = 2**31 - 256  # TMA coordinates are int32


def _check_op(op: str | None, w: PackedWeights) -> str:
    if op is None:
        return "gate_up_swiglu" if w.paired else "gemm"
    check_choice("op", op, OPERATIONS)
    if op == "gemm" and w.paired:
        raise ValueError("gemm takes one weight, but w is a gate and up pair; call gate_up, or pack(weight)")
    if op != "gemm" and not w.paired:
        raise ValueError(f"{op} takes a gate and up pair, but w is one weight; make it with pack(gate, up)")
    return op


def check_split(split_k: Any) -> int | None:
    if split_k is None:
        return None
    if isinstance(split_k, bool) or not hasattr(split_k, "__index__"):
        raise TypeError(
            f"split_k={split_k!r} is not an integer; pass 1 to {MAX_SPLIT_K}, or None to have it chosen"
        )
    if not 1 <= split_k <= MAX_SPLIT_K:
        raise ValueError(
            f"split_k={split_k} is out of range; pass 1 to {MAX_SPLIT_K}, or None to have it chosen"
        )
    return operator.index(split_k)


def check_outs(
    out: Any, op: str, origin: Origin, shape: tuple[int, ...], dtype: str | None
) -> tuple[list[Array], str]:
    """The arrays to fill and their dtype."""
    if op == "gate_up" and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError("gate_up has two results; pass out=(gate_out, up_out)")
    outs = list(out) if op == "gate_up" else [out]
    for given in outs:
        if isinstance(given, tuple | list | np.generic):
            raise TypeError(f"out is a {type(given).__name__}; pass an array of shape {shape}")
        array, where = adopt(given, "out")
        dtype = dtype or result_dtype(array.dtype, "out.dtype")
        if tuple(array.shape) != shape or dtype_name(array.dtype) != dtype:
            raise ValueError(
                f"out is {dtype_name(array.dtype)} {tuple(array.shape)}, but the result is {dtype} {shape}; "
                "allocate it to match"
            )
        if (where.device is None) != (origin.device is None):
            raise ValueError("one of x and out is on a GPU and the other is not; allocate out beside x")
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise ValueError("out is read-only; pass a writable array")
        if 0 not in shape and any(
            s == 0 and size > 1 for s, size in zip(byte_strides(array), shape, strict=True)
        ):
            raise ValueError("out is a broadcast view, whose elements share memory; pass a new array")
    if len(outs) == 2 and outs[0] is outs[1]:
        raise ValueError("out holds the same array twice; give gate and up their own memory")
    assert dtype is not None
    return outs, dtype


def check_x(x: Any, w: PackedWeights) -> tuple[Any, Origin]:
    """x as a QuantizedTensor or an adopted array."""
    if isinstance(x, QuantizedTensor):
        x, origin = x if w.experts and x.expert_offsets is not None else with_one_global(x, "x"), origin_of(x)
        check_pairing(x.format, w.format)
    else:
        x, origin = adopt(x, "x")
        if float_dtype(x, "x") == "float16" and w._float16_misfit:
            raise ValueError(w._float16_misfit)
    shape, (n, k) = tuple(x.shape), w.shape[-2:]
    if shape[-1:] != (k,):
        raise ValueError(f"x has shape {shape}, but the weights are [N={n}, K={k}]; x must be [..., {k}]")
    return x, origin


def check_call(
    op: str | None,
    x: Any,
    w: PackedWeights,
    *,
    limit: Any = None,
    alpha: Any = 1.0,
    beta: Any = 0.0,
    expert_offsets: Any = None,
    out_dtype: Any = None,
    out_global_scale: Any = None,
    out_global_kind: str = "multiply",
    out_recipe: str | None = None,
    split_k: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Call:
    op, (x, origin) = _check_op(op, check_packed(w)), check_x(x, w)
    m, out_shape = math.prod(x.shape[:-1]), (*x.shape[:-1], w.shape[-2])
    if m > _MAX_TOKENS:
        raise ValueError(f"x has {m} tokens, and one call takes {_MAX_TOKENS}; split it")
    offsets = check_groups(x, w.shape, expert_offsets)

    untouched = limit is None and type(alpha) is type(beta) is float and (alpha, beta) == (1, 0)
    gating = PLAIN_GATING if untouched else check_gating(limit, alpha, beta)
    if op != "gate_up_swiglu" and gating != PLAIN_GATING:
        raise ValueError(f"{op} has no activation; leave out limit, alpha and beta")
    outs = None
    if out is not None:
        if str(out_dtype) == "nvfp4" or isinstance(out, QuantizedTensor):
            raise ValueError("out takes floats, and an NVFP4 result is always a new tensor; leave it out")
        dtype = None if out_dtype is None else result_dtype(out_dtype, "out_dtype")
        outs, out_dtype = check_outs(out, op, origin, out_shape, dtype)
    dtype = default_out_dtype(x) if out_dtype is None else out_dtype
    output = check_output(dtype, out_global_scale, out_global_kind, out_recipe, out_shape[-1], offsets)
    return Call(
        op,
        x,
        origin,
        m,
        gating,
        out_shape,
        output,
        outs,
        check_split(split_k),
        stream_handle(stream),
        offsets,
    )
