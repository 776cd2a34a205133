"""The quantizer, and the search for a tensor's maximum. A thread takes one block of 16 values."""

from typing import Any

from nvfp4.cuda_kernels.elementwise import Block, block_loader, item_index, read_scalar
from nvfp4.cuda_kernels.groups import expert_of
from nvfp4.cuda_kernels.minifloats import INFINITY, SIGN, Normalized, decode_e4m3, scale_encoder, word_encoder
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import as_bits, as_float, divide, magnitude, maximum
from nvfp4.cuda_kernels.recipes import DEVICE_RECIPES
from nvfp4.cuda_kernels.runtime.numba_glue import (
    DeviceFunction,
    device,
    f32,
    static_fold,
    static_map,
    u32,
    u64,
)
from nvfp4.cuda_kernels.specs import (
    FROM_AMAX,
    FROM_RECIPROCAL,
    Amax,
    AmaxArguments,
    Quantize,
    QuantizeArguments,
    Rows,
)
from nvfp4.reference.formats import BLOCK, E4M3_NAN
from nvfp4.reference.recipes import ONE, arithmetic_dtype

_ZEROS = (ONE - ONE,) * BLOCK


@device
def _track(i: int, maxima: tuple[int, int], block: Block) -> tuple[int, int]:
    """Magnitudes order as their bits do, with infinity and NaN last."""
    bits = u32(as_bits(block[i]) & ~SIGN)
    return max(maxima[0], bits if bits < INFINITY else u32(0)), max(maxima[1], bits)


@device
def _warp_row(rows: Rows) -> tuple[int, int, int]:
    """With experts a warp takes a row: its expert, this lane's first block, and the end of its blocks."""
    row, blocks = min(item_index() >> u64(5), u64(rows.m)), u64(rows.row_blocks)
    end = min(row + u64(1), u64(rows.m)) * blocks
    return expert_of(rows, u32(row)), row * blocks + u64(threads.thread_index() & 31), end


def build_amax(spec: Amax, target: str) -> DeviceFunction:
    load_block, track = block_loader(spec.dtype), static_fold(BLOCK, _track)

    @device
    def search(args: AmaxArguments, expert: int, index: int, end: int, step: int) -> None:
        maxima = u32(0), u32(0)
        while index < end:
            maxima = track(maxima, load_block(args.x, index))
            index += step
        finite, largest = threads.warp_max(maxima[0]), threads.warp_max(maxima[1])
        if threads.thread_index() & 31 == 0:
            memory.atomic_max(args.maxima + u64(4) * expert, finite)
            if largest >= INFINITY:
                memory.atomic_max(args.maxima + u64(4) * args.rows.experts, largest)

    def whole(args: AmaxArguments) -> None:
        search(args, u32(0), item_index(), args.blocks, u64(threads.block_count()) * threads.block_threads())

    def by_row(args: AmaxArguments) -> None:
        expert, first, end = _warp_row(args.rows)
        if expert < args.rows.experts:
            search(args, expert, first, end, u64(32))

    return by_row if spec.grouped else whole


@device
def _larger(i: int, largest: float, block: Block) -> float:
    return maximum(largest, magnitude(block[i]))


@device
def _positive_and_finite(x: float) -> bool:
    return u32(as_bits(x) - 1) < INFINITY - 1


def block_quantizer(recipe: str, dtype: str, native: bool) -> DeviceFunction:
    """`f(block, the recipe's own kind of global)` gives two words of codes and the scale byte."""
    _, block_scale, block_factor, normalize = DEVICE_RECIPES[recipe](dtype, scale_encoder(native))
    encode_word = word_encoder(native)

    @device
    def normalized(i: int, first: int, block: Block, factor: Any) -> Normalized:
        return normalize(block[first + i], factor)

    block_maximum, eight = static_fold(BLOCK, _larger), static_map(8, normalized)

    @device
    def quantize_block(block: Block, global_scale: float) -> tuple[int, int, int]:
        largest = block_maximum(f32(0), block)
        # A bad global scale that was given on the GPU could not be refused, so it spoils the result.
        if as_bits(largest) >= INFINITY or not _positive_and_finite(global_scale):
            return u32(0), u32(0), u32(E4M3_NAN)
        scale = block_scale(largest, global_scale)
        factor = block_factor(decode_e4m3(scale), global_scale)
        return encode_word(eight(0, block, factor)), encode_word(eight(8, block, factor)), scale

    return quantize_block


def build_quantize(spec: Quantize, target: str) -> DeviceFunction:
    dtype = arithmetic_dtype(spec.dtype)
    load_block, quantize_block = block_loader(spec.dtype), block_quantizer(spec.recipe, dtype, spec.native)
    global_from_amax = DEVICE_RECIPES[spec.recipe](dtype, scale_encoder(spec.native)).global_scale

    @device
    def native_global(args: QuantizeArguments, expert: int) -> float:
        given = read_scalar(args.source_pointer, args.source_value, args.source_stride, expert)
        if args.source != FROM_AMAX:
            return divide(ONE, given) if args.source == FROM_RECIPROCAL else given
        if not (given == f32(0) or _positive_and_finite(given)):
            return as_float(INFINITY)
        derived = global_from_amax(given)
        return derived if _positive_and_finite(derived) else f32(1)

    @device
    def write(args: QuantizeArguments, index: int, block: Block, global_scale: float) -> None:
        low, high, scale = quantize_block(block, global_scale)
        memory.store_2(args.codes + index * u64(BLOCK // 2), low, high)
        memory.store_byte(args.scales + index, scale)

    def whole(args: QuantizeArguments) -> None:
        index, global_scale = item_index(), native_global(args, 0)
        if index == 0 and args.global_out != 0:
            memory.store_float(args.global_out, global_scale)
        if index < args.blocks:
            write(args, index, load_block(args.x, index), global_scale)

    def by_row(args: QuantizeArguments) -> None:
        if args.global_out != 0 and item_index() < u64(args.rows.experts if args.source_stride != 0 else 1):
            memory.store_float(args.global_out + u64(4) * item_index(), native_global(args, item_index()))
        expert, index, end = _warp_row(args.rows)
        in_a_group = expert < args.rows.experts
        global_scale = native_global(args, expert) if in_a_group else f32(1)
        while index < end:
            write(args, index, load_block(args.x, index) if in_a_group else _ZEROS, global_scale)
            index += u64(32)

    return by_row if spec.grouped else whole
