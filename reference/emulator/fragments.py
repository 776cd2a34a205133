"""Says which matrix element each lane holds in each register (PTX ISA 9.7.14.5 and 9.7.16.2.3).

Operands are mapped by bytes, since every instruction takes 32 bytes of K and the map is then the same for
all types.
"""

from functools import cache

import numpy as np

Coordinates = tuple[np.ndarray, ...]
_LANE = np.arange(32)[:, None]
_QUAD, _IN_QUAD = _LANE >> 2, _LANE & 3  # the ISA's groupID and threadID_in_group


def _full(*coordinates: np.ndarray) -> Coordinates:
    return tuple(array.copy() for array in np.broadcast_arrays(*coordinates))


@cache
def a_coordinates() -> Coordinates:
    """Returns A's row and byte of K, for each [lane, register, byte]."""
    register = np.arange(4)
    row, start = _QUAD + 8 * (register & 1), 4 * _IN_QUAD + 16 * (register >> 1)
    return _full(row[..., None], start[..., None] + np.arange(4))


@cache
def b_coordinates() -> Coordinates:
    """Returns B's column of the result and byte of K, for each [lane, register, byte]."""
    return _full(_QUAD[..., None], (4 * _IN_QUAD + 16 * np.arange(2))[..., None] + np.arange(4))


@cache
def d_coordinates(columns: int) -> Coordinates:
    """Returns the row and column of a 16-row accumulator, for each [lane, register]."""
    register = np.arange(columns // 2)
    return _full(_QUAD + 8 * (register >> 1 & 1), 8 * (register >> 2) + 2 * _IN_QUAD + (register & 1))


def a_scale_lanes(selector: int) -> np.ndarray:
    """Returns the lane that supplies the scales of each of A's 16 rows."""
    row = np.arange(16)
    return 4 * (row % 8) + 2 * selector + row // 8


def b_scale_lanes(selector: int) -> np.ndarray:
    return 4 * np.arange(8) + selector


@cache
def matrix_coordinates(matrices: int, transposed: bool) -> Coordinates:
    """Maps each [lane, register, byte] of ldmatrix or stmatrix to a row and a byte of that row.

    A row is named by the lane that supplies its address.
    """
    byte = np.arange(4)
    row, element = _QUAD[..., None], 2 * _IN_QUAD[..., None] + byte // 2
    if transposed:
        row, element = element, row
    return _full(8 * np.arange(matrices)[:, None] + row, 2 * element + byte % 2)


@cache
def padded_matrix_coordinates(matrices: int) -> Coordinates:
    """Returns `matrix_coordinates` for `b4x16_p64`, whose rows have 8 bytes of data, two for a register."""
    return _full(8 * np.arange(matrices)[:, None] + _QUAD[..., None], 2 * _IN_QUAD[..., None] + np.arange(2))


@cache
def byte_matrix_coordinates(registers: int, stores: bool) -> Coordinates:
    """Returns `matrix_coordinates` for the transposed bytes of stmatrix's m16n8, or of ldmatrix's m16n16."""
    register, byte = np.arange(registers)[:, None], np.arange(4)
    if stores:
        return _full(8 * register + 2 * _IN_QUAD[..., None] + byte % 2, _QUAD[..., None] + 8 * (byte // 2))
    return _full(16 * (register // 2) + 4 * _IN_QUAD[..., None] + byte, _QUAD[..., None] + 8 * (register % 2))


@cache
def tensor_memory_coordinates(shape: str, repeats: int) -> Coordinates:
    """Maps each [thread, register] of tcgen05.ld or st to a lane and column, counted from its address."""
    if shape == "32x32b":
        return _full(_LANE, np.arange(repeats))
    if shape == "16x32bx2":  # This is one half of the warp.
        return _full(_LANE[:16], np.arange(repeats))
    if shape == "16x64b":
        return _full(_QUAD + 8 * (_LANE & 1), 2 * np.arange(repeats) + (_LANE >> 1 & 1))
    if shape == "16x128b":
        register = np.arange(2 * repeats)
        return _full(_QUAD + 8 * (register & 1), 4 * (register >> 1) + _IN_QUAD)
    return d_coordinates(8 * repeats)


@cache
def scale_cells(rows: int) -> Coordinates:
    """Maps each [copy, row] of tcgen05.mma's scales to a lane and column, counted from their address."""
    row = np.arange(rows)
    return _full(32 * np.arange(4)[:, None] + row % 32, row // 32)
