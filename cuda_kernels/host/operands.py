"""A GEMM's operands on the GPU, and how each family's kernel is told where they are."""

from typing import NamedTuple

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K, panel_count
from nvfp4.cuda_kernels.host.layouts.slabs import (
    LONG_ROW_BYTES,
    ROW_CODE_BYTES,
    ROW_SCALE_BYTES,
    WeightLayout,
)
from nvfp4.cuda_kernels.host.planner.schedule import Schedule
from nvfp4.cuda_kernels.host.specs import (
    BlockScaledArguments,
    GemmArguments,
    Scalar,
    Sm80Arguments,
    Sm90Arguments,
    Sm100F16Arguments,
)
from nvfp4.cuda_kernels.host.tiles.base import BlockScaledTile, Tile
from nvfp4.cuda_kernels.host.tiles.sm80 import GUESS_BYTES
from nvfp4.cuda_kernels.runtime.device import Device, TiledTensor
from nvfp4.reference.arrays import ceil_div


class Panels(NamedTuple):
    """Packed weights on a GPU."""

    pointer: int
    n: int
    k: int
    paired: bool
    layout: WeightLayout
    multipliers: tuple[float, float] = (1.0, 1.0)
    bias: int = 0
    experts: int = 0  # The matrices of a stack follow one another. Dense weights have 0.
    expert_multipliers: int = 0
    shifts: tuple[tuple[int, ...], ...] = ()  # for `compute="fp8"`, as [expert][weight, or gate and up]

    @property
    def total(self) -> int:
        """The number of panels in one expert's weights."""
        return panel_count(self.n, self.paired)

    @property
    def slabs(self) -> int:
        """The number of slabs along one expert's rows."""
        return ceil_div(self.total, self.layout.panels)

    @property
    def matrix_bytes(self) -> int:
        return self.slabs * self.layout.chunks(self.k) * self.layout.slab_bytes


class Tokens(NamedTuple):
    """16-bit or FP8 x on a GPU. Its address and row pitch are multiples of 16 bytes."""

    pointer: int
    m: int
    pitch: int
    dtype: str
    multiplier: Scalar = Scalar(0, 1.0)  # The epilogue multiplies the accumulators by it.
    scales: int = 0  # FP8 has a float32 for each token here.
    sources: int = 0  # If the loader must gather the m rows, this has the int32 token of each.


class Slabs(NamedTuple):
    """Quantized x on a GPU. It is arranged for one tile, unless it is `in_place`."""

    codes: int
    scales: int
    m: int
    multiplier: Scalar
    dtype: str  # x's format
    in_place: bool = False  # If so, it is row-major NVFP4, and `multiplier` is its global scale as given.
    divides: bool = False


def _weight_map(device: Device, tile: Tile, w: Panels, panels: int) -> bytes:
    """Returns a tensor map whose box is one stage of `panels` panels.

    A box has at most 256 elements a side, so the elements are 8 bytes wide and a side is one panel's chunk.
    """
    chunk_bytes, along_k = w.layout.chunk_bytes, w.layout.chunks(w.k) * w.layout.panels
    sizes = chunk_bytes // 8, along_k, w.slabs * max(w.experts, 1)
    strides = chunk_bytes, along_k * chunk_bytes
    box = (sizes[0], tile.chunks * w.layout.panels, panels // w.layout.panels)
    return device.tensor_map(TiledTensor(w.pointer, 8, sizes, strides, box))


def _slab_maps(device: Device, tile: Tile, w: Panels, wide: bool = False) -> tuple[bytes, bytes]:
    """Returns the tensor maps of the codes, which TMA pads for a wide tile, and of the scales."""
    if not w.layout.long_rows:
        both = _weight_map(device, tile, w, tile.panels // tile.ctas)
        return both, both
    chunks, rows, slabs = w.layout.chunks(w.k), w.layout.rows, w.slabs * max(w.experts, 1)
    pitch = chunks * w.layout.slab_bytes
    width = (1 + wide) * LONG_ROW_BYTES
    scale_tile = rows * ROW_SCALE_BYTES
    sizes, box = (width, chunks // 2 * rows, slabs), (width, tile.chunks // 2 * rows, 1)
    codes = device.tensor_map(
        TiledTensor(w.pointer, 1, sizes, (LONG_ROW_BYTES, pitch), box, width, padded_nibbles=wide)
    )
    if not w.layout.scale_bytes:
        return codes, codes
    start, words = w.pointer + chunks * rows * ROW_CODE_BYTES, scale_tile // 8
    scales = TiledTensor(start, 8, (words, chunks, slabs), (scale_tile, pitch), (words, tile.chunks, 1))
    return codes, device.tensor_map(scales)


def _token_map(device: Device, schedule: Schedule, x: Tokens, k: int) -> bytes:
    tile = schedule.tile
    box = CHUNK_K * tile.box_chunks, schedule.tile_tokens // tile.ctas
    item_bytes, width = (1, x.pitch) if tile.compute else (2, k)  # FP8's reordering reaches into its padding.
    return device.tensor_map(
        TiledTensor(x.pointer, item_bytes, (width, x.m), (x.pitch,), box, swizzle_bytes=128)
    )


def sm80_arguments(
    device: Device, schedule: Schedule, x: Tokens, w: Panels, gemm: GemmArguments
) -> Sm80Arguments:
    return Sm80Arguments(
        x=x.pointer,
        x_pitch=x.pitch,
        weights=w.pointer,
        panels=w.total,
        split_k=schedule.split_k,
        guesses=min(schedule.guessed_bytes, w.experts * w.matrix_bytes) // GUESS_BYTES,
        gemm=gemm,
    )


def sm90_arguments(
    device: Device, schedule: Schedule, x: Tokens, w: Panels, gemm: GemmArguments
) -> Sm90Arguments:
    tile = schedule.tile
    panels = w.slabs // schedule.row_tiles if tile.even_rows else tile.panels // tile.ctas
    weight_map = _weight_map(device, tile, w, panels)
    return Sm90Arguments(
        x_map=_token_map(device, schedule, x, w.k),
        weight_map=weight_map,
        wider_map=_weight_map(device, tile, w, panels + 1) if tile.even_rows else weight_map,
        x=x.pointer,
        x_pitch=x.pitch,
        gemm=gemm,
    )


def block_scaled_arguments(
    device: Device, schedule: Schedule, x: Slabs, w: Panels, gemm: GemmArguments
) -> BlockScaledArguments:
    tile = schedule.tile
    assert isinstance(tile, BlockScaledTile)
    weight_map, scale_map = _slab_maps(device, tile, w, tile.wide)
    x_map = weight_map
    if x.in_place:
        box = tile.chunks * ROW_CODE_BYTES, tile.tokens // tile.ctas
        x_map = device.tensor_map(TiledTensor(x.codes, 1, (w.k // 2, x.m), (w.k // 2,), box, box[0]))
    return BlockScaledArguments(
        weight_map=weight_map, scale_map=scale_map, x_map=x_map, x_codes=x.codes, x_scales=x.scales, gemm=gemm
    )


def sm100_f16_arguments(
    device: Device, schedule: Schedule, x: Tokens, w: Panels, gemm: GemmArguments
) -> Sm100F16Arguments:
    weight_map, scale_map = _slab_maps(device, schedule.tile, w)
    x_map = _token_map(device, schedule, x, w.k)
    return Sm100F16Arguments(weight_map=weight_map, scale_map=scale_map, x_map=x_map, gemm=gemm)
