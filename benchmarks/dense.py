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

_PEERS = {
    "Humming": peers.tuned_humming,
    "dequantize + cuBLAS": peers.dequantize_cublas,
    "cuBLAS bf16": peers.cublas_bf16,
}
_PEER_TOLERANCE = 0.01  # relative L2; they round gate and up to bfloat16


def time_layer(name: str, tokens: list[int], rounds: int) -> list[float]:
    k, n = LAYERS[name]
    pair = random_weights(n, k)
    packed, others = (
        packed_copies(*pair),
        {label: make(peers.stacked(*pair)) for label, make in _PEERS.items()},
    )
    speedups = []
    for m in tokens:
        x = gaussian(m, k)
        calls = {label: peer(x) for label, peer in others.items()}
        ours = nvfp4.gate_up_swiglu(x, packed[0])
        report = nvfp4.verify(x, packed[0], result=ours)
        assert report, report
        for label, (call, *_) in calls.items():
            error = (call() - ours).float().norm() / ours.float().norm()
            assert error < _PEER_TOLERANCE, f"{label} is off by {error}"
        times = microseconds({"nvfp4": [partial(nvfp4.gate_up_swiglu, x, w) for w in packed]} | calls, rounds)
        speedups.append(min(times["Humming"], times["dequantize + cuBLAS"]) / times["nvfp4"])
        table_row(name, m, *times.values(), f"{speedups[-1]:.2f}")
    return speedups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    table_head("layer", "M", "nvfp4", *_PEERS, "speed-up")
    speedups = [
        ratio for name in options.layers for ratio in time_layer(name, options.tokens, options.rounds)
    ]
    mean = statistics.geometric_mean(speedups)
    print(f"\nOver the best NVFP4 peer: geometric mean {mean:.3f}, least {min(speedups):.3f}")


if __name__ == "__main__":
    main()
