"""Draws the notebooks' pictures. The notebooks compute the data, and this module only draws it."""

from collections.abc import Mapping, Sequence
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import ConnectionPatch, Patch, Rectangle
from matplotlib.ticker import PercentFormatter
from matplotlib_inline.backend_inline import set_matplotlib_formats

# These colours are from Okabe and Ito's palette, and stay apart for colour-blind readers.
BLUE, ORANGE, GREEN, SKY, RED, PINK = "#0072B2", "#E69F00", "#009E73", "#56B4E9", "#D55E00", "#CC79A7"
INK, GREY, PALE = "#222222", "#767676", "#E8E8E8"
FORMAT_COLOURS = {"nvfp4": BLUE, "mxfp4": ORANGE, "nf4": GREEN, "fp4": GREY}
MINUS = "\N{MINUS SIGN}"
# Labelled cells take Paul Tol's light scheme, in the order that nvfp4.layout uses.
LIGHT = "#77AADD", "#EEDD88", "#EE8866", "#99DDFF", "#44BB99", "#FFAABB", "#BBCC33", "#DDDDDD"
WIDTH = 9.5  # inches

set_matplotlib_formats("retina")
plt.rcParams.update(
    {
        "figure.dpi": 85,
        "font.size": 11,
        "axes.titlesize": 12,
        "axes.titleweight": "bold",
        "axes.titlelocation": "left",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }
)

Series = Mapping[str, np.ndarray]
subplots = partial(plt.subplots, layout="constrained")


def tint(colour: str, strength: float = 0.3) -> tuple[float, ...]:
    return tuple(1 - strength * (1 - channel) for channel in to_rgb(colour))


def boxes(ax: Axes, y: float, name: str, texts: Sequence[str], colour: object = PALE, span: int = 1) -> None:
    """Draws a named row of boxes, each `span` columns wide. `colour` may be a list, with one for each box."""
    for i, text in enumerate(texts):
        face = colour[i] if isinstance(colour, list) else colour
        ax.add_patch(Rectangle((i * span - 0.5, y - 0.5), span, 1, facecolor=face, edgecolor="white", lw=2))
        label = text.replace("-", MINUS)
        size = 10 if span == 1 else 11
        ax.text(i * span + (span - 1) / 2, y, label, ha="center", va="center", size=size)
    ax.text(-0.7, y, name, ha="right", va="center")


def legend_below(ax: Axes, colours: Mapping[str, object]) -> None:
    handles = [Patch(facecolor=colour, label=label) for label, colour in colours.items()]
    ax.figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))


def e2m1_codes(values: np.ndarray) -> None:
    _, ax = subplots(figsize=(WIDTH, 2.7))
    codes = range(len(values))
    boxes(ax, 0, "code", [f"{code:X}" for code in codes], "white")
    fields = [("sign", PINK), ("exponent", SKY), ("exponent", SKY), ("mantissa", ORANGE)]
    for row, (name, colour) in enumerate(fields):
        bits = [code >> (3 - row) & 1 for code in codes]
        boxes(ax, row + 1, name, [str(bit) for bit in bits], [tint(colour, 0.2 + 0.6 * bit) for bit in bits])
    boxes(ax, 5.3, "value", [f"{value:g}" for value in values])
    ax.set(xlim=(-0.5, 15.5), ylim=(5.8, -0.5), title="All of E2M1")
    ax.axis("off")


def staircase(x: np.ndarray, rounded: np.ndarray, ties: np.ndarray, tie_results: np.ndarray) -> None:
    _, ax = subplots(figsize=(WIDTH, 4.3))
    levels = np.unique(rounded)
    ax.plot(x, x, color=GREY, lw=1, ls=":", label="no rounding")
    for level in levels:
        ax.plot(x[rounded == level][[0, -1]], [level, level], color=BLUE, lw=3, solid_capstyle="butt")
    passed_over = levels[:-1] + levels[1:] - tie_results
    ax.vlines(ties, levels[:-1], levels[1:], color=PALE, zorder=1)
    ax.plot(ties, tie_results, "o", color=BLUE, ms=9, label="a tie goes here, to the even code")
    ax.plot(ties, passed_over, "o", mfc="white", mec=BLUE, ms=9, label="and not here")
    ax.annotate("saturates", (x[-1], levels[-1] - 0.2), ha="right", va="top")
    ax.set_xticks(ties, [f"{tie:g}" for tie in ties])
    ax.set_yticks(levels, [f"{level:g}  (code {code})" for code, level in enumerate(levels)])
    ax.set(xlabel="input, with a tick at each tie", title="Rounding to E2M1", xlim=(0, x[-1]))
    ax.legend(loc="upper left")


def scale_errors(wanted: np.ndarray, stored: Series) -> None:
    _, ax = subplots(figsize=(WIDTH, 3.6))
    for (name, values), colour, width in zip(stored.items(), (BLUE, ORANGE), (1.2, 1), strict=True):
        ax.plot(wanted, values / wanted - 1, color=colour, lw=width, label=name, zorder=2 + width)
    ax.set_xscale("log", base=2)
    ax.set(xlabel="the scale that a block wants", ylabel="error of the stored scale", ylim=(-1.05, 1.05))
    ax.set(title="E4M3 is fine over a narrow range, E8M0 coarse over a wide one", xlim=wanted[[0, -1]])
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="upper right", ncols=2)


def levels_over_data(scaled: Series, levels: Series) -> None:
    """Draws each format's levels over a histogram of values that are divided by their block's maximum."""
    _, axes = subplots(len(scaled), figsize=(WIDTH, 1.7 * len(scaled) + 0.4), sharex=True)
    for ax, name, colour in zip(axes, scaled, (BLUE, GREEN), strict=True):
        ax.hist(scaled[name].ravel(), np.linspace(-1, 1, 81), density=True, color=tint(GREY))
        height = 0.7 * ax.get_ylim()[1]
        ax.vlines(levels[name], 0, height, color=colour, lw=2)
        ax.plot(levels[name], np.full(len(levels[name]), height), "o", color=colour)
        ax.set(title=name, yticks=[])
        ax.spines["left"].set_visible(False)
    axes[-1].set_xlabel("value / its block's largest magnitude")


def microblock(
    block: np.ndarray, unit: float, codes: np.ndarray, levels: np.ndarray, packed: np.ndarray, scale: int
) -> None:
    """Draws 16 weights over the levels that `unit` gives them, and below that the bytes that are stored."""
    _, (top, table) = subplots(2, figsize=(WIDTH + 0.8, 6.4), height_ratios=(3, 2), sharex=True)
    k = np.arange(len(block))
    rounded = levels[codes]
    top.hlines(np.unique(levels) * unit, -0.5, 15.5, color=PALE, zorder=0)
    top.bar(k, block, 0.6, color=tint(SKY, 0.6), label="weight")
    top.vlines(k, block, rounded * unit, color=RED, lw=2.5, label="rounding error")
    top.plot(k, rounded * unit, "o", color=INK, label="nearest level")
    top.set(ylabel="weight", ylim=(-6.8 * unit, 8.3 * unit))
    top.set_title("One NVFP4 microblock: 16 weights in 9 bytes")
    top.tick_params(bottom=False)
    top.spines["bottom"].set_visible(False)
    top.legend(loc="upper center", ncols=3, borderpad=0, borderaxespad=0.5, reverse=True)
    right = top.secondary_yaxis("right", (lambda y: y / unit, lambda y: y * unit))
    right.set(yticks=[level for level in np.unique(levels) if level % 1 == 0], ylabel="E2M1 level")
    pairs = [tint(ORANGE if i % 2 else SKY, 0.45) for i in k]
    boxes(table, 0, "k", [str(i) for i in k], "white")
    boxes(table, 1, "weight / unit", [f"{value:.2f}" for value in block / unit])
    boxes(table, 2, "rounded", [f"{value:g}" for value in rounded])
    boxes(table, 3, "code", [f"{code:X}" for code in codes], pairs)
    boxes(table, 4.3, "8 code bytes", [""] * len(packed), span=2)
    for i, byte in enumerate(packed):
        for shift, digit, colour in zip((0.3, 0.7), f"{byte:02X}", pairs[1::-1], strict=True):
            face = {"facecolor": colour, "edgecolor": "none", "pad": 3}
            table.text(2 * i + shift, 4.3, digit, ha="center", va="center", bbox=face, family="monospace")
    boxes(
        table,
        5.3,
        "1 scale byte",
        [f"0x{scale:02X}; times the global scale, that is a unit of {unit:.4f}"],
        span=16,
    )
    table.set(xlim=(-0.5, 15.5), ylim=(5.8, -0.5))
    table.axis("off")


def errors_by_format(errors: Mapping[tuple[str, str | None], Sequence[float]]) -> None:
    """Draws a bar for the mean error of each (format, recipe), and a dot for each matrix."""
    _, ax = subplots(figsize=(WIDTH, 4.2))
    for y, ((format, _), values) in enumerate(errors.items()):
        ax.barh(y, np.mean(values), 0.75, color=tint(FORMAT_COLOURS[format], 0.55))
        ax.plot(values, [y] * len(values), "o", color=INK, ms=3.5)
        ax.annotate(f"{np.mean(values):.2%}", (0, y), (6, 0), textcoords="offset points", va="center")
    ax.set_yticks(range(len(errors)), [f"{f.upper()}, {r}" if r else f.upper() for f, r in errors])
    ax.invert_yaxis()
    ax.xaxis.set_major_formatter(PercentFormatter(1, 0))
    ax.set(xlabel="RMS error / RMS weight (bar: mean; dot: one matrix)", title="Error by format and recipe")


def block_maxima(maxima: Mapping[tuple[str, str], np.ndarray], largest: float) -> None:
    _, axes = subplots(len(maxima), figsize=(WIDTH, 4.6), sharex=True)
    for ax, ((format, recipe), values) in zip(axes, maxima.items(), strict=True):
        bins = np.arange(2.5, 8.2, 1 / 8)
        ax.axvspan(largest, bins[-1], color=tint(GREY, 0.12), lw=0)
        inside = np.where(values == largest, largest - 0.01, values)  # The top level is not clipped.
        ax.hist(inside.ravel(), bins, color=FORMAT_COLOURS[format])
        ax.axvline(largest, color=INK, lw=1)
        ax.set_ylabel(f"{format.upper()}\n{recipe}", rotation=0, ha="right", va="center")
        ax.set(yticks=[], xlim=bins[[0, -1]])
        ax.spines["left"].set_visible(False)
    axes[0].set_title("Where a block's largest weight lands")
    axes[0].text(0.99, 0.5, f"clipped to {largest:g}", ha="right", va="center", transform=axes[0].transAxes)
    axes[-1].set_xlabel("largest magnitude / unit")


def disagreement(names: Sequence[str], shares: Series) -> None:
    """Draws, for each kind of byte, the share that differs between each pair of recipes."""
    _, axes = subplots(1, len(shares), figsize=(WIDTH, 3.7), sharey=True)
    most = max(share.max() for share in shares.values())
    for ax, (title, share) in zip(axes, shares.items(), strict=True):
        ax.imshow(
            share[1:, :-1], cmap="Blues", vmin=0, vmax=most, aspect="auto", alpha=np.tri(len(names) - 1)
        )
        for i, j in zip(*np.tril_indices(len(names), -1), strict=True):
            colour = "white" if share[i, j] > most / 2 else INK
            ax.text(j, i - 1, f"{share[i, j]:.2%}", ha="center", va="center", color=colour)
        ax.set_xticks(range(len(names) - 1), [name.replace("_", "_\n") for name in names[:-1]], size=10)
        ax.set_yticks(range(len(names) - 1), [name.replace("_", "_\n") for name in names[1:]], size=10)
        ax.set_title(title)


def journey(stages: Mapping[str, tuple[np.ndarray, str, str]], followed: int) -> None:
    """Draws where each scale lies at each step of a swizzle, with arrows that follow one scale.

    Each item of `stages` is a grid of scale numbers, 4 * row + block, and the names of its two axes.
    """
    figure, axes = subplots(1, len(stages), figsize=(WIDTH, 6), width_ratios=(4, 16, 16))
    figure.get_layout_engine().set(wspace=0.1)
    shades = np.array([[tint(colour, 1), tint(colour, 0.7)] for colour in LIGHT[:4]])
    spots = []
    for ax, (title, (grid, down, across)) in zip(axes, stages.items(), strict=True):
        row = grid // 4
        height, width = grid.shape
        ax.imshow(shades[row // 32, row % 2], aspect=1 / 4.6, interpolation="nearest")
        ax.hlines(np.arange(32, height, 32) - 0.5, -0.5, width - 0.5, color="white", lw=3)
        spots.append(np.argwhere(grid == followed)[:, ::-1])
        ax.plot(*spots[-1].T, "o", color=INK, mec="white", ms=9)
        ax.set(title=title, xlabel=across, ylabel=down, frame_on=False)
        ax.set(xticks=range(0, width, width // 4), yticks=[*range(0, height, 32), height - 1])
        ax.tick_params(length=0)
    axes[-1].yaxis.set(ticks_position="right", label_position="right")
    for i in range(len(stages) - 1):
        for spot in spots[i + 1]:
            ends = spots[i][0], spot, axes[i].transData, axes[i + 1].transData
            arrow = ConnectionPatch(*ends, arrowstyle="-|>", shrinkA=5, shrinkB=5, color=INK, in_layout=False)
            figure.add_artist(arrow)
    legend_below(axes[0], {f"rows {32 * i}-{32 * i + 31}": colour for i, colour in enumerate(LIGHT[:4])})


def scale_words(lanes: Series, followed: int) -> None:
    """Draws, for each selector, the lane whose register is read for each row."""
    _, ax = subplots(figsize=(WIDTH, 1.7))
    boxes(ax, 0, "lane", [str(lane) for lane in range(32)], "white")
    for y, ((name, of_row), colour) in enumerate(zip(lanes.items(), (SKY, ORANGE), strict=True), 1):
        rows = {lane: str(row) for row, lane in enumerate(of_row)}
        faces = [tint(colour, 0.55) if lane in rows else tint(PALE, 0.5) for lane in range(32)]
        boxes(ax, y, name, [rows.get(lane, "") for lane in range(32)], faces)
        ax.add_patch(Rectangle((of_row[followed] - 0.5, y - 0.5), 1, 1, fill=False, lw=1.5, zorder=2))
    ax.set(xlim=(-0.5, 31.6), ylim=(2.6, -0.5), title="The row m that takes its four scales from each lane")
    ax.axis("off")


def owners(designs: Series) -> None:
    """Draws, for each design, the thread that finishes each output of one microblock."""
    _, ax = subplots(figsize=(WIDTH + 0.8, 0.7 * len(designs) + 0.8))
    boxes(ax, 0, "output", [str(output) for output in range(16)], "white")
    for i, (name, threads) in enumerate(designs.items()):
        warp, lane = np.divmod(threads, 32)
        y = 1 + 1.4 * i
        count = len(set(threads))
        warps = len(set(warp))
        hues = np.unique(lane, return_inverse=True)[1] % len(LIGHT)
        faces = [tint(LIGHT[hue], 1 if w == warp[0] else 0.35) for hue, w in zip(hues, warp, strict=True)]
        boxes(ax, y, name, [f"T{thread}" for thread in threads], faces)
        where = "1 warp" if warps == 1 else f"{warps} warps"
        ax.text(15.7, y, "1 thread" if count == 1 else f"{count} threads,\n{where}", va="center")
    ax.set(xlim=(-0.5, 15.5), ylim=(y + 0.6, -0.5), title="Who holds one microblock of the SwiGLU result")
    ax.axis("off")


def ulp_histogram(distances: Series, reach: int = 30) -> None:
    _, axes = subplots(1, len(distances), figsize=(WIDTH, 3.3), sharey=True)
    steps = np.arange(-reach, reach + 1)
    for ax, (title, ulps) in zip(axes, distances.items(), strict=True):
        shares = [np.mean(np.clip(ulps, -reach, reach) == step) for step in steps]
        ax.bar(steps, shares, color=[BLUE if step == 0 else ORANGE for step in steps])
        ax.set_xticks([-reach, -reach // 2, 0, reach // 2, reach])
        ax.set_xticklabels([f"≤ {MINUS}{reach}", f"{MINUS}{reach // 2}", 0, reach // 2, f"≥ {reach}"])
        ax.set(title=title, xlabel="← nearer zero      ulps      further out →")
    axes[0].yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes[0].set_ylabel("share of outputs")
    legend_below(axes[0], {"the same bits as float64, rounded": BLUE, "other bits": ORANGE})


def alignment(terms: Series, top: int, kept: int, total: float, result: float) -> None:
    """Draws each term's bits, cut `kept` bits below 2**top, and the total's, cut to those of `result`."""
    _, ax = subplots(figsize=(WIDTH, 6.2))

    def bits(y: float, value: float, cut: int) -> None:
        numerator, denominator = abs(float(value)).as_integer_ratio()
        digits = f"{numerator:b}"
        for i, digit in enumerate(digits.rstrip("0")):
            power = len(digits) - i - denominator.bit_length()
            face = tint(BLUE if power >= cut else ORANGE, 1 if digit == "1" else 0.25)
            ax.add_patch(Rectangle((power - 0.5, y - 0.42), 1, 0.84, facecolor=face, edgecolor="white"))

    for y, value in enumerate(terms.values()):
        bits(y, value, top - kept)
    last = len(terms) + 0.7
    cut = int(np.log2(np.spacing(np.float32(abs(result)))))
    bits(last, total, cut)
    ax.vlines([top - kept - 0.5, cut - 0.5], [-1.6, last - 0.7], [len(terms) - 0.4, last + 0.7], color=INK)
    ax.annotate("", (top - kept - 0.5, -1.1), (top - 0.5, -1.1), arrowprops={"arrowstyle": "<->"})
    label = f"{kept} bits below the largest exponent"
    ax.text(top - kept / 2, -1.1, label, ha="center", va="center", backgroundcolor="white")
    ax.text(top - kept - 1, -1.1, "first cut", va="center")
    ax.text(top - kept - 1, last, "second cut, to float32", va="center")
    signed = [*terms.items(), ("their sum", total)]
    names = [f"{name}  " + (MINUS if value < 0 else "+") for name, value in signed]
    ax.set_yticks([*range(len(terms)), last], names, size=10)
    ax.autoscale_view()
    ax.set(xlim=(top + 3, min(ax.get_xlim()[0], top - kept - 11)), ylim=(last + 0.9, -1.9))
    ax.xaxis.set_major_formatter(lambda power, _: f"$2^{{{power:.0f}}}$")
    ax.set(title="One tensor-core addition, bit by bit", xlabel="the weight of a bit (dark: 1; pale: 0)")
    ax.tick_params(left=False)
    ax.spines["left"].set_visible(False)
    legend_below(ax, {"kept": BLUE, "dropped, never rounded": ORANGE})


def drift(distances: Mapping[int, Mapping[str, float]]) -> None:
    """Draws a line against K for each named distance from the float64 sum."""
    sizes = list(distances)
    _, ax = subplots(figsize=(WIDTH, 3.8))
    styles = [(GREY, "", "--"), (BLUE, "o", "-"), (ORANGE, "s", "-")]
    for name, (colour, marker, line) in zip(distances[sizes[0]], styles, strict=True):
        values = [distances[k][name] for k in sizes]
        ax.loglog(sizes, values, color=colour, marker=marker, ls=line)
        ax.annotate(name, (sizes[-1], values[-1]), (10, 0), textcoords="offset points", va="center")
    ax.set_xticks(sizes, [str(size) for size in sizes])
    ax.minorticks_off()
    ax.set(xlabel="K", ylabel="RMS distance / RMS output", title="Distance from the float64 sum")


def errors_by_layer(errors: Mapping[str, Series]) -> None:
    """Draws a panel for each projection, with a line for each method along the model's layers."""
    projections = list(next(iter(errors.values())))
    figure, axes = subplots(2, (len(projections) + 1) // 2, figsize=(WIDTH, 4.6), sharex=True, sharey=True)
    colours = dict(zip(errors, (GREY, ORANGE, BLUE), strict=True))
    for ax, projection in zip(axes.flat, projections, strict=False):
        for method, colour in colours.items():
            ax.plot(errors[method][projection], color=colour)
        ax.set_title(projection)
    for ax in axes.flat[len(projections) :]:
        ax.set_axis_off()
    axes.flat[0].set_ylim(bottom=0)
    axes.flat[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.supylabel("error of the layer's output")
    for ax in axes[1]:
        ax.set_xlabel("decoder layer")
    legend_below(axes.flat[0], colours)
