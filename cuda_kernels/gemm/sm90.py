"""The Hopper kernel: persistent, with one warp loading weights, one loading x, and warpgroups multiplying.

The operands are swapped, since `wgmma` takes only A from registers: weights are decoded straight into
A fragments, and tokens are its N. Gate and up rows share a fragment, so both use one copy of x.
For the fewest tokens each warp uses `mma.sync` instead, so that a block can take any number of panels.
"""

from functools import cache

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, share_finder
from nvfp4.cuda_kernels.gemm.consumer import Place, Stage, synchronous_loop, tile_walker
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.layouts.slabs import WeightLayout
from nvfp4.cuda_kernels.host.specs import Gemm, Sm90Arguments, same_for_any_epilogue
from nvfp4.cuda_kernels.host.tiles.sm90 import Sm90Tile, StreamingTile
from nvfp4.cuda_kernels.mainloop import mma_sync, pipeline
from nvfp4.cuda_kernels.mainloop.decode import Chunk, chunk_reader, steps_decoder
from nvfp4.cuda_kernels.mainloop.load_tma import (
    even_weight_loader,
    float_token_loader,
    loading_lanes,
    weight_loader,
)
from nvfp4.cuda_kernels.mainloop.pipeline import Held, Ring, Slot
from nvfp4.cuda_kernels.ptx import memory, mma, threads, wgmma
from nvfp4.cuda_kernels.ptx.mma import Accumulators
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_fold, u32


def _releaser(tile: Sm90Tile) -> DeviceFunction:
    return pipeline.release_in_pair if tile.pair else pipeline.release


def stage_multiplier(tile: Sm90Tile, layout: WeightLayout, dtype: str) -> DeviceFunction:
    """`sums = f(sums, stage, previous, lane)`, with its last group of wgmmas left running."""
    steps, chunk_units = tile.commit_steps, tile.x_chunk_bytes // wgmma.DESCRIPTOR_UNIT
    read_chunk, chunk_bytes = chunk_reader(layout, tile.strips), layout.chunk_bytes
    decode = steps_decoder(layout, dtype, tile.strips, steps)
    multiply = wgmma.multiply_group(dtype, tile.tokens, tile.strips, steps)
    release = _releaser(tile)

    @device
    def multiply_group(
        i: int, sums: Accumulators, x: int, chunk: Chunk, previous: Held, first_chunk: bool
    ) -> Accumulators:
        sums = multiply(sums, decode(chunk, i * steps), x + i * steps * wgmma.STEP_UNITS)
        # This group runs while the next is decoded into the registers of the one that has just ended.
        wgmma.wait_all_but_one()
        if first_chunk and i == 0:
            release(previous)
        return sums

    multiply_groups = static_fold(CHUNK_K // 16 // steps, multiply_group)

    @device
    def multiply_chunk(i: int, sums: Accumulators, stage: Stage, previous: Held, lane: int) -> Accumulators:
        x = stage.x // wgmma.DESCRIPTOR_UNIT + i * chunk_units
        chunk = read_chunk(stage.panel + i * chunk_bytes, stage.strip, lane)
        return multiply_groups(sums, x, chunk, previous, i == 0)

    return static_fold(tile.chunks, multiply_chunk)


@cache
def tile_multiplier(tile: Sm90Tile, layout: WeightLayout, dtype: str) -> DeviceFunction:
    """`sums, slot = f(share, ring, slot, stage 0, lane)`: the main loop."""
    stage_k, x_bytes, weight_bytes = tile.stage_k, tile.x_bytes, tile.weight_bytes
    zeros, wait_all = mma.zeros(tile.acc_registers), wgmma.wait_all(tile.acc_registers)
    multiply_stage = stage_multiplier(tile, layout, dtype)
    release, blocks = _releaser(tile), tile.ctas

    @device
    def multiply_tile(
        share: WorkRange, ring: Ring, slot: Slot, first: Stage, lane: int
    ) -> tuple[Accumulators, Slot]:
        sums, k, previous = zeros(), share.k_begin, pipeline.hold(ring, slot, False)
        while True:
            x, offset = u32(first.x + slot.stage * x_bytes), slot.stage * weight_bytes
            stage = Stage(x, u32(first.panel + offset), first.strip)
            pipeline.wait_full(ring, slot)
            sums = multiply_stage(sums, stage, previous, lane)
            previous = pipeline.hold(ring, slot, lane < blocks)
            slot, k = pipeline.next_slot(ring, slot), u32(k + stage_k)
            if k >= share.k_end:
                break
        sums = wait_all(sums)
        release(previous)
        return sums, slot

    return multiply_tile


@same_for_any_epilogue
def streaming_multiplier(spec: Gemm) -> DeviceFunction:
    """The main loop of a StreamingTile."""
    multiply = mma_sync.stage_multiplier(spec)

    @device
    def multiply_stage(sums: Accumulators, stage: Stage, lane: int) -> Accumulators:
        """It needs no fence: the loop branches around it, and by then the products have every read."""
        return multiply(sums, stage.x, stage.panel, stage.strip, lane)

    return synchronous_loop(spec.tile, multiply_stage)


@device
def _meet_partner() -> None:
    threads.warp_sync()
    threads.cluster_sync()


def build(spec: Gemm, target: str) -> DeviceFunction:
    tile = spec.tile
    assert isinstance(tile, Sm90Tile | StreamingTile)
    if isinstance(tile, Sm90Tile):
        load_weights, main_loop = weight_loader(spec), tile_multiplier(tile, spec.layout, spec.x_dtype)
    else:
        load_weights, main_loop = even_weight_loader(spec), streaming_multiplier(spec)
    load_tokens, multiply = float_token_loader(spec), tile_walker(spec, main_loop)
    find_share, loads = share_finder(spec), loading_lanes(spec)
    give_registers, take_registers = threads.register_exchange(*tile.register_split)
    stages, x_ring_bytes, ring_bytes = tile.stages, tile.stages * tile.x_bytes, tile.ring_bytes
    loaders, multipliers, blocks = tile.producer_warps, tile.consumer_threads // 32, tile.ctas
    strips, own_panels, panel_bytes = tile.strips, tile.panels // blocks, spec.panel_bytes
    meet_partner = _meet_partner if blocks == 2 else threads.no_instruction

    def kernel(arguments: Sm90Arguments) -> None:
        x = memory.shared_base()
        weights = u32(x + x_ring_bytes)
        ring = pipeline.open_ring(x + ring_bytes, stages, loaders, multipliers * blocks)
        threads.cta_sync()
        meet_partner()
        share = find_share(arguments.gemm)
        warp = threads.warp_uniform(threads.thread_index() >> 5)
        if warp < multipliers:
            take_registers()
            panel, strip = divmod(u32(warp * strips), u32(2))
            place = Place(u32(0), u32(threads.cta_index() % blocks * own_panels + panel), strip)
            multiply(arguments.gemm, share, ring, place, Stage(x, u32(weights + panel * panel_bytes), strip))
        else:
            give_registers()
            if warp == multipliers and loads():
                load_weights(arguments, share, ring, weights)
            elif warp == multipliers + 1 and loads():
                memory.prefetch_tensor_map(arguments.x_map)
                threads.follow_previous_kernel()
                load_tokens(arguments, share, ring, x)
        meet_partner()  # which may still be releasing stages here

    return kernel
