"""Draws where a result is wrong, beside its values against the expected ones."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

_RIGHT, _WRONG, _BLANK = "#0072b2", "#d55e00", "#f2f2f2"  # Every colour-blind reader can tell these apart.
_CELLS = (96, 192)  # With no more cells than these, a single wrong value is still visible.
_POINTS = 1500


def _draw_map(axes: Any, wrong: np.ndarray) -> None:
    steps = [-(-size // most) for size, most in zip(wrong.shape, _CELLS, strict=True)]
    rows, cols = (np.append(np.arange(0, size, s), size) for size, s in zip(wrong.shape, steps, strict=True))
    counts = np.add.reduceat(np.add.reduceat(wrong, cols[:-1], 1, dtype=np.int32), rows[:-1], 0)
    share = np.ma.masked_equal(counts / np.outer(np.diff(rows), np.diff(cols)), 0)
    colors = LinearSegmentedColormap.from_list("wrong", ["#f0a868", _WRONG]).with_extremes(bad=_BLANK)
    mesh = axes.pcolormesh(cols - 0.5, rows - 0.5, share, cmap=colors, vmin=0, vmax=1)
    axes.set(title="Outside the bound (orange)", xlabel="column", ylabel="row (token)")
    axes.invert_yaxis()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    if steps != [1, 1]:
        label = f"share of each {steps[0]} x {steps[1]} cell"
        axes.figure.colorbar(mesh, ax=axes, label=label, format=PercentFormatter(1))


def _draw_values(axes: Any, got: np.ndarray, expected: np.ndarray, wrong: np.ndarray) -> None:
    rng, finite = np.random.default_rng(0), np.isfinite(got) & np.isfinite(expected)
    for mask, color, marker, label in ((~wrong, _RIGHT, ".", "within"), (wrong, _WRONG, "x", "outside")):
        at = np.flatnonzero(mask & finite)
        at = rng.choice(at, min(len(at), _POINTS), replace=False)
        values = got.flat[at].astype(np.float64)
        axes.scatter(expected.flat[at], values, s=12, c=color, marker=marker, linewidths=0.7, label=label)
    axes.axline((0, 0), slope=1, color="0.4", linewidth=0.6, zorder=0)
    axes.set(title="A sample of the finite values", xlabel="expected", ylabel="got")
    axes.legend(loc="upper left")


def draw(summary: str, got: np.ndarray, expected: np.ndarray, wrong: np.ndarray) -> Figure:
    """Draws the summary, the map of errors and the values. The arrays are [M, N]."""
    lines = [part for line in summary.splitlines() for part in textwrap.wrap(line, 110)]
    heights = [0.21 * len(lines) + 0.1, 3.4]
    figure = Figure((9.5, sum(heights)), dpi=100, layout="constrained")
    words, plots = figure.subfigures(2, height_ratios=heights)
    words.text(0.01, 0.92, "\n".join(lines), va="top", linespacing=1.4)
    if wrong.size:
        left, right = plots.subplots(1, 2, width_ratios=[5, 3])
        _draw_map(left, wrong)
        _draw_values(right, got, expected, wrong)
    return figure
