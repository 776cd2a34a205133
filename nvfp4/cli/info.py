"""Show the backends, the GPUs and the toolchain."""

import platform
from collections.abc import Iterator

import numpy as np

import nvfp4
from nvfp4._backends import select
from nvfp4.cuda_kernels.runtime import cache, toolchain
from nvfp4.cuda_kernels.runtime.compatibility import architecture


def machine() -> Iterator[str]:
    """Yields the lines about this machine that a bug report needs. They name no path or host."""
    yield (
        f"nvfp4 {nvfp4.__version__}, Python {platform.python_version()}, NumPy {np.__version__}, "
        f"{platform.system()} {platform.machine()}"
    )
    try:
        for gpu in select.gpus():
            own = select.backend_for(gpu) or "reference, for want of a kernel"
            target = (
                f"{architecture(gpu.capability)} by way of {gpu.target} PTX" if gpu.takes_ptx else gpu.target
            )
            card = f"{gpu.name}, {target}, {gpu.sms} SMs, driver for {gpu.driver}"
            yield f"GPU {gpu.index}: {card}; its backend is {own}"
    except select.NoGPUError as error:
        yield f"GPU: {error}; backend 'auto' is reference"
    try:
        yield "toolchain: " + ", ".join(f"{name} {version}" for name, version in toolchain.versions().items())
    except toolchain.BuildError as error:
        yield f"toolchain: {error}"


def run() -> int:
    print(*machine(), f"kernel cache: {cache.directory()}", "", sep="\n")
    print(f"{'backend':<11}{'runs on':<28}evidence")
    for name, backend in select.BACKENDS.items():
        print(f"{name:<11}{backend.runs_on:<28}{backend.evidence}")
    return 0
