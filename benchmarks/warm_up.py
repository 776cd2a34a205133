"""Times `warm_up` on an empty kernel cache, looks for stalls after it, and measures what tuning gains.

It needs torch. The block is that of Llama-3-8B.
"""

import math
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import nvfp4
from benchmarks.harness import (
    LAYERS,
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
from nvfp4.reference.parallel import usable_cores

K, N = LAYERS["8B"]
_PROMPTS = (*range(1, 130), *range(130, 8192, 53), 8192)
_TUNED_TOKENS = (1, 16, 40, 64, 128, 200, 256, 512)  # Tuning times neither 40 nor 200 itself.


def cold_start(cache: Path) -> None:
    first, down = nvfp4.pack(*random_weights(N, K)), nvfp4.pack(*random_weights(K, N, 1))
    before, start = set(cache.iterdir()), time.perf_counter()
    nvfp4.warm_up(first, down)
    seconds, after = time.perf_counter() - start, set(cache.iterdir())
    slowest = 0.0
    for m in _PROMPTS:
        x, start = gaussian(m, K), time.perf_counter()
        nvfp4.mlp(x, first, down)
        torch.cuda.synchronize()
        slowest = max(slowest, time.perf_counter() - start)
    table_head("cores", "warm_up, s", "kernels", "prompt lengths", "kernels compiled later", "slowest, ms")
    late = set(cache.iterdir()) - after
    table_row(usable_cores(), seconds, len(after - before), len(_PROMPTS), len(late), 1e3 * slowest)


def _plan_and_time(
    op: str, x: torch.Tensor, copies: list[nvfp4.PackedWeights], rounds: int
) -> tuple[str, float]:
    checked(op, x, copies[0])
    plan, calls = nvfp4.plan(x, copies[0]), [partial(getattr(nvfp4, op), x, w) for w in copies]
    return f"{tile_name(plan)}, split {plan.split_k}", microseconds({"": calls}, rounds)[""]


def tuning_gain(backend: str, rounds: int) -> None:
    table_head("backend", "call", "M", "planned", "us", "tuned", "us", "speed-up")
    for op, parts in (("gate_up_swiglu", random_weights(N, K)), ("gemm", random_weights(K, N, 1))):
        copies, xs = (
            packed_copies(*parts, backend=backend),
            [gaussian(m, parts[0].shape[1]) for m in _TUNED_TOKENS],
        )
        warm_up = partial(nvfp4.warm_up, copies[0], max_tokens=max(_TUNED_TOKENS), dtype="bfloat16")
        warm_up()
        planned, start = [_plan_and_time(op, x, copies, rounds) for x in xs], time.perf_counter()
        warm_up(tune=True)
        seconds, gains = time.perf_counter() - start, []
        for x, before in zip(xs, planned, strict=True):
            after = _plan_and_time(op, x, copies, rounds)
            gains.append(before[1] / after[1])
            table_row(backend, op, len(x), *before, *after, f"{gains[-1]:.2f}")
        mean = math.prod(gains) ** (1 / len(gains))
        table_row(backend, op, "mean", "", "", f"tuning took {seconds:.0f} s", "", f"{mean:.2f}")


def main() -> None:
    parser = parser_with_rounds(__doc__)
    parser.add_argument("--backends", nargs="*", default=["sm90", "sm80"], help="to tune (default: both)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NVFP4_CACHE_DIR"] = cache
        cold_start(Path(cache))
        for backend in options.backends:
            tuning_gain(backend, options.rounds)


if __name__ == "__main__":
    main()
