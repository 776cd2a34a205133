"""Chooses the smallest calls that take a tile through every state of its pipeline."""

from typing import NamedTuple

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.tiles import SPLIT_K_UNIT, Tile
from nvfp4.cuda_kernels.host.tiles.base import SpecialisedTile
from nvfp4.reference.arrays import ceil_div

SMS = 1  # The calls are planned for this many SMs, so that each CTA takes several tiles.
_UNEVEN_SPLIT = 3  # It does not divide a tile's accumulators.


class Shape(NamedTuple):
    m: int
    rows: int  # Gate and up are counted separately.
    k: int
    split_k: int


def two_ragged_tiles(tile: Tile) -> int:
    """Returns an M for which a dense GEMM has one full tile of tokens, and then a partial one."""
    return 2 * tile.tokens - 1 if tile.trims_tokens else tile.tokens + 3


def shapes(tile: Tile, k_tail: int) -> list[Shape]:
    """Returns a call with K whole, and then those that split it. K is `k_tail` past a multiple of 64."""
    # A barrier has two phases, so a ring has been in every state once its third lap has begun.
    rounds, stages = 1, tile.stages
    if isinstance(tile, SpecialisedTile):
        rounds, stages = 2 * getattr(tile, "acc_stages", 1) + 1, max(stages, tile.prepared_stages)
    steps = ceil_div(2 * stages + 1, rounds)
    row_tiles = max(ceil_div((rounds - 1) * tile.ctas_per_sm + 1, 2), 2)
    # K ends inside a stage, and the last of two tiles of tokens and the last tile of rows are partial.
    k = max(steps - 1, 1) * tile.stage_k + (k_tail or CHUNK_K)
    whole = Shape(two_ragged_tiles(tile), (row_tiles - 1) * tile.rows + 36, k, 1)
    splits = sorted({min(_UNEVEN_SPLIT, tile.max_split), tile.max_split} - {1})
    # One split is longer than the others. The first of these calls has several clusters.
    return [whole] + [
        Shape(
            tile.tokens - 1,
            tile.rows + 36 if split == splits[0] else 36,
            split * SPLIT_K_UNIT + (k_tail or CHUNK_K),
            split,
        )
        for split in splits
    ]
