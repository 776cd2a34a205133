"""Times the fused call against its peers, activation included.

It needs torch, triton and humming-kernels, and times QuACK if that is installed.
"""

import statistics
from functools import partial

import torch

import nvfp4
from benchmarks import peers
from benchmarks.harness import (
    LAYERS,
    TOKENS,
    check_peer,
    checked,
    gaussian,
    microseconds,
    packed_copies,
    parser_with_rounds,
    random_weights,
    table_head,
    table_row,
)

_FLOATS = "cuBLAS bf16"
_PEERS = {
    "Humming": peers.tuned_humming,
    **({"QuACK": peers.quack} if peers.HAS_QUACK else {}),
    "dequantize + cuBLAS": peers.dequantize_cublas,
    _FLOATS: peers.cublas_bf16,
}


def time_layer(name: str, tokens: list[int], backends: dict[str, str], rounds: int) -> list[float]:
    """The speed-ups of the card's own backend. Any other is timed beside it."""
    k, n = LAYERS[name]
    pair = random_weights(n, k)
    ours = {label: packed_copies(*pair, backend=backend) for label, backend in backends.items()}
    others = {label: make(peers.stacked(*pair)) for label, make in _PEERS.items()}
    speedups = []
    for m in tokens:
        x = gaussian(m, k)
        calls = {
            label: [partial(nvfp4.gate_up_swiglu, x, w) for w in packed] for label, packed in ours.items()
        }
        results = [checked("gate_up_swiglu", x, packed[0]) for packed in ours.values()]
        for label, peer in others.items():
            calls[label] = peer(x)
            check_peer(label, calls[label][0](), results[0])
        times = microseconds(calls, rounds)
        best_peer = min(times[label] for label in _PEERS if label != _FLOATS)
        speedups.append(best_peer / times["nvfp4"])
        table_row(name, m, *times.values(), *(f"{best_peer / times[label]:.2f}" for label in ours))
    return speedups


def main() -> None:
    parser = parser_with_rounds(__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--no-sm80", action="store_true", help="leave out the portable backend")
    options = parser.parse_args()
    torch.manual_seed(0)
    backends = {"nvfp4": "auto"} if options.no_sm80 else {"nvfp4": "auto", "sm80": "sm80"}
    table_head("layer", "M", *backends, *_PEERS, *("speed-up", "of sm80")[: len(backends)])
    speedups = [
        ratio
        for name in options.layers
        for ratio in time_layer(name, options.tokens, backends, options.rounds)
    ]
    mean = statistics.geometric_mean(speedups)
    print(f"\nOver the best NVFP4 peer: geometric mean {mean:.3f}, least {min(speedups):.3f}")


if __name__ == "__main__":
    main()
