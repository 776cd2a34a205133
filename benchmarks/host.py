"""Measures the host time of an eager call, on layers so small that the GPU keeps up.

It needs torch, and also times CuPy if that is installed.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

import nvfp4.torch
from benchmarks.harness import Call, gaussian, random_weights, table_head, table_row

K, N = 256, 8192  # N is wide enough that one token gets the kernel that it would on a real layer.
_BLOCK_N, _EXPERTS, _TOP_K = 512, 8, 2
_CALLS = 100  # A round must not fill the launch queue, or the host would wait for the GPU.
_ROUNDS = 15
_ADDRESSES = 100


def host_microseconds(calls: Sequence[Call]) -> float:
    queue, rounds = list(islice(cycle(calls), _CALLS)), []
    for _ in range(1 + _ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in queue:
            call()
        rounds.append((time.perf_counter() - start) / _CALLS * 1e6)
    return statistics.median(rounds[1:])


def timings(function: Callable[..., Any], xs: list[Any], w: Any, outs: list[Any]) -> list[float]:
    """Returns the host times with `out` and without it, each at fixed and at rotating addresses."""
    return [
        host_microseconds(
            [partial(function, x, w, out=out) for x, out in zip(xs[:count], given, strict=False)]
        )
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


def compare_functions() -> None:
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


class FloatMLP(torch.nn.Module):
    """The feed-forward block as transformers writes it."""

    def __init__(self) -> None:
        super().__init__()
        linear = partial(torch.nn.Linear, bias=False, dtype=torch.bfloat16, device="cuda")
        self.gate, self.up, self.down = linear(K, _BLOCK_N), linear(K, _BLOCK_N), linear(_BLOCK_N, K)
        self.activation = torch.nn.SiLU()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.activation(self.gate(x)) * self.up(x))


def compare_modules() -> None:
    block = [*random_weights(_BLOCK_N, K), *random_weights(K, _BLOCK_N, 1)]
    w4a4 = partial(nvfp4.torch.MLP, *block, activation_format="nvfp4")
    factors, ids = torch.rand(1, _EXPERTS, device="cuda").topk(_TOP_K)
    x = gaussian(1, K)
    calls: dict[str, Call] = {
        "torch's bf16 MLP": partial(FloatMLP(), x),
        "MLP": partial(nvfp4.torch.MLP(*block), x),
        "MLP, W4A4": partial(w4a4(), x),
        "MLP, calibrated W4A4": partial(w4a4(x_global_scale=0.002, hidden_global_scale=0.002), x),
        "MoE": partial(nvfp4.torch.MoE(*(nvfp4.stack([q] * _EXPERTS) for q in block)), x, ids, factors),
        "Linear": partial(nvfp4.torch.Linear(block[0]), x),
    }
    table_head("module, M = 1", "host us", "share of the bf16 MLP's")
    with torch.no_grad():  # `generate` runs so.
        times = {name: host_microseconds([call]) for name, call in calls.items()}
    for name, microseconds in times.items():
        table_row(name, microseconds, f"{microseconds / next(iter(times.values())):.2f}")


if __name__ == "__main__":
    compare_functions()
    compare_modules()
