"""Times the first call in a new process, with an empty and a warm kernel cache. It needs torch."""

import os
import subprocess
import sys
import tempfile

from benchmarks.harness import table_head, table_row

_FIRST_CALL = """
import time, torch
x, weights = torch.randn({m}, 4096, device="cuda").bfloat16(), torch.randn(2, 14336, 4096, device="cuda")
start = time.perf_counter()
import nvfp4
w = nvfp4.pack(*map(nvfp4.quantize, weights))
packed = time.perf_counter()
nvfp4.gate_up_swiglu(x, w)
torch.cuda.synchronize()
print(f"{{packed - start:.2f}} {{time.perf_counter() - packed:.2f}}")
"""


def main() -> None:
    table_head("M", "cache", "import, quantize and pack, s", "first fused call, s")
    for m in (1, 192):  # These take the smallest kernel and the largest.
        with tempfile.TemporaryDirectory() as cache:
            for state in ("empty", "warm"):
                command = [sys.executable, "-c", _FIRST_CALL.format(m=m)]
                environment = {"NVFP4_CACHE_DIR": cache}
                table_row(
                    m,
                    state,
                    *subprocess.check_output(command, env=os.environ | environment, text=True).split(),
                )


if __name__ == "__main__":
    main()
