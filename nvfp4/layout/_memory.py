"""Layouts in global memory: codes, block scales and fused weights."""

from nvfp4.layout._checks import cells, one_of, whole
from nvfp4.layout._layout import Layout
from nvfp4.layout._table import Storage, Style
from nvfp4.reference.arrays import ceil_div
from nvfp4.reference.formats import FORMATS

PAIR = ("gate", "up")
_SCALE_TILES = {"128x4": 128, "8x4": 8}


def nibbles(rows: int = 4, k: int = 16, first: str = "low") -> Layout:
    """Returns the layout of 4-bit codes, packed two to a byte.

    `first` is the nibble that holds the even element: "low", or "high" as in NF4.
    """
    row, column = cells(whole(rows, "rows"), whole(k, "k", 2))
    nibble = column % 2 ^ (one_of(first, "first", ("low", "high")) == "high")
    return Layout(
        f"4-bit codes, even element in the {first} nibble",
        ("row", "k"),
        {"byte": (row * k + column) // 2, "nibble": nibble},
        # The high nibble is drawn on the left, as a byte is written in hexadecimal.
        Storage(("row", "byte (high nibble on the left)"), row, column // 2 * 2 + 1 - nibble, per_unit=2),
        Style("{byte}\nn{nibble}", ("nibble", 1), ("nibble", 1), "byte, then nibble (n0 is bits 3:0)"),
    )


def microblocks(rows: int = 4, k: int = 64, format: str = "nvfp4") -> Layout:
    """Returns the layout of the values that share a block scale: 16 along K in "nvfp4", and 32 in "mxfp4"."""
    size = FORMATS[one_of(format, "format", ("nvfp4", "mxfp4"))].block
    row, column = cells(whole(rows, "rows"), whole(k, "k", size))
    index = row * k + column
    places = {"scale": index // size, "block": column // size, "position": column % size}
    return Layout(
        f"{format.upper()} microblocks of {size} values",
        ("row", "k"),
        places | {"byte": index // 2, "nibble": index % 2},
        Storage(("scale", "position"), index // size, column % size),
        Style("scale {scale}", ("block", 1), ("row", 1), "the block's byte among the row-major scales"),
    )


def scale_swizzle(tile: str = "128x4", rows: int | None = None, blocks: int = 4) -> Layout:
    """Returns the layout of swizzled block scales, padded to whole tiles.

    `tile` is "128x4" (CUTLASS, cuBLAS) or "8x4" (TensorRT-LLM).
    """
    height = _SCALE_TILES[one_of(tile, "tile", _SCALE_TILES)]
    row, block = cells(height if rows is None else whole(rows, "rows"), whole(blocks, "blocks"))
    number = row // height * ceil_div(blocks, 4) + block // 4
    word = 4 * (row % 32) + row % 128 // 32 if height == 128 else row % 8
    byte = 4 * (height * number + word) + block % 4
    color = ("row", 32) if height == 128 else ("row", 1)
    return Layout(
        f"{tile} scale swizzle",
        ("row", "block"),
        {"byte": byte, "tile": number},
        Storage(("offset", "byte"), byte // 16, byte % 16, row_step=16),
        Style("{byte}", color if height == 128 else ("tile", 1), color, "byte offset"),
    )


def gate_up(n: int = 16, group: int = 1, first: str = "gate") -> Layout:
    """Returns the layout of a fused [2n, K] weight's rows, where gate and up alternate every `group` rows.

    Gate is projection 0, and up is projection 1.
    """
    whole(n, "n", whole(group, "group"))
    projection, output = cells(2, n)
    second = projection ^ (one_of(first, "first", PAIR) == "up")
    row = output // group * 2 * group + second * group + output % group
    width = min(2 * n, 16)
    by_projection = ("projection", 1)
    return Layout(
        f"Gate and up in groups of {group}, {first} first",
        ("projection", "output"),
        {"row": row},
        Storage(("fused row", "+"), row // width, row % width, row_step=width),
        Style("{row}", by_projection, by_projection, "row of the fused weight", words={"projection": PAIR}),
    )
