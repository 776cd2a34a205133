"""Which tiles and which part of K a block works on. Every role in the block walks the same sequence."""

from typing import NamedTuple

from nvfp4.cuda_kernels.common.experts import Group, count_token_tiles, find_group
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.specs import Gemm, GemmArguments, same_for_any_epilogue
from nvfp4.cuda_kernels.host.tiles import SPLIT_K_UNIT, Tile
from nvfp4.cuda_kernels.ptx import threads
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, u32


class WorkRange(NamedTuple):
    """Tiles first, first + stride, ... below end, each from k_begin to k_end."""

    first: int
    stride: int
    end: int
    k_begin: int
    k_end: int


class WorkTile(NamedTuple):
    """One tile of the result."""

    expert: int
    token: int  # its first
    token_end: int
    token_tile: int
    panel: int  # its first
    panels: int  # padding included
    alone: bool  # no other tile reads the same weights


@device
def k_range(k: int, rank: int, splits: int) -> tuple[int, int]:
    units = u32((k + SPLIT_K_UNIT - 1) // SPLIT_K_UNIT)
    begin = u32(u32(rank * units) // splits * SPLIT_K_UNIT)
    end = u32(u32((rank + 1) * units) // splits * SPLIT_K_UNIT)
    return begin, min(end, k)


@device
def padded_chunks(k: int) -> int:
    """In a row of arranged x, which is padded so that no stage is partial."""
    return u32((k + SPLIT_K_UNIT - 1) // SPLIT_K_UNIT * (SPLIT_K_UNIT // CHUNK_K))


@device
def tile_position(index: int, token_tiles: int, row_tiles: int, raster_group: int) -> tuple[int, int]:
    """(token tile, row tile). A raster_group of x stays in L2 while all the weights stream past it."""
    top = u32(index // u32(raster_group * row_tiles) * raster_group)
    within = u32(index - top * row_tiles)
    height = min(raster_group, u32(token_tiles - top))
    row_tile = u32(within // height)
    return u32(top + within - row_tile * height), row_tile


@device
def even_part(total: int, part: int, parts: int) -> tuple[int, int]:
    """Its first item and how many it has. The first parts take one more than the others."""
    each = u32(total // parts)
    larger = u32(total - each * parts)
    return u32(part * each + min(part, larger)), u32(each + 1 if part < larger else each)


def _job_maker(tile: Tile) -> DeviceFunction:
    """`f(args, group, the tile's index in that group)`."""
    tokens, most, even = tile.tokens, tile.panels, tile.even_rows

    @device
    def make_job(args: GemmArguments, group: Group, index: int) -> WorkTile:
        token_tile, row_tile = tile_position(index, group.tiles, args.row_tiles, args.raster_group)
        panel, panels = u32(row_tile * most), u32(most)
        if even:
            panel, panels = even_part(args.expert_slabs, row_tile, args.row_tiles)
        token, token_tile = u32(group.begin + token_tile * tokens), u32(group.first_tile + token_tile)
        token_end = min(group.end, u32(token + tokens))
        return WorkTile(group.expert, token, token_end, token_tile, panel, panels, group.tiles == 1)

    return make_job


@same_for_any_epilogue
def job_finder(spec: Gemm) -> DeviceFunction:
    """`f(args, index)` gives a WorkTile. With experts a whole warp must call it."""
    tokens, make_job = spec.tile.tokens, _job_maker(spec.tile)

    @device
    def dense_job(args: GemmArguments, index: int) -> WorkTile:
        return make_job(args, Group(u32(0), u32(0), args.m, u32(0), args.token_tiles), index)

    @device
    def grouped_job(args: GemmArguments, index: int) -> WorkTile:
        group = find_group(args, tokens, u32(index // args.row_tiles))
        return make_job(args, group, u32(index - group.first_tile * args.row_tiles))

    return grouped_job if spec.grouped else dense_job


@same_for_any_epilogue
def share_finder(spec: Gemm) -> DeviceFunction:
    """`f(args)`, for whole warps. A pair divides its tiles' rows, and a cluster along y their K."""
    tokens, blocks, grouped = spec.tile.tokens, spec.tile.ctas, spec.grouped
    splits = spec.tile.max_split > 1

    @device
    def find_share(args: GemmArguments) -> WorkRange:
        token_tiles = args.token_tiles
        if grouped:
            threads.wait_for_previous_kernel()  # which may have written the offsets
            token_tiles = count_token_tiles(args, tokens, token_tiles)
        begin, end = u32(0), args.k  # as constants they take no registers
        if splits:
            begin, end = k_range(args.k, threads.split_rank(), threads.split_count())
        first, stride = u32(threads.cta_index() // blocks), u32(threads.cta_count() // blocks)
        return WorkRange(first, stride, u32(token_tiles * args.row_tiles), begin, end)

    return find_share
