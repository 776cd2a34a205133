"""Decodes weights from `layouts.fp8_panels` into E4M3 tensor-core fragments, in registers.

A block's scale picks 8 bytes from a table in shared memory, one for each magnitude of a code. The codes then
pick among those bytes, four at a time.
"""

from nvfp4.cuda_kernels.host.layouts.fp8_panels import E8M0_LIFT, ENTRY_BYTES, NAN_INDEX, TABLE_ENTRIES
from nvfp4.cuda_kernels.host.layouts.panels import SCALE_REBIAS
from nvfp4.cuda_kernels.host.layouts.slabs import WeightLayout
from nvfp4.cuda_kernels.mainloop.decode import Chunk, Fragment
from nvfp4.cuda_kernels.numerics.minifloats import E2M1_SIGNS, NAN
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import (
    advance,
    as_float,
    mask_or,
    multiply,
    multiply_bits,
    pick_bytes,
    round_to_e4m3_word,
)
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, f32, i32, static_map, u32
from nvfp4.reference.formats import E2M1_VALUES, E4M3, E8M0, encode_e4m3, look_up
from nvfp4.reference.fp8 import UNSCALED_SHIFT

_BYTE_SIGNS = 0x8080_8080
_UNSCALED_ENTRY = tuple(map(u32, encode_e4m3(E2M1_VALUES[:8] * 2**UNSCALED_SHIFT).view("<u4")))


@device
def _nvfp4_scale(index: int) -> float:
    """Index 0 stands for zero. It gives a scale so small that every product rounds to that."""
    return as_float((index + SCALE_REBIAS) << 20)


@device
def _mxfp4_scale(index: int) -> float:
    return as_float(max(i32(index - E8M0_LIFT), i32(0)) << 23)


def make_fill_table(layout: WeightLayout, offset: int) -> DeviceFunction:
    """Builds `f()`, which writes the table. The whole CTA calls it, and must then synchronise."""
    if layout.form.scale is None:
        return threads.no_instruction
    scale_of = look_up({E4M3: _nvfp4_scale, E8M0: _mxfp4_scale}, layout.form.scale, "FP8 table")

    @device
    def fill_table() -> None:
        index = threads.thread_index()
        while index < TABLE_ENTRIES:
            s = as_float(NAN) if index == NAN_INDEX else scale_of(index)
            low = round_to_e4m3_word(multiply(s, f32(0)), multiply(s, 0.5), s, multiply(s, 1.5))
            high = round_to_e4m3_word(multiply(s, 2.0), multiply(s, 3.0), multiply(s, 4.0), multiply(s, 6.0))
            memory.store_shared_2(memory.shared_base() + offset + ENTRY_BYTES * index, low, high)
            index = advance(index, threads.cta_threads())

    return fill_table


def make_decode_steps(layout: WeightLayout, table_offset: int, strips: int, steps: int) -> DeviceFunction:
    """Builds `f(chunk, first step)`, which returns a lane's Fragment for each [k32 step, strip]."""
    scaled = layout.form.scale is not None

    @device
    def entry_of(chunk: Chunk, strip: int, step: int, half: int) -> tuple[int, int]:
        if not scaled:
            return _UNSCALED_ENTRY
        index = pick_bytes(chunk.scales[strip], 0, 0x4440 + 2 * half + step)
        return memory.load_shared_2(memory.shared_base() + table_offset + ENTRY_BYTES * index)

    @device
    def decode_row(chunk: Chunk, strip: int, step: int, half: int) -> tuple[int, int]:
        word, entry = chunk.codes[strip][2 * step + half], entry_of(chunk, strip, step, half)
        magnitudes = u32(word & ~E2M1_SIGNS)
        first, second = pick_bytes(entry, magnitudes), pick_bytes(entry, magnitudes >> 16)
        return mask_or(word, _BYTE_SIGNS, first), mask_or(multiply_bits(word, 16), _BYTE_SIGNS, second)

    @device
    def decode_fragment(i: int, chunk: Chunk, first_step: int) -> Fragment:
        strip, step = i % strips, first_step + i // strips
        (a, c), (b, d) = decode_row(chunk, strip, step, 0), decode_row(chunk, strip, step, 1)
        return a, b, c, d

    return static_map(steps * strips, decode_fragment)
