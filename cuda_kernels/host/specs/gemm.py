"""The GEMM kernels' compile-time choices and run-time arguments."""

from dataclasses import dataclass
from typing import NamedTuple

from nvfp4.cuda_kernels.host.layouts.slabs import WeightLayout
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.host.tiles.base import Quads
from nvfp4.cuda_kernels.runtime.signature import F32, U32, U64, KernelSpec, Pointer, TensorMap
from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.operations import Operation

EXCHANGE_BYTES = 8  # Each thread needs this much shared memory where two warps share an NVFP4 block.
QUARTER_BYTES = 32 * 16 + 64  # This holds a quarter of each lane's block, padded so that no banks conflict.
GATHERED_PANELS = 8  # A CTA with this many panels can store a token's NVFP4 scales as one 8-byte word.

# The `kind` of Blackwell's tensor-core instruction, by the formats of the weights and of x.
_MMA_KINDS = {
    ("nvfp4", "nvfp4"): "mxf4nvf4",
    ("mxfp4", "mxfp4"): "mxf4",
    ("mxfp4", "fp8"): "mxf8f6f4",
    ("fp4", "fp4"): "f8f6f4",
    ("fp4", "fp8"): "f8f6f4",
}


@dataclass(frozen=True)
class Epilogue:
    """What a kernel makes of its accumulators.

    Attributes:
        op: the operation, which says how many weights, which activation and how many results there are.
        dtype: the type of the results, or "nvfp4".
        plain: whether there is no bias and the activation has its default parameters, so that the
            instructions for those are left out.
        aligned: whether N is even and the results are aligned, so that two columns can go in one store.
        recipe: the recipe that NVFP4 results follow.
        hardware_cvt: whether NVFP4 results are rounded with Blackwell's own conversions.
    """

    op: Operation
    dtype: str
    plain: bool = True
    aligned: bool = True
    recipe: str = ""
    hardware_cvt: bool = False

    @property
    def quantizes(self) -> bool:
        return self.dtype == "nvfp4"

    def span_columns(self, strips: int) -> int:
        """Returns how many neighbouring columns, which make a *span*, a thread with these strips has."""
        return strips if self.op.weights == 2 else 2

    def stored_spans(self, strips: int) -> int:
        """Returns how many spans such a thread stores for each token."""
        return self.op.results if self.op.weights == 2 else strips


class GemmArguments(NamedTuple):
    """The arguments that every family's kernel takes, after those that say where its operands are."""

    out0: Pointer
    out1: Pointer  # gate_up's second result
    bias: Pointer  # float32 [expert][weight, or gate and up][N]; 0 for none
    x_multiplier: Pointer  # x's global scale; 0 for float x
    multiplier0: F32  # the global scale of the weight, or of gate
    multiplier1: F32  # the global scale of the weight, or of up
    parameter0: F32  # These three are the activation's, such as SwiGLU's limit, alpha and beta.
    parameter1: F32
    parameter2: F32
    m: U32
    n: U32
    k: U32
    token_tiles: U32  # With experts, this is the most that there can be.
    tile_tokens: U32  # how many tokens each tile takes, which a tile that `trims_tokens` must read here
    row_tiles: U32
    raster_group: U32  # how many token tiles pass over the weights together
    starts_cold: U32  # whether x is probably ready, and so should not queue behind the weights
    # These are for experts.
    offsets: Pointer
    multipliers: Pointer  # float32 [E, 2], in place of multiplier0 and multiplier1
    experts: U32
    expert_slabs: U32  # how many slabs lie along one expert's rows, or along those of dense weights
    x_multiplier_stride: U32  # 0 if the experts share one
    zeroed_end: U32  # The rows from the last group's end to this one are set to zero.
    sources: Pointer  # If this is not 0, it has x's token for each row, and the loader gathers those.
    # These are for NVFP4 results, whose codes go to out0 and out1.
    out_scales0: Pointer
    out_scales1: Pointer
    out_global_pointer: Pointer
    out_global_value: F32
    out_global_stride: U32
    out_reciprocal: U32  # whether the recipe wants the reciprocal of the global scale that was given
    zero_scale: U32  # the recipe's scale for a block of zeros
    # These are for quantized x that is read in place, whose global scale no other kernel has prepared.
    x_global_value: F32  # It stands in for x_multiplier if that is 0.
    x_divides: U32
    token_scales: Pointer  # float32 [M], only for `compute="fp8"`


class Sm80Arguments(NamedTuple):
    x: Pointer
    x_pitch: U64
    weights: Pointer
    panels: U32
    split_k: U32
    guesses: U32  # how many CTAs prefetch some of the first experts' weights
    gemm: GemmArguments


class Sm90Arguments(NamedTuple):
    x_map: TensorMap
    weight_map: TensorMap
    wider_map: TensorMap  # Its box has one more panel, for tiles that divide the panels evenly.
    x: Pointer  # These two are for gathering, which TMA cannot do.
    x_pitch: U64
    gemm: GemmArguments


class BlockScaledArguments(NamedTuple):
    weight_map: TensorMap
    scale_map: TensorMap  # It is read only where the weights' scales lie apart from their codes.
    x_map: TensorMap  # It has x's codes if they are read in place.
    x_codes: Pointer  # Otherwise they are here, as the `Arrange` kernel leaves them.
    x_scales: Pointer
    gemm: GemmArguments


class Sm100F16Arguments(NamedTuple):
    weight_map: TensorMap
    scale_map: TensorMap
    x_map: TensorMap
    gemm: GemmArguments


class Entry(NamedTuple):
    """Where a family's kernel is built, and what it takes. See `KernelSpec`."""

    builder: str
    arguments: type


@dataclass(frozen=True)
class Gemm(KernelSpec):
    """One compiled form of a family's kernel. `families.gemm_spec` makes it."""

    entry: Entry
    tile: Tile
    x_dtype: str  # For a block-scaled tile, this is x's format.
    epilogue: Epilogue
    layout: WeightLayout
    grouped: bool
    x_in_place: bool = False  # whether a block-scaled tile reads NVFP4 x as the caller has it
    decoder: str | None = None  # "bits", "cvt" or "cvt_f16"; None leaves the choice to the build
    one_multiply: bool = False  # whether NVFP4 is decoded with one multiply, and so with a `weight_shift`

    @property
    def builder(self) -> str:
        return self.entry.builder

    @property
    def arguments(self) -> type:
        return self.entry.arguments

    @property
    def name(self) -> str:
        op = "grouped_" * self.grouped + self.epilogue.op.name
        return (
            f"{self.layout.format}_{self.tile.family}_{op}_{self.tile}_{self.x_dtype}_{self.epilogue.dtype}"
        )

    @property
    def gathers(self) -> bool:
        """Says whether x's loader follows `sources`, if it is given any."""
        return self.grouped and self.tile.gathers

    @property
    def trims_tokens(self) -> bool:
        return self.tile.trims_tokens and not self.grouped

    @property
    def mma_kind(self) -> str:
        """The `kind` of the Blackwell instruction that multiplies these formats."""
        return _MMA_KINDS[self.layout.format, self.x_dtype]

    @property
    def panel_bytes(self) -> int:
        """The bytes of one panel in one pipeline stage."""
        return self.tile.chunks * self.layout.chunk_bytes

    @property
    def threads(self) -> int:
        return self.tile.threads

    @property
    def ctas_per_sm(self) -> int:
        # The heaviest NVFP4 epilogues would spill in the registers that the smallest tiles are held to.
        both = self.shares_blocks and self.epilogue.op.results == 2
        biased = self.tile.in_tensor_memory and self.epilogue.quantizes and not self.epilogue.plain
        return 1 if both or biased else self.tile.ctas_per_sm

    @property
    def quads(self) -> Quads:
        return self.tile.quads(self.epilogue.quantizes)

    @property
    def shares_blocks(self) -> bool:
        """Says whether each block of an NVFP4 result is divided between two warps."""
        return self.epilogue.quantizes and self.epilogue.span_columns(self.tile.strips) == 1

    @property
    def shared_bytes(self) -> int:
        if self.shares_blocks:
            return self.exchange_offset + EXCHANGE_BYTES * self.threads
        if self.gathers_scales:
            return self.scales_offset + self.tile.tokens * GATHERED_PANELS
        return self.scales_offset if self.transposes_in_memory else self.tile.shared_bytes

    @property
    def exchange_offset(self) -> int:
        """The offset in shared memory at which an NVFP4 epilogue's threads trade values."""
        return ceil_div(self.tile.shared_bytes, 16) * 16

    @property
    def scales_offset(self) -> int:
        """The offset in shared memory at which an NVFP4 epilogue gathers its block scales."""
        return self.exchange_offset + self.tile.consumer_threads // 32 * 4 * QUARTER_BYTES

    @property
    def transposes_in_memory(self) -> bool:
        """Says whether an NVFP4 epilogue forms its blocks in shared memory.

        Shuffles take five times the instructions, but not every tile has the room to do without them.
        """
        whole_panels = self.epilogue.quantizes and self.tile.strips == 2
        return whole_panels and self.scales_offset <= self.tile.available_bytes

    @property
    def gathers_scales(self) -> bool:
        """Says whether a token's eight NVFP4 scales leave in one store."""
        fits = self.tile.may_gather_scales and self.tile.panels // self.tile.ctas == GATHERED_PANELS
        return fits and self.epilogue.op.gated and self.transposes_in_memory
