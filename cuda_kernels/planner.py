"""Chooses a tile and a K split for a shape. A pure function: it needs no GPU."""

from dataclasses import dataclass
from functools import lru_cache

from nvfp4.cuda_kernels.tiles import SPLIT_K_UNIT, Tile

TILES = (
    Tile(8, 2, 1, 4, 4, 4, 2),
    Tile(16, 2, 2, 2, 4, 2, 2),
    Tile(32, 4, 1, 2, 6, 2),
    Tile(64, 2, 2, 2, 6, 2),
    Tile(128, 2, 2, 1, 8, 2),
)

_X_BAND_BYTES = 16 << 20  # a third of an H100's L2, whose two halves each keep their own copy


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Schedule:
    tile: Tile
    split_k: int
    k_splits: tuple[int, ...]
    token_tiles: int
    row_tiles: int
    band: int
    blocks: int  # for each part of K


def make_schedule(tile: Tile, split_k: int, m: int, panels: int, k: int, sms: int) -> Schedule:
    """`split_k` is lowered if K is too short to give every part some work."""
    units = _ceil_div(k, SPLIT_K_UNIT)
    split_k = min(split_k, units)
    k_splits = tuple(rank * units // split_k * SPLIT_K_UNIT for rank in range(1, split_k))
    token_tiles, row_tiles = _ceil_div(m, tile.tokens), _ceil_div(panels, tile.panels)
    tiles = token_tiles * row_tiles
    bands = _ceil_div(2 * m * k, _X_BAND_BYTES)
    band = _ceil_div(token_tiles, max(bands, 1))
    blocks = tiles if split_k > 1 else min(tiles, sms * tile.blocks_per_sm)
    return Schedule(tile, split_k, k_splits, token_tiles, row_tiles, band, blocks)


@lru_cache(maxsize=4096)
def choose_schedule(m: int, panels: int, k: int, sms: int, split_k: int | None) -> Schedule:
    tile = next((tile for tile in TILES if tile.tokens >= m), TILES[-1])
    return make_schedule(tile, split_k or 1, m, panels, k, sms)
