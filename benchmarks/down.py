"""Times `gemm` and its peers on Llama-3-8B's down projection. It needs torch, triton and humming-kernels.

No tuned Humming schedule is known for this shape, so a few are screened for each M and the best is timed.
"""

import statistics
from functools import partial
from typing import Any

import torch

import nvfp4
from benchmarks import peers, schedules
from benchmarks.harness import (
    Call,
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

K, N = 14336, 4096
TOKENS = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 8192)

_TIE = 1.03  # One round of timing cannot rank schedules that are this close.


def screen(layers: list[Any], x: torch.Tensor, ours: torch.Tensor, log: list[str]) -> dict[str, list[Call]]:
    """Returns the calls of Humming's fastest schedule in one round, and of the runner-up if it is close."""
    valid = {}
    for name, schedule in schedules.narrow_candidates(layers[0], len(x)).items():
        calls: list[Call] = [partial(layer, x, **schedules.options(schedule)) for layer in layers]
        try:
            check_peer("it", calls[0](), ours)
        except (AssertionError, RuntimeError, ValueError) as error:
            log.append(f"M = {len(x)}: skipped {name}: {error!r:.200}")
        else:
            valid[name] = calls
    assert valid, "\n".join(log)
    times = microseconds(valid, rounds=1)
    ranked = sorted(times, key=times.__getitem__)
    log.append(f"M = {len(x)}: " + "; ".join(f"{times[name]:.1f} {name}" for name in ranked))
    return {name: valid[name] for name in ranked[:2] if times[name] <= _TIE * times[ranked[0]]}


def main() -> None:
    parser = parser_with_rounds(__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    options = parser.parse_args()
    torch.manual_seed(0)
    (weights,) = random_weights(N, K, 1)
    packed = packed_copies(weights)
    layers = peers.humming_layers(weights)
    cublas = peers.cublas_gemm(weights)
    table_head(
        "M",
        "tile",
        "split",
        "nvfp4",
        "Humming",
        "cuBLAS bf16",
        "over Humming",
        "over cuBLAS",
        "Humming's schedule",
    )
    speedups = []
    log = list[str]()
    for m in options.tokens:
        x = gaussian(m, K)
        result = checked("gemm", x, packed[0])
        plan = nvfp4.plan(x, packed[0])
        calls = {"nvfp4": [partial(nvfp4.gemm, x, w) for w in packed], "cuBLAS": cublas(x)}
        check_peer("cuBLAS", calls["cuBLAS"][0](), result)
        finalists = screen(layers, x, result, log)
        times = microseconds(calls | finalists, options.rounds)
        winner = min(finalists, key=times.__getitem__)
        ours = times["nvfp4"]
        others = times[winner], times["cuBLAS"]
        speedups.append(times[winner] / ours)
        table_row(
            m,
            tile_name(plan),
            plan.split_k,
            ours,
            *others,
            *(f"{other / ours:.2f}" for other in others),
            winner,
        )
    print(
        f"\nOver Humming: geometric mean {statistics.geometric_mean(speedups):.3f}, least {min(speedups):.3f}"
    )
    print("\nHumming's screening, in microseconds:\n", *log, sep="\n- ")


if __name__ == "__main__":
    main()
