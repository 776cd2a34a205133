"""Times the oracle on the CPU, against torchao's quantizer and a float64 BLAS GEMM. It needs torchao."""

import statistics
import time
import tracemalloc
from collections.abc import Callable

import numpy as np
import torch
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import nvfp4

M, K, N = 128, 4096, 14336


def compare(title: str, ours: Callable[[], object], peer: Callable[[], object]) -> None:
    samples: tuple[list[float], ...] = ([], [])
    for _ in range(5):
        for call, times in zip((ours, peer), samples, strict=True):
            time.sleep(0.3)  # BLAS and OpenMP threads spin for a while after their work.
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    mine, theirs = map(statistics.median, samples)
    print(f"{title}: {mine:.2f} s against {theirs:.2f} s ({mine / theirs:.2f} of its time)", flush=True)


def compare_quantizers(weight: np.ndarray) -> None:
    tensor = torch.from_numpy(weight.astype(np.float32)).to(getattr(torch, weight.dtype.name))
    compare(
        f"quantize {weight.dtype} {N} x {K}, against torchao",
        lambda: nvfp4.quantize(weight),
        lambda: NVFP4Tensor.to_nvfp4(tensor, per_tensor_scale=per_tensor_amax_to_scale(tensor.abs().max())),
    )
    tracemalloc.start()
    q = nvfp4.quantize(weight)
    extra = tracemalloc.get_traced_memory()[1] - q.codes.nbytes - q.scales.nbytes
    print(f"  memory beyond the result: {extra / 1e6:.1f} MB")
    tracemalloc.stop()


def main() -> None:
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((2, N, K), np.float32) / K**0.5
    for dtype in ("bfloat16", "float32"):
        compare_quantizers(weights[0].astype(dtype))
    x = rng.standard_normal((M, K)).astype("bfloat16")
    pair = [nvfp4.quantize(weight) for weight in weights]
    wide_x, wide_weights = x.astype(np.float64), weights.reshape(2 * N, K).astype(np.float64)
    compare(
        f"exact gate_up_swiglu, {M} tokens, against the float64 product",
        lambda: nvfp4.reference.gate_up_swiglu(x, *pair),
        lambda: wide_x @ wide_weights.T,
    )


if __name__ == "__main__":
    main()
