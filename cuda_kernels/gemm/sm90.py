"""The Hopper kernel. It is persistent: one producer warp loads weights, one loads x, and the rest consume.

The operands are swapped, since `wgmma` takes only A from registers: weights are decoded straight into
A fragments, and tokens are its N. Gate and up rows share a fragment, so both use one copy of x.
For the fewest tokens each warp uses `mma.sync` instead, so that a CTA can take any number of panels.
An `Fp8Tile` decodes to E4M3 by a table, and its x is E4M3 too.
In the first GEMM of `moe`, all the warps after the weights' producer may gather x instead.

A consumer runs `consumer.make_consume`, which calls the main loop below for each tile.
"""

from typing import Protocol

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, make_find_work_range
from nvfp4.cuda_kernels.gemm.consumer import NextAccumulators, Place, make_consume, make_consume_evenly
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.specs import Gemm, Sm90Arguments
from nvfp4.cuda_kernels.host.tiles.sm90 import Fp8Tile, Sm90Tile, StreamingTile
from nvfp4.cuda_kernels.mainloop import decode_fp8, load_gather, load_tma, mma_sync, pipeline
from nvfp4.cuda_kernels.mainloop.decode import Chunk, make_decode_steps, make_read_chunk
from nvfp4.cuda_kernels.mainloop.pipeline import Held, Ring, Slot, Stage
from nvfp4.cuda_kernels.mainloop.synchronous import SynchronousLoop, make_synchronous_loop
from nvfp4.cuda_kernels.ptx import memory, mma, threads, wgmma
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_fold, u32


def build(spec: Gemm, target: str) -> DeviceFunction:
    tile = spec.tile
    assert isinstance(tile, Sm90Tile | StreamingTile)
    if isinstance(tile, Sm90Tile):
        load_weights = load_tma.make_load_weights(spec)
        consume = make_consume(spec, _make_wgmma_loop(spec, tile))
    else:
        load_weights = load_tma.make_load_weights_evenly(spec)
        consume = make_consume_evenly(spec, _make_streaming_loop(spec))
    load_x, gathers = load_tma.make_load_float_x(spec), spec.gathers
    gather_x = load_gather.make_gather_x(spec) if gathers else load_x
    is_producer_lane = load_tma.make_is_producer_lane(spec)
    find_work_range = make_find_work_range(spec)
    give_registers, take_registers = threads.register_exchange(*tile.registers_for(gathers))
    meet_partner = _meet_partner if tile.ctas == 2 else threads.no_instruction
    fill_table = threads.no_instruction
    if isinstance(tile, Fp8Tile):
        fill_table = decode_fp8.make_fill_table(spec.layout, tile.table_offset)
    stages, x_ring_bytes, ring_bytes = tile.stages, tile.stages * tile.x_bytes, tile.ring_bytes
    producer_warps, consumer_warps = tile.producer_warps, tile.consumer_threads // 32
    gathering_threads = tile.gathering_threads
    ctas, cta_panels = tile.ctas, tile.panels // tile.ctas
    strips, panel_bytes = tile.strips, spec.panel_bytes

    def kernel(arguments: Sm90Arguments) -> None:
        x = memory.shared_base()
        weights = u32(x + x_ring_bytes)
        producers = 1 + gathering_threads if gathers and arguments.gemm.sources != 0 else producer_warps
        ring = pipeline.open_ring(x + ring_bytes, stages, producers, consumer_warps * ctas)
        fill_table()
        threads.cta_sync()
        meet_partner()
        work_range = find_work_range(arguments.gemm)
        warp = threads.warp_uniform(threads.thread_index() >> 5)
        if warp < consumer_warps:
            take_registers()
            panel, strip = divmod(u32(warp * strips), u32(2))
            place = Place(u32(0), u32(threads.cta_index() % ctas * cta_panels + panel), strip)
            first_stage = Stage(x, u32(weights + panel * panel_bytes), strip)
            consume(arguments.gemm, work_range, ring, place, first_stage)
        else:
            give_registers()
            if warp == consumer_warps and is_producer_lane():
                load_weights(arguments, work_range, ring, weights)
            elif gathers and arguments.gemm.sources != 0:
                threads.follow_previous_kernel()
                gather_x(arguments, work_range, ring, x)
            elif warp == consumer_warps + 1 and is_producer_lane():
                memory.prefetch_tensor_map(arguments.x_map)
                threads.follow_previous_kernel()
                load_x(arguments, work_range, ring, x)
        meet_partner()  # The other CTA of a pair may still be releasing stages in this one.

    return kernel


def _make_wgmma_loop(spec: Gemm, tile: Sm90Tile) -> NextAccumulators:
    stage_k, x_bytes, weight_bytes = tile.stage_k, tile.x_bytes, tile.weight_bytes
    zeros, wait_all = mma.zeros(tile.acc_registers), wgmma.wait_all(tile.acc_registers)
    release = pipeline.release_in_pair if tile.pair else pipeline.release
    start_stage = _make_start_stage(spec, tile, release)
    ctas = tile.ctas
    see_gathered_x = threads.acquire_proxy_fence if spec.gathers else threads.no_instruction

    @device
    def next_accumulators(
        work_range: WorkRange, ring: Ring, slot: Slot, source: Stage, lane: int
    ) -> tuple[Accumulators, Slot]:
        acc, k, previous = zeros(), work_range.k_begin, pipeline.hold(ring, slot, False)
        while True:
            x, offset = u32(source.x + slot.stage * x_bytes), slot.stage * weight_bytes
            stage = Stage(x, u32(source.panel + offset), source.strip)
            pipeline.wait_full(ring, slot)
            see_gathered_x()
            acc = start_stage(acc, stage, previous, lane)
            previous = pipeline.hold(ring, slot, lane < ctas)
            slot, k = pipeline.next_slot(ring, slot), u32(k + stage_k)
            if k >= work_range.k_end:
                break
        acc = wait_all(acc)
        release(previous)
        return acc, slot

    return next_accumulators


class StartStage(Protocol):
    """Starts a stage's wgmmas, and releases the previous stage. Its last commit group is left running."""

    def __call__(self, acc: Accumulators, stage: Stage, previous: Held, lane: int) -> Accumulators: ...


def _make_start_stage(spec: Gemm, tile: Sm90Tile, release: DeviceFunction) -> StartStage:
    steps, chunk_steps, box_chunks = tile.commit_steps, CHUNK_K // tile.step_k, tile.box_chunks
    box_units, chunk_units = (
        box_chunks * tile.x_chunk_bytes // wgmma.DESCRIPTOR_UNIT,
        chunk_steps * wgmma.STEP_UNITS,
    )
    chunk_bytes = spec.layout.chunk_bytes
    read_chunk = make_read_chunk(spec.layout, tile.strips)
    if isinstance(tile, Fp8Tile):
        decode = decode_fp8.make_decode_steps(spec.layout, tile.table_offset, tile.strips, steps)
    else:
        decode = make_decode_steps(spec.layout, spec.x_dtype, tile.strips, steps, None, spec.one_multiply)
    multiply = wgmma.multiply_and_commit(spec.x_dtype, tile.tokens, tile.strips, steps)

    @device
    def start_commit_group(
        i: int, acc: Accumulators, x: int, chunk: Chunk, previous: Held, first_chunk: bool
    ) -> Accumulators:
        acc = multiply(acc, decode(chunk, i * steps), x + i * steps * wgmma.STEP_UNITS)
        # This group runs while the next is decoded into the registers of the one that has just ended.
        wgmma.wait_all_but_one()
        if first_chunk and i == 0:
            release(previous)
        return acc

    start_commit_groups = static_fold(chunk_steps // steps, start_commit_group)

    @device
    def start_chunk(i: int, acc: Accumulators, stage: Stage, previous: Held, lane: int) -> Accumulators:
        x = stage.x // wgmma.DESCRIPTOR_UNIT + i // box_chunks * box_units + i % box_chunks * chunk_units
        chunk = read_chunk(stage.panel + i * chunk_bytes, stage.strip, lane)
        return start_commit_groups(acc, x, chunk, previous, i == 0)

    return static_fold(tile.chunks, start_chunk)


def _make_streaming_loop(spec: Gemm) -> SynchronousLoop:
    # Unlike sm120's, this loop needs no proxy fence. It branches around the stage for idle warps, and by
    # the end of that branch the products have received all their reads.
    return make_synchronous_loop(spec.tile, mma_sync.make_multiply_stage(spec))


@device
def _meet_partner() -> None:
    threads.warp_sync()
    threads.cluster_sync()
