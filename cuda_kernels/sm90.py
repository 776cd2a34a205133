"""The Hopper kernel: persistent, with one warp loading weights, one loading x, and warpgroups multiplying.

The operands are swapped, since `wgmma` takes only A from registers: weights are decoded straight into
A fragments, and tokens are its N. Gate and up rows share a fragment, so both use one copy of x.
"""

from typing import NamedTuple

from nvfp4.cuda_kernels import pipeline
from nvfp4.cuda_kernels.decode import Chunk, steps_decoder
from nvfp4.cuda_kernels.epilogue import Columns, Quad, column_finder, group_finisher
from nvfp4.cuda_kernels.pipeline import Held, Ring, Slot
from nvfp4.cuda_kernels.ptx import memory, threads, wgmma
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_fold, static_map, u32
from nvfp4.cuda_kernels.scheduler import Share, block_share, tile_position
from nvfp4.cuda_kernels.specs import HopperMatmul, MatmulArguments
from nvfp4.cuda_kernels.split_k import cluster_finisher
from nvfp4.cuda_kernels.tiles import LOADER_WARPS, Tile
from nvfp4.reference.panels import CHUNK_BYTES, CHUNK_CODE_BYTES, CHUNK_K

Sums = tuple[Quad, ...]

_STRIP_CODE_BYTES = CHUNK_CODE_BYTES // 2


class Stage(NamedTuple):
    """Shared addresses in one stage: x is [chunk][token][64 k] and the weights are [panel][chunk]."""

    x: int
    codes: int  # this thread's
    scales: int


def _loader(tile: Tile, nbytes: int, copy_stage: DeviceFunction) -> DeviceFunction:
    """`f(args, share, ring, buffers)`: one thread refills an operand's part of each free stage."""
    stage_k = tile.stage_k

    @device
    def load(args: MatmulArguments, share: Share, ring: Ring, buffers: int) -> None:
        slot, index = pipeline.first_slot(), share.first
        while index < share.end:
            token_tile, row_tile = tile_position(index, args.token_tiles, args.row_tiles, args.band)
            k = share.k_begin
            while k < share.k_end:
                barrier = pipeline.acquire(ring, slot, nbytes)
                copy_stage(args, u32(buffers + slot.stage * nbytes), token_tile, row_tile, k, barrier)
                slot, k = pipeline.next_slot(ring, slot), u32(k + stage_k)
            index = u32(index + share.stride)

    return load


def weight_loader(tile: Tile) -> DeviceFunction:
    panels = tile.panels

    @device
    def copy_weights(
        args: MatmulArguments, to: int, token_tile: int, row_tile: int, k: int, barrier: int
    ) -> None:
        # Weights that only one tile reads should not push x out of L2.
        policy = memory.evict_first_policy() if args.token_tiles == 1 else memory.evict_normal_policy()
        memory.copy_tile_3d(to, args.weight_map, 0, k // CHUNK_K, row_tile * panels, barrier, policy)

    return _loader(tile, tile.weight_bytes, copy_weights)


def token_loader(tile: Tile) -> DeviceFunction:
    tokens, chunk_bytes = tile.tokens, tile.x_chunk_bytes

    @device
    def copy_chunk(
        i: int, args: MatmulArguments, to: int, token_tile: int, row_tile: int, k: int, barrier: int
    ) -> None:
        memory.copy_tile_2d(to + i * chunk_bytes, args.x_map, k + i * CHUNK_K, token_tile * tokens, barrier)

    return _loader(tile, tile.x_bytes, static_map(tile.chunks, copy_chunk))


def chunk_reader(strips: int) -> DeviceFunction:
    """`f(stage, i)` reads a thread's part of the stage's chunk i."""
    load_scales = memory.load_shared_4 if strips == 2 else memory.load_shared_2

    @device
    def load_codes(strip: int, address: int) -> tuple[int, ...]:
        return memory.load_shared_4(address + strip * _STRIP_CODE_BYTES)

    load_strips = static_map(strips, load_codes)

    @device
    def read_chunk(stage: Stage, i: int) -> Chunk:
        return Chunk(load_strips(stage.codes + i * CHUNK_BYTES), load_scales(stage.scales + i * CHUNK_BYTES))

    return read_chunk


def stage_multiplier(tile: Tile, dtype: str) -> DeviceFunction:
    """`sums = f(sums, stage, previous)`, with its last group of wgmmas left running."""
    steps, chunk_units = tile.group_steps, tile.x_chunk_bytes // wgmma.DESCRIPTOR_UNIT
    read_chunk, decode = chunk_reader(tile.strips), steps_decoder(dtype, tile.strips, steps)
    multiply = wgmma.multiply_group(dtype, tile.tokens, tile.strips, steps)

    @device
    def multiply_group(i: int, sums: Sums, x: int, chunk: Chunk, previous: Held, first_chunk: bool) -> Sums:
        sums = multiply(sums, decode(chunk, i * steps), x + i * steps * wgmma.STEP_UNITS)
        # This group runs while the next is decoded into the registers of the one that has just ended.
        wgmma.wait_all_but_one()
        if first_chunk and i == 0:
            pipeline.release(previous)
        return sums

    multiply_groups = static_fold(CHUNK_K // 16 // steps, multiply_group)

    @device
    def multiply_chunk(i: int, sums: Sums, stage: Stage, previous: Held) -> Sums:
        x = stage.x // wgmma.DESCRIPTOR_UNIT + i * chunk_units
        return multiply_groups(sums, x, read_chunk(stage, i), previous, i == 0)

    return static_fold(tile.chunks, multiply_chunk)


def tile_multiplier(tile: Tile, dtype: str) -> DeviceFunction:
    """`sums, slot = f(share, ring, slot, stage 0, lane)`: the main loop."""
    stage_k, x_bytes, weight_bytes = tile.stage_k, tile.x_bytes, tile.weight_bytes
    zeros, wait_all = wgmma.zeros(tile.sums), wgmma.wait_all(tile.sums)
    multiply_stage = stage_multiplier(tile, dtype)

    @device
    def multiply_tile(share: Share, ring: Ring, slot: Slot, first: Stage, lane: int) -> tuple[Sums, Slot]:
        sums, k, previous = zeros(), share.k_begin, pipeline.hold(ring, slot, False)
        while True:
            x, offset = u32(first.x + slot.stage * x_bytes), slot.stage * weight_bytes
            stage = Stage(x, u32(first.codes + offset), u32(first.scales + offset))
            pipeline.wait_full(ring, slot)
            sums = multiply_stage(sums, stage, previous)
            previous = pipeline.hold(ring, slot, lane == 0)
            slot, k = pipeline.next_slot(ring, slot), u32(k + stage_k)
            if k >= share.k_end:
                break
        sums = wait_all(sums)
        pipeline.release(previous)
        return sums, slot

    return multiply_tile


def tile_finisher(spec: HopperMatmul) -> DeviceFunction:
    """`f(args, columns, sums, tokens left in x)`: the epilogue, with the cluster if it split K."""
    tile = spec.tile
    groups, finish_group = tile.tokens // 8, group_finisher(spec.epilogue, tile.strips)

    @device
    def quad(strip: int, group: int, sums: Sums) -> Quad:
        return sums[strip * groups + group]

    quads = static_map(tile.strips, quad)

    @device
    def finish_own(i: int, first_group: int, args: MatmulArguments, columns: Columns, sums: Sums) -> None:
        finish_group(args, columns, first_group + i, quads(first_group + i, sums))

    finish_two = static_map(2, finish_own)

    @device
    def finish_batch(i: int, args: MatmulArguments, columns: Columns, sums: Sums, tokens_left: int) -> None:
        # Without the branch ptxas starts all the activations at once, and spills or stores in one burst.
        if 16 * i < tokens_left:
            finish_two(2 * i, args, columns, sums)

    finish_alone = static_map(groups // 2, finish_batch)
    finish_together = cluster_finisher(tile, finish_group)

    @device
    def finish_tile(args: MatmulArguments, columns: Columns, sums: Sums, tokens_left: int) -> None:
        if threads.cluster_size() == 1:
            finish_alone(args, columns, sums, tokens_left)
        else:
            finish_together(args, columns, sums)

    return finish_tile


def multiplier(spec: HopperMatmul) -> DeviceFunction:
    tile = spec.tile
    tokens, panels, strips, panel_bytes = tile.tokens, tile.panels, tile.strips, tile.chunks * CHUNK_BYTES
    multiply_tile, finish_tile = tile_multiplier(tile, spec.x_dtype), tile_finisher(spec)
    find_columns = column_finder(spec.epilogue, strips)

    @device
    def multiply(args: MatmulArguments, share: Share, ring: Ring, x: int, weights: int, warp: int) -> None:
        lane = u32(threads.thread_index() & 31)
        panel, strip = u32(warp * strips // 2), u32(warp * strips % 2)
        chunk = weights + panel * panel_bytes
        codes = u32(chunk + strip * _STRIP_CODE_BYTES + 16 * lane)
        first = Stage(x, codes, u32(chunk + CHUNK_CODE_BYTES + 16 * (lane >> 2) + 8 * strip))
        slot, index = pipeline.first_slot(), share.first
        threads.wait_for_previous_kernel()
        while index < share.end:
            token_tile, row_tile = tile_position(index, args.token_tiles, args.row_tiles, args.band)
            sums, slot = multiply_tile(share, ring, slot, first, lane)
            columns = find_columns(args, token_tile * tokens, row_tile * panels + panel, strip, lane)
            finish_tile(args, columns, sums, u32(args.m - token_tile * tokens))
            index = u32(index + share.stride)

    return multiply


def build(spec: HopperMatmul, target: str) -> DeviceFunction:
    tile = spec.tile
    load_weights, load_tokens, multiply = weight_loader(tile), token_loader(tile), multiplier(spec)
    loader_registers, multiplier_registers = tile.register_split
    give_registers = threads.set_registers(loader_registers, "dec")
    take_registers = threads.set_registers(multiplier_registers, "inc")
    stages, x_ring_bytes, ring_bytes = tile.stages, tile.stages * tile.x_bytes, tile.ring_bytes
    multiplier_warps = tile.multiplier_threads // 32

    def kernel(args: MatmulArguments) -> None:
        x = memory.shared_base()
        weights = u32(x + x_ring_bytes)
        ring = pipeline.open_ring(x + ring_bytes, stages, LOADER_WARPS, multiplier_warps)
        share = block_share(args)
        warp = threads.warp_uniform(threads.thread_index() >> 5)
        if warp < multiplier_warps:
            take_registers()
            multiply(args, share, ring, x, weights, warp)
        else:
            give_registers()
            if warp == multiplier_warps and threads.elect_one():
                # `pack` has finished before any call, so weights need not wait for the previous kernel.
                load_weights(args, share, ring, weights)
            elif warp == multiplier_warps + 1 and threads.elect_one():
                memory.prefetch_tensor_map(args.x_map)
                threads.wait_for_previous_kernel()
                threads.start_next_kernel()  # not before the wait, or a whole chain could pile up
                load_tokens(args, share, ring, x)

    return kernel
