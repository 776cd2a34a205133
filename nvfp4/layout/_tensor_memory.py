"""Blackwell's tensor memory: 128 lanes by 512 columns of 32 bits (PTX ISA 9.7.16)."""

import numpy as np

from nvfp4.layout._checks import cells, one_of, whole
from nvfp4.layout._fragment import Fragment
from nvfp4.layout._instructions import warp_holders
from nvfp4.layout._layout import Layout
from nvfp4.layout._table import Storage, Style
from nvfp4.reference.arrays import ceil_div

LANES, COLUMNS = 128, 512
# Each shape of `tcgen05.ld` covers this many lanes and columns.
LOADS = {"32x32b": (32, 1), "16x64b": (16, 2), "16x128b": (16, 4), "16x256b": (16, 8)}
_MAX_REGISTERS = 128


def tmem_accumulator(n: int = 128) -> Layout:
    """Returns the layout of `tcgen05.mma`'s 128 x n accumulator, with the warp that can read each cell."""
    lane, column = cells(LANES, whole(n, "n", 8, most=256))
    return Layout(
        f"tcgen05 m128n{n} accumulator in tensor memory",
        ("m", "n"),
        {"lane": lane, "column": column, "address": lane << 16 | column, "warp": lane // 32},
        Storage(("lane", "column"), lane, column),
        Style(
            "L{lane} c{column}", ("warp", 1), ("warp", 1), "L is the lane, c the column", window=(LANES, 4)
        ),
    )


def tmem_scales(rows: int = 128, blocks: int = 4) -> Layout:
    """Returns the layout of A's or B's block scales, each of which is kept four times, 32 lanes apart."""
    row, block = cells(whole(rows, "rows", 8, most=256), whole(blocks, "blocks"))
    stride = 4 * ceil_div(rows, LANES)  # the columns that each four blocks take
    whole(blocks, "blocks", most=4 * COLUMNS // stride)
    lane, column = row % 32 + 32 * np.arange(4)[:, None, None], block // 4 * stride + row // 32
    return Layout(
        "tcgen05 block scales in tensor memory",
        ("row", "block"),
        {"lane": lane, "column": column, "byte": block % 4, "address": lane << 16 | column},
        Storage(("lane", "column"), lane, 4 * column + block % 4, per_unit=4),
        Style(
            "L{lane} c{column}",
            ("column", 1),
            ("row", 32),
            "L is the first of four lanes, 32 apart, and c the column; the byte is block mod 4",
        ),
    )


def load_holders(shape: str, lane: np.ndarray, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the thread and the register that `tcgen05.ld` puts each cell in."""
    if shape == "32x32b":
        return lane, column
    if shape == "16x64b":
        return 4 * (lane % 8) + 2 * (column % 2) + lane // 8, column // 2
    return warp_holders(lane, column, 16, LOADS[shape][1] // 4)


def tmem_load(shape: str = "32x32b", repeats: int = 8) -> Fragment:
    """Returns the fragment of one warp's `tcgen05.ld` or `st`, with the modifiers `.<shape>.x<repeats>`.

    Its lanes and columns count from the instruction's address.
    """
    lanes, columns = LOADS[one_of(shape, "shape", LOADS)]
    most = _MAX_REGISTERS * 32 // (lanes * columns)
    one_of(repeats, "repeats", [1 << i for i in range(most.bit_length())])
    holders = load_holders(shape, *cells(lanes, columns * repeats))
    return Fragment(f"tcgen05.ld.{shape}.x{repeats}", ("tmem_lane", "tmem_column"), "float32", *holders)
