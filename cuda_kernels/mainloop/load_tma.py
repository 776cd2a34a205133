"""The loading roles of the warp-specialised kernels: one thread refills its operand in every free stage."""

from typing import Any

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, WorkTile, job_finder, padded_chunks
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.layouts.slabs import ROW_SCALE_BYTES
from nvfp4.cuda_kernels.host.specs import BlockScaledArguments, Gemm, Sm90Arguments, same_for_any_epilogue
from nvfp4.cuda_kernels.host.tiles.base import BlockScaledTile
from nvfp4.cuda_kernels.mainloop import pipeline
from nvfp4.cuda_kernels.mainloop.pipeline import Ring
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32, u64


@device
def _every_lane() -> int:
    return u32(1)


def loading_lanes(spec: Gemm) -> DeviceFunction:
    """`f()` says which lanes of a loader's warp take part: one, or all if they must find experts."""
    return _every_lane if spec.grouped else threads.elect_one


def _loader(
    spec: Gemm, pitch: int, nbytes: int, copy_stage: DeviceFunction, per_panel: bool = False
) -> DeviceFunction:
    """`f(arguments, share, ring, buffers)`. Stages are `pitch` apart, and `nbytes` are read for each."""
    stage_k, find_job = spec.tile.stage_k, job_finder(spec)
    copies = threads.elect_one if spec.grouped else _every_lane

    @device
    def load(arguments: Any, share: WorkRange, ring: Ring, buffers: int) -> None:
        slot, index = pipeline.first_slot(), share.first
        while index < share.end:
            job, k = find_job(arguments.gemm, index), share.k_begin
            while k < share.k_end:
                pipeline.wait_empty(ring, slot)
                if copies():
                    barrier = pipeline.expect(ring, slot, nbytes * job.panels if per_panel else nbytes)
                    copy_stage(arguments, u32(buffers + slot.stage * pitch), job, k, barrier)
                slot, k = pipeline.next_slot(ring, slot), u32(k + stage_k)
            index = u32(index + share.stride)

    return load


@same_for_any_epilogue
def weight_loader(spec: Gemm) -> DeviceFunction:
    """`pack` has finished before any call, so this role need not wait for the previous kernel."""
    tile, layout = spec.tile, spec.layout
    blocks, slab_panels, slab_rows = tile.ctas, layout.panels, layout.rows
    block_slabs, long_rows = tile.rows // blocks // slab_rows, layout.long_rows
    scales_apart = long_rows and layout.scale_bytes > 0
    scales = tile.weight_bytes - tile.chunks * slab_rows * ROW_SCALE_BYTES

    @device
    def copy_weights(arguments: Any, to: int, job: WorkTile, k: int, barrier: int) -> None:
        # Weights that only one tile reads should not push x out of L2.
        policy = memory.evict_first_policy() if job.alone else memory.evict_normal_policy()
        slab = (
            job.expert * arguments.gemm.expert_slabs
            + job.panel // slab_panels
            + threads.cta_index() % blocks * block_slabs
        )
        along_k = k // (2 * CHUNK_K) * slab_rows if long_rows else k // CHUNK_K * slab_panels
        memory.copy_tile_3d(to, arguments.weight_map, 0, along_k, slab, barrier, policy)
        if scales_apart:
            memory.copy_tile_3d(to + scales, arguments.scale_map, 0, k // CHUNK_K, slab, barrier, policy)

    return _loader(spec, tile.weight_bytes, tile.panels // blocks * spec.panel_bytes, copy_weights)


@same_for_any_epilogue
def even_weight_loader(spec: Gemm) -> DeviceFunction:
    """For tiles that divide the panels evenly. One copy for each panel would be too slow to issue."""

    @device
    def copy_weights(arguments: Sm90Arguments, to: int, job: WorkTile, k: int, barrier: int) -> None:
        wider = job.panels * arguments.gemm.row_tiles > arguments.gemm.expert_slabs
        tensor_map = arguments.wider_map if wider else arguments.weight_map
        memory.copy_tile_3d(to, tensor_map, 0, k // CHUNK_K, job.panel, barrier, memory.evict_first_policy())

    return _loader(spec, spec.tile.weight_bytes, spec.panel_bytes, copy_weights, per_panel=True)


@same_for_any_epilogue
def float_token_loader(spec: Gemm) -> DeviceFunction:
    """A stage is [chunk][token][64 k], swizzled. In a pair each block fetches half the tokens, for both."""
    tile, chunk_bytes, blocks = spec.tile, spec.tile.x_chunk_bytes, spec.tile.ctas
    own_tokens, own_bytes = tile.tokens // blocks, chunk_bytes // blocks
    copy = memory.copy_tile_2d_to_pair if blocks == 2 else memory.copy_tile_2d

    @device
    def copy_chunk(i: int, arguments: Sm90Arguments, to: int, job: WorkTile, k: int, barrier: int) -> None:
        rank = threads.cta_index() % blocks
        place, token = to + i * chunk_bytes + rank * own_bytes, job.token + rank * own_tokens
        copy(place, arguments.x_map, k + i * CHUNK_K, token, barrier)

    return _loader(spec, tile.x_bytes, tile.x_bytes, static_map(tile.chunks, copy_chunk))


@same_for_any_epilogue
def slab_token_loader(spec: Gemm, tile: BlockScaledTile) -> DeviceFunction:
    """x has been arranged as the stage wants it, so its codes and its scales take one plain copy each."""
    blocks, chunks, code_bytes, scale_bytes = tile.ctas, tile.chunks, tile.x_code_bytes, tile.x_scale_bytes
    scaled = spec.layout.scale_bytes > 0

    @device
    def copy_slabs(arguments: BlockScaledArguments, to: int, job: WorkTile, k: int, barrier: int) -> None:
        row_chunks, chunk = u64(padded_chunks(arguments.gemm.k)), u64(k // CHUNK_K)
        mine = u64(job.token_tile * blocks + threads.cta_index() % blocks)
        codes = arguments.x_codes + (mine * row_chunks + chunk) * u64(code_bytes)
        scales = arguments.x_scales + (u64(job.token_tile) * row_chunks + chunk) * u64(scale_bytes)
        memory.copy_bytes(to, codes, chunks * code_bytes, barrier)
        if scaled:
            memory.copy_bytes(to + chunks * code_bytes, scales, chunks * scale_bytes, barrier)

    return _loader(spec, tile.x_bytes, chunks * (code_bytes + scaled * scale_bytes), copy_slabs)
