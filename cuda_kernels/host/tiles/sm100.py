"""The tiles of the two tcgen05 kernels."""

from abc import abstractmethod
from dataclasses import dataclass

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.layouts.slabs import ROW_CODE_BYTES, ROW_SCALE_BYTES, TENSOR_SLABS
from nvfp4.cuda_kernels.host.tiles.base import (
    STAGE_BARRIER_BYTES,
    WARPGROUP,
    BlockScaledTile,
    Quads,
    SpecialisedTile,
    overlapped_time,
)

SCALE_SETS = 2  # A stage's scales are copied to tensor memory while the last stage's are in use.
SCALE_TILE_COLUMNS = 4  # The scales of 128 rows and 64 k take this many columns.
DECODED_CHUNK_COLUMNS = CHUNK_K // 2
_SM_COLUMNS = 512

# These are estimates for one SM of a B200 at 1.9 GHz, from its data sheet and others' timings.
_L2_BYTES_PER_NANOSECOND = 100.0
_FP4_PRODUCTS_PER_NANOSECOND = 30400.0
_DECODED_PER_NANOSECOND = 100.0
_OVERLAP = 4.0  # how far fetching and multiplying overlap; see `overlapped_time`


@dataclass(frozen=True)
class TensorMemoryTile(SpecialisedTile):
    """A CTA has 128 rows, so 256 take a pair of CTAs. Two warps finish each panel, half the tokens each.

    Tensor memory holds the accumulators, and after them what the kernel keeps there of its operands.
    """

    sm_shared_bytes = 228 * 1024
    overlaps_rounds = True
    in_tensor_memory = True

    def rules(self) -> dict[str, bool]:
        return {
            "tokens must be a multiple of 16 up to 256": self.tokens in range(16, 257, 16),
            "rows must be 128 or 256, in two strips a warp": self.rows in (128, 256) and self.strips == 2,
            "swizzled weights need 128 k, on multiples of 1024 bytes": (
                self.chunks % 2 == self.weight_bytes % 1024 == self.stages * self.x_bytes % 1024 == 0
            ),
            "its CTAs need more tensor memory than an SM has": self.columns * self.ctas_per_sm <= _SM_COLUMNS,
        }

    @property
    @abstractmethod
    def operand_columns(self) -> int: ...

    @property
    def ctas(self) -> int:
        return self.rows // TENSOR_SLABS.rows

    @property
    def warp_tokens(self) -> int:
        return self.tokens // 2

    def quads(self, quantizes: bool) -> Quads:
        """Pairs of floats need more registers, which not every tile has left beside NVFP4's quantizer."""
        roomy = self.tokens < 256 and self.ctas_per_sm == 1
        return Quads(self.strips, lane_step=1, token_step=4, packed=roomy or not quantizes)

    @property
    def acc_stages(self) -> int:
        """The number of accumulator buffers. Where only one fits, the epilogue's registers are the second."""
        return 2 if 2 * self.tokens + self.operand_columns <= _SM_COLUMNS else 1

    @property
    def columns(self) -> int:
        """The columns of tensor memory that a CTA allocates, which must be a power of two."""
        return 1 << (self.acc_stages * self.tokens + self.operand_columns - 1).bit_length()

    @property
    def shared_bytes(self) -> int:
        # The last word receives the address of the tensor-memory allocation.
        return super().shared_bytes + self.acc_stages * STAGE_BARRIER_BYTES + 4


@dataclass(frozen=True)
class Sm100Tile(TensorMemoryTile, BlockScaledTile):
    """A tile for quantized x. Its sets of scales lie in tensor memory as [chunk][weights, x]."""

    family = "sm100"
    layout = TENSOR_SLABS
    producer_warps = 4
    producer_registers = 40
    l2_bytes_per_nanosecond = _L2_BYTES_PER_NANOSECOND
    products_per_nanosecond = _FP4_PRODUCTS_PER_NANOSECOND

    @property
    def weight_bytes(self) -> int:
        return self.chunks * self.layout.rows * (self.steps * ROW_CODE_BYTES + ROW_SCALE_BYTES)

    @property
    def chunk_scale_columns(self) -> int:
        return SCALE_TILE_COLUMNS * (1 + self.x_scale_rows // self.layout.rows)

    @property
    def operand_columns(self) -> int:
        return SCALE_SETS * self.chunks * self.chunk_scale_columns


@dataclass(frozen=True)
class Sm100F16Tile(TensorMemoryTile):
    """A tile for 16-bit x. Tensor memory holds a ring of decoded weights, and each CTA its half of x."""

    family = "sm100_f16"
    producer_warps = 3
    producer_registers = 56  # The decoders have this many too.

    @property
    def prepared_stages(self) -> int:
        return 4

    @property
    def operand_columns(self) -> int:
        return self.prepared_stages * self.chunks * DECODED_CHUNK_COLUMNS

    @property
    def x_chunk_bytes(self) -> int:
        return super().x_chunk_bytes // self.ctas

    @property
    def decoder_warps(self) -> int:
        """The tallest tile multiplies for long enough to hide four, and needs the registers of the rest."""
        return 4 if self.tokens > 128 else 8

    @property
    def threads(self) -> int:
        return self.consumer_threads + 32 * self.decoder_warps + WARPGROUP

    @property
    def register_split(self) -> tuple[int, int]:
        return self.producer_registers, self.consumer_registers(self.threads - self.consumer_threads)

    def takes(self, format: str) -> bool:
        return TENSOR_SLABS.holding(format).block_scaled

    def step_nanoseconds(self, resident: int, panels: float) -> float:
        weights = 16 * TENSOR_SLABS.rows
        multiplying = weights * self.tokens / (_FP4_PRODUCTS_PER_NANOSECOND / 4)
        fetching = (self.x_bytes + self.weight_bytes) * 16 / self.stage_k / _L2_BYTES_PER_NANOSECOND
        return max(overlapped_time(multiplying, fetching, _OVERLAP), weights / _DECODED_PER_NANOSECOND)


# The tiles for few tokens take half an SM, so that the next launch can move in and fetch its weights.
# The heights 96 and 176 cut 256 and 512 tokens in three, which fills the card with 24 tiles of rows.
TILES = (
    Sm100Tile(16, 128, strips=2, chunks=4, stages=5, ctas_per_sm=2),
    Sm100Tile(64, 128, strips=2, chunks=4, stages=4, ctas_per_sm=2),
    Sm100Tile(128, 128, strips=2, chunks=4, stages=6),
    Sm100Tile(96, 256, strips=2, chunks=4, stages=8),
    Sm100Tile(128, 256, strips=2, chunks=4, stages=8),
    Sm100Tile(176, 256, strips=2, chunks=4, stages=6),
    Sm100Tile(256, 256, strips=2, chunks=4, stages=5),
)
F16_TILES = (
    Sm100F16Tile(64, 128, strips=2, chunks=2, stages=8),
    Sm100F16Tile(128, 128, strips=2, chunks=2, stages=5),
    Sm100F16Tile(128, 256, strips=2, chunks=2, stages=8),
    Sm100F16Tile(256, 256, strips=2, chunks=2, stages=5),
)
