"""The fused call against its peers, activation included. Needs torch, triton and humming-kernels."""

import argparse
import statistics
from functools import partial

import torch

import nvfp4
from benchmarks import peers
from benchmarks.harness import (
    LAYERS,
    TOKENS,
    gaussian,
    microseconds,
    packed_copies,
    random_weights,
    table_head,
    table_row,
)

_OURS = {"nvfp4": "auto", "sm80": "sm80"}
_PEERS = {
    "Humming": peers.tuned_humming,
    "dequantize + cuBLAS": peers.dequantize_cublas,
    "cuBLAS bf16": peers.cublas_bf16,
}
_PEER_TOLERANCE = 0.01  # relative L2; they round gate and up to bfloat16


def time_layer(name: str, tokens: list[int], rounds: int) -> list[float]:
    """The speed-ups of the card's own backend. The portable one is timed beside it."""
    k, n = LAYERS[name]
    pair = random_weights(n, k)
    ours = {label: packed_copies(*pair, backend=backend) for label, backend in _OURS.items()}
    others = {label: make(peers.stacked(*pair)) for label, make in _PEERS.items()}
    speedups = []
    for m in tokens:
        x = gaussian(m, k)
        calls = {
            label: [partial(nvfp4.gate_up_swiglu, x, w) for w in packed] for label, packed in ours.items()
        }
        for packed in ours.values():
            result = nvfp4.gate_up_swiglu(x, packed[0])
            report = nvfp4.verify(
                x, packed[0], result=result, rows=[0, m // 2, m - 1], cols=slice(None, None, 37)
            )
            assert report, report
        for label, peer in others.items():
            calls[label] = peer(x)
            error = (calls[label][0]() - result).float().norm() / result.float().norm()
            assert error < _PEER_TOLERANCE, f"{label} is off by {error}"
        times = microseconds(calls, rounds)
        best_peer = min(times["Humming"], times["dequantize + cuBLAS"])
        speedups.append(best_peer / times["nvfp4"])
        table_row(name, m, *times.values(), *(f"{best_peer / times[label]:.2f}" for label in _OURS))
    return speedups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    table_head("layer", "M", *_OURS, *_PEERS, "speed-up", "of sm80")
    speedups = [
        ratio for name in options.layers for ratio in time_layer(name, options.tokens, options.rounds)
    ]
    mean = statistics.geometric_mean(speedups)
    print(f"\nOver the best NVFP4 peer: geometric mean {mean:.3f}, least {min(speedups):.3f}")


if __name__ == "__main__":
    main()
