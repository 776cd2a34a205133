"""The kernels that lay out weights and x for a tensor core."""

from dataclasses import dataclass
from typing import NamedTuple

from nvfp4.cuda_kernels.host.layouts.slabs import FRAGMENTS, WeightLayout
from nvfp4.cuda_kernels.host.specs.common import Rows
from nvfp4.cuda_kernels.runtime.signature import F32, U32, KernelSpec, Pointer


class ArrangeArguments(NamedTuple):
    codes: Pointer
    scales: Pointer
    codes_out: Pointer  # [a block's tokens][chunk][slab codes], or two of those for codes in bytes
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

    layout: WeightLayout
    grouped: bool = False
    format: str = "nvfp4"

    builder = "nvfp4.cuda_kernels.pack.x_slabs:build"
    arguments = ArrangeArguments

    @property
    def name(self) -> str:
        return f"nvfp4_{'grouped_' * self.grouped}arrange_{self.format}_{self.layout.name}"


class RepackArguments(NamedTuple):
    packed: Pointer
    codes0: Pointer  # of the weight, or of gate
    scales0: Pointer
    codes1: Pointer  # of up; 0 for a single weight
    scales1: Pointer
    largest_scale: Pointer  # a zeroed word, raised to any scale byte that has its sign set
    n: U32
    k: U32
    scale_bytes: U32  # that the row-major scales have for each 64 k


@dataclass(frozen=True)
class Repack(KernelSpec):
    """A block converts one chunk of one panel, in either direction."""

    direction: str  # "pack" or "unpack"
    layout: WeightLayout = FRAGMENTS

    arguments = RepackArguments

    @property
    def builder(self) -> str:
        module = "weights_slabs" if self.layout.block_scaled else "weights_fragments"
        return f"nvfp4.cuda_kernels.pack.{module}:build"

    @property
    def name(self) -> str:
        return f"nvfp4_{self.direction}_{self.layout.format}_{self.layout.name}"

    @property
    def threads(self) -> int:
        return 32 if self.layout.block_scaled else 64
