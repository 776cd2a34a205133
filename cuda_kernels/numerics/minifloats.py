"""Conversions to and from the narrow types, by Blackwell's own `cvt` or by ordinary instructions."""

from typing import NamedTuple

from nvfp4.cuda_kernels.ptx.arithmetic import (
    add,
    append_top_bit,
    as_bits,
    as_float,
    fma,
    make_select,
    mask_or,
    maximum_number,
    minimum,
    multiply,
    multiply_bits,
    round_to_e2m1_word,
    round_to_e4m3,
)
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_fold, static_map, u32
from nvfp4.reference.formats import E4M3_MAX, E4M3_NAN, E8M0_NAN, NF4_VALUES

SIGN = 0x8000_0000
E2M1_SIGNS = 0x8888_8888  # the signs of a word's eight codes
INFINITY = 0x7F80_0000  # It is also the mask of the exponent.
NAN = 0x7FFF_FFFF

_INTEGERS = 2.0**23  # Adding this rounds to an integer, and leaves that in the low bits.
_ROUNDERS_IN_A_WORD = 0x4B00_0000 * 0x1111_1111 % 2**32  # the bits of _INTEGERS, added once for each nibble
_LAST_SLOPE = 2.3999998569488525  # This is the float32 below 2.4, so that 5 itself rounds down.


class Normalized(NamedTuple):
    """A value that has been divided by its scales, and is ready to be rounded to E2M1."""

    eighth: float  # an eighth of the value's magnitude, clamped to 1
    sign: float  # any number that has the value's sign bit


@device
def encode_e4m3_magnitude(x: float) -> int:
    """Returns the E4M3 byte of x >= 0, saturating. NaN gives 0.

    Adding a power of two whose ulp is the format's step at x makes the adder round to nearest even,
    and leaves the count of steps in the low bits.
    """
    x = minimum(maximum_number(x, 0.0), E4M3_MAX)
    least = u32((127 - 6) << 23)
    exponent = max(u32(as_bits(x) & INFINITY), least)
    rounder = u32(exponent + (20 << 23))
    steps = as_bits(add(x, as_float(rounder))) - rounder
    return u32(steps + (u32(exponent - least) >> 20))


@device
def _convert_e4m3_magnitude(x: float) -> int:
    return u32(round_to_e4m3(maximum_number(x, 0.0)) & E4M3_NAN)


def make_encode_scale(hardware_cvt: bool) -> DeviceFunction:
    """Builds `f(x)`, which returns the E4M3 byte of x >= 0, saturating. NaN gives 0."""
    return _convert_e4m3_magnitude if hardware_cvt else encode_e4m3_magnitude


@device
def _add_code(i: int, word: int, values: tuple[Normalized, ...]) -> int:
    """Shifts the code of value 7 - i into `word`.

    The code of y is the lowest of three lines, rounded: 2y, y + 2, and one that reaches 6.5 at y = 5.
    """
    z, sign = values[7 - i]
    steep, middle = fma(z, 16.0, _INTEGERS), fma(z, 8.0, _INTEGERS + 2)
    code = min(as_bits(steep), as_bits(middle), as_bits(fma(z, _LAST_SLOPE, _INTEGERS + 5)))
    return u32(multiply_bits(append_top_bit(word, as_bits(sign)), 8) + code)


@device
def _signed(i: int, values: tuple[Normalized, ...]) -> float:
    return as_float(mask_or(as_bits(values[i].sign), SIGN, as_bits(multiply(values[i].eighth, 8.0))))


_add_codes = static_fold(8, _add_code)
_all_signed = static_map(8, _signed)


@device
def _encode_word(values: tuple[Normalized, ...]) -> int:
    return u32(_add_codes(u32(0), values) - _ROUNDERS_IN_A_WORD)


@device
def _convert_word(values: tuple[Normalized, ...]) -> int:
    return round_to_e2m1_word(_all_signed(values))


def make_encode_word(hardware_cvt: bool) -> DeviceFunction:
    """Builds `f(eight Normalized)`, which returns their E2M1 codes in a word, the first in the low nibble."""
    return _convert_word if hardware_cvt else _encode_word


@device
def decode_e2m1(code: int) -> float:
    """Returns the value of the E2M1 code in the low nibble."""
    return multiply(as_float(((code & 0x8) << 28) | ((code & 0x7) << 22)), 2.0**126)


@device
def decode_e4m3_magnitude(byte: int) -> float:
    """Returns the value of an E4M3 byte below 0x7F, which is neither negative nor NaN."""
    return multiply(as_float(byte << 20), 2.0**120)


@device
def decode_e4m3(byte: int) -> float:
    value = multiply(as_float(((byte & 0x80) << 24) | ((byte & 0x7F) << 20)), 2.0**120)
    return as_float(NAN) if byte & 0x7F == E4M3_NAN else value


@device
def decode_e8m0(byte: int) -> float:
    return as_float(NAN if byte == E8M0_NAN else max(u32(byte << 23), u32(1 << 22)))


decode_nf4 = make_select(NF4_VALUES)


@device
def even_containers(word: int) -> int:
    """Returns a word's even codes, each in bits 5 to 2 of a byte, where `mma.sync` wants them."""
    return u32(word << 2 & 0x3C3C_3C3C)


@device
def odd_containers(word: int) -> int:
    """Returns a word's odd codes, placed as `even_containers` places the even ones."""
    return u32(word >> 2 & 0x3C3C_3C3C)
