"""Fills a stage with an expert's tokens, straight from unsorted x.

Hopper's TMA cannot gather, so the lanes copy with `cp.async`, and leave the stage as TMA would. `wgmma` sees
such copies only after a fence, so a warp waits for its stage to land.
"""

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, WorkTile, make_find_work_tile
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.specs import Gemm, GemmArguments, Sm90Arguments, same_for_any_epilogue
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.mainloop import pipeline
from nvfp4.cuda_kernels.mainloop.load_cp_async import PIECE, PIECE_K, TOKEN_BYTES, source_of, swizzled
from nvfp4.cuda_kernels.mainloop.load_tma import Produce
from nvfp4.cuda_kernels.mainloop.pipeline import Ring
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, i32, static_map, u32, u64
from nvfp4.reference.arrays import ceil_div

_AT_ONCE = 32 * PIECE // TOKEN_BYTES  # A warp's copy covers one chunk of this many tokens.
_wait_for_all = memory.wait_for_copies(0)


@device
def _find_source(i: int, args: GemmArguments, work: WorkTile, lane: int) -> int:
    return source_of(args, work, 32 * i + lane)


def _make_copy_stage(tile: Tile) -> DeviceFunction:
    """Builds `f(arguments, sources, to, k, lane)`. A lane has the `sources` of every 32nd token."""
    chunk_bytes = tile.x_chunk_bytes

    @device
    def copy_chunk(i: int, to: int, origin: int, k_left: int) -> None:
        memory.copy_16(to + i * chunk_bytes, origin + u64(i * TOKEN_BYTES), i * CHUNK_K < k_left)

    copy_chunks = static_map(tile.chunks, copy_chunk)

    @device
    def copy_tokens(
        i: int, arguments: Sm90Arguments, sources: tuple[int, ...], to: int, k: int, lane: int
    ) -> None:
        first, own = i * _AT_ONCE, u32(k + PIECE_K * (lane & 7))
        source = threads.from_lane(sources[first // 32], first % 32 + (lane >> 3))
        origin = arguments.x + u64(2) * u64(own) + u64(source) * u64(u32(arguments.x_pitch))
        place = to + first // 8 * 8 * TOKEN_BYTES + swizzled(first % 8 + (lane >> 3), lane & 7)
        copy_chunks(u32(place), origin, i32(arguments.gemm.k - own))

    return static_map(tile.tokens // _AT_ONCE, copy_tokens)


@same_for_any_epilogue
def make_gather_x(spec: Gemm) -> Produce:
    """Builds the role of the warps after the weights' producer, which take turns at the stages."""
    tile = spec.tile
    stage_k, x_bytes, first_warp = tile.stage_k, tile.x_bytes, tile.consumer_threads // 32 + 1
    warps = tile.threads // 32 - first_warp
    assert warps <= tile.stages  # Otherwise a warp could mistake the ring's phase.
    find_work_tile, copy_stage = make_find_work_tile(spec), _make_copy_stage(tile)
    find_sources = static_map(ceil_div(tile.tokens, 32), _find_source)

    @device
    def gather_x(arguments: Sm90Arguments, work_range: WorkRange, ring: Ring, buffers: int) -> None:
        slot, index, lane = pipeline.first_slot(), work_range.first, u32(threads.thread_index() & 31)
        turn = threads.warp_uniform((threads.thread_index() >> 5) - first_warp)
        while index < work_range.end:
            sources = find_sources(arguments.gemm, find_work_tile(arguments.gemm, index), lane)
            k = work_range.k_begin
            while k < work_range.k_end:
                if turn == 0:
                    pipeline.wait_empty(ring, slot)
                    copy_stage(arguments, sources, u32(buffers + slot.stage * x_bytes), k, lane)
                    memory.commit_copies()
                    _wait_for_all()
                    threads.proxy_fence()
                    threads.warp_sync()  # One lane then arrives for the whole warp.
                    threads.mbarrier_arrive_if(pipeline.full_barrier(ring, slot), lane == 0)
                turn = u32(warps - 1 if turn == 0 else turn - 1)
                slot, k = pipeline.next_slot(ring, slot), advance(k, stage_k)
            index = u32(index + work_range.stride)

    return gather_x
