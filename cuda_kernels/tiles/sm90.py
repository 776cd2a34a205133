"""The tiles of the Hopper kernel."""

import math
from dataclasses import dataclass

from nvfp4.cuda_kernels.tiles.base import SpecialisedTile

# Nanoseconds, fitted to timings such as `benchmarks.tiles` takes; docs/kernels.md has the method.
_DECODE = 18.0  # for one wgmma's weights
_MULTIPLY_PER_TOKEN = 0.257
_EXPOSED_LATENCY = 9.0  # shared among the wgmmas that an SM has under way
_WGMMA_ROWS = 64


@dataclass(frozen=True)
class Sm90Tile(SpecialisedTile):
    """`group_steps` k16 steps are decoded together while the previous ones multiply."""

    group_steps: int = 4

    kernel, sm_shared_bytes = "sm90", 228 * 1024
    lone_warps, lone_registers = 2, 24

    def rules(self) -> dict[str, bool]:
        return {
            "tokens must be a multiple of 16 up to 256": self.tokens in range(16, 257, 16),
            "rows must fill whole warpgroups": self.rows % (_WGMMA_ROWS * self.strips) == 0,
            "group_steps must be 1, 2 or 4": self.group_steps in (1, 2, 4),
            "a stage needs two groups, to alternate between two sets of registers": (
                self.stage_k >= 2 * 16 * self.group_steps
            ),
        }

    def step_nanoseconds(self, resident: int) -> float:
        abreast = self.rows // _WGMMA_ROWS
        overlapped = math.hypot(_DECODE, _MULTIPLY_PER_TOKEN * self.tokens)  # partly: between max and sum
        return abreast * overlapped + _EXPOSED_LATENCY / resident


# Most heights come in two widths, since a layer's rows seldom divide evenly among the SMs. Small tiles
# take half an SM, so that the next launch can move in beside them and start fetching its weights.
TILES = (
    Sm90Tile(16, 128, strips=1, chunks=4, stages=4, group_steps=4, blocks_per_sm=2),
    Sm90Tile(16, 192, strips=1, chunks=4, stages=3, group_steps=2, blocks_per_sm=2),
    Sm90Tile(32, 128, strips=1, chunks=2, stages=6, group_steps=4, blocks_per_sm=2),
    Sm90Tile(32, 192, strips=1, chunks=2, stages=5, group_steps=2, blocks_per_sm=2),
    Sm90Tile(64, 128, strips=1, chunks=2, stages=4, group_steps=2, blocks_per_sm=2),
    Sm90Tile(64, 192, strips=1, chunks=2, stages=7, group_steps=4),
    Sm90Tile(128, 128, strips=1, chunks=2, stages=5, group_steps=4),
    Sm90Tile(128, 192, strips=1, chunks=2, stages=4, group_steps=4),
    Sm90Tile(128, 256, strips=2, chunks=2, stages=4, group_steps=2),
    Sm90Tile(192, 256, strips=2, chunks=1, stages=6, group_steps=1),
    Sm90Tile(256, 128, strips=1, chunks=1, stages=6, group_steps=2),
)
