"""Fills a stage with an expert's tokens, straight from unsorted x.

Hopper's TMA cannot gather, so threads copy with `cp.async`, and leave the stage as TMA would. They compete
with the decoders for turns to issue, so they keep their sources in registers, and a barrier does the waiting.
"""

from nvfp4.cuda_kernels.common.tile_scheduler import WorkRange, WorkTile, make_find_work_tile
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.specs import Gemm, Sm90Arguments
from nvfp4.cuda_kernels.host.tiles.sm90 import Sm90Tile
from nvfp4.cuda_kernels.mainloop import pipeline
from nvfp4.cuda_kernels.mainloop.load_cp_async import PIECE, PIECE_K, TOKEN_BYTES, source_of, swizzled
from nvfp4.cuda_kernels.mainloop.load_tma import Produce
from nvfp4.cuda_kernels.mainloop.pipeline import Ring
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.ptx.arithmetic import advance
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, i32, static_map, u32, u64
from nvfp4.reference.arrays import ceil_div

_PIECES = TOKEN_BYTES // PIECE  # This many threads copy one token.
_wait_for_all = memory.wait_for_copies(0)


def _make_copy_round(tile: Sm90Tile, round_tokens: int) -> DeviceFunction:
    """Builds the copies of one *round*, in which each thread takes a piece of one token in every chunk."""
    tokens, chunk_bytes = tile.tokens, tile.x_chunk_bytes

    @device
    def copy_chunk(i: int, to: int, origin: int, k_left: int) -> None:
        memory.copy_16(to + i * chunk_bytes, origin + u64(i * TOKEN_BYTES), i * CHUNK_K < k_left)

    copy_chunks = static_map(tile.chunks, copy_chunk)

    @device
    def copy_round(
        i: int, arguments: Sm90Arguments, sources: tuple[int, ...], to: int, k: int, thread: int
    ) -> None:
        token, piece = divmod(thread, u32(_PIECES))
        first, own = i * round_tokens, u32(k + PIECE_K * piece)
        origin = memory.piece_address(arguments.x + u64(2) * u64(own), sources[i])
        place = to + first // 8 * 8 * TOKEN_BYTES + swizzled(first % 8 + token, piece)
        if first + round_tokens <= tokens or first + token < tokens:
            copy_chunks(u32(place), origin, i32(arguments.gemm.k - own))

    return copy_round


def make_gather_x(spec: Gemm) -> Produce:
    """Builds the role of the warps after the weights' producer. Each thread arrives for each stage."""
    tile = spec.tile
    assert isinstance(tile, Sm90Tile)
    stage_k, x_bytes = tile.stage_k, tile.x_bytes
    first_thread, round_tokens = tile.threads - tile.gathering_threads, tile.gathering_threads // _PIECES

    @device
    def find_source(i: int, arguments: Sm90Arguments, work: WorkTile, token: int) -> int:
        """Returns a token's place in x, in pieces, since a multiply for each copy would slow the GEMM."""
        source = source_of(arguments.gemm, work, token + i * round_tokens)
        return u32(source * u32(arguments.x_pitch // PIECE))

    rounds = ceil_div(tile.tokens, round_tokens)
    find_work_tile, find_sources = make_find_work_tile(spec), static_map(rounds, find_source)
    copy_stage = static_map(rounds, _make_copy_round(tile, round_tokens))

    @device
    def gather_x(arguments: Sm90Arguments, work_range: WorkRange, ring: Ring, buffers: int) -> None:
        slot, index = pipeline.first_slot(), work_range.first
        thread = u32(threads.thread_index() - first_thread)
        while index < work_range.end:
            sources = find_sources(arguments, find_work_tile(arguments.gemm, index), thread // _PIECES)
            k = work_range.k_begin
            while k < work_range.k_end:
                pipeline.wait_empty(ring, slot)
                copy_stage(arguments, sources, u32(buffers + slot.stage * x_bytes), k, thread)
                memory.arrive_after_copies(pipeline.full_barrier(ring, slot))
                slot, k = pipeline.next_slot(ring, slot), advance(k, stage_k)
            index = u32(index + work_range.stride)
        memory.commit_copies()
        _wait_for_all()  # A thread must outlive its copies.

    return gather_x
