"""K-major tiles in shared memory (PTX ISA 9.7.16.3), and the bank conflicts of reading them."""

import numpy as np
from numpy.typing import ArrayLike

from nvfp4.layout._checks import cells, one_of, whole
from nvfp4.layout._layout import Layout
from nvfp4.layout._table import Storage, Style
from nvfp4.reference.arrays import ceil_div

_BANKS = 32
_BANK_BYTES = 4
_CHUNK = 16
_LINE = _BANKS * _BANK_BYTES
_SLAB_BYTES = {"128B": 128, "64B": 64, "32B": 32, "none": _CHUNK}


class SharedTile(Layout):
    """A layout of bytes in shared memory."""

    def conflicts(self, row: ArrayLike, column: ArrayLike, width: int = 16) -> int:
        """Returns the worst bank conflict when lane i reads `width` bytes at (row[i], column[i]); 1 is none.

        A warp is served 128 bytes at a time: 8 lanes for 16-byte reads and `ldmatrix`, 16 lanes for 8-byte
        reads, and otherwise all. Lanes that read the same word share it.
        """
        one_of(width, "width", (1, 2, 4, 8, 16))
        addresses = np.atleast_1d(self.locate(row, column).address)
        if addresses.ndim > 1 or not 1 <= addresses.size <= 32:
            raise ValueError(f"the cells have shape {addresses.shape}; pass one for each of 1 to 32 lanes")
        if (bad := np.flatnonzero(addresses % width)).size:
            raise ValueError(
                f"lane {bad[0]} reads address {addresses[bad[0]]}, which is not a multiple of width={width}; "
                "align the cells, or pass a smaller width"
            )
        lanes = _LINE // max(width, _BANK_BYTES)
        words = np.arange(ceil_div(width, _BANK_BYTES))
        phases = np.split(addresses[:, None] // _BANK_BYTES + words, range(lanes, addresses.size, lanes))
        return max(int(np.bincount(np.unique(phase) % _BANKS).max()) for phase in phases)


def shared_memory(swizzle: str = "128B", rows: int = 8, row_bytes: int = 128, pad: int = 0) -> SharedTile:
    """Returns the layout of a K-major tile in shared memory, with the address and bank of each byte.

    Args:
        swizzle: a descriptor's mode, "128B", "64B", "32B" or "none" (8 x 16-byte matrices), in which longer
            rows are cut into slabs that follow one another. Or "linear", for plain rows.
        pad: the number of unused bytes after each "linear" row.
    """
    linear = one_of(swizzle, "swizzle", (*_SLAB_BYTES, "linear")) == "linear"
    slab = _SLAB_BYTES.get(swizzle, 1)
    row, byte = cells(whole(rows, "rows", 1 if linear else 8), whole(row_bytes, "row_bytes", slab))
    if whole(pad, "pad", least=0, most=1024) and not linear:
        raise ValueError(f"pad={pad} is only for swizzle='linear', as descriptors have none; leave it out")
    if linear:
        address = row * (row_bytes + pad) + byte
        name = f"rows {row_bytes + pad} bytes apart"
    else:
        address = (byte // slab * rows + row) * slab + byte % slab
        address ^= address // _LINE % (slab // _CHUNK) * _CHUNK
        name = "no swizzle (8 x 16-byte matrices)" if slab == _CHUNK else f"{swizzle} swizzle"
    unit = _CHUNK if not linear or (row_bytes + pad) % _CHUNK == 0 else _BANK_BYTES
    return SharedTile(
        f"Shared memory, {name}",
        ("row", "byte"),
        {"address": address, "bank": address // _BANK_BYTES % _BANKS, "chunk": address // _CHUNK},
        Storage(("address", "bank"), address // _LINE, address % _LINE, per_unit=_BANK_BYTES, row_step=_LINE),
        Style("{chunk}", ("bank", 4), ("byte", _CHUNK), "the 16-byte chunk, address // 16")
        if unit == _CHUNK
        else Style("{bank}", ("bank", 4), ("byte", _CHUNK), "bank"),
    )
