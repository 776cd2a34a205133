"""Times the fused call at many M, to find cliffs.

It needs torch, and the peers need triton and humming-kernels.
"""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

import nvfp4
from benchmarks.harness import (
    LAYERS,
    check_peer,
    checked,
    gaussian,
    microseconds,
    packed_copies,
    parser_with_rounds,
    random_weights,
    table_head,
    table_row,
    tile_name,
)

# The added shapes are those of Llama-3.2-1B, Qwen2.5-7B and Llama-2-13B.
SHAPES = LAYERS | {"1B": (2048, 8192), "7B": (3584, 18944), "13B": (5120, 13824)}

_EDGES = (1, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768)  # where a tile may be full
TOKENS = sorted({*_EDGES, *(m + 1 for m in _EDGES), 5, 23, 77, 111, 223, 449, 901, 1024})


class Point(NamedTuple):
    """One case. Times are microseconds."""

    layer: str
    m: int
    tile: str
    split: int
    nvfp4: float
    humming: float | None = None
    cublas: float | None = None


def shape_of(layer: str) -> tuple[int, int]:
    if layer in SHAPES:
        return SHAPES[layer]
    k, n = map(int, layer.split("x"))
    return k, n


def layer_argument(text: str) -> str:
    try:
        shape_of(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither KxN nor one of {', '.join(SHAPES)}") from None
    return text


def time_layer(layer: str, tokens: Sequence[int], with_peers: bool, rounds: int) -> Iterator[Point]:
    k, n = shape_of(layer)
    pair = random_weights(n, k)
    others = {}
    packed = packed_copies(*pair)
    if with_peers:
        from benchmarks import peers

        stacked = peers.stacked(*pair)
        others = {"humming": peers.tuned_humming(stacked), "cublas": peers.cublas_bf16(stacked)}
    for m in tokens:
        x = gaussian(m, k)
        result = checked("gate_up_swiglu", x, packed[0], column_step=499)
        plan = nvfp4.plan(x, packed[0])
        calls = {name: peer(x) for name, peer in others.items()}
        for name in others:
            check_peer(name, calls[name][0](), result)
        times = microseconds({"nvfp4": [partial(nvfp4.gate_up_swiglu, x, w) for w in packed]} | calls, rounds)
        yield Point(layer, m, tile_name(plan), plan.split_k, **times)


def summary(points: Sequence[Point]) -> list[str]:
    """Returns a layer's cells: its worst step, and each peer's least and geometric mean speed-up."""
    times = {point.m: point.nvfp4 for point in points}
    steps = [(times[m + 1] / times[m] - 1, m) for m in times if m + 1 in times]
    step, m = max(steps, default=(None, 0))
    cells = ["-" if step is None else f"{step:+.0%} from {m} to {m + 1}"]
    for peer in ("humming", "cublas") if points[0].humming else ():
        speedups = {point.m: getattr(point, peer) / point.nvfp4 for point in points}
        m = min(speedups, key=speedups.__getitem__)
        cells += [f"{speedups[m]:.2f} at {m}", f"{statistics.geometric_mean(speedups.values()):.2f}"]
    return cells


def main() -> None:
    parser = parser_with_rounds(__doc__, rounds=1)
    parser.add_argument(
        "--layers", nargs="+", type=layer_argument, default=list(SHAPES), help=f"KxN, or {', '.join(SHAPES)}"
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="time nvfp4 alone")
    options = parser.parse_args()
    torch.manual_seed(0)
    peer_names = ("Humming", "cuBLAS bf16") if options.peers else ()
    table_head("layer", "M", "tile", "split", "nvfp4", *peer_names, *(f"over {name}" for name in peer_names))
    points = []
    for layer in options.layers:
        for point in time_layer(layer, options.tokens, options.peers, options.rounds):
            points.append(point)
            others = [time for time in (point.humming, point.cublas) if time]
            speedups = (f"{time / point.nvfp4:.2f}" for time in others)
            table_row(layer, point.m, point.tile, point.split, point.nvfp4, *others, *speedups)
    table_head(
        "layer", "worst step", *(f"{kind} over {name}" for name in peer_names for kind in ("least", "mean"))
    )
    for layer in options.layers:
        table_row(layer, *summary([point for point in points if point.layer == layer]))


if __name__ == "__main__":
    main()
