"""What surrounds the kernel: the first call, host time, the quantizer and other types of x. Needs torch."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

import nvfp4
from benchmarks.harness import (
    LAYERS,
    gaussian,
    microseconds,
    packed_copies,
    random_weights,
    table_head,
    table_row,
)

_FIRST_CALL = """
import sys, time, torch
x, weights = torch.randn({m}, 4096, device="cuda").bfloat16(), torch.randn(2, 14336, 4096, device="cuda")
start = time.perf_counter()
import nvfp4
w = nvfp4.pack(*map(nvfp4.quantize, weights))
packed = time.perf_counter()
nvfp4.gate_up_swiglu(x, w)
torch.cuda.synchronize()
print(f"{{packed - start:.2f}} {{time.perf_counter() - packed:.2f}}", "numba" in sys.modules)
"""


def first_calls() -> None:
    table_head("M", "cache", "import, quantize and pack, s", "first fused call, s", "Numba imported")
    for m in (1, 192):  # the smallest kernel and the largest
        with tempfile.TemporaryDirectory() as cache:
            for state in ("empty", "warm"):
                command, environment = (
                    [sys.executable, "-c", _FIRST_CALL.format(m=m)],
                    {"NVFP4_CACHE_DIR": cache},
                )
                table_row(
                    m,
                    state,
                    *subprocess.check_output(command, env=os.environ | environment, text=True).split(),
                )


def types_of_x() -> None:
    k, n = LAYERS["8B"]
    packed = packed_copies(*random_weights(n, k))
    table_head("M", "bfloat16 x", "float16 x", "NVFP4 x")
    for m in (1, 128, 2048):
        x = gaussian(m, k)
        xs = {"bfloat16": x, "float16": x.half(), "nvfp4": nvfp4.quantize(x)}
        fused = partial(nvfp4.gate_up_swiglu, out_dtype="bfloat16")
        table_row(
            m,
            *microseconds({name: [partial(fused, x, w) for w in packed] for name, x in xs.items()}).values(),
        )


def quantizer() -> None:
    xs = [gaussian(8192, 8192) for _ in range(3)]
    contenders = {
        "quantize, scale given": [partial(nvfp4.quantize, x, amax=6) for x in xs],
        "quantize, maximum found": [partial(nvfp4.quantize, x) for x in xs],
        "torch copy of x": [x.clone for x in xs],
    }
    table_head("8192 x 8192 bfloat16", "us")
    for row in microseconds(contenders).items():
        table_row(*row)


def host_time() -> None:
    w, x, out = nvfp4.pack(*random_weights(256, 256)), gaussian(1, 256), gaussian(1, 256)
    dense = gaussian(256, 256)
    table_head("eager call with out=", "host us")
    for name, call in {
        "gate_up_swiglu": partial(nvfp4.gate_up_swiglu, x, w),
        "torch.mm": partial(torch.mm, x, dense),
    }.items():
        call(out=out)
        start = time.perf_counter()
        for _ in range(2000):
            call(out=out)
        table_row(name, (time.perf_counter() - start) / 2000 * 1e6)


if __name__ == "__main__":
    for measure in (first_calls, types_of_x, quantizer, host_time):
        measure()
