"""The shapes that each kernel is compiled in, all that follows from a shape, and what it costs."""

from functools import cache

from nvfp4.cuda_kernels.host.tiles import sm80, sm90, sm100, sm120
from nvfp4.cuda_kernels.host.tiles.base import MAX_SPLIT_K, SPLIT_K_UNIT, BlockScaledTile, Tile

TILES: dict[str, tuple[Tile, ...]] = {
    "sm80": sm80.TILES,
    "sm90": sm90.TILES,
    "sm100": sm100.TILES,
    "sm120": sm120.TILES,
}


@cache
def tiles_for(kernel: str, x_format: str | None) -> tuple[Tile, ...]:
    """All that a call can take: the kernel's designs, and then any shorter forms of them."""
    wide, tiles = x_format in ("fp4", "fp8"), TILES[kernel] + (sm90.SHORT_TILES if kernel == "sm90" else ())
    return tuple(t.widened() if wide and isinstance(t, BlockScaledTile) else t for t in tiles)


__all__ = ["MAX_SPLIT_K", "SPLIT_K_UNIT", "TILES", "Tile", "tiles_for"]
