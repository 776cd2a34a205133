"""`shard`, which copies one device's part of a quantized tensor, with the bytes that it has in the whole."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from nvfp4._backends.wait import copying
from nvfp4._core.array_ops import zeros_beside
from nvfp4._core.interop import adopt
from nvfp4.reference.arrays import Array, ceil_div, dtype_name
from nvfp4.reference.formats import FORMATS
from nvfp4.reference.tensor import QuantizedTensor, check_choice, check_quantized, has_expert_globals

_AXES = {"rows": -2, "k": -1, "experts": -3}


def _integer(value: Any, argument: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument}={value!r} is not an integer; pass one")
    return operator.index(value)


def _span(size: int, index: int, count: int, multiple_of: int | None, unit: int, by: str) -> slice:
    """Returns the range that part `index` of `count` has along an axis, in multiples of `unit`."""
    if multiple_of is None:
        if size == 0 or size % (count * unit):
            raise ValueError(
                f"the size along {by!r} is {size}, which does not divide into {count} equal multiples of "
                f"{unit}; pass multiple_of= to allow unequal shards"
            )
        multiple_of = size // count
    if multiple_of < 1 or multiple_of % unit or size % multiple_of or size // multiple_of < count:
        raise ValueError(
            f"multiple_of={multiple_of} must be a multiple of {unit} that divides the size along {by!r}, "
            f"{size}, into at least {count} pieces; pass another, or take fewer shards"
        )
    each, extra = divmod(size // multiple_of, count)
    start, stop = (multiple_of * (i * each + min(i, extra)) for i in (index, index + 1))
    return slice(start, stop)


def _copy(array: Array, where: Any) -> Array:
    """Returns a copy of `array[where]`, since a view would keep the whole tensor alive."""
    array, origin = adopt(array, "q")
    with copying(array, origin):
        part = array[where]
        copy = zeros_beside(array, tuple(part.shape), dtype_name(array.dtype))
        copy[...] = part
    return origin.export(copy)


def _divided(span: slice, by: int) -> slice:
    """Converts a range of values to the range of bytes or scales, of which each serves `by` values."""
    return slice(span.start // by, ceil_div(span.stop, by)) if by else slice(None)


def _flat_rows(q: QuantizedTensor, span: slice, by: str) -> QuantizedTensor:
    """Returns some rows of a matrix whose blocks straddle rows."""
    form = FORMATS[q.format]
    k = q.shape[-1]
    if by != "rows" or len(q.shape) != 2 or span.start * k % form.block:
        raise ValueError(
            f"K={k} is not a multiple of {form.block}, so NF4 blocks straddle rows; only a matrix can be "
            f"sharded, by rows, in multiples of {form.block // np.gcd(k, form.block)}"
        )
    values = slice(span.start * k, span.stop * k)
    codes = _copy(q.codes, _divided(values, form.per_byte))
    scales = _copy(q.scales, _divided(values, form.block))
    return replace(q, codes=codes, scales=scales, flat_shape=(span.stop - span.start, k))


def shard(
    q: QuantizedTensor, index: int, count: int, *, by: str = "rows", multiple_of: int | None = None
) -> QuantizedTensor:
    """Copies part `index` of `count` of `q`, in its library and on its device, without quantizing again.

    Args:
        q: [N, K] or [E, N, K], in any format.
        index: the part to copy, counted from 0, such as a process's rank.
        count: the number of parts.
        by: "rows" divides N, "k" divides K between blocks, and "experts" divides E.
        multiple_of: allows unequal parts, each a multiple of this size, with the larger ones first. Give the
            same for gate's and up's rows and for down's K, so that their parts match.
    """
    check_quantized(q, "q")
    check_choice("by", by, _AXES)
    index, count = _integer(index, "index"), _integer(count, "count")
    if not 0 <= index < count:
        raise ValueError(f"there is no shard {index} among {count}; they are counted from 0")
    if len(q.shape) < -_AXES[by] or (by == "experts" and len(q.shape) != 3):
        raise ValueError(f"q has shape {q.shape}, which has no {by}; pass [N, K], or [E, N, K] for experts")
    if q.expert_offsets is not None and by != "k":
        raise ValueError("q's rows are grouped by expert_offsets, which would no longer fit; shard it by 'k'")
    form = FORMATS[q.format]
    multiple_of = None if multiple_of is None else _integer(multiple_of, "multiple_of")
    unit = form.k_unit if by == "k" and not q.flat_shape else 1
    span = _span(q.shape[_AXES[by]], index, count, multiple_of, unit, by)
    if q.flat_shape:
        return _flat_rows(q, span, by)
    if by == "k":
        codes, scales = ((..., _divided(span, values)) for values in (form.per_byte, form.block))
        return replace(q, codes=_copy(q.codes, codes), scales=_copy(q.scales, scales))
    where = span if by == "experts" else (..., span, slice(None))
    scale = _copy(q.global_scale, span) if by == "experts" and has_expert_globals(q) else q.global_scale
    return replace(q, codes=_copy(q.codes, where), scales=_copy(q.scales, where), global_scale=scale)
