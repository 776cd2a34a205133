"""Each kernel's compile-time choices and run-time arguments: the contract between host and device code."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from nvfp4.cuda_kernels.runtime.signature import F32, U32, U64, KernelSpec, Pointer, TensorMap
from nvfp4.cuda_kernels.runtime.toolchain import capability
from nvfp4.cuda_kernels.tiles import Tile
from nvfp4.reference.slabs import FRAGMENTS, Layout

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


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
    """

    op: str
    dtype: str
    plain: bool = True
    aligned: bool = True


class MatmulArguments(NamedTuple):
    """What every architecture's kernel takes, after those that say where its operands are."""

    out0: Pointer
    out1: Pointer  # gate_up's second result
    bias: Pointer  # float32 [N], or [2, N] for a pair; 0 for none
    x_multiplier: Pointer  # 0 for float x
    multiplier0: F32  # of the weight, or of gate
    multiplier1: F32  # of the weight, or of up
    limit: F32
    alpha: F32
    beta: F32
    m: U32
    n: U32
    k: U32
    token_tiles: U32
    row_tiles: U32
    band: U32  # token tiles that pass over the weights together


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

    @property
    def builder(self) -> str:
        return f"nvfp4.cuda_kernels.{self.tile.kernel}:build"

    @property
    def arguments(self) -> type:
        return {"sm80": Sm80Arguments, "sm90": Sm90Arguments}.get(self.tile.kernel, BlockScaledArguments)

    @property
    def name(self) -> str:
        return f"nvfp4_{self.tile.kernel}_{self.epilogue.op}_{self.tile}_{self.x_dtype}_{self.epilogue.dtype}"

    @property
    def threads(self) -> int:
        return self.tile.threads

    @property
    def blocks_per_sm(self) -> int:
        return self.tile.blocks_per_sm

    @property
    def shared_bytes(self) -> int:
        return self.tile.shared_bytes


class Scalar(NamedTuple):
    """A float32 that is read from `pointer` on the GPU, or is `value` if that is 0."""

    pointer: int
    value: float


class AmaxArguments(NamedTuple):
    x: Pointer
    maxima: Pointer  # two zeroed words, for the bits of the largest finite |x| and of the largest of all
    blocks: U64


@dataclass(frozen=True)
class Amax(KernelSpec):
    dtype: str

    builder = "nvfp4.cuda_kernels.quantize:build_amax"
    arguments = AmaxArguments

    @property
    def name(self) -> str:
        return f"nvfp4_amax_{self.dtype}"


class QuantizeArguments(NamedTuple):
    x: Pointer
    codes: Pointer
    scales: Pointer
    blocks: U64
    source_pointer: Pointer
    source_value: F32
    source: U32  # what that scalar is: one of the three below
    global_out: Pointer  # receives the global scale, unless 0


FROM_AMAX, FROM_GLOBAL, FROM_RECIPROCAL = range(3)


@dataclass(frozen=True)
class Quantize(KernelSpec):
    dtype: str
    recipe: str
    native: bool = False  # whether to round with Blackwell's own conversions

    builder = "nvfp4.cuda_kernels.quantize:build_quantize"
    arguments = QuantizeArguments

    @property
    def name(self) -> str:
        return f"nvfp4_quantize_{self.recipe}_{self.dtype}"


class DequantizeArguments(NamedTuple):
    codes: Pointer
    scales: Pointer
    out: Pointer
    words: U64  # of 8 codes
    global_pointer: Pointer
    global_value: F32
    divide: U32
    multiplier_out: Pointer  # unless 0, the global scale is not applied, but left here for an epilogue


@dataclass(frozen=True)
class Dequantize(KernelSpec):
    dtype: str

    builder = "nvfp4.cuda_kernels.dequantize:build"
    arguments = DequantizeArguments
    words_per_thread = 4  # loaded together, to keep enough bytes in flight

    @property
    def name(self) -> str:
        return f"nvfp4_dequantize_{self.dtype}"


class ArrangeArguments(NamedTuple):
    codes: Pointer
    scales: Pointer
    codes_out: Pointer  # [a block's tokens][chunk][slab codes]
    scales_out: Pointer  # [token tile][chunk][slab scales]
    global_pointer: Pointer
    global_value: F32
    divide: U32
    multiplier_out: Pointer  # receives the global scale as a factor
    m: U32
    k: U32
    token_tiles: U32
    tokens: U32  # in a tile
    block_tokens: U32  # whose codes one block takes
    scale_rows: U32  # in a tile, padding included


@dataclass(frozen=True)
class Arrange(KernelSpec):
    """Quantized x to slabs. K is padded to whole units of a split, and M to whole tiles."""

    layout: Layout

    builder = "nvfp4.cuda_kernels.slabs:build_arrange"
    arguments = ArrangeArguments

    @property
    def name(self) -> str:
        return f"nvfp4_arrange_{self.layout.name}"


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
