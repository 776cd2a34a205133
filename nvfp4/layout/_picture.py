"""A picture of a layout: an image for notebooks and files, and text for terminals."""

import base64
import io
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nvfp4.layout._sheet import Page

_DPI = 144
_SUFFIXES = (".png", ".svg", ".pdf")


def _text(page: Page) -> str:
    """Returns the page as a text table, with a star on each highlighted cell."""
    lines = [page.title, " ".join([f"Down: {page.axes[0]}. Across: {page.axes[1]}.", *page.notes])]
    if not page.runs:
        return "\n".join(lines)
    labels = [
        "*" * (page.marked is not None and bool(page.marked[row, start:stop].any())) + ":".join(label.split())
        for row, start, stop, label in page.runs
    ]
    starts = sorted({run.start for run in page.runs})
    heads = ["" if page.columns[i] % page.steps[1] else page.tick(1, page.columns[i]) for i in starts]
    table = [["", *heads], *([page.tick(0, row)] + ["."] * len(starts) for row in page.rows)]
    for run, label in zip(page.runs, labels, strict=True):
        covered = [1 + i for i, start in enumerate(starts) if run.start <= start < run.stop]
        table[1 + run.row][covered[0] : covered[-1] + 1] = [label] + [""] * (len(covered) - 1)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(lines + ["  ".join(map(str.rjust, row, widths)).rstrip() for row in table])


class Picture:
    """The result of `draw`. Jupyter shows it as a PNG, and `print` as text, which needs no matplotlib."""

    def __init__(self, page: Page) -> None:
        self._page = page

    def figure(self) -> Any:
        """Returns the picture as a new matplotlib figure."""
        if find_spec("matplotlib") is None:
            raise RuntimeError("pictures need matplotlib; install nvfp4[notebooks], or print() this as text")
        from nvfp4.layout._figure import render

        return render(self._page)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .png, .svg or .pdf file."""
        if Path(path).suffix.lower() not in _SUFFIXES:
            raise ValueError(f"{os.fspath(path)!r} names no picture format; end it in {', '.join(_SUFFIXES)}")
        self._write(path)

    def _write(self, target: Any, format: str | None = None) -> None:
        # An opaque background keeps the labels legible on dark pages.
        self.figure().savefig(
            target, format=format, dpi=_DPI, bbox_inches="tight", facecolor="white", transparent=False
        )

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> Any:
        if find_spec("matplotlib") is None:
            return {"text/plain": f"{self}\nInstall nvfp4[notebooks] to see this as a picture."}
        self._write(buffer := io.BytesIO(), "png")
        data = buffer.getvalue()
        width = int.from_bytes(data[16:20]) * 96 // _DPI  # the width in the PNG's header, as CSS pixels
        return {"image/png": base64.b64encode(data).decode()}, {"image/png": {"width": width}}

    def __str__(self) -> str:
        return _text(self._page)

    def __repr__(self) -> str:
        return f"<Picture of {self._page.title}>"
