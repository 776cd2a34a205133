"""Cases in which another kernel was measured to win, though the cost model does not see it.

A kernel family lists the preferences that hold for it, and the first that returns a schedule is taken.
"""

from typing import Protocol

from nvfp4.cuda_kernels.host.layouts.slabs import TENSOR_SLABS
from nvfp4.cuda_kernels.host.planner.choose import fastest
from nvfp4.cuda_kernels.host.planner.schedule import FULL_CARD, Card, Problem, Schedule, make_schedule
from nvfp4.cuda_kernels.host.tiles.base import SPARSE_ROWS
from nvfp4.cuda_kernels.host.tiles.sm80 import SPARSE_EXPERTS, TILES
from nvfp4.cuda_kernels.host.tiles.sm90 import TEAMS_TILES

_SHORT_K = range(2048, 4096 + 1)  # With less, some of the eight teams would have no work.
# Others' timings on a B200 have `mma.sync` ahead of tcgen05 up to this many tokens, or tokens an expert.
_FEW_TOKENS, _FEW_EXPERT_TOKENS = 48, 16


class Preference(Protocol):
    def __call__(self, problem: Problem, card: Card, split_k: int | None) -> Schedule | None: ...


def sparse_experts(problem: Problem, card: Card, split_k: int | None) -> Schedule | None:
    """Takes the smallest portable tile when experts have only a few rows each."""
    if not 0 < problem.m <= SPARSE_ROWS * problem.experts or split_k not in (None, 1):
        return None
    schedule = make_schedule(problem, card, SPARSE_EXPERTS, 1)
    return schedule if schedule.ctas >= FULL_CARD * card.sms else None


def narrow_layers(problem: Problem, card: Card, split_k: int | None) -> Schedule | None:
    """Splits K among teams of warps, which is cheaper than a cluster when each SM has one panel.

    With fewer panels, that holds only while K is so short that the SMs left over would save no time.
    """
    tiles = [tile for tile in TEAMS_TILES if tile.suits(problem.m, problem.experts, problem.format)]
    enough = problem.panels >= FULL_CARD * card.sms or problem.k in _SHORT_K
    if not (tiles and enough and problem.panels <= card.sms) or split_k is not None:
        return None
    return make_schedule(problem, card, tiles[0], tiles[0].max_split)


def few_tokens(problem: Problem, card: Card, split_k: int | None) -> Schedule | None:
    """Keeps small batches on the portable kernel, and also NF4, which no `cvt` decodes."""
    few = problem.m <= (_FEW_EXPERT_TOKENS * problem.experts or _FEW_TOKENS)
    if few or not TENSOR_SLABS.holding(problem.format).block_scaled:
        return fastest(problem, card, TILES, split_k)
    return None
