"""E2M1 and E4M3 conversions in ordinary instructions, since Hopper has no FP4 `cvt` and Ampere no FP8 one."""

from nvfp4.cuda_kernels.ptx.arithmetic import add, as_bits, as_float, maximum_number, minimum, multiply
from nvfp4.cuda_kernels.runtime.numba_glue import device, u32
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
def encode_e2m1_magnitude(x: float) -> int:
    return _encode(x, E2M1_MAX, 1, 0)


@device
def encode_e4m3_magnitude(x: float) -> int:
    return _encode(x, E4M3_MAX, 3, -6)


@device
def decode_e2m1(code: int) -> float:
    """Of the low nibble."""
    return multiply(as_float(((code & 0x8) << 28) | ((code & 0x7) << 22)), 2.0**126)


@device
def decode_e4m3(byte: int) -> float:
    value = multiply(as_float(((byte & 0x80) << 24) | ((byte & 0x7F) << 20)), 2.0**120)
    return as_float(NAN) if byte & 0x7F == E4M3_NAN else value
