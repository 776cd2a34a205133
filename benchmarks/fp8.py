"""Times the fused call with `compute="fp8"` against our 16-bit call, and cuBLAS on FP8 weights.

Ours starts from bfloat16 x, and its quantizing is timed. cuBLAS is given FP8 x. It needs torch and triton.
"""

import statistics
from functools import partial

import torch

import nvfp4
from benchmarks import peers
from benchmarks.harness import (
    LAYERS,
    TOKENS,
    checked,
    gaussian,
    microseconds,
    packed_copies,
    parser_with_rounds,
    random_weights,
    relative_error,
    table_head,
    table_row,
    tile_name,
)

_LARGE = 256  # From this many tokens the tensor cores decide the time.


def time_layer(name: str, tokens: list[int], rounds: int) -> list[tuple[int, float]]:
    """Returns each M with the speed-up over our 16-bit call."""
    k, n = LAYERS[name]
    pair, speedups = random_weights(n, k), []
    ours = {"FP8": packed_copies(*pair, compute="fp8"), "16-bit": packed_copies(*pair)}
    cublas = peers.cublas_fp8(peers.stacked(*pair))
    for m in tokens:
        x = gaussian(m, k)
        error = relative_error(*(checked("gate_up_swiglu", x, packed[0]) for packed in ours.values()))
        calls = {label: [partial(nvfp4.gate_up_swiglu, x, w) for w in each] for label, each in ours.items()}
        times = microseconds({**calls, "cuBLAS": cublas(x)}, rounds)
        speedups.append((m, times["16-bit"] / times["FP8"]))
        tile = tile_name(nvfp4.plan(x, ours["FP8"][0]))
        table_row(name, m, tile, *times.values(), f"{speedups[-1][1]:.2f}", f"{error:.1%}")
    return speedups


def main() -> None:
    parser = parser_with_rounds(__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    options = parser.parse_args()
    torch.manual_seed(0)
    table_head("layer", "M", "tile", "FP8", "16-bit", "cuBLAS FP8", "over 16-bit", "distance from it")
    speedups = [each for name in options.layers for each in time_layer(name, options.tokens, options.rounds)]
    if large := [ratio for m, ratio in speedups if m >= _LARGE]:
        print(f"\nFrom M = {_LARGE}: geometric mean {statistics.geometric_mean(large):.3f}")
    if small := [ratio for m, ratio in speedups if m < _LARGE]:
        print(f"\nBelow M = {_LARGE}: least {min(small):.3f}")


if __name__ == "__main__":
    main()
