"""Turns a spec into a cubin, through the cache."""

import gc
import hashlib
import importlib
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nvfp4 import cuda_kernels, reference
from nvfp4.cuda_kernels.runtime import cache, toolchain
from nvfp4.cuda_kernels.runtime.signature import KernelSpec
from nvfp4.cuda_kernels.runtime.toolchain import Binary, BuildError

# A build patches Numba, and threads that want the same kernel should share it.
_compiling = threading.Lock()


# No kernel imports these, so a change to them leaves the compiled kernels as they are.
HOST_ONLY = (
    "cuda_kernels/host/families.py",
    "cuda_kernels/host/launch/",
    "cuda_kernels/host/operands.py",
    "cuda_kernels/host/planner/",
    "cuda_kernels/runtime/cache.py",
    "cuda_kernels/runtime/compatibility.py",
    "cuda_kernels/runtime/device.py",
    "cuda_kernels/runtime/driver.py",
    "cuda_kernels/runtime/emulated.py",
    "cuda_kernels/runtime/gpu.py",
    "cuda_kernels/runtime/kernel.py",
    "cuda_kernels/runtime/recording.py",
    "cuda_kernels/runtime/tensor_maps.py",
    "cuda_kernels/runtime/timing.py",
)
_EMULATOR = "reference/emulator/"  # It only reads PTX.


def source_digest(folders: Iterable[Path], left_out: tuple[str, ...] = ()) -> str:
    """Hashes the Python files in these folders, but for the emulator and the paths that begin so."""
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*.py")):
            if not path.relative_to(folder.parent).as_posix().startswith((_EMULATOR, *left_out)):
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


# The kernels take constants from the oracle, so its source counts too. Both digests are read at import, so
# that they describe the code that is running.
_FOLDERS = [Path(package.__path__[0]) for package in (cuda_kernels, reference)]
KERNEL_SOURCES = source_digest(_FOLDERS, HOST_ONLY)
ALL_SOURCES = source_digest(_FOLDERS)


def cache_key(spec: KernelSpec, target: str) -> str:
    identity = repr((spec, target, KERNEL_SOURCES, toolchain.versions()))
    return f"{spec.name}-{target}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, whose scans of Numba's millions of objects are a quarter of a build."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def generate_ptx(spec: KernelSpec, target: str) -> str:
    # Numba's own deprecation warnings are nothing that a caller can act on.
    with _collector_paused(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            from nvfp4.cuda_kernels.runtime.numba_glue import compile_ptx
        except ImportError as error:
            raise BuildError(f"compiling needs numba-cuda ({error}); {toolchain.INSTALL_HINT}") from error
        module, function = spec.builder.split(":")
        build = getattr(importlib.import_module(module), function)
        return compile_ptx(build(spec, target), spec, toolchain.capability(target))


def compile_kernel(spec: KernelSpec, target: str) -> Binary:
    key = cache_key(spec, target)
    with _compiling:
        binary = cache.load(key)
        if binary is None:
            toolchain.check_target(target)
            binary = toolchain.assemble(generate_ptx(spec, target), target)
            cache.store(key, binary)
    return binary
