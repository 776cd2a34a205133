"""The specs and arguments of the quantizer and the other kernels that convert values."""

from dataclasses import dataclass
from typing import NamedTuple

from nvfp4.cuda_kernels.host.specs.common import Rows
from nvfp4.cuda_kernels.runtime.signature import F32, U32, U64, KernelSpec, Pointer


class AmaxArguments(NamedTuple):
    x: Pointer
    maxima: Pointer  # zeroed words, for the bits of each expert's largest finite |x|, then the largest of all
    blocks: U64
    rows: Rows


@dataclass(frozen=True)
class Amax(KernelSpec):
    """The kernel that finds the largest magnitude of x, or of each expert's rows if it is `grouped`."""

    dtype: str
    grouped: bool = False

    builder = "nvfp4.cuda_kernels.quantize.quantize:build_amax"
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
    source: U32  # what that scalar is: FROM_AMAX, FROM_GLOBAL or FROM_RECIPROCAL
    global_out: Pointer  # receives the global scale, or each expert's, unless 0
    rows: Rows


FROM_AMAX, FROM_GLOBAL, FROM_RECIPROCAL = range(3)


@dataclass(frozen=True)
class Quantize(KernelSpec):
    """The kernel that quantizes x of one dtype by one recipe, to any format but NF4."""

    dtype: str
    recipe: str
    hardware_cvt: bool = False  # whether to round with Blackwell's own conversions
    grouped: bool = False

    builder = "nvfp4.cuda_kernels.quantize.quantize:build_quantize"
    arguments = QuantizeArguments

    @property
    def dependent(self) -> bool:
        """Says whether it is a dependent launch. On Blackwell it comes straight before a GEMM."""
        return self.hardware_cvt

    @property
    def name(self) -> str:
        return f"nvfp4_{'grouped_' * self.grouped}quantize_{self.recipe}_{self.dtype}"


@dataclass(frozen=True)
class Search(KernelSpec):
    """The kernel that quantizes weights of one dtype to NVFP4 by one recipe, with searched scales."""

    dtype: str
    recipe: str

    builder = "nvfp4.cuda_kernels.quantize.search:build"
    arguments = QuantizeArguments

    @property
    def name(self) -> str:
        return f"nvfp4_search_{self.recipe}_{self.dtype}"


class Fp8TokensArguments(NamedTuple):
    x: Pointer
    x_pitch: U64
    codes: Pointer
    pitch: U32  # the bytes of a row of codes, which is K padded to whole steps
    scales: Pointer  # receives a float32 for each token
    global_pointer: Pointer  # This and the next three are for x that is FP8 already.
    global_value: F32
    global_stride: U32
    divide: U32
    rows: Rows


@dataclass(frozen=True)
class Fp8Tokens(KernelSpec):
    """The kernel that prepares x, of a float dtype or "fp8", for `compute="fp8"`."""

    dtype: str
    warps: int

    builder = "nvfp4.cuda_kernels.quantize.tokens:build"
    arguments = Fp8TokensArguments

    @property
    def name(self) -> str:
        return f"fp8_tokens_{self.dtype}"

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def shared_bytes(self) -> int:
        return 4 * self.warps


class DequantizeArguments(NamedTuple):
    codes: Pointer
    scales: Pointer
    out: Pointer
    words: U64  # the number of values, divided by 8
    global_pointer: Pointer
    global_value: F32
    global_stride: U32
    divide: U32  # whether decoding divides by the global scale
    multiplier_out: Pointer  # Unless this is 0, global scales are not applied, but left here for an epilogue.
    rows: Rows


@dataclass(frozen=True)
class Dequantize(KernelSpec):
    """The kernel that turns any format but NF4 into floats."""

    dtype: str
    grouped: bool = False
    format: str = "nvfp4"
    words_per_thread: int = 4  # They are loaded together, to keep enough bytes in flight.

    builder = "nvfp4.cuda_kernels.quantize.dequantize:build"
    arguments = DequantizeArguments

    @property
    def name(self) -> str:
        return f"{self.format}_{'grouped_' * self.grouped}dequantize_{self.dtype}"


class Nf4Arguments(NamedTuple):
    values: Pointer
    codes: Pointer
    scales: Pointer
    size: U64  # the number of values
    global_pointer: Pointer = 0
    global_value: F32 = 1.0
    divide: U32 = 0


@dataclass(frozen=True)
class Nf4(KernelSpec):
    """The kernel that quantizes to NF4, or dequantizes it."""

    direction: str  # "quantize" or "dequantize"
    dtype: str

    builder = "nvfp4.cuda_kernels.quantize.nf4:build"
    arguments = Nf4Arguments

    @property
    def name(self) -> str:
        return f"nf4_{self.direction}_{self.dtype}"


class ConvertArguments(NamedTuple):
    x: Pointer  # the float32 inputs, or 0 to convert consecutive bit patterns
    out: Pointer
    first: U32  # the first of those bit patterns
    octets: U32  # the number of values, divided by 8


@dataclass(frozen=True)
class Convert(KernelSpec):
    """The kernel that only converts float32 to E2M1 or E4M3, so that the conversion can be checked."""

    format: str  # "e2m1" or "e4m3"
    hardware_cvt: bool

    builder = "nvfp4.cuda_kernels.quantize.conversion_probe:build"
    arguments = ConvertArguments

    @property
    def name(self) -> str:
        return f"nvfp4_convert_{self.format}"


class NarrowArguments(NamedTuple):
    x: Pointer
    out: Pointer
    blocks: U64


@dataclass(frozen=True)
class Narrow(KernelSpec):
    """The kernel that rounds float32 or float64 x to bfloat16."""

    dtype: str

    builder = "nvfp4.cuda_kernels.quantize.to_bfloat16:build"
    arguments = NarrowArguments

    @property
    def name(self) -> str:
        return f"nvfp4_narrow_{self.dtype}"
