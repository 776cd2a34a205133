"""A call's grid, for a given tile and K split. It needs no GPU."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_BYTES, chunk_count
from nvfp4.cuda_kernels.host.tiles import SPLIT_K_UNIT, Tile
from nvfp4.cuda_kernels.host.tiles.base import BlockScaledTile, SpecialisedTile

# A cluster must fit in one GPC. These are the SMs that each of an H100's is sure to have.
_GPCS, _GPC_CARD_SMS = (8, 16, 16, 16, 16, 16, 18, 18), 132
_GUESSED_NANOSECONDS = 2700  # between one kernel's last read of weights and the next one's first
_SMALL_LAYER_RINGS = 1.5  # of weights for each SM
_RASTER_GROUP_BYTES = 16 << 20  # a third of an H100's L2, whose two halves each keep their own copy


def ceil_div(a: int, b: int) -> int:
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
    raster_group: int
    ctas: int  # along the grid's x
    split_ctas: int  # along its y, one for each part of K
    guessed_bytes: int  # of the first experts, worth prefetching before the offsets are known

    @property
    def split_k(self) -> int:
        return len(self.k_splits) + 1


def clusters_at_once(card: Card, cluster: int, ctas_per_sm: int) -> int:
    """How many clusters of this size the card holds at once."""
    if cluster <= 2:
        return max(card.sms * ctas_per_sm // cluster, 1)
    return max(sum(sms * ctas_per_sm // cluster for sms in _GPCS) * card.sms // _GPC_CARD_SMS, 1)


def weight_bytes(problem: Problem) -> int:
    return problem.panels * chunk_count(problem.k) * CHUNK_BYTES


def _even_room(problem: Problem, card: Card, tile: Tile, split_k: int) -> int:
    """A small layer leaves half of each SM to the next launch, which can then fetch most of its weights."""
    small = weight_bytes(problem) <= _SMALL_LAYER_RINGS * card.sms * tile.stages * tile.weight_bytes
    alone = small and problem.panels <= clusters_at_once(card, split_k, 1) * tile.panels
    return clusters_at_once(card, split_k, 1 if alone else tile.ctas_per_sm)


def make_schedule(problem: Problem, card: Card, tile: Tile, split_k: int) -> Schedule:
    """`split_k` is lowered to what the tile allows, and so that every part has some work."""
    units = ceil_div(problem.k, SPLIT_K_UNIT)
    split_k = min(split_k, units, tile.max_split)
    k_splits = tuple(rank * units // split_k * SPLIT_K_UNIT for rank in range(1, split_k))
    token_tiles, row_tiles = ceil_div(problem.m, tile.tokens), ceil_div(problem.panels, tile.panels)
    x_bytes = problem.m * problem.k * (tile.steps / 2 + 1 / 16 if isinstance(tile, BlockScaledTile) else 2)
    raster_group = ceil_div(token_tiles, max(math.ceil(x_bytes / _RASTER_GROUP_BYTES), 1))
    room, guessed_bytes = clusters_at_once(card, tile.ctas, tile.ctas_per_sm), 0
    if tile.even_rows:
        room = _even_room(problem, card, tile, split_k)
        row_tiles = min(ceil_div(row_tiles, room) * room, problem.panels)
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
        tile, k_splits, token_tiles, row_tiles, raster_group, at_once * tile.ctas, cluster, guessed_bytes
    )
