"""The offsets of a row's codes and scales in a slab, which the packers and the loaders share."""

from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K
from nvfp4.cuda_kernels.host.layouts.slabs import LONG_ROW_BYTES, MATRIX_BYTES, ROW_CODE_BYTES, WeightLayout
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, u32, u64


@device
def code_offset(row: int) -> int:
    """Returns the offset in a slab of a row's first 16 bytes of codes. The rest are one matrix further."""
    return u32(2 * MATRIX_BYTES * (row >> 3) + 16 * (row & 7))


@device
def scale_index(row: int, layout_rows: int) -> int:
    """Returns the position of a row's scales, among scales that lie in tiles of `layout_rows` rows."""
    within, quarter = row % layout_rows, layout_rows // 4
    return u32(row - within + 4 * (within % quarter) + within // quarter)


def make_count_chunks(layout: WeightLayout) -> DeviceFunction:
    """Builds `f(k)`, which is `layout.chunks(k)` on the device."""
    together = 2 if layout.long_rows else 1

    @device
    def count_chunks(k: int) -> int:
        return u32((k + together * CHUNK_K - 1) // (together * CHUNK_K) * together)

    return count_chunks


def make_find_offsets(layout: WeightLayout) -> tuple[DeviceFunction, DeviceFunction]:
    """Builds `codes(chunk, row, piece)` and `scales(chunks, chunk, row)`, which return offsets in bytes.

    The offsets are from the first slab of those rows, and `piece` picks 16 of the row's 32 bytes of codes.
    """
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
