"""The tcgen05 kernel. It is persistent, with warps for the weights, x, the tensor core and the epilogue.

Two rings join them: stages of operands in shared memory, and accumulators in tensor memory. The consumers
run the epilogue. They take a whole accumulator into registers and hand it back at once, so they work beside
the next tile's products. Weight rows are the lanes of tensor memory and tokens its columns, so a warp's
32 lanes are one panel.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, make_find_work_range
from nvfp4.cuda_kernels.gemm.consumer import Place, make_consume
from nvfp4.cuda_kernels.host.layouts.panels import PANEL_ROWS
from nvfp4.cuda_kernels.host.layouts.slabs import (
    LONG_ROW_BYTES,
    ROW_CODE_BYTES,
    ROW_SCALE_BYTES,
    TENSOR_SLABS,
)
from nvfp4.cuda_kernels.host.specs import BlockScaledArguments, Gemm, GemmArguments, same_for_any_epilogue
from nvfp4.cuda_kernels.host.tiles.base import STAGE_BARRIER_BYTES
from nvfp4.cuda_kernels.host.tiles.sm100 import SCALE_SETS, SCALE_TILE_COLUMNS, Sm100Tile
from nvfp4.cuda_kernels.mainloop import load_tma, pipeline
from nvfp4.cuda_kernels.mainloop.pipeline import Ring, Slot
from nvfp4.cuda_kernels.ptx import memory, tcgen05, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.ptx.tcgen05 import DESCRIPTOR_ADDRESS, DESCRIPTOR_UNIT
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32

_SLAB_PANELS = TENSOR_SLABS.panels
# These sizes are in descriptor units.
_SLAB = TENSOR_SLABS.slab_bytes // DESCRIPTOR_UNIT
_SLAB_CODES = TENSOR_SLABS.rows * ROW_CODE_BYTES // DESCRIPTOR_UNIT
_STEP = ROW_CODE_BYTES // DESCRIPTOR_UNIT  # what one instruction reads of a row
_SCALE_TILE = TENSOR_SLABS.rows * ROW_SCALE_BYTES // DESCRIPTOR_UNIT


class Cta(NamedTuple):
    """What a CTA has set up."""

    operands: Ring
    accumulators: Ring
    x: int  # the shared address of stage 0's x
    weights: int  # the shared address of stage 0's weights
    tensor: int  # the address of its tensor memory


class MmaOperands(NamedTuple):
    """Where the tensor core finds one stage."""

    x: int  # These two are shared addresses, in descriptor units.
    weights: int
    scales: int  # These two are addresses in tensor memory.
    acc: int


def build(spec: Gemm, target: str) -> DeviceFunction:
    tile = spec.tile
    assert isinstance(tile, Sm100Tile)
    open_cta = _make_open_cta(tile)
    load_weights, load_x = load_tma.make_load_weights(spec), load_tma.make_load_quantized_x(spec, tile)
    issue_products, relay_stages = _make_issue_products(spec, tile), _make_relay_stages(tile)
    run_epilogue = _make_run_epilogue(spec, tile)
    free = tcgen05.free(tile.columns, tile.ctas)
    is_producer_lane = load_tma.make_is_producer_lane(spec)
    find_work_range = make_find_work_range(spec)
    give_registers, take_registers = threads.register_exchange(*tile.register_split)
    consumer_threads, consumer_warps = tile.consumer_threads, tile.consumer_threads // 32
    ctas = tile.ctas

    def kernel(arguments: BlockScaledArguments) -> None:
        warp = threads.warp_uniform(threads.thread_index() >> 5)
        cta = open_cta(warp)
        work_range = find_work_range(arguments.gemm)
        if warp < consumer_warps:
            take_registers()
            run_epilogue(arguments.gemm, work_range, cta, warp)
            threads.partial_sync(consumer_threads)
            if ctas == 2:
                threads.cluster_sync()  # A pair must free its tensor memory together.
            if warp == 0:
                tcgen05.fence_after_sync()
                free(cta.tensor)
        else:
            give_registers()
            if warp == consumer_warps and is_producer_lane():
                load_weights(arguments, work_range, cta.operands, cta.weights)
            elif warp == consumer_warps + 1 and is_producer_lane():
                threads.follow_previous_kernel()
                load_x(arguments, work_range, cta.operands, cta.x)
            elif warp == consumer_warps + 2 and threads.elect_one():
                if threads.cta_index() % ctas == 0:
                    issue_products(work_range, cta)
                else:
                    relay_stages(work_range, cta.operands)

    return kernel


@cache
def _make_open_cta(tile: Sm100Tile) -> Callable[[int], Cta]:
    """Builds the set-up of both rings and of tensor memory, which every thread calls."""
    paired = tile.ctas == 2
    stages, acc_stages = tile.stages, tile.acc_stages
    consumer_warps = tile.consumer_threads // 32
    x_ring_bytes, ring_bytes = stages * tile.x_bytes, tile.ring_bytes
    allocate = tcgen05.allocate(tile.columns, tile.ctas)

    @device
    def open_cta(warp: int) -> Cta:
        x = memory.shared_base()
        relays = 1 if paired and threads.cta_index() % 2 == 0 else 0
        operands = pipeline.open_ring(x + ring_bytes, stages, 2 + relays, 1)
        after = operands.barriers + stages * STAGE_BARRIER_BYTES
        accumulators = pipeline.open_ring(
            after, acc_stages, 1, 2 * consumer_warps if paired else consumer_warps
        )
        mailbox = accumulators.barriers + acc_stages * STAGE_BARRIER_BYTES
        if paired:
            threads.cluster_sync()  # After this, the other CTA is running and its barriers are ready.
        if warp == 0:
            allocate(mailbox)
        tcgen05.fence_before_sync()
        threads.cta_sync()
        tcgen05.fence_after_sync()
        return Cta(operands, accumulators, x, u32(x + x_ring_bytes), memory.load_shared_word(mailbox))

    return open_cta


@same_for_any_epilogue
def _make_issue_products(spec: Gemm, tile: Sm100Tile) -> Callable[[WorkRange, Cta], None]:
    """Builds the role of the one thread that feeds the tensor core. The core itself signals the barriers."""
    tokens, stage_k = tile.tokens, tile.stage_k
    stages, acc_stages = tile.stages, tile.acc_stages
    x_bytes, weight_bytes = tile.x_bytes, tile.weight_bytes
    set_columns = tile.chunks * tile.chunk_scale_columns
    start_stage = _make_start_stage(spec, tile)
    commit = tcgen05.commit(tile.ctas)

    @device
    def operands_at(cta: Cta, slot: Slot, scale_set: int, acc_slot: Slot) -> MmaOperands:
        return MmaOperands(
            u32(((cta.x & DESCRIPTOR_ADDRESS) + slot.stage * x_bytes) // DESCRIPTOR_UNIT),
            u32(((cta.weights & DESCRIPTOR_ADDRESS) + slot.stage * weight_bytes) // DESCRIPTOR_UNIT),
            u32(cta.tensor + acc_stages * tokens + scale_set * set_columns),
            u32(cta.tensor + acc_slot.stage * tokens),
        )

    @device
    def issue_products(work_range: WorkRange, cta: Cta) -> None:
        ring, slot, acc_slot = cta.operands, pipeline.first_slot(), pipeline.first_slot()
        index = work_range.first
        # The ISA does not keep a copy behind an earlier product, so a set of scales is reused only when
        # the stage that last had it is done.
        scale_set, last_user = u32(0), Slot(u32(stages - SCALE_SETS), u32(1))
        while index < work_range.end:
            pipeline.wait_empty(cta.accumulators, acc_slot)
            k = work_range.k_begin
            while k < work_range.k_end:
                pipeline.wait_full(ring, slot)
                pipeline.wait_released(ring, last_user)
                tcgen05.fence_after_sync()
                start_stage(operands_at(cta, slot, scale_set, acc_slot), k != work_range.k_begin)
                commit(pipeline.empty_barrier(ring, slot))
                slot, last_user = pipeline.next_slot(ring, slot), pipeline.next_slot(ring, last_user)
                scale_set, k = u32((scale_set + 1) % SCALE_SETS), advance(k, stage_k)
            commit(pipeline.full_barrier(cta.accumulators, acc_slot))
            newest, acc_slot = acc_slot, pipeline.next_slot(cta.accumulators, acc_slot)
            index = u32(index + work_range.stride)
            if index >= work_range.end:
                pipeline.wait_released(cta.accumulators, newest)  # Nothing may be in flight at the exit.

    return issue_products


def _make_start_stage(spec: Gemm, tile: Sm100Tile) -> Callable[[MmaOperands, bool], None]:
    """Builds `f(operands, accumulates)`, which starts each chunk's scale copies and then its products."""
    x_codes, x_scales = tile.x_code_bytes // DESCRIPTOR_UNIT, tile.x_scale_bytes // DESCRIPTOR_UNIT
    chunks, chunk_columns = tile.chunks, tile.chunk_scale_columns
    starts = _weight_starts(spec, tile)
    scaled, wide = spec.layout.scale_bytes > 0, tile.wide
    copy_scales = tcgen05.copy_scales(tile.ctas)
    shape = tile.rows, tile.tokens, tile.ctas, spec.layout.long_rows * tile.steps * LONG_ROW_BYTES
    first, second = (tcgen05.multiply(spec.mma_kind, spec.x_dtype, *shape, step) for step in (0, 1))

    @device
    def copy_scale_tile(i: int, to: int, start: int) -> None:
        copy_scales(to + i * SCALE_TILE_COLUMNS, start + i * _SCALE_TILE)

    copy_x_scales = static_map(x_scales // _SCALE_TILE, copy_scale_tile)

    @device
    def start_chunk(i: int, stage: MmaOperands, accumulates: bool) -> None:
        weights, x = stage.weights + starts[i][0], stage.x + i * x_codes
        of_weights = stage.scales + i * chunk_columns
        of_x = of_weights + SCALE_TILE_COLUMNS
        if scaled:
            copy_scales(of_weights, stage.weights + starts[i][1])
            copy_x_scales(of_x, stage.x + chunks * x_codes + i * x_scales)
        first(stage.acc, weights, x, of_weights, of_x, accumulates or i > 0)
        if wide:
            second(stage.acc, weights + _STEP, x + x_codes // 2, of_weights, of_x, True)

    return static_map(chunks, start_chunk)


def _weight_starts(spec: Gemm, tile: Sm100Tile) -> tuple[tuple[int, int], ...]:
    """Returns where each chunk's codes and scales start in a stage, in descriptor units."""
    if not spec.layout.long_rows:
        return tuple((i * _SLAB, i * _SLAB + _SLAB_CODES) for i in range(tile.chunks))
    codes, half_row = tile.steps * _SLAB_CODES, tile.steps * _STEP
    return tuple(
        (i // 2 * 2 * codes + i % 2 * half_row, tile.chunks * codes + i * _SCALE_TILE)
        for i in range(tile.chunks)
    )


@cache
def _make_relay_stages(tile: Sm100Tile) -> Callable[[WorkRange, Ring], None]:
    """Builds the role of one thread in a pair's second CTA, which tells the first CTA of each full stage."""
    stage_k = tile.stage_k

    @device
    def relay_stages(work_range: WorkRange, ring: Ring) -> None:
        slot, index = pipeline.first_slot(), work_range.first
        while index < work_range.end:
            k = work_range.k_begin
            while k < work_range.k_end:
                pipeline.wait_full(ring, slot)
                threads.mbarrier_arrive_at_leader_if(pipeline.full_barrier(ring, slot), True)
                slot, k = pipeline.next_slot(ring, slot), advance(k, stage_k)
            index = u32(index + work_range.stride)

    return relay_stages


def _make_run_epilogue(spec: Gemm, tile: Sm100Tile) -> Callable[[GemmArguments, WorkRange, Cta, int], None]:
    """Builds a consumer warp's role. A warp can reach only the tensor-memory lanes of panel `warp % 4`."""
    tokens, warp_tokens, ctas = tile.tokens, tile.warp_tokens, tile.ctas
    load_panel = tcgen05.load_panel(warp_tokens)
    arrive = threads.mbarrier_arrive_at_leader_if if ctas == 2 else threads.mbarrier_arrive_if

    @device
    def next_accumulators(
        work_range: WorkRange, ring: Ring, slot: Slot, source: int, lane: int
    ) -> tuple[Accumulators, Slot]:
        pipeline.wait_full(ring, slot)
        tcgen05.fence_after_sync()
        acc = load_panel(source + slot.stage * tokens)
        tcgen05.fence_before_sync()
        threads.warp_sync()  # One lane then arrives for the whole warp.
        arrive(pipeline.empty_barrier(ring, slot), lane == 0)
        return acc, pipeline.next_slot(ring, slot)

    consume = make_consume(spec, next_accumulators)

    @device
    def run_epilogue(args: GemmArguments, work_range: WorkRange, cta: Cta, warp: int) -> None:
        panel, token = u32(warp % _SLAB_PANELS), u32(warp // _SLAB_PANELS * warp_tokens)
        place = Place(token, u32(threads.cta_index() % ctas * _SLAB_PANELS + panel), u32(0))
        address = u32(cta.tensor + panel * PANEL_ROWS * tcgen05.LANE + token)
        consume(args, work_range, cta.accumulators, place, address)

    return run_epilogue
