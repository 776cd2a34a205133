"""`from_packed`, which takes other libraries' NVFP4 bytes and rearranges but never recomputes them."""

from typing import Any

from nvfp4._api.swizzle import Shape, swizzled_shapes, unpermute, unswizzle
from nvfp4._backends.wait import copying
from nvfp4._core.array_ops import contiguous
from nvfp4._core.interop import adopt, check_same_place
from nvfp4.reference.arrays import Array, as_bytes, is_torch
from nvfp4.reference.formats import BLOCK
from nvfp4.reference.tensor import QuantizedTensor, check_choice

_CODE_AXES = {"nk": "[..., N, K/2]", "kn": "[..., K/2, N]"}
_BLOCK_BYTES = BLOCK // 2
_PERMUTED_AXES = 6


def _in_order(shape: Shape, order: str) -> Shape:
    """Converts a shape from the order "nk" to `order`, or back."""
    return shape if order == "nk" else (*shape[:-2], *shape[:-3:-1])


def _scales_shape(codes: Shape, order: str) -> Shape | None:
    """Returns the shape [..., N, K/16] that these codes' scales have, or None if K is not whole blocks."""
    *leading, k_bytes = _in_order(codes, order)
    return None if k_bytes == 0 or k_bytes % _BLOCK_BYTES else (*leading, k_bytes // _BLOCK_BYTES)


def _diagnose(codes: Shape, scales: Shape, order: str) -> str | None:
    """Returns a remedy if the shapes fit a known arrangement other than the one that was named."""
    other = "kn" if order == "nk" else "nk"
    shape, other_shape = _scales_shape(codes, order), _scales_shape(codes, other)
    if other_shape and scales == _in_order(other_shape, other):
        batched = len(codes) == 3 and other == "kn"
        return f"these shapes fit order={other!r}" + ", or order='nkl' if they are [N, K/2, L]" * batched
    if scales == (*codes[:-2], codes[-2] / BLOCK, 2 * codes[-1]):
        return "these codes look like [K, N/2], so repack them with two neighbours along K in each byte"
    if shape and scales == _in_order(shape, other):
        return "the order applies to both arrays, so swap the last two axes of scales"
    if shape and scales in swizzled_shapes(shape):
        return "if they are swizzled, pass scale_layout='128x4'"
    return None


def _linear_scales(scales: Array, codes: Shape, shape: Shape, order: str) -> Array:
    found, needed = tuple(scales.shape), _in_order(shape, order)
    if found != needed:
        raise ValueError(
            f"scales has shape {found}, but codes {codes} in order={order!r} are {_CODE_AXES[order]} and "
            f"need {needed}, one for each {BLOCK} values along K; "
            + (_diagnose(codes, found, order) or "reshape them, without any padding")
        )
    return contiguous(scales if order == "nk" else scales.swapaxes(-1, -2))


def _swizzled_scales(scales: Array, shape: Shape, order: str) -> Array:
    """Returns row-major scales from the 128x4 layout.

    The swizzle is always of [N, K/16]. Beside [K/2, N] codes, some libraries transpose its 2-D form.
    """
    found, allowed = tuple(scales.shape), swizzled_shapes(shape)
    if order == "kn" and scales.ndim > 1 and found != allowed[0] and _in_order(found, order) in allowed:
        if found in allowed:
            raise ValueError(
                f"scales has shape {found}, which is ambiguous in order='kn', as it fits the 128x4 layout "
                "both as it is and transposed; if it was transposed with the codes, as by torchao's .t(), "
                f"swap its last two axes back, and in either case reshape it to {allowed[0]}"
            )
        scales = scales.swapaxes(-1, -2)
    return unswizzle(scales, shape, "scales")


def _is_batched_last(codes: Array, scales: Array, scale_layout: str) -> bool:
    """Returns whether the arrays can only be [N, K/2, L] and their scales, as GPU MODE's problems have them.

    Such linear scales also fit order="kn", so there the last axis must be the outermost one in memory.
    """
    if codes.ndim != 3 or scales.ndim == _PERMUTED_AXES:
        return codes.ndim == 3
    rows, k_bytes, batches = codes.shape
    strides = codes.stride() if is_torch(codes) else codes.strides
    outermost = batches == 1 or strides[2] > strides[0] > strides[1]
    fits = k_bytes > 0 and tuple(scales.shape) == (rows, k_bytes / _BLOCK_BYTES, batches)
    return outermost and fits and scale_layout == "linear"


def _batches_first(codes: Array, scales: Array, scale_layout: str) -> tuple[Array, Array]:
    """Returns codes [L, N, K/2] and linear scales [L, N, K/16], from the order "nkl"."""
    given = tuple(codes.shape)
    if len(given) != 3 or not given[1] or given[1] % _BLOCK_BYTES:
        raise ValueError(
            f"codes has shape {given}, but order='nkl' needs [N, K/2, L], "
            f"with K a positive multiple of {BLOCK}"
        )
    rows, blocks, batches = needed = given[0], given[1] // _BLOCK_BYTES, given[2]
    if scales.ndim == _PERMUTED_AXES:
        scales = unpermute(scales, (batches, rows, blocks))
    elif scale_layout != "linear":
        scales = unswizzle(scales, (batches, rows, blocks), "scales")
    elif tuple(scales.shape) == needed:
        scales = scales.swapaxes(1, 2).swapaxes(0, 1)
    else:
        raise ValueError(
            f"scales has shape {tuple(scales.shape)}, but codes {given} in order='nkl' need {needed}, "
            f"or permuted scales with {_PERMUTED_AXES} axes"
        )
    return codes.swapaxes(1, 2).swapaxes(0, 1), scales


def from_packed(
    codes: Array,
    scales: Array,
    global_scale: Any = 1.0,
    *,
    global_kind: str = "multiply",
    order: str = "nk",
    nibble_order: str = "low_first",
    scale_layout: str = "linear",
) -> QuantizedTensor:
    """Returns another library's NVFP4 bytes as a QuantizedTensor [..., N, K], in their library and device.

    The result is contiguous, and shares the memory of an input that is already as it should be.
    On a GPU the work goes to the library's current stream, and the call does not wait.

    Args:
        codes: uint8, int8 or float4_e2m1fn_x2. Each byte holds two neighbours along K.
        scales: uint8, int8 or float8_e4m3fn: one E4M3 scale for each 16 values along K.
        global_scale: one number, or for 3-D codes one for each expert.
        global_kind: whether decoding is to "multiply" or "divide" by it.
        order: "nk" for codes [..., N, K/2] and scales [..., N, K/16],
            or "kn" for codes [..., K/2, N] and scales [..., K/16, N],
            or "nkl" for codes [N, K/2, L] and scales [N, K/16, L] or [32, 4, N/128, 4, K/64, L].
            GPU MODE's tensors have that last order, and are recognised without it.
        nibble_order: "low_first" if the even k is in a byte's low nibble, or else "high_first".
        scale_layout: "linear", or "128x4" for swizzled scales in a shape that `unswizzle_scales` takes.
            With order="kn", that shape's last two axes may be swapped.
    """
    check_choice("order", order, (*_CODE_AXES, "nkl"))
    check_choice("nibble_order", nibble_order, ("low_first", "high_first"))
    check_choice("scale_layout", scale_layout, ("linear", "128x4"))
    codes, origin = adopt(as_bytes(codes, "codes", ("int8", "float4_e2m1fn_x2")), "codes")
    scales, scales_origin = adopt(as_bytes(scales, "scales", ("int8", "float8_e4m3fn")), "scales")
    check_same_place(origin, "codes", scales_origin, "scales")
    if order == "nkl" or (order == "nk" and _is_batched_last(codes, scales, scale_layout)):
        with copying(codes, origin, scales):
            codes, scales = _batches_first(codes, scales, scale_layout)
        order, scale_layout = "nk", "linear"
    given = tuple(codes.shape)
    if len(given) < 2:
        raise ValueError(f"codes has shape {given}, which does not tell N; reshape it to {_CODE_AXES[order]}")
    shape = _scales_shape(given, order)
    if shape is None:
        k = 2 * _in_order(given, order)[-1]
        raise ValueError(
            f"codes {given} in order={order!r} are {_CODE_AXES[order]}, so K={k}, "
            f"which is not a positive multiple of {BLOCK}; "
            + (_diagnose(given, tuple(scales.shape), order) or "check the order, or pad K with zero codes")
        )
    with copying(codes, origin, scales):
        if scale_layout == "linear":
            scales = _linear_scales(scales, given, shape, order)
        else:
            scales = _swizzled_scales(scales, shape, order)
        if nibble_order == "high_first":
            codes = (codes << 4) | (codes >> 4)
        codes = contiguous(codes if order == "nk" else codes.swapaxes(-1, -2))
        codes, scales = origin.export(codes), origin.export(scales)
        return QuantizedTensor(codes, scales, global_scale, global_kind=global_kind)
