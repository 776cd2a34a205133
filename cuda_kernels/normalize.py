"""A value times or over its block's factor, with the E2M1 code that IEEE arithmetic would give it.

A NaN gets code 0, and so does -0 unless a function says otherwise.
"""

from typing import NamedTuple

from nvfp4.cuda_kernels.minifloats import INFINITY, SIGN, Normalized
from nvfp4.cuda_kernels.ptx.arithmetic import (
    as_bits,
    divide,
    fma,
    magnitude,
    maximum_number,
    minimum,
    multiply,
    negate,
)
from nvfp4.cuda_kernels.runtime.numba_glue import device, f32
from nvfp4.reference.formats import E2M1_MAX


@device
def _size(y: float) -> float:
    return minimum(maximum_number(magnitude(y), 0.0), E2M1_MAX)


@device
def product(x: float, factor: float) -> Normalized:
    y = multiply(x, factor)
    return Normalized(_size(y), y < f32(0))


@device
def signed_product(x: float, factor: float) -> Normalized:
    """It keeps the sign of -0."""
    y = multiply(x, factor)
    return Normalized(_size(y), as_bits(y) >= SIGN)  # a computed NaN has no sign


class Divisor(NamedTuple):
    """Both sides of a division are multiplied by `power`, so that no step of it overflows or underflows."""

    power: float
    value: float
    reciprocal: float
    saturating: float  # a dividend that gives the largest code
    vanishing: float  # the lowest whose quotient rounds to -0


@device
def as_divisor(d: float) -> Divisor:
    """Of any d from 0 to infinity."""
    power = f32(2.0**64) if d < f32(2.0**32) else f32(2.0**-8) if as_bits(d) < INFINITY else f32(0)
    value = maximum_number(multiply(d, power), 2.0**-100)
    vanishing = multiply(multiply(value, 2.0**-75), -(2.0**-75))
    return Divisor(power, value, divide(1.0, value), multiply(value, E2M1_MAX), vanishing)


@device
def quotient(x: float, d: Divisor) -> Normalized:
    """Of a finite x, in a third of the instructions of `div.rn`.

    With a correctly rounded reciprocal, one correction gives the correctly rounded quotient (Brisebarre,
    Muller and Raina, IEEE Transactions on Computers 53(8), 2004).
    """
    scaled = multiply(x, d.power)
    dividend = minimum(magnitude(scaled), d.saturating)
    guess = multiply(dividend, d.reciprocal)
    return Normalized(fma(fma(negate(guess), d.value, dividend), d.reciprocal, guess), scaled < d.vanishing)
