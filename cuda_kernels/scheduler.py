"""Which tiles and which part of K a block works on. Every role in the block walks the same sequence."""

from typing import NamedTuple

from nvfp4.cuda_kernels.groups import count_token_tiles, find_group
from nvfp4.cuda_kernels.ptx import threads
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, u32
from nvfp4.cuda_kernels.specs import Matmul, MatmulArguments, same_for_any_epilogue
from nvfp4.cuda_kernels.tiles import SPLIT_K_UNIT
from nvfp4.reference.panels import CHUNK_K


class Share(NamedTuple):
    """Tiles first, first + stride, ... below end, each from k_begin to k_end."""

    first: int
    stride: int
    end: int
    k_begin: int
    k_end: int


class Job(NamedTuple):
    """One tile of the result."""

    expert: int
    token: int  # its first
    token_end: int  # of x, or of the expert's rows
    token_tile: int
    row_tile: int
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
def tile_position(index: int, token_tiles: int, row_tiles: int, band: int) -> tuple[int, int]:
    """(token tile, row tile). A band of x stays in L2 while all the weights stream past it."""
    top = u32(index // u32(band * row_tiles) * band)
    within = u32(index - top * row_tiles)
    height = min(band, u32(token_tiles - top))
    row_tile = u32(within // height)
    return u32(top + within - row_tile * height), row_tile


@same_for_any_epilogue
def job_finder(spec: Matmul) -> DeviceFunction:
    """`f(args, index)` gives a Job. With experts, which follow one another, a whole warp must call it."""
    tokens = spec.tile.tokens

    @device
    def dense_job(args: MatmulArguments, index: int) -> Job:
        token_tile, row_tile = tile_position(index, args.token_tiles, args.row_tiles, args.band)
        return Job(u32(0), u32(token_tile * tokens), args.m, token_tile, row_tile, args.token_tiles == 1)

    @device
    def grouped_job(args: MatmulArguments, index: int) -> Job:
        group = find_group(args, tokens, u32(index // args.row_tiles))
        within = u32(index - group.first_tile * args.row_tiles)
        token_tile, row_tile = tile_position(within, group.tiles, args.row_tiles, args.band)
        token = u32(group.begin + token_tile * tokens)
        return Job(
            group.expert, token, group.end, u32(group.first_tile + token_tile), row_tile, group.tiles == 1
        )

    return grouped_job if spec.grouped else dense_job


@same_for_any_epilogue
def share_finder(spec: Matmul) -> DeviceFunction:
    """`f(args)`, for whole warps. A pair divides its tiles' rows, and a cluster along y their K."""
    tokens, blocks, grouped = spec.tile.tokens, spec.tile.blocks, spec.grouped

    @device
    def find_share(args: MatmulArguments) -> Share:
        token_tiles = args.token_tiles
        if grouped:
            threads.wait_for_previous_kernel()  # which may have written the offsets
            token_tiles = count_token_tiles(args, tokens, token_tiles)
        begin, end = k_range(args.k, threads.cluster_rank(), threads.cluster_size())
        first, stride = u32(threads.block_index() // blocks), u32(threads.block_count() // blocks)
        return Share(first, stride, u32(token_tiles * args.row_tiles), begin, end)

    return find_share
