"""Measures the host time of an eager call, on a layer so small that the GPU keeps up.

It needs torch, and also times CuPy if that is installed.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

import nvfp4
from benchmarks.harness import gaussian, random_weights, table_head, table_row

K, N = 256, 8192  # N is wide enough that one token gets the kernel that it would on a real layer.
_CALLS = 200  # A round must not fill the launch queue, or the host would wait for the GPU.
_ROUNDS = 7
_ADDRESSES = 200


def host_microseconds(function: Callable[..., Any], xs: list[Any], w: Any, outs: list[Any]) -> float:
    calls = list(islice(cycle(zip(xs, outs, strict=True)), _CALLS))
    rounds = []
    for _ in range(1 + _ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for x, out in calls:
            function(x, w, out=out)
        rounds.append((time.perf_counter() - start) / _CALLS * 1e6)
    return statistics.median(rounds[1:])


def timings(function: Callable[..., Any], xs: list[Any], w: Any, outs: list[Any]) -> list[float]:
    """Returns the host times with `out` and without it, each at fixed and at rotating addresses."""
    return [
        host_microseconds(function, xs[:count], w, given[:count])
        for given in (outs, [None] * len(outs))
        for count in (1, len(xs))
    ]


def libraries() -> dict[str, tuple[Callable[[torch.Tensor], Any], Callable[..., Any]]]:
    """Returns, for each array library, a function that converts a torch tensor to it, and its own GEMM."""
    found: dict[str, Any] = {"torch": (lambda tensor: tensor, torch.mm)}
    if importlib.util.find_spec("cupy"):
        import cupy

        def to_cupy(tensor: torch.Tensor) -> Any:
            bits = cupy.from_dlpack(tensor.view(torch.int16))
            return bits.view(np.dtype(str(tensor.dtype).removeprefix("torch.")))

        found["CuPy"] = to_cupy, cupy.matmul
    return found


def main() -> None:
    w = nvfp4.pack(*random_weights(N, K))
    table_head("host us", "M", "call", "out=", "out=, rotating", "no out", "no out, rotating")
    for name, (convert, gemm) in libraries().items():
        for m in (1, 64):
            xs, outs = ([gaussian(m, width) for _ in range(_ADDRESSES)] for width in (K, N))
            ours, results = list(map(convert, xs)), list(map(convert, outs))
            fused = f"gate_up_swiglu, {nvfp4.plan(ours[0], w).kernel} kernel"
            table_row(name, m, fused, *timings(nvfp4.gate_up_swiglu, ours, w, results))

            # CuPy's GEMM is native only in float16.
            halves, results = ([convert(tensor.half()) for tensor in tensors] for tensors in (xs, outs))
            dense = convert(gaussian(K, N).half())
            table_row(name, m, f"float16 {gemm.__name__}", *timings(gemm, halves, dense, results))


if __name__ == "__main__":
    main()
