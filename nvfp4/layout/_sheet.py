"""Chooses what a picture shows: which part of a grid, with which labels and hues."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nvfp4.layout._checks import whole
from nvfp4.reference.arrays import ceil_div

Span = tuple[int, int] | range | slice | None

HUES = 8
PANEL_ROWS = 32  # Taller grids are folded into panels, side by side.
_MAX_PANELS = 4
_MAX_COLUMNS = 256
_MAX_LABELS = 2500
_MAX_CELLS = 1 << 18
# The sizes below are in inches.
_PAGE_WIDTH = 13.0
_MAX_WIDTH = 24.0
_MAX_HEIGHT = 24.0
_CHARACTER = 0.072  # the width of a label's character
_LINE = 0.135  # the height of a label's line
_MARGIN = 0.11  # the room around a label
_NARROWEST = 0.04  # the least width of a cell
_PLAIN = 9.0, 6.0  # the width and height of a picture with no labels
_ROOMY = 0.13  # Cells are widened towards this, so that one that shares its label can still be pointed at.
PANEL_GAP = 0.55


class Hue(NamedTuple):
    name: str
    values: np.ndarray  # the value that colours each entry
    step: int  # the number of consecutive values that share a hue


class Run(NamedTuple):
    """Neighbouring cells of one row that share a label."""

    row: int
    start: int
    stop: int
    label: str


class Page(NamedTuple):
    """The part of a sheet that is drawn. Its arrays and runs count from that part's top left corner."""

    title: str
    notes: list[str]
    axes: tuple[str, str]
    steps: tuple[int, int]  # axis units in a row, and cells in an axis unit
    rows: range
    columns: range
    hues: np.ndarray  # -1 where there is nothing
    legend: tuple[str, dict[int, str]]
    marked: np.ndarray | None
    runs: list[Run]
    cell: tuple[float, float]  # the width and height of a cell, in inches
    panels: int
    words: Mapping[str, tuple[str, ...]]  # names for the values of an axis

    def tick(self, axis: int, index: int) -> str:
        """Returns the name of a row (axis 0) or a column (axis 1) of the whole grid."""
        value = index // self.steps[1] if axis else index * self.steps[0]
        return self.words[self.axes[axis]][value] if self.axes[axis] in self.words else str(value)


def _span(given: Any, argument: str, count: int) -> range:
    if isinstance(given, range | slice) and given.step in (None, 1):
        given = given.start or 0, count if given.stop is None else given.stop
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"{argument}={given!r} is not a span; pass (start, stop), such as (0, {count})")
    start = whole(given[0], f"{argument}[0]", least=0, most=count - 1)
    return range(start, whole(given[1], f"{argument}[1]", least=start + 1, most=count))


def _around(focus: int, size: int, count: int) -> range:
    start = focus // size * size
    return range(start, min(start + size, count))


def _cell_size(runs: list[Run]) -> tuple[float, float]:
    width = _NARROWEST
    lines = 1
    for run in runs:
        parts = run.label.split("\n")
        width = max(width, (max(map(len, parts)) * _CHARACTER + _MARGIN) / (run.stop - run.start))
        lines = max(lines, len(parts))
    return width, lines * _LINE + _MARGIN


class Sheet(NamedTuple):
    """A whole view of a layout. `grid` holds each position's entry (see `_views`), or -1 if it is empty."""

    title: str
    key: str
    axes: tuple[str, str]
    steps: tuple[int, int]
    grid: np.ndarray
    hue: Hue
    marked: np.ndarray | None
    name_run: Callable[[np.ndarray], str]
    joins: Callable[[int, int], bool]
    words: Mapping[str, tuple[str, ...]]

    def _part(self, rows: range, columns: range) -> np.ndarray:
        return self.grid[rows.start : rows.stop, columns.start : columns.stop]

    def _runs(self, rows: range, columns: range) -> list[Run]:
        runs = []
        for row, line in enumerate(self._part(rows, columns)):
            start = 0
            for stop in range(1, len(line) + 1):
                pair = line[stop - 1 : stop + 1]
                if len(pair) < 2 or pair.min() < 0 or not self.joins(*pair):
                    runs += [Run(row, start, stop, self.name_run(line[start:stop]))] if pair[0] >= 0 else []
                    start = stop
        return runs

    def _window(self, rows: Span, columns: Span, most: tuple[int, int]) -> tuple[range, range]:
        """Returns the rows and columns to show. By default they fill a page, around the first highlight."""
        height, width = self.grid.shape
        found: Any = [] if self.marked is None else np.argwhere(self.marked[self.grid] & (self.grid >= 0))
        top, left = map(int, found[0]) if len(found) else (0, 0)
        down = _around(top, PANEL_ROWS, height) if rows is None else _span(rows, "rows", height)
        across = _around(left, most[1], width) if columns is None else _span(columns, "columns", width)
        cell = _cell_size(self._runs(down[-2:], across[:_MAX_COLUMNS]))[0]
        if columns is None and cell * len(across) > _PAGE_WIDTH:
            across = _around(left, 1 << max(int(_PAGE_WIDTH / cell), 1).bit_length() - 1, width)
        if rows is None:
            panels = min(max(int(_PAGE_WIDTH / (cell * len(across) + PANEL_GAP)), 1), _MAX_PANELS)
            down = _around(top, min(PANEL_ROWS << panels.bit_length() - 1, most[0]), height)
        return down, across

    def _legend(self, buckets: np.ndarray) -> tuple[np.ndarray, tuple[str, dict[int, str]]]:
        name, size = self.hue.name, self.hue.step
        distinct = np.unique(buckets)
        if len(distinct) > HUES:
            title = f"{name} mod {HUES}" if size == 1 else f"({name} // {size}) mod {HUES}"
            return buckets % HUES, (title, {int(i): str(i) for i in np.unique(distinct % HUES)})
        names = [f"{g}" if size == 1 else f"{g * size}-{g * size + size - 1}" for g in distinct]
        names = [self.words[name][g] for g in distinct] if name in self.words else names
        return np.searchsorted(distinct, buckets), (name, dict(enumerate(names)))

    def page(self, rows: Span, columns: Span, window: tuple[int, int] | None) -> Page:
        down, across = self._window(rows, columns, window or (_MAX_PANELS * PANEL_ROWS, _MAX_COLUMNS))
        part = self._part(down, across)
        if part.size > _MAX_CELLS:
            raise ValueError(f"{part.shape} cells are too many to draw; pass narrower rows or columns")
        runs = self._runs(down, across) if part.size <= 8 * _MAX_LABELS else []
        width, height = _cell_size(runs)
        panels = ceil_div(len(down), PANEL_ROWS)
        if panels * (width * len(across) + PANEL_GAP) > _PAGE_WIDTH * 1.2:
            panels = 1
        width = max(width, min(_ROOMY, _PLAIN[0] / panels / len(across)))
        notes = [f"Labels: {self.key}."] if self.key else []
        too_big = width * len(across) > _MAX_WIDTH or height * len(down) / panels > _MAX_HEIGHT
        if too_big or len(runs) > _MAX_LABELS or (not runs and (part >= 0).any()):
            runs = []
            panels = 1
            notes = ["Too large for labels."]
            width, height = min(_PLAIN[0] / len(across), 0.25), min(_PLAIN[1] / len(down), 0.25)
        for noun, span, count in zip(("Rows", "Columns"), (down, across), self.grid.shape, strict=True):
            notes += [f"{noun} {span[0]}-{span[-1]} of {count}."] if len(span) < count else []
        hues = np.full(part.shape, -1)
        used = part >= 0
        hues[used], legend = self._legend(self.hue.values[part[used]] // self.hue.step)
        marked = None if self.marked is None else self.marked[part] & used
        if self.marked is not None and marked is not None and (hidden := self.marked.sum() - marked.sum()):
            notes.append(f"{hidden} more highlighted outside.")
        drawn = hues, legend, marked, runs, (width, height), panels
        return Page(self.title, notes, self.axes, self.steps, down, across, *drawn, self.words)
