"""The matrix products."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, wraps
from typing import Any, NamedTuple

from nvfp4.cuda_kernels.host.layouts.slabs import FRAGMENTS, WeightLayout
from nvfp4.cuda_kernels.host.tiles import Tile
from nvfp4.cuda_kernels.runtime.signature import F32, U32, U64, KernelSpec, Pointer, TensorMap

EXCHANGE_BYTES = 8  # of shared memory for each thread, where two warps share an NVFP4 block
QUARTER_BYTES = 32 * 16 + 64  # a quarter of each lane's block, padded so that no banks conflict
GATHERED_PANELS = 8  # of a block that gathers its NVFP4 scales, so that a token has one store of them


@dataclass(frozen=True)
class Epilogue:
    """What becomes of the sums.

    Attributes:
        op: "gemm", "gate_up" or "gate_up_swiglu".
        dtype: of the results.
        plain: there is no bias, limit, alpha or beta, so their instructions are left out.
        aligned: N is even and the results are aligned, so two columns can go in one store.
        recipe: for a `dtype` of "nvfp4".
        hardware_cvt: whether that rounds with Blackwell's own conversions.
    """

    op: str
    dtype: str
    plain: bool = True
    aligned: bool = True
    recipe: str = ""
    hardware_cvt: bool = False


class GemmArguments(NamedTuple):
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
    raster_group: U32  # token tiles that pass over the weights together
    # With experts:
    offsets: Pointer
    multipliers: Pointer  # float32 [E, 2], in place of the two above
    experts: U32
    expert_slabs: U32  # along the rows, also of dense weights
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
    guesses: U32  # blocks that prefetch some of the first experts' weights
    gemm: GemmArguments


class Sm90Arguments(NamedTuple):
    x_map: TensorMap
    weight_map: TensorMap
    wider_map: TensorMap  # with a panel more, for tiles that divide the panels evenly
    gemm: GemmArguments


class BlockScaledArguments(NamedTuple):
    weight_map: TensorMap
    scale_map: TensorMap  # where the weights' scales lie apart from their codes
    x_codes: Pointer  # as `Arrange` leaves them
    x_scales: Pointer
    gemm: GemmArguments


@dataclass(frozen=True)
class Gemm(KernelSpec):
    """The kernel of the tile's architecture. Only the portable one reads more than one layout."""

    tile: Tile
    x_dtype: str  # or its format, for a block-scaled tile
    epilogue: Epilogue
    layout: WeightLayout = FRAGMENTS
    grouped: bool = False

    @property
    def builder(self) -> str:
        return f"nvfp4.cuda_kernels.gemm.{self.tile.kernel}:build"

    @property
    def arguments(self) -> type:
        return {"sm80": Sm80Arguments, "sm90": Sm90Arguments}.get(self.tile.kernel, BlockScaledArguments)

    @property
    def name(self) -> str:
        op = "grouped_" * self.grouped + self.epilogue.op
        return (
            f"{self.layout.format}_{self.tile.kernel}_{op}_{self.tile}_{self.x_dtype}_{self.epilogue.dtype}"
        )

    @property
    def kind(self) -> str:
        """Of Blackwell's instruction for these formats."""
        if self.layout.format == "mxfp4":
            return "mxf8f6f4" if self.x_dtype == "fp8" else "mxf4"
        return "mxf4nvf4" if self.layout.format == "nvfp4" else "f8f6f4"

    @property
    def panel_bytes(self) -> int:
        """In a stage."""
        return self.tile.chunks * self.layout.chunk_bytes

    @property
    def threads(self) -> int:
        return self.tile.threads

    @property
    def ctas_per_sm(self) -> int:
        """Quantizing two halves would spill in the registers that the smallest tiles are held to."""
        halves = self.epilogue.dtype == "nvfp4" and self.epilogue.op != "gate_up_swiglu"
        return 1 if halves and self.tile.strips == 1 else self.tile.ctas_per_sm

    @property
    def shared_bytes(self) -> int:
        if self.epilogue.dtype == "nvfp4" and self.tile.strips == 1:
            return self.exchange_offset + EXCHANGE_BYTES * self.threads
        if self.gathers_scales:
            return self.scales_offset + self.tile.tokens * GATHERED_PANELS
        return self.scales_offset if self.transposes_in_memory else self.tile.shared_bytes

    @property
    def scales_offset(self) -> int:
        return self.exchange_offset + self.tile.consumer_threads // 32 * 4 * QUARTER_BYTES

    @property
    def transposes_in_memory(self) -> bool:
        """Shuffles take five times the instructions, but not every tile has the room to do without them."""
        whole_panels = self.epilogue.dtype == "nvfp4" and self.tile.strips == 2
        return whole_panels and self.scales_offset <= self.tile.available_bytes

    @property
    def gathers_scales(self) -> bool:
        """Whether a token's eight NVFP4 scales leave together. A split would scatter a tile over blocks."""
        tile, fused = self.tile, self.epilogue.op == "gate_up_swiglu"
        whole = tile.kernel == "sm90" and tile.max_split == 1 and tile.panels // tile.ctas == GATHERED_PANELS
        return fused and whole and self.transposes_in_memory

    @property
    def exchange_offset(self) -> int:
        return -(-self.tile.shared_bytes // 16) * 16


def same_for_any_epilogue(builder: Callable[..., Any]) -> Callable[..., Any]:
    """Lets kernels share what `builder(spec, ...)` makes, since most of a build is Numba typing functions."""
    cached, no_epilogue = cache(builder), Epilogue("", "")
    return wraps(builder)(lambda spec, *others: cached(replace(spec, epilogue=no_epilogue), *others))
