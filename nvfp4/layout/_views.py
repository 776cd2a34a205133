"""Turns a layout and the options of `draw` into a sheet. An *entry* is a flat [copy, row, column] index."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nvfp4.layout._sheet import Hue, Sheet
from nvfp4.layout._table import Table

Namer = Callable[[Any], str]  # It returns the label for a run of entries.


def _marked(layout: Table, highlight: Any) -> np.ndarray:
    if isinstance(highlight, Mapping):
        return layout._matches(highlight)
    mask = np.zeros((layout.copies, *layout.shape), bool)
    given = np.asarray(highlight)
    if given.dtype == bool and given.shape == layout.shape:
        mask[:] = given
    elif given.dtype != bool and given.ndim in (1, 2) and given.shape[-1] == 2:
        mask[:, *layout._cell(given[..., 0], given[..., 1])] = True
    elif given.size:
        raise ValueError(
            f"highlight has shape {given.shape} and type {given.dtype}; pass a (row, column), a list of "
            f"them, a boolean mask of shape {layout.shape}, or fields such as {{'{layout.fields[0]}': 0}}"
        )
    return mask


def _per_cell(layout: Table, array: ArrayLike, argument: str) -> np.ndarray:
    if np.shape(array) != layout.shape:
        raise ValueError(f"{argument} has shape {np.shape(array)}; pass one value a cell, {layout.shape}")
    return np.broadcast_to(array, (layout.copies, *layout.shape))


def _hue(layout: Table, color: str | ArrayLike | None, default: tuple[str, int]) -> Hue:
    if color is None or isinstance(color, str):
        name, step = default if color is None else (color, 1)
        return Hue(name, layout._values(name).ravel(), step)
    if (values := _per_cell(layout, color, "color")).dtype.kind not in "biu":
        raise TypeError(f"color holds {values.dtype.name}; pass a whole number for each cell")
    return Hue("color", values.astype(int).ravel(), 1)


def _by_template(layout: Table, template: str) -> Namer:
    names = (*layout.axes, *layout.fields)
    try:
        template.format(**dict.fromkeys(names, 0))
    except (LookupError, ValueError, AttributeError, TypeError):
        allowed = ", ".join(f"{{{name}}}" for name in names)
        raise ValueError(f"label={template!r} cannot be filled in; it may use {allowed}") from None
    tables = {name: layout._values(name) for name in names if name in template}
    return lambda run: template.format(**{name: table.flat[run[0]] for name, table in tables.items()})


def _by_value(values: np.ndarray) -> Namer:
    if values.dtype.kind in "biuSUO":
        return lambda run: str(values.flat[run[0]])
    return lambda run: f"{float(values.flat[run[0]]):.4g}"


def _by_cell(layout: Table) -> Namer:
    words = layout._style.words

    def name(run: np.ndarray) -> str:
        ends = np.unravel_index(run[[0, -1]], (layout.copies, *layout.shape))[1:]
        parts = [
            words[axis][first] if axis in words else f"{first}" if first == last else f"{first}-{last}"
            for axis, (first, last) in zip(layout.axes, ends, strict=True)
        ]
        return (" " if words.keys() & layout.axes else ",").join(parts)

    return name


def _labels(layout: Table, label: Any, storage: bool) -> tuple[str, Namer, Callable[[int, int], bool]]:
    """Returns the labels' key, a function that makes a label, and a test of whether neighbours share one."""
    if label is not None and not isinstance(label, str):
        return "", _by_value(_per_cell(layout, label, "label")), lambda left, right: False
    style = layout._style
    template = style.label if label is None else label
    tag = _by_template(layout, template + "".join(f" {{{field}}}" for field in style.apart))

    def same(left: int, right: int) -> bool:
        return tag([left]) == tag([right])

    def in_a_range(left: int, right: int) -> bool:
        (top, start), (bottom, stop) = divmod(left, layout.shape[1]), divmod(right, layout.shape[1])
        return (bottom - top, stop - start) in ((0, 1), (1, 0)) and same(left, right)

    if label is not None:
        return " ".join(label.split()).replace("{", "<").replace("}", ">"), _by_template(layout, label), same
    if storage:
        return ", ".join(layout.axes), _by_cell(layout), in_a_range
    return style.key, _by_template(layout, template), same


def sheet(layout: Table, storage: bool, highlight: Any, color: Any, label: Any, title: str) -> Sheet:
    style = layout._style
    places = layout._storage
    entries = np.arange(places.down.size).reshape(places.down.shape)
    marked = None if highlight is None else _marked(layout, highlight)
    if storage:
        grid = np.full((places.down.max() + 1, places.across.max() + 1), -1)
        grid[places.down, places.across] = entries
        axes, steps = places.axes, (places.row_step, places.per_unit)
    else:
        grid, axes, steps = entries[0], layout.axes, (1, 1)
        marked = None if marked is None else np.any(marked, axis=0)
    hue = _hue(layout, color, style.storage_color if storage else style.color)
    key, name_run, joins = _labels(layout, label, storage)
    flat = None if marked is None else marked.ravel()
    return Sheet(title, key, axes, steps, grid, hue, flat, name_run, joins, style.words)
