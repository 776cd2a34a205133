"""The kernel that gives `compute="fp8"` its x: E4M3 in the order of `layouts.fp8_panels`, and token scales.

A CTA takes one token, and a thread takes 16 values at a time.
"""

from nvfp4.cuda_kernels.common.elementwise import Block, make_load_block, read_scalar
from nvfp4.cuda_kernels.common.experts import end_row, expert_of
from nvfp4.cuda_kernels.host.layouts.fp8_panels import STEP_K
from nvfp4.cuda_kernels.host.specs import Fp8Tokens, Fp8TokensArguments
from nvfp4.cuda_kernels.numerics.normalize import Divisor, as_divisor, signed_quotient
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance, as_float, divide, round_to_e4m3_word
from nvfp4.cuda_kernels.quantize.quantize import track_maxima
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, f32, static_map, u32, u64
from nvfp4.reference.formats import BLOCK, E4M3_MAX

Words = tuple[int, ...]  # a block's 16 E4M3 bytes

_ZEROS = (u32(0),) * 4


@device
def _given_scale(args: Fp8TokensArguments, row: int) -> float:
    expert = expert_of(args.rows, threads.cta_index()) if args.global_stride != 0 else u32(0)
    scale = read_scalar(args.global_pointer, args.global_value, args.global_stride, expert)
    return divide(1.0, scale) if args.divide else scale


@device
def _given_words(row: int, index: int, scale: float) -> Words:
    return memory.load_4(row + u64(index) * u64(BLOCK))


def _make_find_scale(spec: Fp8Tokens, load_block: DeviceFunction) -> DeviceFunction:
    warps = spec.warps

    @device
    def find_scale(args: Fp8TokensArguments, row: int) -> float:
        maxima, index = (u32(0), u32(0)), threads.thread_index()
        while index < args.rows.row_blocks:
            maxima = track_maxima(maxima, load_block(row, u64(index)))
            index = advance(index, threads.cta_threads())
        warp, lane, own = (
            threads.thread_index() >> 5,
            threads.thread_index() & 31,
            threads.warp_max(maxima[0]),
        )
        if lane == 0:
            memory.store_shared_word(memory.shared_base() + 4 * warp, own)
        threads.cta_sync()
        largest = threads.warp_max(memory.load_shared_word(memory.shared_base() + 4 * (lane % warps)))
        scale = divide(as_float(largest), E4M3_MAX)
        return scale if scale > f32(0) else f32(1)

    return find_scale


@device
def _normalize(i: int, word: int, block: Block, scale: Divisor) -> float:
    return signed_quotient(block[4 * word + i], scale)  # Infinity becomes NaN, and so does not saturate.


_normalize_four = static_map(4, _normalize)


@device
def _encode_word(word: int, block: Block, scale: Divisor) -> int:
    return round_to_e4m3_word(_normalize_four(word, block, scale))


def _make_encode(load_block: DeviceFunction) -> DeviceFunction:
    encode_words = static_map(4, _encode_word)

    @device
    def encode(row: int, index: int, scale: float) -> Words:
        return encode_words(load_block(row, u64(index)), as_divisor(scale))

    return encode


def build(spec: Fp8Tokens, target: str) -> DeviceFunction:
    find_scale, words_of = _given_scale, _given_words
    if spec.dtype != "fp8":
        load_block = make_load_block(spec.dtype)
        find_scale, words_of = _make_find_scale(spec, load_block), _make_encode(load_block)

    def kernel(args: Fp8TokensArguments) -> None:
        threads.lead_next_kernel()
        token, index = threads.cta_index(), threads.thread_index()
        if args.rows.offsets != 0 and token >= end_row(args.rows, args.rows.experts):
            return  # No expert has this row, which may never have been written.
        row = args.x + u64(token) * args.x_pitch
        scale = find_scale(args, row)
        if index == 0:
            memory.store_float(args.scales + u64(4) * u64(token), scale)
        while index < args.pitch // BLOCK:
            a, b, c, d = words_of(row, index, scale) if index < args.rows.row_blocks else _ZEROS
            out = args.codes + u64(token) * u64(args.pitch) + u64(STEP_K * (index >> 1) + 8 * (index & 1))
            memory.store_2(out, a, c)
            memory.store_2(out + u64(STEP_K // 2), b, d)
            index = advance(index, threads.cta_threads())

    return kernel
