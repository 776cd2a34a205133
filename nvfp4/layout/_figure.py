"""Draws a page with matplotlib. Nothing else in the package imports it."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nvfp4.layout._sheet import PANEL_GAP, PANEL_ROWS, Page, Run

# This is Paul Tol's "light" scheme, made for labelled cells and colour-blind readers. White means no cell.
_COLORS = to_rgba_array(
    ["#77AADD", "#EEDD88", "#EE8866", "#99DDFF", "#44BB99", "#FFAABB", "#BBCC33", "#DDDDDD", "#FFFFFF"]
)
_INK, _SOFT_INK = "#111111", "#555555"
_FADE = 0.72  # how far the cells that are not highlighted fade towards white
_FOOT = 0.82  # Notches and bars begin at this fraction of a row's height, below the label.
_DIVIDED = 0.06  # Cells at least this many inches wide are marked off by notches when they share a label.
_TICK_INCHES = 0.24, 0.17  # the least distance between ticks, across and down


def _outline(mask: np.ndarray) -> list[Any]:
    padded = np.pad(mask, 1)
    upright = np.argwhere(padded[1:-1, 1:] != padded[1:-1, :-1])
    level = np.argwhere(padded[1:, 1:-1] != padded[:-1, 1:-1])
    return [[(x, y), (x, y + 1)] for y, x in upright] + [[(x, y), (x + 1, y)] for y, x in level]


def _stride(inches: float, least: float) -> int:
    return 1 << max(int(np.ceil(np.log2(least / inches))), 0)


def _ticks(axes: Any, page: Page, rows: range) -> None:
    width, height = page.cell
    per_unit = page.steps[1]
    shortest = min((run.stop - run.start for run in page.runs), default=1) if per_unit == 1 else 1
    shortest = shortest if shortest < len(page.columns) else 1
    stride = per_unit * max(_stride(width * per_unit, _TICK_INCHES[0]), shortest)
    columns = [column for column in page.columns if column % stride == 0] or [page.columns[0]]
    axes.set_xticks(
        [column - page.columns[0] + per_unit / 2 for column in columns], [page.tick(1, c) for c in columns]
    )
    shown = rows[:: _stride(height, _TICK_INCHES[1])]
    axes.set_yticks([row - rows[0] + 0.5 for row in shown], [page.tick(0, row) for row in shown])
    axes.xaxis.tick_top()
    axes.xaxis.set_label_position("top")
    axes.tick_params(length=0, labelsize=8, colors=_SOFT_INK, pad=3)
    axes.set_xlabel(page.axes[1], fontsize=9, color=_INK)


def _lines(axes: Any, lines: list[Any], color: str, width: float) -> None:
    style: dict[str, Any] = {"colors": color, "linewidths": width, "capstyle": "projecting"}
    axes.add_collection(LineCollection(lines, clip_on=color == "white", **style))


def _label(axes: Any, runs: list[Run], marked: np.ndarray | None, notched: bool) -> None:
    style = {"ha": "center", "va": "center", "fontsize": 8, "linespacing": 1.1, "parse_math": False}
    for y, start, stop, label in runs:
        ink = _INK if marked is None or marked[y, start:stop].any() else _SOFT_INK
        axes.text((start + stop) / 2, y + 0.53, label, color=ink, in_layout=False, **style)
    _lines(axes, [[(a, y), (b, y), (b, y + 1), (a, y + 1), (a, y)] for y, a, b, _ in runs], "white", 1.0)
    if notched:
        _lines(axes, [[(x, y + _FOOT), (x, y + 1)] for y, a, b, _ in runs for x in range(a, b)], "white", 0.7)


def _highlight(axes: Any, runs: list[Run], marked: np.ndarray) -> None:
    """Outlines the marked cells.

    No line may cross a label, so a partly marked run is outlined whole, and bars underline its marked cells.
    """
    outlined = marked.copy()
    for y, start, stop, _ in runs:
        if 0 < len(some := start + np.flatnonzero(marked[y, start:stop])) < stop - start:
            outlined[y, start:stop] = True
            axes.bar(some, 1 - _FOOT, 1, y + _FOOT, align="edge", color=_INK, linewidth=0, zorder=3)
    _lines(axes, _outline(outlined), _INK, 1.4 if runs else 0.5)


def _panel(axes: Any, page: Page, top: int, count: int) -> None:
    part = slice(top, top + count)
    runs = [run._replace(row=run.row - top) for run in page.runs if top <= run.row < top + count]
    colors = _COLORS[page.hues[part]]
    marked = None if page.marked is None else page.marked[part]
    if marked is not None:
        colors[~marked] += _FADE * (1 - colors[~marked])
    axes.grid(False)
    axes.pcolormesh(colors, rasterized=not page.runs)
    axes.set(xlim=(0, colors.shape[1]), ylim=(colors.shape[0], 0), frame_on=False)
    if page.runs:
        down, across = np.nonzero(page.hues[part] < 0)
        axes.plot(across + 0.5, down + 0.5, ".", markersize=1.5, color=_SOFT_INK)
        _label(axes, runs, marked, page.cell[0] >= _DIVIDED)
    if marked is not None:
        _highlight(axes, runs, marked)
    _ticks(axes, page, page.rows[part])


def render(page: Page) -> Figure:
    """Returns the page as a figure. Sizes are in inches, so that a label has the same room in any picture."""
    count = len(page.rows) if page.panels == 1 else PANEL_ROWS
    panel_width, panel_height = page.cell[0] * len(page.columns), page.cell[1] * count
    body = page.panels * (panel_width + PANEL_GAP) - PANEL_GAP
    notes = textwrap.wrap(" ".join(page.notes), int(max(body, 5.5) / 0.066))
    left, above, below = 0.65, 0.85 + 0.16 * len(notes), 0.65
    width, height = left + max(body, 5.5) + 0.2, above + panel_height + below
    figure = Figure((width, height), facecolor="white", layout="none")
    for i in range(page.panels):
        own = page.cell[1] * len(page.rows[i * count : (i + 1) * count])
        x, y = left + i * (panel_width + PANEL_GAP), height - above - own
        axes = figure.add_axes((x / width, y / height, panel_width / width, own / height))
        _panel(axes, page, i * count, count)
        axes.set_ylabel("" if i or page.axes[0] in page.words else page.axes[0], fontsize=9, color=_INK)
    x = left / width
    style = {"va": "top", "parse_math": False}
    figure.text(x, 1 - 0.08 / height, page.title, fontsize=11, weight="bold", color=_INK, **style)
    figure.text(x, 1 - 0.32 / height, "\n".join(notes), fontsize=8.5, color=_SOFT_INK, **style)
    title, names = page.legend
    handles = [Patch(color="none", label=f"{title}:")]
    handles += [Patch(color=_COLORS[hue], label=name) for hue, name in names.items()]
    figure.legend(
        handles=handles,
        loc="upper left",
        bbox_to_anchor=((left - 0.25) / width, (below - 0.05) / height),
        ncols=len(handles),
        frameon=False,
        fontsize=8.5,
        labelcolor=_INK,
        handlelength=1.0,
        handletextpad=0.4,
        columnspacing=1.0,
        borderaxespad=0.2,
    )
    return figure
