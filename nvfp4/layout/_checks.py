"""Checks of the arguments that layouts share."""

import operator
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from nvfp4.reference.arrays import ceil_div

_MAX_CELLS = 1 << 22  # The size is limited because a layout stores several integers for each cell.
_T = TypeVar("_T")


def one_of(value: _T, argument: str, allowed: Collection[_T]) -> _T:
    if not isinstance(value, str | int) or value not in allowed:
        raise ValueError(f"{argument}={value!r} is unknown; choose from {', '.join(map(repr, allowed))}")
    return value


def whole(value: Any, argument: str, unit: int = 1, least: int = 1, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument}={value!r} is not an integer; pass a whole number") from None
    if number < least or number % unit or (most is not None and number > most):
        kind = f"a multiple of {unit}" if unit > 1 else "a number"
        span = f"from {ceil_div(least, unit) * unit} {'up' if most is None else f'to {most}'}"
        raise ValueError(f"{argument}={number} is not allowed; pass {kind} {span}")
    return number


def sizes(value: Any, argument: str) -> tuple[int, int]:
    """Returns the two sizes in a (rows, columns) pair, or in text such as "64x128"."""
    try:
        rows, columns = map(int, value.split("x")) if isinstance(value, str) else map(operator.index, value)
    except (TypeError, ValueError):
        raise ValueError(f"{argument}={value!r} is not two sizes; pass (16, 32) or '16x32'") from None
    return whole(rows, f"{argument}[0]"), whole(columns, f"{argument}[1]")


def cells(rows: int, columns: int) -> np.ndarray:
    """Returns the row and the column of each cell of a matrix, as two arrays."""
    if rows * columns > _MAX_CELLS:
        raise ValueError(f"{rows} x {columns} is more than {_MAX_CELLS:,} cells; describe a smaller part")
    return np.indices((rows, columns), np.int32)


def indices(value: ArrayLike, argument: str, count: int) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{argument}={value!r} is not an integer or an array of integers; pass indices")
    if (outside := (array < 0) | (array >= count)).any():
        raise ValueError(f"{argument}={array[outside][0]} is out of range; pass 0 to {count - 1}")
    return array.astype(np.int64)
