"""The tcgen05 kernel: persistent, with warps for the weights, x, the tensor core and the epilogue.

Two rings join them: stages of operands in shared memory, and accumulators in tensor memory. The epilogue
takes a whole accumulator into registers and hands it back at once, so it runs beside the next tile.
Weight rows are the lanes of tensor memory and tokens its columns, so a warp's 32 lanes are one panel.
"""

from functools import cache
from typing import NamedTuple

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, share_finder
from nvfp4.cuda_kernels.gemm.consumer import Place, tile_walker
from nvfp4.cuda_kernels.host.layouts.panels import PANEL_ROWS
from nvfp4.cuda_kernels.host.layouts.slabs import (
    LONG_ROW_BYTES,
    ROW_CODE_BYTES,
    ROW_SCALE_BYTES,
    TENSOR_SLABS,
)
from nvfp4.cuda_kernels.host.specs import BlockScaledArguments, Gemm, same_for_any_epilogue
from nvfp4.cuda_kernels.host.tiles.base import STAGE_BARRIER_BYTES
from nvfp4.cuda_kernels.host.tiles.sm100 import SCALE_SETS, SCALE_TILE_COLUMNS, Sm100Tile
from nvfp4.cuda_kernels.mainloop import pipeline
from nvfp4.cuda_kernels.mainloop.load_tma import loading_lanes, slab_token_loader, weight_loader
from nvfp4.cuda_kernels.mainloop.pipeline import Ring, Slot
from nvfp4.cuda_kernels.ptx import memory, tcgen05, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.ptx.tcgen05 import DESCRIPTOR_ADDRESS, DESCRIPTOR_UNIT
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32

_SLAB_PANELS = TENSOR_SLABS.panels
_SLAB = TENSOR_SLABS.slab_bytes // DESCRIPTOR_UNIT
_SLAB_CODES = TENSOR_SLABS.rows * ROW_CODE_BYTES // DESCRIPTOR_UNIT
_STEP = ROW_CODE_BYTES // DESCRIPTOR_UNIT  # of a row, for one instruction
_SCALE_TILE = TENSOR_SLABS.rows * ROW_SCALE_BYTES // DESCRIPTOR_UNIT


class Block(NamedTuple):
    """What a block has set up."""

    operands: Ring
    accumulators: Ring
    x: int  # shared addresses of stage 0
    weights: int
    tensor: int  # the address of its tensor memory


class Stage(NamedTuple):
    x: int  # shared starts, in descriptor units
    weights: int
    scales: int  # tensor addresses
    sums: int


def weight_starts(spec: Gemm, tile: Sm100Tile) -> tuple[tuple[int, int], ...]:
    """Of each chunk's codes and scales in a stage, in descriptor units."""
    if not spec.layout.long_rows:
        return tuple((i * _SLAB, i * _SLAB + _SLAB_CODES) for i in range(tile.chunks))
    codes, half_row = tile.steps * _SLAB_CODES, tile.steps * _STEP
    return tuple(
        (i // 2 * 2 * codes + i % 2 * half_row, tile.chunks * codes + i * _SCALE_TILE)
        for i in range(tile.chunks)
    )


def stage_multiplier(spec: Gemm, tile: Sm100Tile) -> DeviceFunction:
    """`f(stage, whether to add to the sums)` starts each chunk's scale copies and then its products."""
    x_codes, x_scales = tile.x_code_bytes // DESCRIPTOR_UNIT, tile.x_scale_bytes // DESCRIPTOR_UNIT
    chunks, chunk_columns, starts = tile.chunks, tile.chunk_scale_columns, weight_starts(spec, tile)
    copy_scales, scaled, wide = tcgen05.copy_scales(tile.ctas), spec.layout.scale_bytes > 0, tile.wide
    shape = tile.rows, tile.tokens, tile.ctas, spec.layout.long_rows * tile.steps * LONG_ROW_BYTES
    first, second = (tcgen05.multiply(spec.kind, spec.x_dtype, *shape, step) for step in (0, 1))

    @device
    def copy_scale_tile(i: int, to: int, start: int) -> None:
        copy_scales(to + i * SCALE_TILE_COLUMNS, start + i * _SCALE_TILE)

    copy_x_scales = static_map(x_scales // _SCALE_TILE, copy_scale_tile)

    @device
    def multiply_chunk(i: int, stage: Stage, adds: bool) -> None:
        weights, x = stage.weights + starts[i][0], stage.x + i * x_codes
        of_weights = stage.scales + i * chunk_columns
        of_x = of_weights + SCALE_TILE_COLUMNS
        if scaled:
            copy_scales(of_weights, stage.weights + starts[i][1])
            copy_x_scales(of_x, stage.x + chunks * x_codes + i * x_scales)
        first(stage.sums, weights, x, of_weights, of_x, adds or i > 0)
        if wide:
            second(stage.sums, weights + _STEP, x + x_codes // 2, of_weights, of_x, True)

    return static_map(chunks, multiply_chunk)


@same_for_any_epilogue
def multiplier(spec: Gemm, tile: Sm100Tile) -> DeviceFunction:
    """`f(share, block)`: one thread feeds the tensor core, and the core itself signals the barriers."""
    tokens, stage_k, stages, accumulators = tile.tokens, tile.stage_k, tile.stages, tile.acc_stages
    x_bytes = tile.x_bytes
    weight_bytes = tile.weight_bytes
    set_columns = tile.chunks * tile.chunk_scale_columns
    multiply_stage, commit = stage_multiplier(spec, tile), tcgen05.commit(tile.ctas)

    @device
    def stage_at(block: Block, slot: Slot, scale_set: int, sums: Slot) -> Stage:
        return Stage(
            u32(((block.x & DESCRIPTOR_ADDRESS) + slot.stage * x_bytes) // DESCRIPTOR_UNIT),
            u32(((block.weights & DESCRIPTOR_ADDRESS) + slot.stage * weight_bytes) // DESCRIPTOR_UNIT),
            u32(block.tensor + accumulators * tokens + scale_set * set_columns),
            u32(block.tensor + sums.stage * tokens),
        )

    @device
    def multiply(share: WorkRange, block: Block) -> None:
        ring, slot, sums, index = block.operands, pipeline.first_slot(), pipeline.first_slot(), share.first
        # The ISA does not keep a copy behind an earlier product, so a set of scales is reused only when
        # the stage that last had it is done.
        scale_set, last_user = u32(0), Slot(u32(stages - SCALE_SETS), u32(1))
        while index < share.end:
            pipeline.wait_empty(block.accumulators, sums)
            k = share.k_begin
            while k < share.k_end:
                pipeline.wait_full(ring, slot)
                pipeline.wait_released(ring, last_user)
                tcgen05.fence_after_sync()
                multiply_stage(stage_at(block, slot, scale_set, sums), k != share.k_begin)
                commit(pipeline.empty_barrier(ring, slot))
                slot, last_user = pipeline.next_slot(ring, slot), pipeline.next_slot(ring, last_user)
                scale_set, k = u32((scale_set + 1) % SCALE_SETS), advance(k, stage_k)
            commit(pipeline.full_barrier(block.accumulators, sums))
            newest, sums = sums, pipeline.next_slot(block.accumulators, sums)
            index = u32(index + share.stride)
            if index >= share.end:
                pipeline.wait_released(block.accumulators, newest)  # nothing is then in flight at the exit

    return multiply


@cache
def relay(tile: Sm100Tile) -> DeviceFunction:
    """`f(share, ring)`: in the second block of a pair, one thread tells the first of each full stage."""
    stage_k = tile.stage_k

    @device
    def pass_on(share: WorkRange, ring: Ring) -> None:
        slot, index = pipeline.first_slot(), share.first
        while index < share.end:
            k = share.k_begin
            while k < share.k_end:
                pipeline.wait_full(ring, slot)
                threads.mbarrier_arrive_at_leader_if(pipeline.full_barrier(ring, slot), True)
                slot, k = pipeline.next_slot(ring, slot), advance(k, stage_k)
            index = u32(index + share.stride)

    return pass_on


def finisher(spec: Gemm, tile: Sm100Tile) -> DeviceFunction:
    """`f(args, share, block, warp)`: the epilogue. A warp can reach only the lanes of panel `warp % 4`."""
    tokens, warp_tokens, blocks = tile.tokens, tile.warp_tokens, tile.ctas
    load_panel = tcgen05.load_panel(warp_tokens)
    arrive = threads.mbarrier_arrive_at_leader_if if blocks == 2 else threads.mbarrier_arrive_if

    @device
    def take_sums(
        share: WorkRange, ring: Ring, slot: Slot, address: int, lane: int
    ) -> tuple[Accumulators, Slot]:
        pipeline.wait_full(ring, slot)
        tcgen05.fence_after_sync()
        sums = load_panel(address + slot.stage * tokens)
        tcgen05.fence_before_sync()
        threads.warp_sync()  # one lane arrives for all
        arrive(pipeline.empty_barrier(ring, slot), lane == 0)
        return sums, pipeline.next_slot(ring, slot)

    walk = tile_walker(spec, take_sums)

    @device
    def finish(arguments: BlockScaledArguments, share: WorkRange, block: Block, warp: int) -> None:
        panel, token = u32(warp % _SLAB_PANELS), u32(warp // _SLAB_PANELS * warp_tokens)
        place = Place(token, u32(threads.cta_index() % blocks * _SLAB_PANELS + panel), u32(0))
        address = u32(block.tensor + panel * PANEL_ROWS * tcgen05.LANE + token)
        walk(arguments.gemm, share, block.accumulators, place, address)

    return finish


@cache
def opener(tile: Sm100Tile) -> DeviceFunction:
    """`block = f(warp)`, for all threads."""
    paired = tile.ctas == 2
    stages = tile.stages
    accumulators = tile.acc_stages
    finishers = tile.consumer_threads // 32
    x_ring_bytes, ring_bytes = stages * tile.x_bytes, tile.ring_bytes
    allocate = tcgen05.allocate(tile.columns, tile.ctas)

    @device
    def open_block(warp: int) -> Block:
        x = memory.shared_base()
        relays = 1 if paired and threads.cta_index() % 2 == 0 else 0
        operands = pipeline.open_ring(x + ring_bytes, stages, 2 + relays, 1)
        after = operands.barriers + stages * STAGE_BARRIER_BYTES
        sums = pipeline.open_ring(after, accumulators, 1, 2 * finishers if paired else finishers)
        mailbox = sums.barriers + accumulators * STAGE_BARRIER_BYTES
        if paired:
            threads.cluster_sync()  # the other block is running, and its barriers are ready
        if warp == 0:
            allocate(mailbox)
        tcgen05.fence_before_sync()
        threads.cta_sync()
        tcgen05.fence_after_sync()
        return Block(operands, sums, x, u32(x + x_ring_bytes), memory.load_shared_word(mailbox))

    return open_block


def build(spec: Gemm, target: str) -> DeviceFunction:
    tile = spec.tile
    assert isinstance(tile, Sm100Tile)
    open_block, free = opener(tile), tcgen05.free(tile.columns, tile.ctas)
    load_weights, load_tokens = weight_loader(spec), slab_token_loader(spec, tile)
    multiply, pass_on, finish = multiplier(spec, tile), relay(tile), finisher(spec, tile)
    find_share, loads = share_finder(spec), loading_lanes(spec)
    give_registers, take_registers = threads.register_exchange(*tile.register_split)
    blocks, consumer_threads, finishers = tile.ctas, tile.consumer_threads, tile.consumer_threads // 32

    def kernel(arguments: BlockScaledArguments) -> None:
        warp = threads.warp_uniform(threads.thread_index() >> 5)
        block, share = open_block(warp), find_share(arguments.gemm)
        if warp < finishers:
            take_registers()
            finish(arguments, share, block, warp)
            threads.partial_sync(consumer_threads)
            if blocks == 2:
                threads.cluster_sync()  # a pair frees its memory together
            if warp == 0:
                tcgen05.fence_after_sync()
                free(block.tensor)
        else:
            give_registers()
            if warp == finishers and loads():
                load_weights(arguments, share, block.operands, block.weights)
            elif warp == finishers + 1 and loads():
                threads.follow_previous_kernel()
                load_tokens(arguments, share, block.operands, block.x)
            elif warp == finishers + 2 and threads.elect_one():
                if threads.cta_index() % blocks == 0:
                    multiply(share, block)
                else:
                    pass_on(share, block.operands)

    return kernel
