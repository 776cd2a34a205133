"""The data of a layout: one table, from a matrix's cells to their places. Look-ups and pictures read it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nvfp4.layout._checks import indices, one_of


class Storage(NamedTuple):
    """How the storage view sets out the places. `down` and `across` give each cell's position in it."""

    axes: tuple[str, str]
    down: np.ndarray
    across: np.ndarray
    per_unit: int = 1  # cells in one unit of the second axis, such as nibbles in a register
    row_step: int = 1  # units of the first axis in one row, such as bytes in a line


class Style(NamedTuple):
    """A picture's defaults. A colour names a field or axis, and says how many of its values share a hue."""

    label: str
    color: tuple[str, int]
    storage_color: tuple[str, int]
    key: str  # how to read a label
    window: tuple[int, int] | None = None  # the most rows and columns that the matrix view shows by default
    words: Mapping[str, tuple[str, ...]] = {}  # names for the values of an axis or a field
    apart: tuple[str, ...] = ()  # the fields in which cells must agree to share a label


class Table:
    """The place of every [copy, row, column] of a matrix. `Layout` documents the public attributes."""

    def __init__(
        self,
        name: str,
        axes: tuple[str, str],
        places: Mapping[str, ArrayLike],
        storage: Storage,
        style: Style,
    ) -> None:
        *columns, down, across = (
            array.reshape(-1, *array.shape[-2:])  # [copy, row, column]
            for array in np.broadcast_arrays(*places.values(), storage.down, storage.across)
        )
        self.name, self.axes, self.fields = name, axes, tuple(places)
        self.copies, self.shape = len(down), down.shape[1:]
        self._places = dict(zip(places, columns, strict=True))
        self._storage = storage._replace(down=down, across=across)
        self._style = style

    def _cell(self, row: ArrayLike, column: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        return indices(row, self.axes[0], self.shape[0]), indices(column, self.axes[1], self.shape[1])

    def _values(self, name: str) -> np.ndarray:
        """Returns the value of a field or an axis at each [copy, row, column]."""
        if one_of(name, "field", (*self.fields, *self.axes)) in self.fields:
            return self._places[name]
        shape = (self.copies, *self.shape)
        return np.broadcast_to(np.indices(shape, sparse=True)[1 + self.axes.index(name)], shape)

    def _matches(self, conditions: Mapping[str, ArrayLike]) -> np.ndarray:
        mask = np.ones((self.copies, *self.shape), bool)
        for name, wanted in conditions.items():
            values = self._values(name)
            mask &= np.isin(values, indices(wanted, name, int(values.max()) + 1))
        return mask
