"""The oracle's matrix products, with exact sums or with the roundings of a tensor core.

A result is `sum * factor + bias`, each step rounded to float32, where `factor` is the float32 product
of the two global scales. `rows` (tokens, counted over all leading axes of x) and `cols` (weight rows)
pick a part of the result, which then has shape [rows, cols].
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from nvfp4.reference.adders import (
    ADDER_8BIT_BLACKWELL,
    ADDER_16BIT,
    ADDER_16BIT_AMPERE,
    ADDER_FP8_HOPPER,
    ONE_MULTIPLY_SHIFT,
    Summation,
    Terms,
    as_summation,
    sum_blocks,
    sum_products,
)
from nvfp4.reference.arrays import to_numpy
from nvfp4.reference.formats import BLOCK, E2M1, FORMATS
from nvfp4.reference.fp8 import fp8_operands, shifted
from nvfp4.reference.operands import Operand
from nvfp4.reference.parallel import map_chunks, slices
from nvfp4.reference.rounding import round_result

_BLAS_VALUES = 1 << 21  # the most weights that are held decoded at a time
_BLAS_TOKENS = 2048
_DECODE_VALUES = 1 << 16
_ADDER_OUTPUTS = 1 << 13  # The 16 products of each output must fit in the cache.
_ADDER_TOKENS = 64
_ADDER_COLUMNS = 512


def pick(selection: Any, count: int, argument: str) -> np.ndarray:
    """Returns the indices that a slice, a mask or a list of indices selects."""
    try:
        if not isinstance(selection, slice):
            selection = to_numpy(selection).reshape(-1).tolist()  # An empty array has a float dtype.
        return np.arange(count)[selection]
    except IndexError as error:
        raise ValueError(f"{argument} must select from 0 to {count - 1}: {error}") from None


def _no_sums(a: Operand, b: Operand) -> np.ndarray:
    """Returns the start of the sums. A token's scale can make a sum -0, which adding it to +0 would lose."""
    return np.full((len(a), len(b)), 0.0 if a.token_scales is None else -0.0, np.float32)


def _scaled(partial_sums: np.ndarray, a: Operand, rows: slice) -> np.ndarray:
    return partial_sums if a.token_scales is None else partial_sums * a.token_scales[rows]


def _exact_sums(a: Operand, b: Operand, ranges: list[slice]) -> np.ndarray:
    """Sums each range of k in float64, and adds the ranges' sums in float32."""
    sums = _no_sums(a, b)
    step = max(_BLAS_VALUES // b.k, 1)
    buffer = np.empty((min(step, len(b)), b.k))
    for rows in slices(len(a), _BLAS_TOKENS):
        left = a[rows].values()
        for cols in slices(len(b), step):
            part = b[cols]
            right = buffer[: len(part)]
            for piece in slices(len(part), _DECODE_VALUES // b.k):
                part[piece].values(right[piece])
            for k in ranges:
                sums[rows, cols] += _scaled((left[:, k] @ right[:, k].T).astype(np.float32), a, rows)
    return sums


def _instruction(a: Operand, b: Operand, adder: str) -> tuple[Callable[..., Terms], Callable[..., Any], int]:
    """Returns how an operand becomes terms, how products are added, and how many k share an exponent."""
    if b.shift is not None:
        return Operand.decoded_terms, partial(sum_products, adder=ADDER_FP8_HOPPER), 1
    if adder != "blackwell" or a.form is None or b.form is None:
        rule = ADDER_16BIT_AMPERE if adder == "ampere" else ADDER_16BIT
        return Operand.decoded_terms, partial(sum_products, adder=rule), 1
    if a.form.name not in b.form.x_formats and b.form.name not in a.form.x_formats:
        raise ValueError(f"Blackwell has no instruction for {a.form.name} times {b.form.name}; use 'exact'")
    if all(form.element is E2M1 and form.scale for form in (a.form, b.form)):
        return Operand.block_terms, sum_blocks, BLOCK
    return Operand.byte_terms, partial(sum_products, adder=ADDER_8BIT_BLACKWELL), 1


def _adder_sums(a: Operand, b: Operand, ranges: list[slice], adder: str) -> np.ndarray:
    """Sums each range of k as a tensor core does, and adds the ranges' sums in float32."""
    sums = _no_sums(a, b)
    (terms_of, add, per_exponent) = _instruction(a, b, adder)

    def within(terms: Terms, k: slice) -> Terms:
        return Terms(terms.values[k], terms.exponents[k.start // per_exponent : k.stop // per_exponent])

    def fill(cols: slice) -> None:
        right = terms_of(b[cols])
        for rows in slices(len(a), _ADDER_TOKENS):
            left = terms_of(a[rows])
            for k in ranges:
                part = add(within(left, k), within(right, k), np.zeros_like(sums[rows, cols]))
                sums[rows, cols] += _scaled(part, a, rows)

    tokens = min(max(len(a), 1), _ADDER_TOKENS)
    map_chunks(fill, len(b), min(_ADDER_OUTPUTS // tokens, _ADDER_COLUMNS))
    return sums


def _operands(x: Any, weight: Any, rows: Any, cols: Any, summation: Summation) -> tuple[Operand, Operand]:
    a, b = Operand.of(x, "x"), Operand.of(weight, "the weight")
    a, b = a.beside(b), b.beside(a)
    if len(b.leading) != 1:
        raise ValueError(f"the weight has shape {(*b.leading, b.k)}, but must be a matrix [N, K]")
    if a.k != b.k:
        raise ValueError(f"x has K={a.k} but the weight has K={b.k}; x is [..., K] and weights are [N, K]")
    a = a if rows is None else a[pick(rows, len(a), "rows")]
    if summation.unsigned_scales:
        a, b = a.with_unsigned_scales(), b.with_unsigned_scales()
    if power := summation.weight_shift:
        b = replace(b, power=power, multiplier=shifted(b.multiplier, power))
    if summation.compute:
        a, b = fp8_operands(a, b)  # The shift depends on all of the weight's rows.
    return a, b if cols is None else b[pick(cols, len(b), "cols")]


def project(x: Any, weight: Any, bias: Any, summation: Any, rows: Any, cols: Any) -> np.ndarray:
    """Returns `x @ weight.T + bias` in float32, where `bias` is float32 [N] or None."""
    summation = as_summation(summation)
    a, b = _operands(x, weight, rows, cols, summation)
    ranges = summation.ranges(a.k)
    if bias is not None:
        bias = bias if cols is None else bias[pick(cols, len(bias), "cols")]
    with np.errstate(all="ignore"):
        if summation.adder == "exact":
            result = _exact_sums(a, b, ranges)
        else:
            result = _adder_sums(a, b, ranges, summation.adder)
        result *= a.multiplier * b.multiplier
        if bias is not None:
            result += bias
    return result.reshape(*a.leading, len(b))


def matmul(
    a: Any, b: Any, *, summation: str | Summation = "exact", rows: Any = None, cols: Any = None
) -> np.ndarray:
    """Returns `a @ b.T` in float32, where each side is a QuantizedTensor or a float array.

    float32 and float64 arrays are rounded to bfloat16 first, as the kernels do. "blackwell" is the
    adder of the formats' own instruction when both sides are quantized, and otherwise the same as "hopper".
    """
    return round_result(project(a, b, None, summation, rows, cols), "float32")


def error_bound(a: Any, b: Any, *, rows: Any = None, cols: Any = None) -> np.ndarray:
    """Bounds, per element, how far any kernel's float32 `a @ b.T` is from `matmul(a, b)`, short of overflow.

    It does not cover `compute="fp8"`, which rounds its operands.

    Let S be the sum of |products|, which bounds every term and partial sum. An adder that keeps at
    least 24 aligned bits and takes at least 8 products at once loses under S * 2**-24 on each of its 9
    terms and S * 2**-23 on the result: under 1.5 * S * 2**-24 for each k. Splitting K eight ways,
    rounding the exact sum and scaling add under 16 such units. The last term covers underflow, which
    a `weight_shift` brings nearer for NVFP4 weights.
    """
    left, right = _operands(a, b, rows, cols, Summation())
    nearer = 2.0**-ONE_MULTIPLY_SHIFT if right.form is FORMATS["nvfp4"] else 1.0

    def magnitudes(side: Operand, least: float) -> np.ndarray:
        values = np.abs(side.values())
        return np.where(values == 0, 0, np.maximum(values, least))

    with np.errstate(all="ignore"):
        total = magnitudes(left, left.least_normal) @ magnitudes(right, nearer * right.least_normal).T
        bound = (1.5 * left.k + 16) * (total * 2.0**-24 + nearer * 2.0**-149)
        bound = bound * float(left.multiplier * right.multiplier) + 2.0**-149
    return bound.reshape(*left.leading, len(right))
