"""Draws the CSV of `benchmarks.sweep` as an SVG of speed-up against M. It needs matplotlib."""

import argparse
import csv
from collections import defaultdict
from itertools import cycle
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_PEERS = {"humming": "Humming", "cublas": "cuBLAS bf16"}
# These are Okabe and Ito's colours. Each has a marker, so that no line is told by colour alone.
_STYLES = (
    ("#0072B2", "o"),
    ("#D55E00", "s"),
    ("#009E73", "^"),
    ("#CC79A7", "D"),
    ("#E69F00", "v"),
    ("#56B4E9", "P"),
)


def read_speedups(path: Path, peer: str) -> dict[str, dict[int, float]]:
    """Returns the speed-ups over `peer`, by the layer's label and then by M."""
    layers: dict[str, dict[int, float]] = defaultdict(dict)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            if row[peer]:
                layers[f"{row['k']} x {row['n']}"][int(row["m"])] = float(row[peer]) / float(row["nvfp4"])
    return layers


def draw(layers: dict[str, dict[int, float]], peer: str, title: str | None) -> Figure:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="black", linewidth=1)
    for (label, speedups), (colour, marker) in zip(layers.items(), cycle(_STYLES)):
        points = zip(*sorted(speedups.items()), strict=True)
        axes.plot(*points, label=label, color=colour, marker=marker, markersize=3, linewidth=1.2)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="tokens (M)", ylabel=f"speed-up over {_PEERS[peer]}", title=title)
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(title="K x N", loc="outside right center", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("picture", type=Path, help="its suffix gives the format")
    parser.add_argument("--peer", choices=_PEERS, default="humming")
    parser.add_argument("--title", help="such as the card's name")
    options = parser.parse_args()
    layers = read_speedups(options.csv, options.peer)
    if not layers:
        parser.error(f"{options.csv} has no times for {_PEERS[options.peer]}; sweep without --no-peers")
    # Text stays text, which keeps the file small, and the same data gives the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nvfp4", "font.size": 9}):
        draw(layers, options.peer, options.title).savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
