"""A value times or over its block's factor, with the E2M1 code that IEEE arithmetic would give it.

A NaN gets code 0, and so does -0 unless a function says otherwise.
"""

from typing import NamedTuple

from nvfp4.cuda_kernels.numerics.minifloats import INFINITY, Normalized
from nvfp4.cuda_kernels.ptx.arithmetic import (
    add,
    as_bits,
    fma,
    fma_saturating,
    magnitude,
    maximum_number,
    multiply,
    multiply_saturating,
    negate,
    reciprocal,
)
from nvfp4.cuda_kernels.runtime.numba_glue import device, f32


@device
def signed_product(x: float, factor: float) -> Normalized:
    """It keeps the sign of -0. A computed NaN has none."""
    y = multiply(x, factor)
    return Normalized(multiply_saturating(magnitude(y), 0.125), y)


@device
def product(x: float, factor: float) -> Normalized:
    eighth, y = signed_product(x, factor)
    return Normalized(eighth, add(y, 0.0))


class Divisor(NamedTuple):
    """Both sides of a division are multiplied by `power`, so that no step of it overflows or underflows."""

    power: float
    value: float  # times 8
    reciprocal: float
    vanishing: float  # the largest dividend whose quotient rounds to 0


@device
def as_divisor(d: float) -> Divisor:
    """Of any d from 0 to infinity."""
    power = f32(2.0**64) if d < f32(2.0**32) else f32(2.0**-8) if as_bits(d) < INFINITY else f32(0)
    value = multiply(maximum_number(multiply(d, power), 2.0**-100), 8.0)
    return Divisor(power, value, reciprocal(value), multiply(multiply(value, 2.0**-75), 2.0**-78))


@device
def quotient(x: float, d: Divisor) -> Normalized:
    """Of a finite x, in a third of the instructions of `div.rn`.

    With a correctly rounded reciprocal, the exact remainder of a first guess corrects it.
    """
    scaled = fma(x, d.power, d.vanishing)  # too little to change a code, but it leaves the right sign
    guess = multiply_saturating(magnitude(scaled), d.reciprocal)
    remainder = fma(negate(guess), d.value, magnitude(scaled))
    return Normalized(fma_saturating(remainder, d.reciprocal, guess), scaled)
