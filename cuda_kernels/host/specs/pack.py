"""The specs and arguments of the kernels that lay out weights and x for a tensor core."""

from dataclasses import dataclass
from typing import NamedTuple

from nvfp4.cuda_kernels.host.layouts.slabs import FRAGMENTS, WeightLayout
from nvfp4.cuda_kernels.host.specs.common import Rows
from nvfp4.cuda_kernels.runtime.signature import F32, U32, KernelSpec, Pointer


class ArrangeArguments(NamedTuple):
    codes: Pointer
    scales: Pointer
    codes_out: Pointer  # [a CTA's tokens][chunk][slab codes], or two of those for codes in bytes
    scales_out: Pointer  # [token tile][chunk][slab scales]
    global_pointer: Pointer
    global_value: F32
    global_stride: U32
    divide: U32  # whether decoding divides by the global scale
    multiplier_out: Pointer  # receives the global scales as factors
    k: U32
    token_tiles: U32
    tokens: U32  # the tokens in a tile
    block_tokens: U32  # the tokens whose codes one CTA takes
    scale_rows: U32  # the rows of scales in a tile, padding included
    rows: Rows


@dataclass(frozen=True)
class Arrange(KernelSpec):
    """The kernel that arranges quantized x as slabs, with K padded to whole split-K units and M to tiles."""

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
    codes0: Pointer  # the weight's row-major codes, or gate's
    scales0: Pointer
    codes1: Pointer  # up's codes, or 0 for a single weight
    scales1: Pointer
    largest_scale: Pointer  # a zeroed word, raised to any scale byte that has its sign set
    n: U32
    k: U32
    scale_bytes: U32  # the bytes of row-major scales for each 64 k
    index_offset0: U32 = 0  # See `fp8_panels.index_offset`.
    index_offset1: U32 = 0


@dataclass(frozen=True)
class Repack(KernelSpec):
    """The kernel that packs or unpacks weights. A CTA converts one chunk of one panel."""

    direction: str  # "pack" or "unpack"
    layout: WeightLayout = FRAGMENTS

    arguments = RepackArguments

    @property
    def builder(self) -> str:
        kind = "slabs" if self.layout.block_scaled else self.layout.compute or "fragments"
        return f"nvfp4.cuda_kernels.pack.weights_{kind}:build"

    @property
    def name(self) -> str:
        return f"nvfp4_{self.direction}_{self.layout.format}_{self.layout.name}"

    @property
    def threads(self) -> int:
        return 32 if self.layout.block_scaled else 64


class ExpandArguments(NamedTuple):
    packed: Pointer
    out: Pointer
    n: U32
    k: U32
    paired: U32
    part: U32  # of a pair: 0 for gate, and 1 for up
    global_value: F32
    divide: U32  # whether decoding divides by the global scale


@dataclass(frozen=True)
class Expand(KernelSpec):
    """The kernel that decodes one matrix of FRAGMENTS to floats. A CTA takes one chunk of one panel."""

    layout: WeightLayout
    dtype: str

    builder = "nvfp4.cuda_kernels.pack.expand:build"
    arguments = ExpandArguments
    threads = 64

    @property
    def name(self) -> str:
        return f"nvfp4_expand_{self.layout.format}_{self.dtype}"
