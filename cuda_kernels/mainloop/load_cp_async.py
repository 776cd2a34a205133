"""Filling a stage with `cp.async`, for cards with no TMA. Every thread of a team copies a share.

A stage ends up as TMA would leave it: weights as [panel][chunk], x as [chunk][token][64 k] swizzled, and
zeros for all that lies beyond the operands. A 128-row slab is taken apart into panels of `WARP_SLABS`.
"""

from typing import NamedTuple

from nvfp4.cuda_kernels.common.tile_scheduler import WorkTile
from nvfp4.cuda_kernels.common.weight_offsets import chunk_counter, offset_finders, scale_index
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_CODE_BYTES, CHUNK_K, PANEL_ROWS
from nvfp4.cuda_kernels.host.layouts.slabs import WeightLayout
from nvfp4.cuda_kernels.host.specs import Sm80Arguments
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.ptx import memory
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, i32, static_map, u32, u64

TOKEN_BYTES = 2 * CHUNK_K
_PIECE = 16  # bytes in one copy
_PIECE_K = _PIECE // 2


class PanelSource(NamedTuple):
    """One thread's view of the panel that it helps to copy."""

    slab: int  # the global address of the panel's slab at k = 0
    chunks: int  # along K
    panel: int  # within that slab
    k_end: int  # 0 if the panel does not exist
    thread: int  # among those that copy it


class TokenSource(NamedTuple):
    """One thread's first piece of x. Its others are at the same k in later tokens."""

    address: int  # at k = 0
    pitch: int
    tokens: int  # that exist from its own on
    k_end: int  # for the stage's k, so that this piece is inside x
    token: int  # in the tile
    piece: int  # along the stage's k


@device
def swizzled(token: int, piece: int) -> int:
    """The offset of a token's 16-byte piece in a chunk. Eight tokens' equal pieces get different banks."""
    return u32(token * TOKEN_BYTES + _PIECE * (piece ^ (token & 7)))


def weight_copier(tile: Tile, layout: WeightLayout) -> tuple[DeviceFunction, DeviceFunction]:
    """`source = find(arguments, job, thread, k_end)` and `copy(source, the stage's weights, k)`."""
    panels, chunks, slab_panels, slab_bytes = tile.panels, tile.chunks, layout.panels, layout.slab_bytes
    sharers, chunk_bytes, scale_bytes = (
        tile.consumer_threads // panels,
        layout.chunk_bytes,
        layout.scale_bytes,
    )
    code_rounds, scale_pieces = CHUNK_CODE_BYTES // _PIECE // sharers, PANEL_ROWS * scale_bytes // _PIECE
    count_chunks, (find_codes, find_scales) = chunk_counter(layout), offset_finders(layout)

    @device
    def find(arguments: Sm80Arguments, job: WorkTile, thread: int, k_end: int) -> PanelSource:
        panel, row_chunks = u32(job.panel + thread // sharers), count_chunks(arguments.gemm.k)
        slab = u64(job.expert * arguments.gemm.expert_slabs + panel // slab_panels)
        return PanelSource(
            arguments.weights + slab * u64(row_chunks) * u64(slab_bytes),
            row_chunks,
            u32(panel % slab_panels),
            k_end if panel < arguments.panels else u32(0),
            u32(thread % sharers),
        )

    @device
    def copy_codes(i: int, source: PanelSource, to: int, first: int, k_left: int) -> None:
        chunk, within = i // code_rounds, u32(_PIECE * (source.thread + i % code_rounds * sharers))
        slab = source.slab + u64(first) * u64(slab_bytes)
        origin = slab + u64(u32(source.panel * CHUNK_CODE_BYTES + within)) + u64(chunk * slab_bytes)
        memory.copy_16(to + chunk * chunk_bytes + within, origin, chunk * CHUNK_K < k_left)

    @device
    def gather_codes(i: int, source: PanelSource, to: int, first: int, k_left: int) -> None:
        chunk, piece = i // code_rounds, u32(source.thread + i % code_rounds * sharers)
        row = u32(source.panel * PANEL_ROWS + 8 * (piece >> 4) + (piece & 7))
        origin = source.slab + find_codes(u32(first + chunk), row, (piece >> 3) & 1)
        memory.copy_16(to + chunk * chunk_bytes + _PIECE * piece, origin, chunk * CHUNK_K < k_left)

    @device
    def copy_scales(source: PanelSource, to: int, first: int, k_left: int) -> None:
        chunk, piece = divmod(source.thread, u32(scale_pieces))
        offset = u32(chunk * chunk_bytes + CHUNK_CODE_BYTES + _PIECE * piece)
        if chunk < chunks:
            origin = source.slab + u64(first) * u64(slab_bytes) + u64(offset)
            memory.copy_16(to + offset, origin, i32(chunk * CHUNK_K) < k_left)

    @device
    def gather_scales(i: int, source: PanelSource, to: int, first: int, k_left: int) -> None:
        chunk, row = u32((source.thread + i * sharers) // PANEL_ROWS), u32(source.thread % PANEL_ROWS)
        origin = source.slab + find_scales(
            source.chunks, u32(first + chunk), u32(source.panel * PANEL_ROWS + row)
        )
        place = to + chunk * chunk_bytes + CHUNK_CODE_BYTES + scale_bytes * scale_index(row, PANEL_ROWS)
        memory.copy_4(place, origin, i32(chunk * CHUNK_K) < k_left)

    all_codes = static_map(chunks * code_rounds, gather_codes if layout.long_rows else copy_codes)
    all_scales = static_map(chunks * PANEL_ROWS // sharers if scale_bytes else 0, gather_scales)
    all_scales = copy_scales if slab_panels == 1 and scale_bytes else all_scales

    @device
    def copy(source: PanelSource, to: int, k: int) -> None:
        first, k_left = u32(k // CHUNK_K), i32(source.k_end - k)
        all_codes(source, to, first, k_left)
        all_scales(source, to, first, k_left)

    return find, copy


def token_copier(tile: Tile) -> tuple[DeviceFunction, DeviceFunction]:
    """`source = find(arguments, job, thread, k_end)` and `copy(source, the stage's x, k)`."""
    row_pieces, chunk_bytes = tile.stage_k // _PIECE_K, tile.x_chunk_bytes
    round_tokens = tile.consumer_threads // row_pieces

    @device
    def find(arguments: Sm80Arguments, job: WorkTile, thread: int, k_end: int) -> TokenSource:
        token, piece, pitch = u32(thread // row_pieces), u32(thread % row_pieces), arguments.x_pitch
        address = arguments.x + u64(job.token + token) * pitch + u64(_PIECE * piece)
        tokens = i32(job.token_end - job.token - token)
        return TokenSource(address, pitch, tokens, i32(k_end - _PIECE_K * piece), token, piece)

    @device
    def copy_round(i: int, source: TokenSource, to: int, k: int) -> None:
        place = (
            to
            + (source.piece >> 3) * chunk_bytes
            + swizzled(source.token + i * round_tokens, source.piece & 7)
        )
        origin = source.address + u64(i * round_tokens) * source.pitch + u64(2) * u64(k)
        inside = (i * round_tokens < source.tokens) & (i32(k) < source.k_end)
        memory.copy_16(place, origin, inside)

    return find, static_map(tile.tokens // round_tokens, copy_round)
