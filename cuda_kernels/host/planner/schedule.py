"""The grid of one GEMM, for a given tile and split-K."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_BYTES, chunk_count
from nvfp4.cuda_kernels.host.tiles import MAX_SPLIT_K, SPLIT_K_UNIT, Tile
from nvfp4.cuda_kernels.host.tiles.base import BlockScaledTile, SpecialisedTile
from nvfp4.reference.arrays import ceil_div

FULL_CARD = 0.9  # A grid counts as filling the card from this fraction of its SMs.

# A cluster must fit in one GPC. These are the SMs that each GPC of an H100 is sure to have.
_GPCS = (8, 16, 16, 16, 16, 16, 18, 18)
_GPC_CARD_SMS = 132
_GUESSED_NANOSECONDS = 2700  # the gap between one kernel's last read of weights and the next one's first
_SMALL_LAYER_RINGS = 1.5  # A layer is small if each SM's weights fill no more rings than this.
_MOST_GATHERS = 24  # Each tile of rows gathers x again. Beyond this many, one copy and then TMA is faster.
_EXACT_SIZES = 64
_SIZE_BITS = 9  # Beyond 8192 tokens, a planned M has this many significant bits.
_RASTER_GROUP_BYTES = 16 << 20  # This is a third of an H100's L2, whose two halves each keep their own copy.


class Card(NamedTuple):
    sms: int
    bytes_per_nanosecond: float
    max_cluster: int = MAX_SPLIT_K  # A small card or a MIG slice may allow fewer CTAs in a cluster.

    def max_split(self, tile: Tile) -> int:
        """Returns the tile's largest split-K on this card, or 0 if the card cannot run the tile at all."""
        in_clusters = isinstance(tile, SpecialisedTile)
        return min(tile.max_split, self.max_cluster // tile.ctas) if in_clusters else tile.max_split


class Problem(NamedTuple):
    """All that the planner knows of a GEMM."""

    m: int
    panels: int  # in one expert's weights
    k: int
    experts: int = 0  # They divide the m rows in a way that only the GPU knows.
    format: str = "nvfp4"
    x_format: str | None = None  # None for floats
    heavy_epilogue: bool = False  # See `Tile.takes_any_epilogue`.
    compute: str | None = None


@dataclass(frozen=True)
class Schedule:
    """How one GEMM is cut into tiles and given to CTAs."""

    tile: Tile
    k_splits: tuple[int, ...]  # where each split after the first begins
    token_tiles: int  # With experts, this is the most that there can be.
    tile_tokens: int  # how many tokens each tile takes
    row_tiles: int
    raster_group: int  # how many token tiles pass over the weights together
    ctas: int  # the grid's x
    split_ctas: int  # the grid's y: a CTA for each split, where the kernel has clusters
    guessed_bytes: int  # how much of the first experts is worth prefetching before the offsets are known

    @property
    def split_k(self) -> int:
        return len(self.k_splits) + 1

    @property
    def gathers(self) -> bool:
        """Says whether the GEMM should gather its own rows, rather than follow a kernel that does."""
        gives_up_tma = isinstance(self.tile, SpecialisedTile)
        return self.tile.gathers and not (gives_up_tma and self.row_tiles > _MOST_GATHERS)


def planned_size(m: int) -> int:
    """Returns the M whose tile and split-K a GEMM takes, so that there are few enough plans to list.

    Tiles are multiples of 16 tokens high, so rounding up to one adds no tile.
    """
    step = 1 if m <= _EXACT_SIZES else max(16, 1 << (m - 1).bit_length() >> _SIZE_BITS)
    return ceil_div(m, step) * step


def planned_sizes(most: int) -> Iterator[int]:
    """Yields one M for each plan that a GEMM on up to this many rows can have."""
    m = 0
    while m < most:
        m = min(planned_size(m + 1), most)
        yield m


def clusters_at_once(card: Card, cluster: int, ctas_per_sm: int) -> int:
    """Returns how many clusters of this size the card holds at once."""
    if cluster <= 2:
        return max(card.sms * ctas_per_sm // cluster, 1)
    return max(sum(sms * ctas_per_sm // cluster for sms in _GPCS) * card.sms // _GPC_CARD_SMS, 1)


def weight_bytes(problem: Problem) -> int:
    return problem.panels * chunk_count(problem.k) * CHUNK_BYTES


def _even_room(problem: Problem, card: Card, tile: Tile, split_k: int) -> int:
    """Returns among how many clusters a streaming tile divides the panels.

    A small layer leaves half of each SM to the next launch, which can then fetch most of its weights.
    """
    small = weight_bytes(problem) <= _SMALL_LAYER_RINGS * card.sms * tile.stages * tile.weight_bytes
    alone = small and problem.panels <= clusters_at_once(card, split_k, 1) * tile.panels
    return clusters_at_once(card, split_k, 1 if alone else tile.ctas_per_sm)


def make_schedule(problem: Problem, card: Card, tile: Tile, split_k: int) -> Schedule:
    """Returns the schedule, with `split_k` lowered to what tile and card allow, and no split empty."""
    units = ceil_div(problem.k, SPLIT_K_UNIT)
    split_k = min(split_k, units, card.max_split(tile))
    k_splits = tuple(rank * units // split_k * SPLIT_K_UNIT for rank in range(1, split_k))
    token_tiles, row_tiles = ceil_div(problem.m, tile.tokens), ceil_div(problem.panels, tile.panels)
    item_bytes = tile.steps / 2 + 1 / 16 if isinstance(tile, BlockScaledTile) else 2 / tile.box_chunks
    x_bytes = problem.m * problem.k * item_bytes
    raster_group = ceil_div(token_tiles, max(math.ceil(x_bytes / _RASTER_GROUP_BYTES), 1))
    room = clusters_at_once(card, tile.ctas, tile.ctas_per_sm)
    if tile.even_rows:
        room = _even_room(problem, card, tile, split_k)
        row_tiles = min(ceil_div(row_tiles, room) * room, problem.panels)
    guessed_bytes = 0
    if problem.experts:
        # Each expert that has rows may end with a partial tile.
        used = min(problem.experts, problem.m)
        token_tiles = used + (problem.m - used) // tile.tokens
        # With this many rows, it is a fair bet that the first experts have some.
        if 2 * problem.m >= problem.experts and math.isfinite(card.bytes_per_nanosecond):
            guessed_bytes = int(_GUESSED_NANOSECONDS * card.bytes_per_nanosecond)

    at_once, trims = token_tiles * row_tiles, tile.trims_tokens and problem.m and not problem.experts
    specialised = isinstance(tile, SpecialisedTile)
    if specialised and not k_splits:
        at_once = min(at_once, room)
    return Schedule(
        tile=tile,
        k_splits=k_splits,
        token_tiles=token_tiles,
        tile_tokens=ceil_div(problem.m, token_tiles) if trims else tile.tokens,
        row_tiles=row_tiles,
        raster_group=raster_group,
        ctas=at_once * tile.ctas,
        split_ctas=split_k if specialised else 1,
        guessed_bytes=guessed_bytes,
    )
