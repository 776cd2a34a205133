"""Chooses a tile and a K split from a cost model of the shape and the card. It needs no GPU."""

from collections.abc import Iterable
from functools import lru_cache, partial

from nvfp4.cuda_kernels.host.planner.costs import nanoseconds
from nvfp4.cuda_kernels.host.planner.schedule import Card, Problem, Schedule, ceil_div, make_schedule
from nvfp4.cuda_kernels.host.tiles import SPLIT_K_UNIT, Tile, tiles_for
from nvfp4.cuda_kernels.host.tiles.base import SpecialisedTile
from nvfp4.cuda_kernels.host.tiles.sm80 import NARROW_LAYERS, SPARSE_EXPERTS

_FULL_CARD = 0.9  # of the SMs
_MOST_SPLIT_BLOCKS = 4  # for each SM. With more, a split has little left to even out
_SPARSE_ROWS = 4  # for each expert, on average, so that few have more than 8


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
    most = min(tile.max_split, ceil_div(problem.k, SPLIT_K_UNIT))
    if isinstance(tile, SpecialisedTile):
        whole = ceil_div(problem.m, tile.tokens) * ceil_div(problem.panels, tile.panels)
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
        if sparse.ctas >= _FULL_CARD * card.sms:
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
