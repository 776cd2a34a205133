"""Decodes packed weights of any layout into exact 16-bit tensor-core fragments, in registers.

Put at the bottom of a float's exponent and the top of its mantissa, an E2M1 code is its own value
times a power of two, the subnormal 0.5 included. Multiplying pays that power back and applies the
scale. A code times a scale has six significant bits, so nothing is rounded. NF4 is looked up instead.
On Blackwell, codes in slabs are converted by `decode_cvt`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_CODE_BYTES, SCALE_ROTATION, recodes_scales
from nvfp4.cuda_kernels.host.layouts.slabs import MATRIX_BYTES, WeightLayout
from nvfp4.cuda_kernels.mainloop import decode_cvt
from nvfp4.cuda_kernels.numerics.minifloats import decode_nf4
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import (
    as_float,
    both_high,
    both_low,
    larger_bf16_pair,
    make_fma_pair,
    make_narrow_pair,
    make_widen_pair,
    mask_or,
    multiply,
    multiply_bits,
    pick_bytes,
    rotate_left,
    widen_e4m3_pair,
)
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32
from nvfp4.reference.formats import E2M1, E4M3, E8M0, FLOAT32, NF4, look_up

Fragment = tuple[int, int, int, int]
Builder = Callable[[WeightLayout, str], DeviceFunction]  # It takes a layout and the dtype of x.


class Chunk(NamedTuple):
    """The words of codes and scales that one lane has read for 64 k."""

    codes: tuple[Any, ...]  # [strip][k16 step], or from a slab [strip][half, k32 step][4 words]
    scales: tuple[int, ...]  # a word for each [strip, half], or for each strip
    lane: int


_STRIP_CODE_BYTES = CHUNK_CODE_BYTES // 2
_BF16_CODES = 0x81C0_81C0  # These bits of a bfloat16 make code * 2**-126.
_F16_CODES = 0x8E00_8E00  # These bits of a float16 make code * 2**-14.
_SIGNS = 0x8000_8000  # This is also -0, which can be added to a product without changing it.
_BF16_ONE = 0x3F80_3F80
_BF16_ZERO_SCALE = 0x7000_7000
# With the scales at the top of their type's range, 2**7 of the power is still owed. A `one_multiply` kernel
# pays it in the epilogue, and so its tensor core rounds tiny sums differently.
_REMAINDER = {"bfloat16": 0x4300_4300, "float16": 0x5800_5800}
_F16_REMAINDER = _REMAINDER["float16"]
_WHOLE_POWER = {"bfloat16": 0x7E80_7E80, "float16": 0x7400_7400}
_BF16_LEAST_SCALE = 0x0040_0040  # 2**-127
_fma_bf16, _fma_f16 = make_fma_pair("bfloat16"), make_fma_pair("float16")
_widen_bf16, _narrow_to_f16 = make_widen_pair("bfloat16"), make_narrow_pair("float16")


@device
def _load_one_word(address: int) -> tuple[int]:
    return (memory.load_shared_word(address),)


@device
def _load_nothing(address: int) -> tuple[int]:
    return (u32(0),)


def make_read_chunk(layout: WeightLayout, strips: int) -> DeviceFunction:
    """Builds `f(chunk, first strip, lane)`, which reads a lane's Chunk of one panel from shared memory."""

    @device
    def load_words(strip: int, address: int, lane: int) -> tuple[int, ...]:
        return memory.load_shared_4(address + strip * _STRIP_CODE_BYTES + 16 * lane)

    @device
    def load_row(i: int, address: int) -> tuple[int, ...]:
        return memory.load_shared_4(address + i * MATRIX_BYTES)

    load_rows = static_map(4, load_row)

    @device
    def load_both_rows(strip: int, address: int, lane: int) -> tuple[tuple[int, ...], ...]:
        """A lane's codes are spread over all its rows' words, so the four lanes of a row read the same."""
        return load_rows(address + strip * _STRIP_CODE_BYTES + 16 * (lane >> 2))

    load_strips = static_map(strips, load_both_rows if layout.block_scaled else load_words)
    row_bytes = layout.scale_bytes
    loads = {16: memory.load_shared_4, 8: memory.load_shared_2, 4: _load_one_word, 0: _load_nothing}
    load_scales = loads[2 * strips * row_bytes]

    @device
    def load_own_step(strip: int, address: int) -> int:
        return memory.load_shared_word(address + 2 * row_bytes * strip)

    # The four lanes of a row need the same four scales, so each decodes one and they trade. With FP8 each
    # needs only half of them, which lie in the same place.
    trades = recodes_scales(layout.form) and not layout.block_scaled
    load_scales = static_map(strips, load_own_step) if trades else load_scales

    @device
    def read_chunk(chunk: int, strip: int, lane: int) -> Chunk:
        scales = chunk + CHUNK_CODE_BYTES + 4 * row_bytes * (lane >> 2) + 2 * row_bytes * strip
        scales += 2 * (lane & 2) if trades else 0
        return Chunk(load_strips(chunk + strip * _STRIP_CODE_BYTES, lane), load_scales(scales), lane)

    return read_chunk


@device
def _fragment_codes(chunk: Chunk, strip: int, step: int) -> Fragment:
    """Returns a step's four registers of codes from the fragment layout, placed as pairs of bfloat16."""
    word = chunk.codes[strip][step]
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
def _spread_byte(word: int, lane: int) -> int:
    """Returns the two codes in byte `lane % 4` of a word, each placed as a bfloat16 in its half."""
    spread = multiply_bits(pick_bytes(word, 0, 0x4440 | lane & 3), (1 << 6) + (1 << 18))
    return mask_or(multiply_bits(spread, 1 << 6), _SIGNS, spread & (_BF16_CODES - _SIGNS))


@device
def _slab_codes(chunk: Chunk, strip: int, step: int) -> Fragment:
    """Returns a step's four registers of codes from a slab, each placed as a pair of bfloat16."""
    upper, lower = chunk.codes[strip][step // 2], chunk.codes[strip][2 + step // 2]
    first = 2 * (step % 2)
    lane = chunk.lane
    return (
        _spread_byte(upper[first], lane),
        _spread_byte(lower[first], lane),
        _spread_byte(upper[first + 1], lane),
        _spread_byte(lower[first + 1], lane),
    )


@device
def _as_bf16_codes(codes: int) -> int:
    return codes


@device
def _as_f16_codes(codes: int) -> int:
    """Moves a pair of codes from their places in bfloat16 to their places in float16.

    Multiplying by 9 adds a copy three bits higher, where float16 has its exponent, and leaves the sign.
    """
    return u32(multiply_bits(codes, 9) & _F16_CODES)


@device
def _rebias(placed: int) -> int:
    """Returns a pair of recoded scales as bfloat16, each times 2**119.

    The subtraction makes byte 0 zero, and is rounded away from every real scale.
    """
    return _fma_bf16(mask_or(placed, 0x0FF0_0FF0, _BF16_ZERO_SCALE), _BF16_ONE, _BF16_ZERO_SCALE | _SIGNS)


@device
def _fragment_bf16_scales(chunk: Chunk, strip: int, step: int) -> int:
    own = _rebias(rotate_left(chunk.scales[strip], 24 * (chunk.lane & 1)))
    return threads.from_quad_lane(own, step)


@device
def _fragment_f16_scales(chunk: Chunk, strip: int, step: int) -> int:
    """Returns a step's pair of scales as float16, each times 2**7."""
    own = rotate_left(chunk.scales[strip], 7 - SCALE_ROTATION + 24 * (chunk.lane & 1)) & 0x7F80_7F80
    return threads.from_quad_lane(own, step)


@device
def _slab_f16_scales(chunk: Chunk, strip: int, step: int) -> int:
    pair = pick_bytes(chunk.scales[2 * strip], chunk.scales[2 * strip + 1], 0x40 + 0x11 * step)
    return _fma_f16(widen_e4m3_pair(pair), _F16_REMAINDER, _SIGNS)


@device
def _slab_bf16_scales(chunk: Chunk, strip: int, step: int) -> int:
    return _rebias(_slab_f16_scales(chunk, strip, step) >> 3)


def _make_place_e4m3_scales(layout: WeightLayout, dtype: str) -> DeviceFunction:
    """Builds `f(chunk, strip, step)`, which returns the E4M3 scales of a lane's two rows as `dtype`."""
    return {
        (False, "bfloat16"): _fragment_bf16_scales,
        (False, "float16"): _fragment_f16_scales,
        (True, "bfloat16"): _slab_bf16_scales,
        (True, "float16"): _slab_f16_scales,
    }[layout.block_scaled, dtype]


def _make_place_e8m0_scales(layout: WeightLayout, dtype: str) -> DeviceFunction:
    """Builds `f(chunk, strip, step)`, which returns the E8M0 scales of a lane's two rows as `dtype`.

    A byte is a bfloat16 exponent as it stands, except for 0 and 255. The host has checked that every scale
    fits `dtype`.
    """
    whole_words = layout.scale_bytes == 4
    to_float16 = dtype == "float16"

    @device
    def place_scales(chunk: Chunk, strip: int, step: int) -> int:
        if whole_words:
            word = pick_bytes(chunk.scales[2 * strip], chunk.scales[2 * strip + 1], 0x5410)
        else:
            word = chunk.scales[strip]
        powers = larger_bf16_pair(rotate_left(word, 31 if step // 2 else 7) & 0x7F80_7F80, _BF16_LEAST_SCALE)
        scales = _fma_bf16(powers, 0, powers)  # Infinity becomes NaN.
        return _narrow_to_f16(_widen_bf16(scales)) if to_float16 else scales

    return place_scales


def _make_decode_e2m1(
    make_place_scales: Builder | None, powers: dict[str, int] | None, layout: WeightLayout, dtype: str
) -> DeviceFunction:
    """Builds `f(chunk, strip, step)`, which returns a Fragment of E2M1 codes times their scales, if any.

    `powers` has, for each dtype, the power of two that the codes are owed and the scales do not carry.
    Without it, that power stays owed.
    """
    place_codes = _slab_codes if layout.block_scaled else _fragment_codes
    retype = _as_bf16_codes if dtype == "bfloat16" else _as_f16_codes
    fma = make_fma_pair(dtype)
    owed = powers[dtype] if powers else 0

    @device
    def unscaled(codes: int) -> int:
        return fma(retype(codes), owed, _SIGNS) if owed else retype(codes)

    @device
    def decode_plain(chunk: Chunk, strip: int, step: int) -> Fragment:
        a, b, c, d = place_codes(chunk, strip, step)
        return unscaled(a), unscaled(b), unscaled(c), unscaled(d)

    if make_place_scales is None:
        return decode_plain
    place_scales = make_place_scales(layout, dtype)

    @device
    def scaled(codes: int, scale: int) -> int:
        return fma(unscaled(codes), scale, _SIGNS)

    @device
    def decode_scaled(chunk: Chunk, strip: int, step: int) -> Fragment:
        a, b, c, d = place_codes(chunk, strip, step)
        scales = place_scales(chunk, strip, step)
        low, high = both_low(scales), both_high(scales)
        return scaled(a, low), scaled(b, high), scaled(c, low), scaled(d, high)

    return decode_scaled


def _make_decode_by_cvt(layout: WeightLayout, dtype: str, decoder: str) -> DeviceFunction:
    """Builds `f(chunk, strip, step)`, which returns a Fragment from a slab. Each word serves both rows."""
    convert_codes = decode_cvt.make_convert_codes(layout.form, dtype, decoder, 2)
    convert_scales = decode_cvt.make_convert_scales(layout.form, dtype, decoder)
    apply_scales = decode_cvt.make_apply_scales(layout.form, dtype)
    row_bytes, block_steps = layout.scale_bytes, layout.form.k_unit // 16

    @device
    def scale_bytes(chunk: Chunk, strip: int, step: int) -> int:
        own = 0x11 * (step // block_steps)
        if row_bytes == 4:
            return pick_bytes(chunk.scales[2 * strip], chunk.scales[2 * strip + 1], 0x40 + own)
        return pick_bytes(chunk.scales[strip], 0, 0x20 + own) if row_bytes else u32(0)

    @device
    def decode(chunk: Chunk, strip: int, step: int) -> Fragment:
        upper, lower = chunk.codes[strip][step // 2], chunk.codes[strip][2 + step // 2]
        first, own = 2 * (step % 2), 0x40 + 0x11 * (chunk.lane & 3)
        a, b = convert_codes(pick_bytes(upper[first], lower[first], own))
        c, d = convert_codes(pick_bytes(upper[first + 1], lower[first + 1], own))
        scales = convert_scales(scale_bytes(chunk, strip, step))
        low, high = both_low(scales), both_high(scales)
        return apply_scales(a, low), apply_scales(b, high), apply_scales(c, low), apply_scales(d, high)

    return decode


def _make_decode_nf4(layout: WeightLayout, dtype: str) -> DeviceFunction:
    """Builds `f(chunk, strip, step)`, which returns a Fragment of NF4 values times their scales.

    Each lane holds an entry of the codebook, and a shuffle takes only the low bits of its index.
    """
    narrow = make_narrow_pair(dtype)

    @device
    def decode_pair(register: int, chunk: Chunk, strip: int, step: int) -> int:
        word = chunk.codes[strip][step]
        entry = decode_nf4(chunk.lane & 15)
        absmax = as_float(chunk.scales[2 * strip + register % 2])
        even = threads.float_from_lane(entry, word >> (8 * register + 4))
        odd = threads.float_from_lane(entry, word >> (8 * register))
        return narrow(multiply(even, absmax), multiply(odd, absmax))

    return static_map(4, decode_pair)


# The keys are `Format.encoding`: the element type, nibble order, scale type and block size.
_DECODERS: dict[tuple[Any, ...], Builder] = {
    (E2M1, "low_first", E4M3, 16): partial(_make_decode_e2m1, _make_place_e4m3_scales, _REMAINDER),
    (E2M1, "low_first", E8M0, 32): partial(_make_decode_e2m1, _make_place_e8m0_scales, _WHOLE_POWER),
    (E2M1, "low_first", None, 0): partial(_make_decode_e2m1, None, _WHOLE_POWER),
    (NF4, "high_first", FLOAT32, 64): _make_decode_nf4,
}


def make_decode_steps(
    layout: WeightLayout,
    dtype: str,
    strips: int,
    steps: int,
    decoder: str | None = None,
    one_multiply: bool = False,
) -> DeviceFunction:
    """Builds `f(chunk, first step)`, which returns a lane's four A registers for each k16 step and strip.

    The fragments are in [step, strip] order.
    """
    if one_multiply:
        decode = _make_decode_e2m1(_make_place_e4m3_scales, None, layout, dtype)
    elif decoder in (None, "bits"):
        decode = look_up(_DECODERS, layout.form.encoding, "decoder of packed weights")(layout, dtype)
    else:
        decode = _make_decode_by_cvt(layout, dtype, decoder)

    @device
    def decode_fragment(i: int, chunk: Chunk, first_step: int) -> Fragment:
        return decode(chunk, i % strips, first_step + i // strips)

    return static_map(steps * strips, decode_fragment)
