"""SwiGLU as one fixed sequence of IEEE float32 operations.

It uses only add, multiply, FMA, min, max and a shift, so every GPU gives these bits. The sigmoid has
no division and no branch, which keeps a kernel's epilogue a straight run of full-rate instructions.
"""

from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.arrays import Array, result_dtype, to_numpy
from nvfp4.reference.parallel import map_chunks
from nvfp4.reference.rounding import fma, round_result
from nvfp4.reference.tensor import host_scalar


def _float32s(*spelled: str) -> tuple[np.float32, ...]:
    return tuple(np.float32(float.fromhex(text)) for text in spelled)


ONE = np.float32(1)
EXP_FLOOR = np.float32(-88)  # here n = -127, whose exponent field is 0, so the exponential is exactly 0
LOG2_E = np.float32(1 / np.log(2))
LN2_HIGH = np.float32(np.log(2))
LN2_LOW = np.float32(np.log(2) - np.float64(LN2_HIGH))
ROUNDER = np.float32(1.5 * 2**23 + 127)  # adding it leaves round(x) + 127 in the low mantissa bits
# Minimax fits in relative error, highest power first: exp on [-ln2/2, ln2/2] to 9.2e-8,
# and 1/(1+e) on [0, 1] to 1.7e-3.
EXP_POLYNOMIAL = _float32s(
    "0x1.0fa81ep-7", "0x1.573a74p-5", "0x1.555a6cp-3", "0x1.fffdc4p-2", "0x1.fffff6p-1", "1"
)
RECIPROCAL_POLYNOMIAL = _float32s("-0x1.c65286p-3", "0x1.54bde4p-1", "-0x1.e2b7aep-1", "0x1.ff1cd6p-1")

_CHUNK_VALUES = 1 << 16


class Gating(NamedTuple):
    """The activation's parameters. Each default leaves its operand's bits as they are."""

    limit: np.float32 = np.float32(np.inf)
    alpha: np.float32 = ONE
    beta: np.float32 = np.float32(-0.0)  # x + -0 is x even for x = -0


PLAIN_GATING = Gating()


def check_gating(limit: Any, alpha: Any, beta: Any) -> Gating:
    limit = host_scalar(0 if limit is None else limit, "limit")
    alpha, beta = host_scalar(alpha, "alpha"), host_scalar(beta, "beta")
    if not limit >= 0:
        raise ValueError(f"limit={limit} must be positive; pass None or 0 for no clamp")
    if not (np.isfinite(alpha) and np.isfinite(beta)):
        raise ValueError(f"alpha={alpha} and beta={beta} must be finite; plain SwiGLU has 1 and 0")
    return Gating(limit or PLAIN_GATING.limit, alpha, beta or PLAIN_GATING.beta)


def _horner(coefficients: tuple[np.float32, ...], x: np.ndarray) -> np.ndarray:
    value: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        value = fma(value, x, coefficient)
    return value


def _sigmoid(z: np.ndarray) -> np.ndarray:
    # e = exp(-|z|) = 2**n * exp(r), which cannot overflow.
    t = np.maximum(-np.abs(z), EXP_FLOOR)
    rounded = fma(t, LOG2_E, ROUNDER)
    n = rounded - ROUNDER
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, t))
    e = _horner(EXP_POLYNOMIAL, r) * (rounded.view(np.uint32) << 23).view(np.float32)
    # q = 1 / (1 + e): a guess, and one third-order step on its residual. 1 + e is never rounded.
    guess = _horner(RECIPROCAL_POLYNOMIAL, e)
    residual = fma(-e, guess, ONE - guess)
    q = fma(guess, fma(residual, residual, residual), guess)
    return np.where(z < 0, q * e, q)


def sigmoid(z: Array) -> np.ndarray:
    """1 / (1 + exp(-z)) of float32 z, within 4 ulp wherever that is a normal number."""
    with np.errstate(all="ignore"):
        z = to_numpy(z).astype(np.float32)
        return round_result(_sigmoid(z.reshape(-1)), "float32").reshape(z.shape)


def apply_gating(gate: np.ndarray, up: np.ndarray, gating: Gating) -> np.ndarray:
    """The activation on float32 arrays of one shape."""
    result = np.empty(gate.size, np.float32)
    gates, ups = gate.reshape(-1), up.reshape(-1)

    def fill(piece: slice) -> None:
        a = np.minimum(gates[piece], gating.limit)
        u = np.maximum(np.minimum(ups[piece], gating.limit), -gating.limit) + gating.beta
        result[piece] = (a * _sigmoid(gating.alpha * a)) * u

    map_chunks(fill, gate.size, _CHUNK_VALUES)
    return result.reshape(gate.shape)


def swiglu(
    gate: Array,
    up: Array,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: Any = "float32",
) -> np.ndarray:
    """`a * sigmoid(alpha * a) * (clip(up, -limit, limit) + beta)` with `a = min(gate, limit)`, in float32."""
    gating, dtype = check_gating(limit, alpha, beta), result_dtype(out_dtype, "out_dtype")
    with np.errstate(over="ignore", invalid="ignore"):
        gate, up = np.broadcast_arrays(to_numpy(gate).astype(np.float32), to_numpy(up).astype(np.float32))
    return round_result(apply_gating(gate, up, gating), dtype)
