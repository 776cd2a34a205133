"""The sequence of `reference.activation`, operation for operation."""

from nvfp4.cuda_kernels.ptx.arithmetic import (
    add,
    as_bits,
    as_float,
    fma,
    magnitude,
    maximum,
    minimum,
    multiply,
    negate,
    subtract,
)
from nvfp4.cuda_kernels.runtime.numba_glue import device, f32
from nvfp4.reference.activation import (
    EXP_FLOOR,
    EXP_POLYNOMIAL,
    LN2_HIGH,
    LN2_LOW,
    LOG2_E,
    ONE,
    RECIPROCAL_POLYNOMIAL,
    ROUNDER,
)


@device
def sigmoid(z: float) -> float:
    t = maximum(negate(magnitude(z)), EXP_FLOOR)
    rounded = fma(t, LOG2_E, ROUNDER)
    n = subtract(rounded, ROUNDER)
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, t))
    c5, c4, c3, c2, c1, c0 = EXP_POLYNOMIAL
    series = fma(fma(fma(fma(fma(c5, r, c4), r, c3), r, c2), r, c1), r, c0)
    e = multiply(series, as_float(as_bits(rounded) << 23))
    d3, d2, d1, d0 = RECIPROCAL_POLYNOMIAL
    guess = fma(fma(fma(d3, e, d2), e, d1), e, d0)
    residual = fma(negate(e), guess, subtract(ONE, guess))
    q = fma(guess, fma(residual, residual, residual), guess)
    below_zero = multiply(q, e)
    return below_zero if z < f32(0) else q


@device
def plain_swiglu(gate: float, up: float) -> float:
    return multiply(multiply(gate, sigmoid(gate)), up)


@device
def swiglu(gate: float, up: float, limit: float, alpha: float, beta: float) -> float:
    a = minimum(gate, limit)
    u = add(maximum(minimum(up, limit), negate(limit)), beta)
    return multiply(multiply(a, sigmoid(multiply(alpha, a))), u)
