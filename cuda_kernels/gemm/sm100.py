"""The tcgen05 kernel for quantized x. It is persistent, with warps for each operand and the tensor core.

Two rings join its roles: stages of operands in shared memory, and accumulators in tensor memory. The tensor
core takes the codes as they are, and their scales from tensor memory.
"""

from collections.abc import Callable
from typing import NamedTuple

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, make_find_work_range
from nvfp4.cuda_kernels.gemm.tensor_memory import Cta, make_open_cta, make_run_epilogue
from nvfp4.cuda_kernels.host.layouts.slabs import (
    LONG_ROW_BYTES,
    ROW_CODE_BYTES,
    ROW_SCALE_BYTES,
    TENSOR_SLABS,
)
from nvfp4.cuda_kernels.host.specs import BlockScaledArguments, Gemm
from nvfp4.cuda_kernels.host.tiles.sm100 import SCALE_SETS, SCALE_TILE_COLUMNS, Sm100Tile
from nvfp4.cuda_kernels.mainloop import load_tma, pipeline
from nvfp4.cuda_kernels.mainloop.load_in_place import LANDING_ARRIVALS, make_x_roles
from nvfp4.cuda_kernels.mainloop.pipeline import Ring, Slot
from nvfp4.cuda_kernels.ptx import memory, tcgen05, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance
from nvfp4.cuda_kernels.ptx.tcgen05 import DESCRIPTOR_ADDRESS, DESCRIPTOR_UNIT
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32

# These sizes are in descriptor units.
_SLAB = TENSOR_SLABS.slab_bytes // DESCRIPTOR_UNIT
_SLAB_CODES = TENSOR_SLABS.rows * ROW_CODE_BYTES // DESCRIPTOR_UNIT
_STEP = ROW_CODE_BYTES // DESCRIPTOR_UNIT  # what one instruction reads of a row
_SCALE_TILE = TENSOR_SLABS.rows * ROW_SCALE_BYTES // DESCRIPTOR_UNIT


class MmaOperands(NamedTuple):
    """Where the tensor core finds one stage."""

    x: int  # These two are shared addresses, in descriptor units.
    weights: int
    scales: int  # These two are addresses in tensor memory.
    acc: int


def build(spec: Gemm, target: str) -> DeviceFunction:
    tile = spec.tile
    assert isinstance(tile, Sm100Tile)
    open_cta = make_open_cta(tile, relays=True, preparers=LANDING_ARRIVALS)
    load_weights, (load_x, check_x) = load_tma.make_load_weights(spec), make_x_roles(spec, tile)
    issue_products, relay_stages = _make_issue_products(spec, tile), _make_relay_stages(tile)
    run_epilogue = make_run_epilogue(spec, tile)
    is_producer_lane = load_tma.make_is_producer_lane(spec)
    find_work_range = make_find_work_range(spec)
    give_registers, take_registers = threads.register_exchange(*tile.register_split)
    consumer_warps, ctas = tile.consumer_threads // 32, tile.ctas

    def kernel(arguments: BlockScaledArguments) -> None:
        warp = threads.warp_uniform(threads.thread_index() >> 5)
        cta = open_cta(warp)
        if warp < consumer_warps:
            take_registers()
            run_epilogue(arguments.gemm, find_work_range(arguments.gemm), cta, warp)
        else:
            give_registers()
            work_range = find_work_range(arguments.gemm)
            if warp == consumer_warps and is_producer_lane():
                load_weights(arguments, work_range, cta.operands, cta.weights)
            elif warp == consumer_warps + 1:
                memory.prefetch_tensor_map(arguments.x_map)
                threads.follow_previous_kernel()
                load_x(arguments, work_range, cta.operands, cta.prepared, cta.x)
            elif warp == consumer_warps + 2:
                check_x(arguments, work_range, cta.operands, cta.prepared, cta.x)
            elif warp == consumer_warps + 3 and threads.elect_one():
                if threads.cta_index() % ctas == 0:
                    issue_products(work_range, cta)
                else:
                    relay_stages(work_range, cta.operands)

    return kernel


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
    swizzles = spec.layout.long_rows * tile.steps * LONG_ROW_BYTES, spec.x_in_place * chunks * ROW_CODE_BYTES
    shape, x_step = (tile.rows, tile.tokens, tile.ctas, swizzles), _STEP if spec.x_in_place else x_codes
    first, second = (tcgen05.multiply(spec.mma_kind, spec.x_dtype, *shape, step) for step in (0, 1))

    @device
    def copy_scale_tile(i: int, to: int, start: int) -> None:
        copy_scales(to + i * SCALE_TILE_COLUMNS, start + i * _SCALE_TILE)

    copy_x_scales = static_map(x_scales // _SCALE_TILE, copy_scale_tile)

    @device
    def start_chunk(i: int, stage: MmaOperands, accumulates: bool) -> None:
        weights, x = stage.weights + starts[i][0], stage.x + i * x_step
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
