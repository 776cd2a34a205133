"""One function for each kernel, taking raw addresses. Callers have checked shapes and alignment."""

from typing import NamedTuple

from nvfp4.cuda_kernels import specs
from nvfp4.cuda_kernels.planner import Schedule
from nvfp4.cuda_kernels.runtime.device import Device, Grid, TiledTensor
from nvfp4.cuda_kernels.runtime.signature import KernelSpec
from nvfp4.cuda_kernels.specs import ITEM_BYTES, Scalar
from nvfp4.cuda_kernels.tiles import SPLIT_K_UNIT, Tile
from nvfp4.cuda_kernels.tiles.base import BlockScaledTile
from nvfp4.reference.activation import PLAIN_GATING, Gating
from nvfp4.reference.panels import CHUNK_BYTES, CHUNK_K, chunk_count, panel_count
from nvfp4.reference.slabs import ROW_SCALE_BYTES, Layout

_AMAX_BLOCKS_PER_SM = 8  # a full SM; more would only add atomics


class Queue(NamedTuple):
    device: Device
    stream: int


class Panels(NamedTuple):
    """Packed weights on a GPU."""

    pointer: int
    n: int
    k: int
    paired: bool
    layout: Layout
    multipliers: tuple[float, float] = (1.0, 1.0)
    bias: int = 0

    @property
    def total(self) -> int:
        return panel_count(self.n, self.paired)

    @property
    def slabs(self) -> int:
        return -(-self.total // self.layout.panels)

    @property
    def nbytes(self) -> int:
        return self.slabs * chunk_count(self.k) * self.layout.slab_bytes


class Tokens(NamedTuple):
    """16-bit x on a GPU. Its address and row pitch are multiples of 16 bytes."""

    pointer: int
    m: int
    pitch: int
    dtype: str
    multiplier: int = 0  # the address of a float32 that the sums are to be multiplied by


class Slabs(NamedTuple):
    """NVFP4 x on a GPU, arranged for one tile."""

    codes: int
    scales: int
    m: int
    multiplier: int
    dtype: str = "nvfp4"


def _for_each(
    queue: Queue, spec: KernelSpec, arguments: tuple[object, ...], items: int, dependent: bool = False
) -> None:
    blocks = max(-(-items // spec.threads), 1)
    queue.device.launch(spec, arguments, Grid(blocks, dependent=dependent), queue.stream)


def amax(queue: Queue, dtype: str, x: int, blocks: int, maxima: int) -> None:
    spec = specs.Amax(dtype)
    queue.device.zero(maxima, 2, queue.stream)
    threads = min(blocks, queue.device.sms * _AMAX_BLOCKS_PER_SM * spec.threads)
    _for_each(queue, spec, specs.AmaxArguments(x, maxima, blocks), threads)


def quantize(queue: Queue, dtype: str, recipe: str, native: bool, arguments: specs.QuantizeArguments) -> None:
    _for_each(queue, specs.Quantize(dtype, recipe, native), arguments, arguments.blocks)


def narrow(queue: Queue, dtype: str, x: int, out: int, blocks: int) -> None:
    _for_each(queue, specs.Narrow(dtype), specs.NarrowArguments(x, out, blocks), blocks)


def dequantize(
    queue: Queue,
    dtype: str,
    source: tuple[int, int],
    values: int,
    global_scale: Scalar,
    global_kind: str,
    out: int,
    multiplier_out: int = 0,
) -> None:
    spec, words, divide = specs.Dequantize(dtype), values // 8, global_kind == "divide"
    arguments = specs.DequantizeArguments(*source, out, words, *global_scale, divide, multiplier_out)
    if words:
        dependent = specs.has_dependent_launch(queue.device.target)
        _for_each(queue, spec, arguments, -(-words // spec.words_per_thread), dependent)


def repack(
    queue: Queue, direction: str, panels: Panels, parts: list[tuple[int, int]], largest_scale: int = 0
) -> None:
    """`parts` are the addresses of row-major (codes, scales): the weight's, or gate's and up's."""
    second = parts[1] if panels.paired else (0, 0)
    arguments = specs.RepackArguments(panels.pointer, *parts[0], *second, largest_scale, panels.n, panels.k)
    if chunks := panels.nbytes // CHUNK_BYTES:
        queue.device.launch(specs.Repack(direction, panels.layout), arguments, Grid(chunks), queue.stream)


def arranged_bytes(schedule: Schedule, k: int) -> tuple[int, int]:
    """Of the codes and of the scales that `arrange` writes."""
    tile = schedule.tile
    assert isinstance(tile, BlockScaledTile)
    slabs = schedule.token_tiles * chunk_count(-(-k // SPLIT_K_UNIT) * SPLIT_K_UNIT)
    return slabs * tile.blocks * tile.x_code_bytes, slabs * tile.x_scale_bytes


def arrange(
    queue: Queue,
    schedule: Schedule,
    source: tuple[int, int],
    k: int,
    global_scale: Scalar,
    global_kind: str,
    x: Slabs,
) -> None:
    tile = schedule.tile
    assert isinstance(tile, BlockScaledTile)
    arguments = specs.ArrangeArguments(
        *source,
        x.codes,
        x.scales,
        *global_scale,
        global_kind == "divide",
        x.multiplier,
        x.m,
        k,
        schedule.token_tiles,
        tile.tokens,
        tile.tokens // tile.blocks,
        tile.x_scale_rows,
    )
    scale_words = arranged_bytes(schedule, k)[1] // ROW_SCALE_BYTES
    _for_each(queue, specs.Arrange(tile.layout), arguments, scale_words, dependent=True)


def _weight_map(device: Device, tile: Tile, w: Panels) -> bytes:
    """A box has at most 256 elements a side, so they are wide ones, and a side is one panel's bytes."""
    words, along_k = CHUNK_BYTES // 8, chunk_count(w.k) * w.layout.panels
    sizes, strides = (words, along_k, w.slabs), (CHUNK_BYTES, along_k * CHUNK_BYTES)
    box = (words, tile.chunks * w.layout.panels, tile.rows // tile.blocks // w.layout.rows)
    return device.tensor_map(TiledTensor(w.pointer, 8, sizes, strides, box))


def _with_operands(
    device: Device, schedule: Schedule, x: Tokens | Slabs, w: Panels, shared: specs.MatmulArguments
) -> tuple[object, ...]:
    tile = schedule.tile
    if isinstance(x, Slabs):
        return specs.BlockScaledArguments(_weight_map(device, tile, w), x.codes, x.scales, shared)
    if tile.kernel == "sm80":
        return specs.Sm80Arguments(x.pointer, x.pitch, w.pointer, w.total, schedule.split_k, shared)
    x_tiles = TiledTensor(x.pointer, 2, (w.k, x.m), (x.pitch,), (CHUNK_K, tile.tokens), swizzle_bytes=128)
    return specs.Sm90Arguments(device.tensor_map(x_tiles), _weight_map(device, tile, w), shared)


def matmul(
    queue: Queue,
    op: str,
    schedule: Schedule,
    x: Tokens | Slabs,
    w: Panels,
    outs: list[int],
    out_dtype: str,
    gating: Gating,
) -> None:
    device, tile, pair_bytes = queue.device, schedule.tile, 2 * ITEM_BYTES[out_dtype]
    aligned = tile.strips == 1 or (w.n % 2 == 0 and (outs[0] | outs[-1]) % pair_bytes == 0)
    epilogue = specs.Epilogue(op, out_dtype, plain=not w.bias and gating == PLAIN_GATING, aligned=aligned)
    shared = specs.MatmulArguments(
        outs[0],
        outs[-1],
        w.bias,
        x.multiplier,
        *w.multipliers,
        *gating,
        x.m,
        w.n,
        w.k,
        schedule.token_tiles,
        schedule.row_tiles,
        schedule.band,
    )
    grid = Grid(schedule.blocks, schedule.cluster, specs.has_dependent_launch(device.target), tile.blocks)
    spec = specs.Matmul(tile, x.dtype, epilogue, w.layout)
    device.launch(spec, _with_operands(device, schedule, x, w, shared), grid, queue.stream)
