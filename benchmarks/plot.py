"""Draws the CSV of `benchmarks.block` as an SVG of speed-up against M. It needs matplotlib."""

import argparse
import csv
from collections import defaultdict
from itertools import cycle
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_TITLES = {"16-bit": "16-bit tensor cores (the default)", "FP8": 'compute="fp8"'}
# These are Okabe and Ito's colours. Each has a marker, so that no line is told by colour alone.
_STYLES = ("#0072B2", "o"), ("#D55E00", "s"), ("#009E73", "^")

Layers = dict[str, list[dict[str, str]]]  # the CSV's rows, by the layer's label


def read_layers(path: Path) -> Layers:
    layers: Layers = defaultdict(list)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            layers[f"{row['k']} x {row['n']}"].append(row)
    return layers


def draw(layers: Layers, title: str | None) -> Figure:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    panels = figure.subplots(1, len(_TITLES), sharey=True)
    for axes, (column, own_title) in zip(panels, _TITLES.items(), strict=True):
        axes.axhline(1, color="black", linewidth=1)
        for (label, rows), (colour, marker) in zip(layers.items(), cycle(_STYLES)):
            points = [int(row["m"]) for row in rows], [float(row[column]) for row in rows]
            axes.plot(*points, label=label, color=colour, marker=marker, markersize=4, linewidth=1.2)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="tokens (M)", title=own_title)
        axes.grid(color="0.9")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("speed-up over the best NVFP4 peer")
    panels[0].legend(title="K x N", frameon=False)
    figure.suptitle(title)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("picture", type=Path, help="its suffix gives the format")
    parser.add_argument("--title", help="such as the card's name")
    options = parser.parse_args()
    # Text stays text, which keeps the file small, and the same data gives the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nvfp4", "font.size": 9}):
        draw(read_layers(options.csv), options.title).savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
