"""What the tiles of all kernels have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_BYTES, CHUNK_K, PANEL_ROWS
from nvfp4.cuda_kernels.host.layouts.slabs import ROW_CODE_BYTES, ROW_SCALE_BYTES, WeightLayout

SPLIT_K_UNIT = 256  # K is cut only at multiples of this, so a split does not depend on the tile
MAX_SPLIT_K = 8  # the largest portable cluster
WARPGROUP = 128
STRIP_ROWS = PANEL_ROWS // 2
STAGE_BARRIER_BYTES = 16  # a full and an empty barrier

RESERVED_PER_CTA = 1024  # of an SM's shared memory
SCHEDULERS = 4  # of an SM, each of which issues one warp's instruction a cycle
_SM_REGISTERS = 65536


def overlapped_time(a: float, b: float, overlap: float) -> float:
    """Of two things that run partly at once: their sum if `overlap` is 1, nearer the larger as it grows."""
    return float((a**overlap + b**overlap) ** (1 / overlap))


@dataclass(frozen=True)
class Tile(ABC):
    """A share of the result, and the pipeline that computes it.

    Attributes:
        tokens: the N of the tensor-core instruction. Weights are its A operand in every kernel.
        rows: of weights, gate and up counted separately.
        strips: of 16 rows for each warp, 1 or 2.
        chunks: of 64 k in each pipeline stage.
        stages: in the ring.
        ctas_per_sm: how many blocks must fit on one SM.
    """

    tokens: int
    rows: int
    strips: int
    chunks: int
    stages: int
    ctas_per_sm: int = 1

    kernel: ClassVar[str]
    sm_shared_bytes: ClassVar[int]  # of the smallest card that it runs on
    overlaps_rounds: ClassVar[bool] = False  # whether the next tile's main loop hides an epilogue
    even_rows: ClassVar[bool] = False  # whether tiles divide the panels evenly, and so may have fewer

    def __post_init__(self) -> None:
        available = self.available_bytes
        rules = {
            "strips must be 1 or 2": self.strips in (1, 2),
            f"a stage's K must divide {SPLIT_K_UNIT}": SPLIT_K_UNIT % self.stage_k == 0,
            "the ring needs two stages": self.stages >= 2,
            **self.rules(),
            f"{self.stages} stages of {self.x_bytes} + {self.weight_bytes} bytes exceed {available}": (
                self.shared_bytes <= available
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"{self!r} is impossible: {rule}")

    @abstractmethod
    def rules(self) -> dict[str, bool]: ...

    @abstractmethod
    def step_nanoseconds(self, resident: int, panels: float) -> float:
        """An SM's time for 16 k of one block, when it has this many blocks and each this many panels."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def max_split(self) -> int: ...

    @property
    def available_bytes(self) -> int:
        return self.sm_shared_bytes // self.ctas_per_sm - RESERVED_PER_CTA

    @property
    def ctas(self) -> int:
        """That share the tile and divide its rows."""
        return 1

    @property
    def panels(self) -> int:
        return self.rows // PANEL_ROWS

    @property
    def stage_k(self) -> int:
        return CHUNK_K * self.chunks

    @property
    def x_chunk_bytes(self) -> int:
        return self.tokens * CHUNK_K * 2

    @property
    def x_bytes(self) -> int:
        return self.chunks * self.x_chunk_bytes

    @property
    def weight_bytes(self) -> int:
        """A stage's room for them. Formats with fewer scales leave its end unused."""
        return self.panels // self.ctas * self.chunks * CHUNK_BYTES

    @property
    def ring_bytes(self) -> int:
        return self.stages * (self.x_bytes + self.weight_bytes)

    @property
    def warp_tokens(self) -> int:
        """Whose sums one warp finishes."""
        return self.tokens

    @property
    def acc_registers(self) -> int:
        """Accumulator registers in each thread."""
        return self.strips * self.warp_tokens // 2

    @property
    def consumer_threads(self) -> int:
        """Of a block, that hold the tile's sums."""
        return self.tokens * self.rows // self.ctas // self.acc_registers

    @property
    def takes_experts(self) -> bool:
        """Beside the most sums, no register is left for finding them."""
        return self.acc_registers <= 144

    @property
    def takes_any_epilogue(self) -> bool:
        """With the most sums, registers allow NVFP4 results only from a plain fused call on NVFP4 weights."""
        return self.acc_registers < 192

    def takes(self, format: str) -> bool:
        """Whether it has the registers to decode these weights."""
        return True

    @property
    def ring_holds_accumulators(self) -> bool:
        """The parts of a split are added up in the ring's memory."""
        return 4 * self.acc_registers * self.consumer_threads <= self.ring_bytes

    def __str__(self) -> str:
        return f"{self.tokens}x{self.rows}x{self.stage_k}"


@dataclass(frozen=True)
class SpecialisedTile(Tile):
    """Of a persistent kernel whose warps have roles, and which splits K across a cluster."""

    producer_warps: ClassVar[int]  # in each of which one thread starts asynchronous work
    producer_registers: ClassVar[int]

    @property
    def shared_bytes(self) -> int:
        return self.ring_bytes + self.stages * STAGE_BARRIER_BYTES

    @property
    def max_split(self) -> int:
        return MAX_SPLIT_K if self.ring_holds_accumulators and self.ctas == 1 else 1

    @property
    def register_split(self) -> tuple[int, int] | tuple[None, None]:
        """Registers for the lone warps and for those with sums, where equal shares are too few."""
        if self.acc_registers <= 64 or self.consumer_threads * self.ctas_per_sm <= WARPGROUP:
            return None, None
        equal = _SM_REGISTERS // self.ctas_per_sm // (self.consumer_threads + WARPGROUP) // 8 * 8
        spare = (equal - self.producer_registers) * WARPGROUP // self.consumer_threads // 8 * 8
        return self.producer_registers, equal + spare

    @property
    def threads(self) -> int:
        """Only a whole warpgroup can hand its registers over."""
        return self.consumer_threads + (WARPGROUP if self.register_split[0] else 32 * self.producer_warps)


@dataclass(frozen=True)
class BlockScaledTile(SpecialisedTile):
    """x stays quantized. A stage holds its codes for every chunk, and then its scales.

    In a `wide` tile the tensor core takes a byte for each code, and so 32 k at a time.
    """

    wide: bool = False

    layout: ClassVar[WeightLayout]
    l2_bytes_per_nanosecond: ClassVar[float]  # into one SM, while all are fetching
    products_per_nanosecond: ClassVar[float]  # of one SM

    def widened(self) -> "BlockScaledTile":
        """With stages half as long, and as many as fit."""
        tile = replace(self, wide=True, chunks=max(self.chunks // 2, 1), stages=2)
        spare = (tile.available_bytes - tile.shared_bytes) // (
            tile.x_bytes + tile.weight_bytes + STAGE_BARRIER_BYTES
        )
        return replace(tile, stages=2 + spare)

    @property
    def steps(self) -> int:
        """Instructions along a chunk."""
        return 2 if self.wide else 1

    @property
    def x_code_bytes(self) -> int:
        """For a chunk. Blocks that share a tile divide the codes, but each has all the scales."""
        return self.tokens // self.ctas * ROW_CODE_BYTES * self.steps

    @property
    def x_scale_rows(self) -> int:
        return -(-self.tokens // self.layout.rows) * self.layout.rows

    @property
    def x_scale_bytes(self) -> int:
        return self.x_scale_rows * ROW_SCALE_BYTES

    @property
    def x_chunk_bytes(self) -> int:
        return self.x_code_bytes + self.x_scale_bytes

    def step_nanoseconds(self, resident: int, panels: float) -> float:
        multiplying = 16 * self.steps * self.tokens * self.rows / self.ctas / self.products_per_nanosecond
        fetching = (self.x_bytes + self.weight_bytes) * 16 / self.stage_k / self.l2_bytes_per_nanosecond
        return max(multiplying, fetching)
