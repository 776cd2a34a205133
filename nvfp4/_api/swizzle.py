"""The 128x4 layout of block scales, which Blackwell's tensor cores read.

Scales are zero-padded to tiles of 128 rows and 4 columns, and the tiles follow in row-major order.
Within a tile, scale (r, c) is byte `16 * (r % 32) + 4 * (r // 32) + c`.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

from nvfp4._backends.wait import copying
from nvfp4._core.array_ops import contiguous, zeros_beside
from nvfp4._core.interop import adopt
from nvfp4.reference.arrays import Array, as_bytes, ceil_div

Shape = tuple[int, ...]

_TILE_ROWS, _TILE_COLUMNS, _LANES = 128, 4, 32
_QUARTERS = _TILE_ROWS // _LANES
_DTYPES = ("int8", "float8_e4m3fn", "float8_e8m0fnu")


def _tile_counts(rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, _TILE_ROWS), ceil_div(columns, _TILE_COLUMNS)


def _padded(rows: int, columns: int) -> tuple[int, int]:
    down, across = _tile_counts(rows, columns)
    return down * _TILE_ROWS, across * _TILE_COLUMNS


def _matrix_forms(rows: int, columns: int) -> list[Shape]:
    """Returns the shapes of one swizzled matrix: flat, padded (vLLM), or in tiles of 32 x 16 (torchao)."""
    rows, columns = _padded(rows, columns)
    return [(rows * columns,), (rows, columns), (rows // _QUARTERS, columns * _QUARTERS)]


def swizzled_shapes(shape: Shape) -> list[Shape]:
    """Returns the shapes that scales of `shape` may have when swizzled. `swizzle_scales` gives the first."""
    leading = shape[:-2]
    forms = _matrix_forms(*shape[-2:])
    apart = [(*leading, *form) for form in forms]
    joined = [(math.prod(leading) * first, *rest) for first, *rest in forms]
    return list(dict.fromkeys(apart + joined))


def _check_swizzled_shape(found: Shape, shape: Shape, argument: str) -> None:
    allowed = swizzled_shapes(shape)
    *leading, rows, columns = shape
    count = math.prod(leading)
    listed = ", ".join(map(str, allowed))
    if count == 1 and found in allowed:
        return
    merged = f"flatten them and describe one matrix of {count * rows} rows"
    if found not in allowed:
        remedy = f"if they were swizzled across the leading axes, {merged}" if count > 1 else "check K and N"
        raise ValueError(
            f"{argument} has shape {found}, but scales {shape} are padded to {_padded(rows, columns)} "
            f"for the 128x4 layout and then have one of the shapes {listed}; {remedy}"
        )
    # torchao swizzles [E, N, C] as one matrix of E * N rows. With ragged N the bytes are in other places,
    # and yet there can be as many of them.
    same_size = _padded(count * rows, columns)[0] == count * _padded(rows, columns)[0]
    if rows % _TILE_ROWS and same_size and math.prod(found) and found not in allowed[:2]:
        raise ValueError(
            f"{argument} has shape {found}, which is ambiguous for scales {shape}, since {rows} rows are not "
            f"a multiple of {_TILE_ROWS}; if each matrix was padded by itself, reshape them to {allowed[0]}, "
            f"and if they were swizzled across the leading axes, as torchao does, {merged}"
        )


def unswizzle(swizzled: Array, shape: Shape, argument: str) -> Array:
    """Does the work of `unswizzle_scales`, on a uint8 array that has been through `adopt`."""
    _check_swizzled_shape(tuple(swizzled.shape), shape, argument)
    *leading, rows, columns = shape
    tiles = swizzled.reshape(*leading, *_tile_counts(rows, columns), _LANES, _QUARTERS, _TILE_COLUMNS)
    padded = tiles.swapaxes(-4, -2).reshape(*leading, *_padded(rows, columns))
    return contiguous(padded[..., :rows, :columns])


def unpermute(permuted: Array, shape: Shape) -> Array:
    """Returns row-major scales [L, rows, columns] from CuTe's view of the 128x4 layout, which has 6 axes."""
    batches, rows, columns = shape
    down, across = _tile_counts(rows, columns)
    needed = (_LANES, _QUARTERS, down, _TILE_COLUMNS, across, batches)
    if tuple(permuted.shape) != needed:
        raise ValueError(
            f"scales has shape {tuple(permuted.shape)}, but permuted scales for L={batches}, {rows} rows and "
            f"{columns} blocks have shape {needed}; check that they belong to these codes"
        )
    by_row = permuted.swapaxes(0, 5).swapaxes(1, 2).swapaxes(3, 5)  # [L, down, quarter, lane, across, column]
    return contiguous(by_row.reshape(batches, *_padded(rows, columns))[:, :rows, :columns])


def _checked_shape(shape: Any) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape={shape!r} is not a sequence of integers; pass (..., N, K // 16)") from None
    if len(sizes) < 2 or min(sizes) < 0:
        raise ValueError(f"shape={sizes} needs two or more sizes, none negative; pass (..., N, K // 16)")
    return sizes


def swizzle_scales(scales: Array) -> Array:
    """Rearranges row-major block scales into the 128x4 layout of CUTLASS, cuBLAS and torchao.

    Args:
        scales: [..., rows, columns], as uint8, int8, float8_e4m3fn or float8_e8m0fnu.

    Returns:
        A new array [..., 512 * ceil(rows / 128) * ceil(columns / 4)] of the same dtype, library and device.
        Each matrix is padded with zero bytes by itself.
    """
    array, origin = adopt(as_bytes(scales, "scales", _DTYPES), "scales")
    if array.ndim < 2:
        raise ValueError(f"scales has shape {tuple(array.shape)}, but must be [..., N, K/16]; reshape it")
    *leading, rows, columns = array.shape
    down, across = _tile_counts(rows, columns)
    size = math.prod(_padded(rows, columns))
    with copying(array, origin):
        padded = zeros_beside(array, (*leading, *_padded(rows, columns)), "uint8")
        padded[..., :rows, :columns] = array
        tiles = padded.reshape(*leading, down, _QUARTERS, _LANES, across, _TILE_COLUMNS).swapaxes(-4, -2)
        return origin.export(tiles.reshape(*leading, size)).view(scales.dtype)


def unswizzle_scales(swizzled: Array, shape: Sequence[int]) -> Array:
    """Rearranges block scales from the 128x4 layout into row-major order, ignoring what the padding holds.

    Args:
        swizzled: each matrix flat, or as [R, C], or as [R/4, 4C], where R and C are its rows and columns
            padded to multiples of 128 and 4. Leading axes may be folded into the first of these.
        shape: the shape of the row-major scales, (..., rows, columns).

    Returns:
        A new array of that shape, and of the same dtype, library and device.
    """
    array, origin = adopt(as_bytes(swizzled, "swizzled", _DTYPES), "swizzled")
    with copying(array, origin):
        return origin.export(unswizzle(array, _checked_shape(shape), "swizzled")).view(swizzled.dtype)
