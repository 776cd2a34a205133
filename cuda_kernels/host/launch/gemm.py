"""Launches the products, and the kernels that lay out their operands. Callers have checked the shapes."""

from typing import NamedTuple

from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.host.launch.elementwise import Queue, for_each
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K, SCALE_BYTES, chunk_count, panel_count
from nvfp4.cuda_kernels.host.layouts.slabs import (
    LONG_ROW_BYTES,
    ROW_CODE_BYTES,
    ROW_SCALE_BYTES,
    WeightLayout,
)
from nvfp4.cuda_kernels.host.planner.schedule import Schedule
from nvfp4.cuda_kernels.host.specs import ITEM_BYTES, Scalar
from nvfp4.cuda_kernels.host.tiles import SPLIT_K_UNIT, Tile
from nvfp4.cuda_kernels.host.tiles.base import BlockScaledTile
from nvfp4.cuda_kernels.host.tiles.sm80 import GUESS_BYTES
from nvfp4.cuda_kernels.runtime.device import Device, Grid, TiledTensor
from nvfp4.cuda_kernels.runtime.toolchain import has_dependent_launch
from nvfp4.reference.activation import PLAIN_GATING, Gating
from nvfp4.reference.formats import BLOCK
from nvfp4.reference.quantization import Request, zero_block_scale


class Panels(NamedTuple):
    """Packed weights on a GPU."""

    pointer: int
    n: int
    k: int
    paired: bool
    layout: WeightLayout
    multipliers: tuple[float, float] = (1.0, 1.0)
    bias: int = 0
    experts: int = 0  # if they are a stack, whose matrices follow one another
    expert_multipliers: int = 0

    @property
    def total(self) -> int:
        return panel_count(self.n, self.paired)

    @property
    def slabs(self) -> int:
        return -(-self.total // self.layout.panels)

    @property
    def matrix_bytes(self) -> int:
        return self.slabs * self.layout.chunks(self.k) * self.layout.slab_bytes


class Tokens(NamedTuple):
    """16-bit x on a GPU. Its address and row pitch are multiples of 16 bytes."""

    pointer: int
    m: int
    pitch: int
    dtype: str
    multiplier: Scalar = Scalar(0, 1.0)  # what the sums are to be multiplied by


class Slabs(NamedTuple):
    """Quantized x on a GPU, arranged for one tile."""

    codes: int
    scales: int
    m: int
    multiplier: Scalar
    dtype: str  # its format


class Results(NamedTuple):
    """Where a product's one or two results go. The last four fields are for NVFP4."""

    dtype: str
    pointers: list[int]
    scales: tuple[int, ...] = (0,)
    request: Request | None = None
    global_scale: Scalar = Scalar(0, 0.0)
    hardware_cvt: bool = False


class Groups(NamedTuple):
    offsets: int = 0
    fills_tail: bool = True


def repack(
    queue: Queue, direction: str, panels: Panels, parts: list[tuple[int, int]], largest_scale: int = 0
) -> None:
    """`parts` are the addresses of row-major (codes, scales): the weight's, or gate's and up's."""
    spec, values = specs.Repack(direction, panels.layout), panels.n * panels.k
    scale_bytes, blocks = SCALE_BYTES[panels.layout.format], panels.matrix_bytes // panels.layout.chunk_bytes
    for expert in range(max(panels.experts, 1) if values else 0):
        sources = [
            (codes + expert * values // 2, scales + expert * values * scale_bytes // CHUNK_K)
            for codes, scales in parts
        ]
        packed = panels.pointer + expert * panels.matrix_bytes
        second = sources[1] if panels.paired else (0, 0)
        arguments = specs.RepackArguments(
            packed, *sources[0], *second, largest_scale, panels.n, panels.k, scale_bytes
        )
        queue.device.launch(spec, arguments, Grid(blocks), queue.stream)


def arranged_bytes(schedule: Schedule, k: int) -> tuple[int, int]:
    """Of the codes and of the scales that `arrange` writes."""
    tile = schedule.tile
    assert isinstance(tile, BlockScaledTile)
    slabs = schedule.token_tiles * chunk_count(-(-k // SPLIT_K_UNIT) * SPLIT_K_UNIT)
    return slabs * tile.ctas * tile.x_code_bytes, slabs * tile.x_scale_bytes


def arrange(
    queue: Queue,
    schedule: Schedule,
    source: tuple[int, int],
    scale: Scalar,
    divide: bool,
    rows: specs.Rows,
    x: Slabs,
) -> None:
    tile, k = schedule.tile, rows.row_blocks * BLOCK
    assert isinstance(tile, BlockScaledTile)
    sizes = k, schedule.token_tiles, tile.tokens, tile.tokens // tile.ctas, tile.x_scale_rows
    arguments = specs.ArrangeArguments(
        *source, x.codes, x.scales, *scale, divide, x.multiplier.pointer, *sizes, rows
    )
    scale_words = arranged_bytes(schedule, k)[1] // ROW_SCALE_BYTES
    for_each(
        queue, specs.Arrange(tile.layout, rows.offsets != 0, x.dtype), arguments, scale_words, dependent=True
    )


def _weight_map(device: Device, tile: Tile, w: Panels, panels: int) -> bytes:
    """A box has at most 256 elements a side, so they are wide ones, and a side is one panel's bytes."""
    chunk_bytes, along_k = w.layout.chunk_bytes, w.layout.chunks(w.k) * w.layout.panels
    sizes = chunk_bytes // 8, along_k, w.slabs * max(w.experts, 1)
    strides = chunk_bytes, along_k * chunk_bytes
    box = (sizes[0], tile.chunks * w.layout.panels, panels // w.layout.panels)
    return device.tensor_map(TiledTensor(w.pointer, 8, sizes, strides, box))


def _long_row_maps(device: Device, tile: BlockScaledTile, w: Panels) -> tuple[bytes, bytes]:
    """Of the codes, which TMA pads for a wide tile, and of the scales."""
    chunks, rows, slabs = w.layout.chunks(w.k), w.layout.rows, w.slabs * max(w.experts, 1)
    pitch = chunks * w.layout.slab_bytes
    width = tile.steps * LONG_ROW_BYTES
    scale_tile = rows * ROW_SCALE_BYTES
    sizes, box = (width, chunks // 2 * rows, slabs), (width, tile.chunks // 2 * rows, 1)
    codes = device.tensor_map(
        TiledTensor(w.pointer, 1, sizes, (LONG_ROW_BYTES, pitch), box, width, tile.wide)
    )
    if not w.layout.scale_bytes:
        return codes, codes
    start, words = w.pointer + chunks * rows * ROW_CODE_BYTES, scale_tile // 8
    scales = TiledTensor(start, 8, (words, chunks, slabs), (scale_tile, pitch), (words, tile.chunks, 1))
    return codes, device.tensor_map(scales)


def _with_operands(
    device: Device, schedule: Schedule, x: Tokens | Slabs, w: Panels, shared: specs.GemmArguments
) -> tuple[object, ...]:
    tile = schedule.tile
    panels = w.slabs // schedule.row_tiles if tile.even_rows else tile.panels // tile.ctas
    if isinstance(x, Slabs):
        assert isinstance(tile, BlockScaledTile)
        maps = (
            _long_row_maps(device, tile, w)
            if w.layout.long_rows
            else (_weight_map(device, tile, w, panels),) * 2
        )
        return specs.BlockScaledArguments(*maps, x.codes, x.scales, shared)
    if tile.kernel == "sm80":
        guesses = min(schedule.guessed_bytes, w.experts * w.matrix_bytes) // GUESS_BYTES
        return specs.Sm80Arguments(x.pointer, x.pitch, w.pointer, w.total, schedule.split_k, guesses, shared)
    box = CHUNK_K, tile.tokens // tile.ctas
    x_tiles = TiledTensor(x.pointer, 2, (w.k, x.m), (x.pitch,), box, swizzle_bytes=128)
    weights = _weight_map(device, tile, w, panels)
    wider = _weight_map(device, tile, w, panels + 1) if tile.even_rows else weights
    return specs.Sm90Arguments(device.tensor_map(x_tiles), weights, wider, shared)


def is_plain(w: Panels, gating: Gating) -> bool:
    """See `Epilogue.plain`."""
    return not w.bias and gating == PLAIN_GATING


def _epilogue(op: str, tile: Tile, w: Panels, results: Results, gating: Gating) -> specs.Epilogue:
    plain, outs = is_plain(w, gating), results.pointers
    if results.request is not None:
        return specs.Epilogue(
            op, "nvfp4", plain, recipe=results.request.recipe, hardware_cvt=results.hardware_cvt
        )
    pair_bytes = 2 * ITEM_BYTES[results.dtype]
    aligned = tile.strips == 1 or (w.n % 2 == 0 and (outs[0] | outs[-1]) % pair_bytes == 0)
    return specs.Epilogue(op, results.dtype, plain, aligned)


def gemm(
    queue: Queue,
    op: str,
    schedule: Schedule,
    x: Tokens | Slabs,
    w: Panels,
    results: Results,
    gating: Gating,
    groups: Groups,
) -> None:
    device, tile, request = queue.device, schedule.tile, results.request
    shared = specs.GemmArguments(
        results.pointers[0],
        results.pointers[-1],
        w.bias,
        x.multiplier.pointer,
        *w.multipliers,
        *gating,
        x.m,
        w.n,
        w.k,
        schedule.token_tiles,
        schedule.row_tiles,
        schedule.raster_group,
        groups.offsets,
        w.expert_multipliers,
        w.experts,
        w.slabs,
        x.multiplier.stride,
        x.m if groups.fills_tail else 0,
        results.scales[0],
        results.scales[-1],
        *results.global_scale,
        request is not None and request.needs_reciprocal,
        0 if request is None else zero_block_scale(request.recipe),
    )
    grid = Grid(schedule.ctas, schedule.split_ctas, has_dependent_launch(device.target), tile.ctas)
    spec = specs.Gemm(tile, x.dtype, _epilogue(op, tile, w, results, gating), w.layout, w.experts > 0)
    device.launch(spec, _with_operands(device, schedule, x, w, shared), grid, queue.stream)
