"""The activations, each as one fixed sequence of IEEE float32 operations.

They use only add, multiply, FMA, min, max and a shift, so every GPU gives these bits. The sigmoid has
no division and no branch, which keeps a kernel's epilogue a straight run of full-rate instructions.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nvfp4.reference.arrays import Array, result_dtype, to_numpy
from nvfp4.reference.parallel import map_chunks
from nvfp4.reference.rounding import fma, round_result
from nvfp4.reference.tensor import host_scalar


def _float32s(*spelled: str) -> tuple[np.float32, ...]:
    return tuple(np.float32(float.fromhex(text)) for text in spelled)


ONE = np.float32(1)
EXP_FLOOR = np.float32(-88)  # Here n = -127, whose exponent field is 0, so the exponential is 0.
LOG2_E = np.float32(1 / np.log(2))
LN2_HIGH = np.float32(np.log(2))
LN2_LOW = np.float32(np.log(2) - np.float64(LN2_HIGH))
ROUNDER = np.float32(1.5 * 2**23 + 127)  # Adding it leaves round(x) + 127 in the low mantissa bits.
# These are minimax fits in relative error, highest power first: exp on [-ln2/2, ln2/2] to 9.2e-8,
# and 1/(1+e) on [0, 1] to 1.7e-3.
EXP_POLYNOMIAL = _float32s(
    "0x1.0fa81ep-7", "0x1.573a74p-5", "0x1.555a6cp-3", "0x1.fffdc4p-2", "0x1.fffff6p-1", "1"
)
RECIPROCAL_POLYNOMIAL = _float32s("-0x1.c65286p-3", "0x1.54bde4p-1", "-0x1.e2b7aep-1", "0x1.ff1cd6p-1")
# GELU's tanh form is g * sigmoid(g * (GELU_LINEAR + GELU_CUBIC * g**2)), as 1 + tanh(z) = 2 * sigmoid(2 * z).
GELU_LINEAR = np.float32(2 * np.sqrt(2 / np.pi))
GELU_CUBIC = np.float32(2 * np.sqrt(2 / np.pi) * 0.044715)

_CHUNK_VALUES = 1 << 16


class Gating(NamedTuple):
    """SwiGLU's parameters. Each default leaves its operand's bits as they are."""

    limit: np.float32 = np.float32(np.inf)
    alpha: np.float32 = ONE
    beta: np.float32 = np.float32(-0.0)  # Adding -0 changes no bit, even of -0.


PLAIN_GATING = Gating()
Parameters = tuple[np.float32, ...]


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
    """Returns 1 / (1 + exp(-z)) of float32 z, within 4 ulp wherever that is a normal number."""
    with np.errstate(all="ignore"):
        z = to_numpy(z).astype(np.float32)
        return round_result(_sigmoid(z.reshape(-1)), "float32").reshape(z.shape)


def _swiglu(
    gate: np.ndarray, up: np.ndarray, limit: np.float32, alpha: np.float32, beta: np.float32
) -> np.ndarray:
    a = np.minimum(gate, limit)
    u = np.maximum(np.minimum(up, limit), -limit) + beta
    return (a * _sigmoid(alpha * a)) * u


def _geglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return (gate * _sigmoid(gate * fma(gate * gate, GELU_CUBIC, GELU_LINEAR))) * up


def _relu2(y: np.ndarray) -> np.ndarray:
    positive = np.maximum(y, np.float32(0))
    return positive * positive


class Activation(NamedTuple):
    """One activation, as the oracle computes it.

    Attributes:
        inputs: 2 if it is gated, and so takes gate and up, or else 1.
        function: takes the inputs as float32 arrays, and then the parameters.
        defaults: its parameters when the caller gives none.
    """

    inputs: int
    function: Callable[..., np.ndarray]
    defaults: Parameters = ()


ACTIVATIONS = {
    "swiglu": Activation(2, _swiglu, PLAIN_GATING),
    "geglu": Activation(2, _geglu),
    "relu2": Activation(1, _relu2),
}


def check_parameters(activation: str | None, limit: Any, alpha: Any, beta: Any) -> Parameters:
    """Returns the parameters of this activation, or of none. Only SwiGLU has any."""
    untouched = limit is None and type(alpha) is type(beta) is float and (alpha, beta) == (1, 0)
    gating = PLAIN_GATING if untouched else check_gating(limit, alpha, beta)
    if activation is not None and ACTIVATIONS[activation].defaults:
        return gating
    if gating != PLAIN_GATING:
        found = "no activation" if activation is None else f"activation={activation!r}"
        raise ValueError(
            f"limit={limit}, alpha={alpha} and beta={beta} describe SwiGLU, but this call has {found}; "
            "leave them out"
        )
    return ()


def activate(name: str, inputs: Sequence[np.ndarray], parameters: Parameters) -> np.ndarray:
    """Applies an activation to float32 arrays of one shape."""
    function, flat = ACTIVATIONS[name].function, [array.reshape(-1) for array in inputs]
    result = np.empty(inputs[0].size, np.float32)

    def fill(piece: slice) -> None:
        result[piece] = function(*(array[piece] for array in flat), *parameters)

    map_chunks(fill, result.size, _CHUNK_VALUES)
    return result.reshape(inputs[0].shape)


def _activate_any(name: str, inputs: Sequence[Array], parameters: Parameters, out_dtype: Any) -> np.ndarray:
    """Applies an activation to arrays of any library and float type, and rounds the result."""
    dtype = result_dtype(out_dtype, "out_dtype")
    with np.errstate(over="ignore", invalid="ignore"):
        arrays = np.broadcast_arrays(*(to_numpy(array).astype(np.float32) for array in inputs))
    return round_result(activate(name, arrays, parameters), dtype)


def swiglu(
    gate: Array,
    up: Array,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: Any = "float32",
) -> np.ndarray:
    """Returns `a * sigmoid(alpha * a) * (clip(up, -limit, limit) + beta)` with `a = min(gate, limit)`."""
    return _activate_any("swiglu", (gate, up), check_gating(limit, alpha, beta), out_dtype)


def geglu(gate: Array, up: Array, *, out_dtype: Any = "float32") -> np.ndarray:
    """Returns `gelu(gate) * up`, with GELU in its tanh form."""
    return _activate_any("geglu", (gate, up), (), out_dtype)


def relu2(y: Array, *, out_dtype: Any = "float32") -> np.ndarray:
    """Returns `max(y, 0) ** 2`. NaN stays NaN."""
    return _activate_any("relu2", (y,), (), out_dtype)
