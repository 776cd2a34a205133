"""The packed layouts of Blackwell's block-scaled tensor cores. They are private and never stored.

A *slab* is 64 k of some rows, just as the tensor core wants it in shared memory. Codes lie as
[8 rows][32 k][row][16 bytes], so that every 8 x 16-byte matrix is contiguous and needs no swizzle.
A row's four scales are one word. Weight rows are in the order of `panels`, as [panel, strip, half, g].
"""

from typing import NamedTuple

import numpy as np

from nvfp4.reference.formats import BLOCK
from nvfp4.reference.panels import CHUNK_BYTES, CHUNK_K, PANEL_ROWS, by_strip, chunk_count
from nvfp4.reference.tensor import QuantizedTensor

ROW_CODE_BYTES = CHUNK_K // 2
ROW_SCALE_BYTES = CHUNK_K // BLOCK
MATRIX_BYTES = 8 * 16


class Layout(NamedTuple):
    """Weights lie as [slab of rows][chunk of k], each slab with its codes and then its scales."""

    name: str
    rows: int
    native: bool = True

    @property
    def panels(self) -> int:
        return self.rows // PANEL_ROWS

    @property
    def slab_bytes(self) -> int:
        return self.panels * CHUNK_BYTES


FRAGMENTS = Layout("fragments", PANEL_ROWS, native=False)  # that of `panels`
WARP_SLABS = Layout("warp_slabs", PANEL_ROWS)  # scales in lane order: row 8t + g is word 4g + t
TENSOR_SLABS = Layout("tensor_slabs", 128)  # scales as a 128x4 tile: row 32q + i is word 4i + q


def pack_slabs(layout: Layout, weight: QuantizedTensor, up: QuantizedTensor | None = None) -> np.ndarray:
    """uint8 [slabs, chunks, slab bytes] from NumPy tensors."""
    parts, chunks = [weight] if up is None else [weight, up], chunk_count(weight.shape[1])

    def by_slab(arrays: list[np.ndarray], row_bytes: int) -> np.ndarray:
        panels = by_strip(arrays, chunks * row_bytes).transpose(0, 3, 1, 2, 4)
        rows = panels.reshape(-1, chunks, row_bytes)
        rows = np.pad(rows, ((0, -len(rows) % layout.rows), (0, 0), (0, 0)))
        return rows.reshape(-1, layout.rows, chunks, row_bytes).transpose(0, 2, 1, 3)

    codes = by_slab([part.codes for part in parts], ROW_CODE_BYTES)
    scales = by_slab([part.scales for part in parts], ROW_SCALE_BYTES)
    outer = codes.shape[:2]
    codes = codes.reshape(*outer, -1, 8, 2, 16).swapaxes(3, 4)
    scales = scales.reshape(*outer, 4, -1, ROW_SCALE_BYTES).swapaxes(2, 3)
    return np.concatenate([codes.reshape(*outer, -1), scales.reshape(*outer, -1)], 2)
