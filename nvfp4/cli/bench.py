"""Time the fused call on one layer shape, beside an unquantized product."""

import statistics
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

import nvfp4

Timer = Callable[[np.ndarray], tuple[float, float | None]]  # x to our microseconds and the peer's


def _cpu_timer(w: nvfp4.PackedWeights, weights: np.ndarray) -> Timer:
    wide = weights.astype(np.float64).reshape(-1, w.shape[1])

    def median(call: Callable[[], object]) -> float:
        return 1e6 * statistics.median(timeit.repeat(call, number=1, repeat=3))

    def timer(x: np.ndarray) -> tuple[float, float]:
        return median(partial(nvfp4.gate_up_swiglu, x, w)), median(
            partial(np.matmul, x.astype(np.float64), wide.T)
        )

    print("On the CPU; median of 3. The peer is NumPy's float64 product alone.")
    return timer


def run(k: int, n: int, tokens: list[int] | None, backend: str) -> int:
    rng = np.random.default_rng(0)
    weights = (rng.standard_normal((2, n, k), np.float32) / k**0.5).astype("bfloat16")
    w = nvfp4.pack(*map(nvfp4.quantize, weights), backend=backend)
    print(f"gate_up_swiglu on {w.backend}: K={k}, N={n}, Gaussian data, bfloat16 x and results.")
    timer: Timer
    if w.device is None:
        timer, tokens = _cpu_timer(w, weights), tokens or [1, 16, 128]
    else:
        from nvfp4.cli.gpu_bench import GpuTimer

        timer, tokens = GpuTimer(w, weights), tokens or [1, 16, 64, 128, 256, 2048, 8192]

    print(f"\n{'M':>6}{'us':>12}{'TFLOP/s':>10}{'weights GB/s':>14}{'peer us':>12}{'speed-up':>10}  bits")
    wrong = False
    for m in tokens:
        x = rng.standard_normal((m, k), np.float32).astype("bfloat16")
        report, (ours, peer) = nvfp4.verify(x, w), timer(x)
        beside = f"{'-':>12}{'-':>10}" if peer is None else f"{peer:>12.1f}{peer / ours:>9.2f}x"
        rates = f"{4e-6 * m * n * k / ours:>10.3g}{1e-3 * w.nbytes / ours:>14.4g}"
        print(f"{m:>6}{ours:>12.1f}{rates}{beside}  {'equal' if report else report}", flush=True)
        wrong |= not report
    return int(wrong)
