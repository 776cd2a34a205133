"""The packed layouts of Blackwell's block-scaled tensor cores. They are private and never stored.

A *slab* is 64 k of some rows, just as the tensor core wants it in shared memory. Codes lie as
[8 rows][32 k][row][16 bytes], so that every 8 x 16-byte matrix is contiguous and needs no swizzle.
A row's four scales are one word. Weight rows are in the order of `panels`, as [panel, strip, half, g].

MXFP4 and FP4 weights also feed tcgen05 in a padded form, which TMA makes only of rows of 128 k. So there
each 128 rows lie as [128 k][row][64 bytes], followed by the scales of all their chunks.
"""

from typing import NamedTuple

import numpy as np

from nvfp4.cuda_kernels.host.layouts.panels import (
    CHUNK_CODE_BYTES,
    CHUNK_K,
    PANEL_ROWS,
    by_strip,
    chunk_count,
)
from nvfp4.reference.formats import BLOCK, FORMATS, Format
from nvfp4.reference.tensor import QuantizedTensor

ROW_CODE_BYTES = CHUNK_K // 2
ROW_SCALE_BYTES = CHUNK_K // BLOCK
MATRIX_BYTES = 8 * 16
LONG_ROW_BYTES = 2 * ROW_CODE_BYTES


class WeightLayout(NamedTuple):
    """A way to pack weights of one format.

    They lie as [slab of rows][chunk of k], and each slab has its codes and then its scales.
    """

    name: str
    rows: int  # the weight rows in a slab
    block_scaled: bool = True  # whether a block-scaled tensor core reads it as it is
    format: str = "nvfp4"
    compute: str | None = None  # as in `pack`

    def holding(self, format: str) -> "WeightLayout":
        """Returns this layout for weights of `format`, or FRAGMENTS if no tensor core takes their codes."""
        return (self if FORMATS[format].x_formats else FRAGMENTS)._replace(format=format)

    @property
    def form(self) -> Format:
        """The record of the weights' format."""
        return FORMATS[self.format]

    @property
    def long_rows(self) -> bool:
        """Whether codes lie in rows of 128 k, so that TMA can pad them for tcgen05 to multiply 8-bit x."""
        return self.panels > 1 and any(FORMATS[x].per_byte == 1 for x in self.form.x_formats)

    @property
    def scale_bytes(self) -> int:
        """The bytes of one row's scales in one chunk.

        Tensor memory takes whole words, half of which MXFP4 leaves unused.
        """
        return ROW_SCALE_BYTES if self.long_rows and self.form.scale else self.form.scale_bytes(CHUNK_K)

    @property
    def chunk_bytes(self) -> int:
        """The bytes of one panel's codes and scales in one chunk."""
        return CHUNK_CODE_BYTES + PANEL_ROWS * self.scale_bytes

    def chunks(self, k: int) -> int:
        """Returns the number of chunks that K is padded to."""
        return chunk_count(k) + (chunk_count(k) % 2 if self.long_rows else 0)

    @property
    def panels(self) -> int:
        """The number of panels in a slab."""
        return self.rows // PANEL_ROWS

    @property
    def slab_bytes(self) -> int:
        return self.panels * self.chunk_bytes


FRAGMENTS = WeightLayout("fragments", PANEL_ROWS, block_scaled=False)  # the layout that `panels.py` describes
FP8_FRAGMENTS = FRAGMENTS._replace(name="fp8_fragments", compute="fp8")  # that of `fp8_panels.py`
WARP_SLABS = WeightLayout("warp_slabs", PANEL_ROWS)  # Scales are in lane order: row 8t + g is word 4g + t.
TENSOR_SLABS = WeightLayout("tensor_slabs", 128)  # Scales are a 128x4 tile: row 32q + i is word 4i + q.


def pack_slabs(
    layout: WeightLayout, weight: QuantizedTensor, up: QuantizedTensor | None = None
) -> np.ndarray:
    """Packs NumPy tensors as uint8 [slabs, the bytes of all their chunks]."""
    parts = [weight] if up is None else [weight, up]
    chunks = layout.chunks(weight.shape[1])

    def by_slab(arrays: list[np.ndarray], given: int, kept: int) -> np.ndarray:
        """Arranges arrays with `given` bytes for each chunk as [slab, chunk, row, `kept` bytes]."""
        panels = by_strip(arrays, chunks * given).transpose(0, 3, 1, 2, 4)
        rows = panels.reshape(len(panels) * PANEL_ROWS, chunks, given)
        rows = np.pad(rows, ((0, -len(rows) % layout.rows), (0, 0), (0, kept - given)))
        return rows.reshape(len(rows) // layout.rows, layout.rows, chunks, kept).transpose(0, 2, 1, 3)

    codes = by_slab([part.codes for part in parts], ROW_CODE_BYTES, ROW_CODE_BYTES)
    scales = by_slab([part.scales for part in parts], layout.form.scale_bytes(CHUNK_K), layout.scale_bytes)
    slabs = len(codes)
    scales = scales.reshape(slabs, chunks, 4, layout.rows // 4, layout.scale_bytes).swapaxes(2, 3)
    if layout.long_rows:
        codes = codes.reshape(slabs, -1, 2, layout.rows, ROW_CODE_BYTES).swapaxes(2, 3)
        return np.concatenate([codes.reshape(slabs, -1), scales.reshape(slabs, -1)], 1)
    codes = codes.reshape(slabs, chunks, -1, 8, 2, 16).swapaxes(3, 4)
    return np.concatenate([part.reshape(slabs, chunks, -1) for part in (codes, scales)], 2).reshape(slabs, -1)
