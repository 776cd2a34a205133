"""The shapes that each kernel is compiled in, all that follows from a shape, and what it costs."""

from functools import cache

from nvfp4.cuda_kernels.tiles import sm80, sm90, sm100, sm120
from nvfp4.cuda_kernels.tiles.base import MAX_SPLIT_K, SPLIT_K_UNIT, BlockScaledTile, Tile

TILES: dict[str, tuple[Tile, ...]] = {
    "sm80": sm80.TILES,
    "sm90": sm90.TILES,
    "sm100": sm100.TILES,
    "sm120": sm120.TILES,
}


@cache
def tiles_for(kernel: str, x_format: str | None) -> tuple[Tile, ...]:
    wide = x_format in ("fp4", "fp8")
    return tuple(t.widened() if wide and isinstance(t, BlockScaledTile) else t for t in TILES[kernel])


__all__ = ["MAX_SPLIT_K", "SPLIT_K_UNIT", "TILES", "Tile", "tiles_for"]
