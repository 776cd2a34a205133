"""Show the backends, the GPUs and the toolchain."""

import platform

import numpy as np

import nvfp4
from nvfp4 import _backends
from nvfp4.cuda_kernels.runtime import cache, toolchain


def run() -> int:
    print(f"nvfp4 {nvfp4.__version__}, Python {platform.python_version()}, NumPy {np.__version__}\n")
    print(f"{'backend':<11}{'runs on':<22}evidence")
    for name, backend in _backends.BACKENDS.items():
        print(f"{name:<11}{backend.runs_on:<22}{backend.evidence}")
    print()
    try:
        for gpu in _backends.gpus():
            chosen = _backends.backend_for(gpu) or "reference, for want of a kernel"
            print(f"GPU {gpu.index}: {gpu.name}, {gpu.target}, {gpu.sms} SMs; backend 'auto' is {chosen}")
    except _backends.NoGPUError as error:
        print(f"GPU: {error}; backend 'auto' is reference")
    try:
        print("toolchain:", ", ".join(f"{name} {version}" for name, version in toolchain.versions().items()))
    except toolchain.BuildError as error:
        print("toolchain:", error)
    print("kernel cache:", cache.directory())
    return 0
