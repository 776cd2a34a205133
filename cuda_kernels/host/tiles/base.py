"""What the tiles of all kernel families have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_BYTES, CHUNK_K, PANEL_ROWS
from nvfp4.cuda_kernels.host.layouts.slabs import ROW_CODE_BYTES, ROW_SCALE_BYTES, WeightLayout
from nvfp4.reference.arrays import ceil_div

SPLIT_K_UNIT = 256  # K is cut only at multiples of this, so the splits do not depend on the tile.
MAX_SPLIT_K = 8  # The splits form one cluster, and this is the largest that every card allows.
WARPGROUP = 128
STRIP_ROWS = PANEL_ROWS // 2
STAGE_BARRIER_BYTES = 16  # Each stage has a full and an empty barrier.
SPARSE_ROWS = 4  # When experts average no more rows than this, few have more than 8.

RESERVED_PER_CTA = 1024  # The driver keeps this much shared memory for each CTA.
SCHEDULERS = 4  # An SM has four, and each issues one warp's instruction a cycle.
_SM_REGISTERS = 65536
_WIDE_X_FORMATS = ("fp4", "fp8")  # Their instructions take a whole byte for each code.


def overlapped_time(a: float, b: float, overlap: float) -> float:
    """Returns the time of two things that run partly at once.

    That is their sum if `overlap` is 1, and it nears the larger of them as `overlap` grows.
    """
    return float((a**overlap + b**overlap) ** (1 / overlap))


class Quads(NamedTuple):
    """How a thread holds the accumulators of 8 tokens: a quad for each strip, of two rows by two tokens."""

    strips: int
    lane_step: int = 2  # the distance between the tokens of neighbouring lanes
    token_step: int = 1  # the distance between a quad's two tokens
    packed: bool = False  # whether the card has instructions for a pair of float32


@dataclass(frozen=True)
class Tile(ABC):
    """A rectangle of the result, and the pipeline that computes it. Its name is tokens x rows x a stage's k.

    Attributes:
        tokens: the rows of x. They are the N of the tensor-core instruction, and weights are its A operand.
        rows: the rows of weights, with gate and up counted separately.
        strips: how many strips of 16 rows each warp takes, 1 or 2.
        chunks: how many chunks of 64 k each pipeline stage holds.
        stages: how many stages the ring has.
        ctas_per_sm: how many CTAs must fit on one SM.
    """

    tokens: int
    rows: int
    strips: int
    chunks: int
    stages: int
    ctas_per_sm: int = 1

    family: ClassVar[str]  # the name of the kernel family that it belongs to
    sm_shared_bytes: ClassVar[int]  # the shared memory of an SM, on the smallest card that runs it
    overlaps_rounds: ClassVar[bool] = False  # whether the next tile's main loop hides an epilogue
    even_rows: ClassVar[bool] = False  # whether tiles divide the panels evenly, and so may have fewer
    in_tensor_memory: ClassVar[bool] = False  # whether tcgen05 makes its accumulators
    has_e4m3_cvt: ClassVar[bool] = False  # whether its epilogue always rounds block scales with `cvt`
    compute: ClassVar[str | None] = None  # as in `pack`
    box_chunks: ClassVar[int] = 1  # how many chunks of a token fill the 128 bytes of one swizzled row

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
    def rules(self) -> dict[str, bool]:
        """Returns this kind of tile's own rules, in words, and whether each holds."""

    @abstractmethod
    def step_nanoseconds(self, resident: int, panels: float) -> float:
        """Estimates the time for 16 k of one CTA, on an SM with `resident` CTAs of `panels` panels each."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def max_split(self) -> int:
        """The largest split-K that the tile allows."""

    @property
    def backend(self) -> str:
        """The name of the backend that its kernel was made for."""
        return self.family.partition("_")[0]

    @property
    def available_bytes(self) -> int:
        """The most shared memory that one CTA may have."""
        return self.sm_shared_bytes // self.ctas_per_sm - RESERVED_PER_CTA

    @property
    def ctas(self) -> int:
        """The number of CTAs that compute one tile. They divide its rows."""
        return 1

    @property
    def panels(self) -> int:
        return self.rows // PANEL_ROWS

    @property
    def stage_k(self) -> int:
        return CHUNK_K * self.chunks

    @property
    def x_chunk_bytes(self) -> int:
        return self.tokens * CHUNK_K * 2 // self.box_chunks

    @property
    def x_bytes(self) -> int:
        """The room for x in one stage."""
        return self.chunks * self.x_chunk_bytes

    @property
    def weight_bytes(self) -> int:
        """The room for weights in one stage. Formats with fewer scales leave its end unused."""
        return self.panels // self.ctas * self.chunks * CHUNK_BYTES

    @property
    def ring_bytes(self) -> int:
        return self.stages * (self.x_bytes + self.weight_bytes)

    @property
    def warp_tokens(self) -> int:
        """The number of tokens whose epilogue one warp runs."""
        return self.tokens

    def quads(self, quantizes: bool) -> Quads:
        """Returns how a thread holds its accumulators, for NVFP4 results or for floats."""
        return Quads(self.strips)

    @property
    def acc_registers(self) -> int:
        """The number of accumulators in each consumer thread."""
        return self.strips * self.warp_tokens // 2

    @property
    def consumer_threads(self) -> int:
        """The number of threads in one CTA that hold the tile's accumulators."""
        return self.tokens * self.rows // self.ctas // self.acc_registers

    @property
    def takes_experts(self) -> bool:
        """This is false above 144 accumulators a thread, where looking up the expert would spill."""
        return self.acc_registers <= 144

    @property
    def gathers(self) -> bool:
        """Says whether the loader can gather an expert's rows from unsorted 16-bit tokens."""
        return False

    @property
    def trims_tokens(self) -> bool:
        """Says whether a dense GEMM's tiles share the tokens evenly, and copy only their share.

        TMA takes far longer to fill a row past x's end with zeros than to copy one.
        """
        return False

    @property
    def takes_any_epilogue(self) -> bool:
        """This is false at 192 accumulators a thread, where a heavy epilogue would spill.

        An epilogue is heavy if it makes NVFP4 results, unless it is a plain gated one on NVFP4 weights.
        """
        return self.acc_registers < 192

    @property
    def may_gather_scales(self) -> bool:
        """Says whether a CTA can collect a token's NVFP4 scales in shared memory, to store them together."""
        return False

    @property
    def ring_holds_accumulators(self) -> bool:
        """Says whether the ring is large enough for split-K, which adds the accumulators up there."""
        return 4 * self.acc_registers * self.consumer_threads <= self.ring_bytes

    def takes(self, format: str) -> bool:
        """Says whether the tile has the registers to decode weights of this format."""
        return True

    def suits(self, m: int, experts: int, format: str) -> bool:
        """Says whether the planner should consider the tile for `m` tokens. A dense GEMM has 0 experts."""
        if not self.takes(format) or (experts and not self.takes_experts):
            return False
        # A tile of 8 tokens is nearly all decoding, so two of them are twice the work of one of 16.
        return self.tokens > 8 or m <= max(8, SPARSE_ROWS * experts)

    def for_x(self, x_format: str | None) -> "Tile":
        """Returns the form of this tile that multiplies x of this format. None stands for floats."""
        return self

    def __str__(self) -> str:
        return f"{self.tokens}x{self.rows}x{self.stage_k}"


@dataclass(frozen=True)
class SpecialisedTile(Tile):
    """A tile of a persistent, warp-specialised kernel, which splits K across a cluster."""

    producer_warps: ClassVar[int]  # One thread of each starts asynchronous work.
    producer_registers: ClassVar[int]

    @property
    def prepared_stages(self) -> int:
        """The stages of a second ring, for work on an operand between its copy and its product."""
        return 0

    @property
    def shared_bytes(self) -> int:
        return self.ring_bytes + (self.stages + self.prepared_stages) * STAGE_BARRIER_BYTES

    @property
    def max_split(self) -> int:
        return MAX_SPLIT_K if self.ring_holds_accumulators and self.ctas == 1 else 1

    @property
    def register_split(self) -> tuple[int, int] | tuple[None, None]:
        """The registers of a producer thread and of a consumer thread, or None where equal shares will do."""
        if self.acc_registers <= 64 or self.consumer_threads * self.ctas_per_sm <= WARPGROUP:
            return None, None
        return self.producer_registers, self.consumer_registers(WARPGROUP)

    def consumer_registers(self, givers: int, kept: int | None = None) -> int:
        """Returns a consumer thread's registers, once `givers` threads have handed over all but `kept`."""
        kept = kept or self.producer_registers
        equal = _SM_REGISTERS // self.ctas_per_sm // (self.consumer_threads + givers) // 8 * 8
        return equal + (equal - kept) * givers // self.consumer_threads // 8 * 8

    @property
    def threads(self) -> int:
        # Only a whole warpgroup can hand its registers over.
        return self.consumer_threads + (WARPGROUP if self.register_split[0] else 32 * self.producer_warps)


@dataclass(frozen=True)
class BlockScaledTile(SpecialisedTile):
    """A tile whose x stays quantized. A stage holds x's codes for every chunk, and then its scales.

    In a `wide` tile the tensor core takes a byte for each code, and so 32 k at a time.
    """

    wide: bool = False

    layout: ClassVar[WeightLayout]
    l2_bytes_per_nanosecond: ClassVar[float]  # what one SM gets, while all are fetching
    products_per_nanosecond: ClassVar[float]  # what one SM's tensor cores do

    def for_x(self, x_format: str | None) -> "BlockScaledTile":
        """A wide form has stages half as long, and as many of them as fit."""
        if x_format not in _WIDE_X_FORMATS:
            return self
        tile = replace(self, wide=True, chunks=max(self.chunks // 2, 1), stages=2)
        stage_bytes = tile.x_bytes + tile.weight_bytes + 2 * STAGE_BARRIER_BYTES
        return replace(tile, stages=2 + (tile.available_bytes - tile.shared_bytes) // stage_bytes)

    @property
    def prepared_stages(self) -> int:
        return self.stages

    @property
    def steps(self) -> int:
        """The number of tensor-core instructions along one chunk."""
        return 2 if self.wide else 1

    @property
    def x_code_bytes(self) -> int:
        """The bytes of x's codes in one chunk. CTAs that share a tile divide them, but not the scales."""
        return self.tokens // self.ctas * ROW_CODE_BYTES * self.steps

    @property
    def x_scale_rows(self) -> int:
        """The rows of x's scales, which are padded to whole slabs."""
        return ceil_div(self.tokens, self.layout.rows) * self.layout.rows

    @property
    def x_scale_bytes(self) -> int:
        return self.x_scale_rows * ROW_SCALE_BYTES

    @property
    def x_chunk_bytes(self) -> int:
        return self.x_code_bytes + self.x_scale_bytes

    @property
    def x_bytes(self) -> int:
        """Codes that are read in place are swizzled in groups of 8 rows, so each stage starts on one."""
        group = 8 * self.chunks * ROW_CODE_BYTES
        return ceil_div(super().x_bytes, group) * group

    def step_nanoseconds(self, resident: int, panels: float) -> float:
        multiplying = 16 * self.steps * self.tokens * self.rows / self.ctas / self.products_per_nanosecond
        fetching = (self.x_bytes + self.weight_bytes) * 16 / self.stage_k / self.l2_bytes_per_nanosecond
        return max(multiplying, fetching)
