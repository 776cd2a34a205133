"""A layout is one table, from a matrix's cells to their places. Both maps and all pictures read it."""

import copy
import os
from collections import namedtuple
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from nvfp4.layout._checks import indices, one_of
from nvfp4.layout._picture import Picture
from nvfp4.layout._sheet import Hue, Sheet, Span


class Storage(NamedTuple):
    """The places set out on a page. `down` and `across` give each cell's position there."""

    axes: tuple[str, str]
    down: np.ndarray
    across: np.ndarray
    per_unit: int = 1  # cells in one unit of the second axis, such as nibbles in a register
    row_step: int = 1  # of the first axis, such as bytes in a line


class Style(NamedTuple):
    """A picture's defaults. A colour is a field or an axis, and how many of its values share a hue."""

    label: str
    color: tuple[str, int]
    storage_color: tuple[str, int]
    key: str  # how to read a label
    window: tuple[int, int] | None = None  # of the matrix view, where less than fits shows the pattern best
    words: Mapping[str, tuple[str, ...]] = {}  # for the values of an axis


@cache
def _place_type(fields: tuple[str, ...]) -> Any:
    return namedtuple("Place", fields)


def _plain(array: np.ndarray) -> Any:
    return array.item() if array.ndim == 0 else array


class Layout:
    """Where each cell of a matrix is kept. The functions of `nvfp4.layout` make these.

    Attributes:
        name: what is laid out.
        shape: of the matrix.
        axes: the names of its rows and columns.
        fields: the names of the numbers that describe a place, such as lane, register and byte.
        copies: how many places hold each cell.
    """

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
        self._storage, self._style = storage._replace(down=down, across=across), style

    @property
    def T(self) -> Self:
        """The same places, for the transposed matrix."""
        other, storage = copy.copy(self), self._storage
        other.name = self.name.removesuffix(", transposed") + ", transposed" * (", transp" not in self.name)
        other.axes, other.shape = self.axes[::-1], self.shape[::-1]
        other._places = {field: array.swapaxes(1, 2) for field, array in self._places.items()}
        other._storage = storage._replace(
            down=storage.down.swapaxes(1, 2), across=storage.across.swapaxes(1, 2)
        )
        return other

    def _cell(self, row: ArrayLike, column: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        return indices(row, self.axes[0], self.shape[0]), indices(column, self.axes[1], self.shape[1])

    def _values(self, name: str) -> np.ndarray:
        """Of a field or an axis, for each [copy, row, column]."""
        if one_of(name, "field", (*self.fields, *self.axes)) in self.fields:
            return self._places[name]
        shape = (self.copies, *self.shape)
        return np.broadcast_to(np.indices(shape, sparse=True)[1 + self.axes.index(name)], shape)

    def locate(self, row: ArrayLike | None = None, column: ArrayLike | None = None, *, copy: int = 0) -> Any:
        """The places of cells, as a named tuple of `fields`. Indices broadcast; with none, every cell's."""
        if row is None and column is None:
            row, column = np.arange(self.shape[0])[:, None], np.arange(self.shape[1])
        if row is None or column is None:
            raise TypeError(f"locate needs both {' and '.join(self.axes)}; pass neither for every cell")
        at = indices(copy, "copy", self.copies), *self._cell(row, column)
        return _place_type(self.fields)(*(_plain(array[at].astype(int)) for array in self._places.values()))

    def element(self, **place: ArrayLike) -> tuple[Any, Any]:
        """The row and column kept at places, given any fields that single one out. They broadcast."""
        if not place:
            raise TypeError(f"element needs a place; pass some of {', '.join(self.fields)} by name")
        tables = [self._places[one_of(field, "field", self.fields)].ravel() for field in place]
        counts = [int(table.max()) + 1 for table in tables]
        asked = np.broadcast_arrays(*map(indices, place.values(), place, counts))
        keys, wanted = np.ravel_multi_index(tables, counts), np.ravel_multi_index(asked, counts)
        cells = self.shape[0] * self.shape[1]
        pairs = np.unique(keys * cells + np.arange(keys.size) % cells)  # copies of one cell count once
        first, end = np.searchsorted(pairs, wanted * cells), np.searchsorted(pairs, (wanted + 1) * cells)
        if (bad := np.flatnonzero(end - first != 1)).size:
            where = ", ".join(f"{f}={array.flat[bad[0]]}" for f, array in zip(place, asked, strict=True))
            if found := np.ravel(end - first)[bad[0]]:
                rest = ", ".join(field for field in self.fields if field not in place)
                raise ValueError(f"{where} holds {found} cells, not one; add some of {rest}, or use where()")
            raise ValueError(f"{where} holds no cell, being padding or unused; locate() lists those that do")
        row, column = np.divmod(pairs[first] % cells, self.shape[1])
        return _plain(row), _plain(column)

    def _matches(self, conditions: Mapping[str, ArrayLike]) -> np.ndarray:
        mask = np.ones((self.copies, *self.shape), bool)
        for name, wanted in conditions.items():
            values = self._values(name)
            mask &= np.isin(values, indices(wanted, name, int(values.max()) + 1))
        return mask

    def where(self, **conditions: ArrayLike) -> np.ndarray:
        """A mask of the cells whose fields or axes have these values, as in `where(lane=[0, 1])`."""
        return np.any(self._matches(conditions), axis=0)

    def trace(self, row: int, column: int) -> str:
        """One cell's place in words, with a line for each copy."""
        if np.ndim(row) or np.ndim(column):
            raise TypeError(f"trace takes one cell, not ({row!r}, {column!r}); use locate for many")
        return "\n".join(
            f"{self.axes[0]} {row}, {self.axes[1]} {column} -> "
            + ", ".join(f"{f} {value}" for f, value in self.locate(row, column, copy=i)._asdict().items())
            for i in range(self.copies)
        )

    def _marked(self, highlight: Any) -> np.ndarray:
        if isinstance(highlight, Mapping):
            return self._matches(highlight)
        mask, given = np.zeros((self.copies, *self.shape), bool), np.asarray(highlight)
        if given.dtype == bool and given.shape == self.shape:
            mask[:] = given
        elif given.dtype != bool and given.ndim in (1, 2) and given.shape[-1] == 2:
            mask[:, *self._cell(given[..., 0], given[..., 1])] = True
        elif given.size:
            raise ValueError(
                f"highlight has shape {given.shape} and type {given.dtype}; pass a (row, column), a list of "
                f"them, a boolean mask of shape {self.shape}, or fields such as {{'{self.fields[0]}': 0}}"
            )
        return mask

    def _per_cell(self, array: ArrayLike, argument: str) -> np.ndarray:
        if np.shape(array) != self.shape:
            raise ValueError(f"{argument} has shape {np.shape(array)}; pass one value a cell, {self.shape}")
        return np.broadcast_to(array, (self.copies, *self.shape))

    def _hue(self, color: str | ArrayLike | None, default: tuple[str, int]) -> Hue:
        if color is None or isinstance(color, str):
            name, group = default if color is None else (color, 1)
            return Hue(name, self._values(name).ravel(), group)
        if (values := self._per_cell(color, "color")).dtype.kind not in "biu":
            raise TypeError(f"color holds {values.dtype.name}; pass a whole number for each cell")
        return Hue("color", values.astype(int).ravel(), 1)

    def _template(self, template: str) -> Any:
        tables = {name: self._values(name) for name in (*self.axes, *self.fields)}
        try:
            template.format(**dict.fromkeys(tables, 0))
        except (KeyError, IndexError, ValueError):
            names = ", ".join(f"{{{name}}}" for name in tables)
            raise ValueError(f"label={template!r} cannot be filled in; it may use {names}") from None
        used = {name: table for name, table in tables.items() if name in template}
        return lambda run: template.format(**{name: table.flat[run[0]] for name, table in used.items()})

    def _name_run(self, run: np.ndarray) -> str:
        rows, columns = np.unravel_index(run[[0, -1]], (self.copies, *self.shape))[1:]
        parts = [
            words[a] if (words := self._style.words.get(axis)) else f"{a}" if a == b else f"{a}-{b}"
            for axis, (a, b) in zip(self.axes, (rows, columns), strict=True)
        ]
        return (" " if self._style.words else ",").join(parts)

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
        """A picture, which shows itself in Jupyter, prints as text and can be saved.

        Args:
            highlight: a (row, column), a list of them, a boolean mask, or fields as in `{"lane": 5}`.
            view: "matrix" labels each cell with its place, and "storage" each place with its cell.
            rows, columns: a (start, stop) of the view's own grid. By default, as much as stays legible.
            color: a field or an axis, or an array with a whole number for each cell.
            label: a template such as "{lane}:{register}", or an array with a value for each cell.
            title: in place of the layout's name.
        """
        style, storage, count = self._style, self._storage, self.copies * self.shape[0] * self.shape[1]
        marked: Any = None if highlight is None else self._marked(highlight).ravel()
        text, key = self._template(label if isinstance(label, str) else style.label), style.key
        if one_of(view, "view", ("matrix", "storage")) == "matrix":
            grid, axes = np.arange(count // self.copies).reshape(self.shape), self.axes
            hue, steps = self._hue(color, style.color), (1, 1)
            marked = None if marked is None else marked.reshape(self.copies, -1).any(0)
        else:
            grid = np.full((storage.down.max() + 1, storage.across.max() + 1), -1)
            grid[storage.down.ravel(), storage.across.ravel()] = np.arange(count)
            hue, axes = self._hue(color, style.storage_color), storage.axes
            steps = storage.row_step, storage.per_unit

        def joins(left: int, right: int) -> bool:
            """Neighbours share a label if it would be the same, or can be written as a range."""
            same = text([left]) == text([right])
            return same and (view == "matrix" or label is not None or right - left in (1, self.shape[1]))

        name_run = text
        if isinstance(label, str):
            key = label.replace("\n", " ").replace("{", "<").replace("}", ">")
        elif label is not None:
            values, key = self._per_cell(label, "label"), ""
            spec = "" if values.dtype.kind in "biuSUO" else ".4g"

            def name_run(run: np.ndarray) -> str:
                return format(float(values.flat[run[0]]) if spec else values.flat[run[0]], spec)

        elif view == "storage":
            name_run, key = self._name_run, ",".join(self.axes)
        merges = joins if label is None or isinstance(label, str) else lambda left, right: False
        sheet = Sheet(title or self.name, key, axes, steps, grid, hue, marked, name_run, merges, style.words)
        return Picture(sheet.page(rows, columns, style.window if view == "matrix" else None))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the default picture. `draw(...).save(path)` writes any other."""
        self.draw().save(path)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> Any:
        return self.draw()._repr_mimebundle_(include, exclude)

    def __repr__(self) -> str:
        (rows, columns), axes = self.shape, self.axes
        return f"<{self.name}: {rows} {axes[0]} x {columns} {axes[1]} -> {', '.join(self.fields)}>"
