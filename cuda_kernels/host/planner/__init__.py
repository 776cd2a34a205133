"""Chooses a tile, a split-K and a grid for a GEMM. It needs no GPU."""
