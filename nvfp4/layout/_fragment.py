"""A matrix spread over the registers of some threads."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from nvfp4.layout._checks import cells, one_of, whole
from nvfp4.layout._layout import Layout
from nvfp4.layout._table import Storage, Style
from nvfp4.reference.arrays import ceil_div

WARP = 32
DTYPES: dict[str, Any] = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
_PTX_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def checked_dtype(dtype: str) -> str:
    return _PTX_NAMES.get(one_of(dtype, "dtype", (*DTYPES, *_PTX_NAMES)), dtype)


def bits_of(dtype: str) -> int:
    return int(ml_dtypes.finfo(DTYPES[dtype]).bits)


class Fragment(Layout):
    """A layout in registers. A thread's values are numbered, and fill its registers from the low bits up.

    Attributes:
        dtype: the type of the values.
        threads: the number of threads that the matrix is spread over.
        registers: the number of 32-bit registers that it takes in each thread.
    """

    def __init__(
        self, name: str, axes: tuple[str, str], dtype: str, thread: np.ndarray, value: np.ndarray
    ) -> None:
        """`thread` gives each cell's thread, and `value` its number among that thread's values."""
        self.dtype = dtype
        bits = bits_of(dtype)
        thread, value = np.broadcast_arrays(thread, value)
        register, bit = np.divmod(value * bits, 32)
        self.threads = ceil_div(int(thread.max()) + 1, WARP) * WARP
        self.registers = int(register.max()) + 1
        who = "thread" if self.threads > WARP else "lane"
        places = {"thread": thread, "warp": thread // WARP} if who == "thread" else {}
        places |= {"lane": thread % WARP, "register": register, "byte": bit // 8}
        places |= {"nibble": value % 2} if bits == 4 else {}
        super().__init__(
            name,
            axes,
            places,
            Storage((who, "register" + " (low bits on the left)" * (bits < 32)), thread, value, 32 // bits),
            Style(f"T{{{who}}} r{{register}}", (who, 1), (axes[0], 1), f"T is the {who}, r its register"),
        )

    def _holders(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the thread that holds each cell, and the cell's number among that thread's values."""
        return self._storage.down[0], self._storage.across[0]

    def _describe(self, row: int, column: int) -> str:
        place = self.locate(row, column)
        bits = bits_of(self.dtype)
        low = 8 * place.byte + 4 * getattr(place, "nibble", 0)
        warp = f"warp {place.warp} " if self.threads > WARP else ""
        return f"{warp}lane {place.lane} register {place.register}" + f"[{low + bits - 1}:{low}]" * (
            bits < 32
        )


def checked_fragment(value: Any, argument: str) -> Fragment:
    if not isinstance(value, Fragment):
        raise TypeError(
            f"{argument}={value!r} is not a matrix in registers; "
            "pass a layout from mma, wgmma, wmma_gfx12, ldmatrix, tmem_load or fragment"
        )
    return value


def fragment(
    cell_of: Callable[[np.ndarray, np.ndarray], tuple[Any, Any]],
    values: int,
    dtype: str = "float32",
    *,
    threads: int = WARP,
    name: str = "Fragment",
    axes: tuple[str, str] = ("row", "column"),
) -> Fragment:
    """Returns a register layout that you describe.

    Args:
        cell_of: a function of NumPy arrays `(thread, i)` that returns the (row, column) of that thread's
            value i. It must reach every cell of a matrix once.
        values: the number of values in each thread. Those narrower than 32 bits are packed, low bits first.
    """
    thread, value = cells(whole(threads, "threads", WARP), whole(values, "values"))
    row, column, _ = np.broadcast_arrays(*cell_of(thread, value), thread)
    if row.dtype.kind not in "iu" or column.dtype.kind not in "iu" or min(row.min(), column.min()) < 0:
        raise ValueError("cell_of gave fractions or negative numbers; return indices, dividing with //")
    shape = int(row.max()) + 1, int(column.max()) + 1
    counts = np.zeros_like(cells(*shape)[0])
    np.add.at(counts, (row, column), 1)
    if (counts != 1).any():
        bad = np.argwhere(counts != 1)[0]
        raise ValueError(
            f"cell_of reaches cell ({bad[0]}, {bad[1]}) of a {shape[0]} x {shape[1]} matrix "
            f"{counts[*bad]} times; make it reach each cell once, and check threads and values"
        )
    holders = np.empty((2, *shape), np.int32)
    holders[:, row, column] = thread, value
    return Fragment(name, axes, checked_dtype(dtype), *holders)
