"""Row-major weights to the layouts of `reference.slabs`, and back.

A thread takes 64 k of one row. Eight neighbouring threads take neighbouring rows, and so fill whole matrices.
"""

from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.repack import Source, find_source
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32, u64
from nvfp4.cuda_kernels.specs import Repack, RepackArguments
from nvfp4.reference.formats import BLOCK, E4M3_NAN
from nvfp4.reference.panels import CHUNK_K, PANEL_ROWS, SCALE_BYTES
from nvfp4.reference.slabs import LONG_ROW_BYTES, MATRIX_BYTES, ROW_CODE_BYTES, Layout


@device
def code_offset(row: int) -> int:
    """In a slab, of a row's first 16 bytes. The others are one matrix further."""
    return u32(2 * MATRIX_BYTES * (row >> 3) + 16 * (row & 7))


@device
def scale_index(row: int, layout_rows: int) -> int:
    """Of a row, among scales that are tiled by `layout_rows`."""
    within, quarter = row % layout_rows, layout_rows // 4
    return u32(row - within + 4 * (within % quarter) + within // quarter)


def chunk_counter(layout: Layout) -> DeviceFunction:
    """`f(k)` is `layout.chunks`."""
    together = 2 if layout.long_rows else 1

    @device
    def count_chunks(k: int) -> int:
        return u32((k + together * CHUNK_K - 1) // (together * CHUNK_K) * together)

    return count_chunks


def offset_finders(layout: Layout) -> tuple[DeviceFunction, DeviceFunction]:
    """`codes(chunk, row, which 16 bytes)` and `scales(chunks, chunk, row)`, from the rows' first slab."""
    rows = layout.rows
    long_rows = layout.long_rows
    slab_bytes = layout.slab_bytes
    scale_bytes = layout.scale_bytes

    @device
    def codes(chunk: int, row: int, piece: int) -> int:
        if long_rows:
            return u64(
                ((chunk >> 1) * rows + row) * LONG_ROW_BYTES + (chunk & 1) * ROW_CODE_BYTES + 16 * piece
            )
        return u64(chunk * slab_bytes + code_offset(row) + piece * MATRIX_BYTES)

    @device
    def scales(chunks: int, chunk: int, row: int) -> int:
        mine = scale_bytes * scale_index(row, rows)
        if long_rows:
            return u64(chunks * rows * ROW_CODE_BYTES + chunk * rows * scale_bytes + mine)
        return u64(chunk * slab_bytes + rows * ROW_CODE_BYTES + mine)

    return codes, scales


@device
def _source(args: RepackArguments, panel: int, k: int) -> Source:
    row = threads.thread_index()
    return find_source(args, panel, row >> 4, (row >> 3) & 1, row & 7, k)


def build_repack(spec: Repack, target: str) -> DeviceFunction:
    layout, packs = spec.layout, spec.direction == "pack"
    panels, slab_bytes, scale_bytes = layout.panels, layout.slab_bytes, layout.scale_bytes
    given_bytes, may_be_signed = SCALE_BYTES[layout.format], layout.format == "nvfp4"
    count_chunks, (find_codes, find_scales) = chunk_counter(layout), offset_finders(layout)
    k_per_byte = CHUNK_K // max(given_bytes, 1)

    @device
    def move_codes(i: int, args: RepackArguments, panel: int, chunk: int, slab: int, row: int) -> None:
        source = _source(args, panel, chunk * CHUNK_K + i * BLOCK).codes
        packed = slab + find_codes(chunk, row, i // 2) + u64(i % 2 * 8)
        if packs:
            memory.store_2(packed, memory.load_2(source) if source != 0 else (u32(0), u32(0)))
        elif source != 0:
            memory.store_2(source, memory.load_2(packed))

    @device
    def move_scale(i: int, args: RepackArguments, panel: int, chunk: int, packed: int) -> None:
        source = _source(args, panel, chunk * CHUNK_K + i * k_per_byte).scale if i < given_bytes else u64(0)
        if packs:
            scale = memory.load_byte(source) if source != 0 else u32(0)
            memory.store_byte(packed + u64(i), scale)
            if may_be_signed and scale > E4M3_NAN:
                memory.atomic_max(args.largest_scale, scale)
        elif source != 0:
            memory.store_byte(source, memory.load_byte(packed + u64(i)))

    all_codes, all_scales = static_map(CHUNK_K // BLOCK, move_codes), static_map(scale_bytes, move_scale)

    def kernel(args: RepackArguments) -> None:
        chunks = count_chunks(args.k)
        panel, chunk = u32(threads.block_index() // chunks), u32(threads.block_index() % chunks)
        slab = args.packed + u64(panel // panels) * u64(chunks) * u64(slab_bytes)
        row = u32(panel % panels * PANEL_ROWS + threads.thread_index())
        all_codes(args, panel, chunk, slab, row)
        all_scales(args, panel, chunk, slab + find_scales(chunks, chunk, row))

    return kernel
