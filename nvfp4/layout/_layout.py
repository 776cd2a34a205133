"""`Layout` adds the public look-ups and pictures to a table of places."""

import copy
import os
from collections import namedtuple
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from nvfp4.layout._checks import indices, one_of
from nvfp4.layout._picture import Picture
from nvfp4.layout._sheet import Span
from nvfp4.layout._table import Table
from nvfp4.layout._views import sheet

_TRANSPOSED = ", transposed"


@cache
def _place_type(fields: tuple[str, ...]) -> Any:
    return namedtuple("Place", fields)


def _plain(array: np.ndarray) -> Any:
    return array.item() if array.ndim == 0 else array


class Layout(Table):
    """Says where each cell of a matrix is kept. The functions of `nvfp4.layout` make these.

    Attributes:
        name: what is laid out.
        shape: the matrix's numbers of rows and columns.
        axes: the names of its rows and columns.
        fields: the names of the numbers that describe a place, such as lane, register and byte.
        copies: how many places hold each cell.
    """

    @property
    def T(self) -> Self:
        """The layout of the transposed matrix, with every value in the same place."""
        other = copy.copy(self)
        storage = self._storage
        plain = self.name.removesuffix(_TRANSPOSED)
        other.name = plain + _TRANSPOSED if plain == self.name else plain
        other.axes, other.shape = self.axes[::-1], self.shape[::-1]
        other._places = {field: array.swapaxes(1, 2) for field, array in self._places.items()}
        other._storage = storage._replace(
            down=storage.down.swapaxes(1, 2), across=storage.across.swapaxes(1, 2)
        )
        return other

    def locate(self, row: ArrayLike | None = None, column: ArrayLike | None = None, *, copy: int = 0) -> Any:
        """Returns the places of cells, as a named tuple of `fields`.

        The indices broadcast. With none, it returns the place of every cell.
        """
        if row is None and column is None:
            row, column = np.arange(self.shape[0])[:, None], np.arange(self.shape[1])
        if row is None or column is None:
            raise TypeError(f"locate needs both {' and '.join(self.axes)}; pass neither for every cell")
        at = indices(copy, "copy", self.copies), *self._cell(row, column)
        return _place_type(self.fields)(*(_plain(array[at].astype(int)) for array in self._places.values()))

    def element(self, **place: ArrayLike) -> tuple[Any, Any]:
        """Returns the row and column at a place, given any fields that single it out. Arrays broadcast."""
        if not place:
            raise TypeError(f"element needs a place; pass some of {', '.join(self.fields)} by name")
        tables = [self._places[one_of(field, "field", self.fields)].ravel() for field in place]
        counts = [int(table.max()) + 1 for table in tables]
        asked = np.broadcast_arrays(*map(indices, place.values(), place, counts))
        keys, wanted = np.ravel_multi_index(tables, counts), np.ravel_multi_index(asked, counts)
        cells = self.shape[0] * self.shape[1]
        pairs = np.sort(keys * cells + np.arange(keys.size) % cells)
        # Copies of one cell count once. np.unique is far slower.
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        first, end = np.searchsorted(pairs, wanted * cells), np.searchsorted(pairs, (wanted + 1) * cells)
        if (bad := np.flatnonzero(end - first != 1)).size:
            where = ", ".join(f"{f}={array.flat[bad[0]]}" for f, array in zip(place, asked, strict=True))
            if found := np.ravel(end - first)[bad[0]]:
                rest = ", ".join(field for field in self.fields if field not in place)
                raise ValueError(f"{where} holds {found} cells, not one; add some of {rest}, or use where()")
            raise ValueError(f"{where} holds no cell, being padding or unused; locate() lists those that do")
        row, column = np.divmod(pairs[first] % cells, self.shape[1])
        return _plain(row), _plain(column)

    def where(self, **conditions: ArrayLike) -> np.ndarray:
        """Returns a mask of the cells whose fields or axes have these values, as in `where(lane=[0, 1])`."""
        return np.any(self._matches(conditions), axis=0)

    def trace(self, row: int, column: int) -> str:
        """Describes one cell's place in words, with a line for each copy."""
        if np.ndim(row) or np.ndim(column):
            raise TypeError(f"trace takes one cell, not ({row!r}, {column!r}); use locate for many")
        return "\n".join(
            f"{self.axes[0]} {row}, {self.axes[1]} {column} -> "
            + ", ".join(f"{f} {value}" for f, value in self.locate(row, column, copy=i)._asdict().items())
            for i in range(self.copies)
        )

    def draw(
        self,
        highlight: Any = None,
        *,
        view: str = "matrix",
        rows: Span = None,
        columns: Span = None,
        color: str | ArrayLike | None = None,
        label: str | ArrayLike | None = None,
        title: str | None = None,
    ) -> Picture:
        """Returns a picture, which shows itself in Jupyter, prints as text and can be saved.

        Args:
            highlight: a (row, column), a list of them, a boolean mask, or fields as in `{"lane": 5}`.
            view: "matrix" labels each cell with its place, and "storage" each place with its cell.
            rows, columns: a (start, stop) of the view's own grid. The default is what stays legible.
            color: a field or an axis, or an array with a whole number for each cell.
            label: a template such as "{lane}:{register}", or an array with a value for each cell.
            title: the heading. The default is the layout's name.
        """
        storage = one_of(view, "view", ("matrix", "storage")) == "storage"
        whole_view = sheet(self, storage, highlight, color, label, title or self.name)
        return Picture(whole_view.page(rows, columns, None if storage else self._style.window))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the default picture. `draw(...).save(path)` writes any other."""
        self.draw().save(path)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> Any:
        return self.draw()._repr_mimebundle_(include, exclude)

    def __repr__(self) -> str:
        rows, columns = self.shape
        return f"<{self.name}: {rows} {self.axes[0]} x {columns} {self.axes[1]} -> {', '.join(self.fields)}>"
