"""Packed weights to exact 16-bit tensor-core fragments, in registers. The layout is `reference.panels`.

Put at the bottom of a float's exponent and the top of its mantissa, an E2M1 code is its own value
times a power of two, the subnormal 0.5 included. Multiplying pays that power back and applies the
scale. A code times a scale has six significant bits, so nothing is rounded.
"""

from typing import NamedTuple

from nvfp4.cuda_kernels.ptx.arithmetic import (
    mask_or,
    multiply_bits,
    multiply_pair,
    rotate_left,
    subtract_bf16_pairs,
)
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32
from nvfp4.reference.panels import SCALE_ROTATION

Fragment = tuple[int, int, int, int]


class Chunk(NamedTuple):
    """One lane's words of 64 k."""

    codes: tuple[tuple[int, ...], ...]  # [strip][k16 step]
    scales: tuple[int, ...]  # [2 * strip + k32 step]


_BF16_CODES = 0x81C0_81C0  # code * 2**-126
_F16_CODES = 0x8E00_8E00  # code * 2**-14
_BF16_ZERO_SCALE = 0x7000_7000
# 2**7. With the scales at the top of their type's range, this much of the power is still owed. Paying it
# in the epilogue would save four multiplies, but the tensor core would then round tiny sums differently.
_REMAINDER = {"bfloat16": 0x4300, "float16": 0x5800}


@device
def _bf16_codes(word: int) -> Fragment:
    rotated = rotate_left(word, 6)
    # The last code has the bits that the others leave. One multiply adds three shifted copies of
    # them, which do not overlap.
    gathered = multiply_bits(rotated & 0x001B_001B, (1 << 2) + (1 << 7) + (1 << 12))
    return (
        u32(word & _BF16_CODES),
        u32(multiply_bits(word, 8) & _BF16_CODES),
        u32(rotated & _BF16_CODES),
        u32(gathered & _BF16_CODES),
    )


@device
def _narrow_exponent(codes: int) -> int:
    """Times 9 adds a copy three bits higher, where float16 has its exponent, and leaves the sign."""
    return u32(multiply_bits(codes, 9) & _F16_CODES)


@device
def _f16_codes(word: int) -> Fragment:
    a, b, c, d = _bf16_codes(word)
    return _narrow_exponent(a), _narrow_exponent(b), _narrow_exponent(c), _narrow_exponent(d)


@device
def _bf16_scales(word: int, odd_step: int) -> int:
    """scale * 2**119. The subtraction makes byte 0 zero, and is rounded away from every real scale."""
    placed = rotate_left(word, 24) if odd_step else word
    return subtract_bf16_pairs(mask_or(placed, 0x0FF0_0FF0, _BF16_ZERO_SCALE), _BF16_ZERO_SCALE)


@device
def _f16_scales(word: int, odd_step: int) -> int:
    """scale * 2**7."""
    return u32(rotate_left(word, (7 - SCALE_ROTATION + 24 * odd_step) % 32) & 0x7F80_7F80)


def steps_decoder(dtype: str, strips: int, steps: int) -> DeviceFunction:
    """`f(chunk, first step)` gives a lane's four A registers for each k16 step, and in it each strip."""
    place_codes, place_scales = (
        (_bf16_codes, _bf16_scales) if dtype == "bfloat16" else (_f16_codes, _f16_scales)
    )
    times_low, times_high, remainder = multiply_pair(dtype, 0), multiply_pair(dtype, 1), _REMAINDER[dtype]

    @device
    def decode_fragment(i: int, chunk: Chunk, first_step: int) -> Fragment:
        step, strip = first_step + i // strips, i % strips
        a, b, c, d = place_codes(chunk.codes[strip][step])
        scales = place_scales(chunk.scales[2 * strip + step // 2], step % 2)
        return (
            times_low(times_low(a, remainder), scales),
            times_high(times_low(b, remainder), scales),
            times_low(times_low(c, remainder), scales),
            times_high(times_low(d, remainder), scales),
        )

    return static_map(steps * strips, decode_fragment)
