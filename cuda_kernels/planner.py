"""Chooses a tile and a K split from a cost model of the shape and the card. It needs no GPU."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from nvfp4.cuda_kernels.tiles import MAX_SPLIT_K, SPLIT_K_UNIT, Tile, tiles_for
from nvfp4.cuda_kernels.tiles.base import BlockScaledTile, SpecialisedTile
from nvfp4.cuda_kernels.tiles.sm80 import SPARSE_EXPERTS
from nvfp4.reference.panels import CHUNK_BYTES, chunk_count

# Nanoseconds, fitted on Hopper; docs/kernels.md has the method. Each kind of tile costs its own main loop.
_EPILOGUE_PER_SUM = 0.088
_ROUND = 1225.0  # to start and end a round of tiles
_SPLIT, _SPLIT_PER_SUM = 600.0, 0.093

_CLUSTER_FILL = 0.9  # clusters of three or more leave some SMs of each GPC unused
_SPARSE_ROWS = 4  # for each expert, on average, so that few have more than 8
_X_BAND_BYTES = 16 << 20  # a third of an H100's L2, whose two halves each keep their own copy


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Card(NamedTuple):
    sms: int
    bytes_per_nanosecond: float


class Problem(NamedTuple):
    m: int
    panels: int  # of one expert
    k: int
    experts: int = 0  # among which the m rows are divided in a way that only the GPU knows
    format: str = "nvfp4"
    x_format: str | None = None


@dataclass(frozen=True)
class Schedule:
    tile: Tile
    k_splits: tuple[int, ...]
    token_tiles: int  # with experts, the most that there can be
    row_tiles: int
    band: int
    blocks: int  # along the grid's x
    cluster: int  # along its y, one for each part of K

    @property
    def split_k(self) -> int:
        return len(self.k_splits) + 1


def make_schedule(problem: Problem, card: Card, tile: Tile, split_k: int) -> Schedule:
    """`split_k` is lowered to what the tile allows, and so that every part has some work."""
    units = _ceil_div(problem.k, SPLIT_K_UNIT)
    split_k = min(split_k, units, tile.max_split)
    k_splits = tuple(rank * units // split_k * SPLIT_K_UNIT for rank in range(1, split_k))
    token_tiles, row_tiles = _ceil_div(problem.m, tile.tokens), _ceil_div(problem.panels, tile.panels)
    x_bytes = problem.m * problem.k * (tile.steps / 2 + 1 / 16 if isinstance(tile, BlockScaledTile) else 2)
    band = _ceil_div(token_tiles, max(math.ceil(x_bytes / _X_BAND_BYTES), 1))
    if problem.experts:  # each may end with a partial tile
        used = min(problem.experts, problem.m)
        token_tiles = used + (problem.m - used) // tile.tokens

    at_once, specialised = token_tiles * row_tiles, isinstance(tile, SpecialisedTile)
    if specialised and not k_splits:
        at_once = min(at_once, card.sms * tile.blocks_per_sm // tile.blocks)
    cluster = split_k if specialised else 1
    return Schedule(tile, k_splits, token_tiles, row_tiles, band, at_once * tile.blocks, cluster)


def _likely_tiles(problem: Problem, tokens: int) -> tuple[float, float]:
    """How many experts have rows, and how many token tiles they make, if rows choose them at random."""
    if not problem.experts or not problem.m:
        return 1, _ceil_div(problem.m, tokens)
    mean = problem.m / problem.experts
    used, spread = 1 - math.exp(-mean), math.sqrt(2 * mean)
    edges = range(tokens, math.ceil(mean + 3 * spread), tokens)
    more = sum(math.erfc((edge + 0.5 - mean) / spread) / 2 for edge in edges)
    return problem.experts * used, problem.experts * (used + more)


def nanoseconds(problem: Problem, card: Card, schedule: Schedule) -> float:
    """An estimate for the busiest SM."""
    tile, split_k = schedule.tile, schedule.split_k
    sms = card.sms * (_CLUSTER_FILL if schedule.cluster > 2 else 1) / tile.blocks
    experts, token_tiles = _likely_tiles(problem, tile.tokens)
    tiles = max(math.ceil(token_tiles * schedule.row_tiles * schedule.cluster / sms), 1)
    longest_part = _ceil_div(problem.k, SPLIT_K_UNIT * split_k) * SPLIT_K_UNIT
    k = min(longest_part, _ceil_div(problem.k, tile.stage_k) * tile.stage_k)

    multiplying = tiles * (k // 16) * tile.step_nanoseconds(min(tiles, tile.blocks_per_sm))
    reading = experts * problem.panels * chunk_count(problem.k) * CHUNK_BYTES / card.bytes_per_nanosecond

    sums = tile.tokens * tile.rows / tile.blocks
    per_round = _ROUND + (_SPLIT + _SPLIT_PER_SUM * sums if split_k > 1 else 0)
    rounds = _ceil_div(tiles, tile.blocks_per_sm)
    overhead = tiles * sums * _EPILOGUE_PER_SUM + rounds * per_round
    return max(multiplying, reading) + (overhead / rounds if tile.overlaps_rounds else overhead)


def _suits(tile: Tile, problem: Problem) -> bool:
    if (
        tile == SPARSE_EXPERTS
        or not tile.takes(problem.format)
        or (problem.experts and not tile.takes_experts)
    ):
        return False
    # A tile of 8 tokens is nearly all decoding, so two of them are twice the work of one of 16.
    return tile.tokens > 8 or problem.m <= max(8, _SPARSE_ROWS * problem.experts)


def candidates(problem: Problem, card: Card, tiles: Iterable[Tile], split_k: int | None) -> list[Schedule]:
    # Experts are many tiles already, and unsplit their bits do not depend on the routing.
    splits = [split_k or 1] if split_k or problem.experts else range(1, MAX_SPLIT_K + 1)
    tiles = [tile for tile in tiles if _suits(tile, problem)]
    return list(
        dict.fromkeys(make_schedule(problem, card, tile, split) for split in splits for tile in tiles)
    )


@lru_cache(maxsize=4096)
def choose_schedule(problem: Problem, card: Card, kernel: str, split_k: int | None) -> Schedule:
    few_rows = 0 < problem.m <= _SPARSE_ROWS * problem.experts
    if few_rows and kernel in ("sm80", "sm90") and split_k in (None, 1):
        sparse = make_schedule(problem, card, SPARSE_EXPERTS, 1)
        if sparse.blocks >= _CLUSTER_FILL * card.sms:
            return sparse
    # Up to 8 tokens the portable kernel is the quicker on Hopper, if it can fill the card without clusters.
    if kernel == "sm90" and problem.m <= 8 and not problem.experts and split_k in (None, 1):
        portable = choose_schedule(problem, card, "sm80", split_k)
        if portable.blocks >= _CLUSTER_FILL * card.sms:
            return portable
    schedules = candidates(problem, card, tiles_for(kernel, problem.x_format), split_k)
    if split_k:
        nearest = max(schedule.split_k for schedule in schedules)
        schedules = [schedule for schedule in schedules if schedule.split_k == nearest]
    return min(schedules, key=lambda schedule: nanoseconds(problem, card, schedule))
