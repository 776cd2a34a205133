"""Chooses a schedule from times that were measured on the caller's own card."""

from collections.abc import Iterator
from itertools import count

from nvfp4.cuda_kernels.host.planner.costs import nanoseconds
from nvfp4.cuda_kernels.host.planner.schedule import Card, Problem, Schedule, make_schedule
from nvfp4.cuda_kernels.host.tiles import Tile

# This has the nanoseconds of each tile and split-K at each M. The planner's own choice comes first.
Times = dict[int, dict[tuple[Tile, int], float]]

_MARGIN = 0.98  # A schedule must beat the planner's by more than the noise of a short timing.


def sizes_to_time(most: int) -> Iterator[int]:
    """Yields values of M that grow by half at a time, and end with `most`."""
    ladder = (size << power for power in count(4) for size in (2, 3))
    for sizes in ((1, 8, 16), ladder):
        for m in sizes:
            yield min(m, most)
            if m >= most:
                return


def fastest_measured(
    problem: Problem, card: Card, planned: Schedule, times: Times, keep_split: bool
) -> Schedule | None:
    """Returns the best schedule by the times at the next M that has any, or None if no M has.

    Each time is carried down to this M by the cost model, whose error thus cancels. So a tile that fits this
    M, and was not timed, can still beat a taller one that was.
    """
    size = min((m for m in times if m >= problem.m), default=None)
    if size is None:
        return None

    def estimate(m: int, tile: Tile, split_k: int) -> float:
        sized = problem._replace(m=m)
        return nanoseconds(sized, card, make_schedule(sized, card, tile, split_k))

    errors = {choice: time / estimate(size, *choice) for choice, time in times[size].items()}
    own = planned.tile, planned.split_k
    errors[own] = _MARGIN * errors.get(own, next(iter(errors.values())))
    allowed = (choice for choice in errors if not keep_split or choice[1] == planned.split_k)
    best = min(allowed, key=lambda choice: errors[choice] * estimate(problem.m, *choice))
    return make_schedule(problem, card, *best)
