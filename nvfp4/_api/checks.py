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
from nvfp4.reference.activation import check_parameters
from nvfp4.reference.arrays import Array, dtype_name, float_dtype, is_torch, result_dtype
from nvfp4.reference.operations import (
    OPERATIONS,
    Operation,
    activated,
    check_groups,
    check_output,
    default_out_dtype,
)
from nvfp4.reference.tensor import QuantizedTensor, check_choice, check_pairing, with_one_global

_FUNCTIONS = {name: op for name, op in OPERATIONS.items() if name == op.function}
_MAX_TOKENS = 2**31 - 256  # TMA's coordinates are int32.


def _check_op(name: str | None, activation: str | None, w: PackedWeights) -> Operation:
    weights = 2 if w.paired else 1
    if name is None:
        name = activated("swiglu" if activation is None else activation, 2).name if w.paired else "gemm"
    check_choice("op", name, _FUNCTIONS)
    op = _FUNCTIONS[name]
    if op.weights < weights:
        raise ValueError("gemm takes one weight, but w is a gate and up pair; call gate_up, or pack(weight)")
    if op.weights > weights:
        raise ValueError(f"{name} takes a gate and up pair, but w is one weight; make it with pack(gate, up)")
    if activation is None:
        return op
    op = activated(activation, weights)
    if op.function != name:
        raise ValueError(f"activation={activation!r} belongs to {op.function}, not to {name}; leave one out")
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
    out: Any, results: int, origin: Origin, shape: tuple[int, ...], dtype: str | None
) -> tuple[list[Array], str]:
    """Returns the arrays to fill, and their dtype."""
    if results == 2 and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError("gate_up has two results; pass out=(gate_out, up_out)")
    outs = list(out) if results == 2 else [out]
    for given in outs:
        if isinstance(given, tuple | list | np.generic):
            raise TypeError(f"out is a {type(given).__name__}; pass an array of shape {shape}")
        array, where = adopt(given, "out")
        if is_torch(given) and given.is_neg():
            raise TypeError(
                "out is a negative view, whose memory does not hold its values; pass a new tensor"
            )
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
    """Returns x as a QuantizedTensor or an adopted array, and where it came from."""
    if isinstance(x, QuantizedTensor):
        x, origin = x if w.experts and x.expert_offsets is not None else with_one_global(x, "x"), origin_of(x)
        check_pairing(x.format, w.format, w.compute)
    else:
        x, origin = adopt(x, "x")
        if float_dtype(x, "x") == "float16" and w._float16_misfit:
            raise ValueError(w._float16_misfit)
    shape, (n, k) = tuple(x.shape), w.shape[-2:]
    if shape[-1:] != (k,):
        raise ValueError(f"x has shape {shape}, but the weights are [N={n}, K={k}]; x must be [..., {k}]")
    return x, origin


def check_call(
    name: str | None,
    x: Any,
    w: PackedWeights,
    *,
    activation: str | None = None,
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
    slots: int | None = None,
) -> Call:
    """Checks a call of the public function with this name, or of the default one for `w`.

    With `slots`, it is the first GEMM of `moe`, which has so many rows and the offsets of our own sort.
    """
    op = _check_op(name, activation, check_packed(w))
    x, origin = check_x(x, w)
    leading = x.shape[:-1] if slots is None else (slots,)
    m, out_shape = math.prod(leading), (*leading, w.shape[-2])
    if m > _MAX_TOKENS:
        raise ValueError(f"x has {m} tokens, and one call takes {_MAX_TOKENS}; split it")
    offsets = check_groups(x, w.shape, expert_offsets) if slots is None else expert_offsets
    parameters = check_parameters(op.activation, limit, alpha, beta)
    outs = None
    if out is not None:
        if str(out_dtype) == "nvfp4" or isinstance(out, QuantizedTensor):
            raise ValueError("out takes floats, and an NVFP4 result is always a new tensor; leave it out")
        dtype = None if out_dtype is None else result_dtype(out_dtype, "out_dtype")
        outs, out_dtype = check_outs(out, op.results, origin, out_shape, dtype)
    dtype = default_out_dtype(x) if out_dtype is None else out_dtype
    output = check_output(dtype, out_global_scale, out_global_kind, out_recipe, out_shape[-1], offsets)
    return Call(
        op=op,
        x=x,
        origin=origin,
        m=m,
        parameters=parameters,
        out_shape=out_shape,
        output=output,
        outs=outs,
        split_k=check_split(split_k),
        stream=stream_handle(stream),
        offsets=offsets,
    )
