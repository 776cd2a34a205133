"""The shapes that each GEMM kernel is compiled in, all that follows from a shape, and what it costs."""

from nvfp4.cuda_kernels.host.tiles.base import MAX_SPLIT_K, SPLIT_K_UNIT, Tile

__all__ = ["MAX_SPLIT_K", "SPLIT_K_UNIT", "Tile"]
