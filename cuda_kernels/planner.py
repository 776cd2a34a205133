"""Chooses a tile and a K split from a cost model of the shape and the card. It needs no GPU."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from nvfp4.cuda_kernels.tiles import SPLIT_K_UNIT, Tile, tiles_for
from nvfp4.cuda_kernels.tiles.base import BlockScaledTile, SpecialisedTile, overlapped_time
from nvfp4.cuda_kernels.tiles.sm80 import NARROW_LAYERS, SPARSE_EXPERTS
from nvfp4.reference.panels import CHUNK_BYTES, chunk_count

# Nanoseconds, fitted on Hopper; docs/kernels.md has the method. Each kind of tile costs its own main loop.
_LAUNCH = 1700.0
_COLD_START = 780.0  # if the launch before left no room to move in early
_ROUND, _RESTART = 1100.0, 2200.0  # between two tiles of a block, and between two blocks of a split
_EPILOGUE_PER_SUM = 0.056
_SPLIT_PER_PART, _SPLIT_PER_SUM = 180.0, 0.092
_OVERLAP = 3.8  # of reading and multiplying

# A cluster must fit in one GPC. These are the SMs that each of an H100's is sure to have.
_GPCS, _GPC_CARD_SMS = (8, 16, 16, 16, 16, 16, 18, 18), 132
_SPREAD_CLUSTERS = 0.75  # of those that could have SMs to themselves. More than that are doubled up
_FULL_CARD = 0.9  # of the SMs
_MOST_SPLIT_BLOCKS = 4  # for each SM. With more, a split has little left to even out
_SPARSE_ROWS = 4  # for each expert, on average, so that few have more than 8
_GUESSED_NANOSECONDS = 2700  # between one kernel's last read of weights and the next one's first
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
    heavy_epilogue: bool = False  # see `Tile.takes_any_epilogue`


@dataclass(frozen=True)
class Schedule:
    tile: Tile
    k_splits: tuple[int, ...]
    token_tiles: int  # with experts, the most that there can be
    row_tiles: int
    band: int
    blocks: int  # along the grid's x
    cluster: int  # along its y, one for each part of K
    guessed_bytes: int  # of the first experts, worth prefetching before the offsets are known

    @property
    def split_k(self) -> int:
        return len(self.k_splits) + 1


def _room(card: Card, cluster: int, blocks_per_sm: int) -> int:
    """How many clusters of this size the card holds at once."""
    if cluster <= 2:
        return max(card.sms * blocks_per_sm // cluster, 1)
    return max(sum(sms * blocks_per_sm // cluster for sms in _GPCS) * card.sms // _GPC_CARD_SMS, 1)


def _weight_bytes(problem: Problem) -> int:
    return problem.panels * chunk_count(problem.k) * CHUNK_BYTES


def _even_room(problem: Problem, card: Card, tile: Tile, split_k: int) -> int:
    """A small layer leaves half of each SM to the next launch, which can then fetch most of its weights."""
    alone = _room(card, split_k, 1)
    small = _weight_bytes(problem) <= 1.5 * card.sms * tile.stages * tile.weight_bytes
    return (
        alone if small and problem.panels <= alone * tile.panels else _room(card, split_k, tile.blocks_per_sm)
    )


def make_schedule(problem: Problem, card: Card, tile: Tile, split_k: int) -> Schedule:
    """`split_k` is lowered to what the tile allows, and so that every part has some work."""
    units = _ceil_div(problem.k, SPLIT_K_UNIT)
    split_k = min(split_k, units, tile.max_split)
    k_splits = tuple(rank * units // split_k * SPLIT_K_UNIT for rank in range(1, split_k))
    token_tiles, row_tiles = _ceil_div(problem.m, tile.tokens), _ceil_div(problem.panels, tile.panels)
    x_bytes = problem.m * problem.k * (tile.steps / 2 + 1 / 16 if isinstance(tile, BlockScaledTile) else 2)
    band = _ceil_div(token_tiles, max(math.ceil(x_bytes / _X_BAND_BYTES), 1))
    room, guessed_bytes = _room(card, tile.blocks, tile.blocks_per_sm), 0
    if tile.even_rows:
        room = _even_room(problem, card, tile, split_k)
        row_tiles = min(_ceil_div(row_tiles, room) * room, problem.panels)
    if problem.experts:  # each may end with a partial tile
        used = min(problem.experts, problem.m)
        token_tiles = used + (problem.m - used) // tile.tokens
        if 2 * problem.m >= problem.experts and math.isfinite(card.bytes_per_nanosecond):  # a fair bet
            guessed_bytes = int(_GUESSED_NANOSECONDS * card.bytes_per_nanosecond)

    at_once, specialised = token_tiles * row_tiles, isinstance(tile, SpecialisedTile)
    if specialised and not k_splits:
        at_once = min(at_once, room)
    cluster = split_k if specialised else 1
    return Schedule(
        tile, k_splits, token_tiles, row_tiles, band, at_once * tile.blocks, cluster, guessed_bytes
    )


def _likely_tiles(problem: Problem, tokens: int) -> tuple[float, float]:
    """How many experts have rows, and how many token tiles they make, if rows choose them at random."""
    if not problem.experts or not problem.m:
        return 1, _ceil_div(problem.m, tokens)
    mean = problem.m / problem.experts
    used, spread = 1 - math.exp(-mean), math.sqrt(2 * mean)
    edges = range(tokens, math.ceil(mean + 3 * spread), tokens)
    more = sum(math.erfc((edge + 0.5 - mean) / spread) / 2 for edge in edges)
    return problem.experts * used, problem.experts * (used + more)


def _busiest(card: Card, tiles: float, cluster: int, blocks_per_sm: int) -> int:
    """The most blocks that any SM gets. A last round that is small enough leaves each SM with one."""
    full, rest = divmod(max(math.ceil(tiles), 1) - 1, _room(card, cluster, blocks_per_sm))
    spread_out = rest < _room(card, cluster, 1) * (1 if cluster <= 2 else _SPREAD_CLUSTERS)
    return full * blocks_per_sm + (1 if spread_out else blocks_per_sm)


def nanoseconds(problem: Problem, card: Card, schedule: Schedule) -> float:
    """An estimate for the busiest SM."""
    tile, split_k = schedule.tile, schedule.split_k
    experts, token_tiles = _likely_tiles(problem, tile.tokens)
    tiles = _busiest(
        card, token_tiles * schedule.row_tiles, schedule.cluster * tile.blocks, tile.blocks_per_sm
    )
    longest_part = _ceil_div(problem.k, SPLIT_K_UNIT * split_k) * SPLIT_K_UNIT
    k = min(longest_part, _ceil_div(problem.k, tile.stage_k) * tile.stage_k)

    step = tile.step_nanoseconds(min(tiles, tile.blocks_per_sm), problem.panels / max(schedule.row_tiles, 1))
    multiplying, reading = (
        tiles * (k // 16) * step,
        experts * _weight_bytes(problem) / card.bytes_per_nanosecond,
    )

    sums, rounds = tile.tokens * tile.rows / tile.blocks, _ceil_div(tiles, tile.blocks_per_sm)
    finishing = tiles * sums * _EPILOGUE_PER_SUM / split_k + (rounds - 1) * (
        _RESTART if split_k > 1 else _ROUND
    )
    if split_k > 1:
        finishing += tiles * sums * _SPLIT_PER_SUM + rounds * (schedule.cluster - 1) * _SPLIT_PER_PART
    main_loops = overlapped_time(multiplying, reading, _OVERLAP)
    crowded = schedule.blocks * schedule.cluster > card.sms * (tile.blocks_per_sm - 1)
    return (
        _LAUNCH
        + _COLD_START * crowded
        + main_loops
        + (finishing / rounds if tile.overlaps_rounds else finishing)
    )


def _suits(tile: Tile, problem: Problem) -> bool:
    if (
        tile == SPARSE_EXPERTS
        or not tile.takes(problem.format)
        or (problem.experts and not tile.takes_experts)
    ):
        return False
    if tile.even_rows:
        if problem.format == "nf4" and tile.tokens > 8:  # its shuffles compete with every warp's reads of x
            return False
        return problem.m <= tile.tokens < problem.m + 8 or problem.m == 0
    # A tile of 8 tokens is nearly all decoding, so two of them are twice the work of one of 16.
    return tile.tokens > 8 or problem.m <= max(8, _SPARSE_ROWS * problem.experts)


def _most_useful_split(problem: Problem, card: Card, tile: Tile) -> int:
    most = min(tile.max_split, _ceil_div(problem.k, SPLIT_K_UNIT))
    if isinstance(tile, SpecialisedTile):
        whole = _ceil_div(problem.m, tile.tokens) * _ceil_div(problem.panels, tile.panels)
        most = min(most, _MOST_SPLIT_BLOCKS * card.sms // max(whole, 1))
    return max(most, 1)


def candidates(problem: Problem, card: Card, tiles: Iterable[Tile], split_k: int | None) -> list[Schedule]:
    tiles = [tile for tile in tiles if _suits(tile, problem)]
    # Experts are many tiles already, and unsplit their bits do not depend on the routing.
    if split_k or problem.experts:
        return [make_schedule(problem, card, tile, split_k or 1) for tile in tiles]
    return [
        make_schedule(problem, card, tile, split)
        for tile in tiles
        for split in range(1, _most_useful_split(problem, card, tile) + 1)
    ]


@lru_cache(maxsize=4096)
def choose_schedule(problem: Problem, card: Card, kernel: str, split_k: int | None) -> Schedule:
    few_rows = 0 < problem.m <= _SPARSE_ROWS * problem.experts
    if few_rows and kernel in ("sm80", "sm90") and split_k in (None, 1):
        sparse = make_schedule(problem, card, SPARSE_EXPERTS, 1)
        if sparse.blocks >= _FULL_CARD * card.sms:
            return sparse
    # With a panel or two for each SM, teams of warps split K more cheaply than a cluster does.
    narrow = _FULL_CARD * card.sms <= problem.panels <= 2 * card.sms and problem.m <= NARROW_LAYERS.tokens
    if kernel == "sm90" and narrow and not problem.experts and split_k is None:
        return make_schedule(problem, card, NARROW_LAYERS, NARROW_LAYERS.max_split)
    schedules = candidates(problem, card, tiles_for(kernel, problem.x_format), split_k)
    if split_k:
        nearest = max(schedule.split_k for schedule in schedules)
        schedules = [schedule for schedule in schedules if schedule.split_k == nearest]
    estimate = partial(nanoseconds, problem, card)
    best = min(schedules, key=estimate)
    if problem.heavy_epilogue and not best.tile.takes_any_epilogue:
        # The same split, so that the bits do not depend on the type of result.
        able = (s for s in schedules if s.tile.takes_any_epilogue and s.split_k == best.split_k)
        return min(able, key=estimate)
    return best
