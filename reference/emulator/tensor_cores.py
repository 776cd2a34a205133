"""Computes the result of one tensor-core instruction from the bytes of its operands.

`a` is [M, 32] and `b` is [N, 32], with K along the bytes. `c` is the float32 accumulator as bytes, [M, N, 4].
All of them may have a first axis of warps. The adders get that axis last, where NumPy is fastest.
"""

from functools import cache

import numpy as np

from nvfp4.reference.adders import (
    ADDER_8BIT_BLACKWELL,
    Adder,
    Terms,
    nominal_exponents,
    sum_blocks,
    sum_products,
)
from nvfp4.reference.emulator.data import Data
from nvfp4.reference.formats import BLOCK, E2M1_VALUES, E4M3_VALUES, E8M0_VALUES
from nvfp4.reference.rounding import round_result

HALF_DTYPES = {"bf16": "bfloat16", "f16": "float16"}
_CODE_PAIRS = E2M1_VALUES[np.stack([np.arange(256) & 15, np.arange(256) >> 4], 1)].astype(np.float64)


@cache
def _table(kind: str) -> Terms:
    """Returns the value and nominal exponent of every bit pattern of a PTX type."""
    if kind == "e2m1":
        values, name = np.tile(E2M1_VALUES, 16), "e2m1"  # Only the low nibble counts.
    elif kind == "e4m3":
        values, name = E4M3_VALUES, "e4m3"
    elif kind == "ue4m3":
        values, name = np.tile(E4M3_VALUES[:128], 2), "e4m3"  # Hardware ignores bit 7.
    elif kind == "ue8m0":
        values, name = E8M0_VALUES, "e8m0"
    else:
        values, name = np.arange(1 << 16, dtype=np.uint16).view(HALF_DTYPES[kind]), HALF_DTYPES[kind]
    values = values.astype(np.float64)
    return Terms(values, nominal_exponents(values, name))


def _look_up(patterns: np.ndarray, kind: str) -> Terms:
    table = _table(kind)
    by_k = patterns.T.astype(np.intp, order="C")
    return Terms(table.values.take(by_k), table.exponents.take(by_k))


def _floats(c: np.ndarray) -> np.ndarray:
    values = np.ascontiguousarray(c).view(np.float32)[..., 0]
    return values if values.ndim == 2 else np.ascontiguousarray(values.transpose(1, 2, 0))


def _result(sums: np.ndarray) -> np.ndarray:
    return round_result(sums if sums.ndim == 2 else sums.transpose(2, 0, 1), "float32")


def multiply_halves(a: np.ndarray, b: np.ndarray, c: np.ndarray, *, kind: str, adder: Adder) -> np.ndarray:
    left, right = (_look_up(np.ascontiguousarray(side).view(np.uint16), kind) for side in (a, b))
    return _result(sum_products(left, right, _floats(c), adder))


def negated(operand: Data, kind: str) -> Data:
    """Flips the sign of every value of a PTX type. An e2m1 byte may hold one code or two."""
    signs = {"e2m1": [0x88], "e4m3": [0x80]}.get(kind, [0, 0x80])
    return Data(operand.bytes ^ np.resize(np.array(signs, np.uint8), operand.bytes.shape[-1]), operand.marks)


def multiply_bytes(
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    *scales: np.ndarray,
    types: tuple[str, str],
    adder: Adder = ADDER_8BIT_BLACKWELL,
) -> np.ndarray:
    """Multiplies E4M3 or E2M1 codes, stored one to a byte.

    `scales` is empty, or holds a ue8m0 for each row of `a` and then one for each row of `b`.
    """
    sides = [_look_up(a, types[0]), _look_up(b, types[1])]
    for index, patterns in enumerate(scales):
        values, exponents = sides[index]
        scale = _look_up(patterns, "ue8m0")
        sides[index] = Terms(values * scale.values, exponents + scale.exponents)
    return _result(sum_products(sides[0], sides[1], _floats(c), adder))


def _scaled(codes: np.ndarray, scales: np.ndarray, scale_format: str) -> Terms:
    blocks = 2 * codes.shape[-1] // BLOCK
    values, exponents = _look_up(scales.repeat(blocks // scales.shape[-1], -1), scale_format)
    unscaled = _CODE_PAIRS.take(codes, 0).reshape(*codes.shape[:-1], -1)
    return Terms(unscaled.T * values.repeat(BLOCK, 0), exponents)


def multiply_scaled(
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    a_scales: np.ndarray,
    b_scales: np.ndarray,
    *,
    scale_format: str,
) -> np.ndarray:
    """Multiplies packed E2M1 codes that have 4 or 2 block scales in each row."""
    left, right = _scaled(a, a_scales, scale_format), _scaled(b, b_scales, scale_format)
    return _result(sum_blocks(left, right, _floats(c)))
