"""Chooses the tile and the split-K that the cost model expects to be fastest."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

from nvfp4.cuda_kernels.host.planner.costs import nanoseconds
from nvfp4.cuda_kernels.host.planner.schedule import Card, Problem, Schedule, make_schedule
from nvfp4.cuda_kernels.host.tiles import SPLIT_K_UNIT, Tile
from nvfp4.cuda_kernels.host.tiles.base import SpecialisedTile
from nvfp4.reference.arrays import ceil_div

_MOST_SPLIT_CTAS = 4  # With more CTAs than this for each SM, split-K has little left to even out.
_TIMED_SPLITS = 3  # how many of a tile's splits are worth timing
_HOPELESS = 3.0  # An estimate this many times the lowest is not worth timing, even from a rough cost model.


def _most_useful_split(problem: Problem, card: Card, tile: Tile) -> int:
    most = min(card.max_split(tile), ceil_div(problem.k, SPLIT_K_UNIT))
    if isinstance(tile, SpecialisedTile):
        whole = ceil_div(problem.m, tile.tokens) * ceil_div(problem.panels, tile.panels)
        most = min(most, _MOST_SPLIT_CTAS * card.sms // max(whole, 1))
    return max(most, 1)


def candidates(problem: Problem, card: Card, tiles: Iterable[Tile], split_k: int | None) -> list[Schedule]:
    """Returns every schedule that is worth estimating."""
    tiles = [
        tile
        for tile in tiles
        if card.max_split(tile) and tile.suits(problem.m, problem.experts, problem.format)
    ]
    # Experts are many tiles already, and unsplit their bits do not depend on the routing.
    if split_k or problem.experts:
        return [make_schedule(problem, card, tile, split_k or 1) for tile in tiles]
    return [
        make_schedule(problem, card, tile, split)
        for tile in tiles
        for split in range(1, _most_useful_split(problem, card, tile) + 1)
    ]


def worth_timing(problem: Problem, card: Card, tiles: Iterable[Tile]) -> list[Schedule]:
    """Returns the schedules that could be the fastest if the estimates are off, lowest estimate first."""
    estimate = partial(nanoseconds, problem, card)
    likely = (sorted(candidates(problem, card, [tile], None), key=estimate)[:_TIMED_SPLITS] for tile in tiles)
    ranked = sorted(chain.from_iterable(likely), key=estimate)
    return [schedule for schedule in ranked if estimate(schedule) <= _HOPELESS * estimate(ranked[0])]


def fastest(problem: Problem, card: Card, tiles: Iterable[Tile], split_k: int | None) -> Schedule:
    """Returns the candidate with the lowest estimate. A given `split_k` is met as nearly as any tile can."""
    schedules = candidates(problem, card, tiles, split_k)
    if split_k:
        nearest = max(schedule.split_k for schedule in schedules)
        schedules = [schedule for schedule in schedules if schedule.split_k == nearest]
    estimate = partial(nanoseconds, problem, card)
    best = min(schedules, key=estimate)
    if problem.heavy_epilogue and not best.tile.takes_any_epilogue:
        # The split-K stays the same, so that the bits do not depend on the type of result.
        able = (s for s in schedules if s.tile.takes_any_epilogue and s.split_k == best.split_k)
        return min(able, key=estimate)
    return best
