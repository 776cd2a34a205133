"""Decides how a GEMM's CTAs reach their SMs, and what it may assume of the kernel before it.

Dependent launch gives a CTA the first place that the kernels before it leave. Two CTAs then share an SM that
happened to be free, while another SM gets none, and the GEMM takes up to twice as long.
"""

from enum import Enum, auto

from nvfp4.cuda_kernels.host.planner.schedule import FULL_CARD, Card, Schedule, clusters_at_once
from nvfp4.cuda_kernels.host.tiles.sm90 import TeamsTile


class Placement(Enum):
    EARLY = auto()  # They start wherever there is room.
    COLD = auto()  # They do too, but expect to find the previous kernel over and x ready.
    APART = auto()  # They start early, but each on an SM of its own.
    LATE = auto()  # They wait for an empty card.


def after_any_kernel(card: Card, schedule: Schedule) -> Placement:
    """A CTA of teams takes a whole SM, so a grid that fills the card cannot start far ahead."""
    fills_card = isinstance(schedule.tile, TeamsTile) and schedule.ctas >= FULL_CARD * card.sms
    return Placement.COLD if fills_card else Placement.EARLY


def after_our_kernel(card: Card, schedule: Schedule) -> Placement:
    tile, cluster = schedule.tile, schedule.split_ctas
    if schedule.ctas <= clusters_at_once(card, cluster, 1):
        return Placement.APART
    # Large clusters that need all the room there is can leave gaps, so that the last must wait for the first.
    needs_all = cluster > 2 and schedule.ctas == clusters_at_once(card, cluster, tile.ctas_per_sm)
    return Placement.LATE if needs_all and not tile.even_rows else Placement.EARLY
