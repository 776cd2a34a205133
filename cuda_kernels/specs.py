"""Each kernel's compile-time choices and run-time arguments: the contract between host and device code."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from nvfp4.cuda_kernels.runtime.signature import F32, U32, U64, KernelSpec, Pointer, TensorMap
from nvfp4.cuda_kernels.runtime.toolchain import capability
from nvfp4.cuda_kernels.tiles import Tile
from nvfp4.reference.slabs import FRAGMENTS, Layout

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
EXCHANGE_BYTES = 8  # of shared memory for each thread, where two warps share an NVFP4 block


@cache
def has_dependent_launch(target: str) -> bool:
    return capability(target)[0] >= 9


@dataclass(frozen=True)
class Epilogue:
    """What becomes of the sums.

    Attributes:
        op: "gemm", "gate_up" or "gate_up_swiglu".
        dtype: of the results.
        plain: there is no bias, limit, alpha or beta, so their instructions are left out.
        aligned: N is even and the results are aligned, so two columns can go in one store.
        recipe: for a `dtype` of "nvfp4".
        native: whether that rounds with Blackwell's own conversions.
    """

    op: str
    dtype: str
    plain: bool = True
    aligned: bool = True
    recipe: str = ""
    native: bool = False


class MatmulArguments(NamedTuple):
    """What every architecture's kernel takes, after those that say where its operands are."""

    out0: Pointer
    out1: Pointer  # gate_up's second result
    bias: Pointer  # float32 [expert][weight, or gate and up][N]; 0 for none
    x_multiplier: Pointer  # 0 for float x
    multiplier0: F32  # of the weight, or of gate
    multiplier1: F32  # of the weight, or of up
    limit: F32
    alpha: F32
    beta: F32
    m: U32
    n: U32
    k: U32
    token_tiles: U32  # with experts, the most that there can be
    row_tiles: U32
    band: U32  # token tiles that pass over the weights together
    # With experts:
    offsets: Pointer
    multipliers: Pointer  # float32 [E, 2], in place of the two above
    experts: U32
    expert_slabs: U32  # along the rows
    x_multiplier_stride: U32  # 0 if they share one
    zeroed_end: U32  # the rows from the last group's end to this one are set to zero
    # With NVFP4 results, whose codes go to out0 and out1:
    out_scales0: Pointer
    out_scales1: Pointer
    out_global_pointer: Pointer
    out_global_value: F32
    out_global_stride: U32
    out_reciprocal: U32  # whether the recipe wants the other kind of global
    zero_scale: U32  # the recipe's for a block of zeros


class Sm80Arguments(NamedTuple):
    x: Pointer
    x_pitch: U64
    weights: Pointer
    panels: U32
    split_k: U32
    matmul: MatmulArguments


class Sm90Arguments(NamedTuple):
    x_map: TensorMap
    weight_map: TensorMap
    matmul: MatmulArguments


class BlockScaledArguments(NamedTuple):
    weight_map: TensorMap
    x_codes: Pointer  # as `Arrange` leaves them
    x_scales: Pointer
    matmul: MatmulArguments


@dataclass(frozen=True)
class Matmul(KernelSpec):
    """The kernel of the tile's architecture. Only the portable one reads more than one layout."""

    tile: Tile
    x_dtype: str
    epilogue: Epilogue
    layout: Layout = FRAGMENTS
    grouped: bool = False

    @property
    def builder(self) -> str:
        return f"nvfp4.cuda_kernels.{self.tile.kernel}:build"

    @property
    def arguments(self) -> type:
        return {"sm80": Sm80Arguments, "sm90": Sm90Arguments}.get(self.tile.kernel, BlockScaledArguments)

    @property
    def name(self) -> str:
        op = "grouped_" * self.grouped + self.epilogue.op
        return f"nvfp4_{self.tile.kernel}_{op}_{self.tile}_{self.x_dtype}_{self.epilogue.dtype}"

    @property
    def threads(self) -> int:
        return self.tile.threads

    @property
    def blocks_per_sm(self) -> int:
        """Quantizing two halves would spill in the registers that the smallest tiles are held to."""
        halves = self.epilogue.dtype == "nvfp4" and self.epilogue.op != "gate_up_swiglu"
        return 1 if halves and self.tile.strips == 1 else self.tile.blocks_per_sm

    @property
    def shared_bytes(self) -> int:
        if self.epilogue.dtype == "nvfp4" and self.tile.strips == 1:
            return self.exchange_offset + EXCHANGE_BYTES * self.threads
        return self.tile.shared_bytes

    @property
    def exchange_offset(self) -> int:
        return -(-self.tile.shared_bytes // 16) * 16


class Scalar(NamedTuple):
    """A float32 that is read from `pointer` on the GPU, or is `value` if that is 0."""

    pointer: int
    value: F32
    stride: int = 0  # to the next expert's, if each has its own


class Rows(NamedTuple):
    """Of x [M, K], for the elementwise kernels' grouped forms."""

    offsets: Pointer = 0
    experts: U32 = 1
    m: U32 = 0
    row_blocks: U32 = 0


class AmaxArguments(NamedTuple):
    x: Pointer
    maxima: Pointer  # zeroed words, for the bits of each expert's largest finite |x|, then the largest of all
    blocks: U64
    rows: Rows


@dataclass(frozen=True)
class Amax(KernelSpec):
    dtype: str
    grouped: bool = False

    builder = "nvfp4.cuda_kernels.quantize:build_amax"
    arguments = AmaxArguments

    @property
    def name(self) -> str:
        return f"nvfp4_{'grouped_' * self.grouped}amax_{self.dtype}"


class QuantizeArguments(NamedTuple):
    x: Pointer
    codes: Pointer
    scales: Pointer
    blocks: U64
    source_pointer: Pointer
    source_value: F32
    source_stride: U32
    source: U32  # what that scalar is: one of the three below
    global_out: Pointer  # receives the global scale, or each expert's, unless 0
    rows: Rows


FROM_AMAX, FROM_GLOBAL, FROM_RECIPROCAL = range(3)


@dataclass(frozen=True)
class Quantize(KernelSpec):
    dtype: str
    recipe: str
    native: bool = False  # whether to round with Blackwell's own conversions
    grouped: bool = False

    builder = "nvfp4.cuda_kernels.quantize:build_quantize"
    arguments = QuantizeArguments

    @property
    def name(self) -> str:
        return f"nvfp4_{'grouped_' * self.grouped}quantize_{self.recipe}_{self.dtype}"


class DequantizeArguments(NamedTuple):
    codes: Pointer
    scales: Pointer
    out: Pointer
    words: U64  # of 8 codes
    global_pointer: Pointer
    global_value: F32
    global_stride: U32
    divide: U32
    multiplier_out: Pointer  # unless 0, global scales are not applied, but left here for an epilogue
    rows: Rows


@dataclass(frozen=True)
class Dequantize(KernelSpec):
    dtype: str
    grouped: bool = False

    builder = "nvfp4.cuda_kernels.dequantize:build"
    arguments = DequantizeArguments
    words_per_thread = 4  # loaded together, to keep enough bytes in flight

    @property
    def name(self) -> str:
        return f"nvfp4_{'grouped_' * self.grouped}dequantize_{self.dtype}"


class ArrangeArguments(NamedTuple):
    codes: Pointer
    scales: Pointer
    codes_out: Pointer  # [a block's tokens][chunk][slab codes]
    scales_out: Pointer  # [token tile][chunk][slab scales]
    global_pointer: Pointer
    global_value: F32
    global_stride: U32
    divide: U32
    multiplier_out: Pointer  # receives the global scales as factors
    k: U32
    token_tiles: U32
    tokens: U32  # in a tile
    block_tokens: U32  # whose codes one block takes
    scale_rows: U32  # in a tile, padding included
    rows: Rows


@dataclass(frozen=True)
class Arrange(KernelSpec):
    """Quantized x to slabs. K is padded to whole units of a split, and M to whole tiles."""

    layout: Layout
    grouped: bool = False

    builder = "nvfp4.cuda_kernels.slabs:build_arrange"
    arguments = ArrangeArguments

    @property
    def name(self) -> str:
        return f"nvfp4_{'grouped_' * self.grouped}arrange_{self.layout.name}"


class NarrowArguments(NamedTuple):
    x: Pointer
    out: Pointer
    blocks: U64


@dataclass(frozen=True)
class Narrow(KernelSpec):
    dtype: str

    builder = "nvfp4.cuda_kernels.narrow:build"
    arguments = NarrowArguments

    @property
    def name(self) -> str:
        return f"nvfp4_narrow_{self.dtype}"


class RepackArguments(NamedTuple):
    packed: Pointer
    codes0: Pointer  # of the weight, or of gate
    scales0: Pointer
    codes1: Pointer  # of up; 0 for a single weight
    scales1: Pointer
    largest_scale: Pointer  # a zeroed word, raised to any scale byte that has its sign set
    n: U32
    k: U32


@dataclass(frozen=True)
class Repack(KernelSpec):
    """A block converts one chunk of one panel, in either direction."""

    direction: str  # "pack" or "unpack"
    layout: Layout = FRAGMENTS

    arguments = RepackArguments

    @property
    def builder(self) -> str:
        return "nvfp4.cuda_kernels." + ("slabs:build_repack" if self.layout.native else "repack:build")

    @property
    def name(self) -> str:
        return f"nvfp4_{self.direction}_{self.layout.name}"

    @property
    def threads(self) -> int:
        return 32 if self.layout.native else 64


MAX_ROUTED_EXPERTS = 8192  # whose counters fit in any card's shared memory


class SortArguments(NamedTuple):
    ids: Pointer
    rows: Pointer  # receives each slot's row
    offsets: Pointer
    slots: U32
    experts: U32


@dataclass(frozen=True)
class Sort(KernelSpec):
    id_bytes: int

    builder = "nvfp4.cuda_kernels.routing:build_sort"
    arguments = SortArguments
    threads = 1024
    shared_bytes = 4 * (MAX_ROUTED_EXPERTS + 32)

    @property
    def name(self) -> str:
        return f"nvfp4_sort_int{8 * self.id_bytes}"


class GatherArguments(NamedTuple):
    x: Pointer
    out: Pointer
    rows: Pointer
    end: Pointer  # to the last expert's end row; 0 to fill the rows of skipped slots too
    tokens: U32
    top_k: U32
    pieces: U32  # in a row


@dataclass(frozen=True)
class Gather(KernelSpec):
    piece_bytes: int

    builder = "nvfp4.cuda_kernels.routing:build_gather"
    arguments = GatherArguments

    @property
    def name(self) -> str:
        return f"nvfp4_gather_{self.piece_bytes}"


class CombineArguments(NamedTuple):
    results: Pointer
    weights: Pointer
    out: Pointer
    rows: Pointer
    end: Pointer
    tokens: U32
    top_k: U32
    pieces: U32


@dataclass(frozen=True)
class Combine(KernelSpec):
    dtype: str
    weights_dtype: str
    piece_values: int  # 1, or 16 bytes of them

    builder = "nvfp4.cuda_kernels.routing:build_combine"
    arguments = CombineArguments

    @property
    def name(self) -> str:
        return f"nvfp4_combine_{self.piece_values}_{self.dtype}_{self.weights_dtype}"
