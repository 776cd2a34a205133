"""The fragments of tensor-core instructions (PTX ISA 9.7.14.5 and 9.7.15.5.1).

In NVIDIA's fragments, lane 4g + t holds row g (and g + 8), and the t-th quarter of each stretch of columns.
"""

import numpy as np

from nvfp4.layout._checks import cells, one_of, sizes, whole
from nvfp4.layout._fragment import WARP, Fragment, bits_of, checked_dtype
from nvfp4.layout._layout import Layout
from nvfp4.layout._table import Storage, Style

Shape = tuple[int, int] | str | None
Holders = tuple[np.ndarray, np.ndarray]  # each cell's lane, and its number among that lane's values

_AXES = {"a": ("m", "k"), "b": ("n", "k"), "d": ("m", "n")}
_K_BITS = 256  # Every instruction here takes this many bits of K from each row.


def _operand(operand: str, dtype: str | None, allowed: str) -> tuple[str, str]:
    role = one_of(operand.lower() if isinstance(operand, str) else operand, "operand", tuple(allowed))
    role = "d" if role == "c" else role
    return role, checked_dtype(dtype or ("float32" if role == "d" else "float16"))


def _cells(shape: Shape, atom: tuple[int, int], default: tuple[int, int] | None = None) -> np.ndarray:
    rows, columns = default or atom if shape is None else sizes(shape, "shape")
    if rows % atom[0] or columns % atom[1]:
        raise ValueError(
            f"shape={shape!r} is not made of whole {atom[0]} x {atom[1]} fragments; pass multiples of those"
        )
    return cells(rows, columns)


def warp_holders(row: np.ndarray, column: np.ndarray, height: int, piece: int) -> Holders:
    """Returns each cell's lane and value number, for NVIDIA fragments of `height` rows.

    A lane holds `piece` neighbouring columns at a time. Fragments repeat across first, and then down.
    """
    halves = height // 8
    stretches = (int(column.max()) + 1) // (4 * piece)
    pieces = (row // height * stretches + column // (4 * piece)) * halves + row % height // 8
    return 4 * (row % 8) + column // piece % 4, pieces * piece + column % piece


def mma(operand: str = "d", dtype: str | None = None, shape: Shape = None) -> Fragment:
    """Returns a fragment of `mma.sync` m16n8: "a" [m, k], "b" [n, k], or the accumulator "c" or "d" [m, n].

    Args:
        dtype: an operand's type sets k: 64 for "e2m1", 32 for bytes, 16 for "float16" (the default) and 8
            for "float32" (tf32). An accumulator is "float32" unless it has been packed into a narrower type.
        shape: the size of a matrix of several fragments. They take consecutive registers, across and then
            down.
    """
    role, dtype = _operand(operand, dtype, "abcd")
    k = _K_BITS // bits_of(dtype)
    height = 8 if role == "b" else 16
    row, column = _cells(shape, (height, 8 if role == "d" else k))
    name = "mma.sync m16n8 accumulator" if role == "d" else f"mma.sync m16n8k{k} {role.upper()}"
    holders = warp_holders(row, column, height, 2 if role == "d" else k // 8)
    return Fragment(f"{name}, {dtype}", _AXES[role], dtype, *holders)


def wgmma(operand: str = "d", dtype: str | None = None, shape: Shape = None) -> Fragment:
    """Returns a fragment of `wgmma` m64: "a" [m, k] or the accumulator "d" [m, n]. Arguments are `mma`'s."""
    if operand in ("b", "B"):
        raise ValueError(f"operand={operand!r} of wgmma is never in registers; see shared_memory()")
    role, dtype = _operand(operand, dtype, "acd")
    if role == "a" and dtype == "e2m1":
        raise ValueError("dtype='e2m1' is not an operand of wgmma; decode it to 'e4m3' or a 16-bit type")
    k = _K_BITS // bits_of(dtype)
    row, column = _cells(shape, (64, k)) if role == "a" else _cells(shape, (64, 8), (64, 16))
    lane, value = warp_holders(row // 64 * 16 + row % 16, column, 16, 2 if role == "d" else k // 8)
    name = f"wgmma m64n{row.shape[1]} accumulator" if role == "d" else f"wgmma m64k{k} A"
    return Fragment(f"{name}, {dtype}", _AXES[role], dtype, row % 64 // 16 * WARP + lane, value)


def wmma_gfx12(dtype: str = "float32", shape: Shape = None) -> Fragment:
    """Returns the 16 x 16 accumulator of AMD's gfx12 WMMA, in a wave of 32. See `mma` for arguments."""
    row, column = _cells(shape, (16, 16))
    dtype = checked_dtype(dtype)
    atom = row // 16 * (row.shape[1] // 16) + column // 16
    lane, value = row % 16 // 8 * 16 + column % 16, 8 * atom + row % 8
    return Fragment(f"gfx12 WMMA accumulator, {dtype}", _AXES["d"], dtype, lane, value)


def ldmatrix(matrices: int = 4, trans: bool = False, dtype: str = "float16") -> Fragment:
    """Returns the fragment that `ldmatrix` loads or `stmatrix` stores.

    Row r is the 16 bytes at the address that lane r gives.
    """
    one_of(matrices, "matrices", (1, 2, 4))
    dtype = checked_dtype(dtype)
    if one_of(trans, "trans", (False, True)) and bits_of(dtype) != 16:
        raise ValueError(f"dtype={dtype!r} cannot go with trans, which moves 16-bit values; pass 'float16'")
    row, column = cells(8 * matrices, 128 // bits_of(dtype))
    if trans:
        row, column = row // 8 * 8 + column, row % 8
    name = f"ldmatrix.x{matrices}{'.trans' * trans}, {dtype}"
    return Fragment(name, ("row", "column"), dtype, *warp_holders(row, column, 8, 32 // bits_of(dtype)))


def mma_scales(operand: str = "a", blocks: int = 4, thread_id: int = 0, byte_id: int = 0) -> Layout:
    """Returns the layout of the scales that block-scaled `mma.sync` reads from a register, for "a" or "b".

    Args:
        blocks: the number of scales in a row: 4 for NVFP4 (`scale_vec::4X`), 2 for MXFP4, 1 for `mxf8f6f4`.
        thread_id, byte_id: the instruction's selectors.
    """
    role = _operand(operand, None, "ab")[0]
    one_of(blocks, "blocks", (1, 2, 4))
    whole(thread_id, "thread_id", least=0, most=1 if role == "a" else 3)
    whole(byte_id, "byte_id", blocks, least=0, most=4 - blocks)
    row, block = cells(16 if role == "a" else 8, blocks)
    lane = 4 * (row % 8) + (2 * thread_id + row // 8 if role == "a" else thread_id)
    return Layout(
        f"mma.sync {blocks}X scales of {role.upper()}, selectors {{{byte_id}, {thread_id}}}",
        (_AXES[role][0], "block"),
        {"lane": lane, "register": 0, "byte": byte_id + block},
        Storage(("lane", "byte"), lane, byte_id + block),
        Style("T{lane} b{byte}", ("byte", 1), ("block", 1), "T is the lane, b the byte of its register"),
    )
