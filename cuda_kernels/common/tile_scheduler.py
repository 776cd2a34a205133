"""Which tiles and which split of K a CTA works on. Every role in the CTA walks the same sequence."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from nvfp4.cuda_kernels.common.experts import Group, count_token_tiles, find_group
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.specs import Gemm, GemmArguments
from nvfp4.cuda_kernels.host.tiles import SPLIT_K_UNIT
from nvfp4.cuda_kernels.ptx import threads
from nvfp4.cuda_kernels.runtime.numba_glue import device, u32


class WorkRange(NamedTuple):
    """A CTA's work: the tiles first, first + stride, ... below end, each from k_begin to k_end."""

    first: int
    stride: int
    end: int
    k_begin: int
    k_end: int


class WorkTile(NamedTuple):
    """Where one tile lies in the result."""

    expert: int
    token: int  # its first token
    token_end: int
    token_tile: int
    panel: int  # its first panel
    panels: int  # how many it has, padding included
    alone: bool  # whether no other tile reads the same weights


class FindWorkTile(Protocol):
    """Returns the tile with this index. With experts, a whole warp must call it."""

    def __call__(self, args: GemmArguments, index: int) -> WorkTile: ...


@device
def until(work: WorkTile, token_end: int) -> WorkTile:
    """Returns the part of a tile that lies before a token."""
    end = min(work.token_end, token_end)
    return WorkTile(work.expert, work.token, end, work.token_tile, work.panel, work.panels, work.alone)


@device
def k_range(k: int, split: int, splits: int) -> tuple[int, int]:
    """Returns where one split of K begins and ends."""
    units = u32((k + SPLIT_K_UNIT - 1) // SPLIT_K_UNIT)
    begin = u32(u32(split * units) // splits * SPLIT_K_UNIT)
    end = u32(u32((split + 1) * units) // splits * SPLIT_K_UNIT)
    return begin, min(end, k)


@device
def padded_chunks(k: int) -> int:
    """Returns the number of chunks in a row of arranged x, which is padded so that no stage is partial."""
    return u32((k + SPLIT_K_UNIT - 1) // SPLIT_K_UNIT * (SPLIT_K_UNIT // CHUNK_K))


@device
def tile_position(index: int, token_tiles: int, row_tiles: int, raster_group: int) -> tuple[int, int]:
    """Returns (token tile, row tile). A raster group's x stays in L2 while all the weights stream past it."""
    top = u32(index // u32(raster_group * row_tiles) * raster_group)
    within = u32(index - top * row_tiles)
    height = min(raster_group, u32(token_tiles - top))
    row_tile = u32(within // height)
    return u32(top + within - row_tile * height), row_tile


@device
def even_share(total: int, index: int, shares: int) -> tuple[int, int]:
    """Returns the first item and the size of one share. The first shares take one more than the others."""
    each = u32(total // shares)
    larger = u32(total - each * shares)
    return u32(index * each + min(index, larger)), u32(each + 1 if index < larger else each)


def _make_tile_in_group(spec: Gemm) -> Callable[[GemmArguments, Group, int], WorkTile]:
    height, most, even, trims = spec.tile.tokens, spec.tile.panels, spec.tile.even_rows, spec.trims_tokens

    @device
    def tile_in_group(args: GemmArguments, group: Group, index: int) -> WorkTile:
        token_tile, row_tile = tile_position(index, group.tiles, args.row_tiles, args.raster_group)
        panel, panels = u32(row_tile * most), u32(most)
        if even:
            panel, panels = even_share(args.expert_slabs, row_tile, args.row_tiles)
        tokens = args.tile_tokens if trims else u32(height)
        token, token_tile = u32(group.begin + token_tile * tokens), u32(group.first_tile + token_tile)
        token_end = min(group.end, u32(token + tokens))
        return WorkTile(group.expert, token, token_end, token_tile, panel, panels, group.tiles == 1)

    return tile_in_group


def make_find_work_tile(spec: Gemm) -> FindWorkTile:
    """Builds the look-up of a tile. A dense GEMM is one group, and experts' tiles follow one another."""
    tokens = spec.tile.tokens
    tile_in_group = _make_tile_in_group(spec)

    @device
    def find_dense(args: GemmArguments, index: int) -> WorkTile:
        return tile_in_group(args, Group(u32(0), u32(0), args.m, u32(0), args.token_tiles), index)

    @device
    def find_grouped(args: GemmArguments, index: int) -> WorkTile:
        group = find_group(args, tokens, u32(index // args.row_tiles))
        return tile_in_group(args, group, u32(index - group.first_tile * args.row_tiles))

    return find_grouped if spec.grouped else find_dense


def make_find_work_range(spec: Gemm) -> Callable[[GemmArguments], WorkRange]:
    """Builds the look-up of a CTA's work, for whole warps. Both CTAs of a pair get the same."""
    tokens, ctas, grouped = spec.tile.tokens, spec.tile.ctas, spec.grouped
    may_split = spec.tile.max_split > 1

    @device
    def find_work_range(args: GemmArguments) -> WorkRange:
        token_tiles = args.token_tiles
        if grouped:
            threads.wait_for_previous_kernel()  # It may be the one that writes the offsets.
            token_tiles = count_token_tiles(args, tokens, token_tiles)
        begin, end = u32(0), args.k  # As constants, these take no registers.
        if may_split:
            begin, end = k_range(args.k, threads.split_rank(), threads.split_count())
        first, stride = u32(threads.cta_index() // ctas), u32(threads.cta_count() // ctas)
        return WorkRange(first, stride, u32(token_tiles * args.row_tiles), begin, end)

    return find_work_range
