"""The kernels that quantize, and that find a tensor's largest magnitude. A thread takes 16 values."""

from nvfp4.cuda_kernels.common.elementwise import Block, item_index, make_load_block, read_scalar
from nvfp4.cuda_kernels.common.experts import expert_of
from nvfp4.cuda_kernels.host.specs import (
    FROM_AMAX,
    FROM_RECIPROCAL,
    Amax,
    AmaxArguments,
    Quantize,
    QuantizeArguments,
    Rows,
)
from nvfp4.cuda_kernels.numerics.encoders import make_encoder, positive_and_finite
from nvfp4.cuda_kernels.numerics.minifloats import INFINITY, SIGN
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import as_bits, as_float, divide
from nvfp4.cuda_kernels.runtime.numba_glue import (
    DeviceFunction,
    device,
    f32,
    static_fold,
    u32,
    u64,
)
from nvfp4.reference.encoders import ENCODERS
from nvfp4.reference.formats import BLOCK, FORMATS
from nvfp4.reference.recipes import ONE, arithmetic_dtype

_ZEROS = (ONE - ONE,) * BLOCK


@device
def _track(i: int, maxima: tuple[int, int], block: Block) -> tuple[int, int]:
    """Raises `maxima`, the bits of the largest finite magnitude and of the largest of all, by value i.

    Magnitudes order as their bits do, with infinity and NaN last.
    """
    bits = u32(as_bits(block[i]) & ~SIGN)
    return max(maxima[0], bits if bits < INFINITY else u32(0)), max(maxima[1], bits)


track_maxima = static_fold(BLOCK, _track)


@device
def _warp_row(rows: Rows) -> tuple[int, int, int]:
    """Returns the expert of this warp's row, this lane's first block, and the end of the row's blocks.

    Only the grouped kernels give each warp a row.
    """
    row = min(item_index() >> u64(5), u64(rows.m))
    blocks = u64(rows.row_blocks)
    end = min(row + u64(1), u64(rows.m)) * blocks
    return expert_of(rows, u32(row)), row * blocks + u64(threads.thread_index() & 31), end


def build_amax(spec: Amax, target: str) -> DeviceFunction:
    """Builds the kernel that finds the largest magnitude of x, or of each expert's rows."""
    load_block = make_load_block(spec.dtype)

    @device
    def search(args: AmaxArguments, expert: int, index: int, end: int, step: int) -> None:
        maxima = u32(0), u32(0)
        while index < end:
            maxima = track_maxima(maxima, load_block(args.x, index))
            index += step
        finite, largest = threads.warp_max(maxima[0]), threads.warp_max(maxima[1])
        if threads.thread_index() & 31 == 0:
            memory.atomic_max(args.maxima + u64(4) * expert, finite)
            if largest >= INFINITY:
                memory.atomic_max(args.maxima + u64(4) * args.rows.experts, largest)

    def whole(args: AmaxArguments) -> None:
        search(args, u32(0), item_index(), args.blocks, u64(threads.cta_count()) * threads.cta_threads())

    def by_row(args: AmaxArguments) -> None:
        expert, first, end = _warp_row(args.rows)
        if expert < args.rows.experts:
            search(args, expert, first, end, u64(32))

    return by_row if spec.grouped else whole


def make_recipe_global(global_from_amax: DeviceFunction) -> DeviceFunction:
    @device
    def recipe_global(args: QuantizeArguments, expert: int) -> float:
        """Returns the global scale in the recipe's own kind, from whichever source the caller gave."""
        given = read_scalar(args.source_pointer, args.source_value, args.source_stride, expert)
        if args.source != FROM_AMAX:
            return divide(ONE, given) if args.source == FROM_RECIPROCAL else given
        if not (given == f32(0) or positive_and_finite(given)):
            return as_float(INFINITY)
        derived = global_from_amax(given)
        return derived if positive_and_finite(derived) else f32(1)

    return recipe_global


def build_quantize(spec: Quantize, target: str) -> DeviceFunction:
    """Builds the kernel that quantizes by one recipe."""
    write_block, global_from_amax = make_encoder(spec.recipe, arithmetic_dtype(spec.dtype), spec.hardware_cvt)
    load_block = make_load_block(spec.dtype)
    recipe_global = make_recipe_global(global_from_amax)
    join_stream = threads.lead_next_kernel if spec.dependent else threads.no_instruction
    in_pairs = FORMATS[ENCODERS[spec.recipe].format].block == 2 * BLOCK

    @device
    def write(args: QuantizeArguments, index: int, exists: bool, global_scale: float) -> None:
        block = load_block(args.x, index) if exists else _ZEROS
        other = load_block(args.x, index ^ u64(1)) if exists and in_pairs else block
        write_block(args, index, block, other, global_scale)

    def whole(args: QuantizeArguments) -> None:
        join_stream()
        index = item_index()
        global_scale = recipe_global(args, 0)
        if index == 0 and args.global_out != 0:
            memory.store_float(args.global_out, global_scale)
        if index < args.blocks:
            write(args, index, True, global_scale)

    def by_row(args: QuantizeArguments) -> None:
        join_stream()
        if args.global_out != 0 and item_index() < u64(args.rows.experts if args.source_stride != 0 else 1):
            memory.store_float(args.global_out + u64(4) * item_index(), recipe_global(args, item_index()))
        expert, index, end = _warp_row(args.rows)
        in_a_group = expert < args.rows.experts
        global_scale = recipe_global(args, expert) if in_a_group else f32(1)
        while index < end:
            write(args, index, in_a_group, global_scale)
            index += u64(32)

    return by_row if spec.grouped else whole
