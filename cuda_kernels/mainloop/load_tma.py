"""The producers of the warp-specialised kernels. One thread of each refills every free stage."""

from typing import Any, Protocol

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, WorkTile, make_find_work_tile, padded_chunks
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.layouts.slabs import ROW_SCALE_BYTES
from nvfp4.cuda_kernels.host.specs import BlockScaledArguments, Gemm, Sm90Arguments
from nvfp4.cuda_kernels.host.tiles.base import BlockScaledTile
from nvfp4.cuda_kernels.mainloop import pipeline
from nvfp4.cuda_kernels.mainloop.pipeline import Ring
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32, u64


class Produce(Protocol):
    """A producer warp's whole role. `buffers` is the shared address of its operand in stage 0."""

    def __call__(self, arguments: Any, work_range: WorkRange, ring: Ring, buffers: int) -> None: ...


class CopyStage(Protocol):
    """Starts the copies of one operand's stage to the shared address `to`. They complete `barrier`."""

    def __call__(self, arguments: Any, to: int, work: WorkTile, k: int, barrier: int) -> None: ...


@device
def _every_lane() -> int:
    return u32(1)


def make_is_producer_lane(spec: Gemm) -> DeviceFunction:
    """Builds the test of which lanes of a producer warp take part: one, or all if they must find experts."""
    return _every_lane if spec.grouped else threads.elect_one


def _make_produce(spec: Gemm, pitch: int, nbytes: int, copy_stage: CopyStage, per: str = "stage") -> Produce:
    """Builds a producer whose stages are `pitch` apart. It reads `nbytes` `per` stage, panel or token."""
    per_panel, per_token = per == "panel", per == "token"
    stage_k = spec.tile.stage_k
    find_work_tile = make_find_work_tile(spec)
    copies = threads.elect_one if spec.grouped else _every_lane

    @device
    def produce(arguments: Any, work_range: WorkRange, ring: Ring, buffers: int) -> None:
        slot, index = pipeline.first_slot(), work_range.first
        while index < work_range.end:
            work, k = find_work_tile(arguments.gemm, index), work_range.k_begin
            count = work.panels if per_panel else arguments.gemm.tile_tokens if per_token else u32(1)
            while k < work_range.k_end:
                pipeline.wait_empty(ring, slot)
                if copies():
                    barrier = pipeline.expect(ring, slot, nbytes * count)
                    copy_stage(arguments, u32(buffers + slot.stage * pitch), work, k, barrier)
                slot, k = pipeline.next_slot(ring, slot), u32(k + stage_k)
            index = u32(index + work_range.stride)

    return produce


def make_load_weights(spec: Gemm) -> Produce:
    """Builds the weights' producer. `pack` has finished before any call, so it waits for no other kernel."""
    tile, layout = spec.tile, spec.layout
    slab_panels, slab_rows, long_rows = layout.panels, layout.rows, layout.long_rows
    ctas, cta_slabs = tile.ctas, tile.rows // tile.ctas // slab_rows
    scales_apart = long_rows and layout.scale_bytes > 0
    scales = tile.weight_bytes - tile.chunks * slab_rows * ROW_SCALE_BYTES

    @device
    def copy_stage(arguments: Any, to: int, work: WorkTile, k: int, barrier: int) -> None:
        # Weights that only one tile reads should not push x out of L2.
        policy = memory.evict_first_policy() if work.alone else memory.evict_normal_policy()
        slab = (
            work.expert * arguments.gemm.expert_slabs
            + work.panel // slab_panels
            + threads.cta_index() % ctas * cta_slabs
        )
        along_k = k // (2 * CHUNK_K) * slab_rows if long_rows else k // CHUNK_K * slab_panels
        memory.copy_tile_3d(to, arguments.weight_map, 0, along_k, slab, barrier, policy)
        if scales_apart:
            memory.copy_tile_3d(to + scales, arguments.scale_map, 0, k // CHUNK_K, slab, barrier, policy)

    return _make_produce(spec, tile.weight_bytes, tile.panels // ctas * spec.panel_bytes, copy_stage)


def make_load_weights_evenly(spec: Gemm) -> Produce:
    """Builds the weights' producer for tiles that divide the panels evenly.

    Such tiles come in two widths. One copy for each panel would be too slow to issue, so each has a map.
    """

    @device
    def copy_stage(arguments: Sm90Arguments, to: int, work: WorkTile, k: int, barrier: int) -> None:
        wider = work.panels * arguments.gemm.row_tiles > arguments.gemm.expert_slabs
        tensor_map = arguments.wider_map if wider else arguments.weight_map
        memory.copy_tile_3d(to, tensor_map, 0, k // CHUNK_K, work.panel, barrier, memory.evict_first_policy())

    return _make_produce(spec, spec.tile.weight_bytes, spec.panel_bytes, copy_stage, "panel")


def make_load_float_x(spec: Gemm) -> Produce:
    """Builds the producer of 16-bit or FP8 x. A stage is [box][token][128 bytes of k], swizzled.

    In a pair, each CTA fetches half the tokens. tcgen05 reads both halves, but `wgmma` needs them multicast.
    Rows that a trimmed tile leaves unwritten reach only the accumulators of tokens that are never stored.
    """
    tile = spec.tile
    ctas, box_k, box_bytes = tile.ctas, CHUNK_K * tile.box_chunks, tile.x_chunk_bytes * tile.box_chunks
    multicasts = ctas == 2 and not tile.in_tensor_memory
    own_tokens, own_bytes = tile.tokens // ctas, box_bytes // ctas * multicasts
    copy = memory.copy_tile_2d_to_pair if multicasts else memory.copy_tile_2d

    @device
    def copy_box(i: int, arguments: Any, to: int, work: WorkTile, k: int, barrier: int) -> None:
        rank = threads.cta_index() % ctas
        place, token = to + i * box_bytes + rank * own_bytes, work.token + rank * own_tokens
        copy(place, arguments.x_map, k + i * box_k, token, barrier)

    copy_stage = static_map(tile.chunks // tile.box_chunks, copy_box)
    if spec.trims_tokens:
        return _make_produce(spec, tile.x_bytes, tile.x_bytes // tile.tokens, copy_stage, "token")
    return _make_produce(spec, tile.x_bytes, tile.x_bytes, copy_stage)


def make_load_arranged_x(spec: Gemm, tile: BlockScaledTile) -> Produce:
    """Builds the producer of arranged x. It has a stage's layout, so codes and scales take a copy each."""
    ctas, chunks = tile.ctas, tile.chunks
    code_bytes, scale_bytes = tile.x_code_bytes, tile.x_scale_bytes
    scaled = spec.layout.scale_bytes > 0

    @device
    def copy_stage(arguments: BlockScaledArguments, to: int, work: WorkTile, k: int, barrier: int) -> None:
        row_chunks, chunk = u64(padded_chunks(arguments.gemm.k)), u64(k // CHUNK_K)
        mine = u64(work.token_tile * ctas + threads.cta_index() % ctas)
        codes = arguments.x_codes + (mine * row_chunks + chunk) * u64(code_bytes)
        scales = arguments.x_scales + (u64(work.token_tile) * row_chunks + chunk) * u64(scale_bytes)
        memory.copy_bytes(to, codes, chunks * code_bytes, barrier)
        if scaled:
            memory.copy_bytes(to + chunks * code_bytes, scales, chunks * scale_bytes, barrier)

    return _make_produce(spec, tile.x_bytes, chunks * (code_bytes + scaled * scale_bytes), copy_stage)
