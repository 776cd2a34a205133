"""Each kernel's compile-time choices and run-time arguments: the contract between host and device code."""

from dataclasses import dataclass
from typing import NamedTuple

from nvfp4.cuda_kernels.runtime.signature import F32, U32, U64, KernelSpec, Pointer, TensorMap
from nvfp4.cuda_kernels.runtime.toolchain import capability
from nvfp4.cuda_kernels.tiles import Tile

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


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
    x_map: TensorMap
    weight_map: TensorMap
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


@dataclass(frozen=True)
class HopperMatmul(KernelSpec):
    tile: Tile
    x_dtype: str
    epilogue: Epilogue

    builder = "nvfp4.cuda_kernels.sm90:build"
    arguments = MatmulArguments

    @property
    def name(self) -> str:
        return f"nvfp4_sm90_{self.epilogue.op}_{self.tile}_{self.x_dtype}_{self.epilogue.dtype}"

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
    """A block of 64 threads converts one chunk, in either direction."""

    direction: str  # "pack" or "unpack"

    builder = "nvfp4.cuda_kernels.repack:build"
    arguments = RepackArguments

    @property
    def name(self) -> str:
        return f"nvfp4_{self.direction}"

    @property
    def threads(self) -> int:
        return 64
