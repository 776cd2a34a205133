"""Multiplies or divides a value by its block's factor, so that it gets the E2M1 code of IEEE arithmetic.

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
    """Returns x * factor, keeping the sign of -0. A NaN that the multiply makes has no sign."""
    y = multiply(x, factor)
    return Normalized(multiply_saturating(magnitude(y), 0.125), y)


@device
def product(x: float, factor: float) -> Normalized:
    """Returns x * factor, with -0 turned into +0."""
    eighth, y = signed_product(x, factor)
    return Normalized(eighth, add(y, 0.0))


class Divisor(NamedTuple):
    """A divisor that has been prepared for `quotient`.

    Both sides of the division are multiplied by `power`, so that no step of it overflows or underflows.
    """

    power: float
    value: float  # the divisor times `power`, times 8
    reciprocal: float  # 1 / value
    vanishing: float  # the largest dividend whose quotient rounds to 0


@device
def as_divisor(d: float) -> Divisor:
    """Prepares any d from 0 to infinity as a divisor."""
    power = f32(2.0**64) if d < f32(2.0**32) else f32(2.0**-8) if as_bits(d) < INFINITY else f32(0)
    value = multiply(maximum_number(multiply(d, power), 2.0**-100), 8.0)
    return Divisor(power, value, reciprocal(value), multiply(multiply(value, 2.0**-75), 2.0**-78))


@device
def quotient(x: float, d: Divisor) -> Normalized:
    """Returns x / d for a finite x, in a third of the instructions of `div.rn`.

    With a correctly rounded reciprocal, the exact remainder of a first guess corrects it.
    """
    # `vanishing` is too little to change a code, but adding it leaves the right sign.
    scaled = fma(x, d.power, d.vanishing)
    guess = multiply_saturating(magnitude(scaled), d.reciprocal)
    remainder = fma(negate(guess), d.value, magnitude(scaled))
    return Normalized(fma_saturating(remainder, d.reciprocal, guess), scaled)


@device
def signed_quotient(x: float, d: Divisor) -> float:
    """Returns x / d in the same way, to be rounded to E4M3. It keeps -0, and infinity gives NaN."""
    scaled = multiply(x, multiply(d.power, 8.0))
    guess = multiply(scaled, d.reciprocal)
    return fma(negate(fma(guess, d.value, negate(scaled))), d.reciprocal, guess)
