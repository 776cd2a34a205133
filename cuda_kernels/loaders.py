"""The loading roles of the warp-specialised kernels: one thread refills its operand in every free stage."""

from typing import Any

from nvfp4.cuda_kernels import pipeline
from nvfp4.cuda_kernels.pipeline import Ring
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32, u64
from nvfp4.cuda_kernels.scheduler import Share, padded_chunks, tile_position
from nvfp4.cuda_kernels.specs import BlockScaledArguments, Sm90Arguments
from nvfp4.cuda_kernels.tiles.base import BlockScaledTile, Tile
from nvfp4.reference.panels import CHUNK_K
from nvfp4.reference.slabs import Layout


def _loader(tile: Tile, nbytes: int, copy_stage: DeviceFunction) -> DeviceFunction:
    """`f(arguments, share, ring, buffers)`."""
    stage_k = tile.stage_k

    @device
    def load(arguments: Any, share: Share, ring: Ring, buffers: int) -> None:
        args, slot, index = arguments.matmul, pipeline.first_slot(), share.first
        while index < share.end:
            token_tile, row_tile = tile_position(index, args.token_tiles, args.row_tiles, args.band)
            k = share.k_begin
            while k < share.k_end:
                barrier = pipeline.acquire(ring, slot, nbytes)
                copy_stage(arguments, u32(buffers + slot.stage * nbytes), token_tile, row_tile, k, barrier)
                slot, k = pipeline.next_slot(ring, slot), u32(k + stage_k)
            index = u32(index + share.stride)

    return load


def weight_loader(tile: Tile, layout: Layout) -> DeviceFunction:
    """`pack` has finished before any call, so this role need not wait for the previous kernel."""
    blocks, slab_panels = tile.blocks, layout.panels
    block_slabs = tile.rows // blocks // layout.rows

    @device
    def copy_weights(arguments: Any, to: int, token_tile: int, row_tile: int, k: int, barrier: int) -> None:
        # Weights that only one tile reads should not push x out of L2.
        once = arguments.matmul.token_tiles == 1
        policy = memory.evict_first_policy() if once else memory.evict_normal_policy()
        slab = (row_tile * blocks + threads.block_index() % blocks) * block_slabs
        memory.copy_tile_3d(to, arguments.weight_map, 0, k // CHUNK_K * slab_panels, slab, barrier, policy)

    return _loader(tile, tile.weight_bytes, copy_weights)


def float_token_loader(tile: Tile) -> DeviceFunction:
    """A stage is [chunk][token][64 k], swizzled."""
    tokens, chunk_bytes = tile.tokens, tile.x_chunk_bytes

    @device
    def copy_chunk(
        i: int, arguments: Sm90Arguments, to: int, token_tile: int, row_tile: int, k: int, barrier: int
    ) -> None:
        memory.copy_tile_2d(
            to + i * chunk_bytes, arguments.x_map, k + i * CHUNK_K, token_tile * tokens, barrier
        )

    return _loader(tile, tile.x_bytes, static_map(tile.chunks, copy_chunk))


def slab_token_loader(tile: BlockScaledTile) -> DeviceFunction:
    """x has been arranged as the stage wants it, so its codes and its scales take one plain copy each."""
    blocks, chunks, code_bytes, scale_bytes = tile.blocks, tile.chunks, tile.x_code_bytes, tile.x_scale_bytes

    @device
    def copy_slabs(
        arguments: BlockScaledArguments, to: int, token_tile: int, row_tile: int, k: int, barrier: int
    ) -> None:
        row_chunks, chunk = u64(padded_chunks(arguments.matmul.k)), u64(k // CHUNK_K)
        mine = u64(token_tile * blocks + threads.block_index() % blocks)
        codes = arguments.x_codes + (mine * row_chunks + chunk) * u64(code_bytes)
        scales = arguments.x_scales + (u64(token_tile) * row_chunks + chunk) * u64(scale_bytes)
        memory.copy_bytes(to, codes, chunks * code_bytes, barrier)
        memory.copy_bytes(to + chunks * code_bytes, scales, chunks * scale_bytes, barrier)

    return _loader(tile, tile.x_bytes, copy_slabs)
