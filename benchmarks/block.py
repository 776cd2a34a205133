"""Times what follows `rms_norm` in a model: a whole `mlp`, and the projections of attention.

The times include the norm. It needs torch, triton and humming-kernels, and times QuACK if that is installed.
"""

import csv
import statistics
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import torch

import nvfp4
from benchmarks import peers
from benchmarks.harness import (
    LAYERS,
    TOKENS,
    check_peer,
    gaussian,
    microseconds,
    packed_copies,
    parser_with_rounds,
    random_weights,
    table_head,
    table_row,
)
from benchmarks.peers import Layer

_ATTENTION_K, _ATTENTION_NS = 4096, (1024, 4096, 6144)
_FP8, _FLOATS = "nvfp4, FP8", "cuBLAS bf16"
_OURS = {"nvfp4": None, _FP8: "fp8"}
_FP8_TOLERANCE = 0.1  # A block rounds six operands to E4M3, and each adds a relative error of 0.03.
_PEERS = {"Humming": peers.humming_projections, _FLOATS: peers.cublas_projections}
if peers.HAS_QUACK:
    _PEERS["QuACK"] = peers.quack_projections


def _peer_block(first: Layer, down: Layer, dependent_launch: bool, x: torch.Tensor) -> torch.Tensor:
    return down(peers.then_activation(partial(first, x), dependent_launch))


def blocks(k: int, n: int) -> dict[str, list[Layer]]:
    """Returns each contender's copies of a block."""
    pair, (down,) = random_weights(n, k), random_weights(k, n, 1)
    found: dict[str, list[Layer]] = {}
    for name, compute in _OURS.items():
        both = zip(cycle(packed_copies(*pair, compute=compute)), packed_copies(down, compute=compute))
        found[name] = [partial(nvfp4.mlp, w_gate_up=first, w_down=second) for first, second in both]
    for name, make in _PEERS.items():
        layers = zip(cycle(make(peers.stacked(*pair))), make(down))
        found[name] = [partial(_peer_block, first, second, name != _FLOATS) for first, second in layers]
    return found


def projections(k: int, n: int) -> dict[str, list[Layer]]:
    (q,) = random_weights(n, k, 1)
    ours: dict[str, list[Layer]] = {
        name: [partial(nvfp4.gemm, w=w) for w in packed_copies(q, compute=compute)]
        for name, compute in _OURS.items()
    }
    return ours | {name: make(q) for name, make in _PEERS.items()}


def _after_a_norm(layer: Layer, x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return layer(torch.nn.functional.rms_norm(x, gain.shape, gain))


def compare(
    make: Callable[[int, int], dict[str, list[Layer]]],
    shapes: list[tuple[int, int]],
    tokens: list[int],
    rounds: int,
) -> list[tuple[int, int, int, float, float]]:
    """Returns each K, N and M, with our speed-ups over the best NVFP4 peer in 16 bits and in FP8."""
    table_head("K", "N", "M", *_OURS, *_PEERS, "over the best NVFP4 peer", "in FP8", f"over {_FLOATS}")
    points = []
    for k, n in shapes:
        contenders, gain = make(k, n), gaussian(1, k)[0]
        for m in tokens:
            x = gaussian(m, k)
            calls = {
                name: [partial(_after_a_norm, layer, x, gain) for layer in layers]
                for name, layers in contenders.items()
            }
            for name in _PEERS:
                check_peer(name, calls[name][0](), calls["nvfp4"][0]())
            check_peer(_FP8, calls[_FP8][0](), calls["nvfp4"][0](), _FP8_TOLERANCE)
            times = microseconds(calls, rounds)
            best = min(times[name] for name in _PEERS if name != _FLOATS)
            plain, in_fp8 = (best / times[name] for name in _OURS)
            points.append((k, n, m, plain, in_fp8))
            ratios = plain, in_fp8, times[_FLOATS] / times["nvfp4"]
            table_row(k, n, m, *times.values(), *(f"{ratio:.2f}" for ratio in ratios))
    for name, speedups in zip(_OURS, list(zip(*points, strict=True))[3:], strict=True):
        mean = statistics.geometric_mean(speedups)
        print(f"\n{name} over the best NVFP4 peer: geometric mean {mean:.3f}, least {min(speedups):.3f}")
    return points


def main() -> None:
    parser = parser_with_rounds(__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--csv", type=Path, help="a file of the blocks' speed-ups, for `benchmarks.plot`")
    options = parser.parse_args()
    torch.manual_seed(0)
    points = compare(blocks, [LAYERS[name] for name in options.layers], options.tokens, options.rounds)
    if options.csv:
        with options.csv.open("w", newline="") as file:
            csv.writer(file).writerows([("k", "n", "m", "16-bit", "FP8"), *points])
    compare(projections, [(_ATTENTION_K, n) for n in _ATTENTION_NS], options.tokens, options.rounds)


if __name__ == "__main__":
    main()
