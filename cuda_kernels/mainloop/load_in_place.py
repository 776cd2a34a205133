"""Fills a stage with NVFP4 x straight from the caller's row-major arrays. It takes two whole warps.

The producer copies the codes by TMA, in swizzled rows, and scatters the scales into the tensor core's order
with `cp.async`. Both complete a barrier of the ring `landed`. The checker then passes the stage on, after it
has moved the sign of any negative scale into the codes, since the tensor core would ignore that sign.
"""

from collections.abc import Callable

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, WorkTile, make_find_work_tile
from nvfp4.cuda_kernels.common.weight_offsets import scale_index
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.layouts.slabs import ROW_CODE_BYTES, ROW_SCALE_BYTES
from nvfp4.cuda_kernels.host.specs import BlockScaledArguments, Gemm
from nvfp4.cuda_kernels.host.tiles.base import BlockScaledTile
from nvfp4.cuda_kernels.mainloop import load_tma, pipeline
from nvfp4.cuda_kernels.mainloop.pipeline import Ring
from nvfp4.cuda_kernels.numerics.minifloats import E2M1_SIGNS
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance, advance_address
from nvfp4.cuda_kernels.runtime.numba_glue import (
    DeviceFunction,
    device,
    i32,
    static_fold,
    u32,
    u64,
)
from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.formats import BLOCK

LANDING_ARRIVALS = 33  # Each lane arrives for its scales, and one of them for the codes too.
_SCALE_SIGNS = 0x8080_8080

# This takes the arguments, the work range, the rings `operands` and `landed`, and the address of stage 0's x.
Role = Callable[[BlockScaledArguments, WorkRange, Ring, Ring, int], None]


@device
def swizzled(offset: int, row_bytes: int) -> int:
    """Returns where TMA puts a byte of a box, whose swizzle is as wide as its rows."""
    return u32(offset ^ (offset >> 7) % (row_bytes // 16) << 4)


@device
def _idle(arguments: BlockScaledArguments, work_range: WorkRange, ring: Ring, landed: Ring, x: int) -> None:
    pass


def make_x_roles(spec: Gemm, tile: BlockScaledTile) -> tuple[Role, Role]:
    """Builds the roles of x's producer and checker. Arranged x needs only one thread of the producer."""
    if spec.x_in_place:
        return _make_produce(spec, tile), _make_check(tile)
    load, is_producer_lane = load_tma.make_load_arranged_x(spec, tile), load_tma.make_is_producer_lane(spec)

    @device
    def produce(arguments: BlockScaledArguments, work_range: WorkRange, ring: Ring, _: Ring, x: int) -> None:
        if is_producer_lane():
            load(arguments, work_range, ring, x)

    return produce, _idle


def _make_copy_scales(tile: BlockScaledTile) -> DeviceFunction:
    """Builds `f(arguments, to, work, k)`. Neighbouring lanes take the chunks of one token."""
    chunks, tokens, layout_rows, scale_bytes = tile.chunks, tile.tokens, tile.layout.rows, tile.x_scale_bytes
    at_once = 32 // chunks
    assert tokens % at_once == 0

    @device
    def copy_word(i: int, source: int, to: int, pitch: int, rows: int) -> int:
        """A scale's index only permutes the bits of its row, so the indices of a row's two parts add up."""
        memory.copy_4(
            to + ROW_SCALE_BYTES * scale_index(i * at_once, layout_rows), source, i * at_once < rows
        )
        return advance_address(source, pitch, at_once)

    copy_words = static_fold(tokens // at_once, copy_word)

    @device
    def copy_scales(arguments: BlockScaledArguments, to: int, work: WorkTile, k: int) -> None:
        lane, pitch = u32(threads.thread_index() & 31), u32(arguments.gemm.k // BLOCK)
        row, chunk = u32(lane // chunks), u32(lane % chunks)
        first = u32(k + chunk * CHUNK_K)
        source = arguments.x_scales + u64(u32(work.token + row)) * u64(pitch) + u64(first // BLOCK)
        rows = i32(work.token_end - work.token - row) if first < arguments.gemm.k else i32(0)
        copy_words(
            source,
            u32(to + chunk * scale_bytes + ROW_SCALE_BYTES * scale_index(row, layout_rows)),
            pitch,
            rows,
        )

    return copy_scales


def _make_produce(spec: Gemm, tile: BlockScaledTile) -> Role:
    stage_k, x_bytes, ctas, own_tokens = tile.stage_k, tile.x_bytes, tile.ctas, tile.tokens // tile.ctas
    code_bytes, scale_words = tile.chunks * tile.x_code_bytes, tile.chunks * tile.x_scale_rows
    padded = tile.x_scale_rows > tile.tokens
    find_work_tile, copy_scales = make_find_work_tile(spec), _make_copy_scales(tile)

    @device
    def clear_scales(ring: Ring, x: int) -> None:
        """The checker reads whole tiles of scales, whose last rows no copy writes."""
        word = u32(threads.thread_index() & 31)
        while word < ring.stages * scale_words:
            memory.store_shared_word(
                x + word // scale_words * x_bytes + code_bytes + word % scale_words * 4, 0
            )
            word = advance(word, 32)
        threads.proxy_fence()
        threads.warp_sync()

    @device
    def produce(
        arguments: BlockScaledArguments, work_range: WorkRange, ring: Ring, landed: Ring, x: int
    ) -> None:
        if padded:
            clear_scales(ring, x)
        slot, index = pipeline.first_slot(), work_range.first
        while index < work_range.end:
            work, k = find_work_tile(arguments.gemm, index), work_range.k_begin
            while k < work_range.k_end:
                pipeline.wait_empty(ring, slot)
                to = u32(x + slot.stage * x_bytes)
                if threads.elect_one():
                    token = work.token + threads.cta_index() % ctas * own_tokens
                    barrier = pipeline.expect(landed, slot, code_bytes)
                    memory.copy_tile_2d(to, arguments.x_map, k // 2, token, barrier)
                copy_scales(arguments, u32(to + code_bytes), work, k)
                memory.arrive_after_copies(pipeline.full_barrier(landed, slot))
                slot, k = pipeline.next_slot(ring, slot), advance(k, stage_k)
            index = u32(index + work_range.stride)

    return produce


def _make_move_signs(tile: BlockScaledTile) -> Callable[[int], None]:
    """Builds `f(a stage's x)`. No quantizer makes a negative scale, so this need not be fast."""
    chunks, tokens, ctas, layout_rows = tile.chunks, tile.tokens, tile.ctas, tile.layout.rows
    own_tokens, row_bytes = tokens // ctas, chunks * ROW_CODE_BYTES
    code_bytes, scale_bytes = chunks * tile.x_code_bytes, tile.x_scale_bytes

    @device
    def move_signs(x: int) -> None:
        item = u32(threads.thread_index() & 31)
        while item < tokens * chunks:
            row, chunk = u32(item // chunks), u32(item % chunks)
            place = x + code_bytes + chunk * scale_bytes + ROW_SCALE_BYTES * scale_index(row, layout_rows)
            scales = memory.load_shared_word(place)
            memory.store_shared_word(place, scales & ~_SCALE_SIGNS)
            byte = u32(0 if row // own_tokens == threads.cta_index() % ctas else ROW_CODE_BYTES)
            while byte < ROW_CODE_BYTES:
                if (scales >> (byte | 7)) & 1:  # A block has 8 bytes of codes, and a scale 8 bits.
                    codes = x + swizzled(
                        row % own_tokens * row_bytes + chunk * ROW_CODE_BYTES + byte, row_bytes
                    )
                    memory.store_shared_word(codes, memory.load_shared_word(codes) ^ E2M1_SIGNS)
                byte = advance(byte, 4)
            item = advance(item, 32)

    return move_signs


def _make_check(tile: BlockScaledTile) -> Role:
    stage_k, x_bytes = tile.stage_k, tile.x_bytes
    code_bytes, scale_bytes = tile.chunks * tile.x_code_bytes, tile.chunks * tile.x_scale_bytes
    move_signs = _make_move_signs(tile)

    @device
    def gather_bits(i: int, bits: int, scales: int) -> int:
        a, b, c, d = memory.load_shared_4(scales + 512 * i)
        if i % 4 == 3:
            threads.warp_sync()  # ptxas would otherwise start all the loads at once, and spill.
        return u32(bits | a | b | c | d)

    all_bits = static_fold(ceil_div(scale_bytes, 512), gather_bits)

    @device
    def check(
        arguments: BlockScaledArguments, work_range: WorkRange, ring: Ring, landed: Ring, x: int
    ) -> None:
        slot, index, lane = pipeline.first_slot(), work_range.first, u32(threads.thread_index() & 31)
        while index < work_range.end:
            k = work_range.k_begin
            while k < work_range.k_end:
                pipeline.wait_full(landed, slot)
                stage = u32(x + slot.stage * x_bytes)
                bits = all_bits(u32(0), u32(stage + code_bytes + 16 * lane % scale_bytes))
                if threads.count_lanes(bits & _SCALE_SIGNS):
                    move_signs(stage)
                threads.proxy_fence()
                threads.warp_sync()  # One lane then arrives for the whole warp.
                threads.mbarrier_arrive_if(pipeline.full_barrier(ring, slot), lane == 0)
                slot, k = pipeline.next_slot(ring, slot), advance(k, stage_k)
            index = u32(index + work_range.stride)

    return check
