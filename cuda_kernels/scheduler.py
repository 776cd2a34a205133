"""Which tiles and which part of K a block works on. Every role in the block walks the same sequence."""

from typing import NamedTuple

from nvfp4.cuda_kernels.ptx.threads import block_count, block_index, cluster_rank, cluster_size
from nvfp4.cuda_kernels.runtime.numba_glue import device, u32
from nvfp4.cuda_kernels.specs import MatmulArguments
from nvfp4.cuda_kernels.tiles import SPLIT_K_UNIT
from nvfp4.reference.panels import CHUNK_K


class Share(NamedTuple):
    """Tiles first, first + stride, ... below end, each from k_begin to k_end."""

    first: int
    stride: int
    end: int
    k_begin: int
    k_end: int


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
def block_share(args: MatmulArguments, blocks: int) -> Share:
    """`blocks` neighbours take the same tiles and divide their rows. So does a cluster, and divides K."""
    begin, end = k_range(args.k, cluster_rank(), cluster_size())
    tiles = u32(args.token_tiles * args.row_tiles)
    return Share(u32(block_index() // blocks), u32(block_count() // blocks), tiles, begin, end)


@device
def tile_position(index: int, token_tiles: int, row_tiles: int, band: int) -> tuple[int, int]:
    """(token tile, row tile). A band of x stays in L2 while all the weights stream past it."""
    top = u32(index // u32(band * row_tiles) * band)
    within = u32(index - top * row_tiles)
    height = min(band, u32(token_tiles - top))
    row_tile = u32(within // height)
    return u32(top + within - row_tile * height), row_tile
