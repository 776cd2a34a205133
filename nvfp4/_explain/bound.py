"""The interval in which every correct kernel's result lies. docs/checking.md has the derivation.

It starts as `matmul` +- `error_bound`. Each later step is monotone in each argument, and so is rounding, so
taking a step on an interval's ends gives an interval that holds its result, with no first-order estimate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nvfp4._explain.layer import Activation, Piece
from nvfp4.reference.arrays import BFLOAT16
from nvfp4.reference.products import error_bound, matmul
from nvfp4.reference.quantization import dequantize
from nvfp4.reference.tensor import QuantizedTensor

# A kernel may first convert its operands to one of these, global scales included. None is our arithmetic.
OPERAND_TYPES = (None, "float32", "bfloat16", "float16")
ANY_OPERAND_TYPE = "any"  # This is one loose interval for them all, which only rules faults out.

_STEP_ERROR = 2.0**-21  # These 4 ulp cover a float32 step, or an approximate division.
_FLUSHED = 2.0**-126
_EXP_ERROR = 2.0**-16  # CUDA's __expf is within 2 + 1.173 |z| ulp.
_EXP_RANGE = 80.0  # Beyond it the sigmoid is 0 or 1, to far less than the next constant.
_SIGMOID_ERROR = 2.0**-12  # This is half tanh.approx's error, as sigmoid(z) = (1 + tanh(z / 2)) / 2.


class Interval(NamedTuple):
    """float64 ends, and the value that exact steps give. NaN ends mean that nothing is known."""

    low: np.ndarray
    exact: np.ndarray
    high: np.ndarray

    @classmethod
    def point(cls, value: Any) -> "Interval":
        value = np.asarray(value, np.float64)
        return cls(value, value, value)

    def plus(self, other: "Interval") -> "Interval":
        return Interval(self.low + other.low, self.exact + other.exact, self.high + other.high)

    def times(self, other: "Interval") -> "Interval":
        corners = np.array([a * b for a in (self.low, self.high) for b in (other.low, other.high)])
        return Interval(corners.min(0), self.exact * other.exact, corners.max(0))

    def clip(self, least: float, most: float) -> "Interval":
        return Interval(*(np.minimum(np.maximum(part, least), most) for part in self))

    def widened(self, relative: float, absolute: float = 0.0) -> "Interval":
        low, high = self.low - relative * np.abs(self.low), self.high + relative * np.abs(self.high)
        return Interval(low - absolute, self.exact, high + absolute)

    def stored(self) -> "Interval":
        """Widens it for a float32 step whose result may, or may not, be rounded to either 16-bit type."""
        low, exact, high = self.widened(_STEP_ERROR, _FLUSHED)
        ends = np.array([low, high], np.float32)
        for dtype in (BFLOAT16, np.float16):
            rounded = ends.astype(dtype).astype(np.float32)
            rounded = np.where(np.isinf(rounded), ends, rounded)  # Overflow on the way is a fault.
            low, high = np.minimum(low, rounded[0]), np.maximum(high, rounded[1])
        return Interval(low, exact, high)


def _converted(operand: Any, dtype: str) -> np.ndarray:
    if isinstance(operand, QuantizedTensor):
        operand = dequantize(operand, dtype)
    elif operand.itemsize > 2:
        operand = operand.astype(np.float32).astype(dtype)
    return operand.astype(np.float64)


def _projection(x: Any, weight: Any, bias: np.ndarray | None, operand_type: str | None) -> Interval:
    radius = error_bound(x, weight)
    if operand_type is None:
        exact = matmul(x, weight).astype(np.float64)
    elif operand_type == ANY_OPERAND_TYPE:
        # The bound is at least 1.5 K * 2**-24 of the sum of |products|, and a product moves by under 2**-6.
        exact, radius = matmul(x, weight).astype(np.float64), radius * (2 + 2.0**18 / (1.5 * x.shape[-1]))
    else:
        exact = _converted(x, operand_type) @ _converted(weight, operand_type).T
        radius = radius * (1 + 2.0**-6)
    radius = np.where(np.isfinite(exact + radius), radius, np.nan)
    total = Interval(exact - radius, exact, exact + radius).stored()
    return total if bias is None else total.plus(Interval.point(bias).stored()).stored()


def _sigmoid(z: Interval) -> Interval:
    low, exact, high = z.clip(-_EXP_RANGE, _EXP_RANGE)
    power = Interval(np.exp(-high), np.exp(-exact), np.exp(-low)).widened(_EXP_ERROR).stored()
    low, exact, high = power.plus(Interval.point(1)).stored()
    return Interval(1 / high, 1 / exact, 1 / low).widened(0, _SIGMOID_ERROR).stored()


def _swiglu(activation: Activation, gate: Interval, up: Interval) -> Interval:
    a, u = gate.clip(*activation.gate_range), up.clip(*activation.up_range)
    if np.isfinite([*activation.gate_range, *activation.up_range]).any():  # The limit may be rounded too.
        a, u = a.stored(), u.stored()
    z = a if activation.alpha == 1 else a.times(Interval.point(activation.alpha).stored()).stored()
    if activation.beta:
        u = u.plus(Interval.point(activation.beta).stored()).stored()
    return a.times(_sigmoid(z)).stored().times(u).stored()


def _geglu(activation: Activation, gate: Interval, up: Interval) -> Interval:
    cube = gate.times(gate).stored().times(gate).stored()
    inner = gate.plus(cube.times(Interval.point(0.044715).stored()).stored()).stored()
    z = inner.times(Interval.point(2 * np.sqrt(2 / np.pi)).stored()).stored()
    # A kernel may take the sigmoid of z, or follow the formula and round tanh(z / 2) and 1 + tanh(z / 2).
    tanh = Interval(*(np.tanh(part / 2) for part in z)).widened(0, 2 * _SIGMOID_ERROR).stored()
    by_tanh, by_sigmoid = tanh.plus(Interval.point(1)).stored().times(Interval.point(0.5)), _sigmoid(z)
    low, high = np.minimum(by_tanh.low, by_sigmoid.low), np.maximum(by_tanh.high, by_sigmoid.high)
    return gate.times(Interval(low, by_sigmoid.exact, high)).stored().times(up).stored()


def _relu2(activation: Activation, y: Interval) -> Interval:
    positive = y.clip(0, np.inf)
    return positive.times(positive).stored()


_INTERVALS: dict[str, Callable[..., Interval]] = {"swiglu": _swiglu, "geglu": _geglu, "relu2": _relu2}


def interval_of(piece: Piece, operand_type: str | None) -> Interval:
    """Returns the interval of each value of a piece, with the rounding to a float result included."""
    (x, *weights), activation = piece.operands, piece.activation
    with np.errstate(all="ignore"):
        projections = [_projection(x, q, b, operand_type) for q, b in zip(weights, piece.biases, strict=True)]
        last = projections[0] if activation is None else _INTERVALS[activation.name](activation, *projections)
        return last.stored()  # It may be made in one 16-bit type and written in the other.
