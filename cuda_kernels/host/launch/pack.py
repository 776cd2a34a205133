"""Launches the kernels that lay out a GEMM's weights and its quantized x, or undo that."""

from nvfp4.cuda_kernels.host import specs
from nvfp4.cuda_kernels.host.launch.elementwise import Queue, for_each
from nvfp4.cuda_kernels.host.layouts.fp8_panels import index_offset
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K, chunk_count
from nvfp4.cuda_kernels.host.layouts.slabs import ROW_SCALE_BYTES
from nvfp4.cuda_kernels.host.operands import Panels, Slabs
from nvfp4.cuda_kernels.host.planner.schedule import Schedule
from nvfp4.cuda_kernels.host.tiles.base import SPLIT_K_UNIT, BlockScaledTile
from nvfp4.cuda_kernels.runtime.device import Grid
from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.formats import BLOCK


def repack(
    queue: Queue, direction: str, panels: Panels, parts: list[tuple[int, int]], largest_scale: int = 0
) -> None:
    """Packs or unpacks weights. `parts` has the row-major (codes, scales) of each weight."""
    spec = specs.Repack(direction, panels.layout)
    form, values = panels.layout.form, panels.n * panels.k
    scale_bytes = form.scale_bytes(CHUNK_K)
    grid = Grid(panels.matrix_bytes // panels.layout.chunk_bytes)
    for expert in range(max(panels.experts, 1) if values else 0):
        codes = [start + expert * values // 2 for start, _ in parts]
        scales = [start + expert * values * scale_bytes // CHUNK_K for _, start in parts]
        offsets = [index_offset(form, shift) for shift in panels.shifts[expert]] if panels.shifts else [0]
        arguments = specs.RepackArguments(
            packed=panels.pointer + expert * panels.matrix_bytes,
            codes0=codes[0],
            scales0=scales[0],
            codes1=codes[1] if panels.paired else 0,
            scales1=scales[1] if panels.paired else 0,
            largest_scale=largest_scale,
            n=panels.n,
            k=panels.k,
            scale_bytes=scale_bytes,
            index_offset0=offsets[0],
            index_offset1=offsets[-1],
        )
        queue.device.launch(spec, arguments, grid, queue.stream)


def expand(queue: Queue, panels: Panels, part: int, scale: float, divide: bool, dtype: str, out: int) -> None:
    """Decodes a weight, or one of a pair, to row-major floats. `scale` is its global scale."""
    arguments = specs.ExpandArguments(
        packed=panels.pointer,
        out=out,
        n=panels.n,
        k=panels.k,
        paired=panels.paired,
        part=part,
        global_value=scale,
        divide=divide,
    )
    if chunks := panels.matrix_bytes // panels.layout.chunk_bytes:
        queue.device.launch(specs.Expand(panels.layout, dtype), arguments, Grid(chunks), queue.stream)


def arranged_bytes(schedule: Schedule, k: int) -> tuple[int, int]:
    """Returns the bytes of the codes and of the scales that `arrange` writes."""
    tile = schedule.tile
    assert isinstance(tile, BlockScaledTile)
    slabs = schedule.token_tiles * chunk_count(ceil_div(k, SPLIT_K_UNIT) * SPLIT_K_UNIT)
    return slabs * tile.ctas * tile.x_code_bytes, slabs * tile.x_scale_bytes


def arrange(
    queue: Queue,
    schedule: Schedule,
    source: tuple[int, int],
    scale: specs.Scalar,
    divide: bool,
    rows: specs.Rows,
    x: Slabs,
) -> None:
    """Fills `x` for the schedule's tile, from the row-major (codes, scales) at `source`."""
    tile = schedule.tile
    assert isinstance(tile, BlockScaledTile)
    k = rows.row_blocks * BLOCK
    arguments = specs.ArrangeArguments(
        codes=source[0],
        scales=source[1],
        codes_out=x.codes,
        scales_out=x.scales,
        global_pointer=scale.pointer,
        global_value=scale.value,
        global_stride=scale.stride,
        divide=divide,
        multiplier_out=x.multiplier.pointer,
        k=k,
        token_tiles=schedule.token_tiles,
        tokens=tile.tokens,
        block_tokens=tile.tokens // tile.ctas,
        scale_rows=tile.x_scale_rows,
        rows=rows,
    )
    spec = specs.Arrange(tile.layout, rows.offsets != 0, x.dtype)
    scale_words = arranged_bytes(schedule, k)[1] // ROW_SCALE_BYTES
    for_each(queue, spec, arguments, scale_words, dependent=True)
