"""The tiles of the block-scaled `mma.sync` kernel."""

from dataclasses import dataclass

from nvfp4.cuda_kernels.host.layouts.panels import PANEL_ROWS
from nvfp4.cuda_kernels.host.layouts.slabs import WARP_SLABS
from nvfp4.cuda_kernels.host.tiles.base import BlockScaledTile


@dataclass(frozen=True)
class Sm120Tile(BlockScaledTile):
    """Each warp multiplies one panel by all the tokens."""

    family = "sm120"
    layout = WARP_SLABS
    sm_shared_bytes = 100 * 1024
    producer_warps = 3
    producer_registers = 40
    # These are estimates for an RTX 5090 at 2.4 GHz, from its data sheet and others' timings.
    l2_bytes_per_nanosecond = 30.0
    products_per_nanosecond = 4900.0

    def rules(self) -> dict[str, bool]:
        return {
            "tokens must be a multiple of 16 up to 128": self.tokens in range(16, 129, 16),
            "a warp takes a whole panel": self.strips == 2 and self.rows % PANEL_ROWS == 0,
        }


# The tiles for few tokens take half an SM, so that the next launch can move in and fetch its weights.
TILES = (
    Sm120Tile(16, 64, strips=2, chunks=4, stages=4, ctas_per_sm=2),
    Sm120Tile(32, 128, strips=2, chunks=2, stages=4, ctas_per_sm=2),
    Sm120Tile(64, 128, strips=2, chunks=2, stages=3, ctas_per_sm=2),
    Sm120Tile(128, 128, strips=2, chunks=2, stages=5),
    Sm120Tile(128, 256, strips=2, chunks=1, stages=7),
)
