"""Chooses a tile and a K split from a cost model of the shape and the card. It needs no GPU."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from nvfp4.cuda_kernels.tiles import MAX_SPLIT_K, SPLIT_K_UNIT, Tile
from nvfp4.reference.panels import CHUNK_BYTES, chunk_count

# Most heights come in two widths, since a layer's rows seldom divide evenly among the SMs. Small tiles
# take half an SM, so that the next launch can move in beside them and start fetching its weights.
TILES = (
    Tile(16, warpgroups=2, strips=1, chunks=4, stages=4, group_steps=4, blocks_per_sm=2),
    Tile(16, warpgroups=3, strips=1, chunks=4, stages=3, group_steps=2, blocks_per_sm=2),
    Tile(32, warpgroups=2, strips=1, chunks=2, stages=6, group_steps=4, blocks_per_sm=2),
    Tile(32, warpgroups=3, strips=1, chunks=2, stages=5, group_steps=2, blocks_per_sm=2),
    Tile(64, warpgroups=2, strips=1, chunks=2, stages=4, group_steps=2, blocks_per_sm=2),
    Tile(64, warpgroups=3, strips=1, chunks=2, stages=7, group_steps=4),
    Tile(128, warpgroups=2, strips=1, chunks=2, stages=5, group_steps=4),
    Tile(128, warpgroups=3, strips=1, chunks=2, stages=4, group_steps=4),
    Tile(128, warpgroups=2, strips=2, chunks=2, stages=4, group_steps=2),
    Tile(192, warpgroups=2, strips=2, chunks=1, stages=6, group_steps=1),
    Tile(256, warpgroups=2, strips=1, chunks=1, stages=6, group_steps=2),
)

# Nanoseconds, fitted to timings such as `benchmarks.tiles` takes; docs/kernel.md has the method.
_DECODE = 18.0  # for one wgmma's weights
_MULTIPLY_PER_TOKEN = 0.257
_EXPOSED_LATENCY = 9.0  # shared among the wgmmas that an SM has under way
_EPILOGUE_PER_SUM = 0.088
_ROUND = 1225.0  # to start and end a round of tiles
_SPLIT, _SPLIT_PER_SUM = 600.0, 0.093

_CLUSTER_FILL = 0.9  # clusters of three or more leave some SMs of each GPC unused
_X_BAND_BYTES = 16 << 20  # a third of an H100's L2, whose two halves each keep their own copy


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Card(NamedTuple):
    sms: int
    bytes_per_nanosecond: float


class Problem(NamedTuple):
    m: int
    panels: int
    k: int


@dataclass(frozen=True)
class Schedule:
    tile: Tile
    k_splits: tuple[int, ...]
    token_tiles: int
    row_tiles: int
    band: int
    blocks: int  # for each part of K

    @property
    def split_k(self) -> int:
        return len(self.k_splits) + 1


def make_schedule(problem: Problem, card: Card, tile: Tile, split_k: int) -> Schedule:
    """`split_k` is lowered if K is too short to give every part some work."""
    units = _ceil_div(problem.k, SPLIT_K_UNIT)
    split_k = min(split_k, units)
    k_splits = tuple(rank * units // split_k * SPLIT_K_UNIT for rank in range(1, split_k))
    token_tiles, row_tiles = _ceil_div(problem.m, tile.tokens), _ceil_div(problem.panels, tile.panels)
    tiles, bands = token_tiles * row_tiles, _ceil_div(2 * problem.m * problem.k, _X_BAND_BYTES)
    blocks = tiles if k_splits else min(tiles, card.sms * tile.blocks_per_sm)
    return Schedule(tile, k_splits, token_tiles, row_tiles, _ceil_div(token_tiles, max(bands, 1)), blocks)


def nanoseconds(problem: Problem, card: Card, schedule: Schedule) -> float:
    """An estimate for the busiest SM."""
    tile, split_k = schedule.tile, schedule.split_k
    sms = card.sms * (_CLUSTER_FILL if split_k > 2 else 1)
    tiles = max(math.ceil(schedule.token_tiles * schedule.row_tiles * split_k / sms), 1)
    longest_part = _ceil_div(problem.k, SPLIT_K_UNIT * split_k) * SPLIT_K_UNIT
    k = min(longest_part, _ceil_div(problem.k, tile.stage_k) * tile.stage_k)

    abreast = tile.warpgroups * tile.strips
    overlapped = math.hypot(_DECODE, _MULTIPLY_PER_TOKEN * tile.tokens)  # partly: between max and sum
    per_wgmma = overlapped + _EXPOSED_LATENCY / (abreast * min(tiles, tile.blocks_per_sm))
    multiplying = tiles * abreast * (k // 16) * per_wgmma
    reading = problem.panels * chunk_count(problem.k) * CHUNK_BYTES / card.bytes_per_nanosecond

    sums = tile.tokens * tile.rows
    per_round = _ROUND + (_SPLIT + _SPLIT_PER_SUM * sums if split_k > 1 else 0)
    rounds = _ceil_div(tiles, tile.blocks_per_sm)
    return max(multiplying, reading) + tiles * sums * _EPILOGUE_PER_SUM + rounds * per_round


def candidates(problem: Problem, card: Card, split_k: int | None) -> list[Schedule]:
    splits = [split_k] if split_k else range(1, min(MAX_SPLIT_K, _ceil_div(problem.k, SPLIT_K_UNIT)) + 1)
    return [make_schedule(problem, card, tile, split) for split in splits for tile in TILES]


@lru_cache(maxsize=4096)
def choose_schedule(problem: Problem, card: Card, split_k: int | None) -> Schedule:
    return min(candidates(problem, card, split_k), key=lambda schedule: nanoseconds(problem, card, schedule))
