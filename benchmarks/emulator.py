"""Times a fused call on the emulator, for each backend and each kind of x. It needs no GPU."""

import time

import numpy as np

import nvfp4
from nvfp4._backends.select import GPU_BACKENDS

M, N, K = 128, 256, 512


def main() -> None:
    rng = np.random.default_rng(0)
    gate, up = (nvfp4.quantize(rng.standard_normal((N, K))) for _ in range(2))
    x = rng.standard_normal((M, K)).astype("bfloat16")
    print("| backend | bfloat16 x, s | NVFP4 x, s |\n| --- | --- | --- |")
    for backend in GPU_BACKENDS:
        w = nvfp4.pack(gate, up, backend=backend, emulate=True)
        seconds = []
        for given in (x, nvfp4.quantize(x)):
            report = nvfp4.verify(given, w)  # This also compiles the kernel.
            assert report, report
            start = time.perf_counter()
            nvfp4.gate_up_swiglu(given, w)
            seconds.append(f"{time.perf_counter() - start:.1f}")
        print(f"| `{backend}` |", " | ".join(seconds), "|", flush=True)


if __name__ == "__main__":
    main()
