"""Quantizes and dequantizes any format, a few rows at a time so that extra memory stays small."""

import math
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference import feedback
from nvfp4.reference.arrays import Array, ceil_div, dtype_name, float_dtype, on_device, result_dtype, to_numpy
from nvfp4.reference.encoders import ENCODERS, recipe_name
from nvfp4.reference.experts import check_offsets, expert_rows
from nvfp4.reference.formats import BLOCK, FORMATS
from nvfp4.reference.parallel import map_chunks
from nvfp4.reference.recipes import FLOAT32_MAX, ONE, RECIPES, arithmetic_dtype
from nvfp4.reference.rounding import round_result
from nvfp4.reference.search import HEADROOM
from nvfp4.reference.tensor import (
    GLOBAL_KINDS,
    QuantizedTensor,
    check_activation_format,
    check_choice,
    check_quantized,
    check_shape,
    checked_globals,
    device_scalar,
    has_expert_globals,
    has_group_globals,
    host_scalar,
    one_for_each,
    tensor_to_numpy,
)

METHODS = ("nearest", "search", "hessian")

_CHUNK_VALUES = 1 << 17


class Request(NamedTuple):
    """The checked arguments of `quantize`, for the oracle and the kernel alike."""

    recipe: str
    dtype: str  # the `arithmetic_dtype` of x
    amax: Any
    global_scale: Any
    global_kind: str  # the kind of the result's global scale
    offsets: Array = None  # With these expert offsets, `amax` and `global_scale` may be [E].
    method: str = "nearest"

    @property
    def format(self) -> str:
        return ENCODERS[self.recipe].format

    @property
    def needs_reciprocal(self) -> bool:
        """Whether the recipe works with the other kind of global scale than the result stores."""
        return self.global_kind != ENCODERS[self.recipe].global_kind

    def own(self, stored: np.float32) -> np.float32:
        """Returns a stored global scale in the recipe's own kind."""
        return ONE / stored if self.needs_reciprocal else stored


def check_given_global(
    recipe: str, dtype: str, global_scale: Any, global_kind: str, offsets: Array, prefix: str = ""
) -> Request:
    """Checks a global scale that the caller gave, and returns the request to quantize with it.

    `prefix` is put before the arguments' names in messages, as the "out_" of `out_global_scale`.
    """
    check_choice(f"{prefix}global_kind", global_kind, GLOBAL_KINDS)
    argument = f"{prefix}global_scale"
    global_scale = checked_globals(global_scale, None if offsets is None else offsets.shape[0], argument)
    request = Request(recipe, dtype, None, global_scale, global_kind, offsets)
    if request.needs_reciprocal and not on_device(global_scale) and global_scale.min() <= 2.0**-128:
        raise ValueError(
            f"{argument}={global_scale.min()} has no float32 reciprocal, "
            f"which recipe {recipe!r} needs; rescale x"
        )
    return request


def _checked_amax(amax: Any, offsets: Array) -> Any:
    values = one_for_each(amax, None if offsets is None else offsets.shape[0], "amax")
    if values is None:
        values = device_scalar(amax, "amax") if on_device(amax) else host_scalar(amax, "amax")
    if not on_device(values) and not np.all((values >= 0) & (values < np.inf)):
        raise ValueError(f"amax={values} must be finite and not negative; pass the largest |x| expected")
    return values


def check_method(method: str, format: str) -> None:
    check_choice("method", method, METHODS)
    if method != "nearest" and format != "nvfp4":
        raise ValueError(f"method={method!r} chooses NVFP4's scales, but format={format!r}; leave it out")


def with_method(request: Request, method: str, hessian: Any) -> Request:
    """Checks a method against the other arguments of `quantize`, and returns the request with it."""
    check_method(method, request.format)
    if (method == "hessian") != (hessian is not None):
        raise ValueError("method='hessian' and hessian=X.T @ X go together; pass both or neither")
    if method != "nearest" and request.offsets is not None:
        raise ValueError(f"method={method!r} is for weights, and expert_offsets for activations; pass one")
    return request._replace(method=method)


def check_request(
    x: Array,
    format: str,
    recipe: str | None,
    amax: Any,
    global_scale: Any,
    global_kind: str,
    offsets: Any = None,
) -> Request:
    """Checks the arguments of `quantize`, and returns them as one record."""
    check_choice("format", format, FORMATS)
    check_choice("global_kind", global_kind, GLOBAL_KINDS)
    recipe = recipe_name(recipe, format)
    recipe_kind = ENCODERS[recipe].global_kind
    dtype = arithmetic_dtype(float_dtype(x, "x"))
    if x.ndim == 0:
        raise ValueError("x is a scalar, but must have shape [..., K]")
    check_shape(tuple(x.shape), format)
    if offsets is not None:
        check_activation_format(format, "expert_offsets")
        offsets = check_offsets(offsets, tuple(x.shape))
    if not FORMATS[format].has_global_scale:
        if amax is not None or global_scale is not None or global_kind != recipe_kind:
            raise ValueError(f"{format} has no global scale; leave out amax, global_scale and global_kind")
        return Request(recipe, dtype, None, ONE, recipe_kind, offsets)
    if global_scale is not None:
        if amax is not None:
            raise ValueError("amax and global_scale both set the global scale; pass only one")
        return check_given_global(recipe, dtype, global_scale, global_kind, offsets)
    if global_kind not in ("multiply", recipe_kind):
        raise ValueError(
            f"global_kind={global_kind!r} describes a global_scale, and none was given; pass one, "
            f"or leave the kind to recipe {recipe!r}"
        )
    return Request(
        recipe, dtype, None if amax is None else _checked_amax(amax, offsets), None, recipe_kind, offsets
    )


def global_from_amax(request: Request, amax: Any) -> Any:
    """Returns the recipe's global scale, or 1 where that is zero or infinite, as for an all-zero tensor."""
    if np.ndim(amax):
        return np.array([global_from_amax(request, one) for one in amax], np.float32)
    derive = ENCODERS[request.recipe].global_scale
    assert derive is not None
    with np.errstate(all="ignore"):
        if request.method != "nearest":
            amax = min(amax * HEADROOM, FLOAT32_MAX)
        scale = derive(amax, request.dtype)
    return scale if 0 < scale < np.inf else ONE


def _float32_rows(x: np.ndarray, rows: slice) -> np.ndarray:
    """Returns rows of x as if it were [R, K], without the reshape that could copy all of a strided array."""
    if x.ndim <= 2 or x.flags.c_contiguous:
        picked = x.reshape(-1, x.shape[-1])[rows]
    else:
        picked = x[np.unravel_index(np.arange(rows.start, rows.stop), x.shape[:-1])]
    return np.ascontiguousarray(picked, np.float32)


def finite_amax(x: np.ndarray, check_finite: bool) -> np.float32:
    """Returns the largest finite |x|. With `check_finite`, a NaN or an infinity raises ValueError."""
    k = x.shape[-1]

    def scan(rows: slice) -> np.float32:
        magnitudes = np.abs(_float32_rows(x, rows))
        largest = magnitudes.max()
        if np.isfinite(largest):
            return largest
        finite = np.isfinite(magnitudes)
        if check_finite:
            where = tuple(map(int, np.unravel_index(rows.start * k + finite.argmin(), x.shape)))
            raise ValueError(
                f"x{list(where)} is {x[where]}, but only values that are finite in float32 can be quantized; "
                "remove it, or pass check_finite=False to give its block a NaN scale"
            )
        return magnitudes.max(where=finite, initial=0)

    return max(map_chunks(scan, x.size // k, _CHUNK_VALUES // k), default=np.float32(0))


@cache
def zero_block_scale(recipe: str) -> int:
    """Returns the scale byte that an NVFP4 recipe gives a block of zeros."""
    return int(quantize(np.zeros(BLOCK, np.float32), recipe=recipe).scales[0])


def quantize(
    x: Array,
    format: str = "nvfp4",
    *,
    recipe: str | None = None,
    method: str = "nearest",
    hessian: Any = None,
    amax: Any = None,
    global_scale: Any = None,
    global_kind: str = "multiply",
    check_finite: bool | None = None,
    expert_offsets: Any = None,
) -> QuantizedTensor:
    """Quantizes as `nvfp4.quantize` does, but on the CPU and with NumPy results wherever `x` lives."""
    x = to_numpy(x)
    amax, global_scale, offsets = (
        to_numpy(v) if on_device(v) else v for v in (amax, global_scale, expert_offsets)
    )
    request = check_request(x, format, recipe, amax, global_scale, global_kind, offsets)
    request = with_method(request, method, hessian)
    if hessian is not None and not (check_finite is None or check_finite):
        raise ValueError("method='hessian' would spread a NaN along its row; leave out check_finite=False")
    check_finite = check_finite is None or check_finite
    amax = request.amax
    stored = request.global_scale
    groups = None if offsets is None else expert_rows(offsets, x.shape)
    if check_finite:
        largest = finite_amax(x if groups is None else x[: groups[-1].stop], True)
    if stored is None:
        if amax is None and groups is not None:
            amax = np.array([finite_amax(x[rows], False) for rows in groups], np.float32)
        elif amax is None:
            amax = largest if check_finite else finite_amax(x, False)
        stored = global_from_amax(request, amax)
    if hessian is not None:
        factors, own = feedback.factor(hessian, x.shape[-1]), request.own(stored)
        encoded = feedback.encode(x, factors, RECIPES[request.recipe], own, request.dtype)
        return tensor_of(request, x.shape, *encoded, stored)
    if groups is None:
        return tensor_of(request, x.shape, *_encode(x, request, stored), stored)

    after = np.broadcast_to(np.zeros(1, x.dtype), (len(x) - groups[-1].stop, x.shape[1]))
    parts = [
        _encode(x[rows], request, g)
        for rows, g in zip(groups, np.broadcast_to(stored, len(groups)), strict=True)
    ]
    codes, scales = map(np.concatenate, zip(*parts, _encode(after, request, ONE), strict=True))
    return tensor_of(request, x.shape, codes, scales, stored)


def tensor_of(request: Request, shape: Any, codes: Array, scales: Array, stored: Any) -> QuantizedTensor:
    """Returns the QuantizedTensor that answers a request, with `stored` as its global scale."""
    return QuantizedTensor(
        codes,
        scales,
        stored,
        format=request.format,
        global_kind=request.global_kind,
        expert_offsets=request.offsets,
        flat_shape=tuple(shape) if FORMATS[request.format].straddles_rows else None,
    )


def _encode(x: np.ndarray, request: Request, stored: np.float32) -> tuple[np.ndarray, np.ndarray]:
    """Returns the codes and scales of x under the global scale `stored`."""
    encode = ENCODERS[request.recipe].encode
    if request.method == "search":
        encode = partial(encode, search=True)
    form = FORMATS[request.format]
    k = x.shape[-1]
    own = request.own(stored)
    codes_shape, scales_shape = form.shapes(x.shape)
    codes, scales = np.empty(codes_shape, np.uint8), np.empty(scales_shape, form.scale_dtype)
    together = form.k_unit // math.gcd(k, form.k_unit)  # This many rows end on a block's edge.

    def write(first: int, blocks: np.ndarray) -> None:
        some_codes, some_scales = encode(blocks, own, request.dtype)
        codes.reshape(-1)[first // form.per_byte :][: some_codes.size] = some_codes.reshape(-1)
        scales.reshape(-1)[first // form.k_unit :][: some_scales.size] = some_scales

    def fill(rows: slice) -> None:
        values = _float32_rows(x, rows).reshape(-1)
        whole = values.size - values.size % form.k_unit
        if whole:
            write(rows.start * k, values[:whole].reshape(-1, form.k_unit))
        if whole < values.size:
            write(rows.start * k + whole, values[None, whole:])

    map_chunks(fill, x.size // k, max(_CHUNK_VALUES // k // together, 1) * together)
    return codes, scales


def _decode_into(out: np.ndarray, q: QuantizedTensor) -> None:
    form = FORMATS[q.format]
    dtype = dtype_name(out.dtype)
    codes, scales, values = q.codes.reshape(-1), q.scales.reshape(-1), out.reshape(-1)
    apply_global = np.multiply if q.global_kind == "multiply" else np.divide
    block_bytes = form.k_unit // form.per_byte

    def fill(blocks: slice) -> None:
        some = codes[blocks.start * block_bytes : blocks.stop * block_bytes]
        some = np.pad(some, (0, -some.size % block_bytes)) if some.size % block_bytes else some
        steps = apply_global(form.scale_values(scales[blocks]), q.global_scale)
        decoded = form.byte_values.take(some, 0).reshape(-1, form.k_unit) * steps[:, None]
        part = values[blocks.start * form.k_unit : blocks.stop * form.k_unit]
        part[:] = round_result(decoded, dtype).reshape(-1)[: part.size]

    map_chunks(fill, ceil_div(values.size, form.k_unit), _CHUNK_VALUES // form.k_unit)


def dequantize(q: QuantizedTensor, dtype: Any = "float32") -> np.ndarray:
    """Returns the values of `q` as a NumPy array of `dtype`.

    Each is code * (scale * g), or code * (scale / g), computed in float32 and then rounded to `dtype`.
    """
    check_quantized(q, "q")
    values = np.empty(q.shape, result_dtype(dtype, "dtype"))
    q = tensor_to_numpy(q)
    if has_expert_globals(q):
        for expert, out in enumerate(values):
            _decode_into(out, q[expert])
    elif q.expert_offsets is not None:
        for expert, rows in enumerate(expert_rows(q.expert_offsets, q.shape)):
            scale = q.global_scale[expert] if has_group_globals(q) else q.global_scale
            group = {"codes": q.codes[rows], "scales": q.scales[rows], "global_scale": scale}
            _decode_into(values[rows], replace(q, **group, expert_offsets=None))
        values[q.expert_offsets[-1] :] = 0
    else:
        _decode_into(values, q)
    return values
