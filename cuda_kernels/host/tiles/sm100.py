"""The tiles of the tcgen05 kernel."""

from dataclasses import dataclass

from nvfp4.cuda_kernels.host.layouts.slabs import ROW_CODE_BYTES, ROW_SCALE_BYTES, TENSOR_SLABS
from nvfp4.cuda_kernels.host.tiles.base import STAGE_BARRIER_BYTES, BlockScaledTile

SCALE_SETS = 2  # A stage's scales are copied to tensor memory while the last stage's are in use.
SCALE_TILE_COLUMNS = 4  # The scales of 128 rows and 64 k take this many columns.
_SM_COLUMNS = 512


@dataclass(frozen=True)
class Sm100Tile(BlockScaledTile):
    """A CTA has 128 rows, so 256 take a pair of CTAs. Two warps finish each panel, half the tokens each.

    Tensor memory holds the accumulators, and then the sets of scales as [chunk][weights, x].
    """

    family = "sm100"
    layout = TENSOR_SLABS
    sm_shared_bytes = 228 * 1024
    producer_warps = 3
    producer_registers = 40
    overlaps_rounds = True
    # These are estimates for a B200 at 1.9 GHz, from its data sheet and others' timings.
    l2_bytes_per_nanosecond = 100.0
    products_per_nanosecond = 30400.0

    def rules(self) -> dict[str, bool]:
        return {
            "tokens must be a power of two from 16 to 256": self.tokens in (16, 32, 64, 128, 256),
            "rows must be 128 or 256, in two strips a warp": self.rows in (128, 256) and self.strips == 2,
            "swizzled weights need 128 k, on multiples of 1024 bytes": (
                self.chunks % 2 == self.weight_bytes % 1024 == self.stages * self.x_bytes % 1024 == 0
            ),
            "its CTAs need more tensor memory than an SM has": self.columns * self.ctas_per_sm <= _SM_COLUMNS,
        }

    @property
    def ctas(self) -> int:
        return self.rows // self.layout.rows

    @property
    def weight_bytes(self) -> int:
        return self.chunks * self.layout.rows * (self.steps * ROW_CODE_BYTES + ROW_SCALE_BYTES)

    @property
    def warp_tokens(self) -> int:
        return self.tokens // 2

    @property
    def acc_stages(self) -> int:
        """The number of accumulator buffers in tensor memory.

        Two of 256 columns would leave none for scales, so there the epilogue's registers serve as the second.
        """
        return 1 if self.tokens == 256 else 2

    @property
    def chunk_scale_columns(self) -> int:
        return SCALE_TILE_COLUMNS * (1 + self.x_scale_rows // self.layout.rows)

    @property
    def columns(self) -> int:
        """The columns of tensor memory that a CTA allocates, which must be a power of two."""
        used = self.acc_stages * self.tokens + SCALE_SETS * self.chunks * self.chunk_scale_columns
        return 1 << (used - 1).bit_length()

    @property
    def shared_bytes(self) -> int:
        # The last word receives the address of the tensor-memory allocation.
        return super().shared_bytes + self.acc_stages * STAGE_BARRIER_BYTES + 4


# The tiles for few tokens take half an SM, so that the next launch can move in and fetch its weights.
TILES = (
    Sm100Tile(16, 128, strips=2, chunks=4, stages=5, ctas_per_sm=2),
    Sm100Tile(64, 128, strips=2, chunks=4, stages=4, ctas_per_sm=2),
    Sm100Tile(128, 128, strips=2, chunks=4, stages=6),
    Sm100Tile(128, 256, strips=2, chunks=4, stages=8),
    Sm100Tile(256, 256, strips=2, chunks=4, stages=5),
)
