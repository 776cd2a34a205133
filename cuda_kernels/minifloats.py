"""E2M1 and E4M3 conversions: Blackwell's own, and the same in ordinary instructions for older cards.

Where the hardware would make a code of NaN, both give 0.
"""

from nvfp4.cuda_kernels.ptx.arithmetic import (
    add,
    as_bits,
    as_float,
    magnitude,
    maximum_number,
    minimum,
    multiply,
    round_to_e2m1_word,
    round_to_e4m3,
)
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, f32, static_fold, static_map, u32
from nvfp4.reference.formats import E2M1_MAX, E4M3_MAX, E4M3_NAN

SIGN = 0x8000_0000
INFINITY = 0x7F80_0000  # also the mask of the exponent
NAN = 0x7FFF_FFFF


@device
def _encode(x: float, largest: float, mantissa_bits: int, min_exponent: int) -> int:
    """The code of x >= 0, saturating; 0 for NaN.

    Adding a power of two whose ulp is the format's step at x makes the adder round to nearest even,
    and leaves the count of steps in the low bits.
    """
    x = minimum(maximum_number(x, 0.0), largest)
    least = u32((127 + min_exponent) << 23)
    exponent = max(u32(as_bits(x) & INFINITY), least)
    rounder = u32(exponent + ((23 - mantissa_bits) << 23))
    steps = as_bits(add(x, as_float(rounder))) - rounder
    return u32(steps + (u32(exponent - least) >> (23 - mantissa_bits)))


@device
def encode_e4m3_magnitude(x: float) -> int:
    return _encode(x, E4M3_MAX, 3, -6)


@device
def _convert_e4m3_magnitude(x: float) -> int:
    return u32(round_to_e4m3(maximum_number(x, 0.0)) & E4M3_NAN)


def scale_encoder(native: bool) -> DeviceFunction:
    return _convert_e4m3_magnitude if native else encode_e4m3_magnitude


def word_encoder(native: bool, keeps_negative_zero: bool) -> DeviceFunction:
    """`f(eight values)` gives their codes, the first in the low nibble."""

    @device
    def add_code(i: int, word: int, values: tuple[float, ...]) -> int:
        y = values[i]
        negative = as_bits(y) >= SIGN if keeps_negative_zero else y < f32(0)  # a computed NaN has no sign
        return u32(word | ((_encode(magnitude(y), E2M1_MAX, 1, 0) | (8 if negative else 0)) << (4 * i)))

    @device
    def convertible(i: int, values: tuple[float, ...]) -> float:
        y = values[i]
        kept = y == y if keeps_negative_zero else magnitude(y) > f32(0)
        return y if kept else f32(0)

    add_codes, all_convertible = static_fold(8, add_code), static_map(8, convertible)

    @device
    def encode_word(values: tuple[float, ...]) -> int:
        return add_codes(u32(0), values)

    @device
    def convert_word(values: tuple[float, ...]) -> int:
        return round_to_e2m1_word(all_convertible(values))

    return convert_word if native else encode_word


@device
def decode_e2m1(code: int) -> float:
    """Of the low nibble."""
    return multiply(as_float(((code & 0x8) << 28) | ((code & 0x7) << 22)), 2.0**126)


@device
def decode_e4m3(byte: int) -> float:
    value = multiply(as_float(((byte & 0x80) << 24) | ((byte & 0x7F) << 20)), 2.0**120)
    return as_float(NAN) if byte & 0x7F == E4M3_NAN else value
