"""Where a row's codes and scales lie in a slab. The packers and the loaders both use these."""

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.layouts.slabs import LONG_ROW_BYTES, MATRIX_BYTES, ROW_CODE_BYTES, WeightLayout
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, u32, u64


@device
def code_offset(row: int) -> int:
    """In a slab, of a row's first 16 bytes. The others are one matrix further."""
    return u32(2 * MATRIX_BYTES * (row >> 3) + 16 * (row & 7))


@device
def scale_index(row: int, layout_rows: int) -> int:
    """Of a row, among scales that are tiled by `layout_rows`."""
    within, quarter = row % layout_rows, layout_rows // 4
    return u32(row - within + 4 * (within % quarter) + within // quarter)


def chunk_counter(layout: WeightLayout) -> DeviceFunction:
    """`f(k)` is `layout.chunks`."""
    together = 2 if layout.long_rows else 1

    @device
    def count_chunks(k: int) -> int:
        return u32((k + together * CHUNK_K - 1) // (together * CHUNK_K) * together)

    return count_chunks


def offset_finders(layout: WeightLayout) -> tuple[DeviceFunction, DeviceFunction]:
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
