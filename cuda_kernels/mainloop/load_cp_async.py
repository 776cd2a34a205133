"""Fills a stage with `cp.async`, for cards with no TMA. Every thread of a team copies a share.

A stage ends up as TMA would leave it: weights as [panel][chunk], x as [chunk][token][64 k] swizzled, and
zeros for all that lies beyond the operands. A 128-row slab is taken apart into panels of `WARP_SLABS`.
"""

from typing import NamedTuple

from nvfp4.cuda_kernels.common.tile_scheduler import WorkTile
from nvfp4.cuda_kernels.common.weight_offsets import make_count_chunks, make_find_offsets, scale_index
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_CODE_BYTES, CHUNK_K, PANEL_ROWS
from nvfp4.cuda_kernels.host.layouts.slabs import WeightLayout
from nvfp4.cuda_kernels.host.specs import GemmArguments, Sm80Arguments
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.ptx import memory
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, i32, static_map, u32, u64

TOKEN_BYTES = 2 * CHUNK_K
PIECE = 16  # bytes in one copy
PIECE_K = PIECE // 2


class PanelSource(NamedTuple):
    """One thread's view of the panel that it helps to copy."""

    slab: int  # the global address of the panel's slab at k = 0
    chunks: int  # how many chunks lie along K
    panel: int  # the panel's index in that slab
    k_end: int  # 0 if the panel does not exist
    thread: int  # this thread's index among those that copy it


class TokenSource(NamedTuple):
    """One thread's first piece of x. Its others are at the same k in later tokens."""

    address: int  # the global address at k = 0
    pitch: int
    rows: tuple[int, ...]  # how many tokens after that address each of its pieces lies
    tokens: int  # how many tokens exist from this one on
    k_end: int  # This piece is inside x while the stage's k is below this.
    token: int  # the token's index in the tile
    piece: int  # the piece's index along the stage's k


@device
def swizzled(token: int, piece: int) -> int:
    """Returns the offset of a token's 16-byte piece in a chunk. Equal pieces of 8 tokens share no bank."""
    return u32(token * TOKEN_BYTES + PIECE * (piece ^ (token & 7)))


def make_copy_weights(tile: Tile, layout: WeightLayout) -> tuple[DeviceFunction, DeviceFunction]:
    """Builds `find`, which a thread calls once for its source, and `copy`, which it calls for each stage."""
    panels, chunks, slab_panels, slab_bytes = tile.panels, tile.chunks, layout.panels, layout.slab_bytes
    chunk_bytes, scale_bytes = layout.chunk_bytes, layout.scale_bytes
    sharers = tile.consumer_threads // panels  # This many threads copy each panel.
    code_rounds, scale_pieces = CHUNK_CODE_BYTES // PIECE // sharers, PANEL_ROWS * scale_bytes // PIECE
    count_chunks = make_count_chunks(layout)
    find_codes, find_scales = make_find_offsets(layout)

    @device
    def find(arguments: Sm80Arguments, work: WorkTile, thread: int, k_end: int) -> PanelSource:
        panel, row_chunks = u32(work.panel + thread // sharers), count_chunks(arguments.gemm.k)
        slab = u64(work.expert * arguments.gemm.expert_slabs + panel // slab_panels)
        return PanelSource(
            arguments.weights + slab * u64(row_chunks) * u64(slab_bytes),
            row_chunks,
            u32(panel % slab_panels),
            k_end if panel < arguments.panels else u32(0),
            u32(thread % sharers),
        )

    @device
    def copy_codes(i: int, source: PanelSource, to: int, first: int, k_left: int) -> None:
        chunk, within = i // code_rounds, u32(PIECE * (source.thread + i % code_rounds * sharers))
        slab = source.slab + u64(first) * u64(slab_bytes)
        origin = slab + u64(u32(source.panel * CHUNK_CODE_BYTES + within)) + u64(chunk * slab_bytes)
        memory.copy_16(to + chunk * chunk_bytes + within, origin, chunk * CHUNK_K < k_left)

    @device
    def gather_codes(i: int, source: PanelSource, to: int, first: int, k_left: int) -> None:
        chunk, piece = i // code_rounds, u32(source.thread + i % code_rounds * sharers)
        row = u32(source.panel * PANEL_ROWS + 8 * (piece >> 4) + (piece & 7))
        origin = source.slab + find_codes(u32(first + chunk), row, (piece >> 3) & 1)
        memory.copy_16(to + chunk * chunk_bytes + PIECE * piece, origin, chunk * CHUNK_K < k_left)

    @device
    def copy_scales(source: PanelSource, to: int, first: int, k_left: int) -> None:
        chunk, piece = divmod(source.thread, u32(scale_pieces))
        offset = u32(chunk * chunk_bytes + CHUNK_CODE_BYTES + PIECE * piece)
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


@device
def source_of(args: GemmArguments, work: WorkTile, token: int) -> int:
    """Returns the token of x that a tile's token stands for. Past the tile's end, that is its last one."""
    row = min(u32(work.token + token), u32(work.token_end - 1))
    return memory.load_word(args.sources + u64(4) * u64(row)) if args.sources != 0 else row


def make_copy_x(tile: Tile, gathers: bool) -> tuple[DeviceFunction, DeviceFunction]:
    """Builds `find`, and a `copy(source, to, k)` for each stage, as `make_copy_weights` does."""
    row_pieces, chunk_bytes = tile.stage_k // PIECE_K, tile.x_chunk_bytes
    round_tokens = tile.consumer_threads // row_pieces
    rounds = tile.tokens // round_tokens

    @device
    def find_row(i: int, args: GemmArguments, work: WorkTile, token: int) -> int:
        return source_of(args, work, token + i * round_tokens) if gathers else u32(i * round_tokens)

    find_rows = static_map(rounds, find_row)

    @device
    def find(arguments: Sm80Arguments, work: WorkTile, thread: int, k_end: int) -> TokenSource:
        token, piece, pitch = u32(thread // row_pieces), u32(thread % row_pieces), arguments.x_pitch
        address = arguments.x + u64(0 if gathers else work.token + token) * pitch + u64(PIECE * piece)
        rows, tokens = find_rows(arguments.gemm, work, token), i32(work.token_end - work.token - token)
        return TokenSource(address, pitch, rows, tokens, i32(k_end - PIECE_K * piece), token, piece)

    @device
    def copy_round(i: int, source: TokenSource, to: int, k: int) -> None:
        place = (
            to
            + (source.piece >> 3) * chunk_bytes
            + swizzled(source.token + i * round_tokens, source.piece & 7)
        )
        origin = source.address + u64(source.rows[i]) * source.pitch + u64(2) * u64(k)
        inside = (i * round_tokens < source.tokens) & (i32(k) < source.k_end)
        memory.copy_16(place, origin, inside)

    return find, static_map(rounds, copy_round)
