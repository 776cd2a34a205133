"""Estimates how long a schedule takes. Each kind of tile costs its own main loop."""

import math

from nvfp4.cuda_kernels.host.planner.schedule import (
    Card,
    Problem,
    Schedule,
    clusters_at_once,
    weight_bytes,
)
from nvfp4.cuda_kernels.host.tiles import SPLIT_K_UNIT
from nvfp4.cuda_kernels.host.tiles.base import overlapped_time
from nvfp4.reference.arrays import ceil_div

# These are nanoseconds, fitted on Hopper; docs/kernels.md has the method.
_LAUNCH = 1700.0
_COLD_START = 780.0  # This is added if the launch before left no room to move in early.
_ROUND = 1100.0  # between two tiles of a persistent CTA
_RESTART = 2200.0  # between two CTAs that follow each other on an SM, as they do with split-K
_EPILOGUE_PER_ACCUMULATOR = 0.056
_PER_SPLIT = 180.0
_SPLIT_PER_ACCUMULATOR = 0.092
_OVERLAP = 3.8  # how far reading and multiplying overlap; see `overlapped_time`

# The card gives clusters SMs of their own up to this fraction of those that could have them.
_SPREAD_CLUSTERS = 0.75


def _likely_tiles(problem: Problem, tokens: int) -> tuple[float, float]:
    """Returns how many experts have rows, and how many token tiles they make, if routing is random."""
    if not problem.experts or not problem.m:
        return 1, ceil_div(problem.m, tokens)
    mean = problem.m / problem.experts
    used, spread = 1 - math.exp(-mean), math.sqrt(2 * mean)
    edges = range(tokens, math.ceil(mean + 3 * spread), tokens)
    more = sum(math.erfc((edge + 0.5 - mean) / spread) / 2 for edge in edges)
    return problem.experts * used, problem.experts * (used + more)


def _busiest(card: Card, tiles: float, cluster: int, ctas_per_sm: int) -> int:
    """Returns the most tiles that any SM gets. A last round that is small enough leaves each SM with one."""
    full, rest = divmod(max(math.ceil(tiles), 1) - 1, clusters_at_once(card, cluster, ctas_per_sm))
    spread_out = rest < clusters_at_once(card, cluster, 1) * (1 if cluster <= 2 else _SPREAD_CLUSTERS)
    return full * ctas_per_sm + (1 if spread_out else ctas_per_sm)


def nanoseconds(problem: Problem, card: Card, schedule: Schedule) -> float:
    """Estimates the time of the busiest SM."""
    tile, split_k, cluster = schedule.tile, schedule.split_k, schedule.split_ctas
    experts, token_tiles = _likely_tiles(problem, tile.tokens)
    tiles = _busiest(card, token_tiles * schedule.row_tiles, cluster * tile.ctas, tile.ctas_per_sm)
    longest_split = ceil_div(problem.k, SPLIT_K_UNIT * split_k) * SPLIT_K_UNIT
    k = min(longest_split, ceil_div(problem.k, tile.stage_k) * tile.stage_k)

    crowded = schedule.ctas * cluster > card.sms * (tile.ctas_per_sm - 1)
    starting = _LAUNCH + _COLD_START * crowded

    step = tile.step_nanoseconds(min(tiles, tile.ctas_per_sm), problem.panels / max(schedule.row_tiles, 1))
    reading = experts * weight_bytes(problem) / card.bytes_per_nanosecond
    main_loops = overlapped_time(tiles * (k // 16) * step, reading, _OVERLAP)

    accumulators = tiles * tile.tokens * tile.rows / tile.ctas
    rounds = ceil_div(tiles, tile.ctas_per_sm)
    finishing = accumulators * _EPILOGUE_PER_ACCUMULATOR / split_k
    finishing += (rounds - 1) * (_RESTART if split_k > 1 else _ROUND)
    if split_k > 1:
        finishing += accumulators * _SPLIT_PER_ACCUMULATOR + rounds * (cluster - 1) * _PER_SPLIT
    return starting + main_loops + (finishing / rounds if tile.overlaps_rounds else finishing)
