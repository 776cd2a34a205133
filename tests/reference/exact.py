"""Slow, obvious arithmetic on fractions, to check the fast oracle against."""

import math
from fractions import Fraction

import numpy as np


def exponent(x, least):
    x = abs(Fraction(x))
    guess = x.numerator.bit_length() - x.denominator.bit_length()
    return max(guess if Fraction(2) ** guess <= x else guess - 1, least)


def to_float32(x, rounding=round):
    """`round` is to nearest even, and `math.trunc` toward zero."""
    if x == 0:
        return np.float32(0)
    step = Fraction(2) ** (exponent(x, -126) - 23)
    value = rounding(x / step) * step
    return np.float32(math.copysign(math.inf if abs(value) >= 2**128 else float(value), x))


def instruction(c, terms, aligned_bits, least):
    """One tensor-core instruction. `terms` are the live (value, nominal exponent) pairs."""
    if c != 0:
        terms = [*terms, (Fraction(float(c)), exponent(float(c), -126))]
    unit = Fraction(2) ** (max([least, *(e for _, e in terms)]) - aligned_bits)
    return to_float32(sum(math.trunc(value / unit) for value, _ in terms) * unit, math.trunc) + np.float32(0)
