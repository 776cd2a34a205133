"""Time the fused call on one layer shape, or on those of a public Blackwell benchmark."""

import statistics
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import nvfp4
from nvfp4.cli.timer import Timer, Timing, Tuned
from nvfp4.reference.tensor import check_pairing

DEFAULT_K, DEFAULT_N = 4096, 14336

# GPU MODE's nvfp4_dual_gemm task (gpu-mode/reference-kernels): M, N and K, and the microseconds that it
# publishes as a B200's speed of light.
DUAL_GEMM = {
    (256, 4096, 7168): 4.708,
    (512, 4096, 7168): 8.714,
    (256, 3072, 4096): 2.125,
    (512, 3072, 7168): 6.535,
}
_DUAL_GEMM_NOTES = """
* Published by the task, and not measured by us: a B200's speed of light at 1.5 GHz. It is a bound from the
  tensor cores' and the memory's peak rates, not the time of any kernel.

The methods differ. The task clears L2 and takes the mean of eager calls, with x and its scales already laid
out for the kernel. On a GPU we take the median of graph replays, which hide the host and let launches
overlap, and the weights rotate out of L2 while x stays. We count the launch that lays out or decodes x, but
not the packing of the weights."""
_TUNED_HEAD = f"{'best us':>10}  {'planned':<22}{'best':<22}"
_TUNED_NOTE = (
    "The best schedule is found by timing. A schedule is its kernel, tokens x rows x K, and /split-K."
)


def _median_of_three(call: Callable[[], object]) -> float:
    return 1e6 * statistics.median(timeit.repeat(call, number=1, repeat=3))


class CpuTimer:
    def __init__(self, w: nvfp4.PackedWeights, dense: np.ndarray | None) -> None:
        self._w = w
        self._wide = None if dense is None else dense.astype(np.float64)
        self.method = "On the CPU, which is slow and says nothing of a GPU; median of 3."
        if dense is not None:
            self.method += "\nThe peer is NumPy's float64 product alone."

    def __call__(self, x: Any, out_dtype: str, peer_x: np.ndarray | None = None) -> Timing:
        out = np.empty((x.shape[0], self._w.shape[0]), out_dtype)
        peer = None
        ours = _median_of_three(partial(nvfp4.gate_up_swiglu, x, self._w, out=out))
        if self._wide is not None and peer_x is not None:
            peer = _median_of_three(partial(np.matmul, peer_x.astype(np.float64), self._wide.T))
        return Timing(ours, peer, out)


def _timer(w: nvfp4.PackedWeights, dense: np.ndarray | None, tune: bool) -> Timer:
    """Returns a timer for the device of `w`. `dense` is gate and up, stacked as floats, for a peer."""
    if w.device is None:
        if tune:
            raise ValueError(f"--tune times a GPU's tiles, but the backend is {w.backend}; leave it out")
        return CpuTimer(w, dense)
    from nvfp4.cli.gpu_bench import GpuTimer

    timer = GpuTimer(w, dense, tune)
    timer.method += f"\n{_TUNED_NOTE}" * tune
    return timer


def _end_row(report: nvfp4.Verification, tuned: Tuned | None) -> bool:
    """Prints a row's last columns, and returns whether any timed call had wrong bits."""
    faults = [] if report else [str(report)]
    if tuned:
        print(f"{tuned.microseconds:>10.2f}  {tuned.planned:<22}{tuned.best:<22}", end="")
        faults += [] if tuned.report else [f"with the best schedule, {tuned.report}"]
    print(f"  {'; '.join(faults) or 'equal'}", flush=True)
    return bool(faults)


def _gaussian(rng: np.random.Generator, rows: int, k: int, deviation: float = 1.0) -> np.ndarray:
    return (rng.standard_normal((rows, k), np.float32) * deviation).astype("bfloat16")


def _packed(dense: np.ndarray, format: str, backend: str) -> nvfp4.PackedWeights:
    return nvfp4.pack(*(nvfp4.quantize(half, format) for half in np.split(dense, 2)), backend=backend)


def _layer(
    k: int, n: int, tokens: list[int] | None, format: str, x_format: str | None, backend: str, tune: bool
) -> int:
    if x_format:
        check_pairing(x_format, format)
    rng = np.random.default_rng(0)
    dense = _gaussian(rng, 2 * n, k, k**-0.5)
    w = _packed(dense, format, backend)
    types = f"{format} weights, {x_format or 'bfloat16'} x, bfloat16 results"
    print(f"gate_up_swiglu on {w.backend}: K={k}, N={n}, Gaussian data, {types}.")
    timer = _timer(w, dense, tune)
    wrong = False
    print(timer.method)
    head = f"{'M':>6}{'us':>12}{'TFLOP/s':>10}{'weights GB/s':>14}{'peer us':>12}{'speed-up':>10}"
    print(f"\n{head}{_TUNED_HEAD * tune}  bits")
    for m in tokens or ([1, 16, 128] if w.device is None else [1, 16, 64, 128, 256, 2048, 8192]):
        values = _gaussian(rng, m, k)
        x = nvfp4.quantize(values, x_format) if x_format else values
        ours, peer, result, tuned = timer(x, "bfloat16", values)
        report = nvfp4.verify(x, w, result=result, out_dtype="bfloat16")
        beside = f"{'-':>12}{'-':>10}" if peer is None else f"{peer:>12.1f}{peer / ours:>9.2f}x"
        rates = f"{4e-6 * m * n * k / ours:>10.3g}{1e-3 * w.nbytes / ours:>14.4g}"
        print(f"{m:>6}{ours:>12.1f}{rates}{beside}", end="")
        wrong |= _end_row(report, tuned)
    return int(wrong)


def _dual_gemm(backend: str, tune: bool) -> int:
    rng = np.random.default_rng(0)
    wrong = False
    times: list[float] = []
    print("GPU MODE's nvfp4_dual_gemm: NVFP4 x and weights, float16 results. The data is Gaussian.")
    for (m, n, k), published in DUAL_GEMM.items():
        w = _packed(_gaussian(rng, 2 * n, k, k**-0.5), "nvfp4", backend)
        x = nvfp4.quantize(_gaussian(rng, m, k))
        timer = _timer(w, None, tune)
        if not times:
            print(f"gate_up_swiglu on {w.backend}. {timer.method}\n")
            print(f"{'M':>6}{'N':>6}{'K':>6}{'our us':>14}{'B200 bound, us*':>18}{_TUNED_HEAD * tune}  bits")
        ours, _, result, tuned = timer(x, "float16")
        report = nvfp4.verify(x, w, result=result, out_dtype="float16")
        print(f"{m:>6}{n:>6}{k:>6}{ours:>14.2f}{published:>18.3f}", end="")
        wrong |= _end_row(report, tuned)
        times.append(ours)
    mean = statistics.geometric_mean
    print(f"{'geometric mean':>18}{mean(times):>14.2f}{mean(DUAL_GEMM.values()):>18.3f}\n{_DUAL_GEMM_NOTES}")
    return int(wrong)


def run(
    k: int | None = None,
    n: int | None = None,
    tokens: list[int] | None = None,
    format: str | None = None,
    activation_format: str | None = None,
    dual_gemm: bool = False,
    backend: str = "auto",
    tune: bool = False,
) -> int:
    if not dual_gemm:
        k, n = k or DEFAULT_K, n or DEFAULT_N
        return _layer(k, n, tokens, format or "nvfp4", activation_format, backend, tune)
    if k or n or tokens or format or activation_format:
        raise ValueError(
            "--dual-gemm has its own shapes and formats; give it no option but --backend and --tune"
        )
    return _dual_gemm(backend, tune)
